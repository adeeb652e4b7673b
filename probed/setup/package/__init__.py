"""What the .deb and the .rpm do to the services. This reads the machine, and `plan` decides."""

import os
import pwd
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from probed.config import ConfigError
from probed.config.paths import installed
from probed.host import cgroups, processes
from probed.setup.install.config import load_as_service
from probed.setup.install.facts import SHIPPED, read_files
from probed.setup.install.host import PACKAGE_COMMAND, PACKAGE_FOLDER, Program
from probed.setup.layout import Layout, is_ours, shipped, sudo_path
from probed.setup.package.plan import SERVICES, Machine, Process, User
from probed.setup.service import show
from probed.setup.steps import capture

_DAEMON_OR_PROXY = re.compile(rf"{PACKAGE_FOLDER}/.*[ /]probed (run|proxy)( |$)")
_ACTIVE = {"active", "activating", "reloading"}


def read_machine(layout: Layout) -> Machine:
    files, systemd = read_files(layout), _has_systemd(layout)
    units = {
        unit: dict(show("system", unit, "ExecStart", "ActiveState"))
        if systemd
        else {"ExecStart": _command_in(files.get(layout.unit.with_name(unit), b""))}
        for unit in SERVICES
    }
    return Machine(
        layout=layout,
        program=Program.this(),
        shipped={name: shipped(name) for name in SHIPPED},
        files=files,
        systemd=systemd,
        commands={unit: each["ExecStart"] for unit, each in units.items() if each.get("ExecStart")},
        active=frozenset(u for u, each in units.items() if each.get("ActiveState") in _ACTIVE),
        processes=tuple(_processes()),
        rival=_rival(files),
        broken_config=_broken_config(layout),
    )


def _has_systemd(layout: Layout) -> bool:
    """Not by the exit code: in a chroot, systemctl succeeds and shows nothing."""
    return "Version=" in capture(layout.systemctl("show", "--property=Version"))[1]


def _command_in(unit: bytes) -> str:
    return " ".join(re.findall(r"(?m)^ExecStart=(.*)", unit.decode(errors="replace")))


def _processes() -> Iterator[Process]:
    pids = [p for p in processes.pids_near("") if _DAEMON_OR_PROXY.match(processes.command_line(p))]
    for pid, cgroup in cgroups.of_processes(pids).items():
        unit, _, uid = cgroups.owner_of(cgroup)
        if unit and not cgroups.container_of(cgroup):  # a container has its own files
            yield Process(pid, unit, None if uid is None else _user(uid))


def _user(uid: int) -> User:
    with suppress(KeyError):
        return User(pwd.getpwuid(uid).pw_name, uid)
    return User(str(uid), uid)


def _rival(files: Mapping[Path, bytes]) -> Path | None:
    """What sudo finds before the package's command, once a launcher is gone."""
    for folder in sudo_path().split(os.pathsep):
        found = shutil.which("probed", path=folder)
        if found and not is_ours(files.get(Path(found), b"")):
            return None if Path(found).resolve() == PACKAGE_COMMAND.resolve() else Path(found)
    return None


def _broken_config(layout: Layout) -> Path | None:
    config = next((each.config for each in installed() if each.scope == "system"), layout.config)
    with suppress(ConfigError):
        load_as_service(config, layout)
        return None
    return config
