"""Which restart is due, and what holds it.

The restart itself reads this `Decision`. So do the status, the proxy and the schedule, through
`view.describe`. Each hold is a function below, in one of three lists:

    _forbidding   holds every restart, even a drill
    _pacing       holds every restart but a drill or an escalation
    _model_holds  holds only the restart for one model's failure
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf

from probed.model.probes import COMPUTING, SERVER, ProbeResult, Warn
from probed.model.units import DOWN_ON_PURPOSE, Hold, Phase
from probed.recovery import ledger, preconditions
from probed.recovery.evidence import Condition, ModelEvidence
from probed.recovery.state import Held, Member, Unit
from probed.text import duration, quote

DOUBLINGS_MAX = 32  # of the cooldown; it only keeps the number finite
IDLE_START_S = 60.0  # how long a start that shows no work keeps other units waiting

# What else follows from a hold. One that is in no set is taken to last long: probes slow down to
# `interval`, a broken model may reach its idle unload, and the proxy refuses requests to it.
PROBES_AT_RETRY_INTERVAL = {Hold.TURN, Hold.FLEET, Hold.PROOF, Hold.GRACE}
PROBES_FAILING_MODELS = PROBES_AT_RETRY_INTERVAL | {Hold.COOLDOWN}  # even if that keeps them loaded
USERS_WAIT = {Hold.TURN, Hold.FLEET}
USERS_WAIT_IF_IN_TIME = {Hold.COOLDOWN, Hold.BUDGET, Hold.GRACE}  # if it ends within `proxy_wait`
KEEPS_FLEET_SLOT = {Hold.COOLDOWN, Hold.BUDGET}  # between two attempts at one cure

_DRILL = ProbeResult(detail="an operator asked for a drill", request_ruled_out="nothing failed")


class Motive(Enum):
    FAILURE = auto()
    LEAK = auto()
    CPU_FALLBACK = auto()
    DRILL = auto()


@dataclass(frozen=True, slots=True)
class Due:
    """A restart that is called for."""

    motive: Motive
    model: str  # whose good reply will confirm it
    result: ProbeResult  # the failure, or what stands for one
    needs_gap: bool = False  # every turn holds it, for as long as it takes


@dataclass(frozen=True, slots=True)
class Decision:
    due: Due | None = None
    holds: tuple[Held, ...] = ()  # the first is the status's `hold`

    @property
    def held(self) -> Held | None:
        return self.holds[0] if self.holds else None

    @property
    def to_try(self) -> Due | None:
        """The due restart, if its only holds came from the last try and must be checked again."""
        return self.due if all(held.from_last_try for held in self.holds) else None


def decide(unit: Unit, target: str, now: float) -> Decision:
    member = unit.members[target]
    failing = {name: each for name, each in member.models.items() if each.sustained(member.policy)}
    while_sound = member.leak or member.gpus.restart_for is not None or member.drill
    if not (failing or while_sound or unit.last_uncured):
        return Decision()

    # Of several models, the one whose own holds end first speaks for the target. If they end
    # together, it is one that has passed before, since its reply is to confirm the cure.
    curable = [name for name, each in failing.items() if each.calls_for_restart(member.policy)]
    own = {name: _model_holds(unit, target, failing[name], now) for name in curable or failing}
    names = sorted(own, key=lambda name: failing[name].latest.never_passed)
    model = min(names, key=lambda name: max(map(_end, own[name]), default=-inf), default=SERVER)
    holds = _in_order(unit_holds(unit, target, now), own.get(model, []))
    from_last_try = _from_last_try(unit, now)

    if unit.pending or unit.status.phase in DOWN_ON_PURPOSE:
        return Decision(None, holds + from_last_try)
    if curable and (failure := failing[model].failure):
        return Decision(Due(Motive.FAILURE, model, failure), holds + from_last_try)
    due = _leak(unit, target, now) or _cpu_fallback(unit, target, now) or _drill(unit, target, now)
    if due:
        return Decision(due, from_last_try)
    return Decision(None, holds + from_last_try)


def unit_holds(unit: Unit, target: str, now: float) -> list[Held]:
    """The holds that do not depend on which model failed."""
    return _standing([*_forbidding(unit, target), unit.denied, *_pacing(unit, now)], now)


def _in_order(of_unit: list[Held], of_model: list[Held]) -> tuple[Held, ...]:
    """The order for display: `denied` and what outlasts grace, then grace, then the rest."""
    grace = [held for held in of_model if held.hold is Hold.GRACE]
    ends = grace[0].until if grace else None
    longer = [h for h in of_unit if ends is None or h.hold is Hold.DENIED or _end(h) > ends]
    return tuple(dict.fromkeys([*longer, *grace, *of_unit, *of_model]))


def _standing(holds: Iterable[Held | None], now: float) -> list[Held]:
    return [held for held in holds if held and now < _end(held)]


def _end(held: Held) -> float:
    return inf if held.until is None else held.until


# The holds.


def _forbidding(unit: Unit, target: str) -> list[Held | None]:
    """The holds that forbid any restart, even a drill."""
    cannot = [_no_unit(unit), _dry_run(unit, target), _out_of_reach(unit)]
    return [*cannot, _stop(unit), _pause(unit), _sibling(unit), _gpu(unit)]


def _pacing(unit: Unit, now: float) -> list[Held | None]:
    """The budget and the cooldown. They do not apply when the next step is `escalate_unit`."""
    return [] if ledger.escalator(unit) else [_gave_up(unit), _budget(unit, now), _cooldown(unit)]


def _model_holds(unit: Unit, target: str, evidence: ModelEvidence, now: float) -> list[Held]:
    """The holds that depend on one model's evidence."""
    holds = (_grace(evidence, now), preconditions.unmet(unit, target, evidence, now))
    return _standing(holds, now)


def _from_last_try(unit: Unit, now: float) -> tuple[Held, ...]:
    """A user's turn, another unit's restart, or a refusal that is due to be tried again."""
    denied = unit.denied if unit.denied and now >= _end(unit.denied) else None
    return tuple(replace(held, from_last_try=True) for held in (unit.waiting, denied) if held)


def _no_unit(unit: Unit) -> Held | None:
    missing = unit.name is None or unit.status.phase is Phase.MISSING
    return Held(Hold.NO_UNIT, unit.status.explanation) if missing else None


def _dry_run(unit: Unit, target: str) -> Held | None:
    if not unit.members[target].policy.dry_run:
        return None
    return Held(Hold.DRY_RUN, f"dry_run is on, or probed would restart {unit.name}")


def _out_of_reach(unit: Unit) -> Held | None:
    return (
        Held(Hold.DENIED, unit.status.explanation) if unit.status.phase is Phase.UNKNOWN else None
    )


def _stop(unit: Unit) -> Held | None:
    return (
        Held(Hold.PAUSED, unit.status.explanation) if unit.status.phase is Phase.STOPPED else None
    )


def _pause(unit: Unit) -> Held | None:
    pauses = [(m.paused_until, n) for n, m in unit.members.items() if m.paused_until is not None]
    if not pauses:
        return None
    until, name = max(pauses)
    return Held(Hold.PAUSED, f"an operator paused {name}", until)


def _sibling(unit: Unit) -> Held | None:
    return Held(Hold.PROOF, unit.status.sibling) if unit.status.sibling else None


def _gpu(unit: Unit) -> Held | None:
    """It holds a sound server's restart too, since the next process might not get the GPU."""
    fault = unit.gpu_fault
    if fault is None or fault.cure is None or ledger.escalator(unit):
        return None
    return Held(Hold.GPU, f"{fault.detail}, and only {fault.cure.in_words} will help")


def _gave_up(unit: Unit) -> Held | None:
    if not (ledger.gave_up(unit) and (last := unit.last_uncured)):
        return None
    window_s = ledger.limits(unit).window_s
    reason = f"probed now tries only once every {duration(window_s)}"
    return Held(Hold.BUDGET, reason, last.began + window_s)


def _budget(unit: Unit, now: float) -> Held | None:
    allowed, used = ledger.limits(unit), ledger.spent(unit, now)
    if len(used) < allowed.max_restarts:
        return None
    if not allowed.max_restarts:
        return Held(Hold.BUDGET, "`max_restarts` is 0")
    reason = f"the restart budget is spent ({ledger.budget_used(unit, now)})"
    return Held(Hold.BUDGET, reason, used[-allowed.max_restarts].began + allowed.window_s)


def _cooldown(unit: Unit) -> Held | None:
    """It doubles with each restart that did not help, up to `restart_window`."""
    allowed = ledger.limits(unit)
    last = next((attempt for attempt in reversed(unit.attempts) if attempt.counts), None)
    if last is None:
        if unit.ledger_lost_at is None:
            return None
        reason = "probed could not read its record of restarts, so it assumes a recent one"
        return Held(Hold.COOLDOWN, reason, unit.ledger_lost_at + allowed.cooldown_s)
    doubled_s = allowed.cooldown_s * 2 ** min(max(unit.uncured_attempts - 1, 0), DOUBLINGS_MAX)
    cooldown_s = min(doubled_s, max(allowed.window_s, allowed.cooldown_s))
    reason = f"cooling down for {duration(cooldown_s)} after the last restart"
    return Held(Hold.COOLDOWN, reason, last.began + cooldown_s)


def _grace(evidence: ModelEvidence, now: float) -> Held | None:
    if evidence.grace is None or not evidence.in_grace(now):
        return None
    reason = f"it started {duration(now - evidence.grace.began)} ago, and may still be warming up"
    return Held(Hold.GRACE, reason, evidence.grace.until)


# Restarts of a sound server. These are due only while nothing holds them.


def _may_restart_sound(unit: Unit, target: str, now: float) -> bool:
    sound = not unit.last_uncured and all(member.sound for member in unit.members.values())
    return sound and not (preconditions.wrong_unit(unit, target) or unit_holds(unit, target, now))


def _leak(unit: Unit, target: str, now: float) -> Due | None:
    if not ((leak := unit.members[target].leak) and _may_restart_sound(unit, target, now)):
        return None
    result = ProbeResult(
        fatal_warning=Warn.MEMORY,
        detail=leak,
        request_ruled_out="the kernel reports this memory, and it excludes file cache",
    )
    return Due(Motive.LEAK, SERVER, result, not unit.members[target].policy.restart_leaking)


def _cpu_fallback(unit: Unit, target: str, now: float) -> Due | None:
    model = unit.members[target].gpus.restart_for
    if model is None or not _may_restart_sound(unit, target, now):
        return None
    result = ProbeResult(
        fatal_warning=Warn.CPU_FALLBACK,
        detail=f"{quote(model)} had the GPU, and now runs on the CPU",
        request_ruled_out="a probe has no say in where a model runs",
    )
    return Due(Motive.CPU_FALLBACK, model, result, needs_gap=True)


def _drill(unit: Unit, target: str, now: float) -> Due | None:
    member = unit.members[target]
    if not member.drill or drill_refusal(unit, target, now):
        return None
    return Due(Motive.DRILL, _loaded_model(member), _DRILL, needs_gap=True)


def drill_refusal(
    unit: Unit, target: str, now: float, state_of: Callable[[str], str] = lambda _: "not sound"
) -> str:
    """Why there may be no drill, or "". The budget and the cooldown are for faults only.

    `state_of` names a target's state, for the message.
    """
    if forbidden := _standing(_forbidding(unit, target), now):
        return forbidden[0].reason or f"{unit.name} is {unit.status.phase}"
    if wrong := preconditions.wrong_unit(unit, target):
        return wrong
    if unit.last_uncured:
        return f"an earlier restart of {unit.name} has not been confirmed by a good reply"
    for name, member in unit.members.items():
        if member.cannot_probe or not member.sound:
            return f"a drill needs a sound server, and {name} is {state_of(name)}"
    member = unit.members[target]
    model = _loaded_model(member)
    if model == SERVER or member.models[model].condition is Condition.ASLEEP:
        return "no model is loaded, so no reply could confirm the restart; load one first"
    return ""


def _loaded_model(member: Member) -> str:
    return min(
        member.representative, key=lambda name: member.models[name].condition is Condition.ASLEEP
    )


# Waiting for other units.


def queue_on_box(unit: Unit, box: Iterable[Unit], now: float) -> str | None:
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
    should_show_work = started is not None and now - started > IDLE_START_S

    def loads(model: ModelEvidence) -> bool:
        if model.condition in {Condition.NEW, Condition.LOADING}:
            return True
        idle = should_show_work and model.latest.signs not in COMPUTING
        return model.condition is Condition.FAILING and model.latest.unanswered and not idle

    return unit.acting or any(map(loads, unit.members[attempt.target].models.values()))


def serves_nobody(unit: Unit) -> bool:
    """Whether every model that is awake fails even a greeting, so a restart takes nothing away."""
    models = [
        (model, member.policy)
        for member in unit.members.values()
        for model in member.representative.values()
        if model.condition is not Condition.ASLEEP
    ]
    return bool(models) and all(
        model.streak >= policy.failure_threshold
        and model.failure is not None
        and model.failure.cause is not None
        and not model.failure.only_deep
        for model, policy in models
    )


def needs_fleet_slot(unit: Unit, now: float) -> bool:
    """A fleet's slot is kept from the first attempt until the cure is confirmed or given up."""
    if unit.pending:
        return True
    attempt = unit.last_uncured
    if attempt is None or attempt.target not in unit.members:
        return False
    if ledger.gave_up(unit) or unit.status.phase is Phase.STOPPED:
        return False
    models = unit.members[attempt.target].models.values()
    failing = any(model.failing or model.condition is Condition.NEW for model in models)
    holds = unit_holds(unit, attempt.target, now)
    return failing and all(held.hold in KEEPS_FLEET_SLOT for held in holds)
