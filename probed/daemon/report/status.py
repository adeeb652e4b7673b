"""What is shown of one target: its state, its models' latest results, and its counts."""

import time
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from probed.daemon.proxy_watch import ProxyWatch
from probed.daemon.target import TargetLoop
from probed.model.probes import SERVER, Asking, ProbeResult, Warn
from probed.model.status import LATENCY_BUCKETS_S, Histogram, State, Tally, TargetStatus
from probed.probe.followups.sequence import RELOADS_PROBLEM
from probed.recovery import ledger
from probed.recovery.view import describe

K = TypeVar("K")


def status_of(loop: TargetLoop, tally: Tally, proxy: ProxyWatch) -> TargetStatus:
    name, prober, now = loop.name, loop.prober, time.monotonic()
    views = {supervisor: describe(supervisor.unit, name, now) for supervisor in loop.units}
    worst = min(views, key=lambda supervisor: views[supervisor].rank)
    view, unit = views[worst], loop.units[worst].name
    named = unit and len(views) > 1 and view.state is not State.HEALTHY

    wall_now = time.time()

    def wall_time(until: float | None) -> float | None:
        return wall_now + until - now if until is not None and until > now else None

    states = prober.models.judged
    warnings = {k: v for s in states.values() if s.result for k, v in s.result.warnings.items()}
    if why := max(each.starved for each in views.values()):
        warnings[Warn.STARVED] = why
    if why := max(each.unproven_warning for each in views.values()):
        warnings[Warn.NEVER_PASSED] = why
    asking = {model: prober.models.safe_asking(model) for model in states if model != SERVER}
    # Also while a user's own reload has it off the list.
    if any(prober.models.safe_asking(m.name) is Asking.NONE for m in prober.models.last_running):
        warnings[Warn.PROBE_RELOADS] = RELOADS_PROBLEM
    if spike := loop.traffic.spike:
        warnings[Warn.SPIKE] = spike
    if why := prober.models.corruption(now):
        warnings[Warn.CORRUPTED_REQUESTS] = why
    if failures := prober.proxied.load_failures():
        warnings[Warn.LOAD_FAILED] = failures
    if loop.target.keep_loaded and any(m.cannot_wake for m in prober.models.listed.values()):
        warnings[Warn.LOAD_FAILED] = (
            "`keep_loaded` is set, but no request can load or wake the model"
        )
    if leak := next(filter(None, map(loop.leak, views)), None):
        warnings[Warn.MEMORY] = str(leak)
    if often := max(ledger.recurring(supervisor.unit, now) for supervisor in views):
        warnings[Warn.RECURRING] = often
    gpus = loop.gpus.view()
    warnings = gpus.warnings | warnings | gpus.warnings  # these come first, and in their own words
    if loop.refusal:
        warnings[Warn.CANNOT_RESTART] = loop.refusal
    paused_until, pending = wall_time(worst.unit.members[name].paused_until), worst.unit.pending
    shown, shown_at = prober.models.worst or (None, 0)
    running = prober.models.last_running
    model = shown.model if shown and shown.model in states else None
    model = model or (running[0].name if running else None)
    baseline = prober.models.baseline(model) if model else None
    return TargetStatus(
        name=name,
        state=view.state,
        reason=f"{unit}: {view.reason}" if named else view.reason,
        unexplained=any(each.unexplained for each in views.values()),
        passed_before=all(each.passed_before for each in views.values()),
        hold=view.held.hold if view.held else None,
        other_holds=view.wait.other_holds,
        hold_reason=view.wait.reason,
        hold_until=wall_time(view.wait.until),
        resume=view.wait.resume,
        commands=worst.control.commands,
        warnings=proxy.warnings(loop, now) | warnings,  # the first one's advice is shown
        paused_until=paused_until,
        muted=paused_until is not None and loop.pause_mutes,
        drill=bool(pending and pending.drill and view.state is State.RESTARTING),
        for_gpu=bool(pending and pending.for_gpu and view.state is State.RESTARTING),
        turns=loop.leases.count(now) + prober.proxied.turns(now),
        unit=unit,
        model=model,
        models={model: state.result for model, state in states.items() if model != SERVER},
        asking=asking,
        server=prober.server.kind if prober.server else None,
        server_version=prober.version or None,
        restarts=sum(len(ledger.recent(supervisor.unit, now)) for supervisor in views),
        last_probe=shown,
        last_probe_age_s=now - shown_at if shown else None,
        baseline_first_token_s=baseline.first_token_s if baseline else None,
        baseline_tokens_per_s=baseline.tokens_per_s if baseline else None,
        traffic=loop.traffic.summary(),
        tally=tally,
        proxy=proxy.status(loop, now),
        gpus=gpus.used,
        gpu_faults=gpus.faults,
        gpu_rivals=gpus.rivals,
    )


def counted(tally: Tally, result: ProbeResult) -> Tally:
    answered = result.first_token_s is not None or result.cause is None
    return replace(
        tally,
        probes=plus(tally.probes, result.cause),
        first_token=_observe(tally.first_token, result.first_token_s),
        total=_observe(tally.total, result.total_s if answered else None),
    )


def plus(counts: Mapping[K, int], key: K) -> dict[K, int]:
    return {**counts, key: counts.get(key, 0) + 1}


def _observe(histogram: Histogram, seconds: float | None) -> Histogram:
    if seconds is None:
        return histogram
    counts = list(histogram.counts)
    counts[bisect_left(LATENCY_BUCKETS_S, seconds)] += 1
    return Histogram(tuple(counts), histogram.sum_s + seconds)
