"""The life of the proxy's process: its listeners, reload and stop."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from probed import __version__
from probed.config import Address, ConfigError, Target
from probed.host.limits import raise_file_limit
from probed.model.causes import Fault
from probed.proxy import sockets
from probed.proxy.clients import Clients, Upstream
from probed.proxy.guard import Guard
from probed.proxy.link import DaemonLink, FindDaemon
from probed.proxy.sockets import BindError
from probed.tasks import Tasks
from probed.transport import tls_context

log = logging.getLogger(__name__)

LULL_S, DRAIN_S = 30.0, 60.0  # for a moment with no request, and then for those that are open
ACCEPT_TURNS = 4  # of the event loop, from accept() until a connection is among the clients
FIRST_ADVICE_S = 0.25  # for which requests wait in the kernel, so that the first is guarded too


@dataclass(slots=True)
class _Listener:
    upstream: Upstream
    servers: list[asyncio.Server]


class Proxy:
    def __init__(self, find: FindDaemon, passed: list[socket.socket]) -> None:
        self.guards: dict[str, Guard] = {}
        self.link = DaemonLink(self.guards, find)
        self._passed = passed
        self._clients = Clients()
        self._listeners: dict[Address, _Listener] = {}

    async def configure(self, targets: Iterable[Target]) -> None:
        """Connections that are open stay so. Raises BindError or Fault."""
        wanted = {target.proxy: target for target in targets if target.proxy}
        contexts = {
            address: tls_context(target.ca_file) if target.url.startswith("https:") else None
            for address, target in wanted.items()
        }
        await self._stop_listening(self._listeners.keys() - wanted.keys())
        for name in self.guards.keys() - {target.name for target in wanted.values()}:
            self.guards.pop(name).advise(None)
        for address, target in wanted.items():
            guard = self.guards.setdefault(target.name, Guard(target, self.link.tell))
            guard.target = target
            if listener := self._listeners.get(address):
                listener.upstream.guard, listener.upstream.tls = guard, contexts[address]
            else:
                await self._listen(address, Upstream(guard, contexts[address]))
            log.info("%s: %s passes to %s", target.name, address, target.url)

    async def accept(self) -> None:
        for listener in self._listeners.values():
            for server in listener.servers:
                await server.start_serving()
                with server.sockets[0].dup() as same:
                    # asyncio's `backlog` is also how many it accepts without a pause.
                    same.listen(sockets.BACKLOG)
                    # Connections inherit it. asyncio sets it only on sockets of its own making.
                    same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def drain(self) -> None:
        if self._passed:
            # Once it stops accepting, newcomers stand in the kernel's queue until it has gone.
            await self._clients.lull(LULL_S)
        await self.close(DRAIN_S)

    async def close(self, wait_s: float) -> None:
        await self._stop_listening(list(self._listeners))
        await self._clients.close(wait_s)

    async def _listen(self, address: Address, upstream: Upstream) -> None:
        loop = asyncio.get_running_loop()
        servers = [
            await loop.create_server(
                lambda: self._clients.accept(upstream), sock=sock, start_serving=False
            )
            for sock in sockets.listen(address, self._passed)
        ]
        self._listeners[address] = _Listener(upstream, servers)

    async def _stop_listening(self, addresses: Iterable[Address]) -> None:
        """asyncio drops a connection that it has accepted, if its server closes too soon after."""
        servers = [each for address in addresses for each in self._listeners.pop(address).servers]
        try:
            for server in servers:
                asyncio.get_running_loop().remove_reader(server.sockets[0])
            for _ in range(ACCEPT_TURNS):
                await asyncio.sleep(0)
        finally:
            for server in servers:
                server.close()


@asynccontextmanager
async def running(
    targets: Iterable[Target], find: FindDaemon, passed: list[socket.socket]
) -> AsyncIterator[Proxy]:
    proxy, tasks = Proxy(find, passed), Tasks()
    try:
        await proxy.configure(targets)
        tasks.start(proxy.link.run())
        with suppress(TimeoutError):
            await asyncio.wait_for(proxy.link.tried.wait(), FIRST_ADVICE_S)
        await proxy.accept()
        yield proxy
    finally:
        await proxy.close(0)
        tasks.cancel()
        await tasks.wait()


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
    async with running(targets, find, sockets.passed_sockets()) as proxy:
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
    hangup: asyncio.Event, proxy: Proxy, reload: Callable[[], Iterable[Target]]
) -> None:
    while await hangup.wait():
        hangup.clear()
        try:
            await proxy.configure(await asyncio.to_thread(reload))
        except (ConfigError, BindError, Fault) as error:
            log.error("the reload failed; what was running goes on")
            for line in str(error).splitlines():
                log.error("%s", line)
        await proxy.accept()
