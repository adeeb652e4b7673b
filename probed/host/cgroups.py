"""Find a cgroup, read its processes and counters, and tell which unit it belongs to."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from probed.model.units import Scope

CGROUPS_MAX = 20_000
PROCESSES_MAX = 256

_MOUNTS = ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
_USER_MANAGER = re.compile(r"user@(\d+)\.service")


class CgroupOwner(NamedTuple):
    unit: str | None = None
    scope: Scope = "system"
    manager_uid: int | None = None  # of a user unit


def owner_of(cgroup: str) -> CgroupOwner:
    """The unit that a cgroup belongs to: the outermost, as any below it are a container's."""
    # systemd puts `_` before a name that could be taken for one of the kernel's files.
    names = [name.removeprefix("_") for name in cgroup.split("/") if name]
    units = [name for name in names if not name.endswith(".slice")]
    if not units or not units[0].endswith((".service", ".socket", ".scope")):
        return CgroupOwner()
    manager = _USER_MANAGER.fullmatch(units[0])
    if manager and units[1:] and units[1] != "init.scope":
        return CgroupOwner(units[1], "user", int(manager[1]))
    return CgroupOwner(units[0])


def manager_of(init_scope: str) -> CgroupOwner:
    """Which service manager runs in an `init.scope`. It has a unit only if it is a container's."""
    manager = _USER_MANAGER.fullmatch(owner_of(init_scope).unit or "")
    if manager:
        return CgroupOwner(None, "user", int(manager[1]))
    return CgroupOwner() if init_scope == "/init.scope" else owner_of(init_scope)


def paths(ids: Collection[int]) -> dict[int, str]:
    """Find cgroups by id, which is the inode of their folder. It walks the whole tree."""
    mount = _mount()
    found: dict[int, str] = {}
    for folder, _, _ in islice(os.walk(mount), CGROUPS_MAX) if mount and ids else ():
        with suppress(OSError):
            if (inode := Path(folder).stat().st_ino) in ids:
                found[inode] = folder.removeprefix(mount) or "/"
        if len(found) == len(ids):
            break
    return found


def pids(cgroup: str) -> list[int]:
    try:
        listed = Path(_mount() + cgroup, "cgroup.procs").read_text().split()
    except OSError:
        return []
    return [int(pid) for pid in listed[:PROCESSES_MAX]]


def cpu_wait_s(cgroup: str) -> float | None:
    """The seconds for which some of its threads waited for a CPU. None without PSI."""
    return _stalled_s(Path(_mount() + cgroup, "cpu.pressure"))


def host_cpu_wait_s() -> float | None:
    """The same, for all of this machine's threads."""
    return _stalled_s(Path("/proc/pressure/cpu"))


def _stalled_s(pressure: Path) -> float | None:
    with suppress(OSError):
        if some := re.match(r"some .*total=(\d+)", pressure.read_text()):
            return int(some[1]) / 1e6
    return None


def frozen(cgroup: str) -> bool | None:
    """Whether it has been told to freeze. None if unreadable."""
    with suppress(OSError):
        return Path(_mount() + cgroup, "cgroup.freeze").read_bytes().startswith(b"1")
    return None


def _mount() -> str:
    return next((mount for mount in _MOUNTS if Path(mount, "cgroup.controllers").exists()), "")
