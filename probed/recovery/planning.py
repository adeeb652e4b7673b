"""What a unit's state means for a target's rounds: when, for which models, and who hears of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from probed.model.causes import SILENCE
from probed.model.probes import SERVER, ProbeResult, RoundPlan, Skip
from probed.model.status import State
from probed.model.units import Hold
from probed.recovery.state import Condition, Unit
from probed.recovery.view import View, describe

K = TypeVar("K")

_SHORT_HOLDS = {Hold.TURN, Hold.FLEET, Hold.PROOF, Hold.GRACE}
_UNSETTLED = {State.STARTING, State.SUSPECT, State.UNHEALTHY, State.RESTARTING, State.GAVE_UP}
_NONE_LOADED = ProbeResult(skip=Skip.ASLEEP, detail="none of its models is loaded")


def plan_round(unit: Unit, target: str, now: float, *, urgent: bool) -> RoundPlan:
    tracks = unit.members[target].tracks
    confirming = {
        model
        for model, track in tracks.items()
        if track.failing or track.condition in {Condition.FAILING, Condition.SILENT}
    }
    # A cure stays to be confirmed while its model fails, also if it fails to load.
    last = unit.attempts[-1] if unit.futile else None
    curing = (
        last
        if last and last.target == target and (unit.pending or last.model in confirming)
        else None
    )
    confirming |= {curing.model} if curing else set()
    # Under a long hold nothing is confirmed, so that a broken model may reach its idle unload.
    held = describe(unit, target, now).held if confirming else None
    if held and held.hold not in _SHORT_HOLDS | {Hold.COOLDOWN}:
        confirming = set()
    if held and held.hold is Hold.PAUSED:
        curing = None
    paused = now < (unit.members[target].paused_until or now)
    return RoundPlan(
        run=unit.run(target), confirming=confirming, urgent=urgent, curing=curing, paused=paused
    )


def next_probe_s(unit: Unit, target: str, view: View, now: float, took_s: float = 0) -> float:
    """The wait after a probe that took `took_s`."""
    policy = unit.members[target].policy
    soon_s = min(policy.retry_interval_s, policy.interval_s)
    if view.held and view.held.hold not in _SHORT_HOLDS:
        left_s = policy.interval_s if view.held.until is None else view.held.until - now
        return min(max(left_s, soon_s), policy.interval_s)
    tracks = unit.members[target].tracks.values()
    if view.state is State.SUSPECT and not any(t.latest.cause in SILENCE for t in tracks):
        return max(soon_s - took_s, 0)  # start to start; only a time-out is followed by a rest
    return soon_s if view.state in _UNSETTLED else policy.interval_s


def route(
    readings: Mapping[str, ProbeResult], unit: K, unit_of: Callable[[str], K]
) -> dict[str, ProbeResult]:
    """The readings that are evidence about `unit`: its own models', and the server's."""
    ours = {m: reading for m, reading in readings.items() if m == SERVER or unit_of(m) == unit}
    if len(ours) == 1 < len(readings):  # its restart takes no other model down
        return {model: replace(reading, can_unload=False) for model, reading in ours.items()}
    return ours or {SERVER: _NONE_LOADED}
