"""Find the name, unit and container of each process on a GPU."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probed.host import cgroups
from probed.model.gpus import Gpu, GpuProcess
from probed.text import clip, printable, scrub

# The command lines of a system unit's processes, by pid.
UnitProcesses = Callable[[str], Awaitable[Mapping[int, str]]]

NAME_MAX_CHARS = 40
WAIT_S = 5.0  # for the cgroups, and then again for the names
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_MPS_DAEMON = "nvidia-cuda-mps"


class GpuHolders:
    def __init__(self, unit_processes: UnitProcesses | None) -> None:
        self._unit_processes = unit_processes
        self._names: dict[tuple[int, str], str] = {}  # of the last reading, by pid and cgroup

    async def identify(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """A list that may lack a server, or hold it under another owner, becomes None."""
        if not sees_all_processes():
            return [replace(gpu, processes=None) for gpu in gpus]
        pids = {each.pid for gpu in gpus for each in gpu.processes or ()}
        places: dict[int, str] = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_S):
                places = await asyncio.to_thread(cgroups.of_processes, pids) if pids else {}
        self._names = {key: self._names.get(key) or _own_name(key[0]) for key in places.items()}
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_S):
                await self._ask_systemd([key for key, name in self._names.items() if not name])
        return [replace(gpu, processes=self._placed(gpu.processes, places)) for gpu in gpus]

    async def _ask_systemd(self, unnamed: Collection[tuple[int, str]]) -> None:
        """The shipped unit's /proc hides other users' processes, but systemd lists them."""
        for unit in {cgroups.system_unit_of(cgroup) for _, cgroup in unnamed}:
            lines = await self._unit_processes(unit) if self._unit_processes else {}
            for pid, cgroup in unnamed:
                if words := lines.get(pid, "").split():
                    self._names[pid, cgroup] = _clean(words[0].strip("\"'").rpartition("/")[2])

    def _placed(
        self, listed: Sequence[GpuProcess] | None, places: Mapping[int, str]
    ) -> tuple[GpuProcess, ...] | None:
        if listed is None or any(each.pid not in places for each in listed):
            return None
        found = tuple(
            replace(
                each,
                name=self._names[each.pid, places[each.pid]],
                unit=printable(cgroups.owner_of(places[each.pid]).full_name),
                container=cgroups.container_of(places[each.pid]),
            )
            for each in listed
        )
        return None if any(each.name.startswith(_MPS_DAEMON) for each in found) else found


def sees_all_processes() -> bool:
    """Not so in a container with its own pids, unless it is a whole system, nor under WSL."""
    if "microsoft" in os.uname().release.lower():
        return False
    with suppress(OSError):
        namespace = str(Path("/proc/self/ns/pid").readlink())
        return namespace == _FIRST_PID_NAMESPACE or Path("/run/systemd/system").is_dir()
    return False


def _own_name(pid: int) -> str:
    with suppress(OSError):  # not its command line, whose read blocks if it is stuck in a driver
        return _clean(Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
    return ""


def _clean(name: str) -> str:
    return clip(printable(scrub(name)), NAME_MAX_CHARS)
