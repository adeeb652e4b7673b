"""Container engines' sockets, and units that run a container, as they are on this machine."""

import grp
import pwd
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from probed.config import Settings
from probed.control.container_state import runs_container_tool
from probed.control.engine import find_socket
from probed.control.systemd.manager import Manager
from probed.control.systemd.names import PLACEHOLDER
from probed.setup import named
from probed.setup.install.host import is_hidden

_GROUP_USE = stat.S_IRGRP | stat.S_IWGRP

WRAPPER_FIX = (
    "set `container` or `container_socket` and install again, which gives probed the engine's "
    "socket; that access equals root on this machine"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSocket:
    path: Path | None  # None: none is named, and none was found
    by_default: bool = False  # it was found, and not named in the config
    owner: str = "root"
    group: str | None = None  # None: there is no socket to examine
    group_may_use: bool = True
    closed_folder: Path | None = None  # the outermost folder that the service may not enter

    @property
    def rootless(self) -> bool:
        return self.owner != "root"


def engine_sockets(settings: Settings, user: str) -> tuple[EngineSocket, ...]:
    paths = {name: find_socket(name) for name in named.container_sockets(settings)}
    return tuple(
        _examine(path, user, by_default=None in paths and paths[None] == path)
        for path in sorted(set(paths.values()), key=str)
    )


async def wrapper_notes(settings: Settings) -> list[str]:
    """A note for each unit that runs a container which the service will not be able to see."""
    manager, notes = Manager("system"), []
    try:
        for target in settings.targets.values():
            if target.container or target.container_socket or target.scope != "system":
                continue
            for unit in named.units(target):
                if PLACEHOLDER not in unit and await wraps_container(manager, unit):
                    notes.append(f"{wrapper_warning(unit)}. To change that, {WRAPPER_FIX}.")
    finally:
        manager.close()
    return list(dict.fromkeys(notes))


def _examine(path: Path | None, user: str, *, by_default: bool) -> EngineSocket:
    try:
        # Only a socket: joining another file's group would give the service unintended rights.
        if path is None or not stat.S_ISSOCK((found := path.stat()).st_mode):
            return EngineSocket(path=path)
        above = [] if is_hidden(path) else reversed(path.parents)
        closed = next((each for each in above if not _may_enter(each, user, found.st_gid)), None)
    except OSError:
        return EngineSocket(path=path)
    return EngineSocket(
        path=path,
        by_default=by_default,
        owner=_name(pwd.getpwuid, found.st_uid),
        group=_name(grp.getgrgid, found.st_gid),
        group_may_use=found.st_mode & _GROUP_USE == _GROUP_USE,
        closed_folder=closed,
    )


def _may_enter(folder: Path, user: str, gid: int) -> bool:
    found = folder.stat()
    if _name(pwd.getpwuid, found.st_uid) == user:
        return True
    return bool(found.st_mode & (stat.S_IXGRP if found.st_gid == gid else stat.S_IXOTH))


def _name(look_up: Callable[[int], tuple[object, ...]], number: int) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)


async def wraps_container(manager: Manager, unit: str) -> bool:
    """Whether a unit runs a container. ExecStart shows that even if it has no process now."""
    running = await manager.command_lines(unit)
    return runs_container_tool([*running, *await manager.start_commands(unit)])


def wrapper_warning(unit: str) -> str:
    return f"{unit} wraps a container, whose CPU time and log probed cannot see"
