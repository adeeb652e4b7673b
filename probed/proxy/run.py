"""The proxy as a server: its listeners, and its clients' connections."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import h11

from probed.config import Address, Target
from probed.proxy import errors, heads
from probed.proxy.answer import SLOW_CLIENT_S
from probed.proxy.errors import Refusal
from probed.proxy.exchange import Exchange, refuse
from probed.proxy.guard import Guard
from probed.proxy.link import AskDaemon, DaemonLink
from probed.proxy.messages import HEAD_MAX_BYTES, CopyBudget, Malformed, MessageReader
from probed.proxy.peer import Peer
from probed.proxy.request import ClientRequest, Upload, route_of
from probed.proxy.tcp import BindError, ProxyNetwork
from probed.proxy.upstream import Upstream
from probed.reply.shapes import Dialect
from probed.tasks import Tasks
from probed.text import duration

log = logging.getLogger(__name__)

CLIENTS_MAX = 1024  # with an open request
CONNECTIONS_MAX = 8192  # with or without one
HEAD_S = 10.0  # from a request's first byte to the end of the head
IDLE_S = 120.0  # before each request; clients give up their idle connections sooner
FIRST_ANSWER_S = 0.25  # at the start, for the daemon, so that the first request is guarded too
# At the stop: for a moment with no request, for a new connection's request, and for open requests.
QUIET_WAIT_S, FIRST_BYTE_S, DRAIN_S = 30.0, 0.25, 60.0
QUIET_POLL_S = 0.05


@asynccontextmanager
async def running(
    targets: Iterable[Target], network: ProxyNetwork, ask: AskDaemon
) -> AsyncIterator["Proxy"]:
    """Run the proxy for the length of the block, on the connections that it is given."""
    proxy, tasks = Proxy(network, ask), Tasks()
    try:
        await proxy.configure(targets)
        tasks.start(proxy.link.run())
        with suppress(TimeoutError):
            await asyncio.wait_for(proxy.link.tried.wait(), FIRST_ANSWER_S)
        await network.start_accepting()
        yield proxy
        await proxy.link.send_rest()
    finally:
        await proxy.close(0)
        tasks.cancel()
        await tasks.wait()


@dataclass(slots=True)
class _Entrance:
    """One listening address. A reload changes it in place."""

    upstream: Upstream
    beyond_loopback: bool = False
    host: bytes | None = None  # for the server, in place of the client's `Host`


class Proxy:
    def __init__(self, network: ProxyNetwork, ask: AskDaemon) -> None:
        self.network = network
        self.guards: dict[str, Guard] = {}
        self.link = DaemonLink(self.guards, ask)
        self._clients = Clients()
        self._entrances: dict[Address, _Entrance] = {}

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    async def configure(self, targets: Iterable[Target]) -> None:
        """Listen for these targets, keeping open connections.

        Raises BindError or Fault, and then nothing has changed.
        """
        wanted = {target.proxy: target for target in targets if target.proxy}
        upstreams = {address: self._upstream_for(target) for address, target in wanted.items()}
        await self._listen_only_on(upstreams)
        for name in self.guards.keys() - {target.name for target in wanted.values()}:
            self.guards.pop(name).receive(None)
        for address, target in wanted.items():
            entrance, upstream = self._entrances[address], upstreams[address]
            self.guards[target.name] = upstream.guard
            upstream.guard.retarget(target)
            entrance.upstream = upstream
            entrance.host = heads.server_host(target.url, beyond_loopback=entrance.beyond_loopback)
            log.info("%s: %s passes to %s", target.name, address, target.url)

    async def drain(self) -> None:
        """Stop, letting open requests end."""
        if self.network.socket_activated:
            # Once it stops accepting, new clients wait in the kernel's queue until it has exited.
            await self._clients.wait_for_quiet(QUIET_WAIT_S)
        await self.close(DRAIN_S)

    async def close(self, wait_s: float) -> None:
        await self.stop_accepting()
        await self._clients.close(wait_s)

    async def stop_accepting(self) -> None:
        self.link.draining = True
        await self._stop_listening(list(self._entrances))

    async def see_clients_out(self, wait_s: float) -> None:
        await self._clients.see_out(wait_s)

    def _upstream_for(self, target: Target) -> Upstream:
        guard = self.guards.get(target.name) or Guard(target, self.link.send_soon)
        return Upstream.of(target, guard, self.network)

    async def _listen_only_on(self, upstreams: Mapping[Address, Upstream]) -> None:
        """Bind the new addresses before the old ones go. Undoes it all on a BindError."""
        before = dict(self._entrances)
        old = before.keys() - upstreams.keys()
        try:
            for address in (each for each in upstreams if each not in before):
                # Only an old address with the same port can be in the way.
                await self._stop_listening([each for each in old if each.port == address.port])
                await self._listen(address, _Entrance(upstreams[address]))
        except BindError:
            await self._stop_listening(self._entrances.keys() - before.keys())
            for address in before.keys() - self._entrances.keys():
                await self._listen(address, before[address])
            raise
        await self._stop_listening(old)

    async def _listen(self, address: Address, entrance: _Entrance) -> None:
        accept = partial(_Accepted, self._clients, entrance)
        entrance.beyond_loopback = await self.network.listen(address, accept)
        self._entrances[address] = entrance

    async def _stop_listening(self, addresses: Iterable[Address]) -> None:
        stopped = [address for address in addresses if self._entrances.pop(address, None)]
        await self.network.stop_listening(stopped)


@dataclass(slots=True, eq=False)
class _Client:
    task: asyncio.Task[None]
    idle: bool = True
    new: bool = True  # it has not yet sent a request, so it expects no silent close
    request: ClientRequest | None = None

    @property
    def served(self) -> bool:
        """Whether it is waiting on the server, and not the proxy on it."""
        request = self.request
        return request is not None and (request.upload.complete or request.answer.has_head)


class Clients:
    """Clients' connections. At a bound, an idle or slow one makes room for the newcomer."""

    def __init__(self) -> None:
        self._all: dict[Peer, _Client] = {}  # in the order in which their latest requests began
        self._asking: dict[_Client, asyncio.Timeout] = {}  # each with the means to turn it away
        self._budget = CopyBudget()
        self._seeing_out = self._closing = False

    def __len__(self) -> int:
        return len(self._all)

    def add(self, peer: Peer, entrance: _Entrance) -> None:
        if len(self._all) >= CONNECTIONS_MAX:
            stalest = next((each for each, client in self._all.items() if not client.served), peer)
            client = self._all.pop(stalest, None)
            between_requests = client and client.idle and not client.new
            full = Refusal(503, f"the proxy has {CONNECTIONS_MAX} connections already")
            stalest.drop(b"" if between_requests else errors.response(full, Dialect.OPENAI, ""))
            if client is None:
                return
            client.task.cancel()
        self._all[peer] = _Client(asyncio.create_task(self._serve(peer, entrance)))

    async def wait_for_quiet(self, wait_s: float) -> None:
        """Wait until no request is open, for at most `wait_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not all(client.idle for client in self._all.values()):
                    await asyncio.sleep(QUIET_POLL_S)

    async def see_out(self, wait_s: float) -> None:
        """Wait for every connection to end, each after one more request at most.

        Closing an idle one would fail a request that its client is just sending.
        """
        self._seeing_out = True
        await self._wait(wait_s)

    async def close(self, wait_s: float) -> None:
        """Close every connection. Requests that have begun get `wait_s` to end."""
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

    async def _serve(self, peer: Peer, entrance: _Entrance) -> None:
        try:
            with suppress(ConnectionError):
                while await self._answer(peer, entrance):
                    pass
                await peer.finish(SLOW_CLIENT_S)
        except Exception as error:
            errors.log_bug(error, "ended a client's connection")
        finally:
            self._all.pop(peer, None)
            peer.abort()

    async def _answer(self, peer: Peer, entrance: _Entrance) -> bool:
        """Answer one request. Returns whether the connection may take another."""
        client, reader, request = self._all[peer], MessageReader.of_request(peer), None
        try:
            if not await _request_begins(peer):
                if client.new and not peer.ended.done():
                    raise Refusal(408, f"no request came within {duration(IDLE_S)}")
                return False
            self._all[peer] = self._all.pop(peer)
            client.idle = client.new = False
            last = self._seeing_out
            async with self._make_room(client) as has_room:
                # Read even without room, so that the refusal has the shape of the client's API.
                request = client.request = await self._read_head(peer, reader, entrance, last)
                if request.route.work and not request.from_probed:
                    request.cost.begin(entrance.upstream.guard.costs)
                heads.check_framing(request.head)
                if not has_room:
                    raise _full()
                keep = await Exchange(request, entrance.upstream, self._budget).run()
            if keep := keep and reader.keeps_alive and not (last or self._closing):
                client.request, client.idle = None, True
            return keep
        except Refusal as refusal:
            await refuse(peer, request, refusal, entrance.upstream.guard)
            return False
        finally:
            if request:
                request.upload.drop()
                request.cost.end()

    @asynccontextmanager
    async def _make_room(self, client: _Client) -> AsyncIterator[bool]:
        """Yields whether there is room. Raises Refusal if the place goes to a newcomer."""
        asking = self._asking
        if len(asking) >= CLIENTS_MAX and (slow := next((c for c in asking if not c.served), None)):
            asking.pop(slow).reschedule(0)
        try:
            async with asyncio.timeout(None) as place:
                asking[client] = place
                yield len(asking) <= CLIENTS_MAX
        except TimeoutError:
            if place.expired():
                raise _full() from None
            raise
        finally:
            asking.pop(client, None)

    async def _read_head(
        self, peer: Peer, reader: MessageReader, entrance: _Entrance, last: bool
    ) -> ClientRequest:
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
        if entrance.host:
            raw = heads.with_host(head, raw, entrance.host)
        if last:
            raw = heads.as_last(head, raw)
        route = route_of(head.method, head.target)
        upload = Upload(reader, raw, route, self._budget)
        return ClientRequest(peer, head, route, upload, entrance.host)


class _Accepted(Peer):
    def __init__(self, clients: Clients, entrance: _Entrance) -> None:
        super().__init__()
        self._clients, self._entrance = clients, entrance

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self, self._entrance)


def _full() -> Refusal:
    return Refusal(503, f"the proxy has {CLIENTS_MAX} clients already")


async def _request_begins(peer: Peer) -> bool:
    """Wait for a request's first byte, skipping the blank line that some clients send first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(IDLE_S):
            while data := await peer.read(IDLE_S):
                if data := data.lstrip(b"\r\n"):
                    peer.unread(data)
                    return True
    return False
