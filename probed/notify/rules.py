"""When alerts open and close. No I/O and no clock.

An episode of ill health opens each of its alerts once, whatever states the target passes through,
and a good probe ends them together. Anything else that ends an alert must last a while first.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from probed.model import Hold, State, TargetStatus, Warn
from probed.notify.alert import Kind

CLEAR_AFTER_S = 300.0

EPISODE = frozenset({Kind.UNHEALTHY, Kind.RESTARTED, Kind.HELD, Kind.GAVE_UP, Kind.MISCONFIGURED})
# The other holds end soon by themselves, or are what the operator asked for.
_SURPRISING_HOLDS = frozenset({Hold.DENIED, Hold.BUDGET})
_UNPROBED = frozenset({State.STOPPED, State.ASLEEP})


@dataclass(frozen=True, slots=True, kw_only=True)
class Told:
    """What people have been told about one target."""

    open: frozenset[Kind] = frozenset()
    clearing: Mapping[Kind, float] = field(default_factory=dict)  # open, but not seen since then
    spike_at: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class News:
    opened: tuple[Kind, ...] = ()
    recovered: frozenset[Kind] = frozenset()  # ended by a good probe
    cleared: frozenset[Kind] = frozenset()  # ended by not being seen for a while


def step(told: Told, status: TargetStatus, spike_cooldown: float, now: float) -> tuple[Told, News]:
    opened = [kind for kind in _seen(told, status) if kind not in told.open]
    # abs: the time of the last spike may come from before a step of the clock.
    cooling = told.spike_at is not None and abs(now - told.spike_at) < spike_cooldown
    if cooling and Kind.SPIKE in opened:
        opened.remove(Kind.SPIKE)

    recovered = told.open & EPISODE if _answered_well(status) else frozenset()
    clearing = {
        kind: told.clearing.get(kind, now) for kind in told.open - recovered if _gone(kind, status)
    }
    cleared = frozenset(
        kind for kind, since in clearing.items() if now - since >= _patience(kind, spike_cooldown)
    )
    after = Told(
        open=told.open.union(opened) - recovered - cleared,
        clearing={kind: since for kind, since in clearing.items() if kind not in cleared},
        spike_at=now if Kind.SPIKE in opened else told.spike_at,
    )
    return after, News(opened=tuple(opened), recovered=recovered, cleared=cleared)


def _seen(told: Told, status: TargetStatus) -> list[Kind]:
    kinds = []
    if status.state is State.GAVE_UP:
        kinds.append(Kind.GAVE_UP)
    elif status.state is State.MISCONFIGURED:
        kinds.append(Kind.MISCONFIGURED)
    elif status.state in {State.UNHEALTHY, State.RESTARTING} and Kind.GAVE_UP not in told.open:
        kinds.append(Kind.UNHEALTHY)
        if status.hold in _SURPRISING_HOLDS:
            kinds.append(Kind.HELD)
    return kinds + [Kind(warning) for warning in status.warnings]


def _answered_well(status: TargetStatus) -> bool:
    probe = status.last_probe
    return status.state is State.HEALTHY and probe is not None and probe.cause is None


def _gone(kind: Kind, status: TargetStatus) -> bool:
    """Whether the alert's reason is known to be absent, and not merely unmeasured."""
    if kind in EPISODE:
        return status.state in _UNPROBED  # no good probe will come to end it
    if Warn(kind) in status.warnings:
        return False
    return kind is Kind.SPIKE or _answered_well(status) or status.state in _UNPROBED


def _patience(kind: Kind, spike_cooldown: float) -> float:
    return min(CLEAR_AFTER_S, spike_cooldown) if kind is Kind.SPIKE else CLEAR_AFTER_S
