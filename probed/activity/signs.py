"""Busy or hung? What samples say about a server that did not answer a probe."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from probed.activity.deadlines import Patience, deadlines
from probed.activity.samples import (
    WorkSample,
    counters_rose,
    cpu_moved,
    engine_works,
    reply_streams,
    starved_of_cpu,
)
from probed.model.probes import Signs

LOAD_MIN_CORES = 0.02
LOAD_MIN_BYTES = 1 << 20

WorkDone = tuple[float, Mapping[str, float]]  # a time, and a unit's CPU time and bytes up to then


class Signal(StrEnum):
    COUNTERS = "the engine's counters"
    TOKENS = "the reply's own tokens"
    PROXY = "replies through the proxy"
    BYTES = "bytes to another client"
    CPU = "the unit's CPU time"
    CPU_WAIT = "its time spent waiting for a processor"


@dataclass(frozen=True, slots=True)
class Activity:
    """A conclusion about a server's work, and the signals that it rests on."""

    signs: Signs = Signs.NONE
    signals: tuple[Signal, ...] = ()  # those that moved, or that stood still

    def __str__(self) -> str:
        if self.signs in _WITHOUT_SIGNALS:
            return _WITHOUT_SIGNALS[self.signs]
        verb = "stood still" if self.signs is Signs.STILL else "kept moving"
        return f"{' and '.join(self.signals)} {verb}"

    @property
    def serving(self) -> bool:
        """Whether it was seen to serve somebody, and not merely to compute."""
        return self.signs is Signs.COUNTERS or Signal.BYTES in self.signals


COUNTERS_MOVED = Activity(Signs.COUNTERS, (Signal.COUNTERS,))
COUNTERS_STILL = Activity(Signs.STILL, (Signal.COUNTERS,))

_WITHOUT_SIGNALS = {
    Signs.NONE: "there is no sign of progress to read",
    Signs.ALONE: "there is no sign of progress to read, and nobody else is connected",
    Signs.CONNECTED: "others are connected, and there is no sign of progress to read",
    Signs.IDLE: "the engine has no work",
    Signs.BATCH: "a request is running, and the engine's counters move only after each batch",
}


def judge_silence(
    before: Sequence[WorkSample], during: Sequence[WorkSample], seen_moving: Collection[Signal]
) -> Activity:
    """Judge a request that got no answer.

    `before` spans the time since the last silent request, and `during` begins a moment after this
    one was sent: what moved between the two may be probed's own request.

    CPU time that stands still counts only if it is in `seen_moving`, since the server may run
    outside the unit. Bytes that stand still never count, since a reply need not be streamed.
    """
    if engine_works(during, before):
        return COUNTERS_MOVED
    if _proxy_relays(during):
        return Activity(Signs.COUNTERS, (Signal.PROXY,))
    if len(during) < 2:
        return Activity()
    late = during[-max(3, len(during) // 2 + 1) :]
    if starved_of_cpu(late):
        return Activity(Signs.INDIRECT, (Signal.CPU_WAIT,))
    cpu_readable = Signal.CPU in seen_moving and all(sample.cpu_s is not None for sample in late)
    cpu_still = cpu_readable and not cpu_moved(late)
    if all(sample.counters_fast for sample in during):
        engine = during[-1].progress
        if engine and engine.per_batch and engine.running != 0 and not cpu_still:
            return Activity(Signs.BATCH)
        return COUNTERS_STILL
    if moving := indirect_signals(bytes_moved=reply_streams(late), computed=cpu_moved(late)):
        return Activity(Signs.INDIRECT, moving)
    if cpu_still:
        return Activity(Signs.STILL, (Signal.CPU,))
    return _by_connections(late)


def judge_overload(
    since: WorkSample | None,
    sample: WorkSample,
    seen_moving: Collection[Signal],
    patience: Patience,
    timeout_s: float,
) -> tuple[Activity, WorkSample]:
    """Judge a server that says it is overloaded: it may be at work, idle, or stuck with a queue.

    Also returns the sample since which its queue has stood still, which is the next `since`.
    """
    if sample.progress is None:
        return Activity(Signs.IDLE if sample.flows == {} else Signs.NONE), sample
    if since and counters_rose(since, sample):
        return COUNTERS_MOVED, sample
    if not sample.engine_has_requests:
        return Activity(Signs.IDLE if sample.engine_idle else Signs.NONE), sample
    # A queue that was empty has not stood still, and counters that fell mean a restart.
    if since is None or not since.engine_has_requests or counters_rose(sample, since):
        return Activity(), sample
    signs = judge_silence((), [since, sample], seen_moving).signs
    stuck = sample.at - since.at >= max(timeout_s, deadlines(signs, patience).queue_stuck)
    return COUNTERS_STILL if stuck else Activity(), since


def is_loading(earlier: WorkDone, later: WorkDone) -> bool:
    """Whether a server that is not up yet read or computed something between two readings."""
    (then, done_then), (now, done_now) = earlier, later
    cpu_min_s = LOAD_MIN_CORES * (now - then)
    return any(
        done - done_then.get(name, done) > (cpu_min_s if name == "cpu_s" else LOAD_MIN_BYTES)
        for name, done in done_now.items()
    )


def indirect_signals(*, bytes_moved: bool, computed: bool) -> tuple[Signal, ...]:
    return (Signal.BYTES,) * bytes_moved + (Signal.CPU,) * computed


def _by_connections(samples: Sequence[WorkSample]) -> Activity:
    """With no sign of work to read, all that is left is who could be being served.

    A quiet stream through the proxy is a user like any other: it may be in a long prompt, in
    hidden reasoning or in a tool call that the server sends whole.
    """
    if any(sample.flows or (sample.relayed and sample.relayed.turns) for sample in samples):
        return Activity(Signs.CONNECTED)
    return Activity(Signs.NONE if any(sample.flows is None for sample in samples) else Signs.ALONE)


def _proxy_relays(samples: Sequence[WorkSample]) -> bool:
    if any(sample.progress and sample.progress.engines for sample in samples):
        return False  # the proxy cannot tell which of several engines works
    counts = [sample.relayed.outputs for sample in samples if sample.relayed]
    return any(later > earlier for earlier, later in pairwise(counts))
