"""Read processes from /proc, and raise this one's limits. Command lines may hold secrets.

Every call blocks. A process that has exited, or that /proc hides from this user, is left out.
"""

import os
import resource
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from probed.host import cgroups

COMMAND_LINE_MAX_BYTES = 32 * 1024
THREADS_MAX = 4096
FILES_WANTED = 16_384  # a socket for each of 1,000 targets, and two for each client


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, FILES_WANTED)
    # The shipped unit sets the limit itself, and its sandbox forbids this call.
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def pids_near(cgroup: str) -> list[int]:
    """The processes in a cgroup, or all of them if the kernel named no cgroup."""
    if cgroup:
        return cgroups.pids(cgroup)
    return [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal()]


def command_line(pid: int) -> str:
    with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
        words = file.read(COMMAND_LINE_MAX_BYTES)
        return words.replace(b"\0", b" ").strip().decode(errors="replace")
    return ""


def command_lines(pids: Iterable[int]) -> list[str]:
    return list(filter(None, map(command_line, pids)))


def parent_of(pid: int) -> int | None:
    with suppress(OSError, IndexError):
        # The fields begin after the program's name, which may itself hold spaces and brackets.
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def holding(inode: int, cgroup: str, wanted: Callable[[str], object] = bool) -> dict[int, str]:
    """The command lines, by pid, of the processes that have a socket open.

    Reading a process's descriptors is slow, so only those with a `wanted` command line are read.
    """
    return {
        pid: line
        for pid in pids_near(cgroup)
        if (line := command_line(pid)) and wanted(line) and inode in socket_inodes(pid)
    }


def socket_inodes(pid: int) -> set[int]:
    inodes = set()
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                link = os.readlink(descriptor)  # noqa: PTH115 - a Path for each costs ten times more
                if link.startswith("socket:["):
                    inodes.add(int(link[8:-1]))
    return inodes


class CpuWait:
    """How long some processes have waited for a CPU, from the scheduler's count for each thread.

    The total only rises, although threads come and go.
    """

    def __init__(self, pids: Collection[int]) -> None:
        self.pids = pids
        self._waited_ns: dict[str, int] = {}
        self._total_ns = 0

    def read_s(self, others: Iterable[int]) -> float | None:
        """The total so far. Descendants among `others` count too, as one may run the model."""
        now = _waited_ns(_with_descendants(self.pids, others))
        if not now:
            return None
        # Take the thread that waited longest: a sum over threads could rise faster than the clock.
        rises = (waited - self._waited_ns.get(thread, 0) for thread, waited in now.items())
        self._total_ns += max(0, *rises)
        self._waited_ns = now
        return self._total_ns / 1e9


def _with_descendants(pids: Collection[int], others: Iterable[int]) -> set[int]:
    parents = {pid: parent_of(pid) for pid in others}
    family = set(pids)
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def _waited_ns(pids: Iterable[int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for pid in pids:
        with suppress(OSError):
            for thread in islice(Path(f"/proc/{pid}/task").iterdir(), THREADS_MAX - len(found)):
                with suppress(OSError, IndexError):
                    found[thread.name] = int((thread / "schedstat").read_text().split()[1])
    return found
