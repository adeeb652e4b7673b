"""Start and stop the daemon, handle signals, and ping systemd's watchdog."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from probed import __version__
from probed.config import Address, Settings
from probed.config.paths import ADDRESS_FILE
from probed.config.shared import leave_for_proxy, publish_address
from probed.control.system import LocalSystem
from probed.daemon.app import Daemon
from probed.daemon.host import Outside
from probed.daemon.reload import watched
from probed.host.notify import ServiceNotifier
from probed.host.processes import raise_file_limit
from probed.model.commands import Commands
from probed.store import Store
from probed.web.access import load_token, proxy_token
from probed.web.backend import Declined
from probed.web.server import WebServer

log = logging.getLogger(__name__)

HEARTBEAT_S = 5.0
# Scales the garbage collector's threshold. At Python's 700 with 1,000 targets, probes in flight
# reach the old generation and cause long full collections. A high fixed value would waste memory.
OBJECTS_PER_TARGET = 10
_HEARTBEAT_JOB = "/beat"  # no target can have this name


async def serve(
    settings: Settings,
    reload: Callable[[], Settings] | None = None,
    mistakes: str = "",
    keep: Callable[[], None] | None = None,
    commands: Commands | None = None,
) -> None:
    """Run until SIGTERM or SIGINT. Raises StoreError or ListenError if it cannot start."""
    stop, hangup = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    raise_file_limit()

    service = ServiceNotifier()
    async with AsyncExitStack() as stack:
        # Starting may wait on the bus or on a status_command, and a stop should not.
        run = running(settings, reload, mistakes=mistakes, keep=keep, commands=commands)
        starting = asyncio.create_task(stack.enter_async_context(run))
        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: starting.cancel())
        await asyncio.wait([starting])
        if not starting.cancelled():
            daemon, _ = starting.result()
            heartbeat_s = min(HEARTBEAT_S, (service.watchdog_s or float("inf")) / 4)
            daemon.schedule.add(_HEARTBEAT_JOB, lambda: _heartbeat(daemon, service), heartbeat_s, 0)
            gc.freeze()  # objects from start-up live on, so collections need not walk them
            gc.set_threshold(max(gc.get_threshold()[0], OBJECTS_PER_TARGET * len(settings.targets)))
            service.ready()
            reloads = asyncio.create_task(_reload_on(hangup, daemon, service))
            await stopping
            service.stopping()
            reloads.cancel()
    log.info("stopped")


@asynccontextmanager
async def running(
    settings: Settings,
    reload: Callable[[], Settings] | None = None,
    outside: Outside | None = None,
    mistakes: str = "",
    keep: Callable[[], None] | None = None,
    commands: Commands | None = None,
) -> AsyncIterator[tuple[Daemon, str]]:
    """Run the daemon for the length of the block, and yield it with the URL of its routes.

    `outside` defaults to the real world, and is closed at the end.
    """
    async with AsyncExitStack() as stack:
        outside = outside or Outside(
            Store.open(settings.state_dir, retention_s=settings.retention), LocalSystem(commands)
        )
        stack.push_async_callback(outside.close)
        daemon = Daemon(settings, outside, reload, mistakes, keep)
        stack.push_async_callback(daemon.close)
        await daemon.configure(settings)
        token = load_token(settings.state_dir)
        web = WebServer(daemon, settings.listen, token)
        await web.start()
        stack.push_async_callback(web.close)

        url = Address(settings.listen.host, web.port).url
        with suppress(OSError):  # the store logs a bad state_dir, and commands can use the config
            (settings.state_dir / ADDRESS_FILE).write_text(f"{url}\n")
        leave_for_proxy(settings.state_dir, url, proxy_token(token))
        publish_address(url)
        log.info("probed %s watches %s; status at %s", __version__, watched(settings), url)
        daemon.start()
        yield daemon, url


def _heartbeat(daemon: Daemon, service: ServiceNotifier) -> None:
    """Ping the watchdog. The probes' own scheduler runs this, so the pings stop if they do."""
    if daemon.alive():
        service.watchdog()
    service.status(daemon.summary())


async def _reload_on(hangup: asyncio.Event, daemon: Daemon, service: ServiceNotifier) -> None:
    while await hangup.wait():
        hangup.clear()
        service.reloading()
        with suppress(Declined):
            await daemon.reload()
        service.ready()
