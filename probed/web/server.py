"""The listener: connection limits, access checks, and errors as HTTP responses."""

import asyncio
import errno
import ipaddress
import logging
from collections import OrderedDict
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from probed.config.settings import Address
from probed.text import quote, redact
from probed.web.access import Access, Permission
from probed.web.backend import Backend, Declined, Rejected, UnknownTarget
from probed.web.bodies import json_response
from probed.web.routes import Route, Routes

log = logging.getLogger(__name__)

SHUTDOWN_S = 0.5
BACKLOG = 2048  # a client that finds the kernel's queue full waits a second to try again
CONNECTIONS_MAX = 256
STALL_TIMEOUT_S = 15.0  # to send a request, to take an answer, or to sit idle
UNANSWERED_MAX_BYTES = 16 << 20  # of requests not yet answered, over all clients
# All clients may be read once before a dropped one is freed, so asyncio's 256 KiB is too much.
READ_MAX_BYTES = 16 << 10

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "probed",
    "X-Content-Type-Options": "nosniff",
}
_FIXES = {
    errno.EADDRINUSE: "the port is in use. Is another probed running? Stop it, or change `listen`",
    errno.EACCES: "permission denied. Give `listen` a port above 1023",
}


class ListenError(Exception):
    """probed cannot listen. The message says what to do."""


class WebServer:
    def __init__(self, backend: Backend, listen: Address, token: str) -> None:
        self.port = listen.port  # the real one once started, where `listen` says 0
        self._listen = listen
        self._token = token
        self._connections = Connections()
        self._listener: asyncio.Server | None = None

        app = web.Application(middlewares=[self._handle])
        app.on_response_prepare.append(_add_headers)
        for method, path, need, route in Routes(backend).table():
            handler = self._with_access_check(need, route)
            if method == "GET":
                app.router.add_get(path, handler)
            else:
                app.router.add_route(method, path, handler)
        self._runner = web.AppRunner(
            app,
            access_log=None,
            # aiohttp logs a traceback for each malformed request, which would flood the journal.
            logger=logging.Logger("aiohttp.server", logging.CRITICAL),
            auto_decompress=False,
            shutdown_timeout=SHUTDOWN_S,
        )

    async def start(self) -> None:
        await self._runner.setup()
        protocol = self._runner.server
        assert protocol is not None
        host = self._listen.host
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                lambda: _TrackedProtocol(protocol(), self._connections),
                host,
                self.port,
                start_serving=False,
            )
            bound = [sock.getsockname() for sock in self._listener.sockets]
            loopback = all(ipaddress.ip_address(address[0]).is_loopback for address in bound)
            self._access = Access(self._token, host, loopback)
            await self._listener.start_serving()
            for sock in self._listener.sockets:
                # Not asyncio's `backlog`, which is also how many it accepts without yielding.
                with sock.dup() as same:
                    same.listen(BACKLOG)
        except (OSError, UnicodeError) as error:
            await self.close()
            fix = _FIXES.get(getattr(error, "errno", 0))
            fix = fix or f"{error}. Give `listen` an address of this machine"
            raise ListenError(f"cannot listen on {host}:{self.port}: {fix}") from None
        self.port = bound[0][1]

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        await self._runner.cleanup()
        self._connections.close()

    def _with_access_check(self, need: Permission, route: Route) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            return await route(request, self._access.authorize(need, request.headers))

        return handler

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        transport = request.transport
        if transport is None:
            return web.Response(status=408)  # the client has gone
        self._connections.extend(transport)
        try:
            return await handler(request)
        except ConnectionError:
            return web.Response(status=408)
        except Exception as error:
            return _error_response(request, error)
        finally:
            self._connections.answered(transport)


def _error_response(request: web.Request, error: Exception) -> web.Response:
    headers = {}
    match error:
        case Rejected():
            status, message = error.status, str(error)
            if error.retry_after_s:
                headers["Retry-After"] = str(error.retry_after_s)
        case UnknownTarget():
            name = request.match_info.get("name") or request.query.get("target", "")
            status, message = 404, f"unknown target {quote(name)}"
        case Declined():
            status, message = 409, redact(str(error))
        case web.HTTPMethodNotAllowed():
            headers["Allow"] = ", ".join(sorted(error.allowed_methods))
            status, message = 405, f"this route takes {headers['Allow']}"
        case web.HTTPNotFound():
            status, message = 404, f"no such route: {quote(request.path)}"
        case _:
            log.error("bug in probed, answering %s", quote(request.path), exc_info=error)
            status, message = 500, "a bug in probed; its log has the details"
    if status == 401:
        headers["WWW-Authenticate"] = 'Bearer realm="probed"'
    response = json_response({"error": message}, status)
    response.headers.update(headers)
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class Connections:
    """Limits on the number of clients, their time and their buffered bytes.

    At a limit the stalest or greediest client is dropped, never the newcomer, so that no number of
    slow clients can lock out a good one.
    """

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
        """Reset the deadline, after a whole request head or a response. Mere bytes do not count."""
        if transport in self._deadlines:
            self._deadlines[transport] = asyncio.get_running_loop().time() + STALL_TIMEOUT_S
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


class _TrackedProtocol(asyncio.BufferedProtocol):
    """Wraps aiohttp's protocol, to report each connection and read to `Connections`."""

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
