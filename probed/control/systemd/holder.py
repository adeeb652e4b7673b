"""What holds a URL's port, and what that has to do with a target's unit."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from probed.control.systemd import hosts, ports, programs
from probed.control.systemd.manager import Manager
from probed.host import cgroups
from probed.host.cgroups import CgroupOwner
from probed.host.sockets import LISTEN, TcpSocket, tcp_sockets
from probed.model.units import Phase, PortFacts, Scope

T = TypeVar("T")

WAIT_S = 2.0
REUSE_FACTOR = 20  # so that scans of one port take at most a twentieth of a core
HOLDER_MAX_AGE_S = 60.0  # a new socket is looked into at once
TIES_MAX_AGE_S = 5.0
CGROUPS_KEPT = 8192

_NEEDS = ("Requires", "Requisite", "Wants", "BindsTo", "Upholds")
_TIES = (
    *_NEEDS,
    *("RequiredBy", "RequisiteOf", "WantedBy", "BoundBy", "UpheldBy"),
    *("PartOf", "ConsistsOf", "PropagatesStopTo", "StopPropagatedFrom", "TriggeredBy"),
)
_DOWN = {Phase.STOPPED, Phase.STOPPING}


async def port_facts(url: str, manager: Manager | None, unit: str | None) -> PortFacts:
    """`unit` is a real name. What is not known within WAIT_S keeps its default."""
    inquiry = _Inquiry(_Shared.of_this_loop(), manager, unit if manager else None)
    with suppress(OSError, ValueError):  # a time-out is an OSError
        async with asyncio.timeout(WAIT_S):
            await inquiry.run(url)
    return inquiry.facts


def close() -> None:
    """End the thread and the connections that `port_facts` keeps."""
    if _Shared.current:
        _Shared.current.close()
        _Shared.current = None


async def ties(manager: Manager, unit: str) -> frozenset[str] | None:
    """The units that depend on this one, or it on them; None where unreadable."""
    found = await manager.properties(unit)
    return frozenset(name for kind in _TIES for name in found.get(kind, ())) if found else None


def may_serve(unit: str, tied: Collection[str] | None, holder: str) -> bool:
    """Whether `unit` may be behind a port that another service holds. `tied` is from `ties`."""
    return tied is None or holder in tied or not unit.endswith(".service")


@dataclass(frozen=True, slots=True)
class _Holder:
    unit: str | None  # for a socket unit, the service that it starts
    socket: str = ""
    restartable: bool = False
    model_server: bool = False
    forwards: bool = False
    idle_exit: bool = False
    needs: tuple[str, ...] = ()  # the services that start along with a socket's proxy


class _Shared:
    """One thread for the kernel's tables, and the answers that targets share."""

    current: "_Shared | None" = None

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "holder")
        self._answers: dict[object, asyncio.Future[Any]] = {}
        self._managers: dict[Scope, Manager] = {}
        self._cgroups: dict[int, str] = {}  # by id; only the thread touches it

    @classmethod
    def of_this_loop(cls) -> "_Shared":
        if cls.current is None or cls.current._loop is not asyncio.get_running_loop():
            close()
            cls.current = cls()
        return cls.current

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        with suppress(RuntimeError):  # its loop has closed
            for answer in self._answers.values():
                answer.cancel()
            for manager in self._managers.values():
                manager.close()

    def manager(self, scope: Scope) -> Manager:
        if scope not in self._managers:
            self._managers[scope] = Manager(scope)
        return self._managers[scope]

    async def answer(self, key: object, ask: Callable[[], Awaitable[tuple[T, float]]]) -> T:
        """`ask` also says for how many seconds its answer may be reused."""
        if key not in self._answers:
            self._answers[key] = asyncio.ensure_future(ask())
            self._answers[key].add_done_callback(partial(self._expire, key))
        answer: asyncio.Future[tuple[T, float]] = self._answers[key]
        if not answer.done():
            await asyncio.wait([answer])  # which leaves it running for others, if we give up
        if answer.cancelled():
            raise TimeoutError
        return answer.result()[0]

    async def scan(self, key: object, read: Callable[[], T]) -> T:
        def timed() -> tuple[T, float]:
            began = time.thread_time()
            return read(), (time.thread_time() - began) * REUSE_FACTOR

        return await self.answer(key, lambda: self._loop.run_in_executor(self._thread, timed))

    def _expire(self, key: object, answer: asyncio.Future[Any]) -> None:
        if answer.cancelled() or answer.exception():
            del self._answers[key]
        else:
            self._loop.call_later(answer.result()[1], self._answers.pop, key)

    def listener(self, url: str) -> tuple[TcpSocket, str] | None:
        sock = ports.listening_socket(url)
        return (sock, self._cgroup(sock)) if sock else None

    def ports_by_owner(self) -> dict[CgroupOwner, set[int]]:
        found: dict[CgroupOwner, set[int]] = {}
        for sock in tcp_sockets(LISTEN):
            found.setdefault(cgroups.owner_of(self._cgroup(sock)), set()).add(sock.port)
        return found

    def _cgroup(self, sock: TcpSocket) -> str:
        if sock.cgroup_id and sock.cgroup_id not in self._cgroups:
            if len(self._cgroups) >= CGROUPS_KEPT:
                self._cgroups.clear()
            # One walk of the tree finds every listener's.
            ids = {each.cgroup_id for each in (sock, *tcp_sockets(LISTEN)) if each.cgroup_id}
            ids -= self._cgroups.keys()
            self._cgroups |= dict.fromkeys(ids, "") | cgroups.paths(ids)
        return self._cgroups.get(sock.cgroup_id or 0, "")


class _Inquiry:
    """Fills in `facts` step by step, so that a time-out keeps what is known by then."""

    def __init__(self, shared: _Shared, manager: Manager | None, unit: str | None) -> None:
        self._shared, self._manager, self._unit = shared, manager, unit
        self.facts = PortFacts()

    async def run(self, url: str) -> None:
        shared = self._shared
        if found := await shared.scan(urlsplit(url)[:2], partial(shared.listener, url)):
            await self._held(*found)
        if self._manager and self._unit and not self.facts.ours:
            by_owner = await shared.scan("all", shared.ports_by_owner)
            scope = self._manager.scope
            uid = os.getuid() if scope == "user" else None
            held = by_owner.get(CgroupOwner(self._unit, scope, uid), set())
            self.facts = replace(self.facts, unit_ports=tuple(sorted(held)))
            if (await self._manager.status(self._unit)).on_demand:
                for name in (await self._manager.properties(self._unit)).get("TriggeredBy", ()):
                    held = held | by_owner.get(CgroupOwner(name, scope, uid), set())
            self.facts = replace(self.facts, unit_ports=tuple(sorted(held)))

    async def _held(self, sock: TcpSocket, cgroup: str) -> None:
        owner = cgroups.owner_of(cgroup)
        by_systemd = False
        if cgroup.endswith("/init.scope"):
            owner = cgroups.manager_of(cgroup)
            by_systemd = owner.unit is None  # and not by a container's
        manager = self._manager_of(owner)
        beside = manager is not None and manager is self._manager  # so names can be compared
        self.facts = PortFacts(
            holder=owner.unit or "",
            ours=beside and self._unit is not None and owner.unit == self._unit,
            socket=(owner.unit or "").endswith(".socket"),
        )
        identify = partial(self._identify, sock, cgroup, owner.unit, manager, by_systemd)
        holder = await self._shared.answer(("holder", sock.cookie), identify)
        ours = beside and self._unit is not None and self._unit in {holder.unit, holder.socket}
        self.facts = PortFacts(
            holder=holder.unit or "",
            ours=ours,
            model_server=holder.model_server,
            forwards=holder.forwards,
            socket=bool(holder.socket),
            idle_exit=holder.idle_exit,
        )
        if holder.socket and holder.unit and manager:
            dormant = await _dormant(manager, holder.unit, holder.needs)
            self.facts = replace(self.facts, dormant=dormant)
        if self._unit and not ours and holder.unit and holder.restartable:
            tied = await self._ties() if beside else ()
            names = filter(None, (holder.unit, holder.socket))
            foreign = not any(may_serve(self._unit, tied, name) for name in names)
            self.facts = replace(self.facts, foreign=foreign)

    def _manager_of(self, owner: CgroupOwner) -> Manager | None:
        if owner.manager_uid not in {None, os.getuid()}:
            return None
        if self._manager and self._manager.scope == owner.scope:
            return self._manager
        return self._shared.manager(owner.scope)

    async def _ties(self) -> frozenset[str] | None:
        manager, unit = self._manager, self._unit
        assert manager and unit

        async def read() -> tuple[frozenset[str] | None, float]:
            found = await ties(manager, unit)
            return found, 0 if found is None else TIES_MAX_AGE_S

        return await self._shared.answer(("ties", manager, unit), read)

    async def _identify(
        self,
        sock: TcpSocket,
        cgroup: str,
        unit: str | None,
        manager: Manager | None,
        by_systemd: bool,
    ) -> tuple[_Holder, float]:
        if by_systemd and manager:
            # A manager without BPF, such as a user's, opens its sockets in its own cgroup.
            sockets = await manager.socket_units(sock.port)
            if sockets is None:
                return _Holder(None), 0
            unit = sockets[0] if len(sockets) == 1 else None
        if unit and unit.endswith(".socket"):
            return await _behind_socket(manager, unit)

        service = unit is not None and unit.endswith(".service")
        lines = await manager.command_lines(unit) if unit and service and manager else []
        unanswered = service and manager is not None and not lines
        restartable = bool(lines) and not hosts.why_not_restartable(unit, lines)
        if not lines or hosts.hosts_sessions(unit, lines):
            # A session's other programs say nothing of this port.
            read = partial(ports.holders, sock, cgroup, _is_known)
            lines = list((await self._shared.scan(("lines", sock.cookie), read)).values())
        holder = _Holder(
            unit,
            restartable=restartable,
            model_server=any(map(programs.is_model_server, lines)),
            forwards=hosts.forwards(unit, lines),
        )
        return holder, 0 if unanswered else HOLDER_MAX_AGE_S


def _is_known(line: str) -> bool:
    return programs.is_model_server(line) or hosts.forwards(None, [line])


async def _behind_socket(manager: Manager | None, socket: str) -> tuple[_Holder, float]:
    services = await manager.triggers(socket) if manager else []
    if not manager or len(services) != 1:
        return _Holder(socket, socket), 0
    [service] = services
    # As configured, since it may not be running, and as it runs, since a script may start it.
    found = await manager.properties(service, own=True)
    lines = [" ".join(command[1]) for command in found.get("ExecStart", ())]
    lines += await manager.command_lines(service)
    forwards = hosts.forwards(service, lines)
    needs = (name for kind in _NEEDS for name in found.get(kind, ()) if name.endswith(".service"))
    holder = _Holder(
        service,
        socket,
        restartable=bool(lines) and not hosts.why_not_restartable(service, lines),
        model_server=any(map(programs.is_model_server, lines)),
        forwards=forwards,
        idle_exit=any(map(programs.exits_when_idle, lines)),
        needs=tuple(needs) if forwards else (),
    )
    return holder, HOLDER_MAX_AGE_S if found else 0


async def _dormant(manager: Manager, service: str, needs: tuple[str, ...]) -> bool:
    """Whether a connection would wake a server that is down through no fault."""
    front = await manager.status(service)
    if front.phase not in _DOWN:
        return False
    # Only a stop with a reason can be a freeze, which no connection ends.
    if front.detail and (await manager.properties(service)).get("ActiveState") == "active":
        return False
    behind = {(await manager.status(name)).phase for name in needs}
    # Where the server runs on without its proxy, a connection starts only the proxy.
    return Phase.CRASHED not in behind and behind != {Phase.RUNNING}
