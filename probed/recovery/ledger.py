"""The life of an attempt: pending until a good reply from the new process, or another ending."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from probed.model.probes import SERVER
from probed.model.units import Attempt, Method, Outcome, Phase
from probed.recovery import evidence, restraint
from probed.recovery.events import Action, Record, RoundEnded
from probed.recovery.state import Condition, ModelEvidence, Unit

ATTEMPTS_SPARE = 64  # remembered beyond what the budget needs

Step = tuple[Unit, list[Action]]


def begin(unit: Unit, attempt: Attempt) -> Unit:
    keep = restraint.limits(unit).max_restarts + ATTEMPTS_SPARE
    return replace(unit, attempts=(*unit.attempts[-keep:], attempt))


def inherit(unit: Unit, attempts: Iterable[Attempt]) -> Unit:
    """A denied attempt touched nothing, and is left out."""
    by_id = {a.id: a for a in (*attempts, *unit.attempts) if a.outcome is not Outcome.DENIED}
    return replace(unit, attempts=tuple(sorted(by_id.values(), key=lambda a: a.began)))


def amend(unit: Unit, attempt: Attempt, detail: str = "") -> Step:
    """Replace the latest attempt. One that was denied touched nothing, and is forgotten."""
    kept = () if attempt.outcome is Outcome.DENIED else (attempt,)
    return replace(unit, attempts=unit.attempts[:-1] + kept), [Record(attempt, detail)]


def end(unit: Unit, outcome: Outcome, detail: str) -> Step:
    settled = outcome in {Outcome.CURED, Outcome.STOPPED, Outcome.DENIED}
    attempt = unit.attempts[-1]
    # Where no model had failed, a server that answers again is all the cure there can be.
    settled |= outcome is Outcome.ASLEEP and attempt.model == SERVER
    settled |= attempt.drill  # it never counts as futile
    return amend(unit, replace(attempt, outcome=outcome, settled=settled), detail)


def settle(unit: Unit, *, refund: bool = False) -> Step:
    """End the run of futile attempts. They still count against the budget, unless refunded."""
    attempts = tuple(
        replace(a, settled=a.settled or a is not unit.pending, refunded=a.refunded or refund)
        for a in unit.attempts
    )
    changed = [new for new, old in zip(attempts, unit.attempts, strict=True) if new != old]
    return replace(unit, attempts=attempts), [Record(attempt) for attempt in changed]


def follow_unit(unit: Unit) -> Step:
    """What the unit's status says about the pending attempt."""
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
        return amend(unit, replace(attempt, successor=status.invocation))
    if not unit.acting and not _replaced(attempt):
        return end(unit, Outcome.FAILED, "the unit still has the process that failed")
    return unit, []


def follow_probe(unit: Unit, probed: RoundEnded, now: float) -> Step:
    """What a probe says about the latest attempt. Only the model that failed can confirm a cure."""
    if not unit.futile:
        return unit, []
    attempt = unit.attempts[-1]
    if attempt.target not in unit.members:
        attempt = replace(attempt, target=probed.target)  # its target has left the config
    if attempt.target != probed.target:
        return unit, []

    member = unit.members[probed.target]
    tracks = _witnesses(attempt, member.tracks, probed.on_demand)
    if tracks and all(track.condition is Condition.OK for track in tracks):
        return _cure(unit)
    if not unit.pending:
        return unit, []
    if all(track.condition is Condition.ASLEEP for track in tracks):
        return end(unit, Outcome.ASLEEP, "the model is not loaded, so nothing confirms the cure")
    for track in tracks:
        unjudged = track.condition in {Condition.BUSY, Condition.MISTAKE}
        if evidence.sustained(track, member.policy) and not evidence.in_grace(track, now):
            return end(unit, Outcome.NOT_CURED, f"it still fails: {track.latest.reason}")
        if unjudged and now - attempt.began > unit.grace_s + member.policy.turn_wait_s:
            return end(unit, Outcome.NOT_CURED, f"no good reply came: {track.latest.reason}")
    return unit, []


def _witnesses(
    attempt: Attempt, tracks: Mapping[str, ModelEvidence], on_demand: bool
) -> list[ModelEvidence]:
    if attempt.model in tracks:
        return [tracks[attempt.model]]
    if on_demand and attempt.model and SERVER not in tracks:
        return []  # other models' health says nothing about this one
    return list(tracks.values())


def _cure(unit: Unit) -> Step:
    actions: list[Action] = []
    if unit.pending:
        if not _replaced(unit.pending):
            return unit, []
        unit, actions = end(unit, Outcome.CURED, "a good reply confirmed it")
    unit, settled = settle(unit)
    return unit, actions + settled


def _replaced(attempt: Attempt) -> bool:
    """Only a unit's restart has an invocation to compare. The rest are taken at their word."""
    return attempt.method is not Method.RESTART or not attempt.invocation or bool(attempt.successor)
