"""What probed's own units are running now, and when the files that they read last changed."""

import os
import pwd
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from probed import __version__
from probed.config import Settings
from probed.config.settings import start_digest
from probed.model.units import Scope
from probed.setup import SetupError, named
from probed.setup.install.containers import EngineSocket
from probed.setup.install.host import LINKS_MAX, Program, is_hidden
from probed.setup.layout import HELPER_SOCKET, PROXY_SERVICE, PROXY_SOCKET, SERVICE, Layout
from probed.setup.service import daemon_status, find_service, show
from probed.setup.steps import RunCommand, capture
from probed.text import duration

RELOAD_WAIT_S = 30.0
POLL_S = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnUnit:
    active: bool = False
    enabled: bool = False
    unloaded_edit: bool = False  # its files differ from what systemd has loaded
    lacks_group: bool = False  # its user has joined one since it started
    started_at: float = 0.0
    # The files that it reads only at its start, each with the time of its last change.
    reads: Mapping[Path, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Running:
    """By default, nothing runs."""

    units: Mapping[str, OwnUnit] = field(default_factory=dict)
    other_code: bool = False  # by its own word, the daemon is not this probed
    can_reload: bool = False  # it answers, and lacks nothing that only a start would give it
    reloaded_at: float = 0.0
    rereads: Mapping[Path, float] = field(default_factory=dict)  # as `reads`, but at a reload too

    def unit(self, name: str) -> OwnUnit:
        return self.units.get(name, OwnUnit())

    def with_daemon_stopped(self) -> "Running":
        stopped = replace(self.unit(SERVICE), active=False)
        return replace(self, units={**self.units, SERVICE: stopped}, can_reload=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ReloadDaemon(RunCommand):
    """`systemctl reload`, which ends only when the daemon has taken the config."""

    scope: Scope
    settings: Settings = field(repr=False)
    last_at: float

    def apply(self) -> None:
        RunCommand.apply(self)
        deadline = time.monotonic() + RELOAD_WAIT_S
        while not self._is_done():
            if time.monotonic() > deadline:
                raise SetupError(f"{SERVICE} did not take the config in {duration(RELOAD_WAIT_S)}")
            time.sleep(POLL_S)

    def _is_done(self) -> bool:
        at = _timestamp((daemon_status(self.settings) or {}).get("reloaded_at"))
        state = dict(show(self.scope, SERVICE, "ActiveState")).get("ActiveState")
        return at not in {0.0, self.last_at} and state != "reloading"


def read_running(
    layout: Layout,
    settings: Settings,
    program: Program,
    sockets: Iterable[EngineSocket],
    closed: frozenset[Path],
) -> Running:
    secrets = named.secret_files(settings)
    mounted = [s.path for s in sockets if s.path and (s.closed_folder or is_hidden(s.path))]
    for_daemon = _named_times([*secrets, *named.plain_files(settings), *mounted])
    for_proxy = _named_times(Path(t.ca_file) for t in named.proxied(settings) if t.ca_file)
    if layout.scope == "system":  # its sandbox hides or shows these as they were at its start
        for_proxy |= _named_times(path for path in secrets if path not in closed)
        for_proxy |= _times(filter(lambda p: p.is_relative_to(settings.state_dir), [layout.config]))
    both = {program.package: code_changed_at(program), **_times([layout.sysusers])}
    reads = {
        SERVICE: {**both, **for_daemon, **_times([layout.env]), settings.state_dir: 0.0},
        PROXY_SERVICE: both | for_proxy,
        PROXY_SOCKET: {},
        HELPER_SOCKET: _times([layout.helper_unit]),
    }
    units = {name: _read_unit(layout, name, files) for name, files in reads.items()}
    running = Running(
        units=units, rereads=_times([layout.config, layout.rule, layout.helper_script])
    )
    if not units[SERVICE].active or (status := daemon_status(settings)) is None:
        return running
    same_start = status.get("start_settings") == start_digest(settings)
    return replace(
        running,
        other_code=status.get("version") != __version__ or bool(status.get("outdated")),
        can_reload=same_start and not _has_withdrawn_secret(layout, settings),
        reloaded_at=_timestamp(status.get("reloaded_at")),
    )


def changed_at(path: Path) -> float:
    """When the file, or a link on the way to it, last changed. 0 if it cannot be seen.

    Not the mtime, which packages, `cp -p` and `mv` carry over from elsewhere.
    """
    times = [0.0]
    with suppress(OSError):
        for _ in range(LINKS_MAX):
            link = next((p for p in (*reversed(path.parents), path) if p.is_symlink()), None)
            times.append((link or path).lstat().st_ctime)
            if link is None:
                break
            path = link.parent / link.readlink() / path.relative_to(link)
    return max(times)


def code_changed_at(program: Program) -> float:
    """When probed, a dependency or Python was last installed. Python writes its caches itself."""
    times = [changed_at(program.python), changed_at(program.package / "__init__.py")]
    files = [each for entry in filter(None, sys.path) for each in Path(entry).glob("*.dist-info")]
    for folder, folders, names in os.walk(program.package):
        folders[:] = (name for name in folders if name != "__pycache__")
        files += (Path(folder, name) for name in names)
    for file in files:
        with suppress(OSError):
            times.append(file.stat().st_ctime)
    return max(times)


def _times(paths: Iterable[Path]) -> dict[Path, float]:
    return {path: changed_at(path) for path in paths}


def _named_times(paths: Iterable[Path]) -> dict[Path, float]:
    """For files that the config names. One that is gone went when its folder last changed."""
    return {path: next(filter(None, map(changed_at, (path, *path.parents))), 0.0) for path in paths}


def _read_unit(layout: Layout, name: str, reads: Mapping[Path, float]) -> OwnUnit:
    start = "ExecMainStartTimestamp" if name.endswith(".service") else "ActiveEnterTimestamp"
    states = ("LoadState", "ActiveState", "UnitFileState", "NeedDaemonReload", "User", "MainPID")
    files = ("DropInPaths", "EnvironmentFiles")
    pairs = show(layout.scope, name, *states, *files, start, f"{start}Monotonic")
    found, file = dict(pairs), layout.unit.with_name(name)
    folder = file.with_name(f"{name}.d")
    loaded = list(map(Path, found.get("DropInPaths", "").split()))
    env_files = [Path(v.rpartition(" (")[0]) for key, v in pairs if key == "EnvironmentFiles"]
    # NeedDaemonReload overlooks a unit or a folder of drop-ins that is new since the last reload.
    overlooked = {p.name for p in folder.glob("[!.]*.conf")} - {p.name for p in loaded}
    unseen = file.exists() and (found.get("LoadState") != "loaded" or bool(overlooked))
    # systemd remembers UnitFileState until its next reload, and `is-enabled` looks at the links.
    enabled = found.get("UnitFileState") == "enabled"
    return OwnUnit(
        active=found.get("ActiveState") in {"active", "reloading"},
        enabled=enabled and capture(layout.systemctl("is-enabled", name))[0] == 0,
        unloaded_edit=found.get("NeedDaemonReload") == "yes" or unseen,
        lacks_group=_lacks_group(found.get("User", ""), found.get("MainPID", "")),
        started_at=started_at(found.get(start, ""), found.get(f"{start}Monotonic", "")),
        reads={
            **reads,
            **_times([file, folder, folder / layout.drop_in.name, *loaded, *env_files]),
        },
    )


def started_at(stamp: str, monotonic_us: str) -> float:
    """The time of a start, from systemd's two stamps, or 0. If they disagree, the earlier.

    The first has only whole seconds, and the second is misled by a suspend or a clock's step.
    """
    try:
        wall = datetime.fromisoformat(" ".join(stamp.split()[1:3])).timestamp()
        return min(wall + 1, time.time() - time.monotonic() + int(monotonic_us) / 1e6)
    except ValueError:
        return 0.0


def _lacks_group(user: str, pid: str) -> bool:
    try:
        gid, status = pwd.getpwnam(user).pw_gid, Path(f"/proc/{pid}/status").read_text()
    except (OSError, KeyError):
        return False
    held = " ".join(re.findall(r"(?m)^(?:Gid|Groups):(.*)", status)).split()
    return any(str(each) not in held for each in os.getgrouplist(user, gid) if each != gid)


def _has_withdrawn_secret(layout: Layout, settings: Settings) -> bool:
    """Whether the daemon has a secret that a new one would lack. A deleted env file has no time."""
    if not (names := named.secret_variables(settings)):
        return False
    service, pid = find_service(layout.scope), dict(show(layout.scope, SERVICE, "MainPID"))
    with suppress(OSError):
        entries = Path(f"/proc/{pid.get('MainPID')}/environ").read_bytes().split(b"\0")
        held = {os.fsdecode(entry.partition(b"=")[0]) for entry in entries}
        if service and service.variables is not None:
            return any(name in held and name not in service.variables for name in names)
    return False


def _timestamp(text: object) -> float:
    """0 also for a time to come: the clock was set back since, and so it proves nothing."""
    try:
        at = datetime.fromisoformat(str(text)).timestamp()
    except ValueError:
        return 0.0
    return at if at <= time.time() else 0.0
