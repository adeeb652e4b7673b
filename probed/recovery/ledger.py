"""The life of an attempt to cure a unit, and the budget that attempts count against.

An attempt is pending until the new process gives a good reply, or until it is known not to have
helped. A cure is then on trial. If it holds, the attempt costs no budget. After a relapse, it
counts as one that did not help.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from probed.model.probes import SERVER, Signs
from probed.model.units import Attempt, Method, Outcome, Phase, Policy
from probed.recovery.events import Action, Record, RoundEnded
from probed.recovery.evidence import UP, Condition, ModelEvidence
from probed.recovery.state import Member, Unit
from probed.text import duration

ATTEMPTS_SPARE = 64  # remembered beyond what the budget needs
# A cure has held once the server has stayed sound for this many intervals. At the defaults that is
# longer than `max_verdict_age`, so a model in use has been probed meanwhile.
HOLD_INTERVALS = 15
RECURRING_WINDOWS = 6  # more than `max_restarts` cures in this many windows are told of
# A unit that was given up is tried once in a window. A longer gap separates two troubles.
TROUBLE_GAP_WINDOWS = 2

Step = tuple[Unit, list[Action]]


# The budget.


@dataclass(frozen=True, slots=True)
class Limits:
    cooldown_s: float
    max_restarts: int
    window_s: float
    turn_wait_s: float


def limits(unit: Unit) -> Limits:
    """The unit's limits: where targets share it, the strictest of each."""
    policies = [member.policy for member in unit.members.values()]
    return Limits(
        cooldown_s=max((policy.cooldown_s for policy in policies), default=0),
        max_restarts=min((policy.max_restarts for policy in policies), default=0),
        window_s=max((policy.restart_window_s for policy in policies), default=0),
        turn_wait_s=max((policy.turn_wait_s for policy in policies), default=0),
    )


def recent(unit: Unit, now: float, windows: int = 1) -> list[Attempt]:
    """The restarts and unloads within `restart_window`, but for drills and refunded ones."""
    if not unit.attempts:
        return []
    since = now - windows * limits(unit).window_s
    attempts = (a for a in unit.attempts if a.began > since)
    return [a for a in attempts if not a.excused and a.method is not Method.ESCALATE]


def spent(unit: Unit, now: float) -> list[Attempt]:
    """The attempts that count against the budget."""
    return [attempt for attempt in recent(unit, now) if attempt.counts]


def recurring(unit: Unit, now: float) -> str:
    """The text of the warning `recurring`, for a fault that cures do not end, or ""."""
    cures = sum(attempt.held for attempt in recent(unit, now, RECURRING_WINDOWS))
    if not cures or cures <= (allowed := limits(unit)).max_restarts:
        return ""
    span = duration(RECURRING_WINDOWS * allowed.window_s)
    return f"probed has cured {unit.name} {cures} times in {span}, and the fault came back"


def budget_used(unit: Unit, now: float) -> str:
    allowed, used = limits(unit), len(spent(unit, now))
    return f"{used} of {allowed.max_restarts} allowed in {duration(allowed.window_s)}"


def escalator(unit: Unit) -> str | None:
    """The target whose `escalate_unit` is the next step, once restarts cannot help."""
    if unit.tried(Method.ESCALATE) or not _out_of_restarts(unit):
        return None
    if not (unit.tried(Method.RESTART) or (_gpu_failed(unit) and limits(unit).max_restarts)):
        return None
    return next((name for name, m in unit.members.items() if m.policy.escalate_unit), None)


def gave_up(unit: Unit) -> bool:
    return _out_of_restarts(unit) and not escalator(unit)


def _out_of_restarts(unit: Unit) -> bool:
    uncured = unit.uncured_attempts
    used_up = uncured > 0 and uncured >= limits(unit).max_restarts
    return not unit.pending and (used_up or _gpu_failed(unit))


def _gpu_failed(unit: Unit) -> bool:
    """Whether it fails, on a GPU that needs more than a restart of the unit."""
    return unit.gpu_fault is not None and any(
        model.calls_for_restart(member.policy)
        for member in unit.members.values()
        for model in member.models.values()
    )


# An attempt's life.


def begin(unit: Unit, attempt: Attempt) -> Unit:
    keep = limits(unit).max_restarts + ATTEMPTS_SPARE
    return replace(unit, attempts=(*unit.attempts[-keep:], attempt), sound_since=None)


def inherit(unit: Unit, attempts: Iterable[Attempt]) -> Unit:
    """Add stored attempts. A denied one touched nothing, and is left out."""
    by_id = {a.id: a for a in (*attempts, *unit.attempts) if a.outcome is not Outcome.DENIED}
    return replace(unit, attempts=tuple(sorted(by_id.values(), key=lambda a: a.began)))


def end(unit: Unit, outcome: Outcome, detail: str) -> Step:
    attempt = unit.attempts[-1]
    settled = outcome in {Outcome.CURED, Outcome.STOPPED, Outcome.DENIED} or attempt.drill
    # Where no model had failed, a server that answers again is all the cure there can be.
    settled |= outcome is Outcome.ASLEEP and attempt.model == SERVER
    return _amend(unit, replace(attempt, outcome=outcome, settled=settled), detail)


def settle(unit: Unit, *, refund: bool = False) -> Step:
    """Stop counting ended attempts as uncured. They still use the budget, unless refunded."""
    attempts = (
        replace(a, settled=a.settled or a is not unit.pending, refunded=a.refunded or refund)
        for a in unit.attempts
    )
    return _amend_all(unit, attempts)


def follow_unit(unit: Unit) -> Step:
    """Update the pending attempt from the unit's status."""
    attempt, status = unit.pending, unit.status
    if attempt is None or status.phase in {Phase.UNKNOWN, Phase.STOPPING}:
        return unit, []
    if status.phase is Phase.STOPPED and not unit.acting:
        if attempt.method is Method.ESCALATE:
            return end(unit, Outcome.FAILED, "it left the server stopped")
        return end(unit, Outcome.STOPPED, "the unit was stopped")
    if attempt.method is Method.UNLOAD:
        return unit, []
    if status.invocation not in {attempt.invocation, attempt.successor}:
        return _amend(unit, replace(attempt, successor=status.invocation))
    if not unit.acting and not _process_replaced(attempt):
        return end(unit, Outcome.FAILED, "the unit still has the process that failed")
    return unit, []


def follow_round(unit: Unit, round: RoundEnded, now: float) -> Step:
    """Update the latest attempt from a round. Only the model that failed can confirm a cure."""
    if (attempt := unit.last_uncured or _on_trial(unit)) is None:
        return unit, []
    member = unit.members[round.target]
    models = _can_confirm(attempt, member, round.on_demand)
    # Any target may be first to see a relapse. Another confirms a cure only if its own has left.
    same = member.models.get(attempt.model)
    relapsed = attempt.settled and same and same.calls_for_restart(member.policy)
    if attempt.target != round.target and attempt.target in unit.members and not relapsed:
        return unit, []
    if attempt.settled and attempt.for_gpu and attempt.model in round.gpus.on_cpu:
        return _still_on_cpu(unit, attempt)
    if attempt.settled:
        return _follow_cure(unit, attempt, models, member.policy, now)
    if models and all(model.condition is Condition.OK for model in models):
        return _cure(unit, Outcome.CURED, "a good reply confirmed it", now)
    if any(model.condition is Condition.UNPROVEN for model in models):
        why = "the model answers again, but has never passed, so nothing confirms the cure"
        return _cure(unit, Outcome.ASLEEP, why, now)
    if not unit.pending:
        return unit, []
    if all(model.condition is Condition.ASLEEP for model in models):
        return end(unit, Outcome.ASLEEP, "the model is not loaded, so nothing confirms the cure")
    overdue = now - attempt.began > unit.grace_s + member.policy.turn_wait_s
    for model in models:
        if model.sustained(member.policy) and not model.in_grace(now):
            return end(unit, Outcome.NOT_CURED, f"it still fails: {model.latest.reason}")
        if overdue and model.condition in {Condition.BUSY, Condition.MISTAKE}:
            return end(unit, Outcome.NOT_CURED, f"no good reply came: {model.latest.reason}")
    return unit, []


def _amend(unit: Unit, attempt: Attempt, detail: str = "") -> Step:
    """Replace the latest attempt. One that was denied touched nothing, and is forgotten."""
    kept = () if attempt.outcome is Outcome.DENIED else (attempt,)
    return replace(unit, attempts=unit.attempts[:-1] + kept), [Record(attempt, detail)]


def _amend_all(unit: Unit, attempts: Iterable[Attempt]) -> Step:
    after = replace(unit, attempts=tuple(attempts))
    pairs = zip(after.attempts, unit.attempts, strict=True)
    return after, [Record(new) for new, old in pairs if new != old]


def _can_confirm(attempt: Attempt, member: Member, on_demand: bool) -> list[ModelEvidence]:
    models = member.models
    if attempt.model in models:
        return [models[attempt.model]]
    if on_demand and attempt.model and SERVER not in models:
        return []  # other models' health says nothing about this one
    return list(member.representative.values())


def _cure(unit: Unit, outcome: Outcome, detail: str, now: float) -> Step:
    """The server is as well as it has ever been, so no attempt counts as useless any more."""
    actions: list[Action] = []
    if unit.pending:
        if not _process_replaced(unit.pending):
            return unit, []
        unit, actions = end(unit, outcome, detail)
    unit, settled = settle(replace(unit, sound_since=now))
    return unit, actions + settled


def _process_replaced(attempt: Attempt) -> bool:
    """Only a unit's restart has an invocation to compare. Others are taken to have worked."""
    return attempt.method is not Method.RESTART or not attempt.invocation or bool(attempt.successor)


# Whether a cure holds.


def _on_trial(unit: Unit) -> Attempt | None:
    last = next((attempt for attempt in reversed(unit.attempts) if not attempt.drill), None)
    return last if last and last.helped and last.counts else None


def _follow_cure(
    unit: Unit, cure: Attempt, models: list[ModelEvidence], policy: Policy, now: float
) -> Step:
    if any(model.calls_for_restart(policy) for model in models):
        if unit.sound_since is None:  # it was not seen sound since `probed resume`, or a start
            return unit, []
        return _relapse(replace(unit, sound_since=None), now)
    if unit.sound_since is not None and any(model.failing for model in models):
        return replace(unit, sound_since=now), []  # or a flaky server's cures would all hold
    if not all(map(_seems_sound, models)):
        return unit, []
    if unit.sound_since is None:
        return replace(unit, sound_since=now), []
    if now - unit.sound_since < HOLD_INTERVALS * policy.interval_s:
        return unit, []
    attempts = (replace(a, held=True) if a is cure else a for a in unit.attempts)
    return _amend_all(replace(unit, sound_since=None), attempts)


def _still_on_cpu(unit: Unit, cure: Attempt) -> Step:
    """Where it runs shows only after its first good reply. It serves, so nothing more is tried."""
    failed = replace(cure, outcome=Outcome.NOT_CURED)
    attempts = tuple(failed if each is cure else each for each in unit.attempts)
    unit = replace(unit, attempts=attempts, sound_since=None)
    return unit, [Record(failed, "it answers well, but still runs on the CPU")]


def _seems_sound(model: ModelEvidence) -> bool:
    """A hang can pass for `busy`, so that counts only while the engine's counters rise."""
    serves = model.condition is Condition.BUSY and model.latest.signs is Signs.COUNTERS
    return (model.condition in UP or serves) and not model.failing


def _relapse(unit: Unit, now: float) -> Step:
    """Count as uncured again all the latest attempts, back to one whose cure held."""
    attempts, gap_s = list(unit.attempts), TROUBLE_GAP_WINDOWS * limits(unit).window_s
    next_began = now
    for index, attempt in reversed(list(enumerate(attempts))):
        if attempt.drill:
            continue
        # The server was sound at a restart for its GPU, so the trouble began after that.
        if attempt.for_gpu or not attempt.counts or next_began - attempt.began > gap_s:
            break
        attempts[index], next_began = replace(attempt, settled=False), attempt.began
    return _amend_all(unit, attempts)
