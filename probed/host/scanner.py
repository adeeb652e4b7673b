"""Read sockets, processes and cgroups off the event loop, and share the results between targets."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from probed.host import cgroups, processes, programs, sockets
from probed.host.cgroups import CgroupOwner
from probed.host.processes import CpuWait
from probed.host.sockets import LISTEN, Flow, TcpSocket

T = TypeVar("T")

SIGNAL_WAIT_S = 0.5
COMMAND_LINES_WAIT_S = 5.0
REUSE_FACTOR = 20  # a result is reused for this many times the CPU time that it cost
CGROUPS_KEPT = 8192
SERVERS_KEPT = 4096

_CONTAINER_SCOPE = re.compile(r"(docker|libpod)-[0-9a-f]{64}\.scope")


class Scanner:
    """Scans run in one thread, since many threads at once would starve the event loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "scanner")
        self._results: dict[Hashable, asyncio.Future[Any]] = {}
        # Only the thread touches these.
        self._cgroups: dict[int, str] = {}  # by id
        self._cpu_waits: dict[int, CpuWait] = {}  # by the listening socket's cookie

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        for result in self._results.values():
            result.cancel()

    async def flows(self, url: str) -> dict[int, Flow] | None:
        """Other processes' connections to a local URL's port. None if unknown."""
        with suppress(TimeoutError):
            return await self.scan(_key("flows", url), partial(sockets.flows, url), SIGNAL_WAIT_S)
        return None

    async def cpu_wait_s(self, url: str) -> float | None:
        """A rising count of the seconds that a local URL's server has waited for a CPU."""
        with suppress(OSError):  # which includes a time-out
            return await self.scan(_key("wait", url), partial(self._cpu_wait_s, url), SIGNAL_WAIT_S)
        return None

    async def host_cpu_wait_s(self) -> float | None:
        """The same count for anything on this machine."""
        return cgroups.host_cpu_wait_s()

    async def command_lines(self, url: str, pattern: str) -> list[str]:
        """The result of `port_command_lines`, or [] if it takes too long."""
        with suppress(TimeoutError):
            read = partial(port_command_lines, url, pattern)
            return await self.scan(_key(("lines", pattern), url), read, COMMAND_LINES_WAIT_S)
        return []

    async def listening(self, url: str) -> tuple[TcpSocket, str] | None:
        """The socket that listens on a local URL's port, and its cgroup. Raises OSError."""

        def read() -> tuple[TcpSocket, str] | None:
            sock = sockets.listening_socket(url)
            return (sock, self._cgroup_of(sock)) if sock else None

        return await self.scan(_key("listening", url), read)

    async def all_listening(self) -> list[tuple[TcpSocket, str]]:
        """Every listening TCP socket, and its cgroup. Raises OSError."""
        return await self.scan(
            "all listening", lambda: [(s, self._cgroup_of(s)) for s in sockets.tcp_sockets(LISTEN)]
        )

    async def listening_by_owner(self) -> dict[CgroupOwner, set[int]]:
        """The TCP ports on which each unit listens. Raises OSError."""

        def read() -> dict[CgroupOwner, set[int]]:
            found: dict[CgroupOwner, set[int]] = {}
            for sock in sockets.tcp_sockets(LISTEN):
                found.setdefault(cgroups.owner_of(self._cgroup_of(sock)), set()).add(sock.port)
            return found

        return await self.scan("by owner", read)

    async def scan(self, key: Hashable, read: Callable[[], T], wait_s: float | None = None) -> T:
        """Run a blocking `read` in the thread, and cache its result as `cached` does."""

        def timed() -> tuple[T, float]:
            began = time.thread_time()
            return read(), (time.thread_time() - began) * REUSE_FACTOR

        loop = asyncio.get_running_loop()
        return await self.cached(key, lambda: loop.run_in_executor(self._thread, timed), wait_s)

    async def cached(
        self,
        key: Hashable,
        read: Callable[[], Awaitable[tuple[T, float]]],
        wait_s: float | None = None,
    ) -> T:
        """Share one `read` between all callers with this key. It returns a value and its lifetime.

        Raises TimeoutError after `wait_s`, and leaves the read running for later callers.
        """
        if key not in self._results:
            self._results[key] = asyncio.ensure_future(read())
            self._results[key].add_done_callback(partial(self._expire, key))
        result: asyncio.Future[tuple[T, float]] = self._results[key]
        if not result.done():
            await asyncio.wait([result], timeout=wait_s)
        if not result.done() or result.cancelled():
            raise TimeoutError
        return result.result()[0]

    def _expire(self, key: Hashable, result: asyncio.Future[Any]) -> None:
        if result.cancelled() or result.exception():
            del self._results[key]
        else:
            result.get_loop().call_later(result.result()[1], self._results.pop, key)

    def _cgroup_of(self, sock: TcpSocket) -> str:
        if sock.cgroup_id and sock.cgroup_id not in self._cgroups:
            if len(self._cgroups) >= CGROUPS_KEPT:
                self._cgroups.clear()
            # Walking the cgroup tree is slow, so look for every listener's cgroup in one walk.
            ids = {s.cgroup_id for s in (sock, *sockets.tcp_sockets(LISTEN)) if s.cgroup_id}
            ids -= self._cgroups.keys()
            self._cgroups |= dict.fromkeys(ids, "") | cgroups.paths(ids)
        return self._cgroups.get(sock.cgroup_id or 0, "")

    def _cpu_wait_s(self, url: str) -> float | None:
        if (sock := sockets.listening_socket(url)) is None:
            return None
        cgroup = self._cgroup_of(sock)
        if (wait := self._cpu_waits.pop(sock.cookie, None)) is None:
            wait = CpuWait(list(processes.holding(sock.inode, cgroup)))
        self._cpu_waits[sock.cookie] = wait  # at the end, so that the longest unused goes first
        if len(self._cpu_waits) > SERVERS_KEPT:
            del self._cpu_waits[next(iter(self._cpu_waits))]
        if wait.pids:
            return wait.read_s(processes.pids_near(cgroup))
        # /proc hides the server. Its cgroup's count will do, if nothing else runs in that cgroup.
        unit = cgroups.owner_of(cgroup).unit
        alone = not programs.why_not_restartable(unit, []) or _CONTAINER_SCOPE.fullmatch(unit or "")
        return cgroups.cpu_wait_s(cgroup) if alone else None


def port_command_lines(url: str, pattern: str = "") -> list[str]:
    """The command lines that match `pattern`, of the processes that hold a local URL's port.

    It blocks, and the lines may hold secrets.
    """
    if (sock := sockets.listening_socket(url)) is None:
        return []
    cgroup = cgroups.paths([sock.cgroup_id]).get(sock.cgroup_id, "") if sock.cgroup_id else ""
    return list(processes.holding(sock.inode, cgroup, re.compile(pattern).search).values())


def _key(what: Hashable, url: str) -> Hashable:
    """URLs that differ only in their path lead to the same port."""
    return what, urlsplit(url)[:2]
