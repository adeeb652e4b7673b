"""What a unit's state means for the record of outages: is a target down, why, and since when."""

from functools import partial

from probed.history import outages
from probed.history.outages import Downtime, Healer
from probed.model.probes import Warn
from probed.model.status import State, TargetStatus
from probed.model.units import Phase
from probed.recovery.state import Condition, ModelEvidence, Unit

_UP = frozenset({State.HEALTHY, State.BUSY, State.ASLEEP})


def is_up(status: TargetStatus) -> bool:
    return status.state in _UP


def downtime(unit: Unit, status: TargetStatus, now: float) -> Downtime | None:
    """None where it is up, or nothing shows either way."""
    name, member = status.name, unit.members[status.name]
    seen = partial(
        Downtime, target=name, unit=status.unit, reason=status.reason, confirmed=not status.ok
    )
    if status.state is State.STOPPED:
        if status.unexplained:
            return seen(cause=outages.EXIT)
        return seen(cause=outages.STOPPED, stopped=True) if unit.stopped_for(name) else None
    if status.drill:
        return seen(cause=outages.DRILL)
    for model, track in member.tracks.items():
        if track.failing and (failure := track.failure):
            cause = _of_crash(unit) or failure.cause or str(failure.fatal_warning)
            starting_s = now - track.grace.began if track.grace else 0
            for_s = _failing_s(track, now)
            return seen(
                cause=cause, model=model, for_s=for_s, starting_s=starting_s, hold=status.hold
            )
    if status.state is State.RESTARTING and unit.acting:
        return seen(cause=Warn.MEMORY if member.recycle else outages.RESTART)
    for track in member.tracks.values():
        starting = track.condition in {Condition.FAILING, Condition.LOADING}
        if starting and track.grace and not track.grace.load and track.latest.cause:
            planned = track.grace.began == unit.status.started  # else the start is only a guess
            return seen(cause=outages.STOPPED if planned else track.latest.cause)
    return None


def restarter(before: Unit, after: Unit) -> Healer | None:
    """Who, other than probed, has just given the unit a new process."""
    old, new = before.status, after.status
    if not old.invocation or before.acting:
        return None
    if new.auto_restarts > old.auto_restarts:
        return Healer.SERVICE_MANAGER
    ours = before.pending and not before.pending.successor
    on_demand = new.on_demand or any(member.port.socket for member in after.members.values())
    anew = new.invocation != old.invocation and not ours and not on_demand
    return Healer.OPERATOR if anew else None


def of_restart(unit: Unit, status: TargetStatus, by: Healer, now: float) -> Downtime:
    """It may have come and gone between two probes."""
    crashed = by is Healer.SERVICE_MANAGER
    return Downtime(
        target=status.name,
        unit=status.unit,
        cause=outages.CRASH if crashed else outages.STOPPED,
        reason=f"{unit.name} {'crashed, and was started again' if crashed else 'was started anew'}",
        for_s=now - (unit.status.started or now),
        confirmed=crashed,
    )


def _of_crash(unit: Unit) -> str | None:
    if unit.status.phase is not Phase.CRASHED and not unit.crash_looping:
        return None
    return outages.EXIT if unit.status.exited else outages.CRASH


def _failing_s(track: ModelEvidence, now: float) -> float:
    """A silence is excused for a while, and was the same fault all along."""
    return now - (track.silent_since or now) + track.latest.total_s
