"""The real daemon as a process that can crash and is then started again."""

import asyncio
import time
from contextlib import AsyncExitStack
from unittest.mock import patch

from probed.daemon.run import running
from probed.store import Store

DOWN_S = (1, 30, 600)


class Probed:
    def __init__(self, world, settings):
        self.settings = settings
        self.daemon = None  # while it is down
        self.started = 0.0
        self.connected = False
        self._world, self._rng = world, world.rng("probed")
        self._crashed = asyncio.Event()

    async def reach_out(self):
        """Every edge calls this first. From a dead probed, nothing reaches the world."""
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
                    await store.close()  # first, so that nothing it does from here on is kept
                    self._cancel_its_tasks()
            self._cancel_its_tasks()
            await asyncio.sleep(self._rng.choice(DOWN_S))

    async def _start(self, stack):
        stores, real_open = [], Store.open

        def open_store(*args, **options):
            stores.append(real_open(*args, **options))
            return stores[-1]

        self._crashed.clear()
        self.started, self.connected = time.monotonic(), True
        with patch.object(Store, "open", open_store):
            self.daemon, _ = await stack.enter_async_context(running(self.settings))
        self._world.note("probed starts")
        return stores[0]

    def _cancel_its_tasks(self):
        for task in asyncio.all_tasks() - self._world.tasks.keys():
            task.cancel()
