"""Turn each thing that the doctor has observed into a diagnosis."""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from probed.client.api import VersionMatch, compare_versions
from probed.config import Address, Target
from probed.control.engine import DOCKER, find_socket, program_for
from probed.control.port_owner import Listener, may_serve
from probed.control.systemd.names import PLACEHOLDER
from probed.model import Json
from probed.model.causes import Cause
from probed.model.commands import LOG_LINES
from probed.model.probes import ProbeResult, Skip
from probed.model.units import Phase, UnitStatus
from probed.probe.followups.sequence import RELOADS_FIX, RELOADS_PROBLEM
from probed.probe.once import was_busy
from probed.setup import proxy
from probed.setup.layout import PROXY_SOCKET, Layout, with_sudo
from probed.setup.named import unit_for
from probed.setup.proxy import SocketUnit
from probed.text import duration, quote

GRACE_MARGIN = 2  # a cold disk cache easily doubles a load
_LAST_LINES = f"logs --tail {LOG_LINES}"

Typed = Callable[[str], str]  # from a verb such as `install` to the command that is to be typed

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
    """How bad a diagnosis is. The worst one is the exit code."""

    OK = 0
    WARN = 1
    FAIL = 2


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The result of one check, and one line of the doctor's output."""

    name: str
    grade: Grade
    detail: str
    fix: str = ""


def version_mismatch(status: Json, installed: str) -> str:
    """How the running daemon differs from the installed probed, or "" if it does not."""
    match = compare_versions(status["version"], installed)
    if match is not VersionMatch.SAME:
        running = quote(str(status["version"]))
        return f"the daemon runs version {running}, which is {match.value} this probed, {installed}"
    return "the daemon is older than probed's installed files" if status["outdated"] else ""


def answers(
    target: Target,
    server: str | None,
    results: Mapping[str, ProbeResult],
    command: Typed = with_sudo,
) -> Iterator[Diagnosis]:
    """Diagnose the server, its key and its models from one probe. Stops at the first fault."""
    model, first = next(iter(results.items()))
    cause = first.cause
    key = target.api_key_file or (target.api_key_env and f"${target.api_key_env}")
    about_model = cause is Cause.NOT_FOUND and target.model != "auto" and server
    if cause is Cause.AUTH:
        fix = f"put the server's key in {key}" if key else "set `api_key_file` or `api_key_env`"
        yield Diagnosis("key", Grade.FAIL, first.detail, fix)
    elif cause and not (model or about_model):
        yield _failed_probe("server", cause, first.detail, was_busy(first), _log(target, model))
    else:
        yield Diagnosis("server", Grade.OK, f"{server} at {target.url}")
        if key:
            yield Diagnosis("key", Grade.OK, f"from {key}, and not refused")
        yield from (_model(target, model, result, command) for model, result in results.items())


def _model(target: Target, model: str, result: ProbeResult, command: Typed) -> Diagnosis:
    name = quote(model)
    if result.skip is Skip.RELOADS:
        again = command(f"rebaseline {target.name}")
        fix = f"{RELOADS_FIX}; to have it probed as usual again, run `{again}`"
        return Diagnosis("model", Grade.WARN, f"{name}: {RELOADS_PROBLEM}", fix)
    if result.skip:  # asleep, which is no fault
        return Diagnosis("model", Grade.OK, f"{name}: {result.reason}" if model else result.reason)
    if result.cause is Cause.NOT_FOUND:
        fix = "set `model` to one that the server has, or to auto"
        return Diagnosis("model", Grade.FAIL, result.reason, fix)
    if result.cause:
        detail, log = f"{name}: {result.reason}", _log(target, model)
        return _failed_probe("model", result.cause, detail, was_busy(result), log)
    if result.warnings:
        return Diagnosis(
            "model", Grade.WARN, f"{name}: {'; '.join(result.warnings.values())}", result.advice
        )
    said = quote(result.text or result.reasoning) if result.text or result.reasoning else "well"
    return Diagnosis("model", Grade.OK, f"{name} answers {said} in {duration(result.total_s)}")


def _failed_probe(name: str, cause: Cause, detail: str, busy: bool, log: str) -> Diagnosis:
    if busy or cause in {Cause.LOADING, Cause.OVERLOADED}:
        return Diagnosis(
            name, Grade.WARN, detail, "run this again when the server is ready and idle"
        )
    fix = _SERVER_FIXES.get(cause, f"restart the server, and look for the reason in {log}")
    return Diagnosis(name, Grade.FAIL, f"{detail} [{cause}]", fix)


def _log(target: Target, model: str) -> str:
    """Where the server's log is, as a command if that is known."""
    if unit := unit_for(target, model):
        return f"`{Layout.of(target.scope).journalctl(unit)}`"
    return f"`{_engine(target, _LAST_LINES)}`" if target.container else "its log"


def _engine(target: Target, verb: str) -> str:
    """How to type a command for the target's container."""
    program = program_for(find_socket(target.container_socket) or DOCKER, podman=False)
    return f"{program} {verb} {shlex.quote(target.container or '')}"


def unit_state(target: Target, unit: str, status: UnitStatus, in_use: bool) -> Diagnosis:
    """Diagnose a unit's state. Of a map of units, only the one `in_use` has to run."""
    if status.phase in {Phase.MISSING, Phase.UNKNOWN}:
        return Diagnosis("unit", Grade.FAIL, status.detail, status.fix)
    layout = Layout.of(target.scope)
    if status.phase is Phase.CRASHED:
        fix = f"look for the reason in `{layout.journalctl(unit)}`"
        return Diagnosis("unit", Grade.FAIL, f"{unit} has crashed", fix)
    if status.phase is Phase.RUNNING or status.on_demand or not in_use:
        return Diagnosis("unit", Grade.OK, f"{unit} is {status.phase}")
    detail = f"{unit} is {status.phase}, and probed will not start it"
    fix = f"if it should be up, run `{layout.typed_systemctl('start', unit)}`"
    return Diagnosis("unit", Grade.WARN, detail, fix)


def no_unit(target: Target, listener: Listener | None) -> Diagnosis:
    """Diagnose a target for which there is nothing to restart."""
    fix = "set `unit`, `container` or `restart_command`"
    if target.unit == "auto":
        why = listener.not_restartable if listener else "nothing here listens on its port"
        return Diagnosis("unit", Grade.FAIL, f"`unit: auto` finds none: {why}", fix)
    if listener and listener.restartable:
        fix = f"set {_setting(target, listener)}"
    return Diagnosis("unit", Grade.WARN, "none is set, so probed cannot restart this server", fix)


def port_owner(
    target: Target, unit: str, listener: Listener, tied: Collection[str] | None = ()
) -> Diagnosis:
    """Check that `unit` serves the port. `tied`: the units that restart along with it."""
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
    """Compare `grace` with how long starts and recoveries have taken."""
    given = f"{duration(target.grace)} to load a model"
    if not loads_s:
        return Diagnosis("grace", Grade.OK, f"{given}; no load has been timed yet")
    slowest = max(loads_s)
    detail = f"{given}; the slowest start or recovery took {duration(slowest)}"
    if target.grace >= slowest * GRACE_MARGIN:
        return Diagnosis("grace", Grade.OK, detail)
    minutes = int(slowest * GRACE_MARGIN // 60) + 1
    fix = f"set `grace: {minutes}m`, or probed may restart the server while it loads"
    return Diagnosis("grace", Grade.FAIL if slowest > target.grace else Grade.WARN, detail, fix)


def container_state(target: Target, status: UnitStatus) -> Diagnosis:
    name = f"container {status.name}"
    if status.phase in {Phase.MISSING, Phase.UNKNOWN}:
        # A unit commonly removes its container when it stops.
        removed = status.phase is Phase.MISSING and target.unit
        grade = Grade.WARN if removed else Grade.FAIL
        return Diagnosis("container", grade, status.detail, status.fix)
    if status.phase is Phase.CRASHED:
        fix = f"look for the reason in `{_engine(target, _LAST_LINES)}`"
        return Diagnosis("container", Grade.FAIL, f"{name} has crashed", fix)
    if status.phase is Phase.RUNNING:
        return Diagnosis("container", Grade.OK, f"{name} is running")
    detail = status.explanation or f"{name} is {status.phase}"
    fix = f"if it should be up, run `{_engine(target, 'start')}` (or `unpause`, if it is paused)"
    return Diagnosis("container", Grade.WARN, detail, fix)


def proxy_socket(
    target: Target,
    addresses: Collection[Address],
    listeners: Sequence[Listener],
    unit: SocketUnit | None,
    reinstall: str,
) -> Diagnosis:
    """Check that the socket unit holds the proxy's addresses, on which `listeners` listen.

    `unit` is None if no service is installed. `reinstall` is the advice to install again.
    """
    if unit and (other := next((each for each in listeners if not unit.owns(each)), None)):
        detail, fix = proxy.conflict(target, other)
        return Diagnosis("socket", Grade.FAIL, detail, f"{fix}; then {reinstall}")
    if not listeners:
        fix = reinstall if unit else f"{reinstall}, or `probed proxy`"
        return Diagnosis("socket", Grade.FAIL, f"nothing listens on {target.proxy}", fix)
    if unit is None or not set(addresses) <= {proxy.bound(e) for e in listeners if unit.holds(e)}:
        detail = (
            f"{PROXY_SOCKET} does not hold {target.proxy}, so clients are refused whenever the "
            "proxy restarts"
        )
        return Diagnosis("socket", Grade.WARN, detail, reinstall)
    if not unit.enabled:
        return Diagnosis("socket", Grade.WARN, f"{PROXY_SOCKET} will not start at boot", reinstall)
    return Diagnosis("socket", Grade.OK, f"{PROXY_SOCKET} holds {target.proxy}")


def bypass(target: Target, server: Listener | None, layout: Layout) -> Iterator[Diagnosis]:
    """Warn if other machines can reach a proxied server itself."""
    if server and not proxy.is_loopback(server.host):
        yield Diagnosis(
            "exposure",
            Grade.WARN,
            f"the server itself listens on {proxy.bound(server)}, so other machines can reach it "
            "without the proxy",
            f"make it listen on 127.0.0.1 only; `{layout.command(f'proxy add {target.name}')}` "
            "does that for Ollama, and otherwise says how",
        )
