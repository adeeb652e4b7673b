"""Where the stand-in runs: a transient unit where there is a user systemd, else a child process."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from probed.config import Target
from probed.control.systemd.manager import Manager
from probed.host import command
from probed.model.units import Phase

SYSTEMD_WAIT_S = 5.0
LIFE_MAX_S = 60  # of the unit, should the demo be killed


@asynccontextmanager
async def staged(target: Target, port: int) -> AsyncIterator[Target]:
    """Run the stand-in, and give `target` the means to restart it."""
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
    ask = f"import os; os.kill({os.getpid()}, {signal.SIGUSR1:d})"
    try:
        yield replace(target, restart_command=(sys.executable, "-I", "-c", ask))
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
