"""Looks out for users while an optional request runs, and hangs up when one arrives."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from probed.activity.arrivals import SAMPLES_NEEDED, shows_user
from probed.activity.samples import HostSignals, WorkSample, awaits_reply
from probed.model.servers import Model
from probed.probe.followups.options import GaveWay
from probed.servers.base import ProbeReply, Server

ANNOUNCED_PERIOD_S = 0.1
CONNECTIONS_PERIOD_S = 0.25
COUNTERS_PERIOD_S = 0.5
COUNTERS_WAIT_S = 30.0  # some engines serve them only between two batches


class Lookout:
    """Serves one probe of one model. `announced`: the proxy or a lease shows a user just now."""

    def __init__(
        self, announced: Callable[[], bool], host: HostSignals, server: Server, model: Model
    ) -> None:
        self._announced, self._host, self._server, self._model = announced, host, server, model
        self._own = self._most_own = 0  # requests in flight, now and at any time
        self._watch: asyncio.Task[None] | None = None

    async def send(self, request: Callable[[], Coroutine[Any, Any, ProbeReply]]) -> ProbeReply:
        """Make the request, unless a user is there or arrives meanwhile. Raises GaveWay."""
        flows = await self._host.flows() or {}
        if self._announced() or any(map(awaits_reply, flows.values())):
            raise GaveWay
        if not self._server.can_hang_up(self._model):
            return await request()
        # Parallel requests share one watch.
        watch = self._watch = self._watch or asyncio.create_task(self._until_user())
        self._own += 1
        self._most_own = max(self._most_own, self._own)
        reply = asyncio.create_task(request())
        try:
            await asyncio.wait([reply, watch], return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                return reply.result()
            watch.result()  # raises if a bug has ended it
            raise GaveWay
        finally:
            reply.cancel()
            self._own -= 1
            if not self._own:
                watch.cancel()
                self._watch = None

    async def _until_user(self) -> None:
        """Each sign is watched apart, so that slow counters delay no other."""
        signs = [
            asyncio.create_task(self._until_announced()),
            asyncio.create_task(self._until_sampled(self._connections, CONNECTIONS_PERIOD_S)),
            asyncio.create_task(self._until_sampled(self._counters, COUNTERS_PERIOD_S, late=True)),
        ]
        try:
            done, _ = await asyncio.wait(signs, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for sign in signs:
                sign.cancel()

    async def _until_announced(self) -> None:
        while not self._announced():
            await asyncio.sleep(ANNOUNCED_PERIOD_S)

    async def _until_sampled(
        self, take: Callable[[], Awaitable[WorkSample]], period_s: float, *, late: bool = False
    ) -> None:
        """`late`: the first sample is not needed for comparison, so a quick reply costs none."""
        first = WorkSample(at=time.monotonic()) if late else await take()
        samples = deque([first], maxlen=SAMPLES_NEEDED)
        while not shows_user(list(samples), self._most_own):
            await asyncio.sleep(period_s)
            samples.append(await take())

    async def _connections(self) -> WorkSample:
        return WorkSample(at=time.monotonic(), flows=await self._host.flows())

    async def _counters(self) -> WorkSample:
        progress = await self._server.progress(self._model, COUNTERS_WAIT_S)
        return WorkSample(at=time.monotonic(), progress=progress)
