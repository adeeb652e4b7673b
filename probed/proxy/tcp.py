"""The proxy's TCP: connections with back-pressure and time limits, and the listening sockets."""

import asyncio
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Protocol, cast

from probed.config import Address

BUFFER_BYTES = 32 << 10  # in each direction, beyond which the other side waits
LINGER_S = 2.0
BACKLOG = 2048
ACCEPT_TURNS = 4  # of the event loop, from accept() until asyncio calls `connection_made`

_FIRST_PASSED_FD = 3
_BIND_FIXES = {
    errno.EADDRINUSE: "the port is in use. Move the server off it, or stop the other proxy",
    errno.EACCES: "permission denied. Use a port above 1023, or let `probed install` bind it",
}
_read_buffer = memoryview(bytearray(BUFFER_BYTES))  # shared: each read is copied out at once


class Peer(asyncio.BufferedProtocol):
    """One connection. Unlike asyncio's streams, it notices a hang-up while nobody is reading."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()  # the other side sent EOF
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._received = b""
        self._paused = False
        self._reader: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def read(self, timeout_s: float) -> bytes:
        """Return the next bytes, or none at the end. Raises TimeoutError."""
        if not self._received and not self.ended.done():
            self._deadline = self._loop.time() + timeout_s
            # One timer serves many reads, since a timer for each would cost more than the read.
            if self._timer is None or self._deadline < self._timer.when():
                self._set_timer()
            self._reader = self._loop.create_future()
            await self._reader
        data, self._received = self._received, b""
        if self._paused:
            self._paused = False
            self._transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        self._received = data + self._received

    async def send(self, data: bytes, timeout_s: float) -> None:
        """Raises ConnectionError, also if the other side reads nothing for `timeout_s`."""
        if self._transport.is_closing():
            raise ConnectionResetError
        self._transport.write(data)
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

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(BUFFER_BYTES)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._received += _read_buffer[:nbytes]
        if len(self._received) >= BUFFER_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        _resolve(self._reader)

    def eof_received(self) -> bool:
        _resolve(self.ended, self._reader)
        return self._transport.can_write_eof()  # stay open, as the other side may still read

    def connection_lost(self, exc: Exception | None) -> None:
        _resolve(self.ended, self.closed, self._reader, self._writable)
        if self._timer:
            self._timer.cancel()

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        _resolve(self._writable)
        self._writable = None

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


class ProxyNetwork(Protocol):
    """Where the proxy's connections come from."""

    socket_activated: bool  # systemd keeps the listening sockets open while the proxy restarts

    async def listen(self, address: Address, accept: Callable[[], Peer]) -> None:
        """Bind the address, but accept nothing yet. Raises BindError."""

    async def start_accepting(self) -> None: ...

    async def stop_listening(self, addresses: Iterable[Address]) -> None: ...

    async def connect(self, address: Address, tls: ssl.SSLContext | None) -> Peer:
        """Raises OSError."""


class BindError(Exception):
    """An address cannot be listened on. The message says what to do."""


class TcpNetwork:
    """Listens on the sockets that systemd passed, or else on sockets of its own."""

    def __init__(self, passed: Iterable[socket.socket] = ()) -> None:
        self._passed = list(passed)
        self._servers: dict[Address, list[asyncio.Server]] = {}
        self.socket_activated = bool(self._passed)

    async def listen(self, address: Address, accept: Callable[[], Peer]) -> None:
        loop = asyncio.get_running_loop()
        self._servers[address] = [
            await loop.create_server(accept, sock=sock, start_serving=False)
            for sock in _sockets_for(address, self._passed)
        ]

    async def start_accepting(self) -> None:
        for server in [each for servers in self._servers.values() for each in servers]:
            await server.start_serving()
            with server.sockets[0].dup() as same:
                # Not asyncio's `backlog`, which is also how many it accepts without a pause.
                same.listen(BACKLOG)
                # Connections inherit it. asyncio sets it only on sockets of its own making.
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def stop_listening(self, addresses: Iterable[Address]) -> None:
        servers = [each for address in addresses for each in self._servers.pop(address)]
        try:
            # asyncio drops a connection that it has just accepted if its server closes too soon.
            for server in servers:
                asyncio.get_running_loop().remove_reader(server.sockets[0])
            for _ in range(ACCEPT_TURNS):
                await asyncio.sleep(0)
        finally:
            for server in servers:
                server.close()

    async def connect(self, address: Address, tls: ssl.SSLContext | None) -> Peer:
        loop = asyncio.get_running_loop()
        _, peer = await loop.create_connection(Peer, address.host, address.port, ssl=tls)
        return peer


def passed_sockets() -> list[socket.socket]:
    """The listening sockets that systemd passed, as sd_listen_fds finds them."""
    count, owner = os.environ.pop("LISTEN_FDS", ""), os.environ.pop("LISTEN_PID", "")
    if not count.isdecimal() or owner != str(os.getpid()):
        return []
    try:
        passed = [socket.socket(fileno=_FIRST_PASSED_FD + n) for n in range(int(count))]
    except OSError as error:
        raise BindError(f"$LISTEN_FDS names no socket: {error.strerror}") from None
    for sock in passed:
        sock.set_inheritable(False)
    return [sock for sock in passed if sock.family in {socket.AF_INET, socket.AF_INET6}]


def _sockets_for(address: Address, passed: list[socket.socket]) -> list[socket.socket]:
    """Copies of the passed sockets that are bound to this address, or else new sockets."""
    made: list[socket.socket] = []
    try:
        places = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        hosts = {str(place[4][0]): place[0] for place in places}
        if ours := [sock.dup() for sock in passed if _is_at(sock, hosts, address.port)]:
            return ours
        for host, family in hosts.items():
            try:
                made.append(_bind(host, address.port, family))
            except OSError as error:
                # `localhost` also names ::1 on a machine that has no IPv6.
                absent = error.errno in {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}
                if not absent or family != socket.AF_INET6 or len(hosts) == 1:
                    raise
    except OSError as error:
        for sock in made:
            sock.close()
        fix = _BIND_FIXES.get(error.errno or 0, "give `proxy` an address of this machine")
        raise BindError(f"cannot listen on {address}: {fix}") from None
    return made


def _bind(host: str, port: int, family: socket.AddressFamily) -> socket.socket:
    both = host == "::" and socket.has_dualstack_ipv6()  # as systemd would
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)


def _is_at(sock: socket.socket, hosts: Container[str], port: int) -> bool:
    host, bound_port = sock.getsockname()[:2]
    return bound_port == port and (host in hosts or ipaddress.ip_address(host).is_unspecified)
