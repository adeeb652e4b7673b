"""What this host shows of a target's server, through its unit and its port."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from probed.activity.signs import HostSignals
from probed.control.kinds import Control
from probed.control.systemd import ports
from probed.model.probes import SERVER

T = TypeVar("T")

FLOWS_WAIT_S = 0.5
COMMAND_LINES_WAIT_S = 5.0
REUSE_FACTOR = 20  # so that scans of one port take at most a twentieth of a core


class Scanner:
    """Reads /proc and netlink in one thread, since many at once would starve the event loop.

    Targets on one port share a scan.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "scanner")
        self._scans: dict[object, asyncio.Future[Any]] = {}

    async def scan(self, read: Callable[[str], T], url: str, wait_s: float) -> T | None:
        """None if it takes longer than `wait_s`."""
        key = read, urlsplit(url)[:2]
        if key not in self._scans:
            loop = asyncio.get_running_loop()
            self._scans[key] = loop.run_in_executor(self._thread, _timed, read, url)
            self._scans[key].add_done_callback(partial(self._expire, key))
        scan = self._scans[key]
        if not scan.done():
            await asyncio.wait([scan], timeout=wait_s)
        return scan.result()[0] if scan.done() else None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _expire(self, key: object, scan: asyncio.Future[Any]) -> None:
        cost_s = 0 if scan.cancelled() or scan.exception() else scan.result()[1]
        scan.get_loop().call_later(cost_s * REUSE_FACTOR, self._scans.pop, key)


class LocalSignals(HostSignals):
    def __init__(self, url: str, control_of: Callable[[str], Control], scanner: Scanner) -> None:
        self.behind_proxy = False
        self._url, self._control_of, self._scanner = url, control_of, scanner

    async def cpu_s(self, model: str) -> float | None:
        return await self._control_of(model).cpu_s()

    async def cpu_wait_s(self, model: str) -> float | None:
        wait_s = await self._control_of(model).cpu_wait_s()
        if wait_s is None and not self.behind_proxy:
            return await self._scanner.scan(ports.cpu_wait_s, self._url, FLOWS_WAIT_S)
        return wait_s

    async def work_done(self, model: str) -> Mapping[str, float]:
        return await self._control_of(model).work_done()

    async def flows(self) -> Mapping[int, tuple[int, int]] | None:
        flows = await self._scanner.scan(_flows, self._url, FLOWS_WAIT_S)
        # Users may reach the server past a proxy, so an empty port there shows nothing.
        return None if self.behind_proxy and not flows else flows

    async def command_lines(self, pattern: str) -> list[str]:
        lines = await self._control_of(SERVER).command_lines()
        read = _lines_that_match(pattern)
        return lines or await self._scanner.scan(read, self._url, COMMAND_LINES_WAIT_S) or []


def _timed(read: Callable[[str], T], url: str) -> tuple[T, float]:
    began = time.thread_time()
    return read(url), time.thread_time() - began


def _flows(url: str) -> dict[int, tuple[int, int]] | None:
    flows = ports.flows(url)
    return None if flows is None else {key: (f.sent, f.received) for key, f in flows.items()}


@cache  # the same function each time, so that targets share its scans
def _lines_that_match(pattern: str) -> Callable[[str], list[str]]:
    return lambda url: ports.command_lines(url, pattern)
