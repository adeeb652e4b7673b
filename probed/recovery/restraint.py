"""The reasons to hold a restart that is due. Where targets share a unit, the strictest wins."""

from collections.abc import Iterable
from dataclasses import dataclass

from probed.model.probes import Signs
from probed.model.units import Attempt, Hold, Method, Phase
from probed.recovery.state import Condition, Held, ModelEvidence, Unit
from probed.text import duration

DOUBLINGS_MAX = 32
UNSEEN_LOAD_S = 60.0  # for which a start that shows no work keeps other units waiting


@dataclass(frozen=True, slots=True)
class Limits:
    cooldown_s: float
    max_restarts: int
    window_s: float
    turn_wait_s: float


def limits(unit: Unit) -> Limits:
    policies = [member.policy for member in unit.members.values()]
    return Limits(
        cooldown_s=max((policy.cooldown_s for policy in policies), default=0),
        max_restarts=min((policy.max_restarts for policy in policies), default=0),
        window_s=max((policy.restart_window_s for policy in policies), default=0),
        turn_wait_s=max((policy.turn_wait_s for policy in policies), default=0),
    )


def spent(unit: Unit, now: float) -> list[Attempt]:
    """The attempts that count against the budget."""
    if not unit.attempts:
        return []
    window_s = limits(unit).window_s
    recent = (a for a in unit.attempts if now - a.began < window_s)
    return [a for a in recent if a.counts and a.method is not Method.ESCALATE]


def budget_used(unit: Unit, now: float) -> str:
    allowed = limits(unit)
    return (
        f"{len(spent(unit, now))} of {allowed.max_restarts} allowed in {duration(allowed.window_s)}"
    )


def escalator(unit: Unit) -> str | None:
    """The target whose `escalate_unit` is the next step, once restarts have not helped."""
    if not _out_of_restarts(unit) or unit.tried(Method.ESCALATE) or not unit.tried(Method.RESTART):
        return None
    return next((name for name, m in unit.members.items() if m.policy.escalate_unit), None)


def gave_up(unit: Unit) -> bool:
    return _out_of_restarts(unit) and not escalator(unit)


def _out_of_restarts(unit: Unit) -> bool:
    return unit.futile > 0 and not unit.pending and unit.futile >= limits(unit).max_restarts


def restrain(unit: Unit, target: str, now: float) -> Held | None:
    if held := forbidden(unit, target, now):
        return held
    paced = () if escalator(unit) else (_last_resort(unit), _budget(unit, now), _cooldown(unit))
    return next((held for held in (unit.denied, *paced) if _stands(held, now)), None)


def forbidden(unit: Unit, target: str, now: float) -> Held | None:
    """The holds that owe nothing to earlier attempts."""
    if unit.name is None or unit.status.phase is Phase.MISSING:
        return Held(Hold.NO_UNIT, unit.status.detail)
    if unit.members[target].policy.dry_run:
        return Held(Hold.DRY_RUN, f"dry_run is on, or probed would restart {unit.name}")
    if unit.status.phase is Phase.UNKNOWN:
        return Held(Hold.DENIED, unit.status.detail)
    if unit.status.phase is Phase.STOPPED:
        return Held(Hold.PAUSED, unit.status.detail)
    paused = _pause(unit)
    return paused if _stands(paused, now) else None


def _stands(held: Held | None, now: float) -> bool:
    return held is not None and (held.until is None or now < held.until)


def queue(unit: Unit, box: Iterable[Unit], now: float) -> str | None:
    """Why this unit must wait for another: they load one at a time, since they share the GPU."""
    for other in box:
        if other.key != unit.key and (other.acting or is_loading(other, now)):
            label = other.name if other.status.invocation else other.attempts[-1].target
            return f"{label} on this box is restarting first"
    return None


def is_loading(unit: Unit, now: float) -> bool:
    """Whether a restart by probed is still bringing a model up, and so has the GPU."""
    attempt = unit.pending
    if attempt is None or attempt.target not in unit.members:
        return False
    started = unit.status.started
    overdue = started is not None and now - started > UNSEEN_LOAD_S  # where a load would show

    def loads(track: ModelEvidence) -> bool:
        if track.condition in {Condition.NEW, Condition.LOADING}:
            return True
        idle = overdue and track.latest.signs is not Signs.INDIRECT
        return track.condition is Condition.FAILING and track.latest.unanswered and not idle

    return unit.acting or any(map(loads, unit.members[attempt.target].tracks.values()))


def needs_fleet_slot(unit: Unit, now: float) -> bool:
    """A slot is held from the first attempt until the cure is confirmed or given up."""
    if unit.pending:
        return True
    if not unit.futile or gave_up(unit) or unit.status.phase is Phase.STOPPED:
        return False
    target = unit.attempts[-1].target
    if target not in unit.members:
        return False
    held = restrain(unit, target, now)
    failing = any(
        track.failing or track.condition is Condition.NEW
        for track in unit.members[target].tracks.values()
    )
    return failing and (held is None or held.hold in {Hold.COOLDOWN, Hold.BUDGET})


def _pause(unit: Unit) -> Held | None:
    pauses = [(m.paused_until, n) for n, m in unit.members.items() if m.paused_until is not None]
    if not pauses:
        return None
    until, name = max(pauses)
    return Held(Hold.PAUSED, f"an operator paused {name}", until)


def _last_resort(unit: Unit) -> Held | None:
    if not gave_up(unit):
        return None
    window_s = limits(unit).window_s
    reason = f"probed now tries once in {duration(window_s)}"
    return Held(Hold.BUDGET, reason, unit.attempts[-1].began + window_s)


def _budget(unit: Unit, now: float) -> Held | None:
    allowed, used = limits(unit), spent(unit, now)
    if len(used) < allowed.max_restarts:
        return None
    reason = f"the restart budget is spent ({budget_used(unit, now)})"
    until = used[-allowed.max_restarts].began + allowed.window_s if allowed.max_restarts else None
    return Held(Hold.BUDGET, reason, until)


def _cooldown(unit: Unit) -> Held | None:
    allowed = limits(unit)
    last = next((attempt for attempt in reversed(unit.attempts) if attempt.counts), None)
    if last is None:
        if unit.ledger_lost_at is None:
            return None
        reason = "the restart ledger could not be read, so probed assumes a recent restart"
        return Held(Hold.COOLDOWN, reason, unit.ledger_lost_at + allowed.cooldown_s)
    doubled_s = allowed.cooldown_s * 2 ** min(max(unit.futile - 1, 0), DOUBLINGS_MAX)
    cooldown_s = min(doubled_s, max(allowed.window_s, allowed.cooldown_s))
    reason = f"cooling down for {duration(cooldown_s)} after the last restart"
    return Held(Hold.COOLDOWN, reason, last.began + cooldown_s)
