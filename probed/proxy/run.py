"""The proxy as a server: its listeners, its clients' connections, reloading and stopping."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import h11

from probed import __version__
from probed.config import Address, ConfigError, Target
from probed.host.processes import raise_file_limit
from probed.model.causes import Fault
from probed.proxy import errors
from probed.proxy.errors import Refusal
from probed.proxy.exchange import Exchange, Upstream
from probed.proxy.guard import Guard
from probed.proxy.link import AskDaemon, DaemonLink, DaemonOverHttp, FindDaemon
from probed.proxy.messages import HEAD_MAX_BYTES, CopyBudget, Malformed, MessageReader
from probed.proxy.peer import Peer
from probed.proxy.request import SLOW_CLIENT_S, ClientRequest, Upload, route_of
from probed.proxy.tcp import BindError, ProxyNetwork, TcpNetwork, passed_sockets
from probed.reply.shapes import Dialect
from probed.tasks import Tasks
from probed.text import duration
from probed.transport import Transport, tls_context

log = logging.getLogger(__name__)

CLIENTS_MAX = 1024
HEAD_S = 10.0  # from a request's first byte, or a new connection, to the end of the head
IDLE_S = 120.0  # between requests; clients give up their idle connections sooner
FIRST_ANSWER_S = 0.25  # at the start, for the daemon, so that the first request is guarded too
# At the stop: for a moment with no request, for a new connection's request, and for open requests.
QUIET_WAIT_S, FIRST_BYTE_S, DRAIN_S = 30.0, 0.25, 60.0
QUIET_POLL_S = 0.05

_FULL = Refusal(503, f"the proxy has {CLIENTS_MAX} clients already")


async def serve(
    targets: Iterable[Target], find: FindDaemon, reload: Callable[[], Iterable[Target]]
) -> None:
    """Run until SIGTERM or SIGINT. Raises BindError or Fault if it cannot start."""
    stop, hangup, tasks = asyncio.Event(), asyncio.Event(), Tasks()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    raise_file_limit()
    log.info("probed %s, as a proxy", __version__)
    network, transport = TcpNetwork(passed_sockets()), Transport()
    async with transport, running(targets, network, DaemonOverHttp(transport, find).ask) as proxy:
        gc.freeze()
        proxy.link.on_reload = hangup.set
        reloads = tasks.start(_reload_on(hangup, proxy, reload))
        await stop.wait()
        reloads.cancel()
        stop.clear()  # a second signal ends the wait for open requests
        ends = [tasks.start(proxy.drain()), tasks.start(stop.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        tasks.cancel()
    log.info("stopped")


async def _reload_on(
    hangup: asyncio.Event, proxy: "Proxy", reload: Callable[[], Iterable[Target]]
) -> None:
    while await hangup.wait():
        hangup.clear()
        try:
            await proxy.configure(await asyncio.to_thread(reload))
        except (ConfigError, BindError, Fault) as error:
            log.error("the reload failed; what was running goes on")
            for line in str(error).splitlines():
                log.error("%s", line)
        await proxy.network.start_accepting()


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
    finally:
        await proxy.close(0)
        tasks.cancel()
        await tasks.wait()


class Proxy:
    def __init__(self, network: ProxyNetwork, ask: AskDaemon) -> None:
        self.network = network
        self.guards: dict[str, Guard] = {}
        self.link = DaemonLink(self.guards, ask)
        self._clients = Clients()
        self._upstreams: dict[Address, Upstream] = {}  # by listening address

    async def configure(self, targets: Iterable[Target]) -> None:
        """Listen for these targets, keeping open connections. Raises BindError or Fault."""
        wanted = {target.proxy: target for target in targets if target.proxy}
        contexts = {
            address: tls_context(target.ca_file) if target.url.startswith("https:") else None
            for address, target in wanted.items()
        }
        await self._stop_listening(list(self._upstreams.keys() - wanted.keys()))
        for name in self.guards.keys() - {target.name for target in wanted.values()}:
            self.guards.pop(name).receive(None)
        for address, target in wanted.items():
            guard = self.guards.setdefault(target.name, Guard(target, self.link.send_soon))
            guard.target = target
            if upstream := self._upstreams.get(address):
                upstream.guard, upstream.tls = guard, contexts[address]
            else:
                upstream = Upstream(guard, self.network, contexts[address])
                await self.network.listen(address, partial(_Accepted, self._clients, upstream))
                self._upstreams[address] = upstream
            log.info("%s: %s passes to %s", target.name, address, target.url)

    async def drain(self) -> None:
        """Stop, letting open requests end."""
        if self.network.socket_activated:
            # Once it stops accepting, new clients wait in the kernel's queue until it has exited.
            await self._clients.wait_for_quiet(QUIET_WAIT_S)
        await self.close(DRAIN_S)

    async def close(self, wait_s: float) -> None:
        await self._stop_listening(list(self._upstreams))
        await self._clients.close(wait_s)

    async def _stop_listening(self, addresses: list[Address]) -> None:
        for address in addresses:
            del self._upstreams[address]
        await self.network.stop_listening(addresses)


@dataclass(slots=True)
class _Client:
    task: asyncio.Task[None]
    idle: bool = True
    request: ClientRequest | None = None

    @property
    def served(self) -> bool:
        """Whether it is waiting on the server, and not the proxy on it."""
        return self.request is not None and (self.request.upload.complete or self.request.answered)


class Clients:
    """Clients' connections. At the bound, an idle or slow one makes room for the newcomer."""

    def __init__(self) -> None:
        self._all: dict[Peer, _Client] = {}  # in the order in which their latest requests began
        self._budget = CopyBudget()
        self._closing = False

    def add(self, peer: Peer, upstream: Upstream) -> None:
        if len(self._all) >= CLIENTS_MAX:
            stalest = next((each for each, client in self._all.items() if not client.served), peer)
            idle = stalest is not peer and self._all[stalest].idle
            stalest.drop(b"" if idle else errors.response(_FULL, Dialect.OPENAI, ""))
            if stalest is peer:
                return
            self._all.pop(stalest).task.cancel()
        self._all[peer] = _Client(asyncio.create_task(self._serve(peer, upstream)))

    async def wait_for_quiet(self, wait_s: float) -> None:
        """Wait until no request is open, for at most `wait_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not all(client.idle for client in self._all.values()):
                    await asyncio.sleep(QUIET_POLL_S)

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

    async def _serve(self, peer: Peer, upstream: Upstream) -> None:
        try:
            with suppress(ConnectionError):
                idle_s = HEAD_S
                while await self._answer(peer, upstream, idle_s):
                    idle_s = IDLE_S
                await peer.finish(SLOW_CLIENT_S)
        except Exception as error:
            errors.log_bug(error, "ended a client's connection")
        finally:
            self._all.pop(peer, None)
            peer.abort()

    async def _answer(self, peer: Peer, upstream: Upstream, idle_s: float) -> bool:
        """Answer one request. Returns whether the connection may take another."""
        reader, request = MessageReader.of_request(peer), None
        try:
            if not await _request_begins(peer, idle_s):
                return False
            client = self._all[peer] = self._all.pop(peer)
            client.idle = False
            request = client.request = await self._read_head(peer, reader)
            keep = await Exchange(request, upstream, self._budget).run()
            if keep := keep and reader.keeps_alive and not self._closing:
                client.request, client.idle = None, True
            return keep
        except Refusal as refusal:
            if not (request and request.answered):
                dialect = request.route.dialect if request else Dialect.OPENAI
                head_only = bool(request and request.head.method == b"HEAD")
                kind = upstream.guard.update.kind
                answer = errors.response(refusal, dialect, kind, head_only=head_only)
                await peer.send(answer, SLOW_CLIENT_S)
            return False
        finally:
            if request:
                request.upload.drop()

    async def _read_head(self, peer: Peer, reader: MessageReader) -> ClientRequest:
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
        return ClientRequest(peer, head, route, Upload(reader, raw, route, self._budget))


class _Accepted(Peer):
    def __init__(self, clients: Clients, upstream: Upstream) -> None:
        super().__init__()
        self._clients, self._upstream = clients, upstream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._clients.add(self, self._upstream)


async def _request_begins(peer: Peer, wait_s: float) -> bool:
    """Wait for a request's first byte, skipping the blank line that some clients send first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            while data := await peer.read(wait_s):
                if data := data.lstrip(b"\r\n"):
                    peer.unread(data)
                    return True
    return False
