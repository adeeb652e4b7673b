"""What alerts say. No I/O and no clock."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from probed.detect import Finding
from probed.model.causes import Cause, Verdict
from probed.model.gpus import GpuFault
from probed.model.probes import Warn
from probed.model.server_errors import WHERE_THE_LINE_IS
from probed.model.status import SpareState, State, TargetStatus
from probed.model.traffic import EXCERPT_CHARS, Judged, generation_params
from probed.model.units import Hold, Incident, Method, Outcome
from probed.notify.alert import Kind
from probed.notify.error_wording import error_advice, with_holders
from probed.notify.gpu_wording import faults_in_words, gpu_advice
from probed.notify.rules import OUTAGE, alerts_for
from probed.text import clip, duration, printable, quote, redact

DETAIL_CHARS = 400
DRILL_ADVICE = "This is a drill, and nothing is wrong."

_HEADLINES = {
    Kind.UNHEALTHY: "is unhealthy",
    Kind.HELD: "is unhealthy and cannot be restarted now",
    Kind.GAVE_UP: "is still failing, and probed gave up",
    Kind.MISCONFIGURED: "is misconfigured",
    Kind.STOPPED: "has stopped, and nobody was seen to ask for that",
    Kind.DRIFT: "has drifted from its baseline",
    Kind.SLOW: "is slow",
    Kind.CPU_FALLBACK: "fell back to the CPU",
    Kind.SAMPLING_LOOP: "loops with its sampling settings",
    Kind.STARVED: "is too busy to be probed",
    Kind.SPIKE: "has a spike of degenerate replies",
    Kind.TEMPLATE: "leaks turn markers after its reply",
    Kind.PROBE_RELOADS: "has a model that is seldom probed, since a probe reloads it",
    Kind.LOAD_FAILED: "cannot load a model that users ask for",
    Kind.PROXY_DOWN: "has a proxy that probed does not hear from",
    Kind.PROXY_UNRESPONSIVE: "cannot be reached: its proxy is not responding",
    Kind.PROXY_FAILING: "fails nearly every request through the proxy",
    Kind.FLEET: "cannot use etcd",
    Kind.CONFIG: "runs on its last good config, not on the file",
    Kind.MEMORY: "is on course to run out of memory",
    Kind.DEEP: "greets soundly, but fails a deep probe",
    Kind.TOOLS: "greets soundly, but its tool calls have stopped working",
    Kind.NEVER_PASSED: "has a model that has never passed a probe",
    Kind.RECURRING: "keeps needing restarts",
    Kind.CORRUPTED_REQUESTS: "reports NaN in users' requests",
    Kind.CANNOT_RESTART: "could not be restarted if it failed",
}
_NOT_FROM_PROBES = {
    Kind.PROXY_DOWN,
    Kind.PROXY_UNRESPONSIVE,
    Kind.PROXY_FAILING,
    Kind.SPIKE,
    Kind.CANNOT_RESTART,
    Kind.NEVER_PASSED,
    Kind.RECURRING,
    Kind.CORRUPTED_REQUESTS,
}
_FROM_ERRORS = {*OUTAGE, Kind.LOAD_FAILED}  # the server's error, where one is known, explains these
_PENALTIES = "If replies loop, raise the temperature or add a frequency or presence penalty."
_ADVICE: Mapping[Kind | Hold | Verdict | None, str] = {
    Kind.GAVE_UP: "Restarts have not cured it. Check the model file, the GPU and the server's log, "
    "then run `probed resume NAME --refill`",
    Kind.MISCONFIGURED: "No restart can cure this. Check the URL, model and key: probed doctor",
    Kind.STOPPED: "It may have been stopped on purpose, so probed leaves it down. The server's "
    "log should say why. Start it if it should run.",
    Kind.CRASHED: "Look for the cause in the server's and kernel's logs.",
    Kind.DRIFT: "If you changed the model or the server on purpose, run `probed rebaseline NAME`",
    Kind.SLOW: "Check the GPU for throttling, and for other programs that use it.",
    Kind.CPU_FALLBACK: "Check the GPU's driver and free memory. If the model is meant to run as it "
    "does now, run `probed rebaseline NAME`",
    Kind.SAMPLING_LOOP: _PENALTIES,
    Kind.STARVED: "Give the server another slot, or less load.",
    Kind.SPIKE: "While probes pass, suspect the prompts or the sampling settings. If one "
    f"conversation keeps causing it, start that one afresh. {_PENALTIES}",
    Kind.TEMPLATE: "Check the model's chat template and stop tokens. No restart cures this.",
    Kind.PROBE_RELOADS: "Give `extra_body` the load options that your clients send.",
    Kind.LOAD_FAILED: "The server's log should say why. Check free memory and the model's file.",
    Kind.PROXY_DOWN: "Its users are unguarded, or not served at all. Run: probed doctor",
    Kind.PROXY_UNRESPONSIVE: "systemd restarts a frozen proxy. If this lasts, read `journalctl -u "
    "probed-proxy`, and run `sudo systemctl restart probed-proxy`",
    Kind.PROXY_FAILING: "The proxy passes on the client's Host header. If `url` names a gateway "
    "that routes by name, point it at the server itself. Otherwise the server's log should say "
    "why; it may be one client's mistake.",
    Kind.CONFIG: "Check the file with `probed validate`, mend it or free the port that it names, "
    "and run `probed reload`",
    Kind.MEMORY: "probed will restart it between two requests once memory is short. Restart it "
    "sooner if another time suits you better.",
    Kind.DEEP: "It has not been seen to pass, so a restart may not cure it. Suspect the server's "
    "flags: context size, KV cache type, flash attention, parallel slots.",
    Kind.TOOLS: "Check the chat template and the server's flags for tools, such as --jinja or "
    "--tool-call-parser. If the change is intended, run `probed rebaseline NAME`",
    Kind.NEVER_PASSED: "probed restarts nothing for this. If it is meant to chat, check its chat "
    "template and its file's checksum. Otherwise set a `prompt` that it can complete.",
    Kind.RECURRING: "probed goes on restarting it for as long as the cures hold. Look for the "
    "cause with `probed report` and `probed incidents`",
    Kind.CORRUPTED_REQUESTS: "probed restarts it only if its own probes fail too. Look at the "
    "server's log and the GPU's error counts. If it goes on, restart the server.",
    Kind.CANNOT_RESTART: "Until this is mended, probed only watches it. Check with `probed doctor`",
    Kind.FLEET: "Check `fleet` and etcd with `probed doctor`",
    Kind.DEGENERATE_REPORT: f"One bad reply can come from its prompt. {_PENALTIES}",
    Hold.DENIED: "Restart it yourself, then find out what probed lacks with `probed doctor`",
    Hold.NO_UNIT: "Restart it yourself. With a unit or a restart_command, probed would.",
    Hold.DRY_RUN: "Restart it yourself. Without dry_run, probed would.",
    Hold.PAUSED: "To let probed restart it, run `probed resume NAME`",
    Hold.PROOF: "Restart it yourself if nobody is being served. With `unit` or `container`, or "
    "the server's metrics switched on, probed could tell.",
    Hold.GRACE: "The restart waits until `grace` is over. Restart it yourself if that is too late, "
    "and shorten `grace` if the server loads faster.",
    Hold.BUDGET: "It keeps failing after restarts. Look for the pattern with `probed report`. To "
    "let probed restart it now, run `probed resume NAME --refill`",
    Verdict.DEGENERATE: "If this comes back, check the model file's checksum and the GPU's memory.",
    Verdict.HTTPERROR: "The server's log should say why it fails requests.",
    Verdict.UNREACHABLE: "Look for the cause in the server's and kernel's logs.",
}

_LOOKALIKES = str.maketrans("<>[]*`~|", "‹›［］∗'∼¦")
# An @ or _ inside a word is not markup, and is kept for the sake of unit and model names.
_MARKUP = re.compile(
    r"(?i)(?<![a-z0-9])@|@(?=everyone|here|channel|all|room)|&(?=#?\w+;)"
    r"|(?<![a-z0-9])_|_(?![a-z0-9])|:(?=//)"
)
_FULL_WIDTH = {"@": "＠", "&": "＆", "_": "＿", ":": "："}


@dataclass(frozen=True, slots=True)
class AlertText:
    headline: str  # follows the target's name
    details: Mapping[str, str | None]


def without_markup(text: str) -> str:
    """One line that no chat service reads as a mention, a link or markup."""
    line = clip(printable(redact(text)[: DETAIL_CHARS + 1]), DETAIL_CHARS).translate(_LOOKALIKES)
    return _MARKUP.sub(lambda found: _FULL_WIDTH[found[0]], line)


def opened(kind: Kind, status: TargetStatus) -> AlertText:
    evidence: dict[str, str | None]
    if kind is Kind.STOPPED:  # the last probe is from before the stop
        evidence = {"status": status.full_reason or status.state}
    elif kind in OUTAGE:
        evidence = {"status": status.full_reason, "hold": status.hold, **_probe(status)}
        evidence["gpu"] = faults_in_words(status.gpu_faults)
        evidence["spare"] = _spare(status)
    else:
        evidence = {"warning": status.warnings[Warn(kind)], "status": status.full_reason}
        evidence |= {} if kind in _NOT_FROM_PROBES else _probe(status)
    if kind in _FROM_ERRORS:
        evidence = {"error": _error(status), **evidence}
    advice = _advice(kind, status, _own_advice(status))
    return AlertText(_HEADLINES[kind], {**evidence, **_identity(status), "advice": advice})


def next_step(status: TargetStatus) -> str:
    """What to do about the target: the advice of its worst alert, else of its last probe."""
    return _worst_advice(status, _own_advice(status))


def state_advice(status: TargetStatus) -> str:
    """`next_step` without the last probe's own advice, which can quote the model."""
    return _worst_advice(status, own="")


def about_gpus(faults: Collection[GpuFault], targets: Iterable[str]) -> AlertText:
    """`targets` are those that use a GPU with a fault."""
    details = {"gpu": faults_in_words(faults), "used_by": ", ".join(targets)}
    return AlertText("has found a GPU fault", {**details, "advice": gpu_advice(faults)})


def about_itself(kind: Kind, problem: str) -> AlertText:
    """For an alert about probed itself."""
    return AlertText(_HEADLINES[kind], {"status": problem, "advice": _ADVICE[kind]})


def restarted(status: TargetStatus, incident: Incident) -> AlertText:
    verb = {Method.UNLOAD: "unloaded", Method.ESCALATE: "escalated"}.get(
        incident.method, "restarted"
    )
    advice = f"The evidence is kept. See: probed incidents {incident.id}"
    failed = incident.outcome in {Outcome.FAILED, Outcome.DENIED, Outcome.STOPPED}
    return AlertText(
        f"could not be {verb}" if failed else f"was {verb}",
        {
            "error": _error(status),
            "reason": incident.reason,
            "outcome": incident.outcome_detail,
            **_probe(status),
            **_identity(status),
            "gpu": faults_in_words(status.gpu_faults),
            "advice": f"{gpu_advice(status.gpu_faults)} {advice}".strip(),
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
            **_identity(status),
            "advice": error_advice(status) or _ADVICE[Kind.CRASHED],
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
    kinds: Iterable[Kind], status: TargetStatus | None, missing: Iterable[str] = ()
) -> AlertText:
    """`status` is None if the target was removed from the config."""
    headline = f"no longer has the alert {', '.join(sorted(kinds))}"
    if status is None:
        return AlertText(headline, {"status": "the target was removed from the config"})
    details = {"status": status.full_reason or status.state, **_identity(status)}
    if models := ", ".join(sorted(missing)):
        details["status"] = "the model that failed is gone, and nothing confirmed a cure"
        details["model"] = models
    return AlertText(headline, details)


def degenerate_report(status: TargetStatus, judged: Judged) -> AlertText:
    return AlertText(
        "gave an application a degenerate reply",
        {
            "cause": judged.cause,
            "findings": _findings(judged.findings),
            "reply": judged.excerpt and quote(judged.excerpt, EXCERPT_CHARS),
            "parameters": _parameters(judged.params),
            "status": "a report restarts nothing; it brings the next probe forward",
            **_identity(status),
            "model": judged.model or status.model,
            "advice": _ADVICE[Kind.DEGENERATE_REPORT],
        },
    )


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
    return f"{error.kind.in_words}; {WHERE_THE_LINE_IS}" if error.logged else error.kind.in_words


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


def _needs_a_person(status: TargetStatus) -> list[Kind]:
    """The target's alerts, worst first, except for an outage that a restart is dealing with."""
    restarting = status.state is State.RESTARTING
    return [kind for kind in alerts_for(status) if not (restarting and kind in OUTAGE)]


def _own_advice(status: TargetStatus) -> str:
    return status.last_probe.advice if status.last_probe else ""


def _worst_advice(status: TargetStatus, own: str) -> str:
    kinds = _needs_a_person(status)
    if status.server_error and not (kinds and kinds[0] in _FROM_ERRORS):
        return error_advice(status)
    return _advice(kinds[0], status, own) if kinds else own


def _after_mending(kind: Kind, status: TargetStatus) -> str:
    """What brings the server back once the cause of its error is gone, unless probed does."""
    if kind is Kind.GAVE_UP or status.hold is Hold.BUDGET:
        return f"Then run `probed resume {status.name} --refill`"
    queued = status.hold in {None, Hold.FLEET, Hold.TURN}
    return "" if queued and kind is not Kind.STOPPED else "Then restart the server."


def _advice(kind: Kind, status: TargetStatus, own: str) -> str:
    if kind is Kind.GPU or status.hold is Hold.GPU:
        return gpu_advice(status.gpu_faults)
    if status.server_error and kind in _FROM_ERRORS and not status.drill:
        return f"{error_advice(status)} {_after_mending(kind, status)}".strip()
    if kind is Kind.LOAD_FAILED:
        return with_holders(status, _ADVICE[kind])
    if kind in _NOT_FROM_PROBES or kind is Kind.STOPPED:
        return _ADVICE[kind]
    if kind not in OUTAGE:
        return own or _ADVICE[kind].replace("NAME", status.name)
    if status.drill:
        return DRILL_ADVICE
    verdict = status.last_probe.verdict if status.last_probe else None
    hold = None if status.hold is Hold.FLEET else status.hold  # the same key as Kind.FLEET
    general = next((_ADVICE[key] for key in (kind, hold, verdict) if key in _ADVICE), "")
    general = general.replace("NAME", status.name)
    # The general advice comes last, since it may end in a command.
    return " ".join(filter(None, [gpu_advice(status.gpu_faults), own and f"{own}.", general]))
