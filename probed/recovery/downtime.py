"""What a unit's state means for the record of outages: is a target down, why, and since when."""

from functools import partial

from probed.history import outages
from probed.history.outages import Downtime, Healer
from probed.model.probes import Warn
from probed.model.status import State, TargetStatus
from probed.model.units import Phase
from probed.recovery.evidence import Condition, ModelEvidence
from probed.recovery.state import Unit

_UP = frozenset({State.HEALTHY, State.BUSY, State.ASLEEP})


def is_up(status: TargetStatus) -> bool:
    return status.state in _UP and not status.proxy_unresponsive


def downtime(unit: Unit, status: TargetStatus, now: float) -> Downtime | None:
    """Why the target is down or cannot be judged. None if it is up, or if nothing shows yet."""
    target, member = status.name, unit.members[status.name]
    seen = partial(
        Downtime,
        target=target,
        unit=status.unit,
        reason=status.reason,
        confirmed=not status.server_ok,
    )
    if status.state is State.MISCONFIGURED:
        refusal = status.last_probe.cause if status.last_probe else None
        return seen(cause=outages.MISCONFIGURED, symptom=refusal or "")
    if status.state is State.STOPPED:
        if status.unexplained:
            return seen(cause=outages.EXIT, symptom=outages.EXIT)
        return seen(cause=outages.STOPPED, stopped=True) if unit.stopped_for(target) else None
    if status.state in _UP and status.proxy_unresponsive:  # its clients cannot reach it
        cut_off = Warn.PROXY_UNRESPONSIVE
        return seen(cause=cut_off, symptom=cut_off, reason=status.warnings[cut_off], confirmed=True)
    if status.drill:
        return seen(cause=outages.DRILL)
    for name, evidence in member.models.items():
        if evidence.failing and (failure := evidence.failure):
            cause = _of_crash(unit) or failure.cause or str(failure.fatal_warning)
            return seen(
                cause=cause,
                symptom="" if unit.acting else cause,
                model=name,
                for_s=_failing_s(evidence, now),
                starting_s=now - evidence.grace.began if evidence.grace else 0,
                only_deep=failure.only_deep,
                hold=status.hold,
            )
    if status.state is State.RESTARTING and unit.acting:
        return seen(cause=Warn.MEMORY if member.leak else outages.RESTART)
    for evidence in member.models.values():
        starting = evidence.condition in {Condition.FAILING, Condition.LOADING}
        if starting and evidence.grace and not evidence.grace.load and evidence.latest.cause:
            planned = evidence.grace.began == unit.status.started  # else the start is only a guess
            return seen(cause=outages.STOPPED if planned else evidence.latest.cause)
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
    restarted = new.invocation != old.invocation and not ours and not on_demand
    return Healer.OPERATOR if restarted else None


def of_restart(unit: Unit, status: TargetStatus, by: Healer, now: float) -> Downtime:
    """The downtime of somebody else's restart, which may have come and gone between two probes."""
    crashed = by is Healer.SERVICE_MANAGER
    return Downtime(
        target=status.name,
        unit=status.unit,
        cause=outages.CRASH if crashed else outages.STOPPED,
        symptom=outages.CRASH if crashed else "",
        reason=f"{unit.name} {'crashed, and was started again' if crashed else 'was started anew'}",
        for_s=now - (unit.status.started or now),
        confirmed=crashed,
    )


def _of_crash(unit: Unit) -> str | None:
    if unit.status.phase is not Phase.CRASHED and not unit.crash_looping:
        return None
    return outages.EXIT if unit.status.exited else outages.CRASH


def _failing_s(evidence: ModelEvidence, now: float) -> float:
    """How long it has been failing, including the time for which its silence was excused."""
    return now - (evidence.silent_since or now) + evidence.latest.total_s
