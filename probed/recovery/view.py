"""A target's state in plain words."""

from dataclasses import dataclass, replace

from probed.model.status import State
from probed.model.units import Attempt, Hold, Method, Outcome, Phase, Policy
from probed.recovery import evidence, proof, restraint
from probed.recovery.state import Condition, Held, ModelEvidence, Unit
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
_PLAIN = {
    Condition.OK: State.HEALTHY,
    Condition.BUSY: State.BUSY,
    Condition.ASLEEP: State.ASLEEP,
    Condition.MISTAKE: State.MISCONFIGURED,
}


@dataclass(frozen=True, slots=True)
class View:
    state: State
    reason: str
    held: Held | None = None
    starved: bool = False
    starved_why: str = ""
    unexplained: bool = False  # stopped, and nobody was seen to ask for that
    passed_before: bool = False  # not probed yet, but this run has given a good reply before


def describe(unit: Unit, target: str, now: float) -> View:
    view = _of_models(unit, target, now)
    phase = unit.status.phase
    if not unit.acting and (phase is Phase.STOPPING or unit.stopped_for(target)):
        return _of_stopped(unit, target, now)
    if (member := unit.members[target]).blind:
        return View(State.MISCONFIGURED, f"probed cannot tell how it is: {member.problem}")
    wrong = proof.wrong_unit(unit, target)
    if view.state is State.UNHEALTHY and (never := proof.never_answered(unit, target)):
        wrong = wrong or f"{never}; {view.reason}"
    if wrong and not unit.acting:
        return View(State.MISCONFIGURED, wrong)
    if recovery := _of_recovery(unit, target, view, now):
        return recovery
    if view.state is State.UNHEALTHY:
        return _held(view, _hold(unit, target, now))
    if phase is Phase.MISSING:
        return View(State.MISCONFIGURED, unit.status.detail)
    unprobed = all(track.condition is Condition.NEW for track in member.tracks.values())
    passed_before = unprobed and member.passed_in == unit.status.invocation
    return replace(view, passed_before=True) if passed_before else view


def named(attempt: Attempt, unit: str | None) -> str:
    return {
        Method.RESTART: f"the restart of {unit}",
        Method.UNLOAD: f"the unload of {quote(attempt.model)}",
        Method.ESCALATE: f"the escalation for {unit}",
    }[attempt.method]


def severity(view: View) -> int:
    """The worst is the lowest."""
    return _WORST_FIRST.index(view.state)


def _of_models(unit: Unit, target: str, now: float) -> View:
    member = unit.members[target]
    views = {model: _of_track(track, member.policy, now) for model, track in member.tracks.items()}
    model = min(views, key=lambda name: severity(views[name]))
    view = views[model]
    if len(views) == 1:
        return view
    reason = view.reason if view.state is State.HEALTHY else f"{quote(model)}: {view.reason}"
    why = max(each.starved_why for each in views.values())
    return replace(view, reason=reason, starved=bool(why), starved_why=why)


def _of_track(track: ModelEvidence, policy: Policy, now: float) -> View:
    detail = track.latest.reason
    why = evidence.starved(track, policy, now)
    if track.condition is not Condition.MISTAKE and evidence.sustained(track, policy):
        return View(
            State.UNHEALTHY, evidence.summary(track, policy), starved=bool(why), starved_why=why
        )
    if track.condition is Condition.BUSY and track.streak:
        reason = f"{evidence.summary(track, policy)}; now busy: {detail}"
        return View(State.SUSPECT, reason, starved=bool(why), starved_why=why)
    if track.condition in _PLAIN:
        return View(_PLAIN[track.condition], detail, starved=bool(why), starved_why=why)
    if track.grace and evidence.in_grace(track, now):
        left = duration(track.grace.until - now)
        return View(State.STARTING, f"{detail or 'not probed yet'}; {left} of grace left")
    if track.streak:
        return View(State.SUSPECT, evidence.summary(track, policy))
    if track.condition is Condition.SILENT:
        wait = duration(policy.turn_wait_s)
        return View(State.SUSPECT, f"{detail}; it may be busy, so this counts only after {wait}")
    return View(State.STARTING, detail or "not probed yet")


def _of_stopped(unit: Unit, target: str, now: float) -> View:
    if unit.status.on_demand or unit.members[target].port.dormant:
        return View(State.ASLEEP, f"{unit.name} is idle, and a probe would start it")
    if unit.status.phase is Phase.STOPPING:
        stopping_s = now - (unit.stopping_since or now)
        if stopping_s > STOPPING_MAX_S:
            reason = f"{unit.name} has been stopping for {duration(stopping_s)}"
            return View(State.STOPPED, reason, unexplained=True)
        return View(State.STOPPED, f"{unit.name} is stopping")
    tracks = unit.members[target].tracks.values()
    if any(track.condition is Condition.OK or track.latest.skip for track in tracks):
        reason = f"the server answers although {unit.name} is stopped; name the unit that runs it"
        return View(State.MISCONFIGURED, reason)
    paused = any(now < (member.paused_until or now) for member in unit.members.values())
    if unit.futile and unit.attempts[-1].method is Method.ESCALATE:
        return View(
            State.STOPPED, f"{unit.name} is stopped since the escalation", unexplained=not paused
        )
    reason = unit.status.detail or f"{unit.name} is stopped, and probed leaves it so"
    return View(State.STOPPED, reason, unexplained=unit.status.unasked and not paused)


def _of_recovery(unit: Unit, target: str, view: View, now: float) -> View | None:
    """The states that come from probed's own attempts."""
    if not unit.futile:
        return None
    attempt = unit.attempts[-1]
    mine = attempt.target == target
    unload = attempt.method is Method.UNLOAD
    what = named(attempt, unit.name)
    if unit.acting and (mine or not unload):
        return View(State.RESTARTING, f"{what} is under way")
    if view.state is State.MISCONFIGURED:
        return None  # nothing can confirm a cure, and the server may well be fine
    if (
        unit.pending
        and view.state is not State.UNHEALTHY
        and (mine or view.state is State.STARTING)
    ):
        return View(State.RESTARTING, f"waiting for a good reply to confirm {what}")
    if mine and attempt.outcome is Outcome.FAILED and view.state is State.STARTING:
        return View(State.RESTARTING, f"{what} reported a failure; {view.reason}")

    troubled = {State.UNHEALTHY, State.SUSPECT, State.STARTING} if mine else {State.UNHEALTHY}
    unprobed = mine and all(
        t.condition is Condition.NEW for t in unit.members[target].tracks.values()
    )
    if restraint.gave_up(unit) and (view.state in troubled or unprobed):
        escalated = unit.tried(Method.ESCALATE)
        restarts = unit.futile - escalated
        count = "1 restart" if restarts == 1 else f"{restarts} restarts in a row"
        count += " and the escalation" * escalated
        view = View(State.GAVE_UP, f"{count} did not help; {view.reason}")
        return _held(view, _hold(unit, target, now))
    return None


def _hold(unit: Unit, target: str, now: float) -> Held | None:
    held = restraint.restrain(unit, target, now)
    member = unit.members[target]
    failing = [t for t in member.tracks.values() if evidence.sustained(t, member.policy)]
    ends = [t.grace.until for t in failing if t.grace and evidence.in_grace(t, now)]
    longer = held and (held.hold is Hold.NO_UNIT or (held.until or now) > min(ends, default=now))
    if ends and len(ends) == len(failing) and not longer:
        return Held(Hold.GRACE, "the server started only lately, and may yet come right", min(ends))
    doubts = (proof.doubt(unit, target, track, now) for track in failing)
    return held or next(filter(None, doubts), None) or unit.waiting or unit.denied


def _held(view: View, held: Held | None) -> View:
    if held is None:
        return view
    return replace(view, held=held)
