"""The log: one line for each change and each decision, with its reason."""

import logging
import time
from typing import Any

from probed.control.kinds import Control
from probed.model.probes import Warn
from probed.model.status import State, TargetStatus
from probed.model.units import Attempt, Method, Outcome, Phase, UnitStatus
from probed.notify.advice import advice_for
from probed.notify.alert import Kind
from probed.notify.error_wording import error_advice
from probed.notify.gpu_wording import gpu_advice
from probed.notify.rules import has_cleared
from probed.notify.wording import next_step
from probed.recovery.events import Recover
from probed.recovery.view import attempt_in_words
from probed.text import duration, quote

log = logging.getLogger(__name__)

_LEVELS = {
    State.SUSPECT: logging.WARNING,
    State.UNHEALTHY: logging.ERROR,
    State.GAVE_UP: logging.CRITICAL,
    State.MISCONFIGURED: logging.ERROR,
}
_ENDINGS = {
    Outcome.CURED: (logging.INFO, "ok again, {took} after {what}"),
    Outcome.NOT_CURED: (logging.ERROR, "{what} did not help; {detail}"),
    Outcome.ASLEEP: (logging.INFO, "{what} is done; {detail}"),
    Outcome.FAILED: (logging.ERROR, "{what} failed: {detail}"),
    Outcome.STOPPED: (logging.INFO, "{what} is called off: {detail}"),
    Outcome.DENIED: (logging.ERROR, "{what} was not made: {detail}"),
}


def status_changed(before: TargetStatus | None, now: TargetStatus) -> None:
    """Log what differs between two statuses of one target."""
    # `attempt_began` and `attempt_ended` log a restart.
    if _headline(now) not in (None, _headline(before)) and now.state is not State.RESTARTING:
        level = logging.ERROR if now.unexplained else _LEVELS.get(now.state, logging.INFO)
        log.log(
            level,
            "%s: %s: %s%s",
            now.name,
            now.state,
            now.full_reason,
            _more(now),
            extra=_fields(now),
        )
    error, earlier = now.server_error, before and before.server_error
    if error and not (earlier and earlier.kind is error.kind):  # never the line itself
        words, advice = error.kind.in_words, error_advice(now)
        log.error("%s: %s; advice: %s", now.name, words, advice, extra=_fields(now))
    had = before.warnings if before else {}
    for warning, detail in now.warnings.items():
        if warning not in had:
            level = logging.ERROR if warning is Warn.PROXY_UNRESPONSIVE else logging.WARNING
            words = f"{detail}; advice: {advice_for(Kind(warning), now)}"
            log.log(level, "%s: warning %s: %s", now.name, warning, words, extra=_fields(now))


def warnings_cleared(standing: frozenset[Warn], now: TargetStatus) -> frozenset[Warn]:
    """Log which of the `standing` warnings are over, and return those that stand now."""
    over = {warning for warning in standing if has_cleared(warning, now)}
    for warning in sorted(over):
        log.info("%s: the warning %s has cleared", now.name, warning, extra=_fields(now))
    return standing.union(now.warnings) - over


def attempt_began(status: TargetStatus, control: Control, action: Recover) -> None:
    attempt = action.attempt
    doing = {
        Method.RESTART: f"restarting {control.name}",
        Method.UNLOAD: f"unloading {quote(attempt.model)}",
        Method.ESCALATE: f"starting the `escalate_unit` for {control.name}",
    }
    log.warning(
        "%s: %s (%s; incident %s): %s",
        status.name,
        doing[attempt.method],
        action.budget,
        attempt.id,
        action.reason,
        extra=_fields(status),
    )


def attempt_ended(attempt: Attempt, control: Control, detail: str, took_s: float) -> None:
    level, words = _ENDINGS[attempt.outcome]
    what = attempt_in_words(attempt, control.name)
    verdict = "ok" if attempt.outcome is Outcome.CURED else None
    log.log(
        level,
        "%s: %s",
        attempt.target,
        words.format(what=what, detail=detail, took=duration(took_s)),
        extra={"target": attempt.target, "unit": control.unit, "verdict": verdict},
    )


def reach_changed(control: Control, before: UnitStatus, now: UnitStatus) -> None:
    was_lost = before.phase is Phase.UNKNOWN and bool(before.detail)
    if now.phase is Phase.UNKNOWN and not was_lost:
        log.error(
            "probed cannot restart %s: %s",
            control.name,
            now.explanation,
            extra={"unit": control.unit},
        )
    elif now.phase is not Phase.UNKNOWN and was_lost:
        log.info("probed can restart %s again", control.name, extra={"unit": control.unit})


def crashed(status: TargetStatus, control: Control) -> None:
    log.warning(
        "%s: %s crashed, and was started again", status.name, control.name, extra=_fields(status)
    )


def operator(status: TargetStatus, what: str) -> None:
    log.info("%s: %s", status.name, what, extra={"target": status.name, "unit": status.unit})


def _headline(status: TargetStatus | None) -> object:
    if status is None or (
        not status.last_probe and status.state in {State.HEALTHY, State.STARTING}
    ):
        return None  # nothing to log before the first probe
    if status.state in {State.STARTING, State.STOPPED, State.BUSY, State.ASLEEP}:
        return status.state, status.unexplained
    verdict = status.last_probe and status.last_probe.verdict
    return status.state, status.hold, status.resume, verdict


def _more(status: TargetStatus) -> str:
    left_s = status.hold_until and status.hold_until - time.time()
    until = f" (for up to {duration(left_s)})" if left_s else ""
    if status.server_ok:  # each warning has a line of its own
        own = status.last_probe.advice if status.last_probe else ""
        advice = f"{gpu_advice(status.gpu_faults)} {own}".strip()
    else:
        advice = next_step(status)
    return f"{until}; advice: {advice}" if advice else until


def _fields(status: TargetStatus) -> dict[str, Any]:
    probe = status.last_probe
    return {
        "target": status.name,
        "unit": status.unit,
        "verdict": probe and probe.verdict,
        "cause": probe and probe.cause,
    }
