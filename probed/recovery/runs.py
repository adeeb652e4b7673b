"""How a unit's targets and runs begin and end, and what grace each then has."""

from dataclasses import replace

from probed.model.probes import SERVER
from probed.model.units import DOWN_ON_PURPOSE, Outcome, Phase, Policy, UnitStatus
from probed.recovery import evidence
from probed.recovery.events import Joined
from probed.recovery.state import Member, ModelEvidence, Unit


def join(unit: Unit, joined: Joined, now: float) -> Unit:
    target, policy = joined.target, joined.policy
    if target in unit.members:
        member = replace(unit.members[target], policy=policy)
    else:
        longest = replace(policy, grace_s=max(policy.grace_s, unit.grace_s))
        track = _first_track(unit.status, joined.passed_in, longest, now)
        member = Member(policy=policy, tracks={SERVER: track}, passed_in=joined.passed_in)
    unit = with_member(unit, target, member)
    return unit if policy.grace_s == unit.grace_s else with_longest_grace(unit)


def with_longest_grace(unit: Unit) -> Unit:
    """A restart ends every member's load, so each gets the longest, also a grace under way."""
    grace_s = max((member.policy.grace_s for member in unit.members.values()), default=0)

    def longer(track: ModelEvidence) -> ModelEvidence:
        if track.grace is None:
            return track
        until = max(track.grace.until, track.grace.began + grace_s)
        return replace(track, grace=replace(track.grace, until=until))

    members = unit.members
    if grace_s > unit.grace_s:
        members = {
            name: replace(member, tracks={model: longer(t) for model, t in member.tracks.items()})
            for name, member in members.items()
        }
    return replace(unit, members=members, grace_s=grace_s)


def unit_seen(unit: Unit, status: UnitStatus, now: float) -> Unit:
    old = unit.status
    if status.phase is Phase.UNKNOWN:
        return replace(unit, status=replace(old, phase=status.phase, detail=status.detail))
    status = _as_it_came_about(unit, status)
    # systemd forgets the invocation of a stopped unit.
    unit = replace(unit, status=replace(status, invocation=status.invocation or old.invocation))
    if status.phase in {Phase.STOPPED, Phase.RUNNING}:
        stopped = status.phase is Phase.STOPPED and not status.unasked
        unit = replace(
            unit,
            stopped_invocation=(unit.status.invocation or unit.stopped_invocation)
            if stopped
            else "",
        )

    if status.phase in DOWN_ON_PURPOSE:
        if status.phase is old.phase:
            return unit
        if status.phase is Phase.STOPPING:
            return replace(unit, epoch=unit.epoch + 1, stopping_since=now)
        return forget(replace(unit, crashes=0, was_stopped=True), None, now)

    revived = unit.was_stopped and status.phase is Phase.RUNNING
    unit = replace(unit, was_stopped=unit.was_stopped and not revived)
    if unit.status.invocation == old.invocation and not revived:
        return unit
    crashed = max(status.auto_restarts - old.auto_restarts, 0) if old.invocation else 0
    unit = replace(unit, crashes=unit.crashes + crashed if status.auto_restarts else 0)
    if unit.crash_looping:
        return unit  # the loop is the fault, so its evidence outlives each process
    return forget(unit, now if status.started is None else status.started, now)


def _as_it_came_about(unit: Unit, status: UnitStatus) -> UnitStatus:
    """A stop can end in a failure, and a failure can look like a stop."""
    if status.phase is Phase.CRASHED and status.invocation == (unit.stopped_invocation or None):
        return replace(status, phase=Phase.STOPPED)
    if status.phase is not Phase.STOPPED or not status.unasked or status.on_demand:
        return status
    # A whole run may lie between two looks, and a stop that was seen explains only its own.
    ran_again = unit.status.started and status.started and status.started > unit.status.started
    same_run = status.invocation in {"", unit.stopped_invocation} and not ran_again
    if unit.stopped_invocation and same_run:
        return replace(status, unasked=False)
    last = unit.attempts[-1] if unit.futile else None
    # Only a service manager would have shown an operator's stop meanwhile.
    left_down = status.name and last and last.outcome in {Outcome.PENDING, Outcome.FAILED}
    wanted = status.exited and any(m.policy.restart_exited for m in unit.members.values())
    return replace(status, phase=Phase.CRASHED) if left_down or wanted else status


def forget(unit: Unit, started: float | None, now: float) -> Unit:
    """Drop the evidence about a process that is gone. `started` is when the next began, if any."""
    status, members = replace(unit.status, started=started), {}
    for name, member in unit.members.items():
        same_run = started is not None and member.passed_in == (status.invocation or None)
        passed_in = member.passed_in if same_run else None
        track = (
            ModelEvidence()
            if started is None
            else _first_track(status, passed_in, unit.policy(name), now)
        )
        members[name] = replace(
            member,
            tracks={SERVER: track},
            unloaded={},
            passed_in=passed_in,
            down_at=now,
            recycle="",
            drill=False,
        )
    return replace(unit, members=members, epoch=unit.epoch + 1, waiting=None, turn_since=None)


def _first_track(
    status: UnitStatus, passed_in: str | None, policy: Policy, now: float
) -> ModelEvidence:
    """A grace that a good reply has ended stays ended."""
    began = now if status.started is None else status.started
    if passed_in != status.invocation:
        grace = evidence.grace_from(began, policy)
    elif status.invocation:
        return ModelEvidence()
    else:  # nothing tells whether it was started anew while probed was down
        grace = evidence.grace_from(began, policy, load=True)
    return ModelEvidence(grace=grace if now < grace.until else None)


def with_member(unit: Unit, target: str, member: Member) -> Unit:
    return replace(unit, members={**unit.members, target: member})
