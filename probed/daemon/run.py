"""The life of the process: start, signals, reload, the watchdog, and stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from probed import __version__
from probed.config import Address, ConfigError, Settings
from probed.config.paths import ADDRESS_FILE
from probed.daemon.app import Daemon
from probed.store import Store
from probed.systemd.limits import raise_file_limit
from probed.systemd.notify import ServiceNotifier
from probed.web.access import load_token
from probed.web.server import WebServer

log = logging.getLogger(__name__)

BEAT_S = 5.0
_BEAT = "/beat"  # no target can have this name
_FIXED_AT_START = ("listen", "state_dir", "retention", "fleet")


async def serve(settings: Settings, reload: Callable[[], Settings] | None = None) -> None:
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
        starting = asyncio.create_task(stack.enter_async_context(running(settings)))
        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: starting.cancel())
        await asyncio.wait([starting])
        if not starting.cancelled():
            daemon, _ = starting.result()
            beat_s = min(BEAT_S, (service.watchdog_s or float("inf")) / 4)
            daemon.schedule.add(_BEAT, lambda: _beat(daemon, service), beat_s, 0)
            gc.freeze()  # what start-up made stays, so collections need not walk it
            service.ready()
            reloads = asyncio.create_task(_reload_on(hangup, daemon, service, reload))
            await stopping
            service.stopping()
            reloads.cancel()
    log.info("stopped")


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[tuple[Daemon, str]]:
    """The daemon and the URL of its routes, for as long as the block lasts."""
    async with AsyncExitStack() as stack:
        store = Store.open(settings.state_dir, retention_s=settings.retention)
        stack.push_async_callback(store.close)
        daemon = Daemon(settings, store)
        stack.push_async_callback(daemon.close)
        await daemon.configure(settings)
        web = WebServer(daemon, settings.listen, load_token(settings.state_dir))
        await web.start()
        stack.push_async_callback(web.close)

        url = Address(settings.listen.host, web.port).url
        with suppress(OSError):  # the store has already said so, and commands can read the config
            (settings.state_dir / ADDRESS_FILE).write_text(f"{url}\n")
        log.info("probed %s watches %s; status at %s", __version__, _what(settings), url)
        daemon.start()
        yield daemon, url


def _beat(daemon: Daemon, service: ServiceNotifier) -> None:
    """It is a job of the scheduler, so the ping stops when the probes do."""
    if daemon.alive():
        service.watchdog()
    service.status(daemon.summary())


async def _reload_on(
    hangup: asyncio.Event,
    daemon: Daemon,
    service: ServiceNotifier,
    reload: Callable[[], Settings] | None,
) -> None:
    while await hangup.wait():
        hangup.clear()
        if reload is None:
            log.warning("there is no config to reload")
            continue
        service.reloading()
        try:
            await _apply(daemon, await asyncio.to_thread(reload))
        except ConfigError as error:
            daemon.config_problem = "the last reload was refused, so the old config is in force"
            log.error("reload refused; the old config stays in force")
            for line in str(error).splitlines():
                log.error("%s", line)
        except Exception:
            daemon.config_problem = "a bug in probed spoiled the last reload"
            log.exception(daemon.config_problem)
        service.ready()


async def _apply(daemon: Daemon, settings: Settings) -> None:
    fixed = {key: getattr(daemon.settings, key) for key in _FIXED_AT_START}
    changed = [key for key, value in fixed.items() if getattr(settings, key) != value]
    await daemon.configure(replace(settings, **fixed))
    log.info("config reloaded; watching %s", _what(settings))
    daemon.config_problem = f"restart probed to apply {', '.join(changed)}" if changed else ""
    if changed:
        log.warning(daemon.config_problem)


def _what(settings: Settings) -> str:
    count = len(settings.targets)
    return f"{count} target{'' if count == 1 else 's'}{' in dry run' if settings.dry_run else ''}"
