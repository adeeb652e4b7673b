"""The demo's three acts."""

import asyncio
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from probed.cli.demo.stage import staged
from probed.config import Address, Settings, Target
from probed.daemon.app import Daemon
from probed.daemon.run import running
from probed.model.status import State
from probed.model.units import Outcome
from probed.text import duration, quote
from probed.transport import Transport

PLAY_MAX_S = 25.0
PAUSE_S = 1.5  # for reading
POLL_S = 0.05


async def play(say: Callable[[str], None]) -> None:
    """Raises TimeoutError if the stand-in is not healed."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    target = Target(name="chat", url=url, interval=1, retry_interval=0.5, timeout=5, turn_wait=5)
    with tempfile.TemporaryDirectory(prefix="probed-demo-") as state_dir:
        async with staged(target, port) as target, asyncio.timeout(PLAY_MAX_S):
            where = f"the systemd user unit {target.unit}" if target.unit else "a child process"
            say(f"1. A stand-in model server starts as {where}.")
            say(f'   probed asks it every second: "{target.prompt}".')
            settings = Settings(
                targets={target.name: target}, state_dir=Path(state_dir), listen=Address(port=0)
            )
            async with running(settings) as (daemon, _):
                await _break_and_watch(daemon, target, say)


async def _break_and_watch(daemon: Daemon, target: Target, say: Callable[[str], None]) -> None:
    while daemon.target(target.name).state is not State.HEALTHY:
        await asyncio.sleep(POLL_S)
    await asyncio.sleep(PAUSE_S)
    async with Transport() as transport:
        await transport.fetch("POST", f"{target.url}/break", timeout_s=target.timeout)
        health = await transport.fetch("GET", f"{target.url}/health", timeout_s=target.timeout)
    say(f"2. The model goes bad, and its /health still says {health.status}.")
    say("   probed confirms the failure before it acts.")
    while not (cured := [i for i in await daemon.incidents(None, 1) if i.outcome is Outcome.CURED]):
        await asyncio.sleep(POLL_S)

    incident = await daemon.incident(cured[0].id) or cured[0]
    before = incident.evidence["probes"][-1]["text"]
    after = daemon.target(target.name).last_probe
    say(f"3. Healed in {duration(incident.recover_s or 0)}, with the evidence kept as an incident.")
    say(f"   Before: {quote(before, 40)}   After: {quote(after.text if after else '')}")


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])
