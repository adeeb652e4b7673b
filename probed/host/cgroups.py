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
_CONTAINER = re.compile(
    r"(?:(?:docker|libpod|libpod-payload|cri-containerd|crio|nerdctl)-)?([0-9a-f]{64})(?:\.scope)?"
)
_V1_MOUNT = "/sys/fs/cgroup/systemd"


class CgroupOwner(NamedTuple):
    unit: str | None = None
    scope: Scope = "system"
    manager_uid: int | None = None  # of a user unit

    @property
    def full_name(self) -> str:
        """A name that no unit of another manager has."""
        return f"{self.unit} of uid {self.manager_uid}" if self.scope == "user" else self.unit or ""


def own_unit(unit: str, scope: Scope) -> CgroupOwner:
    """A unit of the system's manager, or of this user's."""
    return CgroupOwner(unit, scope, os.getuid() if scope == "user" else None)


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


def system_unit_of(cgroup: str) -> str:
    """The unit of the system's manager that holds a cgroup, however deep inside."""
    owner = owner_of(cgroup)
    return f"user@{owner.manager_uid}.service" if owner.scope == "user" else owner.unit or "-.slice"


def container_of(cgroup: str) -> str:
    """The full id of the outermost container that a cgroup belongs to, or ""."""
    return next((found[1] for found in map(_CONTAINER.fullmatch, cgroup.split("/")) if found), "")


def holds_container(cgroup: str) -> bool:
    with suppress(OSError):
        folder = Path((_mount() or _V1_MOUNT) + cgroup) if cgroup else None
        return any(container_of(entry.name) for entry in folder.iterdir()) if folder else False
    return False


def of_processes(wanted: Collection[int]) -> dict[int, str]:
    """Each process's cgroup, if it can be found. For those that /proc hides, it walks the tree."""
    found = {pid: cgroup for pid in wanted if (cgroup := _of_process(pid))}
    mount, missing = _mount() or _V1_MOUNT, {str(pid) for pid in wanted if pid} - {*map(str, found)}
    for folder, _, _ in islice(os.walk(mount), CGROUPS_MAX):
        if not missing:
            break
        with suppress(OSError):
            here = missing.intersection(Path(folder, "cgroup.procs").read_text().split())
            found |= dict.fromkeys(map(int, here), folder.removeprefix(mount) or "/")
            missing -= here
    return found


def _of_process(pid: int) -> str:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/cgroup").read_text(errors="replace").splitlines()
        by_kind = {kind: path for _, kind, path in (line.split(":", 2) for line in lines)}
        cgroup = max(by_kind.get("", ""), by_kind.get("name=systemd", ""), key=len)
        # Seen from a container, a path begins with `..`, and may have lost its unit's name.
        return cgroup if container_of(cgroup) or not cgroup.startswith("/..") else ""
    return ""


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
