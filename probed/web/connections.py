"""Bounds on clients.

At a bound it is the stalest or greediest client that goes, never the newcomer, so that no number of
slow clients can lock out a good one.
"""

import asyncio
from collections import OrderedDict
from typing import cast

CONNECTIONS_MAX = 256
PATIENCE_S = 15.0  # to send a request, to take an answer, or to sit idle
UNANSWERED_MAX_BYTES = 16 << 20  # of requests not yet answered, over all clients
# Every client may be read from before a dropped one is freed, and asyncio would read 256 KiB.
READ_MAX_BYTES = 16 << 10


class Connections:
    def __init__(self) -> None:
        self.buffer = bytearray(READ_MAX_BYTES)  # each read is copied out before the next
        self._deadlines: OrderedDict[asyncio.Transport, float] = OrderedDict()  # soonest first
        self._unanswered: dict[asyncio.Transport, int] = {}
        self._unanswered_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, transport: asyncio.Transport) -> None:
        if len(self._deadlines) >= CONNECTIONS_MAX:
            self._drop(next(iter(self._deadlines)))
        self._deadlines[transport] = 0
        self.extend(transport)
        if self._timer is None:
            self._drop_overdue()

    def extend(self, transport: asyncio.Transport) -> None:
        """Only a whole request head or an answer earns more time. Dripping bytes do not."""
        if transport in self._deadlines:
            self._deadlines[transport] = asyncio.get_running_loop().time() + PATIENCE_S
            self._deadlines.move_to_end(transport)

    def received(self, transport: asyncio.Transport, size: int) -> None:
        self._unanswered[transport] = self._unanswered.get(transport, 0) + size
        self._unanswered_bytes += size
        while self._unanswered_bytes > UNANSWERED_MAX_BYTES:
            self._drop(max(self._unanswered, key=self._unanswered.__getitem__))

    def answered(self, transport: asyncio.Transport) -> None:
        self._unanswered_bytes -= self._unanswered.pop(transport, 0)
        self.extend(transport)

    def forget(self, transport: asyncio.Transport) -> None:
        self._deadlines.pop(transport, None)
        self._unanswered_bytes -= self._unanswered.pop(transport, 0)

    def close(self) -> None:
        for transport in list(self._deadlines):
            self._drop(transport)
        if self._timer:
            self._timer.cancel()

    def _drop(self, transport: asyncio.Transport) -> None:
        self.forget(transport)
        transport.abort()  # close() would wait for a client that never reads

    def _drop_overdue(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = None
        for transport, deadline in list(self._deadlines.items()):
            if deadline > loop.time():
                self._timer = loop.call_at(deadline, self._drop_overdue)
                return
            self._drop(transport)


class Counted(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp's protocol, and keeps `Connections` informed."""

    def __init__(self, inner: asyncio.Protocol, connections: Connections) -> None:
        self._inner = inner
        self._connections = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self._transport)
        self._inner.connection_made(transport)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._connections.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._connections.received(self._transport, nbytes)
        self._inner.data_received(bytes(self._connections.buffer[:nbytes]))

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.forget(self._transport)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
