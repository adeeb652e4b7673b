"""The daemon's side of a message from the proxy: take in its news, and say what may pass."""

from collections.abc import Mapping

from probed.activity.proxy_protocol import (
    UNNAMED,
    AdmissionUpdate,
    ProxiedReply,
    TrafficUpdate,
    model_key,
)
from probed.daemon.target import TargetLoop
from probed.model.causes import Cause
from probed.model.probes import SERVER
from probed.model.status import State
from probed.model.traffic import Admission, Admit, Judged, generation_params
from probed.recovery.admission import admissions
from probed.recovery.view import describe


def hear(loop: TargetLoop, news: TrafficUpdate, now: float) -> None:
    proxied = loop.prober.proxied
    before = proxied.turns(now)
    proxied.hear(news, now)
    loop.waiting = news.waiting
    loop.note_replies(bad=news.bad_replies)
    for reply in news.replies:
        if reply.shape and loop.prober.follow(reply.model, reply.shape):
            loop.rounds.within(loop.target.retry_interval)
    doubts = {model: each.recheck for model, each in news.models.items() if each.recheck}
    if loop.doubts.hear(news.instance, doubts, now):
        loop.rounds.now()
    elif news.waiting:
        loop.rounds.within(loop.hasty_s(now))
    if news.replies or proxied.turns(now) < before:
        for supervisor in loop.units:
            supervisor.turn_ended()


def as_report(loop: TargetLoop, reply: ProxiedReply) -> Judged:
    """A user can put any words in `model`, so only the server's own names are kept."""
    names = (name for name in loop.prober.models.listed if model_key(name) == reply.model)
    params = generation_params(reply.params)
    return Judged(cause=reply.cause, findings=reply.findings, model=next(names, ""), params=params)


def advise(loop: TargetLoop, now: float) -> AdmissionUpdate:
    views = {supervisor: describe(supervisor.unit, loop.name, now) for supervisor in loop.units}
    # Where probed cannot judge the server, it must not stand in the users' way.
    shield = not loop.dry_run and all(v.state is not State.MISCONFIGURED for v in views.values())
    found: dict[str, Admission] = {}
    for supervisor, view in views.items() if shield else ():
        own = admissions(supervisor.unit, loop.name, view, now)
        if SERVER in own and loop.unit_per_model:
            own = dict.fromkeys(loop.models_of(supervisor), own.pop(SERVER)) | own
        found |= own
    server, by_model = loop.prober.server, loop.prober.proxied.by_model
    if server and server.on_demand:
        found = {model: each for model, each in found.items() if not _is_a_load(each)}
    models = {model_key(m): each for m, each in found.items() if by_model and m != SERVER}
    aliased = by_model and server and server.has_aliases
    return AdmissionUpdate(
        shield=shield,
        server=found.get(SERVER, Admission()) if by_model else _strictest(found),
        models=models and {**models, UNNAMED: _strictest(found)},
        names=tuple(model_key(m.name) for m in loop.prober.models.last_running)
        if aliased
        else None,
        by_model=by_model,
        checked=loop.doubts.checked,
        deferred=loop.doubts.deferred,
        run=sum(supervisor.unit.epoch for supervisor in views),
        kind=server.kind if server else "",
    )


def _is_a_load(admission: Admission) -> bool:
    """A server that loads on demand keeps requests waiting by itself."""
    return admission.admit is Admit.WAIT and admission.cause is Cause.LOADING


def _strictest(found: Mapping[str, Admission]) -> Admission:
    return max(found.values(), key=lambda each: list(Admit).index(each.admit), default=Admission())
