"""The real daemon in the test's own event loop, with a restart command that reaches back into it.

async with FakeLlama() as server, Restarter(server.heal) as restarter:
    async with probed(tmp_path, chat={"url": server.url, **restarter.config}) as daemon:
        await daemon.reaches("healthy")
"""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager

import yaml

from probed.config.loader import load
from probed.daemon.run import running
from tests.support.waiting import until

QUICK = {
    "interval": 0.05,
    "retry_interval": 0.02,
    "timeout": 10,
    "grace": 30,
    "cooldown": 0,
}


class Restarter:
    """Each run of its `restart_command` calls `effect` and is noted in `times`."""

    def __init__(self, effect=lambda: None):
        self.effect = effect
        self.times = []

    @property
    def count(self):
        return len(self.times)

    @property
    def config(self):
        script = f"exec 3<>/dev/tcp/127.0.0.1/{self._port} && read -ru3"
        return {"restart_command": ["bash", "-c", script]}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._restart, "127.0.0.1", 0)
        self._port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _restart(self, _reader, writer):
        self.times.append(time.monotonic())
        if inspect.isawaitable(done := self.effect()):
            await done
        writer.write(b"done\n")
        writer.close()


def write_config(folder, targets, **top):
    config = {"listen": "127.0.0.1:0", "state_dir": str(folder / "state"), "defaults": QUICK}
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(config | top | {"targets": targets}, sort_keys=False))
    return path


class Running:
    def __init__(self, core, url, name):
        self.core, self.url, self._name = core, url, name

    def status(self, name=None):
        return self.core.target(name or self._name)

    async def shows(self, check, name=None):
        """Wait until `check(status)` holds, and return that status."""
        try:
            return await until(lambda: check(status := self.status(name)) and status)
        except AssertionError:
            raise AssertionError(f"never came; last status: {self.status(name)}") from None

    async def reaches(self, state, name=None, **fields):
        wanted = {"state": state, **fields}
        return await self.shows(lambda s: all(getattr(s, k) == v for k, v in wanted.items()), name)

    async def incidents(self):
        """With their evidence, newest first."""
        return [await self.core.incident(each.id) for each in await self.core.incidents(None, 100)]

    def probe_count(self, name=None):
        return sum(self.status(name).tally.probes.values())

    async def probes(self, count, name=None):
        """Wait for this many more verdicts."""
        goal = self.probe_count(name) + count
        return await self.shows(lambda _: self.probe_count(name) >= goal, name)


@asynccontextmanager
async def probed(folder, top=None, **targets):
    path = write_config(folder, targets, **(top or {}))
    async with running(load(path), lambda: load(path)) as (core, url):
        yield Running(core, url, next(iter(targets)))
