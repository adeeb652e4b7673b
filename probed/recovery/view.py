"""A target's state in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from probed.model.status import State
from probed.model.units import Attempt, Hold, Method, Outcome, Phase
from probed.recovery import ledger, preconditions, runs
from probed.recovery.evidence import Condition, ModelEvidence
from probed.recovery.holds import decide, unit_holds
from probed.recovery.state import Held, Member, Unit
from probed.text import duration, quote

STOPPING_MAX_S = 240.0  # systemd's usual time-outs end a stop within 180 s

_WORST_FIRST = (
    State.GAVE_UP,
    State.UNHEALTHY,
    State.RESTARTING,
    State.MISCONFIGURED,
    State.SUSPECT,
    State.STOPPED,
    State.STARTING,
    State.BUSY,
    State.HEALTHY,
    State.ASLEEP,
)
_STATE_OF = {
    Condition.OK: State.HEALTHY,
    Condition.BUSY: State.BUSY,
    Condition.ASLEEP: State.ASLEEP,
    Condition.MISTAKE: State.MISCONFIGURED,
    Condition.UNPROVEN: State.MISCONFIGURED,
}
_ENDED_BY_REFILL = {Hold.BUDGET, Hold.COOLDOWN}


@dataclass(frozen=True, slots=True)
class HeldRestart:
    """All the holds of a restart taken together, as people are told of them."""

    reason: str = ""
    until: float | None = None  # when the last one ends; None if one has no end
    other_holds: frozenset[Hold] = frozenset()  # beside the first
    resume: tuple[str, ...] = ()  # the arguments with which `probed resume` ends them all, if any


@dataclass(frozen=True, slots=True)
class View:
    state: State
    reason: str
    held: Held | None = None  # the first hold, which the proxy and the schedule go by
    wait: HeldRestart = HeldRestart()
    starved: str = ""  # the text of that warning
    # The text of the warning `never_passed`. Empty if a mistake in the config is also to blame.
    unproven_warning: str = ""
    unexplained: bool = False  # it is stopped, and nobody was seen to ask for that
    passed_before: bool = False  # not probed yet, but this run gave an earlier probed a good reply

    @property
    def rank(self) -> int:
        """The worst state has the lowest."""
        return _WORST_FIRST.index(self.state)


def describe(unit: Unit, target: str, now: float) -> View:
    member, phase = unit.members[target], unit.status.phase
    if not unit.acting and (phase is Phase.STOPPING or unit.stopped_for(target)):
        return _of_stopped(unit, member, now)
    if member.cannot_probe:
        return View(State.MISCONFIGURED, f"probed cannot check it: {member.internal_error}")

    view = _of_models(unit, target, now)
    wrong = preconditions.wrong_unit(unit, target)
    if view.state is State.UNHEALTHY and (never := preconditions.never_answered(unit, target)):
        wrong = wrong or f"{never}; {view.reason}"
    if wrong and not unit.acting:
        return View(State.MISCONFIGURED, wrong)

    if attempted := _of_attempts(unit, target, view):
        view = replace(attempted, unproven_warning=view.unproven_warning)
    if view.state in {State.UNHEALTHY, State.GAVE_UP}:
        decision = decide(unit, target, now)
        held, wait = decision.held, _wait(unit, target, decision.holds, now)
        needs_person = held and held.hold is Hold.GPU and not unit.pending
        state = State.GAVE_UP if needs_person else view.state
        return replace(view, state=state, held=held, wait=wait)
    if view.state is State.RESTARTING:
        return view
    if phase is Phase.MISSING:
        return View(State.MISCONFIGURED, unit.status.explanation)
    if member.unprobed and runs.passed_before(member.run, unit.status):
        return replace(view, passed_before=True)
    return view


def attempt_in_words(attempt: Attempt, unit: str | None) -> str:
    return {
        Method.RESTART: f"the restart of {unit}",
        Method.UNLOAD: f"the unload of {quote(attempt.model)}",
        Method.ESCALATE: f"the escalation for {unit}",
    }[attempt.method]


def _wait(unit: Unit, target: str, holds: Sequence[Held], now: float) -> HeldRestart:
    """A restart comes only when every hold has ended, so the first one alone would mislead."""
    if not holds:
        return HeldRestart()
    holds = [held for held in holds if not held.from_last_try] or holds
    first, kinds = holds[0], frozenset(held.hold for held in holds)
    last = max(holds, key=lambda held: inf if held.until is None else held.until)
    reason = first.reason if last.hold is first.hold else f"{first.reason}; also, {last.reason}"
    resume: list[str] = []
    if last.until is not None and kinds <= {Hold.PAUSED, *_ENDED_BY_REFILL}:
        paused = [name for name, each in unit.members.items() if now < (each.paused_until or now)]
        # A resume calls off an escalation, which leaves the spent budget in the way.
        refill = bool(kinds & _ENDED_BY_REFILL or ledger.escalator(unit))
        resume = (paused or [target]) + ["--refill"] * refill
    return HeldRestart(reason, last.until, kinds - {first.hold}, tuple(resume))


def _of_models(unit: Unit, target: str, now: float) -> View:
    """The state of the target's worst model."""
    member = unit.members[target]
    views = {
        name: _of_model(unit, target, each, now) for name, each in member.representative.items()
    }
    name = min(views, key=lambda name: views[name].rank)
    mistaken = any(each.condition is Condition.MISTAKE for each in member.models.values())
    view = replace(views[name], unproven_warning="" if mistaken else _unproven_warning(member))
    if len(member.models) == 1:
        return view
    reason = view.reason if view.state is State.HEALTHY else f"{quote(name)}: {view.reason}"
    return replace(view, reason=reason, starved=max(each.starved for each in views.values()))


def _unproven_warning(member: Member) -> str:
    models = member.models.items()
    unproven = ((name, each) for name, each in models if each.condition is Condition.UNPROVEN)
    return "; ".join(f"{quote(name)}: {each.latest.reason}" for name, each in unproven)


def _of_model(unit: Unit, target: str, evidence: ModelEvidence, now: float) -> View:
    condition, detail = evidence.condition, evidence.latest.reason
    policy = unit.members[target].policy
    starved = evidence.starved(policy, now)
    if condition not in {Condition.MISTAKE, Condition.UNPROVEN} and evidence.sustained(policy):
        return View(State.UNHEALTHY, evidence.summary(policy, unit.name), starved=starved)
    if condition is Condition.BUSY and evidence.streak:
        reason = f"{_not_yet_sustained(unit, target, evidence, now)}; now busy: {detail}"
        return View(State.SUSPECT, reason, starved=starved)
    if condition in _STATE_OF:
        return View(_STATE_OF[condition], detail, starved=starved)
    if evidence.grace and evidence.in_grace(now):
        left = duration(evidence.grace.until - now)
        return View(State.STARTING, f"{detail or 'not probed yet'}; it has {left} more to start")
    if evidence.streak:
        return View(State.SUSPECT, _not_yet_sustained(unit, target, evidence, now))
    if condition is Condition.SILENT:
        wait = duration(policy.turn_wait_s)
        reason = f"{detail}; it may just be busy, so this counts as a failure only after {wait}"
        return View(State.SUSPECT, reason)
    return View(State.STARTING, detail or "not probed yet")


def _not_yet_sustained(unit: Unit, target: str, evidence: ModelEvidence, now: float) -> str:
    policy = unit.members[target].policy
    times = "once" if evidence.streak == 1 else f"{evidence.streak} times"
    then = "counts as unhealthy" if unit_holds(unit, target, now) else "restarts"
    outlook = f"failed {times}, {then} after {policy.failure_threshold} in a row"
    return f"{evidence.summary(policy, unit.name)}; {outlook}"


def _of_stopped(unit: Unit, member: Member, now: float) -> View:
    if unit.status.on_demand or member.port.dormant:
        return View(State.ASLEEP, f"{unit.name} is idle, and a probe would start it")
    if unit.status.phase is Phase.STOPPING:
        stopping_s = now - (unit.stopping_since or now)
        if stopping_s > STOPPING_MAX_S:
            reason = f"{unit.name} has been stopping for {duration(stopping_s)}"
            return View(State.STOPPED, reason, unexplained=True)
        return View(State.STOPPED, f"{unit.name} is stopping")
    if any(each.condition is Condition.OK or each.latest.skip for each in member.models.values()):
        reason = (
            f"the server answers although {unit.name} is stopped; set `unit` to the one it runs in"
        )
        return View(State.MISCONFIGURED, reason)
    paused = any(now < (each.paused_until or now) for each in unit.members.values())
    if unit.last_uncured and unit.last_uncured.method is Method.ESCALATE:
        reason = f"{unit.name} has been down since its `escalate_unit` ran"
        return View(State.STOPPED, reason, unexplained=not paused)
    if unit.status.unasked and unit.status.detail and not paused:
        return View(State.STOPPED, unit.status.detail, unexplained=True)  # the advice has the fix
    reason = unit.status.explanation or f"{unit.name} was stopped, so probed leaves it down"
    return View(State.STOPPED, reason, unexplained=unit.status.unasked and not paused)


def _of_attempts(unit: Unit, target: str, view: View) -> View | None:
    """`restarting` and `gave_up`, the states that come from probed's own attempts."""
    if (attempt := unit.last_uncured) is None:
        return None
    mine, what = attempt.target == target, attempt_in_words(attempt, unit.name)
    if unit.acting and (mine or attempt.method is not Method.UNLOAD):
        return View(State.RESTARTING, f"{what} is under way")
    if view.state is State.MISCONFIGURED:
        return None  # nothing can confirm a cure, and the server may well be fine
    awaited = view.state is not State.UNHEALTHY if mine else view.state is State.STARTING
    if unit.pending and awaited:
        return View(State.RESTARTING, f"waiting for a good reply to confirm {what}")
    if mine and attempt.outcome is Outcome.FAILED and view.state is State.STARTING:
        return View(State.RESTARTING, f"{what} reported a failure; {view.reason}")

    unconfirmed = view.state in {State.SUSPECT, State.STARTING} or unit.members[target].unprobed
    if ledger.gave_up(unit) and (view.state is State.UNHEALTHY or (mine and unconfirmed)):
        escalated = unit.tried(Method.ESCALATE)
        restarts = unit.uncured_attempts - escalated
        tried = ["1 restart" if restarts == 1 else f"{restarts} restarts in a row"] * bool(restarts)
        count = " and ".join(tried + ["the escalation"] * escalated)
        result = "helped only briefly" if attempt.outcome is Outcome.CURED else "did not help"
        return View(State.GAVE_UP, f"{count} {result}; {view.reason}")
    return None
