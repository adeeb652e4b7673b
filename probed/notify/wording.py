"""What alerts say. No I/O and no clock."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from probed.detect import Finding
from probed.model.causes import Cause
from probed.model.commands import Commands
from probed.model.gpus import GpuFault
from probed.model.probes import Warn
from probed.model.status import SpareState, State, TargetStatus
from probed.model.traffic import EXCERPT_CHARS, Judged, generation_params
from probed.model.units import Hold, Incident, Method, Outcome
from probed.notify.advice import (
    FROM_ERRORS,
    NOT_FROM_PROBES,
    advice_for,
    general_advice,
    restart_by_hand,
    worst_advice,
)
from probed.notify.alert import Kind
from probed.notify.error_wording import error_advice, without_commands
from probed.notify.gpu_wording import faults_in_words, gpu_advice
from probed.notify.rules import OUTAGE
from probed.text import clip, duration, printable, quote, redact

DETAIL_CHARS = 400
WITH_DATE_AFTER_S = 12 * 3600.0  # a time that is further off gets its date

# What follows the target's name when an alert opens, and when it ends by itself.
_HEADLINES = {
    Kind.UNHEALTHY: "is unhealthy",
    Kind.HELD: "is unhealthy and cannot be restarted now",
    Kind.GAVE_UP: "is still failing, and probed gave up",
    Kind.MISCONFIGURED: "is misconfigured",
    Kind.STOPPED: "is down, and probed saw nobody stop it",
    Kind.DRIFT: "answers differently than it used to",
    Kind.SLOW: "is slow",
    Kind.CPU_FALLBACK: "fell back to the CPU",
    Kind.SAMPLING_LOOP: "loops with its sampling settings",
    Kind.STARVED: "is too busy to be probed",
    Kind.SPIKE: "gives its users many broken replies",
    Kind.TEMPLATE: "prints chat-template markers in its replies",
    Kind.PROBE_RELOADS: "has a model that is seldom probed, since a probe reloads it",
    Kind.LOAD_FAILED: "cannot load a model that users ask for",
    Kind.PROXY_DOWN: "may be cut off from its clients: its proxy seems to be down",
    Kind.PROXY_UNRESPONSIVE: "cannot be reached: its proxy is not responding",
    Kind.PROXY_FAILING: "fails nearly every request through the proxy",
    Kind.FLEET: "cannot use etcd",
    Kind.CONFIG: "cannot use its config file, and runs on the last good one",
    Kind.MEMORY: "is on course to run out of memory",
    Kind.DEEP: "answers short requests, but fails long or parallel ones",
    Kind.TOOLS: "answers, but its tool calls have stopped working",
    Kind.NEVER_PASSED: "has a model that has never passed a probe",
    Kind.RECURRING: "keeps needing restarts",
    Kind.CORRUPTED_REQUESTS: "outputs NaN for some users' requests",
    Kind.CANNOT_RESTART: "is unprotected: probed may not restart it",
}
_RESOLVED = {
    Kind.DRIFT: "answers as expected",
    Kind.SLOW: "runs at its expected speed",
    Kind.CPU_FALLBACK: "runs its model on the expected hardware",
    Kind.SAMPLING_LOOP: "replies without looping",
    Kind.STARVED: "answers probes again",
    Kind.SPIKE: "gives its users few or no broken replies",
    Kind.TEMPLATE: "replies without chat-template markers",
    Kind.PROBE_RELOADS: "is probed as usual",
    Kind.LOAD_FAILED: "has had no failed load lately",
    Kind.PROXY_DOWN: "is not cut off by its proxy now",
    Kind.PROXY_UNRESPONSIVE: "can be reached again",
    Kind.PROXY_FAILING: "has stopped failing requests through the proxy",
    Kind.FLEET: "can use etcd again",
    Kind.CONFIG: "runs on its config file again",
    Kind.GPU: "finds no GPU fault now",
    Kind.MEMORY: "is not running out of memory now",
    Kind.DEEP: "has stopped failing long or parallel requests",
    Kind.TOOLS: "has stopped failing tool calls",
    Kind.NEVER_PASSED: "runs only models that have passed a probe",
    Kind.RECURRING: "has needed fewer restarts lately",
    Kind.CORRUPTED_REQUESTS: "has output no NaN lately",
    Kind.CANNOT_RESTART: "is protected again",
}
# These warnings, or their advice, already say what probed will do.
_TELL_WHAT_IS_NEXT = {
    Kind.CPU_FALLBACK,
    Kind.MEMORY,
    Kind.NEVER_PASSED,
    Kind.RECURRING,
    Kind.CORRUPTED_REQUESTS,
    Kind.CANNOT_RESTART,
}
_ATTEMPTS = {  # when it was made, and when it failed
    Method.RESTART: ("was restarted", "could not be restarted"),
    Method.UNLOAD: ("had its failing model unloaded", "could not unload its failing model"),
    Method.ESCALATE: ("had its escalation unit started", "is still failing: its escalation failed"),
}
_OWN_WORDS = {"advice", "error"}  # in these details, only probed puts anything between backticks

_LOOKALIKES = str.maketrans("<>[]*`~|", "‹›［］∗'∼¦")
# An @ or _ inside a word is not markup, and is kept for the sake of unit and model names.
_MARKUP = re.compile(
    r"(?i)(?<![a-z0-9])@|@(?=everyone|here|channel|all|room)|&(?=#?\w+;)"
    r"|(?<![a-z0-9])_|_(?![a-z0-9])|:(?=//)"
)
_MENTION = re.compile(r"(?i)@(?=(?:everyone|here|channel|all|room)\b)")
_FULL_WIDTH = {"@": "＠", "&": "＆", "_": "＿", ":": "："}


@dataclass(frozen=True, slots=True)
class AlertText:
    headline: str  # follows the target's name
    details: Mapping[str, str | None]
    resolved: bool = False  # it may say so, since the trouble is known to be over

    def title(self, target: str, host: str, *, drill: bool = False) -> str:
        lead = "DRILL: " * drill + "Resolved: " * self.resolved
        return without_markup(f"{lead}{target} on {host} {self.headline}")

    def safe_details(self) -> dict[str, str]:
        return {
            key: (_with_commands if key in _OWN_WORDS else without_markup)(str(text))
            for key, text in self.details.items()
            if text
        }


def without_markup(text: str) -> str:
    """One line that no chat service reads as a mention, a link or markup."""
    line = clip(printable(redact(text)[: DETAIL_CHARS + 1]), DETAIL_CHARS).translate(_LOOKALIKES)
    return _MARKUP.sub(lambda found: _FULL_WIDTH[found[0]], line)


def _with_commands(own_words: str) -> str:
    """`without_markup`, but what stands between backticks is neither changed nor cut."""
    parts = own_words.split("`")
    parts[::2] = map(without_markup, parts[::2])
    # A shell drops the empty quotes, and a chat service sees no mention in a unit's name.
    parts[1::2] = (_MENTION.sub("@''", printable(redact(each))) for each in parts[1::2])
    return "`".join(parts)


def opened(kind: Kind, status: TargetStatus, now: float) -> AlertText:
    details: dict[str, str | None]
    error = _error(status) if kind in FROM_ERRORS else ""
    if kind is Kind.STOPPED:  # the last probe is from before the stop
        details = {"status": status.reason or status.state, "error": error}
    elif kind in OUTAGE:
        details = {"status": _failure(status), "error": error, "hold": status.hold}
        details |= _probe(status)
        details |= {"gpu": faults_in_words(status.gpu_faults), "spare": _spare(status)}
        details["next"] = None if kind is Kind.MISCONFIGURED else _next_restart(status, now)
    else:
        details = {"warning": status.warnings[Warn(kind)], "error": error, "status": _now(status)}
        details |= {} if kind in NOT_FROM_PROBES else _probe(status)
        if kind not in _TELL_WHAT_IS_NEXT:
            details["next"] = "probed restarts the server only if its probes fail"
    advice = advice_for(kind, status, without_commands(_own_advice(status)))
    return AlertText(_HEADLINES[kind], {**details, "advice": advice, **_identity(status)})


def next_step(status: TargetStatus) -> str:
    """What to do about the target: the advice of its worst alert, else of its last probe."""
    return worst_advice(status, _own_advice(status))


def state_advice(status: TargetStatus) -> str:
    """`next_step` without the last probe's own advice, which can quote the model."""
    return worst_advice(status, own="")


def about_gpus(faults: Collection[GpuFault], targets: Iterable[str]) -> AlertText:
    """`targets` are those that use a GPU with a fault."""
    details = {"gpu": faults_in_words(faults), "used_by": ", ".join(targets)}
    return AlertText("has found a GPU fault", {**details, "advice": gpu_advice(faults)})


def about_itself(kind: Kind, problem: str, commands: Commands) -> AlertText:
    """For an alert about probed itself."""
    advice = general_advice(kind, commands)
    return AlertText(_HEADLINES[kind], {"status": problem, "advice": advice})


def own_problem_ended(kind: Kind) -> AlertText:
    return AlertText(_RESOLVED[kind], {"status": "there is nothing more to do"}, resolved=True)


def restarted(status: TargetStatus, incident: Incident) -> AlertText:
    failed = incident.outcome in {Outcome.FAILED, Outcome.DENIED, Outcome.STOPPED}
    advice = [
        gpu_advice(status.gpu_faults),
        status.commands.spell(f"For the evidence, run `probed incidents {incident.id}`."),
        restart_by_hand(status.commands, "To try it yourself") if failed else "",
    ]
    return AlertText(
        _ATTEMPTS[incident.method][failed],
        {
            "reason": incident.reason,
            "error": _error(status),
            "outcome": incident.outcome_detail,
            **_probe(status),
            "gpu": faults_in_words(status.gpu_faults),
            "next": "probed tries again if it still fails, within its restart budget"
            if failed
            else "probed waits for a good reply, and tells you when it has one",
            "advice": " ".join(filter(None, advice)),
            **_identity(status),
        },
    )


def crashed(status: TargetStatus, count: int) -> AlertText:
    error = status.server_error
    times = "" if count == 1 else f" {count} times"
    return AlertText(
        f"crashed{times}, and was started again",
        {
            "error": error.kind.in_words if error else None,
            "crashes": str(count),
            "status": "its service manager started it again, not probed",
            "next": "probed restarts the server only if its probes fail",
            "advice": error_advice(status) or general_advice(Kind.CRASHED, status.commands),
            **_identity(status),
        },
    )


def recovered(status: TargetStatus, after_s: float, failed: Iterable[str] = ()) -> AlertText:
    own = next(filter(None, map(status.models.get, sorted(failed))), status.last_probe)
    status, on_cpu = replace(status, last_probe=own), Warn.CPU_FALLBACK in status.warnings
    return AlertText(
        "answers again, but may be on the CPU" if on_cpu else "recovered",
        {
            "status": f"a probe passed, {duration(after_s)} after the first alert",
            "warning": "; ".join(status.warnings.values()),
            **_probe(status),
            **_identity(status),
        },
    )


def cleared(
    kinds: Collection[Kind], status: TargetStatus | None, missing: Iterable[str] = ()
) -> AlertText:
    """Says how the target is now. `status` is None if it was removed from the config."""
    if status is None:
        return AlertText("is no longer watched", {"status": "it was removed from the config"})
    details = {"status": _now(status), **_identity(status)}
    if models := ", ".join(sorted(missing)):
        details["status"] = f"the model that failed, {models}, is not being served now"
        details["model"] = models
    # An alert also ends when there is nothing left to measure, which resolves nothing.
    if status.state is State.STOPPED:
        return AlertText("is now stopped", details)
    if status.state is State.ASLEEP:
        return AlertText("is now idle, and will be checked when it is next used", details)
    if OUTAGE.isdisjoint(kinds):
        headline = " and ".join(_RESOLVED[kind] for kind in sorted(kinds))
        return AlertText(headline, details, resolved=status.ok)
    results = status.models.values() or [status.last_probe]
    passing = ", ".join(each.model for each in results if each and each.model and not each.cause)
    if status.state is State.HEALTHY and passing:
        return AlertText(f"is now serving {passing}", details, resolved=status.ok)
    if Warn.NEVER_PASSED in status.warnings:
        return AlertText("answers again, with a model that has never passed a probe", details)
    return AlertText(f"is now {status.state}", details)


def degenerate_report(status: TargetStatus, judged: Judged) -> AlertText:
    what = judged.cause.in_words if judged.cause else "a broken reply"
    parameters = _parameters(judged.params)
    return AlertText(
        "gave an application a broken reply",
        {
            "status": f"it got {what}{f' ({parameters})' if parameters else ''}",
            "cause": judged.cause,
            "findings": _findings(judged.findings),
            "reply": judged.excerpt and quote(judged.excerpt, EXCERPT_CHARS),
            "parameters": parameters,
            "next": "probed checks the server early, and restarts it only if its probes fail",
            "advice": general_advice(Kind.DEGENERATE_REPORT, status.commands),
            **_identity(status),
            "model": judged.model or status.model,
        },
    )


def _now(status: TargetStatus) -> str:
    if status.state is State.HEALTHY:
        return "the server passes its probes"
    return f"{status.state.replace('_', ' ')}: {status.full_reason}".removesuffix(": ")


def _failure(status: TargetStatus) -> str:
    """The reason, which during a restart no longer says what failed."""
    cause = status.last_probe and status.last_probe.cause
    if cause and status.state is State.RESTARTING and not status.drill:
        return f"{cause.in_words}; {status.reason}"
    return status.reason


def _next_restart(status: TargetStatus, now: float) -> str:
    """What probed will do about an outage, and when."""
    why = status.hold_reason
    if status.state is State.RESTARTING:
        return "probed waits for a good reply, and tells you when it has one"
    if not why:
        return "probed restarts it as soon as no user's request or other restart is in the way"
    if status.hold_until is None:
        return f"no restart for now: {why}"
    left_s = max(status.hold_until - now, 0)
    form = "%Y-%m-%d %H:%M %Z" if left_s > WITH_DATE_AFTER_S else "%H:%M %Z"
    when = datetime.fromtimestamp(status.hold_until).astimezone().strftime(form)
    when += f" (in {duration(round(left_s))})"
    if status.hold is Hold.TURN:
        return f"{why}; probed restarts it when that ends, by {when} at the latest"
    return f"no restart before {when}: {why}"


def _identity(status: TargetStatus) -> dict[str, str | None]:
    return {
        "unit": status.unit,
        "model": (status.last_probe and status.last_probe.model) or status.model,
        "server": " ".join(filter(None, [status.server, status.server_version])),
    }


def _error(status: TargetStatus) -> str:
    """Only the kind, since the line itself may hold a prompt or a key."""
    if (error := status.server_error) is None:
        return ""
    where = status.commands.spell(f"`probed status {status.name}` shows the line from its log")
    return f"{error.kind.in_words}; {where}" if error.logged else error.kind.in_words


def _spare(status: TargetStatus) -> str:
    """Whether users are served all the same, which says how urgent an outage is."""
    if status.proxy and status.proxy.spare is SpareState.FAILED:
        return f"failed its latest request: {status.proxy.spare_problem}"
    return "standing in" if status.proxy and status.proxy.spare is SpareState.STANDING_IN else ""


def _probe(status: TargetStatus) -> dict[str, str | None]:
    if (probe := status.last_probe) is None:
        return {}
    text = probe.text or probe.reasoning
    return {
        "cause": probe.cause,
        "detail": None if probe.detail in status.full_reason else probe.detail,
        "findings": _findings(probe.findings),
        "reply": quote(text, EXCERPT_CHARS) if text or probe.cause is Cause.EMPTY else None,
        "parameters": _parameters(generation_params(probe.request)),
    }


def _findings(findings: Iterable[Finding]) -> str:
    """Only the first finding with a cause, since the others describe the same fault."""
    described = (
        f"{f.rule} {f.measured:.3g} (threshold {f.threshold:.3g})" for f in findings if f.cause
    )
    return next(described, "")


def _parameters(params: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in params.items())


def _own_advice(status: TargetStatus) -> str:
    return status.last_probe.advice if status.last_probe else ""
