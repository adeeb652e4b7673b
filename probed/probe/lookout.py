"""Samples a server's signs of work: while a request waits, and before a restart."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, replace
from types import TracebackType
from typing import Protocol

from probed.model import SILENCE, Cause, Json, ProbeResult
from probed.probe import activity
from probed.probe.activity import Activity, Look, Signal
from probed.probe.counters import Counters
from probed.recovery.state import Signs
from probed.text import duration

LOOKS_PER_WAIT = 6
LOOK_PERIOD_MAX_S = 5.0
FIRST_LOOK_MAX_S = 1.0
LOOKS_MAX = 256
TURN_LOOKS = 3
TURN_PERIOD_S = 0.5
# A unit that only wraps a container never proves its CPU time, so the tries thin out.
PROOF_EAGER_TRIES, PROOF_EVERY = 3, 20
LOAD_MIN_CORES = 0.02
LOAD_MIN_BYTES = 1 << 20

_NOT_UP = {Cause.REFUSED, Cause.RESET, Cause.LOADING}


class Senses(Protocol):
    """What the host shows of a server without the server's help."""

    async def cpu_s(self) -> float | None: ...

    async def flows(self) -> Mapping[int, tuple[int, int]] | None: ...

    async def work_done(self) -> Mapping[str, float]: ...

    async def command_lines(self) -> list[str]: ...


class Lookout:
    def __init__(self, senses: Senses) -> None:
        self._senses = senses
        self._proven: set[Signal] = set()
        self._proof_tries = 0
        self._looks: list[Look] = []  # of the latest silence or turn check
        self._silence = Activity(Signs.NONE)  # what showed during the latest
        self._last_silent: Look | None = None
        self._overloaded_since: Look | None = None
        self._load: tuple[float, Mapping[str, float]] | None = None

    async def look(self, counters: Counters | None, timeout_s: float) -> Look:
        began = time.monotonic()
        cpu_s, flows = await asyncio.gather(self._senses.cpu_s(), self._senses.flows())
        asked = time.monotonic()
        progress = await counters(timeout_s) if counters else None
        took_s = time.monotonic() - asked
        return Look(at=began, progress=progress, progress_took_s=took_s, cpu_s=cpu_s, flows=flows)

    async def vigil(self, counters: Counters | None, timeout_s: float) -> "Vigil":
        """Watch one request: `async with await lookout.vigil(...) as vigil`."""
        before: list[Look] = []
        if self._last_silent and self._last_silent.progress:
            # Some counters move once in a long batch, which may end between two probes.
            before = [self._last_silent, await self.look(counters, activity.COUNTERS_PROMPT_S)]
        return Vigil(self, counters, timeout_s, before)

    def timed_out(self, vigil: "Vigil", *, flowing: bool = False) -> None:
        """The request that `vigil` watched met its deadline. `flowing`: tokens still came."""
        self._looks = list(vigil.looks)
        self._last_silent = self._looks[-1] if self._looks else None
        if flowing:
            self._silence = Activity(Signs.COUNTERS, (Signal.TOKENS,))
        else:
            seen = activity.judge_silence(vigil.before, self._looks, self._proven)
            self._silence = self._learn(seen)

    async def weigh(
        self, result: ProbeResult, counters: Counters | None, timeout_s: float
    ) -> tuple[ProbeResult, Signs]:
        """Add what the signs of work say to a result."""
        if result.cause in SILENCE:
            return replace(result, detail=f"{result.detail}; {self._silence}"), self._silence.signs
        if result.cause in _NOT_UP:
            return result, Signs.INDIRECT if await self._is_loading() else Signs.NONE
        if result.cause is not Cause.OVERLOADED:
            self._last_silent = self._overloaded_since = self._load = None  # it has answered
        elif await self._queue_is_stuck(counters, timeout_s):
            detail = f"{result.detail}, yet {Signal.COUNTERS} stood still for {duration(timeout_s)}"
            return replace(result, cause=Cause.STALLED, detail=detail), Signs.STILL
        return result, Signs.NONE

    async def _queue_is_stuck(self, counters: Counters | None, for_s: float) -> bool:
        """Whether a server that says `overloaded` has had requests, and done nothing, `for_s`."""
        look = await self.look(counters, min(for_s, LOOK_PERIOD_MAX_S))
        since = self._overloaded_since
        if look.progress is None or not (look.progress.running or look.progress.waiting):
            self._overloaded_since = None
            return False
        # Any change counts, since a restart sets the counters back.
        if not (since and since.progress) or since.progress.counters != look.progress.counters:
            self._overloaded_since = look
            return False
        self._looks = [since, look]
        return look.at - since.at >= for_s

    async def turn(self, counters: Counters | None, *, engine_answers: bool) -> Activity:
        """Whether somebody else is being served right now."""
        looks = [await self.look(counters, TURN_PERIOD_S)]
        while len(looks) < TURN_LOOKS and not activity.engine_idle(looks[-1]):
            await asyncio.sleep(looks[-1].at + TURN_PERIOD_S - time.monotonic())
            if len(looks) > 1 and not any(look.progress for look in looks):
                counters = None  # a single reading could show no movement, so why wait for it
            looks.append(await self.look(counters, TURN_PERIOD_S))
        self._looks = looks
        return self._learn(activity.judge_turn(looks, engine_answers=engine_answers))

    async def cpu(self) -> Look:
        return Look(at=time.monotonic(), cpu_s=await self._senses.cpu_s())

    async def begin_proof(self) -> Look | None:
        """The CPU time before a request, if it has yet to be seen moving with the server's work."""
        if Signal.CPU in self._proven:
            return None
        self._proof_tries += 1
        if self._proof_tries > PROOF_EAGER_TRIES and self._proof_tries % PROOF_EVERY:
            return None
        return await self.cpu()

    async def end_proof(self, before: Look | None) -> None:
        if before and activity.cpu_moved([before, await self.cpu()]):
            self._proven.add(Signal.CPU)

    async def _is_loading(self) -> bool:
        """Whether a server that is not up yet has read or computed something since last asked."""
        last, self._load = self._load, (time.monotonic(), await self._senses.work_done())
        if last is None:
            return False
        cpu_min_s = LOAD_MIN_CORES * (self._load[0] - last[0])
        return any(
            done - last[1].get(name, done) > (cpu_min_s if name == "cpu_s" else LOAD_MIN_BYTES)
            for name, done in self._load[1].items()
        )

    def evidence(self) -> Json:
        now = time.monotonic()
        return {
            "seen_moving": sorted(signal.name.lower() for signal in self._proven),
            "looks": [
                {
                    "age_s": round(now - look.at, 2),
                    "engine": asdict(look.progress) if look.progress else None,
                    "cpu_s": look.cpu_s,
                    "other_connections": None if look.flows is None else len(look.flows),
                }
                for look in self._looks[-LOOKS_PER_WAIT:]
            ],
        }

    def _learn(self, seen: Activity) -> Activity:
        if seen.signs is Signs.INDIRECT:
            self._proven.update(seen.signals)
        return seen


class Vigil:
    """Takes looks while one request is silent. A prompt reply costs a timer and nothing more."""

    def __init__(
        self, lookout: Lookout, counters: Counters | None, timeout_s: float, before: list[Look]
    ) -> None:
        self.before = before
        self.looks: deque[Look] = deque(maxlen=LOOKS_MAX)
        self._lookout = lookout
        self._counters = counters
        self._period_s = min(timeout_s / LOOKS_PER_WAIT, LOOK_PERIOD_MAX_S)
        self._token_at = float("-inf")
        self._task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> "Vigil":
        delay_s = min(self._period_s, FIRST_LOOK_MAX_S)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._begin)
        return self

    async def __aexit__(
        self, *_: type[BaseException] | BaseException | TracebackType | None
    ) -> None:
        self._timer.cancel()
        if self._task and not self._task.cancel():
            self._task.result()  # it ended early, which only a bug can make it do

    def token(self) -> None:
        """What moved up to now may have been this very request."""
        self._token_at = time.monotonic()
        self.before = []
        self.looks.clear()

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._keep_looking())

    async def _keep_looking(self) -> None:
        while True:
            began = time.monotonic()
            if began - self._token_at >= self._period_s:
                look = await self._lookout.look(self._counters, 0.9 * self._period_s)
                if self._token_at < began:
                    self.looks.append(look)
            await asyncio.sleep(began + self._period_s - time.monotonic())
