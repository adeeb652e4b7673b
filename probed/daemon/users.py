"""What users' traffic does to a target: it can bring a probe forward and shape it, and no more.

The traffic is known from the proxy's updates and from applications' reports.
"""

from dataclasses import replace

from probed.activity.proxy_protocol import AdmissionUpdate, TrafficUpdate, model_key
from probed.daemon.target import TargetLoop
from probed.daemon.traffic import judge_report, shape_of
from probed.detect.recheck import is_varied
from probed.model.causes import MISTAKES, cause_named
from probed.model.traffic import Judged, Report, generation_params
from probed.recovery.admission import admit, stopped_at


def receive_report(loop: TargetLoop, report: Report, now: float) -> Judged:
    judged = judge_report(report, loop.target)
    judged = replace(judged, model=loop.prober.listed_name(report.model or ""))
    if not loop.prober.proxied.connected(now):  # a proxy counts the bad replies itself
        loop.note_replies(bad=judged.cause not in {None, *MISTAKES})
    key, shape = model_key(report.model or ""), shape_of(report, loop.leases.count(now))
    # An application names a loop that it cut. Any other error means that no answer came.
    if judged.degenerate and (not report.error or cause_named(report.error)):
        loop.prober.probe_like(key, shape)
    elif judged.cause is None and is_varied(report.text or ""):
        loop.prober.note_sound(key, shape)
    if judged.cause:
        loop.rounds.hurry()
    return judged


def receive_update(loop: TargetLoop, update: TrafficUpdate, now: float) -> list[Judged]:
    """Take in the proxy's update, and return the replies in it that count as reports."""
    prober = loop.prober
    turns_before = prober.proxied.turns(now)
    prober.receive(update, now)
    loop.note_replies(bad=update.bad_replies)
    for reply in update.replies:
        if reply.sound_shape:
            prober.note_sound(reply.model, reply.sound_shape)
        if reply.shape and prober.probe_like(reply.model, reply.shape):
            loop.rounds.within(loop.target.retry_interval)
    loop.rechecks.evicts_cache = bool(prober.server and prober.server.evicts_cache)
    if loop.rechecks.receive(update.instance, update.models, now):
        loop.rounds.now()
    elif update.waiting:
        loop.rounds.within(loop.recheck_interval_s(now))
    if update.replies or prober.proxied.turns(now) < turns_before:
        loop.turn_ended()

    return [
        Judged(
            cause=reply.cause,
            findings=reply.findings,
            model=prober.listed_name(reply.model),
            params=generation_params(reply.params),
        )
        for reply in update.replies
        if reply.judged and not loop.target.skips(reply.model)
    ]


def admission_update(loop: TargetLoop, now: float) -> AdmissionUpdate:
    """The answer to the proxy's update."""
    server, by_model = loop.prober.server, loop.prober.proxied.by_model
    units = [
        (supervisor.unit, loop.models_of(supervisor) if loop.unit_per_model else None)
        for supervisor in loop.units
    ]
    on_demand = bool(server and server.on_demand)
    held = (*loop.prober.models.last_running, *(server.skipped if server else ()))
    running = (model_key(model.name) for model in held)
    return replace(
        admit(loop.name, units, now, by_model=by_model, on_demand=on_demand),
        names=tuple(running) if by_model and server and server.has_aliases else None,
        checked=loop.rechecks.checked,
        deferred=loop.rechecks.deferred,
        muted=loop.rechecks.muted(now),
        stopped_at=max(stopped_at(unit) for unit, _ in units),
        epoch=sum(unit.epoch for unit, _ in units),
        kind=server.kind if server else "",
    )
