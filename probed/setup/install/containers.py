"""The container engines' sockets that a config asks for, as they are on this machine."""

import grp
import pwd
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from probed.config import Settings
from probed.control.containers.paths import find_socket
from probed.control.systemd.manager import Manager
from probed.control.systemd.names import PLACEHOLDER
from probed.setup import named, wrappers
from probed.setup.install.sandbox import is_hidden

_GROUP_USE = stat.S_IRGRP | stat.S_IWGRP


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineSocket:
    path: Path | None  # None: none is named, and none was found
    by_default: bool = False
    owner: str = "root"
    group: str | None = None  # None: there is no socket to examine
    group_may_use: bool = True
    closed_folder: Path | None = None  # the outermost that the service may not enter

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
    manager, notes = Manager("system"), []
    try:
        for target in settings.targets.values():
            if target.container or target.container_socket or target.scope != "system":
                continue
            for unit in named.units(target):
                if PLACEHOLDER not in unit and await wrappers.wraps_container(manager, unit):
                    notes.append(f"{wrappers.unseen(unit)}. To change that, {wrappers.OPT_IN}.")
    finally:
        manager.close()
    return list(dict.fromkeys(notes))


def _examine(path: Path | None, user: str, *, by_default: bool) -> EngineSocket:
    try:
        # Any other file's group would give the service something that nobody asked for.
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
