"""Requests that can outlive a round: a probe in the server's queue, and a model's load."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from math import inf

from probed.activity.deadlines import deadlines
from probed.activity.signs import TOKENS_MOVED, Signal
from probed.config import Target
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.probes import Signs
from probed.model.servers import Model
from probed.model.units import GRACE_STRETCH
from probed.probe.assess import ProbeAssessment
from probed.probe.followups.options import RequestOptions
from probed.probe.followups.sequence import PASSAGES
from probed.probe.models import ModelState
from probed.probe.progress import ProgressMonitor, Sampler, patience
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server
from probed.tasks import Tasks
from probed.text import duration
from probed.transport import LocalError

_WORKS = {Signs.COUNTERS, Signs.INDIRECT, Signs.SPINS, Signs.BATCH}
_OTHERS_SERVED = {Signs.COUNTERS, Signs.INDIRECT, Signs.CONNECTED}
LISTED_POLL_S, UNLISTED_POLL_S = 5.0, 0.5
DEEP_MAX_S = 300.0  # for one request of a deep probe, unless `timeout` is longer


class SwappedOut(Exception):
    """Another model took the place of the one that a waiting request is for."""


class ModelRequest:
    """One request to a model. While others are served, it keeps its place in the server's queue.

    Some servers cancel or wedge a user's request when another client hangs up.

    After each `timeout` of waiting, the round ends with a result, and the next takes it up again.
    """

    def __init__(
        self, progress: ProgressMonitor, state: ModelState, model: Model, target: Target
    ) -> None:
        self._progress, self._state, self._model, self._target = progress, state, model, target
        self._update = asyncio.Event()  # it has ended, or has waited for another `timeout`
        self._began = self._moved_up_at = time.monotonic()
        self._first_token_s: float | None = None  # as of the latest `timeout`
        self._ended_at: float | None = None
        self._swapped_out = False
        self._tasks = Tasks()

    def send(self, server: Server, ask: Ask, *, kind: ProbeKind, keep_place: bool) -> None:
        self._task = self._tasks.start(self._run(server, ask, kind, keep_place))

    def leave_on_swap(self, server: Server, loaded: Collection[str]) -> None:
        """Hang up if its model is swapped out: served later, it would load that model again."""
        watch = self._tasks.start(self._watch_for_swap(server, loaded))
        self._task.add_done_callback(lambda _: watch.cancel())

    @property
    def waiting(self) -> bool:
        return not self._task.done()

    @property
    def stale(self) -> bool:
        """Whether it ended so long ago that its reply says nothing about now."""
        return time.monotonic() - (self._ended_at or time.monotonic()) > self._target.timeout

    def hang_up(self) -> None:
        self._tasks.cancel()

    async def reply(self) -> ProbeReply:
        """Its reply or, while it keeps its place, a time-out."""
        self._update.clear()
        try:
            if self.waiting:
                await self._update.wait()
        except asyncio.CancelledError:
            self.hang_up()
            raise
        if self._swapped_out:
            raise SwappedOut
        if self.waiting:
            waited_s = time.monotonic() - self._began
            detail = f"no token in {duration(waited_s)}, and still in the queue"
            if self._first_token_s is not None:
                detail = f"the reply is not finished after {duration(waited_s)}"
            fault = Fault(Cause.TIMEOUT, detail)
            return ProbeReply(
                request={}, total_s=waited_s, fault=fault, first_token_s=self._first_token_s
            )
        if isinstance(outcome := self._task.result(), Exception):
            raise outcome
        return outcome

    async def _watch_for_swap(self, server: Server, loaded: Collection[str]) -> None:
        names = set(loaded)
        while self._model.name in names or names <= set(loaded):
            listed = self._model.name in names
            loaded = names if listed else loaded
            await asyncio.sleep(LISTED_POLL_S if listed else UNLISTED_POLL_S)
            with suppress(Fault, LocalError):  # the request itself shows those
                names = {model.name for model in (await server.survey(self._target.timeout)).models}
        self._swapped_out = True
        self.hang_up()

    async def _run(
        self, server: Server, ask: Ask, kind: ProbeKind, keep_place: bool
    ) -> ProbeReply | Exception:
        try:
            return await self._exchange(server, ask, kind, keep_place)
        except Exception as error:  # probed's own fault, which the round reports
            return error
        finally:
            self._ended_at = time.monotonic()
            self._update.set()

    async def _exchange(
        self, server: Server, ask: Ask, kind: ProbeKind, keep_place: bool
    ) -> ProbeReply:
        progress, model, target = self._progress, self._model, self._target
        # Hanging up would abort a load, so that gets as long as any other.
        timeout_s = max(target.timeout, target.grace) if ask.may_load else target.timeout
        cpu = await progress.cpu_before_probe(model.name)
        async with progress.watching(self._state, [model], timeout_s) as sampler:
            if ask.deep:
                ask = replace(ask, overtime=lambda: self._deep_overtime(sampler))
            elif not ask.may_load:
                ask = replace(ask, overtime=lambda: self._overtime(sampler, keep_place))
            reply = await server.send(kind, model, ask, timeout_s, sampler.token)
        ending = ProbeAssessment(reply, reply.fault.cause if reply.fault else None)
        if ending.silent or ending.cut_off:
            await progress.unanswered(self._state, sampler, [model], ending)
        else:
            await progress.cpu_after_probe(model.name, cpu)
        return reply

    def _deep_overtime(self, sampler: Sampler) -> float:
        """A deep probe is long, so it may go on for as long as the server works."""
        target, now = self._target, time.monotonic()
        signs = self._progress.judge_silence(self._state, sampler).signs
        works = now - sampler.token_at < target.timeout / 2 or signs in _WORKS
        sampler.begin_anew()
        return min(target.timeout, max(self._began + DEEP_MAX_S - now, 0)) if works else 0

    def _overtime(self, sampler: Sampler, keep_place: bool) -> float:
        """How much longer to wait, now that `timeout` has passed."""
        target, now, first = self._target, time.monotonic(), sampler.first_token_at
        # A reply that began late, after a wait in the queue, gets its whole time.
        late = first is not None and first - self._began > target.timeout / 2
        if first is not None and late and now < first + target.timeout:
            return first + target.timeout - now
        patience_s = self._patience_s(sampler, keep_place)
        # Where the next round cannot take it up, this one has to wait.
        if now - self._moved_up_at >= min(patience_s, inf if keep_place else target.turn_wait):
            return 0
        sampler.begin_anew()
        if keep_place:
            self._first_token_s = first and first - self._began
            self._update.set()
        return target.timeout

    def _patience_s(self, sampler: Sampler, keep_place: bool) -> float:
        """For how long it may wait in all, by the latest signs of work."""
        target, now = self._target, time.monotonic()
        if now - sampler.token_at < target.timeout / 2:
            self._state.silence = TOKENS_MOVED
            return target.busy_limit if sampler.latest and sampler.latest.shows_others else 0
        activity = self._progress.judge_silence(self._state, sampler)
        if keep_place and Signal.QUEUE in activity.signals:
            self._moved_up_at = now  # to ask anew would be to go to the back
        if sampler.first_token_at is not None and not activity.serving:
            return 0
        if not keep_place and activity.signs not in _OTHERS_SERVED:
            return 0
        return deadlines(activity.signs, patience(target)).leave_queue


class ModelLoader:
    """Loads a model for `keep_loaded`, in the background.

    Hanging up would abort the load, and waiting for it would keep every verdict back.
    """

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._request: asyncio.Task[ProbeReply] | None = None
        self._began = 0.0

    @property
    def under_way(self) -> bool:
        """Whether a load has begun whose `outcome` has not been read."""
        return self._request is not None

    def begin(
        self, server: Server, model: Model, kind: ProbeKind, options: Json, target: Target
    ) -> None:
        plain = RequestOptions().plain().ask(target, target.prompt)
        ask = replace(plain, max_tokens=1, passages=PASSAGES, load_options=options, may_load=True)
        limit_s = target.timeout + GRACE_STRETCH * target.grace
        self._request = self._tasks.start(server.send(kind, model, ask, limit_s))
        self._began = time.monotonic()

    async def outcome(self, wait_s: float) -> Fault | None:
        """Why the request has failed, or `loading` while it lasts."""
        assert self._request
        await asyncio.wait([request := self._request], timeout=wait_s)
        if not request.done():
            waited = duration(time.monotonic() - self._began)
            return Fault(Cause.LOADING, f"probed has been loading the model for {waited}")
        self._request = None
        fault = request.result().fault
        return fault and Fault(fault.cause, f"the model could not be loaded: {fault.detail}")

    def hang_up(self) -> None:
        self._tasks.cancel()
        self._request = None


class OpenRequests:
    """All that a prober has under way in one run of the server. A new run replaces it."""

    def __init__(self, run_id: str = "") -> None:
        self.run_id = run_id
        self.queued: dict[str, ModelRequest] = {}  # probes that keep their place, by model
        self.loader = ModelLoader()

    def leave_queue(self, *, but: Collection[str] = ()) -> None:
        for name in self.queued.keys() - set(but):
            self.queued.pop(name).hang_up()

    def hang_up(self) -> None:
        self.loader.hang_up()
        self.leave_queue()
