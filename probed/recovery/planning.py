"""When a target's next round is due, which models it must ask, and which unit gets each result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import TypeVar

from probed.model.causes import SILENCE, Verdict
from probed.model.probes import SERVER, ProbeResult, RoundPlan, RoundTiming, Skip
from probed.model.status import State
from probed.model.units import DOWN_ON_PURPOSE, Hold, Policy, PortFacts
from probed.recovery.events import RoundEnded
from probed.recovery.evidence import Condition
from probed.recovery.holds import PROBES_AT_RETRY_INTERVAL, PROBES_FAILING_MODELS, decide
from probed.recovery.runs import current_run
from probed.recovery.state import Unit
from probed.recovery.view import describe

K = TypeVar("K")

POLL_S = 1.0  # between probes, while users wait for a start, or for errors to end
HURRY_GAP_S = 5.0  # any user can cause a bad reply, so those bring probes no faster than this
TIMER_SLACK = 0.02  # a retry may begin early by this share of its wait

_UNSETTLED = {State.STARTING, State.SUSPECT, State.UNHEALTHY, State.RESTARTING, State.GAVE_UP}
_NONE_LOADED = ProbeResult(skip=Skip.ASLEEP, detail="none of its models is loaded")


def plan_round(unit: Unit, target: str, now: float, *, urgent: bool) -> RoundPlan:
    member = unit.members[target]
    confirming = {
        name
        for name, model in member.models.items()
        if model.failing or model.condition in {Condition.FAILING, Condition.SILENT}
    }
    # A cure remains to be confirmed for as long as its model fails, even if it fails to load.
    last, curing = unit.last_uncured, None
    if last and last.target == target and (unit.pending or last.model in confirming):
        curing = last
        confirming.add(last.model)
    held = describe(unit, target, now).held if confirming else None
    if held and held.hold not in PROBES_FAILING_MODELS:
        confirming = set()  # no restart is near, so let a broken model reach its idle unload
    if held and held.hold is Hold.PAUSED:
        curing = None
    return RoundPlan(
        run=current_run(unit, target),
        epoch=unit.epoch,
        confirming=confirming,
        urgent=urgent,
        curing=curing,
        paused=now < (member.paused_until or now),
    )


def probe_would_start(units: Iterable[Unit], port: PortFacts) -> bool:
    """Whether the server is socket-activated and idle, so that even a connection would start it."""
    statuses = (unit.status for unit in units)
    return port.dormant or any(s.on_demand and s.phase in DOWN_ON_PURPOSE for s in statuses)


def next_probe_s(unit: Unit, target: str, now: float, took_s: float = 0) -> float:
    """How long to wait after a round that took `took_s`."""
    member, view = unit.members[target], describe(unit, target, now)
    interval_s, soon_s = member.policy.interval_s, _retry_s(member.policy)
    if view.held and view.held.hold not in PROBES_AT_RETRY_INTERVAL:
        left_s = interval_s if view.held.until is None else view.held.until - now
        return min(max(left_s, soon_s), interval_s)
    models = member.models.values()
    if view.state is State.SUSPECT and not any(each.latest.cause in SILENCE for each in models):
        return max(soon_s - took_s, 0)  # from the probe's start; after a time-out, from its end
    return soon_s if view.state in _UNSETTLED else interval_s


def timing(round: RoundEnded, result: ProbeResult, policy: Policy, now: float) -> RoundTiming:
    """For a round that ends `now`. It counts the wait for a retry as `next_probe_s` does."""
    began = now - round.took_s
    since = now if result.cause in SILENCE else began
    retry_at = since + (1 - TIMER_SLACK) * _retry_s(policy)
    return RoundTiming(extra=round.extra, began=began, retry_at=retry_at)


def _retry_s(policy: Policy) -> float:
    return min(policy.retry_interval_s, policy.interval_s)


def recheck_interval_s(unit: Unit, target: str, now: float) -> float:
    """From the start of one probe to the next, while users wait in the proxy for the verdict.

    Only garbage is confirmed sooner by this. After other failures, it lets users go sooner.
    """
    member, waits = unit.members[target], [inf]
    restart_is_next = unit.waiting or decide(unit, target, now).to_try  # only a round brings it
    for model in member.models.values():
        latest = model.latest
        unconfirmed = model.condition is Condition.FAILING and not model.sustained(member.policy)
        if model.starting(now) or (restart_is_next and not latest.unanswered):
            waits.append(POLL_S)
        elif latest.cause and unconfirmed and latest.cause not in SILENCE:
            waits.append(0 if latest.verdict is Verdict.DEGENERATE else POLL_S)
    return min(waits)


def results_for(
    unit: K, results: Mapping[str, ProbeResult], unit_of: Callable[[str], K]
) -> dict[str, ProbeResult]:
    """The results that are evidence about `unit`: its own models', and the server's."""
    ours = {name: each for name, each in results.items() if name == SERVER or unit_of(name) == unit}
    if len(ours) == 1 < len(results):  # its restart takes no other model down
        return {name: replace(result, can_unload=False) for name, result in ours.items()}
    return ours or {SERVER: _NONE_LOADED}
