"""A unit's phase, given how its last run ended, and whether anyone asked for that. No I/O."""

from probed.control.systemd import errors
from probed.control.systemd.ending import Ending, LastRun
from probed.control.systemd.phase import INFINITY, phase_of
from probed.model import Json
from probed.model.units import Phase, Scope, UnitStatus

_SEEN = {
    Ending.EXITED: "exited with success, and nobody stopped it",
    Ending.KILLED: "was ended by a signal, and not by a stop",
    Ending.NOT_STARTED: "did not start again: a dependency failed, or a condition was unmet",
    Ending.UNKNOWN: "went down unseen by probed, and a stop can look the same",
}
_STOPPED = UnitStatus(phase=Phase.STOPPED)
_CRASHED = UnitStatus(phase=Phase.CRASHED)


def unasked(unit: Json, scope: Scope, seen: str, *, exited: bool = False) -> UnitStatus:
    name, systemctl = unit["Id"], errors.systemctl(scope)
    detail = (
        f"{name} {seen}; see `{systemctl} status {name}`, then `{systemctl} start {name}` "
        f"if it should run, or `{systemctl} stop {name}` if not"
    )
    detail += "; `restart_on: [exit]` restarts it after such an exit" if exited else ""
    return UnitStatus(phase=Phase.STOPPED, detail=detail, unasked=True, exited=exited)


def while_inactive(unit: Json, scope: Scope, run: LastRun) -> UnitStatus:
    # After a failure, only `reset-failed` makes it inactive.
    if not run.invocation or run.ending not in _SEEN:
        return _STOPPED
    exited = run.ending is Ending.EXITED
    if exited and any(trigger.endswith(".socket") for trigger in unit["TriggeredBy"]):
        return _STOPPED  # it was idle
    return unasked(unit, scope, _SEEN[run.ending], exited=exited)


def while_failed(unit: Json, scope: Scope, run: LastRun) -> UnitStatus:
    if run.ending is Ending.STOP:
        return _STOPPED
    by_order = phase_of(unit)
    if by_order is Phase.CRASHED:
        return _CRASHED
    if run.ending is Ending.NOT_STARTED:
        return unasked(unit, scope, _SEEN[run.ending])
    if _ran_out(unit):
        return unasked(unit, scope, "reached its `RuntimeMaxSec=`")
    if run.ending is Ending.FAILED:
        return _CRASHED
    if by_order is None:
        seen = "failed while starting, unseen by probed, and a stop can look the same"
        return unasked(unit, scope, seen)
    # With STOPPING=1, a server leaves `active` before it exits, just as on a stop.
    if unit.get("NotifyAccess", "none") != "none" and unit["Result"] != "timeout":
        return unasked(unit, scope, _SEEN[Ending.UNKNOWN])
    return _STOPPED


def _ran_out(unit: Json) -> bool:
    ran = unit["ActiveExitTimestampMonotonic"] - unit["ActiveEnterTimestampMonotonic"]
    return bool(unit.get("Result") == "timeout" and ran >= unit.get("RuntimeMaxUSec", INFINITY))
