"""Read a cgroup's memory use and limit, on cgroup v2 or v1, and how much more it can take."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from probed.host.cgroups import CGROUPS_MAX

ROOT = Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")
NO_LIMIT = float("inf")


class MemoryUse(NamedTuple):
    own: float  # bytes, without the file cache, which the kernel can drop
    limit: float = NO_LIMIT
    swapped: float = 0


def of_cgroup(cgroup: str) -> MemoryUse | None:
    """A cgroup's memory, with the lowest limit above it. None if memory is not accounted."""
    path = PurePosixPath(cgroup.lstrip("/"))
    if (use := of_stat(_numbers(_mount() / path / "memory.stat"))) is None:
        return None
    limits = (_number(ROOT / each / "memory.max") for each in (path, *path.parents))
    swapped = _number(ROOT / path / "memory.swap.current") or use.swapped
    return MemoryUse(use.own, min([use.limit, *filter(None, limits)]), swapped)


def of_stat(stat: dict[str, int]) -> MemoryUse | None:
    """Memory use from the keys of memory.stat, which Docker also passes on."""
    if "anon" in stat:
        return MemoryUse(stat["anon"] + stat.get("shmem", 0))
    if "total_rss" not in stat:
        return None
    own = stat["total_rss"] + stat.get("total_shmem", 0)
    limit = stat.get("hierarchical_memory_limit", NO_LIMIT)
    return MemoryUse(own, limit, stat.get("total_swap", 0))


def cgroup_of_container(container_id: str) -> str:
    """Find a container's cgroup, which is named `ID`, `docker-ID.scope` or `libpod-ID`."""
    own = re.compile(rf"(docker-|libpod-(payload-)?)?{re.escape(container_id)}(\.scope)?")
    mount = _mount()
    for folder, _, _ in islice(os.walk(mount), CGROUPS_MAX):
        if own.fullmatch(Path(folder).name):
            return folder.removeprefix(str(mount))
    return ""


def room(use: MemoryUse) -> float:
    """The bytes left until its limit or the machine's, whichever comes first."""
    available_kb = _numbers(MEMINFO).get("MemAvailable:", NO_LIMIT)
    return max(min(use.limit - use.own, available_kb * 1024), 0)


def _mount() -> Path:
    return ROOT if (ROOT / "cgroup.controllers").exists() else ROOT / "memory"


def _numbers(path: Path) -> dict[str, int]:
    with suppress(OSError):
        return {key: int(n) for key, n in re.findall(r"(?m)^(\S+) +(\d+)", path.read_text())}
    return {}


def _number(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return None
