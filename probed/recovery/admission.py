"""What a unit's state means for users' requests that come through the proxy.

The reasons reach whoever asks the proxy, so they hold no reply, unit name or other detail.
That reader has never heard of probes, holds or causes either.
"""

import math
from collections.abc import Collection, Iterable, Mapping

from probed.activity.proxy_protocol import UNNAMED, AdmissionUpdate, model_key
from probed.model.causes import SILENCE, Cause, Verdict
from probed.model.probes import COMPUTING, SERVER
from probed.model.status import State
from probed.model.traffic import Admission, Admit
from probed.model.units import Method, Phase
from probed.recovery import preconditions
from probed.recovery.evidence import Condition, ModelEvidence
from probed.recovery.holds import USERS_WAIT, USERS_WAIT_IF_IN_TIME
from probed.recovery.state import Held, Unit
from probed.recovery.view import View, describe

_RESTARTING = "the server is restarting"
_FAULTS = {
    Verdict.DEGENERATE: "the server is giving faulty replies",
    Verdict.HTTPERROR: "the server is returning errors",
    Verdict.UNREACHABLE: "the server is not responding",
}


def admit(
    target: str,
    units: Iterable[tuple[Unit, Collection[str] | None]],
    now: float,
    *,
    by_model: bool,
    on_demand: bool,
) -> AdmissionUpdate:
    """What the proxy may let pass to a target.

    Each of `units` comes with its own models, or with None if it runs the whole server.
    `by_model`: a request's `model` chooses among several. `on_demand`: a request loads its model.
    """
    found: dict[str, Admission] = {}
    unprobed = False
    for unit, own_models in units:
        view, member = describe(unit, target, now), unit.members[target]
        paused = now < (member.paused_until or now)  # another target's pause leaves this shielded
        mistaken = view.state is State.MISCONFIGURED and not view.unproven_warning
        if paused or mistaken or member.policy.dry_run:
            return AdmissionUpdate(by_model=by_model)  # do not stand in the users' way
        unprobed |= all(model.condition is Condition.NEW for model in member.models.values())
        own = _of_unit(unit, target, view, now)
        if SERVER in own and own_models is not None:
            own = dict.fromkeys(own_models, own.pop(SERVER)) | own
        found |= own
    if on_demand:  # such a server keeps requests waiting for a load by itself
        found = {model: each for model, each in found.items() if not _waits_for_load(each)}
    models = {model_key(name): each for name, each in found.items() if by_model and name != SERVER}
    return AdmissionUpdate(
        shield=True,
        server=found.get(SERVER, Admission()) if by_model else _strictest(found),
        models=models and {**models, UNNAMED: _strictest(found)},
        by_model=by_model,
        unprobed=unprobed,
    )


def stopped_at(unit: Unit) -> float:
    """When an operator or probed last ended its process. Requests cut then met no crash."""
    return max(unit.stopping_since or 0.0, unit.attempts[-1].began if unit.attempts else 0.0)


def _of_unit(unit: Unit, target: str, view: View, now: float) -> dict[str, Admission]:
    """By model. SERVER stands for all of the unit's models, and one that is left out passes."""
    attempt = unit.attempts[-1] if unit.acting else None
    models = unit.members[target].models
    cause = next((model.failure.cause for model in models.values() if model.failure), None)
    if attempt and attempt.method is not Method.UNLOAD:
        return {SERVER: Admission(Admit.WAIT, _RESTARTING, cause)}
    if view.state is State.STOPPED:
        if unit.status.phase is Phase.STOPPING and not view.unexplained:
            return {SERVER: Admission(Admit.WAIT, "the server is stopping")}
        return {SERVER: Admission(Admit.TRY, "the server is stopped")}
    if unit.members[target].sound and any(member.drill for member in unit.members.values()):
        return {SERVER: Admission(Admit.DRILL, "the server is about to restart, as planned")}
    found = {name: _of_model(unit, target, each, view.held, now) for name, each in models.items()}
    if attempt and attempt.target == target:
        found[attempt.model] = Admission(Admit.WAIT, "the model is being reset", cause)
    if all(model.latest.down for model in models.values()):
        found[SERVER] = next(iter(found.values()))
    return {name: each for name, each in found.items() if each.admit is not Admit.PASS}


def _of_model(
    unit: Unit, target: str, model: ModelEvidence, held: Held | None, now: float
) -> Admission:
    restarted = unit.pending and unit.pending.method is not Method.UNLOAD
    loading = model.latest.cause is Cause.LOADING or model.latest.signs in COMPUTING
    if restarted and model.condition in {Condition.NEW, Condition.LOADING}:
        return Admission(Admit.WAIT, _RESTARTING, loading=loading and model.in_grace(now))
    if model.starting(now):
        return Admission(Admit.WAIT, "the server is starting", model.latest.cause, loading=loading)
    failure = model.failure if model.failing else None
    if failure is None or (cause := failure.cause) is None:
        return Admission()  # a warning in `restart_on` leaves its replies sound
    if failure.never_passed and not (failure.certain or failure.down):
        return Admission()  # it may serve its users well, and only be no good at a greeting
    if not model.sustained(unit.members[target].policy):
        suspect = model.condition is Condition.FAILING and cause not in SILENCE
        # A silence after a wrong answer does not clear the server.
        suspect |= model.wrong > 0 and model.condition in {Condition.FAILING, Condition.SILENT}
        # Nor does being too busy for a probe, after garbage.
        garbage = model.last_wrong is not None and model.last_wrong.verdict is Verdict.DEGENERATE
        suspect |= garbage and model.condition is Condition.BUSY
        return Admission(Admit.CHECK, "the server may be down", cause) if suspect else Admission()
    serves_again = failure.unanswered and model.condition is Condition.BUSY
    if serves_again or preconditions.unmet(unit, target, model, now):
        return Admission()
    if failure.only_deep and held and held.hold not in USERS_WAIT:
        return Admission()  # short requests work, so refusing all would be the greater outage
    return _broken(cause, held, now)


def _broken(cause: Cause, held: Held | None, now: float) -> Admission:
    what = _FAULTS[cause.verdict]
    if held is None or held.hold in USERS_WAIT:
        return Admission(Admit.WAIT, f"{what}, and is being restarted", cause)
    due_s = 0 if held.until is None else max(math.ceil(held.until - now), 0)
    admit = Admit.WAIT if held.hold in USERS_WAIT_IF_IN_TIME and held.until else Admit.REFUSE
    return Admission(admit, what, cause, due_s)


def _waits_for_load(admission: Admission) -> bool:
    return admission.admit is Admit.WAIT and admission.cause is Cause.LOADING


def _strictest(found: Mapping[str, Admission]) -> Admission:
    return max(found.values(), key=lambda each: list(Admit).index(each.admit), default=Admission())
