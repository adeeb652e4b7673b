"""Busy or hung? What a series of looks at a server says about its work. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from probed.model.probes import Signs
from probed.model.servers import Progress

CPU_MIN_CORES = 0.1  # answering health checks and scrapes takes far less
CPU_MIN_S = 0.02
# A server is starved if it waits for a processor this share of the time, and gets little.
WAIT_MIN_SHARE, WAIT_MIN_SHARE_UNSEEN = 0.3, 0.8  # the second where what it gets is unknown
# Older llama.cpp answers only between batches, so a slow answer itself means work.
COUNTERS_PROMPT_S = 0.2


Flows = Mapping[int, tuple[int, int]]  # bytes sent and received, by connection


class Signal(StrEnum):
    COUNTERS = "the engine's counters"
    TOKENS = "the reply's own tokens"
    PROXY = "replies through the proxy"
    BYTES = "bytes to another client"
    CPU = "the unit's CPU time"
    CPU_WAIT = "its time spent waiting for a processor"


@dataclass(frozen=True, slots=True, kw_only=True)
class Relayed:
    """Users' requests, as probed's own proxy counts them."""

    outputs: int = 0  # streamed pieces and whole replies so far
    turns: int = 0
    streams: int = 0
    streams_begun: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkSample:
    """Every signal at one moment. None: it could not be read."""

    at: float
    progress: Progress | None = None
    progress_took_s: float = 0.0
    cpu_s: float | None = None
    cpu_wait_s: float | None = None
    flows: Flows | None = None
    relayed: Relayed | None = None


@dataclass(frozen=True, slots=True)
class Activity:
    signs: Signs = Signs.NONE
    signals: tuple[Signal, ...] = ()  # those that moved, or that stood still

    def __str__(self) -> str:
        if self.signs is Signs.BATCH and self.signals:
            return "a stream through the proxy has yet to begin, and its prompt may be long"
        if self.signs in _WITHOUT_SIGNALS:
            return _WITHOUT_SIGNALS[self.signs]
        verb = "stood still" if self.signs is Signs.STILL else "kept moving"
        return f"{' and '.join(self.signals)} {verb}"

    @property
    def serving(self) -> bool:
        """Whether it was seen to serve somebody, and not merely to compute."""
        return self.signs is Signs.COUNTERS or Signal.BYTES in self.signals


_WITHOUT_SIGNALS = {
    Signs.NONE: "there is no sign of progress to read",
    Signs.ALONE: "there is no sign of progress to read, and nobody else is connected",
    Signs.CONNECTED: "others are connected, and there is no sign of progress to read",
    Signs.IDLE: "the engine has no work",
    Signs.BATCH: "a request is running, and the engine's counters move only after each batch",
}


def judge_silence(
    before: Sequence[WorkSample], during: Sequence[WorkSample], proven: Collection[Signal]
) -> Activity:
    """Judge a request that got no answer.

    `before` spans the time since the last silent request, and `during` begins a moment after this
    one was sent: what moved between the two may be probed's own request. `proven` holds the
    signals that have been seen moving. Until CPU time has, it is absent and not still. Bytes that
    stand still never prove anything, since a reply need not be streamed.
    """
    if _engine_works(before, during):
        return Activity(Signs.COUNTERS, (Signal.COUNTERS,))
    if _proxy_relays(during):
        return Activity(Signs.COUNTERS, (Signal.PROXY,))
    if len(during) < 2:
        return Activity()
    late = during[-max(3, len(during) // 2 + 1) :]
    if _starved_of_cpu(late):
        return Activity(Signs.INDIRECT, (Signal.CPU_WAIT,))
    cpu_readable = Signal.CPU in proven and all(look.cpu_s is not None for look in late)
    cpu_still = cpu_readable and not cpu_moved(late)
    if all(map(_prompt, during)):
        engine = during[-1].progress
        if engine and engine.per_batch and engine.running != 0 and not cpu_still:
            return Activity(Signs.BATCH)
        return Activity(Signs.STILL, (Signal.COUNTERS,))
    if moving := _moving(late):
        return Activity(Signs.INDIRECT, moving)
    if cpu_still:
        return Activity(Signs.STILL, (Signal.CPU,))
    return _by_connections(late)


def _by_connections(looks: Sequence[WorkSample]) -> Activity:
    """With no sign of work, what is left is who could be being served."""
    if all(map(_only_proxied_streams, looks)):
        last = looks[-1].relayed or Relayed()
        begun = last.streams_begun == last.streams
        return Activity(Signs.STILL if begun else Signs.BATCH, (Signal.PROXY,))
    if any(look.flows or (look.relayed and look.relayed.turns) for look in looks):
        return Activity(Signs.CONNECTED)
    return Activity(Signs.NONE if any(look.flows is None for look in looks) else Signs.ALONE)


def _only_proxied_streams(look: WorkSample) -> bool:
    """Whether every user would show in the proxy's count, if served."""
    relayed = look.relayed or Relayed()
    return 0 < relayed.turns == relayed.streams and len(look.flows or {}) <= relayed.turns


def _proxy_relays(looks: Sequence[WorkSample]) -> bool:
    # Of several engines, the proxy cannot tell which one works.
    if any(look.progress and look.progress.engines for look in looks):
        return False
    counts = [look.relayed.outputs for look in looks if look.relayed]
    return any(later > earlier for earlier, later in pairwise(counts))


def judge_turn(looks: Sequence[WorkSample], *, engine_answers: bool) -> Activity:
    """Judge whether somebody else is being served, while probed itself asks nothing.

    `engine_answers`: it has just replied to a probe, so a request in it is no wedged leftover.
    """
    last = looks[-1].progress
    if _engine_works((), looks) or (last and last.running and engine_answers):
        return Activity(Signs.COUNTERS, (Signal.COUNTERS,))
    if engine_idle(looks[-1]) or all(_prompt(look) for look in looks):
        return Activity(Signs.STILL, (Signal.COUNTERS,))
    # Threads spin on for a moment after a reply, so CPU time counts in the last interval only.
    moving = {Signal.BYTES: _bytes_flow(looks), Signal.CPU: cpu_moved(looks[-2:])}
    signals = tuple(signal for signal, moved in moving.items() if moved)
    return Activity(Signs.INDIRECT if signals else Signs.NONE, signals)


def engine_idle(look: WorkSample) -> bool:
    return look.progress is not None and look.progress.running == 0 and not look.progress.waiting


def counters_rose(earlier: WorkSample, later: WorkSample) -> bool:
    if earlier.progress is None or later.progress is None:
        return False
    old, new = earlier.progress, later.progress
    # One engine at work is no excuse for another that has requests and stands still.
    busy = [n for n, e in new.engines.items() if (e.running or e.waiting) and n in old.engines]
    return all(_rose(old.engines[name], new.engines[name]) for name in busy) and _rose(old, new)


def _rose(old: Progress, new: Progress) -> bool:
    return any(value > old.counters.get(name, value) for name, value in new.counters.items())


def earlier_turn(then: Flows | None, now: Flows | None) -> bool | None:
    """Whether a request from `then` is still being served. None: the connections do not tell."""
    if then is None or now is None:
        return None
    same = [key for key, (_, received) in now.items() if key in then and then[key][1] == received]
    if any(_awaits_reply(now[key]) or now[key][0] > then[key][0] for key in same):
        return True
    return None if same else False  # one that is kept alive looks the same idle or waiting


def new_requests(then: Flows, now: Flows) -> int:
    return sum(received != then.get(key, (0, 0))[1] for key, (_, received) in now.items())


def in_flight(then: Flows, now: Flows) -> bool:
    """Whether a request is waiting for its reply, or has one streaming. A scrape is too quick."""
    streams = (
        key in then and sent > then[key][0] and got == then[key][1]
        for key, (sent, got) in now.items()
    )
    return any(map(_awaits_reply, now.values())) or any(streams)


def _awaits_reply(flow: tuple[int, int]) -> bool:
    sent, received = flow
    return sent <= 1 < received  # the handshake may count as a byte


def cpu_moved(looks: Sequence[WorkSample], min_cores: float = CPU_MIN_CORES) -> bool:
    if len(looks) < 2 or looks[0].cpu_s is None or looks[-1].cpu_s is None:
        return False
    used_s = looks[-1].cpu_s - looks[0].cpu_s
    return used_s >= max(CPU_MIN_S, min_cores * (looks[-1].at - looks[0].at))


def _engine_works(before: Sequence[WorkSample], during: Sequence[WorkSample]) -> bool:
    counted = [look for look in during if look.progress]
    rises = [counters_rose(*pair) for pair in pairwise(counted)]
    if counted and counted[-1].progress and counted[-1].progress.running == 0:
        # Nothing runs, and still no answer: only work that goes on can explain that.
        return any(rises[-1:])
    return any(rises) or any(counters_rose(*pair) for pair in pairwise(before))


def _prompt(look: WorkSample) -> bool:
    return look.progress is not None and look.progress_took_s < COUNTERS_PROMPT_S


def _moving(looks: Sequence[WorkSample]) -> tuple[Signal, ...]:
    moved = {Signal.BYTES: _bytes_flow(looks), Signal.CPU: cpu_moved(looks)}
    return tuple(signal for signal, did in moved.items() if did)


def _starved_of_cpu(looks: Sequence[WorkSample]) -> bool:
    first, last = looks[0], looks[-1]
    if first.cpu_wait_s is None or last.cpu_wait_s is None:
        return False
    share = WAIT_MIN_SHARE_UNSEEN if last.cpu_s is None else WAIT_MIN_SHARE
    waited = last.cpu_wait_s - first.cpu_wait_s > share * (last.at - first.at)
    return waited and not cpu_moved(looks)


def _bytes_flow(looks: Sequence[WorkSample]) -> bool:
    """Whether one reply keeps streaming. A scraper's connection also moves, but in both ways."""
    streaming: set[int] = set()
    for earlier, later in pairwise(look.flows or {} for look in looks):
        for key, (sent, received) in later.items():
            if key in earlier and sent > earlier[key][0] and received == earlier[key][1]:
                if key in streaming:
                    return True
                streaming.add(key)
            elif key in earlier and received != earlier[key][1]:
                streaming.discard(key)
    return False


class HostSignals:
    """What the host shows of a server without the server's help. Here, nothing.

    Where each model has its own unit, `model` chooses it.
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
        """At least those that match `pattern`."""
        return []
