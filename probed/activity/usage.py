"""Which users' turns a restart would interrupt. A turn is one user's request and its reply.

A restart waits only for turns that were under way when it fell due, at `due_at`. Later ones would
hold it for ever. probed knows of turns in three ways: applications declare them with leases, the
proxy reports them, and samples of the server's work show them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from probed.activity.proxy_protocol import ModelTraffic
from probed.activity.samples import (
    Flows,
    WorkSample,
    awaits_reply,
    cpu_moved,
    engine_works,
    reply_streams,
)
from probed.activity.signs import COUNTERS_MOVED, COUNTERS_STILL, Activity, indirect_signals
from probed.model.probes import Signs

LEASES_MAX = 10_000  # for each target
PROXY_LAG_S = 0.5  # the ages that the proxy reports are as old as its last message


class Leases:
    """The turns that applications have declared on one target."""

    def __init__(self) -> None:
        self._expiry: dict[str, float] = {}
        self._began: dict[str, float] = {}

    def begin(self, lease: str, ttl_s: float, now: float) -> bool:
        """Returns False if the table is full."""
        if len(self._expiry) >= LEASES_MAX and self.count(now) >= LEASES_MAX:
            return False
        self._expiry[lease], self._began[lease] = now + ttl_s, now
        return True

    def renew(self, lease: str, ttl_s: float, now: float) -> bool:
        if self._expiry.get(lease, now) <= now:
            return False
        self._expiry[lease] = now + ttl_s
        return True

    def end(self, lease: str, now: float) -> bool:
        self._began.pop(lease, None)
        return self._expiry.pop(lease, now) > now

    def count(self, now: float) -> int:
        for lease in [lease for lease, until in self._expiry.items() if until <= now]:
            self.end(lease, now)
        return len(self._began)

    def oldest(self, now: float) -> float | None:
        """When the oldest open lease began."""
        return min(self._began.values()) if self.count(now) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Who is using one target's server. Each time is when the oldest such turn began."""

    leased_at: float | None = None
    streaming_at: float | None = None  # through the proxy, with output to show for it
    waiting_at: float | None = None  # through the proxy, with no output yet
    activity: Activity = field(default_factory=Activity)  # what samples showed, if any were taken
    began_earlier: bool | None = False  # that work was under way at `due_at`; None if unknown


@dataclass(frozen=True, slots=True)
class UsageState:
    """The connections that were open when a restart fell due, kept between two measurements."""

    due_at: float | None = None
    flows: Flows | None = None


@dataclass(frozen=True, slots=True)
class OpenTurn:
    """A turn that holds a restart."""

    reason: str
    age_unknown: bool = False  # it cannot be told from turns that began after the restart fell due


def reported_usage(
    leases: Leases, proxied: Sequence[ModelTraffic], now: float, *, engine_answers: bool
) -> Usage:
    """What applications and the proxy say.

    A request with no output counts only if `engine_answers` probes: else it is stuck like them.
    """

    def began(ages_s: Iterable[float | None]) -> float | None:
        return min((now - age - PROXY_LAG_S for age in ages_s if age is not None), default=None)

    return Usage(
        leased_at=leases.oldest(now),
        streaming_at=began(each.served_s for each in proxied),
        waiting_at=began(each.unseen_s for each in proxied) if engine_answers else None,
    )


def serves_others(samples: Sequence[WorkSample], *, engine_answers: bool) -> Activity:
    """Judge whether somebody else is being served, while probed itself asks nothing.

    `engine_answers`: it has just replied to a probe, so a running request is not a stuck one.
    """
    last = samples[-1].progress
    if engine_works(samples) or (last and last.running and engine_answers):
        return COUNTERS_MOVED
    if samples[-1].engine_idle or all(sample.counters_fast for sample in samples):
        return COUNTERS_STILL
    # Threads spin on for a moment after a reply, so CPU time counts in the last interval only.
    signals = indirect_signals(bytes_moved=reply_streams(samples), computed=cpu_moved(samples[-2:]))
    return Activity(Signs.INDIRECT if signals else Signs.NONE, signals)


def began_earlier(
    state: UsageState, samples: Sequence[WorkSample], signs: Signs, due_at: float
) -> tuple[UsageState, bool | None]:
    """Whether the work in `samples` is for a turn that began by `due_at`. None if unknown."""
    if state.due_at != due_at:
        state = UsageState(due_at, samples[0].flows)
    then, now = state.flows, samples[-1].flows
    if samples[-1].engine_idle:
        return state, False  # what ran has ended, and may have been an abandoned probe
    if due_at == inf:
        return state, True
    if signs is Signs.COUNTERS and not (then or any(sample.flows for sample in samples)):
        return state, None  # the engine serves somebody who does not come through this port
    if then is None or now is None:
        return state, None
    # Bytes received tell a connection's requests apart, so they stay. Bytes sent are updated.
    flows = {key: (now.get(key, flow)[0], flow[1]) for key, flow in then.items()}
    state = UsageState(due_at, flows)
    same = [key for key, flow in now.items() if key in then and then[key][1] == flow[1]]
    if any(awaits_reply(now[key]) or now[key][0] > then[key][0] for key in same):
        return state, True
    return state, None if same else False  # a kept-alive connection looks the same idle or waiting


def certain_turn(usage: Mapping[str, Usage], due_at: float) -> OpenTurn | None:
    """A turn that is known to be served: one with a lease, or streaming through the proxy."""
    for target, each in usage.items():
        if each.leased_at is not None and each.leased_at <= due_at:
            return OpenTurn(f"a user's turn is open on {target}")
        if each.streaming_at is not None and each.streaming_at <= due_at:
            return OpenTurn(f"a user's reply is streaming through the proxy of {target}")
    return None


def open_turn(
    usage: Mapping[str, Usage], due_at: float, *, trust_indirect: bool = False
) -> OpenTurn | None:
    """The best-known turn that a restart would interrupt, from the usage of each target.

    `trust_indirect`: bytes and CPU time count as a turn, and not only the engine's counters.
    """
    if certain := certain_turn(usage, due_at):
        return certain
    trusted = {Signs.COUNTERS, Signs.INDIRECT} if trust_indirect else {Signs.COUNTERS}
    sampled = [
        OpenTurn(f"a user's turn is running: {each.activity}", each.began_earlier is None)
        for each in usage.values()
        if each.activity.signs in trusted and each.began_earlier is not False
    ]
    if sampled:
        return min(sampled, key=lambda turn: turn.age_unknown)
    for target, each in usage.items():
        if each.waiting_at is not None and each.waiting_at <= due_at:
            reason = f"a user awaits a reply through the proxy of {target}"
            return OpenTurn(reason, age_unknown=True)
    return None
