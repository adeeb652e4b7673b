"""Takes samples of a server's work: while a request waits, and before a restart.

What the samples mean is decided in `probed.activity`.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from functools import partial

from probed.activity import signs, usage
from probed.activity.deadlines import Patience
from probed.activity.proxied import ProxiedTraffic
from probed.activity.samples import (
    COUNTERS_FAST_S,
    HostSignals,
    WorkSample,
    counters_jump,
    cpu_moved,
    requests_between,
    sum_progress,
)
from probed.activity.signs import Activity, Signal
from probed.activity.usage import UsageState
from probed.config import Target
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault
from probed.model.probes import COMPUTING, SERVER, Signs
from probed.model.servers import Model, Progress
from probed.probe.assess import ProbeAssessment
from probed.probe.models import ModelState
from probed.probe.verdict import Observation
from probed.reply.errors import claims_work, from_proxy
from probed.servers.base import Server

SAMPLES_PER_WAIT = 6
PERIOD_MAX_S = 5.0
FIRST_SAMPLE_MAX_S = 1.0
SAMPLES_MAX = 256
BACKENDS_KEPT_S = 600.0  # a balancer may by chance send a whole series to one of its servers
USAGE_SAMPLES = 3
USAGE_PERIOD_S = 0.5
# The CPU time of a unit that only wraps a container never tracks its work, so the tests thin out.
CPU_TESTS_EAGER, CPU_TEST_EVERY = 3, 20

_NOT_UP = {Cause.REFUSED, Cause.RESET, Cause.LOADING}


class Sampler:
    """Takes samples while one request is silent. A prompt reply costs a timer and nothing more."""

    def __init__(self, take: Callable[[float], Awaitable[WorkSample]], timeout_s: float) -> None:
        self.before: list[WorkSample] = []
        self.during: deque[WorkSample] = deque(maxlen=SAMPLES_MAX)
        self.first: WorkSample | None = None
        self.latest: WorkSample | None = None  # even while tokens come, once the reply is slow
        self._take = take
        self._slow_at = time.monotonic() + timeout_s / 2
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
        """A token has come. Drop the samples, since what moved may have been this very request."""
        self.token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.token_at
        self.before = []
        self.during.clear()

    def begin_anew(self) -> None:
        """Drop all but the last sample, so that past work excuses no further wait."""
        self.before = []
        while len(self.during) > 1:
            self.during.popleft()

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._keep_sampling())

    async def _keep_sampling(self) -> None:
        while True:
            began = time.monotonic()
            silent = began - self.token_at >= self._period_s
            if silent or began >= self._slow_at:
                sample = self.latest = await self._take(0.9 * self._period_s)
                self.first = self.first or sample
                if silent and self.token_at < began:
                    self.during.append(sample)
            await asyncio.sleep(began + self._period_s - time.monotonic())


class ProgressMonitor:
    """Reads one target's signals, and remembers which of them have been seen to move."""

    def __init__(self, host: HostSignals, proxied: ProxiedTraffic) -> None:
        self.server: Server | None = None
        self.several_models = False  # are loaded, and share the server's port
        self._several_backends_until = float("-inf")
        self._host, self._proxied = host, proxied
        self._seen_moving: set[Signal] = set()
        self._cpu_tests = 0
        self._cpu_rests = False
        self._samples: list[WorkSample] = []  # the latest series, for the incident
        self._usage = UsageState()
        self._last_survey: WorkSample | None = None

    def evidence(self) -> Json:
        now = time.monotonic()
        return {
            "seen_moving": sorted(signal.name.lower() for signal in self._seen_moving),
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

    # While a request gets no answer.

    @asynccontextmanager
    async def watching(
        self, state: ModelState, models: Sequence[Model], timeout_s: float
    ) -> AsyncIterator[Sampler]:
        """Sample the work of `models` for as long as one request lasts."""
        sampler = Sampler(partial(self._sample, models), timeout_s)
        if state.last_silent and state.last_silent.progress:
            # Some counters move once in a long batch, which may end between two probes.
            sampler.before = [state.last_silent, await self._sample(models, COUNTERS_FAST_S)]
        sampler.start()
        try:
            yield sampler
        finally:
            sampler.stop()

    async def unanswered(
        self, state: ModelState, sampler: Sampler, models: Sequence[Model], reply: ProbeAssessment
    ) -> None:
        """Judge the silence of a watched request that has timed out or was cut off."""
        samples = sampler.during
        # A reverse proxy may cut it off before there was time to take enough samples.
        while reply.cause not in SILENCE and len(samples) < USAGE_SAMPLES:
            if samples:
                await asyncio.sleep(samples[-1].at + USAGE_PERIOD_S - time.monotonic())
            samples.append(await self._sample(models, USAGE_PERIOD_S))
        self.judge_silence(state, sampler)
        if reply.cause is Cause.TIMEOUT and reply.reply.first_token_s is not None:
            state.silence = signs.TOKENS_MOVED

    def judge_silence(self, state: ModelState, sampler: Sampler) -> Activity:
        self._samples = list(sampler.during)
        state.last_silent = self._samples[-1] if self._samples else None
        now = time.monotonic()
        if counters_jump(self._samples):
            self._several_backends_until = now + BACKENDS_KEPT_S
        state.silence = signs.judge_silence(
            sampler.before,
            self._samples,
            self._seen_moving,
            first=sampler.first,
            several_models=self.several_models,
            several_backends=now < self._several_backends_until,
        )
        return self._learn(state.silence)

    async def activity_during(
        self, seen: Observation, state: ModelState, models: Sequence[Model], target: Target
    ) -> Activity:
        """What the server was doing during a probe, if it gave no answer."""
        greeting = seen.greeting
        if seen.turned_away:
            return await self._during_overload(greeting.reply.fault, state, models, target)
        if greeting.silent or (greeting.cut_off and state.silence.serving):
            return state.silence
        if greeting.cut_off or greeting.cause in _NOT_UP:
            now = time.monotonic(), await self._host.work_done(_only(models))
            then, state.work_done = state.work_done, now
            if then and signs.is_loading(then, now):
                return Activity(Signs.INDIRECT)
            fault = greeting.reply.fault
            if fault and greeting.gateway_status == 503:
                last = state.last_silent
                return signs.judge_unavailable(state.silence, last, from_proxy=from_proxy(fault))
            return Activity()
        state.answered()
        return Activity()

    async def _during_overload(
        self, fault: Fault | None, state: ModelState, models: Sequence[Model], target: Target
    ) -> Activity:
        sample = await self._sample(models, min(target.timeout, PERIOD_MAX_S))
        activity, since = signs.judge_overload(
            state.overloaded_since,
            sample,
            self._seen_moving,
            patience(target),
            target.timeout,
            claims_work=bool(fault and claims_work(fault)),
        )
        state.overloaded_since = since
        if since is not sample:
            self._samples = [since, sample]
        return activity

    # Other users, while probed asks nothing.

    async def serves_others(self, models: Sequence[Model], *, engine_answers: bool) -> Activity:
        """Whether somebody else is being served right now."""
        # Two backends' counters seem to rise whenever the other one answers, so are not read.
        timeout_s = 0 if time.monotonic() < self._several_backends_until else USAGE_PERIOD_S
        samples = [await self._sample(models, timeout_s)]
        while len(samples) < USAGE_SAMPLES and not samples[-1].engine_idle:
            await asyncio.sleep(samples[-1].at + USAGE_PERIOD_S - time.monotonic())
            # If the counters were twice unreadable, one reading now could show no movement.
            counted = len(samples) == 1 or any(sample.progress for sample in samples)
            samples.append(await self._sample(models, timeout_s if counted else 0))
        self._samples = samples
        return self._learn(usage.serves_others(samples, engine_answers=engine_answers))

    def began_earlier(self, activity: Activity, due_at: float) -> bool | None:
        """Whether the work that `serves_others` just saw began by `due_at`. None if unknown."""
        self._usage, earlier = usage.began_earlier(
            self._usage, self._samples, activity.signs, due_at
        )
        return earlier

    async def new_requests(self) -> int | None:
        """How many others have sent since the last call. None if nobody is seen being served."""
        earlier, self._last_survey = self._last_survey, await self._sample([], 0)
        return requests_between(earlier, self._last_survey)

    def discount_own_work(self) -> None:
        """Call after a probe, so that its CPU time does not pass for a user's."""
        self._last_survey = self._last_survey and replace(self._last_survey, cpu_s=None)

    # Whether the unit's CPU time tracks the server's work. The server may run outside the unit.

    @property
    def cpu_tracks_work(self) -> bool:
        return Signal.CPU in self._seen_moving

    async def cpu(self, model: str = SERVER) -> WorkSample:
        return WorkSample(at=time.monotonic(), cpu_s=await self._host.cpu_s(model))

    async def cpu_before_probe(self, model: str) -> WorkSample | None:
        """The CPU time, if this probe is to test whether it tracks the server's work."""
        if self.cpu_tracks_work:
            return None
        self._cpu_tests += 1
        if self._cpu_tests > CPU_TESTS_EAGER and self._cpu_tests % CPU_TEST_EVERY:
            return None
        return await self.cpu(model)

    async def cpu_after_probe(self, model: str, before: WorkSample | None) -> None:
        if before and cpu_moved([before, await self.cpu(model)]):
            self._seen_moving.add(Signal.CPU)

    async def works_for_probes(self) -> bool:
        """Whether the unit's CPU time has moved with a probe, and has also been seen to rest."""
        if self.cpu_tracks_work and not self._cpu_rests:
            await asyncio.sleep(USAGE_PERIOD_S)  # threads spin on for a moment
            before = await self.cpu()
            await asyncio.sleep(USAGE_PERIOD_S)
            self._cpu_rests = not cpu_moved([before, await self.cpu()])
        return self.cpu_tracks_work and self._cpu_rests

    def forget_unit(self) -> None:
        """Call when the target gets another unit."""
        self._seen_moving, self._cpu_tests, self._cpu_rests = set(), 0, False

    def _learn(self, activity: Activity) -> Activity:
        if activity.signs in COMPUTING:
            self._seen_moving.update(activity.signals)
        return activity

    # Reading the signals.

    async def _sample(self, models: Sequence[Model], timeout_s: float) -> WorkSample:
        began = time.monotonic()
        host, model = self._host, _only(models)
        cpu_s, wait_s, flows = await asyncio.gather(
            host.cpu_s(model), host.cpu_wait_s(model), host.flows()
        )
        asked = time.monotonic()
        progress = await self._counters(models, timeout_s)
        return WorkSample(
            at=began,
            progress=progress,
            progress_took_s=time.monotonic() - asked,
            cpu_s=cpu_s,
            cpu_wait_s=wait_s,
            flows=flows,
            relayed=self._proxied.relayed([each.name for each in models], began),
        )

    async def _counters(self, models: Sequence[Model], timeout_s: float) -> Progress | None:
        """The counters of all `models` together, or None if any model's cannot be read."""
        if not (self.server and models and timeout_s):
            return None
        each = await asyncio.gather(*(self.server.progress(model, timeout_s) for model in models))
        read = {model.name: found for model, found in zip(models, each, strict=True) if found}
        return sum_progress(read) if len(read) == len(models) else None


def patience(target: Target) -> Patience:
    return Patience(target.turn_wait, target.busy_limit)


def _only(models: Sequence[Model]) -> str:
    return models[0].name if len(models) == 1 else SERVER
