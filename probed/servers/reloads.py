"""Whether a request made Ollama reload a model. Its load options cannot be read beforehand."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from probed.model.causes import Cause
from probed.model.servers import Model
from probed.servers.base import ProbeReply

POLL_MIN_S = 0.1
POLL_MAX_S = 0.5
POLL_QUEUED_S = 10.0  # past its time limit, a request may wait in a queue for half an hour
LONG_LOAD_S = 1.0
OVERHEAD_TIMES = 4  # a reload takes this much longer than reading the model's metadata


class ListingWatch:
    """Reads the names of the loaded models while one request waits for its first token."""

    def __init__(
        self, name: str, read: Callable[[], Awaitable[set[str] | None]], timeout_s: float
    ) -> None:
        self._overtime_at = time.monotonic() + timeout_s
        self.vanished = False
        self._name, self._read = name, read
        self._task = asyncio.create_task(self._poll())

    def stop(self) -> None:
        if not self._task.cancel() and not self._task.cancelled():
            self._task.result()  # it ended early, which only a bug can make it do

    async def _poll(self) -> None:
        wait_s = POLL_MIN_S
        while True:
            await asyncio.sleep(wait_s)
            queued = time.monotonic() > self._overtime_at
            wait_s = min(1.25 * wait_s, POLL_QUEUED_S if queued else POLL_MAX_S)
            if (names := await self._read()) is not None:
                self.vanished |= self._name not in names


@dataclass(slots=True)
class _Trace:
    before: str | None  # the use mark before probed's request
    after: str | None = None


class OwnUse:
    """Which models nobody has used since probed did. They still have probed's load options."""

    def __init__(self) -> None:
        self._traces: dict[str, _Trace] = {}

    def __contains__(self, name: str) -> bool:
        trace = self._traces.get(name)
        return trace is not None and trace.after not in {None, trace.before}

    def asked(self, model: Model) -> None:
        self._traces[model.name] = _Trace(model.use_mark)

    def update(self, held: Iterable[Model]) -> None:
        traces = {}
        for model in held:
            if trace := self._traces.get(model.name):
                if trace.after in {None, trace.before}:
                    trace.after = model.use_mark
                if trace.after == model.use_mark:
                    traces[model.name] = trace
        self._traces = traces


def waited_for_load(reply: ProbeReply) -> bool:
    """Of a request whose model vanished. A crash takes it off the list too."""
    if reply.load_s is not None:
        return reply.load_s >= POLL_MIN_S
    # A large model may take longer to load than the probe waits.
    return reply.first_token_s is not None or bool(
        reply.fault and reply.fault.cause is Cause.TIMEOUT
    )
