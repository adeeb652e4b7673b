"""The signals of a server's work at one moment, and whether they moved between samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from probed.model.servers import Progress

CPU_MIN_CORES = 0.1  # answering health checks and scrapes takes far less
CPU_MIN_S = 0.02
# A server is starved of CPU if it waits for a processor this share of the time, and gets little.
WAIT_MIN_SHARE = 0.3
WAIT_MIN_SHARE_ALONE = 0.8  # where its CPU time cannot be read
# Older llama.cpp serves its counters only between batches, so a slow answer itself means work.
COUNTERS_FAST_S = 0.2

# Signs of work that fall in the normal course: a cache's fill, and a llama.cpp slot's counts.
_MAY_FALL = re.compile(r"usage_perc$|slot\d+\.\w+$")

# The bytes that the server sent and received on a connection. Where the kernel tells, a third
# number is the milliseconds for which the last bytes received have gone unanswered.
Flow = tuple[int, ...]
Flows = Mapping[int, Flow]


@dataclass(frozen=True, slots=True, kw_only=True)
class Relayed:
    """Users' requests, as probed's own proxy counts them."""

    outputs: int = 0  # streamed pieces and whole replies so far
    turns: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkSample:
    """Every signal at one moment. A signal that could not be read is None."""

    at: float
    progress: Progress | None = None
    progress_took_s: float = 0.0
    cpu_s: float | None = None
    cpu_wait_s: float | None = None
    flows: Flows | None = None
    relayed: Relayed | None = None

    @property
    def counters_fast(self) -> bool:
        """Whether the engine served its counters at once, and so was not inside a batch."""
        return self.progress is not None and self.progress_took_s < COUNTERS_FAST_S

    @property
    def engine_idle(self) -> bool:
        engine = self.progress
        return engine is not None and engine.running == 0 and not engine.waiting

    @property
    def engine_has_requests(self) -> bool:
        return bool(self.progress and (self.progress.running or self.progress.waiting))

    @property
    def shows_others(self) -> bool:
        """Whether anybody but the one probe in flight has a request or a connection."""
        engine = self.progress
        if engine and engine.running is not None:
            return engine.running + engine.waiting > 1
        return bool(self.flows or (self.relayed and self.relayed.turns))


class HostSignals:
    """Reads the signals that need no help from the server. This base class can read none.

    Where each model has its own unit, `model` chooses the unit.
    """

    async def cpu_s(self, model: str) -> float | None:
        return None

    async def cpu_wait_s(self, model: str) -> float | None:
        return None

    async def work_done(self, model: str) -> Mapping[str, float]:
        return {}

    async def flows(self) -> Flows | None:
        return None

    async def command_lines(self, pattern: str) -> list[str]:
        """The command lines of the server's processes: at least those that match `pattern`."""
        return []


# The engine's counters.


def sum_progress(by_model: Mapping[str, Progress]) -> Progress:
    """Several models' counters as those of one server."""
    each = by_model.items()
    running = [engine.running for engine in by_model.values()]
    return Progress(
        {f"{name}/{key}": count for name, one in each for key, count in one.counters.items()},
        running=None if None in running else sum(filter(None, running)),
        waiting=sum(engine.waiting for engine in by_model.values()),
        engines={f"{name}/{key}": part for name, one in each for key, part in one.engines.items()},
        per_batch=any(engine.per_batch for engine in by_model.values()),
        between_steps=any(engine.between_steps for engine in by_model.values()),
        before_output=any(engine.before_output for engine in by_model.values()),
    )


def counters_rose(earlier: WorkSample, later: WorkSample) -> bool:
    if earlier.progress is None or later.progress is None:
        return False
    old, new = earlier.progress, later.progress
    # One engine at work does not excuse another that has requests and stands still.
    busy = [n for n, e in new.engines.items() if (e.running or e.waiting) and n in old.engines]
    return all(_rose(old.engines[name], new.engines[name]) for name in busy) and _rose(old, new)


def engine_works(samples: Sequence[WorkSample], before: Sequence[WorkSample] = ()) -> bool:
    """Whether the counters rose within `samples`, or within the separate series `before`."""
    counted = [sample for sample in samples if sample.progress]
    rises = [counters_rose(*pair) for pair in pairwise(counted)]
    last = counted[-1].progress if counted else None
    # Requests that take a single step are never counted as running.
    if last and last.running == 0 and not (last.between_steps and last.waiting):
        return any(rises[-1:])  # nothing runs now, so only the latest rise is work that goes on
    return any(rises) or any(counters_rose(*pair) for pair in pairwise(before))


def counters_jump(samples: Sequence[WorkSample]) -> bool:
    """Whether a total both rose and fell, as when two servers take turns behind one URL."""
    pairs = list(pairwise(sample.progress.counters for sample in samples if sample.progress))
    changes = [(name, new[name] - old[name]) for old, new in pairs for name in old.keys() & new]
    fell = {name for name, change in changes if change < 0 and not _MAY_FALL.search(name)}
    return any(change > 0 and name in fell for name, change in changes)


def passes_probe_by(samples: Sequence[WorkSample]) -> bool:
    """Whether the engine's work brings a silent probe no nearer, since no request is queued.

    The probe was then taken by an engine that stands still, or its reply is lost on the way out.
    """
    counted = [sample.progress for sample in samples if sample.progress]
    # A queued probe shows in nearly every sample, and somebody else's brief wait in few.
    if not counted or 2 * sum(engine.waiting > 0 for engine in counted) > len(counted):
        return False
    first, last = counted[0].engines, counted[-1].engines
    stands_still = any(not _rose(first[name], last[name]) for name in first.keys() & last)
    return stands_still or (counted[-1].before_output and not reply_streams(samples))


def _rose(old: Progress, new: Progress) -> bool:
    return any(value > old.counters.get(name, value) for name, value in new.counters.items())


# CPU time.


def cpu_moved(samples: Sequence[WorkSample], min_cores: float = CPU_MIN_CORES) -> bool:
    if len(samples) < 2 or samples[0].cpu_s is None or samples[-1].cpu_s is None:
        return False
    used_s = samples[-1].cpu_s - samples[0].cpu_s
    return used_s >= max(CPU_MIN_S, min_cores * (samples[-1].at - samples[0].at))


def starved_of_cpu(samples: Sequence[WorkSample]) -> bool:
    return waits_for_cpu(samples) and not cpu_moved(samples)


def waits_for_cpu(samples: Sequence[WorkSample]) -> bool:
    """Whether it waited for a processor much of the time, and for longer than it had one."""
    first, last = samples[0], samples[-1]
    if first.cpu_wait_s is None or last.cpu_wait_s is None:
        return False
    waited_s, span_s = last.cpu_wait_s - first.cpu_wait_s, last.at - first.at
    if first.cpu_s is None or last.cpu_s is None:
        return waited_s > WAIT_MIN_SHARE_ALONE * span_s
    return waited_s > max(WAIT_MIN_SHARE * span_s, last.cpu_s - first.cpu_s)


# Other clients' connections.


def reply_streams(samples: Sequence[WorkSample]) -> bool:
    """Whether one reply keeps streaming. A metrics scraper's bytes also move, but both ways."""
    streaming: set[int] = set()
    for earlier, later in pairwise(sample.flows or {} for sample in samples):
        for key, (sent, received, *_) in later.items():
            if key in earlier and sent > earlier[key][0] and received == earlier[key][1]:
                if key in streaming:
                    return True
                streaming.add(key)
            elif key in earlier and received != earlier[key][1]:
                streaming.discard(key)
    return False


def nobody_connected(samples: Sequence[WorkSample]) -> bool:
    """Connections that cannot be read show nothing."""
    return all(s.flows == {} and not (s.relayed and s.relayed.turns) for s in samples)


def awaits_reply(flow: Flow) -> bool:
    sent, received, *_ = flow
    return sent <= 1 < received  # the handshake may count as a byte


def requests_between(earlier: WorkSample | None, later: WorkSample) -> int | None:
    """How many requests others sent between two samples. None if nobody is seen being served."""
    then, now = (earlier and earlier.flows) or {}, later.flows or {}
    count = sum(flow[1] != then.get(key, (0, 0))[1] for key, flow in now.items())
    computed = earlier and count and cpu_moved([earlier, later])
    # A scrape is over too quickly to be seen waiting or streaming.
    streaming = any(
        key in then and sent > then[key][0] and received == then[key][1]
        for key, (sent, received, *_) in now.items()
    )
    return count if computed or streaming or any(map(awaits_reply, now.values())) else None
