"""Whose turn it is to restart: one unit at a time on the box, and at most N in a fleet."""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probed.fleet import FleetGate


class Gate:
    def __init__(self, fleet: "FleetGate | None") -> None:
        self._fleet = fleet
        self._loading: tuple[str, str] | None = None  # the key and name of the unit with the GPU
        self._slots: set[str] = set()
        self._fleet_lock = asyncio.Lock()  # keeps a release from overtaking the next acquire
        self._releases: set[asyncio.Task[None]] = set()

    async def enter(self, key: str, name: str) -> str | None:
        """None: go ahead. Otherwise, why not."""
        if self._loading and self._loading[0] != key:
            return f"{self._loading[1]} on this box is restarting first"
        self._loading = key, name
        if self._fleet is None:
            return None
        self._slots.add(key)
        async with self._fleet_lock:
            return await self._fleet.acquire(key)

    def keep(self, key: str, *, box: bool, fleet: bool) -> None:
        """Give back whatever the unit no longer needs."""
        if not box and self._loading and self._loading[0] == key:
            self._loading = None
        if not fleet and key in self._slots:
            self._slots.remove(key)
            task = asyncio.create_task(self._release(key))
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        if self._fleet:
            await self._fleet.close()

    async def _release(self, key: str) -> None:
        async with self._fleet_lock:
            if self._fleet:
                await self._fleet.release(key)
