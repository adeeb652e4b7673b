"""When alerts open and close. No I/O and no clock.

An outage opens each of its alerts once, whatever states the target goes through. A new, good probe
of the models that failed, or of their replacement, closes them all together. Any other alert closes
only after its reason has been absent for a while, except `stopped`, which closes at once, and
`proxy_unresponsive`, which closes when the proxy is heard.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Warn
from probed.model.status import State, TargetStatus
from probed.model.units import Hold
from probed.notify.alert import Kind

CLEAR_AFTER_S = 300.0

OUTAGE = frozenset(
    {Kind.UNHEALTHY, Kind.RESTARTED, Kind.HELD, Kind.GAVE_UP, Kind.MISCONFIGURED, Kind.STOPPED}
)
# The other holds end soon by themselves, or are what the operator asked for.
_SURPRISING_HOLDS = frozenset({Hold.DENIED, Hold.BUDGET})
_UNPROBED = frozenset({State.STOPPED, State.ASLEEP})


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertState:
    """One target's open alerts, and what is needed to close them."""

    open: frozenset[Kind] = frozenset()
    clearing: Mapping[Kind, float] = field(default_factory=dict)  # still open; absent since then
    spike_at: float | None = None
    failed: frozenset[str] = frozenset()  # the models that failed; empty if the whole server did
    proven: frozenset[str] = frozenset()  # those of them that had passed before they failed
    stale: frozenset[tuple[str, float]] = frozenset()  # passes too old to end the outage


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertChanges:
    opened: tuple[Kind, ...] = ()
    recovered: frozenset[Kind] = frozenset()  # closed by a good probe
    cleared: frozenset[Kind] = frozenset()  # closed since their reason has gone
    missing: frozenset[str] = frozenset()  # models that failed, and left without a good probe


def step(
    before: AlertState, status: TargetStatus, spike_cooldown: float, now: float
) -> tuple[AlertState, AlertChanges]:
    """The next state, and the alerts that this status opens and closes."""
    wanted = [] if status.muted else alerts_for(status, gave_up=Kind.GAVE_UP in before.open)
    # A GPU's fault is one alert for the machine, however many targets use that GPU.
    opened = [kind for kind in wanted if kind not in before.open and kind is not Kind.GPU]
    # abs: the time of the last spike may come from before a step of the clock.
    cooling = before.spike_at is not None and abs(now - before.spike_at) < spike_cooldown
    if cooling and Kind.SPIKE in opened:
        opened.remove(Kind.SPIKE)

    failed, stale = _failed_models(before, status), _stale_passes(before, status)
    recovered = before.open & OUTAGE if _cured(status, failed, stale) else frozenset()
    missing = frozenset(model for model in failed if _results(status).get(model) is None)
    known = {model for model, each in _results(status).items() if each and not each.never_passed}
    proven = failed & (before.proven | known)
    clearing = {
        kind: before.clearing.get(kind, now)
        for kind in before.open - recovered
        if _is_absent(kind, status, missing, proven)
    }
    cleared = frozenset(
        kind
        for kind, since in clearing.items()
        if now - since >= _clear_after_s(kind, spike_cooldown)
    )
    if _replaced(status, failed, stale):
        cleared |= before.open & OUTAGE
    explained = status.state is State.STOPPED and not status.unexplained
    if explained or _cured(status, frozenset(), stale):
        cleared |= (before.open - recovered) & {Kind.STOPPED}
    if status.proxy and status.proxy.connected and not status.proxy_unresponsive:
        cleared |= before.open & {Kind.PROXY_UNRESPONSIVE}
    still_open = before.open.union(opened) - recovered - cleared
    ongoing = bool(still_open & OUTAGE)
    after = AlertState(
        open=still_open,
        clearing={kind: since for kind, since in clearing.items() if kind not in cleared},
        spike_at=now if Kind.SPIKE in opened else before.spike_at,
        failed=failed if ongoing else frozenset(),
        proven=proven if ongoing else frozenset(),
        stale=stale if ongoing else frozenset(),
    )
    if status.state is State.STOPPED or not cleared & OUTAGE - {Kind.STOPPED}:
        missing = frozenset()
    return after, AlertChanges(
        opened=tuple(opened), recovered=recovered, cleared=cleared, missing=missing
    )


def _results(status: TargetStatus) -> Mapping[str, ProbeResult | None]:
    probe = status.last_probe
    return status.models or ({probe.model: probe} if probe else {})


def _passes(status: TargetStatus) -> frozenset[tuple[str, float]]:
    """Each good result, known by its model and its time."""
    results = _results(status).items()
    return frozenset((model, each.at) for model, each in results if each and each.cause is None)


def _failed_models(before: AlertState, status: TargetStatus) -> frozenset[str]:
    # `not_found` is fixed by configuring another name, so that model will never pass.
    failing = {
        model
        for model, result in _results(status).items()
        if model and result and result.cause not in {None, Cause.NOT_FOUND} and not result.unproven
    }
    unproven = {model for model, result in _results(status).items() if result and result.unproven}
    unproven -= before.proven
    if status.state.ok or not failing:
        return before.failed - unproven
    return before.failed - unproven - {model for model, _ in _passes(status)} | failing


def _stale_passes(before: AlertState, status: TargetStatus) -> frozenset[tuple[str, float]]:
    # The probe that confirms a cure can show before the state changes.
    confirming = status.state is State.RESTARTING and before.open & OUTAGE
    return before.stale if status.server_ok or confirming else _passes(status)


def _cured(
    status: TargetStatus, failed: frozenset[str], stale: frozenset[tuple[str, float]]
) -> bool:
    """Whether every failed model passes, and at least one of them since the outage."""
    passes = _passes(status)
    fresh = {model for model, _ in passes - stale}
    all_pass = failed <= {model for model, _ in passes}
    return _answered_well(status) and all_pass and bool(fresh & failed if failed else fresh)


def _replaced(
    status: TargetStatus, failed: frozenset[str], stale: frozenset[tuple[str, float]]
) -> bool:
    """Whether a model that failed has gone, and one passes that was not serving beside it."""
    newcomers = {model for model, _ in _passes(status)} - {model for model, _ in stale}
    gone = failed - _results(status).keys()
    return _answered_well(status) and bool(gone and newcomers)


def alerts_for(status: TargetStatus, *, gave_up: bool = False) -> list[Kind]:
    """The alerts that a status calls for, worst first. An open `gave_up` covers `unhealthy`."""
    kinds = []
    if status.unexplained:
        kinds.append(Kind.STOPPED)
    elif status.state is State.GAVE_UP:
        kinds.append(Kind.GAVE_UP)
    elif status.state is State.MISCONFIGURED and not _cannot_pass(status):
        kinds.append(Kind.MISCONFIGURED)
    elif status.state in {State.UNHEALTHY, State.RESTARTING} and not (gave_up or status.for_gpu):
        kinds.append(Kind.UNHEALTHY)
        if status.hold in _SURPRISING_HOLDS:
            kinds.append(Kind.HELD)
    covered = Warn.PROXY_DOWN if status.proxy_unresponsive else None
    return kinds + [Kind(warning) for warning in status.warnings if warning is not covered]


def _cannot_pass(status: TargetStatus) -> bool:
    """Whether the server answers, but only with models that have never passed."""
    return status.state is State.MISCONFIGURED and Warn.NEVER_PASSED in status.warnings


def _answered_well(status: TargetStatus) -> bool:
    probe = status.last_probe
    return status.state is State.HEALTHY and probe is not None and probe.cause is None


def _is_absent(
    kind: Kind, status: TargetStatus, missing: frozenset[str], proven: frozenset[str]
) -> bool:
    """Whether the alert's reason is known to be absent, and not merely unmeasured."""
    if kind in OUTAGE:
        # The failed model will not be probed again, so no good probe can close it.
        gone = status.state in _UNPROBED or bool(missing and _passes(status))
        return (status.server_ok and gone) or (_cannot_pass(status) and proven <= missing)
    unprobed = status.state in _UNPROBED and Warn(kind) not in status.warnings
    return unprobed or has_cleared(Warn(kind), status)


def has_cleared(warning: Warn, status: TargetStatus) -> bool:
    """Whether a warning is known to be over. A worse failure only hides it."""
    needs_no_probe = warning in {Warn.SPIKE, Warn.CANNOT_RESTART, Warn.PROXY_UNRESPONSIVE}
    return warning not in status.warnings and (needs_no_probe or _answered_well(status))


def _clear_after_s(kind: Kind, spike_cooldown: float) -> float:
    return min(CLEAR_AFTER_S, spike_cooldown) if kind is Kind.SPIKE else CLEAR_AFTER_S
