"""Every transition of a unit's recovery.

A restart takes three steps, so that the last look at the world comes just before it:

    RoundEnded -> Check     the failure is sustained and proven, and nothing holds the restart
    Checked    -> Recover   no user's turn is running, and nobody else is restarting
    Acted                   it is done, and pending until the new process gives a good reply
"""

from dataclasses import replace

from probed.model import Attempt, Cause, Hold, Method, Outcome, Phase, UnitStatus
from probed.recovery import evidence, ledger, proof, restraint
from probed.recovery.events import (
    Acted,
    Check,
    Checked,
    Event,
    Inherited,
    Joined,
    Left,
    Paused,
    Recover,
    Resumed,
    RoundEnded,
    RoundSpoiled,
    UnitSeen,
)
from probed.recovery.ledger import Step
from probed.recovery.state import (
    SERVER,
    Condition,
    Grace,
    Held,
    Member,
    Policy,
    Reading,
    Signs,
    Track,
    Unit,
)
from probed.text import duration

_DOWN_ON_PURPOSE = {Phase.STOPPING, Phase.STOPPED}


def step(unit: Unit, event: Event, now: float) -> Step:
    match event:
        case Joined(target, policy):
            return _joined(unit, target, policy, now), []
        case Left(target):
            members = {name: member for name, member in unit.members.items() if name != target}
            return _with_longest_grace(replace(unit, members=members)), []
        case Paused(target, until):
            return _with(unit, target, replace(unit.members[target], paused_until=until)), []
        case Resumed(target):
            unit = _with(unit, target, replace(unit.members[target], paused_until=None))
            return ledger.settle(replace(unit, denied=None))
        case UnitSeen(status):
            return ledger.follow_unit(_unit_seen(unit, status, now))
        case RoundEnded():
            return _probed(unit, event, now)
        case RoundSpoiled(target, problem):
            member = unit.members[target]
            return _with(
                unit, target, replace(member, spoiled=member.spoiled + 1, problem=problem)
            ), []
        case Inherited(attempts):
            return ledger.inherit(unit, attempts), []
        case Checked():
            return _checked(unit, event, now)
        case Acted():
            return _acted(unit, event, now)


def _joined(unit: Unit, target: str, policy: Policy, now: float) -> Unit:
    if target in unit.members:
        member = replace(unit.members[target], policy=policy)
    else:
        longest = replace(policy, grace_s=max(policy.grace_s, unit.grace_s))
        track = _fresh_track(unit.status.started, longest, now)
        member = Member(policy=policy, tracks={SERVER: track})
    unit = _with(unit, target, member)
    return unit if policy.grace_s == unit.grace_s else _with_longest_grace(unit)


def _with_longest_grace(unit: Unit) -> Unit:
    """A restart ends every member's load, so each gets the longest, also a grace under way."""
    grace_s = max((member.policy.grace_s for member in unit.members.values()), default=0)

    def longer(track: Track) -> Track:
        if track.grace is None:
            return track
        began, until = track.grace.began, track.grace.until
        return replace(track, grace=Grace(began, max(until, began + grace_s)))

    members = unit.members
    if grace_s > unit.grace_s:
        members = {
            name: replace(member, tracks={model: longer(t) for model, t in member.tracks.items()})
            for name, member in members.items()
        }
    return replace(unit, members=members, grace_s=grace_s)


def _unit_seen(unit: Unit, status: UnitStatus, now: float) -> Unit:
    old = unit.status
    if status.phase is Phase.UNKNOWN:
        return replace(unit, status=replace(old, phase=status.phase, detail=status.detail))
    if status.phase is Phase.CRASHED and status.invocation == (unit.stopped_invocation or None):
        status = replace(status, phase=Phase.STOPPED)  # a stop can end in a failure
    # systemd forgets the invocation of a stopped unit.
    unit = replace(unit, status=replace(status, invocation=status.invocation or old.invocation))
    if status.phase in {Phase.STOPPED, Phase.RUNNING}:
        stopped = status.phase is Phase.STOPPED
        unit = replace(unit, stopped_invocation=unit.status.invocation if stopped else "")

    if status.phase in _DOWN_ON_PURPOSE:
        if status.phase is old.phase:
            return unit
        if status.phase is Phase.STOPPING:
            return replace(unit, epoch=unit.epoch + 1)
        return _forget(replace(unit, crashes=0, was_stopped=True), None, now)

    revived = unit.was_stopped and status.phase is Phase.RUNNING
    unit = replace(unit, was_stopped=unit.was_stopped and not revived)
    if unit.status.invocation == old.invocation and not revived:
        return unit
    crashed = max(status.auto_restarts - old.auto_restarts, 0) if old.invocation else 0
    unit = replace(unit, crashes=unit.crashes + crashed if status.auto_restarts else 0)
    if unit.crash_looping:
        return unit  # the loop is the fault, so its evidence outlives each process
    return _forget(unit, now if status.started is None else status.started, now)


def _probed(unit: Unit, probed: RoundEnded, now: float) -> Step:
    if not _current(unit, probed.target, probed.epoch) or unit.status.phase is Phase.STOPPING:
        return unit, []
    member = replace(unit.members[probed.target], answered=probed.answered, port=probed.port)
    unnamed = member.tracks.get(SERVER) or Track()
    tracks = {
        model: _observe(unit, probed, member.tracks.get(model, unnamed), reading, now)
        for model, reading in probed.readings.items()
    }
    refused = any(reading.cause is Cause.REFUSED for reading in probed.readings.values())
    down_at = now if refused else member.down_at
    unit = _with(unit, probed.target, replace(member, tracks=tracks, down_at=down_at, spoiled=0))
    if unit.status.phase is Phase.STOPPED:
        return unit, []
    if unit.crashes and any(
        t.condition in {Condition.OK, Condition.ASLEEP} for t in tracks.values()
    ):
        unit = replace(unit, crashes=0)

    unit, actions = ledger.follow_probe(unit, probed, now)
    if culprit := _culprit(unit, probed.target, now):
        wait_s = restraint.limits(unit).turn_wait_s
        waited_s = 0 if unit.turn_since is None else now - unit.turn_since
        spinning = culprit[1].signs is Signs.INDIRECT
        actions.append(Check(probed.target, unit.epoch, waited_s < wait_s, not spinning))
        return unit, actions
    return _stop_waiting(unit, probed.target, now), actions


def _stop_waiting(unit: Unit, target: str, now: float) -> Unit:
    """Drop the holds of a restart that is no longer due."""
    if not (unit.waiting or unit.denied or unit.turn_since is not None):
        return unit
    if any(_culprit(unit, name, now) for name in unit.members):
        return unit
    if not _any_sustained(unit):
        return replace(unit, waiting=None, denied=None, turn_since=None)
    # Between the failures of a flaky server, the wait for a turn runs on. Under a hold it does not.
    held = restraint.restrain(unit, target, now)
    return replace(unit, waiting=None, turn_since=None if held else unit.turn_since)


def _observe(unit: Unit, probed: RoundEnded, track: Track, reading: Reading, now: float) -> Track:
    status, policy = unit.status, unit.policy(probed.target)
    if unit.stopped_for(probed.target):
        return evidence.observe(Track(), reading, policy, now)  # it is meant to be down
    if status.phase is Phase.CRASHED or unit.crash_looping:
        # A dead process is not loading.
        track = replace(track, grace=Grace(now, now))
        return evidence.observe(track, reading, replace(policy, grace_s=0), now)
    # It is said to run, so what is in it may have been restarted. In a unit that held the port
    # itself, a load would show.
    said_to_run = status.phase is Phase.RUNNING and not status.assumed and probed.answered
    unseen = reading.signs is Signs.INDIRECT or not probed.port.ours
    return evidence.observe(track, reading, policy, now, may_be_starting=said_to_run and unseen)


def _checked(unit: Unit, checked: Checked, now: float) -> Step:
    if not _current(unit, checked.target, checked.epoch):
        return unit, []
    culprit = _culprit(unit, checked.target, now)
    if culprit is None:
        return unit, []
    if checked.queue:
        return replace(unit, waiting=Held(Hold.FLEET, checked.queue), denied=None), []
    since = now if unit.turn_since is None else unit.turn_since
    until = since + restraint.limits(unit).turn_wait_s
    if checked.turn and now < until:
        waiting = Held(Hold.TURN, checked.turn, until)
        return replace(unit, waiting=waiting, denied=None, turn_since=since), []
    if checked.attempt_id is None:
        return replace(
            unit, turn_since=since
        ), []  # the wait ran out meanwhile; the next check acts

    model, failure = culprit
    member = unit.members[checked.target]
    attempt = Attempt(
        id=checked.attempt_id,
        unit=unit.key,
        target=checked.target,
        model=model,
        method=Method.UNLOAD if _gentle(unit, member, model, failure) else Method.RESTART,
        began=now,
        invocation=unit.status.invocation,
    )
    waited = unit.turn_since is not None and now >= until
    turn = f"a turn had its {duration(until - since)}" if waited or checked.turn else None
    proofs = proof.known(unit, checked.target, member.tracks[model], turn)
    unit = replace(ledger.begin(unit, attempt), acting=True, waiting=None, turn_since=None)
    reason = evidence.summary(member.tracks[model], member.policy)
    return unit, [Recover(attempt, failure.cause, reason, restraint.budget_used(unit, now), proofs)]


def _acted(unit: Unit, acted: Acted, now: float) -> Step:
    attempt = unit.attempts[-1]
    unit = replace(unit, acting=False, denied=None, epoch=unit.epoch + 1)
    if acted.outcome is Outcome.DENIED:
        # Ask again later: the operator may have mended the rule by then.
        intervals = [member.policy.interval_s for member in unit.members.values()]
        wait_s = max([restraint.limits(unit).cooldown_s, *intervals])
        unit = replace(unit, denied=Held(Hold.DENIED, acted.detail, now + wait_s))
    elif attempt.method is Method.RESTART and not attempt.invocation:
        # Even a command that failed may have restarted the server.
        unit = _forget(unit, now, now)
    if acted.outcome is Outcome.PENDING:
        return ledger.follow_unit(unit)
    return ledger.end(unit, acted.outcome, acted.detail)


def _culprit(unit: Unit, target: str, now: float) -> tuple[str, Reading] | None:
    """The model whose failure calls for a restart that nothing here holds."""
    if unit.pending or unit.status.phase in _DOWN_ON_PURPOSE:
        return None
    member = unit.members[target]
    for model, track in member.tracks.items():
        failure = evidence.due(track, member.policy)
        if failure and not proof.missing(unit, target, track, now):
            return None if restraint.restrain(unit, target, now) else (model, failure)
    return None


def _gentle(unit: Unit, member: Member, model: str, failure: Reading) -> bool:
    """Unload first, where that spares models that work."""
    others_fail = any(track.streak for name, track in member.tracks.items() if name != model)
    return failure.can_unload and not unit.futile and not others_fail


def _current(unit: Unit, target: str, epoch: int) -> bool:
    return target in unit.members and epoch == unit.epoch and not unit.acting


def _any_sustained(unit: Unit) -> bool:
    return any(
        evidence.sustained(track, member.policy)
        for member in unit.members.values()
        for track in member.tracks.values()
    )


def _fresh_track(started: float | None, policy: Policy, now: float) -> Track:
    grace = evidence.grace_from(now if started is None else started, policy)
    return Track(grace=grace if now < grace.until else None)


def _forget(unit: Unit, started: float | None, now: float) -> Unit:
    """Drop the evidence about a process that is gone. `started` is when the next began, if any."""
    members = {
        name: replace(
            member,
            tracks={
                SERVER: Track()
                if started is None
                else _fresh_track(started, unit.policy(name), now)
            },
            down_at=now,
        )
        for name, member in unit.members.items()
    }
    return replace(unit, members=members, epoch=unit.epoch + 1, waiting=None, turn_since=None)


def _with(unit: Unit, target: str, member: Member) -> Unit:
    return replace(unit, members={**unit.members, target: member})
