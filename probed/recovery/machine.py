"""Every transition of a unit's recovery.

A restart takes several steps, so that the last check of the world comes just before it:

    RoundEnded -> Check     a restart is due, and `decide` finds nothing that holds it
    Checked    -> Prepare   no user's turn is under way, and no other unit is restarting
    Prepared   -> Recover   all of that still holds
    Acted                   it is done, and pending until the new process gives a good reply
"""

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from probed.activity.usage import OpenTurn, certain_turn, open_turn
from probed.model.causes import Cause
from probed.model.probes import SERVER, ProbeResult, Signs
from probed.model.units import Attempt, Hold, Method, Outcome, Phase, Policy
from probed.recovery import holds, ledger, planning, preconditions, runs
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
    Prepare,
    Prepared,
    Recover,
    Resumed,
    RoundEnded,
    RoundFailed,
    UnitSeen,
)
from probed.recovery.evidence import UP, Condition, Grace, ModelEvidence, add_result, after_unload
from probed.recovery.holds import Due, Motive, decide
from probed.recovery.ledger import Step
from probed.recovery.state import Held, Member, Unit

UNLOADED_MAX = 64  # for each target
# Caps `turn_wait` when a turn's start is unknown, and every probe gets garbage.
UNKNOWN_TURNS_S = 30.0


def step(unit: Unit, event: Event, now: float) -> Step:
    match event:
        case Joined():
            return runs.join(unit, event, now), []
        case Left(target):
            return runs.leave(unit, target), []
        case Inherited(attempts):
            return ledger.inherit(unit, attempts), []
        case Paused(target, until):
            return unit.with_member(target, paused_until=until), []
        case Resumed(target, refill):
            lost_at = None if refill else unit.ledger_lost_at
            unit = replace(unit, denied=None, ledger_lost_at=lost_at)
            return ledger.settle(unit.with_member(target, paused_until=None), refund=refill)
        case DrillWanted(target, wanted):
            return unit.with_member(target, drill=wanted), []
        case UnitSeen(status):
            return ledger.follow_unit(runs.unit_seen(unit, status, now))
        case RoundEnded():
            return _round_ended(unit, event, now)
        case RoundFailed(target, problem):
            errors = unit.members[target].internal_errors + 1
            return unit.with_member(target, internal_errors=errors, internal_error=problem), []
        case Checked() | Prepared():
            return _checked(unit, event, now)
        case Acted():
            return _acted(unit, event, now)


# A round of probes.


def _round_ended(unit: Unit, round: RoundEnded, now: float) -> Step:
    target = round.target
    if not _is_current(unit, target, round.epoch) or unit.status.phase is Phase.STOPPING:
        return unit, []
    unit = _with_results(unit, round, now)
    if unit.status.phase is Phase.STOPPED:
        return unit, []
    conditions = (model.condition for model in unit.members[target].models.values())
    if unit.crashes and not UP.isdisjoint(conditions):
        unit = replace(unit, crashes=0)

    unit, actions = ledger.follow_round(unit, round, now)
    if due := decide(unit, target, now).to_try:
        return unit, [*actions, _check(unit, target, due, now)]
    return _stop_waiting(unit, target, now), actions


def _with_results(unit: Unit, round: RoundEnded, now: float) -> Unit:
    member = unit.members[round.target]
    grace = _grace_of_start(member, now)
    returning = {name: replace(each, grace=grace) for name, each in member.unloaded.items()}
    known = {**returning, **member.models}
    unnamed = member.models.get(SERVER) or ModelEvidence(grace=grace)
    models = {
        name: _add_result(unit, round, known.get(name, unnamed), result, now)
        for name, result in round.results.items()
    }
    refused = any(result.cause is Cause.REFUSED for result in round.results.values())
    run = runs.next_run(member.run, unit, now, went_down=refused)
    if not run.passed and any(model.condition is Condition.OK for model in models.values()):
        run = replace(run, passed=True)
    return unit.with_member(
        round.target,
        run=run,
        models=models,
        unloaded=_unloaded(known, models, member.policy),
        answered=round.answered,
        port=round.port,
        internal_errors=0,
        leak=round.leak,
        gpus=round.gpus,
    )


def _add_result(
    unit: Unit, round: RoundEnded, evidence: ModelEvidence, result: ProbeResult, now: float
) -> ModelEvidence:
    status, policy = unit.status, unit.policy(round.target)
    result = replace(result, timing=planning.timing(round, result, policy, now))
    if unit.stopped_for(round.target):
        return add_result(ModelEvidence(), result, policy, now)  # it is meant to be down
    if status.phase is Phase.CRASHED or unit.crash_looping:  # a dead process is not loading
        evidence = replace(evidence, grace=Grace(now, now))
        return add_result(evidence, result, replace(policy, grace_s=0), now)
    # A refused connection may mean a restart inside a unit that keeps running. Assume so, unless
    # the unit holds the port itself and shows no work.
    said_to_run = status.phase is Phase.RUNNING and not status.assumed and round.answered
    unseen = result.signs is Signs.INDIRECT or not round.port.ours
    return add_result(evidence, result, policy, now, may_be_starting=said_to_run and unseen)


def _grace_of_start(member: Member, now: float) -> Grace | None:
    """The grace of the server's start, which also covers a model that appears later."""
    models = member.models.values()
    if any(model.condition is Condition.OK for model in models):
        return None
    graces = (model.grace for model in models if model.in_grace(now))
    return next((grace for grace in graces if grace and not grace.load), None)


def _unloaded(
    known: Mapping[str, ModelEvidence], present: Mapping[str, ModelEvidence], policy: Policy
) -> dict[str, ModelEvidence]:
    """The evidence against models that have left, for when they come back."""
    gone = (name for name in known if name != SERVER and name not in present)
    kept = ((name, after_unload(known[name], policy)) for name in gone)
    failed = [(name, e) for name, e in kept if e.streak or any(e.recent) or e.unanswered_loads]
    return dict(failed[-UNLOADED_MAX:])


def _stop_waiting(unit: Unit, target: str, now: float) -> Unit:
    """Drop what the last try found, once there is no restart to try."""
    if not (unit.waiting or unit.denied or unit.turn_since is not None):
        return unit
    if any(decide(unit, name, now).to_try for name in unit.members):
        return unit
    members = unit.members.values()
    if not any(model.sustained(each.policy) for each in members for model in each.models.values()):
        return replace(unit, waiting=None, denied=None, turn_since=None)
    # Between the failures of a flaky server, the wait for a turn runs on. Under a hold it does not.
    held = holds.unit_holds(unit, target, now)
    return replace(unit, waiting=None, turn_since=None if held else unit.turn_since)


# A restart.


def _check(unit: Unit, target: str, due: Due, now: float) -> Check:
    due_at = now if unit.turn_since is None else unit.turn_since
    if due.needs_gap:
        due_at = inf
    return Check(
        target,
        unit.epoch,
        due_at,
        wait_for_turns=now < due_at + ledger.limits(unit).turn_wait_s,
        trust_indirect=due.result.signs is not Signs.INDIRECT,
    )


def _checked(unit: Unit, event: Checked | Prepared, now: float) -> Step:
    check = event.check
    if not _is_current(unit, check.target, check.epoch):
        return unit, []
    if (due := decide(unit, check.target, now).to_try) is None:
        return unit, []
    if event.queue:
        return replace(unit, waiting=Held(Hold.FLEET, event.queue), denied=None), []

    if isinstance(event, Checked) and unit.status.phase is not Phase.CRASHED:
        turn = open_turn(event.usage, check.due_at, trust_indirect=check.trust_indirect)
    else:
        turn = certain_turn(event.usage, check.due_at)
    if due.needs_gap and turn:
        return replace(unit, waiting=Held(Hold.TURN, turn.reason)), []
    if due.needs_gap and check.due_at != inf:
        return unit, []  # that check was for a failure, and ignored later turns
    if turn:
        since = min(check.due_at, now) if unit.turn_since is None else unit.turn_since
        unit = replace(unit, turn_since=since)
        if now < (until := since + _turn_wait_s(unit, check.target, due, turn)):
            return replace(unit, waiting=Held(Hold.TURN, turn.reason, until), denied=None), []

    if isinstance(event, Checked):
        return unit, [Prepare(check)]
    return _recover(unit, check.target, due, event.attempt_id, now)


def _turn_wait_s(unit: Unit, target: str, due: Due, turn: OpenTurn) -> float:
    member, wait_s = unit.members[target], ledger.limits(unit).turn_wait_s
    evidence = member.models.get(due.model) or ModelEvidence()
    if turn.age_unknown and evidence.all_garbage(member.policy):
        return min(wait_s, UNKNOWN_TURNS_S)
    return wait_s


def _recover(unit: Unit, target: str, due: Due, attempt_id: str, now: float) -> Step:
    member, escalator = unit.members[target], ledger.escalator(unit)
    attempt = Attempt(
        id=attempt_id,
        unit=unit.key,
        target=target,
        model=due.model,
        method=Method.ESCALATE if escalator else _gentlest_method(unit, member, due),
        began=now,
        invocation=unit.status.invocation,
        drill=due.motive is Motive.DRILL,
        for_gpu=due.motive is Motive.CPU_FALLBACK,
    )
    evidence = replace(member.models.get(due.model) or ModelEvidence(), failure=due.result)
    failed = due.motive is Motive.FAILURE
    reason = evidence.summary(member.policy, unit.name) if failed else due.result.reason
    waited_s = None if unit.turn_since is None else now - unit.turn_since
    known = preconditions.explain(unit, target, evidence, waited_s)

    unit = ledger.begin(unit, attempt).with_member(target, drill=False)
    unit = replace(unit, acting=True, waiting=None, turn_since=None)
    budget = "a drill" if attempt.drill else ledger.budget_used(unit, now)
    if escalator:
        budget = unit.gpu_fault.detail if unit.gpu_fault else "restarts did not help"
    return unit, [Recover(attempt, due.result.cause, reason, budget, known, escalator)]


def _gentlest_method(unit: Unit, member: Member, due: Due) -> Method:
    """Unload first, where that spares models that work."""
    others_fail = any(each.failing for name, each in member.models.items() if name != due.model)
    gentle = due.result.can_unload and not unit.last_uncured and not others_fail
    return Method.UNLOAD if gentle else Method.RESTART


def _acted(unit: Unit, acted: Acted, now: float) -> Step:
    attempt = unit.attempts[-1]
    unit = replace(unit, acting=False, denied=None, epoch=unit.epoch + 1)
    if acted.outcome is Outcome.DENIED:
        if not attempt.drill:  # try again later: the operator may have granted the right by then
            intervals = [member.policy.interval_s for member in unit.members.values()]
            wait_s = max([ledger.limits(unit).cooldown_s, *intervals])
            unit = replace(unit, denied=Held(Hold.DENIED, acted.detail, now + wait_s))
    elif attempt.method is Method.RESTART and not attempt.invocation:
        unit = runs.begin_anew(unit, now, now)  # even a command that failed may have restarted it
    elif attempt.method is Method.ESCALATE and acted.outcome is Outcome.PENDING:
        unit = runs.begin_anew(unit, now, now)  # its cure may take a moment to show
    if acted.outcome is Outcome.PENDING:
        return ledger.follow_unit(unit)
    return ledger.end(unit, acted.outcome, acted.detail)


def _is_current(unit: Unit, target: str, epoch: int) -> bool:
    return target in unit.members and epoch == unit.epoch and not unit.acting
