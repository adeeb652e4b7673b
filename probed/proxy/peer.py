"""One TCP connection of the proxy, with back-pressure and time limits."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

BUFFER_BYTES = 32 << 10  # in each direction, beyond which the other side waits
LINGER_S = 2.0

_read_buffer = memoryview(bytearray(BUFFER_BYTES))  # shared: each read is copied out at once


class Peer(asyncio.BufferedProtocol):
    """One connection. Unlike asyncio's streams, it notices a hang-up while nobody is reading."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()  # the other side sent EOF
        self.was_reset = False
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._received = b""
        self._paused = False
        self._reader: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._shortcut: Callable[[bytes], bool] | None = None
        self._deadline = self._timeout_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def writable(self) -> bool:
        """Whether `write` may be called: the connection is open, and its other side keeps up."""
        return not (self._writable or self._transport.is_closing())

    async def read(
        self, timeout_s: float, shortcut: Callable[[bytes], bool] | None = None
    ) -> bytes:
        """Return the next bytes, or none at the end. Raises TimeoutError after that long a silence.

        Bytes that arrive during the wait are first offered to `shortcut`. If it takes them, by
        returning True, the wait goes on. That saves waking a task for each token of a stream.
        """
        if not self._received and not self.ended.done():
            self._shortcut, self._timeout_s = shortcut, timeout_s
            self._deadline = self._loop.time() + timeout_s
            # One timer serves many reads, since a timer for each would cost more than the read.
            if self._timer is None or self._deadline < self._timer.when():
                self._set_timer()
            self._reader = self._loop.create_future()
            try:
                await self._reader
            finally:
                self._shortcut = None
        data, self._received = self._received, b""
        if self._paused:
            self._paused = False
            self._transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        self._received = data + self._received

    def write(self, data: bytes) -> None:
        self._transport.write(data)

    async def send(self, data: bytes, timeout_s: float) -> None:
        """Raises ConnectionError, also if the other side reads nothing for `timeout_s`."""
        if self._transport.is_closing():
            raise ConnectionResetError
        self.write(data)
        if self._writable:
            done, _ = await asyncio.wait([self._writable], timeout=timeout_s)
            if not done:
                self.abort()
                raise ConnectionAbortedError

    def end_sending(self) -> None:
        """Half-close the connection. TLS cannot do that, so there it is closed."""
        if self._transport.can_write_eof():
            with suppress(OSError):
                self._transport.write_eof()
        else:
            self._transport.close()

    async def finish(self, flush_s: float) -> None:
        """Close gracefully. Closing with input unread would send a reset, and lose the reply."""
        self.end_sending()
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while await self.read(LINGER_S):
                    pass
        self._transport.close()
        await asyncio.wait([self.closed], timeout=flush_s)

    def drop(self, last_bytes: bytes) -> None:
        """Close at once, with whatever of these bytes the kernel takes."""
        if not self._transport.is_closing():
            with suppress(RuntimeError):  # already half-closed
                self._transport.write(last_bytes)
        self.abort()

    def reset_on_close(self, reset: bool) -> None:
        """Have any close, even by the proxy's crash, reach the other side as an error."""
        with suppress(OSError):
            if sock := self._transport.get_extra_info("socket"):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = _read_buffer[:nbytes].tobytes()
        if self._took_shortcut(data):
            return
        self._received += data
        if len(self._received) >= BUFFER_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        _resolve(self._reader)

    def eof_received(self) -> bool:
        _resolve(self.ended, self._reader)
        return self._transport.can_write_eof()  # stay open, as the other side may still read

    def connection_lost(self, exc: Exception | None) -> None:
        self.was_reset = exc is not None
        _resolve(self.ended, self.closed, self._reader, self._writable)
        if self._timer:
            self._timer.cancel()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        _resolve(self._writable)
        self._writable = None

    def _took_shortcut(self, data: bytes) -> bool:
        # Once the reader has been woken, later bytes must queue behind those that woke it.
        if not (self._shortcut and self._reader) or self._reader.done():
            return False
        self._deadline = self._loop.time() + self._timeout_s
        try:
            return self._shortcut(data)
        except Exception as error:  # for the reader, or asyncio would make it look like a hang-up
            self._reader.set_exception(error)
            return True

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(self._deadline, self._on_timer, self._deadline)

    def _on_timer(self, set_for: float) -> None:
        self._timer = None
        if self._reader and not self._reader.done():
            if self._deadline > set_for:
                self._set_timer()
            else:
                self._reader.set_exception(TimeoutError())


async def pipe(source: Peer, sink: Peer, silence_s: float) -> None:
    """Pass bytes on unread, until the source ends or either side fails."""
    try:
        while data := await source.read(silence_s):
            await sink.send(data, silence_s)
    except (ConnectionError, TimeoutError):
        source.abort()
    sink.end_sending()


def _resolve(*futures: asyncio.Future[None] | None) -> None:
    for future in futures:
        if future and not future.done():
            future.set_result(None)
