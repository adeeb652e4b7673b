"""Samples a server's signs of work: while a request waits, and before a restart."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from functools import partial

from probed.activity import signs as activity
from probed.activity.proxied import ProxiedTraffic
from probed.activity.signs import Activity, Flows, HostSignals, Signal, WorkSample
from probed.config import Target
from probed.model import Json
from probed.model.causes import SILENCE, Cause
from probed.model.probes import SERVER, Signs
from probed.model.servers import Model, Progress
from probed.probe.assess import ProbeAssessment
from probed.probe.models import ModelState
from probed.probe.verdict import Observation
from probed.servers.base import Server

SAMPLES_PER_WAIT = 6
PERIOD_MAX_S = 5.0
FIRST_SAMPLE_MAX_S = 1.0
SAMPLES_MAX = 256
TURN_SAMPLES = 3
TURN_PERIOD_S = 0.5
# A unit that only wraps a container never proves its CPU time, so the tries thin out.
PROOF_EAGER_TRIES, PROOF_EVERY = 3, 20
LOAD_MIN_CORES = 0.02
LOAD_MIN_BYTES = 1 << 20

_NOT_UP = {Cause.REFUSED, Cause.RESET, Cause.LOADING}


class Sampler:
    """Takes samples while one request is silent. A prompt reply costs a timer and nothing more."""

    def __init__(self, take: Callable[[float], Awaitable[WorkSample]], timeout_s: float) -> None:
        self.before: list[WorkSample] = []
        self.during: deque[WorkSample] = deque(maxlen=SAMPLES_MAX)
        self._take = take
        self._period_s = min(timeout_s / SAMPLES_PER_WAIT, PERIOD_MAX_S)
        self.first_token_at: float | None = None
        self.token_at = float("-inf")
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        delay_s = min(self._period_s, FIRST_SAMPLE_MAX_S)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._begin)

    def stop(self) -> None:
        self._timer.cancel()
        if self._task and not self._task.cancel():
            self._task.result()  # it ended early, which only a bug can make it do

    def token(self) -> None:
        """What moved up to now may have been this very request."""
        self.token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.token_at
        self.before = []
        self.during.clear()

    def begin_anew(self) -> None:
        """What moved up to now excuses no further wait."""
        self.before = []
        while len(self.during) > 1:
            self.during.popleft()

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._keep_sampling())

    async def _keep_sampling(self) -> None:
        while True:
            began = time.monotonic()
            if began - self.token_at >= self._period_s:
                sample = await self._take(0.9 * self._period_s)
                if self.token_at < began:
                    self.during.append(sample)
            await asyncio.sleep(began + self._period_s - time.monotonic())


class ProgressMonitor:
    def __init__(self, host: HostSignals, proxied: ProxiedTraffic) -> None:
        self.server: Server | None = None
        self._host, self._proxied = host, proxied
        self._proven: set[Signal] = set()
        self._proof_tries = 0
        self._rests = False
        self._samples: list[WorkSample] = []  # of the latest silence or turn check
        self._due: tuple[float, Flows | None] | None = None  # who was there when a restart fell due
        self._traffic: WorkSample | None = None

    @asynccontextmanager
    async def watching(
        self, state: ModelState, models: Sequence[Model], timeout_s: float
    ) -> AsyncIterator[Sampler]:
        """Watch the work of `models` for as long as one request lasts."""
        sampler = Sampler(partial(self._sample, models), timeout_s)
        if state.last_silent and state.last_silent.progress:
            # Some counters move once in a long batch, which may end between two probes.
            now = await self._sample(models, activity.COUNTERS_PROMPT_S)
            sampler.before = [state.last_silent, now]
        sampler.start()
        try:
            yield sampler
        finally:
            sampler.stop()

    @property
    def cpu_proven(self) -> bool:
        """Whether the unit's CPU time has been seen to move with the server's work."""
        return Signal.CPU in self._proven

    def forget_proof(self) -> None:
        """The target has another unit."""
        self._proven, self._proof_tries, self._rests = set(), 0, False

    async def unanswered(
        self, state: ModelState, sampler: Sampler, models: Sequence[Model], reply: ProbeAssessment
    ) -> None:
        """The watched request has timed out or was cut off."""
        samples = sampler.during
        # A proxy may give up before there was time to look.
        while reply.cause not in SILENCE and len(samples) < TURN_SAMPLES:
            await asyncio.sleep(samples[-1].at + TURN_PERIOD_S - time.monotonic() if samples else 0)
            samples.append(await self._sample(models, TURN_PERIOD_S))
        self.judge_silence(state, sampler)
        if reply.cause is Cause.TIMEOUT and reply.reply.first_token_s is not None:
            state.silence = Activity(Signs.COUNTERS, (Signal.TOKENS,))

    def judge_silence(self, state: ModelState, sampler: Sampler) -> Activity:
        self._samples = list(sampler.during)
        state.last_silent = self._samples[-1] if self._samples else None
        state.silence = self._learn(
            activity.judge_silence(sampler.before, self._samples, self._proven)
        )
        return state.silence

    async def behind(
        self, seen: Observation, state: ModelState, models: Sequence[Model], target: Target
    ) -> Activity:
        """What the server was doing, if it gave no answer."""
        greeting = seen.greeting
        if seen.turned_away:
            return await self._behind_refusal(state, models, target)
        if greeting.silent or (greeting.cut_off and state.silence.serving):
            return state.silence
        if greeting.cut_off or greeting.cause in _NOT_UP:
            if await self._is_loading(state, models):
                return Activity(Signs.INDIRECT)
            # A proxy's 503 may be its own limit on a queue.
            others = state.silence.signs in {Signs.CONNECTED, Signs.BATCH}
            return state.silence if greeting.gateway_status == 503 and others else Activity()
        state.answered()
        return Activity()

    async def turn(self, models: Sequence[Model], *, engine_answers: bool) -> Activity:
        """Whether somebody else is being served right now."""
        samples = [await self._sample(models, TURN_PERIOD_S)]
        while len(samples) < TURN_SAMPLES and not activity.engine_idle(samples[-1]):
            await asyncio.sleep(samples[-1].at + TURN_PERIOD_S - time.monotonic())
            # A single reading of the counters could show no movement, so why wait for it.
            counted = len(samples) == 1 or any(sample.progress for sample in samples)
            samples.append(await self._sample(models, TURN_PERIOD_S if counted else 0))
        self._samples = samples
        return self._learn(activity.judge_turn(samples, engine_answers=engine_answers))

    def earlier_turn(self, due_at: float, seen: Activity) -> bool | None:
        """Whether the latest `turn` saw one that began by `due_at`. None: it cannot tell."""
        if self._due is None or self._due[0] != due_at:
            self._due = due_at, self._samples[0].flows
        then, now = self._due[1], self._samples[-1].flows
        if activity.engine_idle(self._samples[-1]):
            return False  # what ran has ended, and may have been a probe that was hung up on
        if due_at == math.inf:
            return True
        if seen.signs is Signs.COUNTERS and not (then or any(s.flows for s in self._samples)):
            return None  # the engine serves somebody who does not come through this port
        if then and now:
            # Each keeps the count of its request, and takes the latest of its reply.
            self._due = due_at, {key: (now.get(key, f)[0], f[1]) for key, f in then.items()}
        return activity.earlier_turn(then, now)

    async def requests(self) -> int | None:
        """How many others have sent since this was last asked. None: none is seen being served."""
        then, self._traffic = self._traffic, await self._sample([], 0)
        flows_then, flows = then.flows or {} if then else {}, self._traffic.flows or {}
        count = activity.new_requests(flows_then, flows)
        computed = then and count and activity.cpu_moved([then, self._traffic])
        return count if computed or activity.in_flight(flows_then, flows) else None

    def forget_requests(self) -> None:
        """What was computed just now was probed's own."""
        self._traffic = self._traffic and replace(self._traffic, cpu_s=None)

    async def cpu(self, model: str = SERVER) -> WorkSample:
        return WorkSample(at=time.monotonic(), cpu_s=await self._host.cpu_s(model))

    async def works_for_probes(self) -> bool:
        """Whether the unit's CPU time has moved with a probe, and has also been seen to rest."""
        if self.cpu_proven and not self._rests:
            await asyncio.sleep(TURN_PERIOD_S)  # threads spin on for a moment
            before = await self.cpu()
            await asyncio.sleep(TURN_PERIOD_S)
            self._rests = not activity.cpu_moved([before, await self.cpu()])
        return self.cpu_proven and self._rests

    async def begin_proof(self, model: str) -> WorkSample | None:
        """The CPU time before a request, if it has yet to be seen moving with the server's work."""
        if self.cpu_proven:
            return None
        self._proof_tries += 1
        if self._proof_tries > PROOF_EAGER_TRIES and self._proof_tries % PROOF_EVERY:
            return None
        return await self.cpu(model)

    async def end_proof(self, model: str, before: WorkSample | None) -> None:
        if before and activity.cpu_moved([before, await self.cpu(model)]):
            self._proven.add(Signal.CPU)

    def evidence(self) -> Json:
        now = time.monotonic()
        return {
            "seen_moving": sorted(signal.name.lower() for signal in self._proven),
            "looks": [
                {
                    "age_s": round(now - sample.at, 2),
                    "engine": asdict(sample.progress) if sample.progress else None,
                    "cpu_s": sample.cpu_s,
                    "cpu_wait_s": sample.cpu_wait_s,
                    "other_connections": None if sample.flows is None else len(sample.flows),
                    **({"proxy": asdict(sample.relayed)} if sample.relayed else {}),
                }
                for sample in self._samples[-SAMPLES_PER_WAIT:]
            ],
        }

    async def _sample(self, models: Sequence[Model], timeout_s: float) -> WorkSample:
        began = time.monotonic()
        host, model = self._host, _only(models)
        cpu_s, wait_s, flows = await asyncio.gather(
            host.cpu_s(model), host.cpu_wait_s(model), host.flows()
        )
        asked = time.monotonic()
        progress = await self._counters(models, timeout_s)
        took_s = time.monotonic() - asked
        return WorkSample(
            at=began,
            progress=progress,
            progress_took_s=took_s,
            cpu_s=cpu_s,
            cpu_wait_s=wait_s,
            flows=flows,
            relayed=self._proxied.relayed([each.name for each in models], began),
        )

    async def _counters(self, models: Sequence[Model], timeout_s: float) -> Progress | None:
        """Of all `models` as one. If any model's cannot be read, neither can the whole."""
        if not (self.server and models and timeout_s):
            return None
        each = await asyncio.gather(*(self.server.progress(model, timeout_s) for model in models))
        read = {model.name: found for model, found in zip(models, each, strict=True) if found}
        if len(read) < len(models):
            return None
        running = [found.running for found in read.values()]
        return Progress(
            {f"{name}/{key}": n for name, one in read.items() for key, n in one.counters.items()},
            running=None if None in running else sum(filter(None, running)),
            waiting=sum(found.waiting for found in read.values()),
            engines={
                f"{name}/{key}": e for name, one in read.items() for key, e in one.engines.items()
            },
            per_batch=any(found.per_batch for found in read.values()),
        )

    async def _behind_refusal(
        self, state: ModelState, models: Sequence[Model], target: Target
    ) -> Activity:
        """A server that says `overloaded` may be at work, idle, or stuck with its requests."""
        sample = await self._sample(models, min(target.timeout, PERIOD_MAX_S))
        since, state.turned_away_since = state.turned_away_since, sample
        if sample.progress is None:
            return Activity(Signs.IDLE if sample.flows == {} else Signs.NONE)
        if since and activity.counters_rose(since, sample):
            return Activity(Signs.COUNTERS, (Signal.COUNTERS,))
        if not (sample.progress.running or sample.progress.waiting):
            return Activity(Signs.IDLE if activity.engine_idle(sample) else Signs.NONE)
        # A restart sets the counters back, and a queue that was empty has not stood still.
        had_work = since and since.progress and (since.progress.running or since.progress.waiting)
        if not (since and had_work) or activity.counters_rose(sample, since):
            return Activity()
        state.turned_away_since, self._samples = since, [since, sample]
        signs = activity.judge_silence((), self._samples, self._proven).signs
        patience_s = {Signs.BATCH: target.turn_wait, Signs.INDIRECT: target.busy_limit}.get(
            signs, 0
        )
        stuck = sample.at - since.at >= max(target.timeout, patience_s)
        return Activity(Signs.STILL, (Signal.COUNTERS,)) if stuck else Activity()

    async def _is_loading(self, state: ModelState, models: Sequence[Model]) -> bool:
        """Whether a server that is not up yet has read or computed something since last asked."""
        now, work = time.monotonic(), await self._host.work_done(_only(models))
        last, state.work_done = state.work_done, (now, work)
        if last is None:
            return False
        cpu_min_s = LOAD_MIN_CORES * (now - last[0])
        return any(
            done - last[1].get(name, done) > (cpu_min_s if name == "cpu_s" else LOAD_MIN_BYTES)
            for name, done in work.items()
        )

    def _learn(self, seen: Activity) -> Activity:
        if seen.signs is Signs.INDIRECT:
            self._proven.update(seen.signals)
        return seen


def _only(models: Sequence[Model]) -> str:
    return models[0].name if len(models) == 1 else SERVER
