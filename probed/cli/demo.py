"""`probed demo`: break a stand-in server, and narrate how the real daemon heals it.

The stand-in runs as a transient unit if the user has a systemd, and else as a child process.
"""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from probed.cli import Problem
from probed.cli.terminal import plain, show
from probed.config import Address, Settings, Target
from probed.host import command
from probed.model.status import State
from probed.model.units import Outcome, Phase
from probed.text import duration, quote
from probed.transport import Transport

if TYPE_CHECKING:
    from probed.daemon.app import Daemon

DEMO_MAX_S = 25.0
PAUSE_S = 1.5  # gives the reader time to read
POLL_S = 0.05
SYSTEMD_WAIT_S = 5.0
LIFE_MAX_S = 60  # systemd stops the stand-in after this, should the demo be killed

_COLOURS = {logging.INFO: "green", logging.WARNING: "yellow"}


@click.command()
def demo() -> None:
    """Watch probed notice and heal a broken server. Needs no root, model or network."""
    logging.basicConfig(handlers=[_LogPrinter()])
    logging.getLogger("probed").setLevel(logging.INFO)
    try:
        asyncio.run(_play())
    except TimeoutError:
        raise Problem("the stand-in was not healed in time; the log above says why", 2) from None
    _say("Next: `probed check URL` probes your own server, and `probed init` writes its config.")


class _LogPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        colour = _COLOURS.get(record.levelno, "red")
        show([plain("   probed | ", "dim").append(plain(record.getMessage(), colour))])


def _say(line: str) -> None:
    """Print a heading, or an indented line that continues one."""
    show([plain(line)] if line.startswith(" ") else [plain(""), plain(line, "bold")])


async def _play() -> None:
    """Raises TimeoutError if the stand-in is not healed."""
    from probed.daemon.run import running  # not at the top, which `probed --help` imports

    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    target = Target(name="chat", url=url, interval=1, retry_interval=0.5, timeout=5, turn_wait=5)
    with tempfile.TemporaryDirectory(prefix="probed-demo-") as state_dir:
        async with _stand_in(target, port) as target, asyncio.timeout(DEMO_MAX_S):
            where = f"the systemd user unit {target.unit}" if target.unit else "a child process"
            _say(f"1. A stand-in model server starts as {where}.")
            _say(f'   probed asks it every second: "{target.prompt}".')
            settings = Settings(
                targets={target.name: target}, state_dir=Path(state_dir), listen=Address(port=0)
            )
            async with running(settings) as (daemon, _):
                await _break_and_watch(daemon, target)


async def _break_and_watch(daemon: "Daemon", target: Target) -> None:
    while daemon.target(target.name).state is not State.HEALTHY:
        await asyncio.sleep(POLL_S)
    await asyncio.sleep(PAUSE_S)
    async with Transport() as transport:
        await transport.fetch("POST", f"{target.url}/break", timeout_s=target.timeout)
        health = await transport.fetch("GET", f"{target.url}/health", timeout_s=target.timeout)
    _say(f"2. The model goes bad, and its /health still says {health.status}.")
    _say("   probed confirms the failure before it acts.")
    while not (cured := [i for i in await daemon.incidents(None, 1) if i.outcome is Outcome.CURED]):
        await asyncio.sleep(POLL_S)

    incident = await daemon.incident(cured[0].id) or cured[0]
    before = incident.evidence["probes"][-1]["text"]
    after = daemon.target(target.name).last_probe
    _say(
        f"3. Healed in {duration(incident.recover_s or 0)}, with the evidence kept as an incident."
    )
    _say(f"   Before: {quote(before, 40)}   After: {quote(after.text if after else '')}")


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


@asynccontextmanager
async def _stand_in(target: Target, port: int) -> AsyncIterator[Target]:
    """Run the stand-in, and yield `target` with the unit or command that restarts it."""
    argv = [sys.executable, "-I", str(Path(__file__).with_name("standin.py")), str(port)]
    unit = f"probed-demo-{port}.service"
    run = ["systemd-run", "--user", "--collect", f"--unit={unit}", f"-pRuntimeMaxSec={LIFE_MAX_S}"]
    if await _has_user_systemd(unit) and await _succeeds([*run, *argv]):
        try:
            yield replace(target, unit=unit, scope="user")
        finally:
            await _succeeds(["systemctl", "--user", "stop", unit])
        return

    child = _Child(argv)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, child.restart)
    send_signal = f"import os; os.kill({os.getpid()}, {signal.SIGUSR1:d})"
    try:
        yield replace(target, restart_command=(sys.executable, "-I", "-c", send_signal))
    finally:
        loop.remove_signal_handler(signal.SIGUSR1)
        child.stop()


class _Child:
    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._start()

    def restart(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._argv, stderr=subprocess.DEVNULL)


async def _has_user_systemd(unit: str) -> bool:
    from probed.control.systemd.manager import Manager

    manager = Manager("user")
    try:
        return (await manager.status(unit)).phase is not Phase.UNKNOWN
    finally:
        manager.close()


async def _succeeds(argv: list[str]) -> bool:
    try:
        return (await command.run(argv, SYSTEMD_WAIT_S)).code == 0
    except OSError:
        return False
