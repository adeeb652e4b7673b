"""When alerts open and close. No I/O and no clock.

An episode of ill health opens each of its alerts once, whatever states the target passes through,
and a new, good probe of the models that failed ends them together. Anything else that ends an
alert must last a while first, except for `stopped`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Warn
from probed.model.status import State, TargetStatus
from probed.model.units import Hold
from probed.notify.alert import Kind

CLEAR_AFTER_S = 300.0

EPISODE = frozenset(
    {Kind.UNHEALTHY, Kind.RESTARTED, Kind.HELD, Kind.GAVE_UP, Kind.MISCONFIGURED, Kind.STOPPED}
)
# The other holds end soon by themselves, or are what the operator asked for.
_SURPRISING_HOLDS = frozenset({Hold.DENIED, Hold.BUDGET})
_UNPROBED = frozenset({State.STOPPED, State.ASLEEP})


@dataclass(frozen=True, slots=True, kw_only=True)
class Told:
    """What people have been told about one target."""

    open: frozenset[Kind] = frozenset()
    clearing: Mapping[Kind, float] = field(default_factory=dict)  # open, but not seen since then
    spike_at: float | None = None
    failed: frozenset[str] = frozenset()  # the models of this episode; none if the server failed
    stale: frozenset[tuple[str, float]] = frozenset()  # good results that the outage outlasted


@dataclass(frozen=True, slots=True, kw_only=True)
class News:
    opened: tuple[Kind, ...] = ()
    recovered: frozenset[Kind] = frozenset()  # ended by a good probe
    cleared: frozenset[Kind] = frozenset()  # ended by not being seen for a while
    missing: frozenset[str] = frozenset()  # models that failed, and left without a good probe


def step(told: Told, status: TargetStatus, spike_cooldown: float, now: float) -> tuple[Told, News]:
    seen = [] if status.muted else alerts_for(status, gave_up=Kind.GAVE_UP in told.open)
    opened = [kind for kind in seen if kind not in told.open]
    # abs: the time of the last spike may come from before a step of the clock.
    cooling = told.spike_at is not None and abs(now - told.spike_at) < spike_cooldown
    if cooling and Kind.SPIKE in opened:
        opened.remove(Kind.SPIKE)

    failed, stale = _failed(told, status), _stale(told, status)
    recovered = told.open & EPISODE if _cured(status, failed, stale) else frozenset()
    missing = frozenset(model for model in failed if _results(status).get(model) is None)
    clearing = {
        kind: told.clearing.get(kind, now)
        for kind in told.open - recovered
        if _gone(kind, status, missing)
    }
    cleared = frozenset(
        kind for kind, since in clearing.items() if now - since >= _patience(kind, spike_cooldown)
    )
    explained = status.state is State.STOPPED and not status.unexplained
    if explained or _cured(status, frozenset(), stale):
        cleared |= (told.open - recovered) & {Kind.STOPPED}
    still_open = told.open.union(opened) - recovered - cleared
    ongoing = bool(still_open & EPISODE)
    after = Told(
        open=still_open,
        clearing={kind: since for kind, since in clearing.items() if kind not in cleared},
        spike_at=now if Kind.SPIKE in opened else told.spike_at,
        failed=failed if ongoing else frozenset(),
        stale=stale if ongoing else frozenset(),
    )
    if status.state is State.STOPPED or not cleared & EPISODE - {Kind.STOPPED}:
        missing = frozenset()
    return after, News(opened=tuple(opened), recovered=recovered, cleared=cleared, missing=missing)


def _results(status: TargetStatus) -> Mapping[str, ProbeResult | None]:
    probe = status.last_probe
    return status.models or ({probe.model: probe} if probe else {})


def _passes(status: TargetStatus) -> frozenset[tuple[str, float]]:
    """Each good result, known by its model and its time."""
    results = _results(status).items()
    return frozenset((model, each.at) for model, each in results if each and each.cause is None)


def _failed(told: Told, status: TargetStatus) -> frozenset[str]:
    # A name that the server does not know is mended by another name.
    failing = {
        model
        for model, result in _results(status).items()
        if model and result and result.cause not in {None, Cause.NOT_FOUND}
    }
    if status.state.ok or not failing:
        return told.failed
    return told.failed - {model for model, _ in _passes(status)} | failing


def _stale(told: Told, status: TargetStatus) -> frozenset[tuple[str, float]]:
    # The probe that confirms a cure can show before the state changes.
    confirming = status.state is State.RESTARTING and told.open & EPISODE
    return told.stale if status.ok or confirming else _passes(status)


def _cured(
    status: TargetStatus, failed: frozenset[str], stale: frozenset[tuple[str, float]]
) -> bool:
    passes = _passes(status)
    fresh = {model for model, _ in passes - stale}
    all_pass = failed <= {model for model, _ in passes}
    return _answered_well(status) and all_pass and bool(fresh & failed if failed else fresh)


def alerts_for(status: TargetStatus, *, gave_up: bool = False) -> list[Kind]:
    """The gravest first. `gave_up`: people have been told so, which says all."""
    kinds = []
    if status.unexplained:
        kinds.append(Kind.STOPPED)
    elif status.state is State.GAVE_UP:
        kinds.append(Kind.GAVE_UP)
    elif status.state is State.MISCONFIGURED:
        kinds.append(Kind.MISCONFIGURED)
    elif status.state in {State.UNHEALTHY, State.RESTARTING} and not gave_up:
        kinds.append(Kind.UNHEALTHY)
        if status.hold in _SURPRISING_HOLDS:
            kinds.append(Kind.HELD)
    return kinds + [Kind(warning) for warning in status.warnings]


def _answered_well(status: TargetStatus) -> bool:
    probe = status.last_probe
    return status.state is State.HEALTHY and probe is not None and probe.cause is None


def _gone(kind: Kind, status: TargetStatus, missing: frozenset[str]) -> bool:
    """Whether the alert's reason is known to be absent, and not merely unmeasured."""
    if kind in EPISODE:
        # No good probe will come to end it.
        return status.ok and (status.state in _UNPROBED or bool(missing and _passes(status)))
    if Warn(kind) in status.warnings:
        return False
    return (
        kind in {Kind.SPIKE, Kind.CANNOT_RESTART}
        or _answered_well(status)
        or status.state in _UNPROBED
    )


def _patience(kind: Kind, spike_cooldown: float) -> float:
    return min(CLEAR_AFTER_S, spike_cooldown) if kind is Kind.SPIKE else CLEAR_AFTER_S
