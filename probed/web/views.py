"""The daemon's types as strict JSON.

A model can be quoted inside any sentence that probed writes, so a caller who may not see model text
(`trusted` is false) gets names, probed's own fixed words and numbers, and no sentence at all.
Only a GPU's fault and its advice are open, since they can quote nothing.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from probed import __version__
from probed.model import Json
from probed.model.probes import Asking, ProbeResult, Warn
from probed.model.status import DrillStatus, ProxyStatus, Snapshot, TargetStatus
from probed.model.traffic import Traffic
from probed.model.units import Incident
from probed.notify.wording import next_step, state_advice
from probed.text import clip, quote, redact, rfc3339, scrub
from probed.web import error_views, gpu_views
from probed.web.access import Caller

SCHEMA = 1
TEXT_MAX_CHARS = 2000
INCIDENTS_MAX = 200  # in one answer
HIDDEN_PROBLEM = "probed has a problem; the details need the token"
# A transient unit is described by its command line.
_COMMAND_LINES = {"ExecStart", "Command", "Description"}


# /status


def overview(snapshot: Snapshot, trusted: bool) -> Json:
    """`/status` without its targets."""
    return {
        "schema": SCHEMA,
        "ok": snapshot.ok,
        "time": rfc3339(snapshot.at),
        "host": snapshot.host,
        "instance": snapshot.instance,
        "probing": snapshot.probing,
        "peers": snapshot.peers,
        "version": __version__,
        "outdated": snapshot.outdated,
        "reloaded_at": _time(snapshot.reloaded_at),
        "start_settings": snapshot.start_settings,
        "dry_run": snapshot.dry_run,
        "problems": [_text(problem, trusted) or HIDDEN_PROBLEM for problem in snapshot.problems],
        "text_hidden": not trusted,
        **gpu_views.gpus(snapshot.gpus),
        "escalated_at": _time(snapshot.escalated_at),
    }


def target(status: TargetStatus, trusted: bool, *, has_token: bool = False) -> Json:
    probe = status.last_probe
    return {
        "state": status.state,
        "since": _time(status.since),
        "ok": status.ok,
        "unexplained": status.unexplained,
        "verdict": probe.verdict if probe else None,
        "cause": probe.cause if probe else None,
        "server_error": error_views.of_target(status, Caller(trusted, has_token)),
        "reason": _text(status.full_reason, trusted),
        "state_reason": _text(status.reason, trusted),
        "hold_reason": _text(status.hold_reason, trusted),
        "advice": _text(next_step(status), trusted),
        "state_advice": _text(state_advice(status), trusted),
        "hold": status.hold,
        "hold_until": _time(status.hold_until),
        "warnings": list(status.warnings),
        "warning_details": {name: _text(why, trusted) for name, why in status.warnings.items()},
        "paused_until": _time(status.paused_until),
        "muted": status.muted,
        "drill": status.drill,
        "turns": status.turns,
        "unit": status.unit,
        "model": status.model,
        "models": {
            name: _model(result, trusted) | {"asking": status.asking.get(name, Asking.FULL)}
            for name, result in status.models.items()
        },
        "server": status.server,
        "server_version": status.server_version,
        "restarts": status.restarts,
        "crashes": status.tally.crashes,
        "last_probe": _probe(probe, status.last_probe_age_s, trusted) if probe else None,
        "baseline": {
            "first_token_s": number(status.baseline_first_token_s),
            "tokens_per_s": number(status.baseline_tokens_per_s),
        },
        "gpus": [asdict(use) for use in status.gpus],
        "traffic": _traffic(status.traffic),
        "proxy": _proxy(status.proxy, trusted) if status.proxy else None,
    }


def _proxy(proxy: ProxyStatus, trusted: bool) -> Json:
    return asdict(proxy) | {"spare_problem": _text(proxy.spare_problem, trusted)}


def _model(result: ProbeResult | None, trusted: bool) -> Json:
    if result is None:
        return {"verdict": None, "cause": None, "detail": None}
    detail = _text(result.detail, trusted)
    return {"verdict": result.verdict, "cause": result.cause, "detail": detail}


def _probe(probe: ProbeResult, age_s: float | None, trusted: bool) -> Json:
    return {
        "time": rfc3339(probe.at),
        "age_s": number(age_s),
        "model": probe.model,
        "first_token_s": number(probe.first_token_s),
        "total_s": number(probe.total_s),
        "tokens_per_s": number(probe.tokens_per_s),
        "drift": number(probe.drift),
        "text": _text(probe.text, trusted),
        "quote": _text(probe.text and quote(probe.text), trusted),
        "reasoning": _text(probe.reasoning, trusted),
        "finish_reason": _text(probe.finish_reason, trusted),
        "detail": _text(probe.detail, trusted),
        "advice": _text(probe.advice, trusted),
        "findings": [
            {
                "rule": finding.rule,
                "cause": finding.cause,
                "measured": number(finding.measured),
                "threshold": number(finding.threshold),
                "detail": _text(finding.detail, trusted),
            }
            for finding in probe.findings
        ],
    }


def _traffic(traffic: Traffic) -> Json:
    return {
        "ok": traffic.ok,
        "unavailable": sum(traffic.causes.values()),
        "causes": dict(traffic.causes),
        "window": traffic.window,
        "window_degenerate": traffic.window_degenerate,
    }


# Operator actions and incidents


def reloaded(snapshot: Snapshot) -> Json:
    refusals = (
        f"{name}: {why}"
        for name, status in snapshot.targets.items()
        if (why := status.warnings.get(Warn.CANNOT_RESTART))
    )
    problems = [_text(problem, True) for problem in (*snapshot.problems, *refusals)]
    return {"schema": SCHEMA, "targets": len(snapshot.targets), "problems": problems}


def drill(status: DrillStatus) -> Json:
    return {"schema": SCHEMA, "passed": status.passed, **_scrubbed(asdict(status))}


def hidden(caller: Caller) -> Json:
    return {"text_hidden": not caller.trusted, "journal_hidden": not caller.has_token}


def incident(record: Incident, caller: Caller, *, evidence: bool = True) -> Json:
    trusted = caller.trusted
    view: Json = {
        "id": record.id,
        "time": rfc3339(record.at),
        "target": record.target,
        "unit": record.unit,
        "model": record.model,
        "server": record.server,
        "server_version": record.server_version,
        "method": record.method,
        "verdict": record.cause.verdict if record.cause else None,
        "cause": record.cause,
        "reason": scrub(record.reason) if trusted else None,
        "outcome": record.outcome,
        "outcome_detail": scrub(record.outcome_detail) if trusted else None,
        "recover_s": number(record.recover_s),
        "drill": record.drill,
    }
    if evidence:
        view["server_error"] = error_views.of_incident(record, caller)
        shown = {key: each for key, each in record.evidence.items() if key != "server_error"}
        shown = shown if caller.has_token else _without_logs_and_commands(shown)
        view["evidence"] = _scrubbed(shown) if trusted else None
    return view


def _without_logs_and_commands(evidence: Json) -> Json:
    """Hide the journal, where old incidents may hold prompts, and command lines with their keys."""

    def unit(facts: Any) -> Any:
        if not isinstance(facts, Mapping):
            return facts
        return {key: None if key in _COMMAND_LINES else unit(each) for key, each in facts.items()}

    hide = {"journal": lambda _: None, "unit": unit}
    return {key: hide[key](each) if key in hide else each for key, each in evidence.items()}


def _scrubbed(value: Any) -> Any:
    """Stored data as JSON, scrubbed again for secrets that probed has read since saving it."""
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, float):
        return number(value)
    if isinstance(value, Mapping):
        return dict(_entries(value.items()))
    if isinstance(value, list | tuple):
        return [_scrubbed(item) for item in value]
    return value


def _entries(items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    for key, value in items:
        if key == "at" and isinstance(value, int | float):
            yield "time", rfc3339(value)
        else:
            yield str(key), _scrubbed(value)


def number(value: float | None) -> float | None:
    """Rounded, or None for NaN and infinity, which JSON lacks."""
    return round(value, 4) if value is not None and math.isfinite(value) else None


def _time(at: float | None) -> str | None:
    return None if at is None else rfc3339(at)


def _text(text: str | None, trusted: bool) -> str | None:
    if not trusted:
        return None
    return text and clip(redact(text), TEXT_MAX_CHARS)
