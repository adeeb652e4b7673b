"""The proxy as a process: its signals, systemd's watchdog, and its two ways to end.

At a stop, it ends after its open requests. At a restart, systemd starts the next proxy only once
this process has ended. So it ends at once, and leaves its open requests to a fork of itself.
"""

import asyncio
import codecs
import gc
import logging
import os
import signal
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

from probed import __version__
from probed.config import ConfigError, Target
from probed.config.last_good import log_fallback
from probed.host.notify import ServiceNotifier
from probed.host.processes import raise_file_limit
from probed.model.causes import Fault
from probed.proxy.link import DaemonOverHttp, FindDaemon
from probed.proxy.run import Proxy, running
from probed.proxy.tcp import BindError, TcpNetwork, passed_sockets
from probed.tasks import Tasks
from probed.transport import Transport

log = logging.getLogger(__name__)

RESTART_SIGNAL = signal.SIGINT  # the units' RestartKillSignal=
PINGS_PER_WATCHDOG = 10
FORK_DRAIN_S = 3600  # for open requests after a restart; nobody waits for them
FORK_LIFE_S = FORK_DRAIN_S + 60  # the kernel then ends it, since no watchdog does
LAST_UPDATE_S = 1.5  # for the daemon to hear that the last turn has ended
# Python imports a codec at its first use, and by then an upgrade may have taken its files away.
CODECS = ("idna", "unicode_escape", "utf-8-sig", "utf-16", "utf-16-be")

LoadTargets = Callable[[], Iterable[Target]]


def serve(
    targets: Iterable[Target],
    find: FindDaemon,
    reload: LoadTargets,
    problem: str = "",
    last_good: LoadTargets = tuple,
) -> None:
    """Run until SIGTERM or SIGINT. Raises BindError or Fault if it cannot start.

    `problem` says why `targets` are not those of the config file. If they cannot be served,
    those of `last_good` are.
    """
    raise_file_limit()
    for name in CODECS:
        codecs.lookup(name)
    log.info("probed %s, as a proxy", __version__)
    loop, threads = asyncio.new_event_loop(), ThreadPoolExecutor()
    loop.set_default_executor(threads)
    process = ProxyProcess(loop, reload)
    process.take_signals()
    main = loop.create_task(process.run(list(targets), find, problem, last_good))
    ends = [main, process.restarting]
    loop.run_until_complete(asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))
    if not main.done():
        # Neither a thread nor a running event loop survives a fork.
        threads.shutdown()
        _go_on_in_a_fork()
        loop.set_default_executor(ThreadPoolExecutor())
        process.take_signals()
    loop.run_until_complete(main)
    log.info("stopped")


def _go_on_in_a_fork() -> None:
    try:
        if pid := os.fork():
            log.info("restarting; process %d finishes the open requests", pid)
            os._exit(0)
    except OSError as error:
        log.error("cannot fork (%s), so new clients wait for the open requests", error.strerror)
    signal.alarm(FORK_LIFE_S)


class ProxyProcess:
    def __init__(self, loop: asyncio.AbstractEventLoop, reload: LoadTargets) -> None:
        self.restarting: asyncio.Future[None] = loop.create_future()  # it is time to fork
        self._loop, self._reload = loop, reload
        self._network = TcpNetwork(passed_sockets())
        self._service = ServiceNotifier()
        self._hangup = asyncio.Event()
        self._stops: asyncio.Queue[int] = asyncio.Queue()
        self._tasks = Tasks()

    def take_signals(self) -> None:
        self._loop.add_signal_handler(signal.SIGHUP, self._hangup.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stops.put_nowait, number)

    async def run(
        self, targets: list[Target], find: FindDaemon, problem: str, last_good: LoadTargets
    ) -> None:
        tasks, transport = self._tasks, Transport()
        ask = DaemonOverHttp(transport, find).ask
        async with transport, AsyncExitStack() as stack:
            try:
                proxy = await stack.enter_async_context(running(targets, self._network, ask))
            except (BindError, Fault) as error:
                good = list(last_good())
                if good == targets or not any(each.proxy for each in good):
                    raise
                problem = log_fallback(error)
                proxy = await stack.enter_async_context(running(good, self._network, ask))
            gc.freeze()
            proxy.link.reloaded(problem)
            proxy.link.on_reload = self._hangup.set
            self._service.ready()
            tasks.start(self._ping_watchdog())
            reloads = tasks.start(self._follow_reloads(proxy))
            restart = await self._stops.get() == RESTART_SIGNAL and self._network.socket_activated
            reloads.cancel()
            ending = tasks.start(self._make_way(proxy) if restart else proxy.drain())
            second_signal = tasks.start(self._stops.get())
            await asyncio.wait([ending, second_signal], return_when=asyncio.FIRST_COMPLETED)
            tasks.cancel()

    async def _ping_watchdog(self) -> None:
        """The loop that serves clients sends the pings, so they stop when it does."""
        while self._service.watchdog_s and not self.restarting.done():
            self._service.watchdog()
            await asyncio.sleep(self._service.watchdog_s / PINGS_PER_WATCHDOG)

    async def _follow_reloads(self, proxy: Proxy) -> None:
        while await self._hangup.wait():
            self._hangup.clear()
            problem = ""
            try:
                await proxy.configure(await asyncio.to_thread(self._reload))
            except (ConfigError, BindError, Fault) as error:
                problem = str(error)
                log.error("the reload failed; what was running goes on")
                for line in problem.splitlines():
                    log.error("%s", line)
            await self._network.start_accepting()
            proxy.link.reloaded(problem)

    async def _make_way(self, proxy: Proxy) -> None:
        await proxy.stop_accepting()
        self._network.close_passed()
        if proxy.has_clients:
            self.restarting.set_result(None)
            await proxy.see_clients_out(FORK_DRAIN_S)
            await asyncio.sleep(LAST_UPDATE_S)
