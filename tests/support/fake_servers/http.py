"""An HTTP server that is free to misbehave."""

import asyncio
import inspect
import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.ports import free_port


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict  # names in lower case
    json: Any
    at: float = field(default_factory=lambda: time.monotonic())  # the clock may be replaced

    @property
    def prompt(self):
        return self.json["messages"][-1]["content"]


@dataclass
class Response:
    """`body` is text, bytes, JSON, or an async iterator of chunks."""

    body: Any = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


async def forever(_request=None):
    await asyncio.Event().wait()


HANG = forever  # as a route


class HttpServer:
    def __init__(self, routes=None, *, tls=None):
        self.routes = dict(routes or {})  # by path; "*" stands for all others
        self.requests = []
        self.headers = {}  # sent with every response
        self.port = 0
        self._tls = tls
        self._server = None
        self._connections = set()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def paths(self):
        return [request.path for request in self.requests]

    @property
    def in_flight(self):
        return len(self._connections)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        """Listen, on the same port as before."""
        self.port = self.port or free_port()
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, ssl=self._tls, backlog=1024
        )

    async def stop(self):
        """Stop listening and drop every connection."""
        if self._server:
            self._server.close()
            self._server = None
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def handle(self, request):
        return Response("404 page not found", 404)

    async def respond(self, request):
        route = self.routes.get(request.path, self.routes.get("*", self.handle))
        response = route(request) if callable(route) else route
        return await response if inspect.isawaitable(response) else response

    async def _serve(self, reader, writer):
        task = asyncio.current_task()
        self._connections.add(task)
        hang_up = None
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                request = await _read(reader)
                self.requests.append(request)
                hang_up = asyncio.create_task(_cancel_at_eof(reader, task))
                await self._write(writer, await self.respond(request))
        finally:
            if hang_up:
                hang_up.cancel()
            self._connections.discard(task)
            writer.close()

    async def _write(self, writer, response):
        if isinstance(response, bytes):
            writer.write(response)
            return
        body, headers = response.body, {"Connection": "close", **self.headers}
        if streamed := inspect.isasyncgen(body):
            headers["Transfer-Encoding"] = "chunked"
        else:
            if not isinstance(body, str | bytes):
                body, headers["Content-Type"] = json.dumps(body), "application/json"
            body = _encoded(body)
            headers["Content-Length"] = len(body)
        lines = [f"{name}: {value}\r\n" for name, value in (headers | response.headers).items()]
        writer.write(f"HTTP/1.1 {response.status} Status\r\n{''.join(lines)}\r\n".encode())
        if streamed:
            async for chunk in body:
                writer.write(b"%x\r\n%b\r\n" % (len(_encoded(chunk)), _encoded(chunk)))
                await writer.drain()
                await asyncio.sleep(0)
        writer.write(b"0\r\n\r\n" if streamed else body)


@contextmanager
def in_thread(server):
    """Serve from a thread with its own event loop, for a test that blocks."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(server.start(), loop).result()
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _encoded(body):
    return body.encode() if isinstance(body, str) else body


async def _read(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    method, target, _ = first.split()
    pairs = (line.partition(":") for line in lines)
    headers = {name.lower(): value.strip() for name, _, value in pairs}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    parsed = json.loads(body) if "json" in headers.get("content-type", "") and body else None
    url = urlsplit(target)
    return Request(method, unquote(url.path), dict(parse_qsl(url.query)), headers, parsed)


async def _cancel_at_eof(reader, task):
    with suppress(OSError):
        await reader.read()
    task.cancel()
