"""Every transition of a unit's recovery.

A restart takes three steps, so that the last look at the world comes just before it:

    RoundEnded -> Check     the failure is sustained and proven, and nothing holds the restart
    Checked    -> Recover   no user's turn is running, and nobody else is restarting
    Acted                   it is done, and pending until the new process gives a good reply
"""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from probed.model.causes import Cause
from probed.model.probes import SERVER, ProbeResult, Signs, Warn
from probed.model.units import DOWN_ON_PURPOSE, Attempt, Hold, Method, Outcome, Phase, Policy
from probed.recovery import drills, evidence, ledger, proof, restraint, runs
from probed.recovery.events import (
    Acted,
    Check,
    Checked,
    DrillWanted,
    Event,
    Inherited,
    Joined,
    Left,
    Paused,
    Recover,
    Resumed,
    RoundEnded,
    RoundFailed,
    UnitSeen,
)
from probed.recovery.ledger import Step
from probed.recovery.runs import with_member
from probed.recovery.state import Condition, Grace, Held, Member, ModelEvidence, Unit
from probed.text import duration

UNLOADED_MAX = 64  # for each target
INDISTINCT_TURNS_S = 30.0  # later turns would hold a restart for ever, and each gets garbage


def step(unit: Unit, event: Event, now: float) -> Step:
    match event:
        case Joined():
            return runs.join(unit, event, now), []
        case Left(target):
            members = {name: member for name, member in unit.members.items() if name != target}
            return runs.with_longest_grace(replace(unit, members=members)), []
        case Paused() | Resumed() | DrillWanted():
            return _operated(unit, event)
        case UnitSeen(status):
            return ledger.follow_unit(runs.unit_seen(unit, status, now))
        case RoundEnded():
            return _probed(unit, event, now)
        case RoundFailed(target, problem):
            member = unit.members[target]
            return with_member(
                unit, target, replace(member, spoiled=member.spoiled + 1, problem=problem)
            ), []
        case Inherited(attempts):
            return ledger.inherit(unit, attempts), []
        case Checked():
            return _checked(unit, event, now)
        case Acted():
            return _acted(unit, event, now)


def _operated(unit: Unit, event: Paused | Resumed | DrillWanted) -> Step:
    member = unit.members[event.target]
    match event:
        case Paused(target, until):
            return with_member(unit, target, replace(member, paused_until=until)), []
        case DrillWanted(target, wanted):
            return with_member(unit, target, replace(member, drill=wanted)), []
        case Resumed(target, refill):
            unit = with_member(unit, target, replace(member, paused_until=None))
            ledger_lost_at = None if refill else unit.ledger_lost_at
            unit = replace(unit, denied=None, ledger_lost_at=ledger_lost_at)
            return ledger.settle(unit, refund=refill)


def _probed(unit: Unit, probed: RoundEnded, now: float) -> Step:
    if not _current(unit, probed.target, probed.epoch) or unit.status.phase is Phase.STOPPING:
        return unit, []
    member = replace(unit.members[probed.target], answered=probed.answered, port=probed.port)
    grace = _grace_of_start(member, now)
    returning = {model: replace(track, grace=grace) for model, track in member.unloaded.items()}
    known = {**returning, **member.tracks}
    unnamed = member.tracks.get(SERVER) or ModelEvidence(grace=grace)
    tracks = {
        model: _observe(unit, probed, known.get(model, unnamed), reading, now)
        for model, reading in probed.readings.items()
    }
    refused = any(reading.cause is Cause.REFUSED for reading in probed.readings.values())
    down_at = now if refused else member.down_at
    passed = any(track.condition is Condition.OK for track in tracks.values())
    member = replace(
        member,
        tracks=tracks,
        unloaded=_unloaded(known, tracks, member.policy),
        passed_in=unit.status.invocation if passed else member.passed_in,
        down_at=down_at,
        spoiled=0,
        recycle=probed.recycle,
    )
    unit = with_member(unit, probed.target, member)
    if unit.status.phase is Phase.STOPPED:
        return unit, []
    if unit.crashes and any(
        t.condition in {Condition.OK, Condition.ASLEEP} for t in tracks.values()
    ):
        unit = replace(unit, crashes=0)

    unit, actions = ledger.follow_probe(unit, probed, now)
    if culprit := _culprit(unit, probed.target, now):
        wait_s = restraint.limits(unit).turn_wait_s
        due_at = now if unit.turn_since is None else unit.turn_since
        due_at = inf if culprit[1] is drills.READING else due_at  # every turn holds a drill
        spinning = culprit[1].signs is Signs.INDIRECT
        actions.append(
            Check(probed.target, unit.epoch, now < due_at + wait_s, not spinning, due_at)
        )
        return unit, actions
    return _stop_waiting(unit, probed.target, now), actions


def _grace_of_start(member: Member, now: float) -> Grace | None:
    """It is the server's, so it also covers a model that comes later."""
    tracks = member.tracks.values()
    if any(track.condition is Condition.OK for track in tracks):
        return None
    graces = (track.grace for track in tracks if evidence.in_grace(track, now))
    return next((grace for grace in graces if grace and not grace.load), None)


def _unloaded(
    known: Mapping[str, ModelEvidence], tracks: Mapping[str, ModelEvidence], policy: Policy
) -> dict[str, ModelEvidence]:
    """The evidence against models that have left, for when they come back."""
    gone = (model for model in known if model != SERVER and model not in tracks)
    kept = [(model, evidence.carried(known[model], policy)) for model in gone]
    return dict(
        [(model, track) for model, track in kept if any(track.recent) or track.unanswered_loads][
            -UNLOADED_MAX:
        ]
    )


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


def _observe(
    unit: Unit, probed: RoundEnded, track: ModelEvidence, reading: ProbeResult, now: float
) -> ModelEvidence:
    status, policy = unit.status, unit.policy(probed.target)
    if unit.stopped_for(probed.target):
        return evidence.observe(ModelEvidence(), reading, policy, now)  # it is meant to be down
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
    model, failure = culprit
    drill = failure is drills.READING
    if drill and checked.turn:
        return replace(unit, waiting=Held(Hold.TURN, checked.turn)), []
    if drill and checked.due_at != inf:
        return unit, []  # that look was for a fault, and passed over later turns
    member = unit.members[checked.target]
    since = min(checked.due_at, now) if unit.turn_since is None else unit.turn_since
    until = since + restraint.limits(unit).turn_wait_s
    track = member.tracks.get(model) or ModelEvidence()
    if checked.indistinct and evidence.all_garbage(track, member.policy):
        until = min(until, since + INDISTINCT_TURNS_S)
    if checked.turn and now < until:
        waiting = Held(Hold.TURN, checked.turn, until)
        return replace(unit, waiting=waiting, denied=None, turn_since=since), []
    if checked.attempt_id is None:
        # The wait has run out, so ask for the last look.
        check = Check(
            checked.target, checked.epoch, mind_turns=False, trust_indirect=False, due_at=since
        )
        return replace(unit, turn_since=since), [check]

    escalator = restraint.escalator(unit)
    attempt = Attempt(
        id=checked.attempt_id,
        unit=unit.key,
        target=checked.target,
        model=model,
        method=_method(unit, member, model, failure),
        began=now,
        invocation=unit.status.invocation,
        drill=drill,
    )
    waited = unit.turn_since is not None or checked.turn
    turn = f"the turns under way had {duration(now - since)}" if waited else None
    sound = drill or failure.fatal_warning is Warn.MEMORY
    track = replace(track, failure=failure) if sound else track
    proofs = proof.known(unit, checked.target, track, turn)
    unit = with_member(ledger.begin(unit, attempt), checked.target, replace(member, drill=False))
    unit = replace(unit, acting=True, waiting=None, turn_since=None)
    reason = failure.reason if sound else evidence.summary(track, member.policy)
    budget = "a drill" if drill else restraint.budget_used(unit, now)
    return unit, [Recover(attempt, failure.cause, reason, budget, proofs, escalator)]


def _acted(unit: Unit, acted: Acted, now: float) -> Step:
    attempt = unit.attempts[-1]
    unit = replace(unit, acting=False, denied=None, epoch=unit.epoch + 1)
    if acted.outcome is Outcome.DENIED and attempt.drill:
        return ledger.end(unit, acted.outcome, acted.detail)
    if acted.outcome is Outcome.DENIED:
        # Ask again later: the operator may have mended the rule by then.
        intervals = [member.policy.interval_s for member in unit.members.values()]
        wait_s = max([restraint.limits(unit).cooldown_s, *intervals])
        unit = replace(unit, denied=Held(Hold.DENIED, acted.detail, now + wait_s))
    elif attempt.method is Method.RESTART and not attempt.invocation:
        # Even a command that failed may have restarted the server.
        unit = runs.forget(unit, now, now)
    elif attempt.method is Method.ESCALATE and acted.outcome is Outcome.PENDING:
        unit = runs.forget(unit, now, now)  # its cure may take a moment to show
    if acted.outcome is Outcome.PENDING:
        return ledger.follow_unit(unit)
    return ledger.end(unit, acted.outcome, acted.detail)


def _culprit(unit: Unit, target: str, now: float) -> tuple[str, ProbeResult] | None:
    """The model whose failure calls for a restart that nothing here holds."""
    if unit.pending or unit.status.phase in DOWN_ON_PURPOSE:
        return None
    member = unit.members[target]
    for model, track in member.tracks.items():
        failure = evidence.due(track, member.policy)
        if (
            failure
            and not evidence.in_grace(track, now)
            and not proof.missing(unit, target, track, now)
        ):
            return None if restraint.restrain(unit, target, now) else (model, failure)
    if member.recycle and _may_recycle(unit, target, now):
        request_ruled_out = "the kernel counts its memory, and no file cache is in that"
        detail = f"memory: {member.recycle}"
        return SERVER, ProbeResult(
            warning=Warn.MEMORY, detail=detail, request_ruled_out=request_ruled_out
        )
    if member.drill and not drills.refusal(unit, target, now):
        return drills.model(member), drills.READING
    return None


def _may_recycle(unit: Unit, target: str, now: float) -> bool:
    """Only a server that is up and sound: any other has its own way to a restart."""
    held = unit.futile or proof.wrong_unit(unit, target) or restraint.restrain(unit, target, now)
    return unit.sound and not held


def _method(unit: Unit, member: Member, model: str, failure: ProbeResult) -> Method:
    """Unload first, where that spares models that work."""
    if restraint.escalator(unit):
        return Method.ESCALATE
    others_fail = any(track.failing for name, track in member.tracks.items() if name != model)
    gentle = failure.can_unload and not unit.futile and not others_fail
    return Method.UNLOAD if gentle else Method.RESTART


def _current(unit: Unit, target: str, epoch: int) -> bool:
    return target in unit.members and epoch == unit.epoch and not unit.acting


def _any_sustained(unit: Unit) -> bool:
    return any(
        evidence.sustained(track, member.policy)
        for member in unit.members.values()
        for track in member.tracks.values()
    )
