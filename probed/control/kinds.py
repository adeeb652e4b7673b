"""One interface to whatever runs a server: systemd, a container engine, a command or nothing."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from probed.activity.log_lines import READ_LINES, excerpt, kept_lines
from probed.config import Target
from probed.control.container_state import starts_container
from probed.control.container_wait import ContainerCpuWait
from probed.control.engine import Engine
from probed.control.errors import RecoveryError, journalctl, systemctl
from probed.control.siblings import SiblingWatch
from probed.control.system import LocalSystem
from probed.control.systemd.manager import Manager
from probed.control.systemd.names import template_of
from probed.host import cgroups, memory
from probed.host.memory import MemoryUse
from probed.model import Json
from probed.model.commands import LOG_LINES, Commands, command_for
from probed.model.units import Outcome, Phase, PortFacts, UnitStatus
from probed.text import digest, duration, quote, scrub

RESTART_COMMAND_S = 300.0
STATUS_COMMAND_S = 10.0
OUTPUT_LINES = 2  # of a restart_command that failed
CONTAINER_SEARCHES = 6  # for a unit's container after each start; later, only when a probe fails

_RUNNING = UnitStatus(phase=Phase.RUNNING)
_ASSUMED = UnitStatus(phase=Phase.RUNNING, assumed=True)


@dataclass
class Control(ABC):
    """Reads and restarts one unit. A reading that a kind of unit cannot give is None or empty."""

    system: LocalSystem = field(repr=False)

    @property
    @abstractmethod
    def key(self) -> str:
        """Identifies the unit. Targets with the same key share its state and restart budget."""

    @property
    def name(self) -> str | None:
        """What messages call it. None if there is nothing to restart."""
        return self.unit

    @property
    def unit(self) -> str | None:
        return None

    @property
    def commands(self) -> Commands:
        """What an operator would type. A `restart_command` is never shown: it may hold a secret."""
        return self.system.commands

    @abstractmethod
    async def status(self, targets: Iterable[Target], *, fresh: bool) -> UnitStatus: ...

    @abstractmethod
    async def restart(self, invocation: str) -> None:
        """Restart it, if that invocation is still the current one. Raises RecoveryError."""

    async def refusal(self, escalate_unit: str | None) -> str:
        """Why a restart or the escalation would be refused, or "" if nothing says so."""
        return ""

    async def cpu_s(self) -> float | None:
        return None

    async def cpu_wait_s(self) -> float | None:
        return None

    async def memory(self) -> MemoryUse | None:
        return None

    async def gpu_owners(self) -> frozenset[str]:
        """What its processes run in, for `GpuProcess.belongs_to`. Empty if that is not known."""
        return frozenset()

    async def port_facts(self, url: str) -> PortFacts:
        return await self.system.ports.facts(url)

    async def work_done(self) -> Mapping[str, float]:
        return {}

    async def command_lines(self) -> list[str]:
        return []

    async def describe(self) -> Json:
        return {}

    async def journal(self) -> list[str]:
        """What an incident may keep of the end of its log."""
        return []

    async def long_logs(self) -> list[list[str]]:
        """Each log in which the cause of a failure may stand, the server's own first."""
        return []


@dataclass
class NoUnit(Control):
    """For a target that probed only watches."""

    target: str
    why: str

    @property
    def key(self) -> str:
        return f"none:{self.target}"

    async def status(self, targets: Iterable[Target], *, fresh: bool) -> UnitStatus:
        return replace(_ASSUMED, detail=self.why)

    async def restart(self, invocation: str) -> None:
        raise RecoveryError(Outcome.DENIED, self.why)


@dataclass
class ContainerControl(Control):
    """A Docker or Podman container."""

    _engine: Engine
    _container: str
    _cgroup: tuple[str, str] = field(default=("", ""), compare=False)  # container id, cgroup
    _cpu_wait: ContainerCpuWait | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        return f"container:{self._engine.key}:{self._container}"

    @property
    def name(self) -> str:
        return f"the container {self._container}"

    @property
    def unit(self) -> str:
        return self._container

    @property
    def commands(self) -> Commands:
        program = self._engine.program
        return replace(
            self.system.commands,
            restart=command_for(f"{program} restart", self._container),
            log=command_for(f"{program} logs --tail {LOG_LINES}", self._container),
        )

    async def status(self, targets: Iterable[Target], *, fresh: bool) -> UnitStatus:
        return await self._engine.status(self._container, fresh=fresh)

    async def restart(self, invocation: str) -> None:
        await self._engine.restart(self._container, invocation)

    async def cpu_s(self) -> float | None:
        return await self._engine.cpu_s(self._container)

    async def cpu_wait_s(self) -> float | None:
        container_id, pid = await self._engine.first_process(self._container)
        if not pid:
            return None
        if self._cpu_wait is None or self._cpu_wait.process != (container_id, pid):
            self._cpu_wait = ContainerCpuWait(container_id, pid)
        return await asyncio.to_thread(self._cpu_wait.read_s)

    async def gpu_owners(self) -> frozenset[str]:
        container_id, _ = await self._engine.first_process(self._container)
        return frozenset([container_id] if container_id else [])

    async def was_stopped(self) -> bool | None:
        return await self._engine.was_stopped(self._container)

    async def memory(self) -> MemoryUse | None:
        container_id, stat, limit = await self._engine.memory(self._container)
        if use := memory.of_stat(stat):
            return use._replace(limit=limit or use.limit)
        if container_id and container_id != self._cgroup[0]:
            cgroup = await asyncio.to_thread(memory.cgroup_of_container, container_id)
            self._cgroup = container_id, cgroup
        return memory.of_cgroup(self._cgroup[1]) if self._cgroup[1] else None

    async def work_done(self) -> Mapping[str, float]:
        return await self._engine.work_done(self._container)

    async def command_lines(self) -> list[str]:
        return await self._engine.command_lines(self._container)

    async def describe(self) -> Json:
        return await self._engine.describe(self._container)

    async def journal(self) -> list[str]:
        command = command_for(f"{self._engine.program} logs", self._container)
        return excerpt(await self._engine.logs(self._container, READ_LINES), command)

    async def long_logs(self) -> list[list[str]]:
        return [await self._engine.logs(self._container, READ_LINES)]


@dataclass
class SystemdControl(Control):
    """A systemd unit. If it wraps a container, the readings are the container's."""

    _manager: Manager
    _unit: str
    _wrapped: ContainerControl | None = field(default=None, compare=False)
    _invocation: str | None = field(default=None, compare=False)
    _searches_left: int = field(default=0, compare=False)
    _has_process: bool = field(default=True, compare=False)
    _cgroup: str = field(default="", compare=False)
    _siblings: SiblingWatch = field(default_factory=SiblingWatch, compare=False)
    _sibling: str = field(default="", compare=False)

    @property
    def key(self) -> str:
        return f"{self._manager.scope}:{self._unit}"

    @property
    def unit(self) -> str:
        return self._unit

    @property
    def commands(self) -> Commands:
        scope = self._manager.scope
        return replace(
            self.system.commands,
            restart=command_for(f"{systemctl(scope)} restart", self._unit),
            stop=command_for(f"{systemctl(scope)} stop", self._unit),
            log=command_for(journalctl(scope), self._unit),
        )

    async def status(self, targets: Iterable[Target], *, fresh: bool) -> UnitStatus:
        targets = list(targets)
        status = await self._own_status(targets, fresh)
        # A restart always follows a fresh reading, so a unit that runs well needs no such look.
        if template_of(self.unit) and (fresh or self._sibling or status.phase is not Phase.RUNNING):
            ports = self.system.ports
            self._sibling = await self._siblings.obstacle(ports, self._manager, self.unit, targets)
        return replace(status, sibling=self._sibling)

    async def _own_status(self, targets: Iterable[Target], fresh: bool) -> UnitStatus:
        status = await self._manager.status(self.unit, fresh=fresh)
        if status.invocation != self._invocation:
            self._siblings.forget()
            self._invocation, self._wrapped, self._searches_left = (
                status.invocation,
                None,
                CONTAINER_SEARCHES,
            )
            self._cgroup = ""
        if (
            status.phase is Phase.RUNNING
            and not self._wrapped
            and (fresh or self._searches_left > 0)
        ):
            self._searches_left -= 1
            self._wrapped = await self._find_container(targets)
        if self._wrapped:
            return await self._with_container(status, self._wrapped, fresh)
        if status.exited and starts_container(await self._manager.describe(self.unit)):
            detail = f"{self.unit} exited, and probed cannot see whether its container was stopped"
            return replace(status, exited=False, detail=detail)
        return status

    async def _with_container(
        self, status: UnitStatus, wrapped: ContainerControl, fresh: bool
    ) -> UnitStatus:
        fell = status.phase is Phase.CRASHED or status.exited
        if not fell and status.phase is not Phase.RUNNING:
            return status
        inner = await wrapped.status((), fresh=fresh)
        # If a process of the unit waits on the container, its exit will show why that is gone.
        if inner.phase is Phase.MISSING and (fell or not self._has_process):
            asked = await wrapped.was_stopped()
            # A failed unit is a crash unless the engine shows a stop, and a clean exit only if
            # the engine rules one out.
            if asked or not fell or (status.exited and asked is None):
                detail = f"{wrapped.name} was {'stopped and ' if asked else ''}removed"
                inner = UnitStatus(phase=Phase.STOPPED, detail=detail, unasked=not asked)
        if fell and inner.phase not in {Phase.STOPPING, Phase.STOPPED}:
            return status  # a stop of the container also ends the client that waits on it
        if inner.phase in {Phase.MISSING, Phase.UNKNOWN}:
            return status
        return replace(
            status,
            phase=inner.phase,
            started=inner.started,
            detail=inner.detail,
            fix=inner.fix,
            unasked=inner.unasked,
            exited=inner.exited,
        )

    async def restart(self, invocation: str) -> None:
        await self._manager.restart(self.unit, invocation)

    async def refusal(self, escalate_unit: str | None) -> str:
        refusal = await self._manager.refusal(self.unit)
        if refusal or not escalate_unit:
            return refusal
        return await self._manager.refusal(escalate_unit, start=True)

    async def cpu_s(self) -> float | None:
        return await (self._wrapped.cpu_s() if self._wrapped else self._manager.cpu_s(self.unit))

    async def cpu_wait_s(self) -> float | None:
        inner = self._wrapped
        return await (inner.cpu_wait_s() if inner else self._manager.cpu_wait_s(self.unit))

    async def memory(self) -> MemoryUse | None:
        if self._wrapped:
            return await self._wrapped.memory()
        self._cgroup = self._cgroup or await self._manager.cgroup(self.unit)
        return memory.of_cgroup(self._cgroup) if self._cgroup else None

    async def gpu_owners(self) -> frozenset[str]:
        own = frozenset([cgroups.own_unit(self.unit, self._manager.scope).full_name])
        if self._wrapped:
            return inner | own if (inner := await self._wrapped.gpu_owners()) else inner
        described = await self._manager.describe(self.unit)
        if not described or starts_container(described):
            # Its container is unknown, and counts as the unit's only if it runs in its cgroup.
            inside = cgroups.holds_container(await self._manager.cgroup(self.unit))
            return own if inside else frozenset()
        return own

    async def port_facts(self, url: str) -> PortFacts:
        return await self.system.ports.facts(url, self.unit, self._manager.scope)

    async def work_done(self) -> Mapping[str, float]:
        inner = self._wrapped
        return await (inner.work_done() if inner else self._manager.work_done(self.unit))

    async def command_lines(self) -> list[str]:
        inner = await self._wrapped.command_lines() if self._wrapped else []
        return inner + await self._manager.command_lines(self.unit)

    async def describe(self) -> Json:
        inner = {"Container": await self._wrapped.describe()} if self._wrapped else {}
        return await self._manager.describe(self.unit) | inner

    async def journal(self) -> list[str]:
        if self._wrapped and (lines := await self._wrapped.journal()):
            return lines
        command = command_for(journalctl(self._manager.scope, whole=True), self.unit)
        return excerpt(await self._manager.logs(self.unit, READ_LINES), command)

    async def long_logs(self) -> list[list[str]]:
        inner = await self._wrapped.long_logs() if self._wrapped else []
        return [*inner, await self._manager.logs(self.unit, READ_LINES)]

    async def _find_container(self, targets: Iterable[Target]) -> ContainerControl | None:
        """The container that the unit wraps, once it runs. At the unit's start there is none."""
        target = next((t for t in targets if t.container or t.container_socket), None)
        engine = self.system.engine(target.container_socket if target else None)
        lines = await self._manager.command_lines(self.unit)
        self._has_process = bool(lines)
        name = (target and target.container) or await engine.wrapped_by(self.unit, lines)
        if name and (await engine.status(name, fresh=True)).phase is Phase.RUNNING:
            return ContainerControl(self.system, engine, name)
        return None


@dataclass
class CommandControl(Control):
    """A `restart_command`, with the `status_command` of each target that shares it."""

    _restart: tuple[str, ...] = field(repr=False)
    _last: UnitStatus | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        # A digest, since the key is stored and a command line may hold a secret.
        return f"command:{digest(self._restart)}"

    @property
    def name(self) -> str:
        return "the server"

    async def status(self, targets: Iterable[Target], *, fresh: bool) -> UnitStatus:
        # While it runs and probes pass, do not start a process for each probe.
        if fresh or self._last is None or self._last.phase is not Phase.RUNNING:
            self._last = await self._status_of(list(targets))
        return self._last

    async def restart(self, invocation: str) -> None:
        try:
            done = await self.system.run(self._restart, RESTART_COMMAND_S, starts_server=True)
        except OSError as error:
            detail = _cannot_run("restart_command", self._restart, error).explanation
            raise RecoveryError(Outcome.DENIED, detail) from error
        if done.code is None:
            detail = f"restart_command was killed after {duration(RESTART_COMMAND_S)}"
            raise RecoveryError(Outcome.FAILED, detail)
        if done.code:
            detail = f"restart_command exited with {done.code}{_errors_in(done.output)}"
            raise RecoveryError(Outcome.FAILED, detail)

    async def _status_of(self, targets: list[Target]) -> UnitStatus:
        """STOPPED if any target is, since the shared command would start that server too."""
        commands = list({target.status_command for target in targets if target.status_command})
        if not commands:
            return _ASSUMED
        statuses = dict(zip(commands, await asyncio.gather(*map(self._ask, commands)), strict=True))
        stopped = [
            t for t in targets if statuses.get(t.status_command, _RUNNING).phase is Phase.STOPPED
        ]
        if not stopped:
            return next((status for status in statuses.values() if status != _RUNNING), _RUNNING)
        urls = {target.url for target in stopped}
        return UnitStatus(
            phase=Phase.STOPPED,
            detail=f"the status_command of {stopped[0].name} says stopped, and probed leaves it so",
            unasked=True,
            running_targets=frozenset(target.name for target in targets if target.url not in urls),
        )

    async def _ask(self, argv: tuple[str, ...]) -> UnitStatus:
        try:
            done = await self.system.run(argv, STATUS_COMMAND_S)
        except OSError as error:
            return _cannot_run("status_command", argv, error)
        if done.code is None:
            detail = f"status_command did not end within {duration(STATUS_COMMAND_S)}"
            return UnitStatus(phase=Phase.UNKNOWN, detail=detail)
        return UnitStatus(phase=Phase.STOPPED) if done.code else _RUNNING


def _errors_in(output: str) -> str:
    """A command's output may be the server's log, and so falls under the same rule."""
    lines = [line for line in scrub(output).splitlines() if line.strip()]
    kept = kept_lines(lines)[-OUTPUT_LINES:]
    said = f": {quote('; '.join(kept), 200)}" if kept else ""
    if kept == lines:
        return said
    return f"{said} ({len(kept)} of {len(lines)} lines kept; run it yourself to see all)"


def _cannot_run(key: str, argv: tuple[str, ...], error: OSError) -> UnitStatus:
    detail = f"cannot run {key} {quote(argv[0])}: {error.strerror}"
    return UnitStatus(phase=Phase.UNKNOWN, detail=detail, fix="check its path and permissions")
