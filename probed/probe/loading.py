"""`keep_loaded`: a request that loads a model, and outlives the round that began it."""

import asyncio
import time
from dataclasses import replace

from probed.config import Target
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.model.servers import Model
from probed.model.units import GRACE_STRETCH
from probed.probe.followups.options import RequestOptions
from probed.probe.followups.sequence import PASSAGES
from probed.servers.base import ProbeKind, ProbeReply, Server
from probed.tasks import Tasks
from probed.text import duration


class ModelLoader:
    """Hanging up aborts a load, and waiting for it would keep every verdict back."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._request: asyncio.Task[ProbeReply] | None = None
        self._began = 0.0

    @property
    def under_way(self) -> bool:
        """Or ended, and not yet heard of."""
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
