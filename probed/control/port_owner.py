"""Find the unit that owns a TCP port, and how that unit relates to the one that a target names.

The daemon, `init`, `install` and `doctor` all ask here, so they agree on who owns a port.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from probed.control.systemd.manager import Manager, Managers
from probed.host import cgroups, processes, programs
from probed.host.cgroups import CgroupOwner
from probed.host.scanner import Scanner
from probed.host.sockets import TcpSocket
from probed.model.units import DOWN_ON_PURPOSE, Phase, PortFacts, Scope

T = TypeVar("T")

FACTS_WAIT_S = 2.0
LISTENER_MAX_AGE_S = 60.0  # for each socket, so a server that binds again is seen at once
RELATED_MAX_AGE_S = 5.0

_STARTS = ("Requires", "Requisite", "Wants", "BindsTo", "Upholds")
_DEPENDENCIES = (
    *_STARTS,
    *("RequiredBy", "RequisiteOf", "WantedBy", "BoundBy", "UpheldBy"),
    *("PartOf", "ConsistsOf", "PropagatesStopTo", "StopPropagatedFrom", "TriggeredBy"),
)
_PORT_OPTION = re.compile(r"\s--?(?:port|listen|p)[= ](?:\S*:)?(\d{1,5})(?=\s|$)")


@dataclass(frozen=True, slots=True)
class Listener:
    """A listening socket, and what is known of its owner."""

    host: str  # as bound, so it may be 0.0.0.0 or ::
    port: int
    unit: str | None  # for a socket unit, the service that it starts
    scope: Scope
    uid: int  # the socket's owner; for a user unit, the user whose manager runs it
    cgroup: str
    not_restartable: str = ""  # why `unit` is not the server's own; "" if it is
    inode: int = 0
    socket_unit: str = ""  # that holds the port for `unit`
    model_server: bool = False  # it runs the program of a known model server
    forwards: bool = False  # it is a proxy, a tunnel or a container's published port
    idle_exit: bool = False  # it exits when nobody has connected for a while
    backends: tuple[str, ...] = ()  # the services that start along with a socket's proxy

    @property
    def restartable(self) -> bool:
        return self.unit is not None and not self.not_restartable


class PortOwners:
    """Looks up a port's cgroup in the kernel, and then asks systemd about that unit."""

    def __init__(self, scanner: Scanner, managers: Managers) -> None:
        self._scanner, self._managers = scanner, managers

    async def owner(self, url: str) -> Listener | None:
        """What listens on a URL's port. None if nothing does, or the URL is remote."""
        with suppress(OSError, ValueError):
            if found := await self._scanner.listening(url):
                return await self._listener(*found)
        return None

    async def listeners(self) -> list[Listener]:
        """Everything that listens on a TCP port, sorted by port."""
        try:
            listening = await self._scanner.all_listening()
        except OSError:
            return []
        found = {(sock.port, str(sock.address)): (sock, cgroup) for sock, cgroup in listening}
        return [await self._listener(*found[key]) for key in sorted(found)]

    async def facts(self, url: str, unit: str | None = None, scope: Scope = "system") -> PortFacts:
        """How a URL's port relates to a target's `unit`, which must not be an alias.

        Whatever is not known within FACTS_WAIT_S keeps its default.
        """
        target = CgroupOwner(unit, scope, os.getuid() if scope == "user" else None)
        facts = PortFacts()
        limit = asyncio.timeout(FACTS_WAIT_S)
        with suppress(OSError, ValueError):  # a time-out is an OSError
            async with limit:
                if found := await self._scanner.listening(url):
                    async for known in self._owner_facts(*found, target):
                        facts = known
                if unit and not facts.ours:
                    facts = replace(facts, unit_ports=await self._ports_of(target, [unit]))
                    if sockets := await _socket_units_of(self._managers[scope], unit):
                        ports = await self._ports_of(target, [unit, *sockets])
                        facts = replace(facts, unit_ports=ports)
        return replace(facts, timed_out=limit.expired())

    async def ports_of(self, unit: str, scope: Scope) -> tuple[int, ...]:
        """The ports on which a unit listens. Empty if unreadable."""
        with suppress(OSError):
            owner = CgroupOwner(unit, scope, os.getuid() if scope == "user" else None)
            return await self._ports_of(owner, [unit])
        return ()

    async def _owner_facts(
        self, sock: TcpSocket, cgroup: str, target: CgroupOwner
    ) -> AsyncIterator[PortFacts]:
        """Yields after each step, so that a time-out keeps what was known by then."""
        owner = _owner_of(cgroup)
        name, manager = owner.unit or "", self._manager_of(owner)
        # Unit names mean the same only under one manager.
        unit = target.unit if manager and owner.scope == target.scope else None
        yield PortFacts(holder=name, ours=name == unit, socket=name.endswith(".socket"))

        listener = await self._listener(sock, cgroup)
        names = [name for name in (listener.unit, listener.socket_unit) if name]
        facts = PortFacts(
            holder=listener.unit or "",
            ours=unit in names,
            model_server=listener.model_server,
            forwards=listener.forwards,
            socket=bool(listener.socket_unit),
            idle_exit=listener.idle_exit,
        )
        yield facts
        if listener.socket_unit and listener.unit and manager:
            dormant = await _dormant(manager, listener.unit, listener.backends)
            yield (facts := replace(facts, dormant=dormant))
        if target.unit and not facts.ours and listener.restartable:
            related = await self._related(manager, unit) if manager and unit else ()
            foreign = not any(may_serve(target.unit, related, name) for name in names)
            yield replace(facts, foreign=foreign)

    async def _ports_of(self, owner: CgroupOwner, units: list[str]) -> tuple[int, ...]:
        """The ports on which these units listen, under the same manager as `owner`."""
        owners = {owner._replace(unit=unit) for unit in units}
        listening = await self._scanner.listening_by_owner()
        return tuple(sorted({port for each in owners for port in listening.get(each, ())}))

    async def _related(self, manager: Manager, unit: str) -> frozenset[str] | None:
        async def read() -> tuple[frozenset[str] | None, float]:
            found = await related_units(manager, unit)
            return found, 0 if found is None else RELATED_MAX_AGE_S

        return await self._scanner.cached(("related", manager.scope, unit), read)

    def _manager_of(self, owner: CgroupOwner) -> Manager | None:
        """The manager that runs `owner`. Another user's cannot be asked."""
        return self._managers[owner.scope] if owner.manager_uid in {None, os.getuid()} else None

    async def _listener(self, sock: TcpSocket, cgroup: str) -> Listener:
        async def read() -> tuple[Listener, float]:
            listener, complete = await self._identify(sock, cgroup)
            return listener, LISTENER_MAX_AGE_S if complete else 0

        return await self._scanner.cached(("listener", sock.cookie), read)

    async def _identify(self, sock: TcpSocket, cgroup: str) -> tuple[Listener, bool]:
        """Also returns whether systemd answered, since only then is the result worth keeping."""
        owner = _owner_of(cgroup)
        unit, manager = owner.unit, self._manager_of(owner)
        uid = sock.uid if owner.manager_uid is None else owner.manager_uid
        bare = Listener(
            str(sock.address), sock.port, unit, owner.scope, uid, cgroup, "", sock.inode
        )
        if manager and unit is None and cgroup.endswith("/init.scope"):
            # A manager without BPF, such as a user's, opens its units' sockets in its own cgroup.
            socket_units = await manager.socket_units(sock.port)
            if socket_units is None:
                return _with_unit(bare, None, []), False
            unit = socket_units[0] if len(socket_units) == 1 else None
        if unit and unit.endswith(".socket"):
            return await _behind_socket(manager, replace(bare, unit=unit, socket_unit=unit))

        is_service = bool(unit and unit.endswith(".service"))
        # A hardened probed sees no other user's processes in /proc, but systemd lists them.
        listed = await manager.command_lines(unit) if unit and is_service and manager else []
        in_unit = on_port = listed
        if is_service and not listed:
            in_unit = await self._scanner.scan(
                ("in cgroup", cgroup), lambda: processes.command_lines(cgroups.pids(cgroup))
            )
        if not listed or programs.hosts_sessions(unit, listed):
            # A session's other programs say nothing about this port.
            read = partial(processes.holding, sock.inode, cgroup, _is_known)
            on_port = list((await self._scanner.scan(("on port", sock.cookie), read)).values())
        unanswered = is_service and manager is not None and not listed
        return _with_unit(bare, unit, in_unit, on_port), not unanswered


def _owner_of(cgroup: str) -> CgroupOwner:
    is_manager = cgroup.endswith("/init.scope")
    return cgroups.manager_of(cgroup) if is_manager else cgroups.owner_of(cgroup)


def _is_known(line: str) -> bool:
    return programs.is_model_server(line) or programs.forwards(None, [line])


def _with_unit(
    listener: Listener, unit: str | None, in_unit: list[str], on_port: list[str] | None = None
) -> Listener:
    """Classify it by the command lines of its whole unit, and of the processes on its port."""
    on_port = in_unit if on_port is None else on_port
    why_not = programs.why_not_restartable(unit, in_unit)
    if not why_not and not in_unit:
        why_not = f"probed cannot see what runs in {unit}"
    return replace(
        listener,
        unit=unit,
        not_restartable=why_not,
        model_server=any(map(programs.is_model_server, on_port)),
        forwards=programs.forwards(unit, on_port),
    )


async def _behind_socket(manager: Manager | None, listener: Listener) -> tuple[Listener, bool]:
    """Follow a socket unit to its service, without starting it. Returns as `_identify` does."""
    services = await manager.triggers(listener.socket_unit) if manager else []
    if not manager or len(services) != 1:
        why_not = programs.why_not_restartable(listener.socket_unit, [])
        return replace(listener, not_restartable=why_not), False
    [service] = services
    # Take the configured commands, as it may be down, and the running ones, as a script may run it.
    properties = await manager.properties(service, of_type=True)
    lines = [" ".join(command[1]) for command in properties.get("ExecStart", ())]
    lines += await manager.command_lines(service)
    listener = _with_unit(listener, service, lines)
    started = (name for kind in _STARTS for name in properties.get(kind, ()))
    backends = tuple(name for name in started if listener.forwards and name.endswith(".service"))
    idle_exit = any(map(programs.exits_when_idle, lines))
    return replace(listener, idle_exit=idle_exit, backends=backends), bool(properties)


async def _socket_units_of(manager: Manager, unit: str) -> list[str]:
    if not (await manager.status(unit)).on_demand:
        return []
    return list((await manager.properties(unit)).get("TriggeredBy", ()))


async def _dormant(manager: Manager, service: str, backends: tuple[str, ...]) -> bool:
    """Whether a connection would start a server that is down without having failed."""
    front = await manager.status(service)
    if front.phase not in DOWN_ON_PURPOSE:
        return False
    # A frozen unit reads as stopped, with a detail. No connection would thaw it.
    if front.detail and (await manager.properties(service)).get("ActiveState") == "active":
        return False
    phases = {(await manager.status(name)).phase for name in backends}
    # If the server kept running without its proxy, a connection starts only the proxy.
    return Phase.CRASHED not in phases and phases != {Phase.RUNNING}


async def related_units(manager: Manager, unit: str) -> frozenset[str] | None:
    """The units that depend on `unit`, or that it depends on. None if systemd does not answer."""
    found = await manager.properties(unit)
    if not found:
        return None
    return frozenset(name for kind in _DEPENDENCIES for name in found.get(kind, ()))


def may_serve(unit: str, related: Collection[str] | None, holder: str) -> bool:
    """Whether `unit`, with these `related_units`, may be the server behind `holder`'s port."""
    return related is None or holder in related or not unit.endswith(".service")


# For commands. These block, and keep nothing between calls.


def owner(url: str) -> Listener | None:
    return _ask_once(lambda owners: owners.owner(url))


def listeners() -> list[Listener]:
    return _ask_once(PortOwners.listeners)


def _ask_once(question: Callable[[PortOwners], Awaitable[T]]) -> T:
    async def ask() -> T:
        with closing(Scanner()) as scanner, closing(Managers()) as managers:
            return await question(PortOwners(scanner, managers))

    # In a thread of its own, since the caller's may already be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(ask())).result()


@dataclass(frozen=True, slots=True)
class PortProcess:
    line: str  # its command line, which may hold secrets
    parent: str = ""  # its parent's command line

    @property
    def port(self) -> int | None:
        """The port that its command line names."""
        named = _PORT_OPTION.findall(self.line)
        return int(named[-1]) if named else None


def processes_of(listener: Listener) -> tuple[PortProcess, ...]:
    """The processes that hold a port.

    Only root can see that of other users' processes, so others get a guess from the cgroup.
    """
    if holders := processes.holding(listener.inode, listener.cgroup):
        return tuple(_process(pid, line) for pid, line in holders.items())
    pids = cgroups.pids(listener.cgroup or "/")
    nearby = [_process(pid, line) for pid in pids if (line := processes.command_line(pid))]
    named = tuple(process for process in nearby if process.port == listener.port)
    if named or not listener.restartable:  # a session's other processes say nothing about the port
        return named
    return tuple(process for process in nearby if process.port is None) or tuple(nearby)


def _process(pid: int, line: str) -> PortProcess:
    parent = processes.parent_of(pid)
    return PortProcess(line, processes.command_line(parent) if parent else "")
