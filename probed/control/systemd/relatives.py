"""A stop that reaches a `failed` unit through a dependency is dropped. The other unit shows it."""

from probed.control.systemd.phase import frozen, phase_of
from probed.model import Json
from probed.model.units import Phase

RELATIVES_MAX = 64

_STOP_WITH = ("PartOf", "BindsTo", "Requires", "Requisite", "StopPropagatedFrom")
_RIVALS = ("Conflicts", "ConflictedBy")


def relatives(unit: Json) -> list[str]:
    """Those whose stop, or start, would stop this unit if it ran."""
    names = dict.fromkeys(name for kind in (*_RIVALS, *_STOP_WITH) for name in unit.get(kind, ()))
    return list(names)[:RELATIVES_MAX]


def is_rival(unit: Json, other: str) -> bool:
    return any(other in unit.get(kind, ()) for kind in _RIVALS)


def why_stopped(unit: Json, other: Json, job_type: str, crashed_at: int) -> str:
    """How `other`, with that job queued, has stopped `unit` since its crash; "" if it has not."""
    name = other["Id"]
    if is_rival(unit, name):
        # Whenever it started, a start of this unit would now stop it.
        up = other["ActiveState"] not in {"inactive", "failed"} or job_type == "start"
        if up or other["InactiveExitTimestampMonotonic"] > crashed_at:
            return f"{name}, which conflicts with it, was started"
        return ""
    # systemd stops these by itself, because of the crash.
    if other.get("StopWhenUnneeded") or unit["Id"] in other.get("BindsTo", ()):
        return ""
    left = other["ActiveExitTimestampMonotonic"] > crashed_at
    if job_type == "stop" or (
        left and phase_of(other, job_type) is Phase.STOPPED and not frozen(other)
    ):
        return f"{name}, which it depends on, was stopped"
    return ""
