"""What `probed doctor` concludes from each thing that it has seen. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from probed.config import Target
from probed.control.systemd.errors import systemctl
from probed.control.systemd.holder import may_serve
from probed.control.systemd.names import PLACEHOLDER
from probed.control.systemd.ports import Listener
from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Skip
from probed.model.units import Phase, UnitStatus
from probed.probe.once import was_busy
from probed.text import duration, quote

GRACE_MARGIN = 2  # a cold disk cache easily doubles a load

_SERVER_FIXES = {
    Cause.REFUSED: "start the server, or correct `url`",
    Cause.DNS: "correct the host in `url`",
    Cause.TLS: "correct the scheme in `url`, or name the certificate's authority in `ca_file`",
    Cause.NOT_A_MODEL_SERVER: "correct `url`; `probed init --dry-run` shows the servers here",
    Cause.NOT_FOUND: "correct `url`, or `server` if it is set",
    Cause.BAD_REQUEST: "check `model`, `extra_body` and `max_tokens`",
    Cause.GRAMMAR: "check `extra_body` and `json_probe`",
}


class Grade(IntEnum):
    """Also the exit code."""

    OK = 0
    WARN = 1
    FAIL = 2


@dataclass(frozen=True, slots=True)
class Diagnosis:
    name: str
    grade: Grade
    detail: str
    fix: str = ""


def answers(
    target: Target, server: str | None, results: Mapping[str, ProbeResult]
) -> Iterator[Diagnosis]:
    """The server, the key and the models. A broken link hides those after it."""
    model, first = next(iter(results.items()))
    cause = first.cause
    key = target.api_key_file or (target.api_key_env and f"${target.api_key_env}")
    about_model = cause is Cause.NOT_FOUND and target.model != "auto" and server
    if cause is Cause.AUTH:
        fix = f"put the server's key in {key}" if key else "set `api_key_file` or `api_key_env`"
        yield Diagnosis("key", Grade.FAIL, first.detail, fix)
    elif cause and not (model or about_model):
        yield _trouble("server", cause, first.detail, was_busy(first))
    else:
        yield Diagnosis("server", Grade.OK, f"{server} at {target.url}")
        if key:
            yield Diagnosis("key", Grade.OK, f"from {key}, and not refused")
        yield from (_model(model, result) for model, result in results.items())


def _model(model: str, result: ProbeResult) -> Diagnosis:
    name = quote(model)
    if result.skip is Skip.RELOADS:
        detail, _, fix = result.reason.partition("; ")
        return Diagnosis("model", Grade.WARN, f"{name}: {detail}", fix)
    if result.skip:  # asleep, which is no fault
        return Diagnosis("model", Grade.OK, f"{name}: {result.reason}" if model else result.reason)
    if result.cause is Cause.NOT_FOUND:
        fix = "set `model` to one that the server has, or to auto"
        return Diagnosis("model", Grade.FAIL, result.reason, fix)
    if result.cause:
        return _trouble("model", result.cause, f"{name}: {result.reason}", was_busy(result))
    if result.warnings:
        return Diagnosis(
            "model", Grade.WARN, f"{name}: {'; '.join(result.warnings.values())}", result.advice
        )
    said = quote(result.text or result.reasoning) if result.text or result.reasoning else "well"
    return Diagnosis("model", Grade.OK, f"{name} answers {said} in {duration(result.total_s)}")


def _trouble(name: str, cause: Cause, detail: str, busy: bool) -> Diagnosis:
    if busy or cause in {Cause.LOADING, Cause.OVERLOADED}:
        return Diagnosis(
            name, Grade.WARN, detail, "run this again when the server is ready and idle"
        )
    fix = _SERVER_FIXES.get(cause, "see the server's log; this is a fault that probed restarts for")
    return Diagnosis(name, Grade.FAIL, f"{cause}: {detail}", fix)


def unit_state(target: Target, unit: str, status: UnitStatus, in_use: bool) -> Diagnosis:
    """`in_use`: it should be running, unlike the other units of a map."""
    if status.phase in {Phase.MISSING, Phase.UNKNOWN}:
        detail, _, fix = status.detail.partition("; ")
        return Diagnosis("unit", Grade.FAIL, detail, fix)
    command = systemctl(target.scope)
    if status.phase is Phase.CRASHED:
        return Diagnosis(
            "unit", Grade.FAIL, f"{unit} has crashed", f"see `{command} status {unit}`"
        )
    if status.phase is Phase.RUNNING or status.on_demand or not in_use:
        return Diagnosis("unit", Grade.OK, f"{unit} is {status.phase}")
    detail = f"{unit} is {status.phase}, and probed leaves it so"
    return Diagnosis("unit", Grade.WARN, detail, f"`{command} start {unit}` if it should run")


def no_unit(target: Target, listener: Listener | None) -> Diagnosis:
    fix = "set `unit`, `container` or `restart_command`"
    if target.unit == "auto":
        why = listener.not_restartable if listener else "nothing here listens on its port"
        return Diagnosis("unit", Grade.FAIL, f"`unit: auto` finds none: {why}", fix)
    if listener and listener.restartable:
        fix = f"set {_setting(target, listener)}"
    return Diagnosis("unit", Grade.WARN, "none is set, so probed only watches", fix)


def port_owner(
    target: Target, unit: str, listener: Listener, tied: Collection[str] | None = ()
) -> Diagnosis:
    """`unit` is a real name, and `tied` is from `holder.ties`."""
    if (listener.unit, listener.scope) == (unit, target.scope):
        if listener.not_restartable:
            fix = "name the model server's own unit, or use `restart_command`"
            return Diagnosis("port", Grade.WARN, listener.not_restartable, fix)
        return Diagnosis("port", Grade.OK, f"{unit} owns port {listener.port}")
    # With a unit for each model, a proxy in front of them may rightly hold the port.
    one_unit = isinstance(target.unit, str) and PLACEHOLDER not in target.unit
    tied = tied if listener.scope == target.scope else ()
    if listener.restartable and one_unit and not may_serve(unit, tied, listener.unit or ""):
        detail = f"wrong unit: port {listener.port} belongs to {listener.unit}, not to {unit}"
        return Diagnosis("port", Grade.FAIL, detail, f"set {_setting(target, listener)}")
    why = listener.not_restartable or f"{listener.unit} holds it"
    detail = f"cannot tell whether {unit} is behind port {listener.port}: {why}"
    return Diagnosis(
        "port", Grade.WARN, detail, f"make sure that restarting {unit} restarts this server"
    )


def _setting(target: Target, listener: Listener) -> str:
    scope = f" and `scope: {listener.scope}`" if listener.scope != target.scope else ""
    return f"`unit: {listener.unit}`{scope}"


def grace(target: Target, loads_s: Sequence[float]) -> Diagnosis:
    """`loads_s`: how long starts and recoveries have been seen to take."""
    given = duration(target.grace)
    if not loads_s:
        return Diagnosis("grace", Grade.OK, f"{given}; no load has been timed yet")
    slowest = max(loads_s)
    detail = f"{given}; the slowest start or recovery took {duration(slowest)}"
    if target.grace >= slowest * GRACE_MARGIN:
        return Diagnosis("grace", Grade.OK, detail)
    minutes = int(slowest * GRACE_MARGIN // 60) + 1
    fix = f"set `grace: {minutes}m`, or a load may be taken for a fault"
    return Diagnosis("grace", Grade.FAIL if slowest > target.grace else Grade.WARN, detail, fix)
