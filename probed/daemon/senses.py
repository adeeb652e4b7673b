"""What this host shows of a target's server, through its unit and its port."""

import asyncio
from collections.abc import Callable, Mapping

from probed.daemon.handles import Handle
from probed.systemd import ports


class HostSenses:
    def __init__(self, url: str, handle: Callable[[], Handle]) -> None:
        """`handle` is asked each time, since a target's unit can change with its model."""
        self._url = url
        self._handle = handle

    async def cpu_s(self) -> float | None:
        return await self._handle().cpu_s()

    async def work_done(self) -> Mapping[str, float]:
        return await self._handle().work_done()

    async def flows(self) -> Mapping[int, tuple[int, int]] | None:
        flows = await asyncio.to_thread(ports.flows, self._url)
        return None if flows is None else {k: (f.sent, f.received) for k, f in flows.items()}

    async def command_lines(self) -> list[str]:
        lines = await self._handle().command_lines()
        return lines or await asyncio.to_thread(ports.command_lines, self._url)
