"""Clients' connections, and their bounds.

At the bound it is an idle or slow client that goes, so that no number of those can lock out a
good one.
"""

import asyncio
import ssl
from contextlib import suppress
from dataclasses import dataclass

import h11

from probed.proxy import errors
from probed.proxy.errors import Refusal
from probed.proxy.exchange import Exchange
from probed.proxy.guard import Guard
from probed.proxy.inspection import tell_of_bug
from probed.proxy.keeping import Allowance
from probed.proxy.messages import HEAD_MAX_BYTES, Malformed, MessageReader
from probed.proxy.peer import Peer
from probed.proxy.relay import SLOW_CLIENT_S, Incoming
from probed.proxy.routes import Dialect, route_of
from probed.proxy.upload import Upload
from probed.text import duration

CLIENTS_MAX = 1024
HEAD_S = 10.0  # from a request's first byte, or a new connection, to the end of the head
FIRST_BYTE_S = 0.25
IDLE_S = 120.0  # between requests; clients give up their idle connections sooner

_FULL = Refusal(503, f"the proxy has {CLIENTS_MAX} clients already")


@dataclass(slots=True)
class Upstream:
    """Where one listener's requests go."""

    guard: Guard
    tls: ssl.SSLContext | None = None


@dataclass(slots=True)
class _Client:
    task: asyncio.Task[None]
    idle: bool = True
    request: Incoming | None = None

    @property
    def served(self) -> bool:
        return self.request is not None and (self.request.upload.complete or self.request.answered)


class Clients:
    def __init__(self) -> None:
        self._all: dict[Peer, _Client] = {}  # by the start of their latest request
        self._allowance = Allowance()
        self._closing = False

    def accept(self, upstream: Upstream) -> Peer:
        return _Accepted(self, upstream)

    def add(self, peer: Peer, upstream: Upstream) -> None:
        if len(self._all) >= CLIENTS_MAX:
            stalest = next((each for each, client in self._all.items() if not client.served), peer)
            idle = stalest is not peer and self._all[stalest].idle
            stalest.drop(b"" if idle else errors.response(_FULL, Dialect.OPENAI, ""))
            if stalest is peer:
                return
            self._all.pop(stalest).task.cancel()
        self._all[peer] = _Client(asyncio.create_task(self._serve(peer, upstream)))

    async def close(self, wait_s: float) -> None:
        """Requests that have begun get `wait_s` to end."""
        self._closing = True
        try:
            # A client that has only just connected has yet to send its request.
            await self._wait(min(FIRST_BYTE_S, wait_s))
            for client in self._all.values():
                if client.idle:
                    client.task.cancel()
            await self._wait(wait_s)
        finally:
            for client in self._all.values():
                client.task.cancel()

    async def _wait(self, wait_s: float) -> None:
        if self._all:
            await asyncio.wait([client.task for client in self._all.values()], timeout=wait_s)

    async def _serve(self, peer: Peer, upstream: Upstream) -> None:
        try:
            with suppress(ConnectionError):
                idle_s = HEAD_S
                while await self._answer(peer, upstream, idle_s):
                    idle_s = IDLE_S
                await peer.finish(SLOW_CLIENT_S)
        except Exception as error:
            tell_of_bug(error, "ended a client's connection")
        finally:
            self._all.pop(peer, None)
            peer.abort()

    async def _answer(self, peer: Peer, upstream: Upstream, idle_s: float) -> bool:
        """Whether the connection may take another request."""
        reader, request = MessageReader.of_request(peer), None
        try:
            if not await _begins(peer, idle_s):
                return False
            client = self._all[peer] = self._all.pop(peer)
            client.idle = False
            request = client.request = await self._read_head(peer, reader)
            keep = await Exchange(request, upstream.guard, upstream.tls, self._allowance).run()
            if keep := keep and reader.keeps_alive and not self._closing:
                client.request, client.idle = None, True
            return keep
        except Refusal as refusal:
            if not (request and request.answered):
                dialect = request.route.dialect if request else Dialect.OPENAI
                head_only = bool(request and request.head.method == b"HEAD")
                kind = upstream.guard.advice.kind
                answer = errors.response(refusal, dialect, kind, head_only=head_only)
                await peer.send(answer, SLOW_CLIENT_S)
            return False
        finally:
            if request:
                request.upload.drop()

    async def _read_head(self, peer: Peer, reader: MessageReader) -> Incoming:
        try:
            async with asyncio.timeout(HEAD_S):
                head, raw = await reader.head(HEAD_S)
        except TimeoutError:
            raise Refusal(408, f"the request's head took over {duration(HEAD_S)}") from None
        except Malformed as error:
            large = f"the request's head is over {HEAD_MAX_BYTES:,} bytes"
            why = large if error.status == 431 else "the request is not valid HTTP/1"
            raise Refusal(error.status, why) from None
        assert isinstance(head, h11.Request)
        route = route_of(head.method, head.target)
        return Incoming(peer, head, route, Upload(reader, raw, route, self._allowance))


class _Accepted(Peer):
    def __init__(self, clients: Clients, upstream: Upstream) -> None:
        super().__init__()
        self._clients, self._upstream = clients, upstream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self, self._upstream)


async def _begins(peer: Peer, wait_s: float) -> bool:
    """Whether a request comes. Some clients send a blank line after each."""
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            while data := await peer.read(wait_s):
                if data := data.lstrip(b"\r\n"):
                    peer.unread(data)
                    return True
    return False
