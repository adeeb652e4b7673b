"""A control group's own memory and its limit, on cgroup v2 or v1, and what the box has left."""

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
    own: float  # bytes that the kernel cannot just drop, as it can a file's cache
    limit: float = NO_LIMIT
    swapped: float = 0


def of_cgroup(cgroup: str) -> MemoryUse | None:
    """None where nothing counts its memory."""
    path = PurePosixPath(cgroup.lstrip("/"))
    if (use := of_stat(_numbers(_mount() / path / "memory.stat"))) is None:
        return None
    limits = (_number(ROOT / each / "memory.max") for each in (path, *path.parents))
    swapped = _number(ROOT / path / "memory.swap.current") or use.swapped
    return MemoryUse(use.own, min([use.limit, *filter(None, limits)]), swapped)


def of_stat(stat: dict[str, int]) -> MemoryUse | None:
    """From the keys of memory.stat, which Docker also passes on."""
    if "anon" in stat:
        return MemoryUse(stat["anon"] + stat.get("shmem", 0))
    if "total_rss" not in stat:
        return None
    own = stat["total_rss"] + stat.get("total_shmem", 0)
    limit = stat.get("hierarchical_memory_limit", NO_LIMIT)
    return MemoryUse(own, limit, stat.get("total_swap", 0))


def cgroup_of_container(container_id: str) -> str:
    """Every engine names it after the id, as `ID`, `docker-ID.scope` or `libpod-ID`."""
    own = re.compile(rf"(docker-|libpod-(payload-)?)?{re.escape(container_id)}(\.scope)?")
    mount = _mount()
    for folder, _, _ in islice(os.walk(mount), CGROUPS_MAX):
        if own.fullmatch(Path(folder).name):
            return folder.removeprefix(str(mount))
    return ""


def room(use: MemoryUse) -> float:
    """Until its limit or the box's, whichever comes first."""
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
