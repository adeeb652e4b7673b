"""Whose turn it is to restart: one unit at a time on the box, and at most N in a fleet."""

import asyncio

from probed.fleet import FleetGate


class Gate:
    def __init__(self, fleet: FleetGate | None) -> None:
        self._fleet = fleet
        self._loading: tuple[str, str] | None = None  # the key and name of the unit with the GPU
        self._slots: set[str] = set()  # held, or asked for
        self._fleet_lock = asyncio.Lock()  # keeps a release from overtaking the next acquire
        self._errands: set[asyncio.Task[object]] = set()

    async def enter(self, key: str, name: str) -> str | None:
        """None: go ahead. Otherwise, why not."""
        if self._loading and self._loading[0] != key:
            return f"{self._loading[1]} on this box is restarting first"
        self._loading = key, name
        self._slots.add(key)
        return await self._acquire(key)

    def keep(self, key: str, name: str, *, box: bool, fleet: bool) -> None:
        """Give back what the unit no longer needs, and take up what an earlier probed held."""
        if box and self._loading is None:
            self._loading = key, name
        elif not box and self._loading and self._loading[0] == key:
            self._loading = None
        if fleet != (key in self._slots):
            self._slots ^= {key}
            task = asyncio.create_task(self._acquire(key) if fleet else self._release(key))
            self._errands.add(task)
            task.add_done_callback(self._errands.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._errands)
        if self._fleet:
            await self._fleet.close()

    async def _acquire(self, key: str) -> str | None:
        async with self._fleet_lock:
            refusal = await self._fleet.acquire(key) if self._fleet else None
        if refusal:
            self._slots.discard(key)
        return refusal

    async def _release(self, key: str) -> None:
        async with self._fleet_lock:
            if self._fleet:
                await self._fleet.release(key)
