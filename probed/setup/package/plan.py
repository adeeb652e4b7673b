"""The steps for after the package is installed or upgraded, and before it is removed. No I/O.

An upgrade grants nothing and reads no config for its steps. Nobody may be watching, and in the
middle of a transaction Docker or polkit may be down. So the drop-ins and the polkit rule stay as
`probed install` made them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from probed.config import Settings
from probed.setup.install.config import ChosenConfig
from probed.setup.install.facts import Facts
from probed.setup.install.host import PACKAGE_COMMAND, PACKAGE_FOLDER, Program
from probed.setup.install.plan import PortChange, refreshed_units, uninstall_plan
from probed.setup.layout import PROXY_SERVICE, SERVICE, Layout, is_ours
from probed.setup.steps import Plan, Remove, RunCommand, Step

# The proxy first: applications depend on it, even if the daemon then fails to start.
SERVICES = (PROXY_SERVICE, SERVICE)

_PACKAGES_PROGRAM = re.compile(rf"(?<![\w./-])({PACKAGE_FOLDER}/|{PACKAGE_COMMAND}(\s|$))")


@dataclass(frozen=True, slots=True, order=True)
class User:
    name: str
    uid: int

    def runs(self, *argv: str) -> RunCommand:
        """Only a user's own processes can reach their units."""
        bus = f"XDG_RUNTIME_DIR=/run/user/{self.uid}"
        return RunCommand(("runuser", "-u", self.name, "--", "env", bus, *argv))


@dataclass(frozen=True, slots=True)
class Process:
    """A daemon or a proxy that runs on the package's Python."""

    pid: int
    unit: str
    user: User | None = None  # if that is a user unit


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    layout: Layout
    program: Program
    shipped: Mapping[str, str]
    files: Mapping[Path, bytes] = field(default_factory=dict, repr=False)
    systemd: bool = True  # False in a chroot, or while an image is built
    commands: Mapping[str, str] = field(default_factory=dict)  # each system service's ExecStart
    active: frozenset[str] = frozenset()
    processes: tuple[Process, ...] = ()
    rival: Path | None = None  # somebody else's `probed`, which comes before the package's
    broken_config: Path | None = None

    def runs_package(self, unit: str) -> bool:
        return _PACKAGES_PROGRAM.search(self.commands.get(unit, "")) is not None

    @property
    def service_is_packages(self) -> bool:
        """The proxy counts only if the daemon's unit is gone or masked."""
        return self.runs_package(SERVICE if SERVICE in self.commands else PROXY_SERVICE)

    @property
    def user_services(self) -> list[tuple[User, str]]:
        found = {(each.user, each.unit) for each in self.processes if each.user}
        users = sorted({user for user, _ in found})
        return [(user, unit) for user in users for unit in SERVICES if (user, unit) in found]


def installed_plan(machine: Machine) -> Plan:
    """Restart what runs the package's Python. At a first install, nothing does."""
    layout, files = machine.layout, machine.files
    # An earlier `probed install` wrote it, and it would hide the package's command.
    steps: list[Step] = [Remove(p) for p in layout.launchers if is_ours(files.get(p, b""))]
    if machine.service_is_packages:
        facts = Facts(
            layout=layout,
            config=ChosenConfig(Settings(targets={}, state_dir=layout.state_dir)),
            program=machine.program,
            shipped=machine.shipped,
            files=files,
        )
        steps += (units := list(refreshed_units(facts)))
        if units and machine.systemd:
            steps.append(RunCommand(layout.systemctl("daemon-reload")))
    restarted = [unit for unit in SERVICES if unit in machine.active and machine.runs_package(unit)]
    # Not `restart`, which would start a unit that somebody has stopped just now.
    steps += (RunCommand(layout.systemctl("try-restart", unit)) for unit in restarted)
    for user, unit in machine.user_services:
        steps.append(user.runs("systemctl", "--user", "try-restart", unit))
    notes = [
        f"Process {each.pid}, in {each.unit}, still runs the old probed. Restart it."
        for each in _others(machine, restarted)
    ]
    return Plan(tuple(steps), (*notes, *_next_steps(machine)))


def removal_plan(machine: Machine, port_change: PortChange) -> Plan:
    """Uninstall the services that run the package's Python, and keep their config and state."""
    layout, plan, stopped = machine.layout, Plan(()), []
    if machine.service_is_packages:
        # Without the data, or it would advise a command that is about to go.
        files = {p: text for p, text in machine.files.items() if p.parent != layout.config.parent}
        plan = uninstall_plan(
            layout, files, has_state=False, has_user=False, purge=False, port_change=port_change
        )
        units = (layout.unit, layout.proxy_unit)
        stopped = [path.name for path in units if is_ours(files.get(path, b""))]
    steps = list(plan.steps if machine.systemd else _without_systemd(plan))
    for user in dict(machine.user_services):
        steps.append(user.runs(*machine.program.argv("uninstall", "--user")))
    notes = [
        f"Process {each.pid}, in {each.unit}, runs the probed that is being removed. Stop it."
        for each in _others(machine, stopped)
    ]
    if machine.service_is_packages:
        notes.append(f"Removing the package keeps {layout.config.parent} and {layout.state_dir}.")
    return Plan(tuple(steps), (*plan.notes, *notes))


def _others(machine: Machine, system_units: list[str]) -> Iterator[Process]:
    """The processes that are neither in a user's service nor in one of these units."""
    for each in machine.processes:
        if each.unit not in (SERVICES if each.user else system_units):
            yield each


def _without_systemd(plan: Plan) -> Iterator[Step]:
    """Nothing runs, so only the files and the links that enable them are left to do."""
    for step in plan.steps:
        if not isinstance(step, RunCommand):
            yield step
        elif "disable" in step.argv:
            yield RunCommand(tuple(word for word in step.argv if word != "--now"), may_fail=True)


def _next_steps(machine: Machine) -> Iterator[str]:
    probed = f"sudo {PACKAGE_COMMAND if machine.rival else 'probed'}"
    if machine.rival:
        yield f"{machine.rival} is another probed, and hides this one until you remove it."
    if machine.service_is_packages:
        if machine.broken_config:
            yield (
                f"{machine.broken_config} has a mistake, so probed starts from the last good "
                f"config. See `{probed} validate`."
            )
    elif machine.commands:
        yield f"Next: `{probed} install` moves the service from another probed to this one."
        yield "Then remove the other (`pipx uninstall probed`), or its owner's shell still runs it."
    elif not machine.processes:
        init = "" if machine.layout.config in machine.files else f"`{probed} init`, then "
        yield f"Next: {init}`{probed} install`."
