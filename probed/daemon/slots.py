"""The fleet's restart slots that this box holds."""

import asyncio

from probed.fleet import FleetGate
from probed.tasks import Tasks


class FleetSlots:
    def __init__(self, fleet: FleetGate | None) -> None:
        self._fleet = fleet
        self._held: set[str] = set()  # or asked for; by the unit's key
        self._lock = asyncio.Lock()  # keeps a release from overtaking the next acquire
        self._tasks = Tasks()

    async def acquire(self, key: str) -> str | None:
        """None: go ahead. Otherwise, why not."""
        self._held.add(key)
        return await self._acquire(key)

    def keep(self, key: str, *, needed: bool) -> None:
        """Give back a slot that is no longer needed, or take up one that an earlier probed held."""
        if needed != (key in self._held):
            self._held ^= {key}
            self._tasks.start(self._acquire(key) if needed else self._release(key))

    async def close(self) -> None:
        await self._tasks.wait()
        if self._fleet:
            await self._fleet.close()

    async def _acquire(self, key: str) -> str | None:
        async with self._lock:
            refusal = await self._fleet.acquire(key) if self._fleet else None
        if refusal:
            self._held.discard(key)
        return refusal

    async def _release(self, key: str) -> None:
        async with self._lock:
            if self._fleet:
                await self._fleet.release(key)
