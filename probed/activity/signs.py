"""Busy or hung? What samples say about a server that did not answer a probe."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise

from probed.activity.calls import calls_complete, queue_shortens
from probed.activity.deadlines import Patience, deadlines
from probed.activity.samples import (
    WorkSample,
    counters_jump,
    counters_rose,
    cpu_moved,
    engine_works,
    nobody_connected,
    passes_probe_by,
    reply_streams,
    starved_of_cpu,
    waits_for_cpu,
)
from probed.model.probes import Signs

LOAD_MIN_CORES = 0.02
LOAD_MIN_BYTES = 1 << 20

WorkDone = tuple[float, Mapping[str, float]]  # a time, and a unit's CPU time and bytes up to then


class Signal(StrEnum):
    COUNTERS = "the engine's counters"
    TOKENS = "the reply's own tokens"
    PROXY = "replies through the proxy"
    CALLS = "replies to other clients"
    QUEUE = "the queue ahead of the probe"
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
        if self.signs is Signs.STILL and not self.signals:
            return "nobody is being served"
        verb = "stood still" if self.signs is Signs.STILL else "kept moving"
        return f"{' and '.join(self.signals)} {verb}"

    @property
    def serving(self) -> bool:
        """Whether it was seen to serve somebody, and not merely to compute."""
        return self.signs is Signs.COUNTERS or Signal.BYTES in self.signals


COUNTERS_MOVED = Activity(Signs.COUNTERS, (Signal.COUNTERS,))
TOKENS_MOVED = Activity(Signs.COUNTERS, (Signal.TOKENS,))
COUNTERS_STILL = Activity(Signs.STILL, (Signal.COUNTERS,))
_STARVED = Activity(Signs.INDIRECT, (Signal.CPU_WAIT,))

_WITHOUT_SIGNALS = {
    Signs.NONE: "there is no sign of progress to read",
    Signs.ALONE: "there is no sign of progress to read, and nobody else is connected",
    Signs.CONNECTED: "others are connected, and there is no sign of progress to read",
    Signs.IDLE: "the engine has no work",
    Signs.SPINS: "it uses CPU time, but nobody else is connected",
    Signs.BATCH: "a request may be running, and the engine's counters move only after each batch",
}


def judge_silence(
    before: Sequence[WorkSample],
    during: Sequence[WorkSample],
    seen_moving: Collection[Signal],
    *,
    first: WorkSample | None = None,
    several_models: bool = False,
    several_backends: bool = False,
) -> Activity:
    """Judge a request that got no answer. Work counts only if it brings that request nearer.

    `before` spans the time since the last silent request, and `during` begins a moment after this
    one was sent: what moved between the two may be probed's own request. Where `during` is only
    the latest part of a long wait, `first` is the sample that began it.

    CPU time that stands still counts only if it is in `seen_moving`, since the server may run
    outside the unit. Bytes that stand still never count, since a reply need not be streamed.
    """
    if several_backends or counters_jump(during):
        # Nothing shows which of them has the request, so their work says nothing either way.
        during, first, several_models = [replace(s, progress=None) for s in during], None, True
    elif not passes_probe_by(during) and engine_works(during, before):
        return COUNTERS_MOVED
    elif _proxy_relays(during):
        return Activity(Signs.COUNTERS, (Signal.PROXY,))
    if len(during) < 2:
        return Activity()
    late = during[-max(3, len(during) // 2 + 1) :]
    if starved_of_cpu(late):
        return _STARVED
    cpu_readable = Signal.CPU in seen_moving and all(sample.cpu_s is not None for sample in late)
    cpu_still = cpu_readable and not cpu_moved(late)
    if all(sample.counters_fast for sample in during):
        return Activity(Signs.BATCH) if _in_batch(during) and not cpu_still else COUNTERS_STILL
    if cpu_still and not reply_streams(late):
        return Activity(Signs.STILL, (Signal.CPU,))
    if calls := _calls_moved(first, during, several_models=several_models):
        return Activity(Signs.COUNTERS, (calls,))
    if cpu_moved(late) and nobody_connected(during):
        return _STARVED if waits_for_cpu(late) else Activity(Signs.SPINS, (Signal.CPU,))
    if moving := indirect_signals(bytes_moved=reply_streams(late), computed=cpu_moved(late)):
        return Activity(Signs.INDIRECT, moving)
    return _by_connections(late)


def judge_overload(
    since: WorkSample | None,
    sample: WorkSample,
    seen_moving: Collection[Signal],
    patience: Patience,
    timeout_s: float,
    *,
    claims_work: bool = False,
) -> tuple[Activity, WorkSample]:
    """Judge a server that says it is overloaded: it may be at work, idle, or stuck with a queue.

    `claims_work`: it blames requests that it holds, and not a limit that an idle server may have.

    Also returns the sample since which its queue has stood still, which is the next `since`.
    """
    if since and counters_rose(since, sample):
        return COUNTERS_MOVED, sample
    if _serves_nobody(sample):
        if not (claims_work and since and _serves_nobody(since)):
            return Activity(Signs.IDLE), sample
        stuck, meanwhile = Activity(Signs.STILL), Activity(Signs.IDLE)
    elif not (sample.engine_has_requests and since and since.engine_has_requests):
        return Activity(), sample  # a queue that was empty has not stood still
    else:
        stuck, meanwhile = COUNTERS_STILL, Activity()
    if counters_rose(sample, since):
        return meanwhile, sample  # counters that fell mean a restart
    signs = judge_silence((), [since, sample], seen_moving).signs
    limit_s = max(timeout_s, deadlines(signs, patience).queue_stuck)
    return stuck if sample.at - since.at >= limit_s else meanwhile, since


def judge_unavailable(silence: Activity, last: WorkSample | None, *, from_proxy: bool) -> Activity:
    """Judge a 503 that gives no reason, from a server that is not seen to serve or to load."""
    in_batch = silence.signs is Signs.BATCH and not (last and last.engine_idle)
    if silence.signs is Signs.CONNECTED or in_batch:
        return silence  # it may only mean that a queue is full
    if from_proxy or silence.signs in {Signs.NONE, Signs.INDIRECT}:
        return Activity()  # the server may have started anew, unseen
    return Activity(Signs.STILL)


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


def _calls_moved(
    first: WorkSample | None, samples: Sequence[WorkSample], *, several_models: bool
) -> Signal | None:
    if any(sample.progress for sample in samples):
        return None  # the engine's own count outranks them
    if first and queue_shortens(first, samples):
        return Signal.QUEUE
    # A connection does not show which model it is for.
    return Signal.CALLS if not several_models and calls_complete(samples) else None


def _in_batch(samples: Sequence[WorkSample]) -> bool:
    """Whether the engine may be at work although its counters stand still."""
    if (engine := samples[-1].progress) is None:
        return False
    # A scheduler that stands still may be in a long step, or be taking new weights.
    held_up = engine.before_output and not engine_works(samples)
    return held_up or engine.between_steps or (engine.per_batch and engine.running != 0)


def _serves_nobody(sample: WorkSample) -> bool:
    return sample.engine_idle if sample.progress else nobody_connected([sample])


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
