"""The real daemon as a process that can crash and is then started again."""

import asyncio
import time
from contextlib import AsyncExitStack
from functools import partial

from probed.daemon.host import Outside
from probed.daemon.run import running
from probed.store import Store
from tests.simulation.network import SimulatedTransport

DOWN_S = (1, 30, 600)


class Probed:
    def __init__(self, world, settings):
        self.settings = settings
        self.daemon = None  # while it is down
        self.started = 0.0
        self.ran_s = 0.0  # in all, up to its last crash
        self.connected = False
        self._world, self._rng = world, world.rng("probed")
        self._crashed = asyncio.Event()

    async def reach_out(self):
        """Every stand-in calls this first. From a dead probed, nothing reaches the world."""
        if not self.connected:
            await asyncio.Event().wait()

    def crash(self):
        if self.daemon:
            restarting = any(s.job and not s.stopped for s in self._world.services.values())
            self._world.note("crash in a restart" if restarting else "crash")
            self.daemon, self.connected = None, False
            self._crashed.set()

    async def keep_running(self):
        while True:
            async with AsyncExitStack() as stack:
                store = await self._start(stack)
                try:
                    await self._crashed.wait()
                finally:
                    self.daemon, self.connected = None, False
                    self.ran_s += time.monotonic() - self.started
                    await store.close()  # first, so that nothing it does from here on is kept
                    self._cancel_its_tasks()
            self._cancel_its_tasks()
            await asyncio.sleep(self._rng.choice(DOWN_S))

    async def _start(self, stack):
        world, settings = self._world, self.settings
        self._crashed.clear()
        self.started, self.connected = time.monotonic(), True
        store = Store.open(settings.state_dir, retention_s=settings.retention)
        outside = Outside(store, world.system, partial(SimulatedTransport, world))
        self.daemon, _ = await stack.enter_async_context(running(settings, outside=outside))
        world.note("probed starts")
        return store

    def _cancel_its_tasks(self):
        for task in asyncio.all_tasks() - self._world.tasks.keys():
            if not self._world.proxy.owns(task):
                task.cancel()
