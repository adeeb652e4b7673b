"""One request to a model. While others are served, it keeps its place in the server's queue."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from probed.config import Target
from probed.model.causes import Cause, Fault
from probed.model.probes import Signs
from probed.model.servers import Model
from probed.probe.assess import ProbeAssessment
from probed.probe.models import ModelState
from probed.probe.progress import ProgressMonitor, Sampler
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server
from probed.tasks import Tasks
from probed.text import duration
from probed.transport import LocalError

_OTHERS_ARE_SERVED = {Signs.COUNTERS, Signs.INDIRECT, Signs.CONNECTED}
_WORKS = {Signs.COUNTERS, Signs.INDIRECT, Signs.BATCH}
LISTED_POLL_S, UNLISTED_POLL_S = 5.0, 0.5
DEEP_MAX_S = 300.0  # for one request of a deep probe, unless `timeout` is longer


class SwappedOut(Exception):
    """Another model took the place of the one that a waiting request is for."""


class ModelRequest:
    """It outlives a round, so that each `timeout` of its wait is judged and told."""

    def __init__(
        self, progress: ProgressMonitor, state: ModelState, model: Model, target: Target
    ) -> None:
        self._progress, self._state, self._model, self._target = progress, state, model, target
        self._news = asyncio.Event()  # it has ended, or has waited for another `timeout`
        self._began = time.monotonic()
        self._ended_at: float | None = None
        self._swapped_out = False
        self._tasks = Tasks()

    def send(self, server: Server, ask: Ask, *, kind: ProbeKind, keep_place: bool) -> None:
        self._task = self._tasks.start(self._run(server, ask, kind, keep_place))

    def leave_on_swap(self, server: Server, held: Collection[str]) -> None:
        """Left in the queue, it would load its model again, and that would pass for a reload."""
        watch = self._tasks.start(self._watch_for_swap(server, held))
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
        self._news.clear()
        try:
            if self.waiting:
                await self._news.wait()
        except asyncio.CancelledError:
            self.hang_up()
            raise
        if self._swapped_out:
            raise SwappedOut
        if self.waiting:
            waited_s = time.monotonic() - self._began
            fault = Fault(
                Cause.TIMEOUT, f"no token in {duration(waited_s)}, and still in the queue"
            )
            return ProbeReply(request={}, total_s=waited_s, fault=fault)
        if isinstance(outcome := self._task.result(), Exception):
            raise outcome
        return outcome

    async def _watch_for_swap(self, server: Server, held: Collection[str]) -> None:
        names = set(held)
        while self._model.name in names or names <= set(held):
            listed = self._model.name in names
            held = names if listed else held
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
        except Exception as error:  # probed's own, for the round to tell
            return error
        finally:
            self._ended_at = time.monotonic()
            self._news.set()

    async def _exchange(
        self, server: Server, ask: Ask, kind: ProbeKind, keep_place: bool
    ) -> ProbeReply:
        progress, model, target = self._progress, self._model, self._target
        # Hanging up would abort a load, so that gets as long as any other.
        timeout_s = max(target.timeout, target.grace) if ask.may_load else target.timeout
        proof = await progress.begin_proof(model.name)
        async with progress.watching(self._state, [model], timeout_s) as sampler:
            if keep_place or ask.deep:
                overtime = self._deep_overtime if ask.deep else self._overtime
                ask = replace(ask, overtime=lambda: overtime(sampler))
            reply = await server.send(kind, model, ask, timeout_s, sampler.token)
        ending = ProbeAssessment(reply, reply.fault.cause if reply.fault else None)
        if ending.silent or ending.cut_off:
            await progress.unanswered(self._state, sampler, [model], ending)
        else:
            await progress.end_proof(model.name, proof)
        return reply

    def _deep_overtime(self, sampler: Sampler) -> float:
        target, now = self._target, time.monotonic()
        signs = self._progress.judge_silence(self._state, sampler).signs
        works = now - sampler.token_at < target.timeout / 2 or signs in _WORKS
        sampler.begin_anew()
        return min(target.timeout, max(self._began + DEEP_MAX_S - now, 0)) if works else 0

    def _overtime(self, sampler: Sampler) -> float:
        target, now = self._target, time.monotonic()
        if (first := sampler.first_token_at) is not None:
            # A reply that began late, after a wait in the queue, gets its whole time.
            return first + target.timeout - now if first - self._began > target.timeout / 2 else 0
        signs = self._progress.judge_silence(self._state, sampler).signs
        limit_s = target.busy_limit if signs in _OTHERS_ARE_SERVED else 0
        if now - self._began >= (target.turn_wait if signs is Signs.BATCH else limit_s):
            return 0
        sampler.begin_anew()
        self._news.set()
        return target.timeout
