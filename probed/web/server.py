"""The listener: every request passes the bounds and the access rules on its way to a route."""

import asyncio
import errno
import ipaddress
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from probed.config.settings import Address
from probed.text import quote, redact
from probed.web.access import Access, Permission
from probed.web.answers import json_answer
from probed.web.backend import Backend, Declined, Refused, UnknownTarget
from probed.web.connections import Connections, Counted
from probed.web.errors import Rejected
from probed.web.routes import Route, Routes

log = logging.getLogger(__name__)

SHUTDOWN_S = 0.5
BACKLOG = 2048  # a client that finds the kernel's queue full waits a second to try again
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
    """The message says what to do."""


class WebServer:
    def __init__(self, backend: Backend, listen: Address, token: str) -> None:
        self.port = listen.port  # the real one once started, where `listen` says 0
        self._listen = listen
        self._token = token
        self._connections = Connections()
        self._listener: asyncio.Server | None = None

        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(_add_headers)
        for method, path, need, route in Routes(backend).table():
            handler = self._admitting(need, route)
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
                lambda: Counted(protocol(), self._connections), host, self.port, start_serving=False
            )
            bound = [sock.getsockname() for sock in self._listener.sockets]
            loopback = all(ipaddress.ip_address(address[0]).is_loopback for address in bound)
            self._access = Access(self._token, host, loopback)
            await self._listener.start_serving()
            for sock in self._listener.sockets:
                # Not through asyncio, whose `backlog` is also how many it accepts without a pause.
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

    def _admitting(self, need: Permission, route: Route) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            return await route(request, self._access.admit(need, request.headers))

        return handler

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        transport = request.transport
        if transport is None:
            return web.Response(status=408)  # the client has gone
        self._connections.extend(transport)
        try:
            return await handler(request)
        except ConnectionError:
            return web.Response(status=408)
        except Exception as error:
            return _refusal(request, error)
        finally:
            self._connections.answered(transport)


def _refusal(request: web.Request, error: Exception) -> web.Response:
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
        case Refused():
            status, message = 429, str(error)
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
    response = json_answer({"error": message}, status)
    response.headers.update(headers)
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
