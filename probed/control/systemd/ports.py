"""Who listens on this machine's ports, and who else talks to them. Every call here blocks."""

import asyncio
import os
import re
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from probed.control.systemd.hosts import why_not_restartable
from probed.control.systemd.manager import Manager
from probed.host import cgroups, sockets
from probed.host.sockets import ESTABLISHED, LISTEN, Address, TcpSocket, tcp_sockets
from probed.host.waiting import CpuWait
from probed.model.units import Scope

COMMAND_LINE_MAX_BYTES = 32 * 1024
SERVERS_KEPT = 4096

_CONTAINER = re.compile(r"(docker|libpod)-[0-9a-f]{64}\.scope")


@dataclass(frozen=True, slots=True)
class Listener:
    host: str  # as bound, so it may be 0.0.0.0 or ::
    port: int
    unit: str | None
    scope: Scope
    uid: int  # the socket's owner; for a user unit, the user whose manager runs it
    cgroup: str
    not_restartable: str = ""  # why `unit` must not be taken for the server; "" if it may

    @property
    def restartable(self) -> bool:
        return self.unit is not None and not self.not_restartable


@dataclass(frozen=True, slots=True)
class Flow:
    """Bytes on one connection, as the server sees them."""

    sent: int
    received: int


def listeners() -> list[Listener]:
    """Every listening TCP socket, by port; [] where the kernel does not say."""
    try:
        found = {(sock.port, str(sock.address)): sock for sock in tcp_sockets(LISTEN)}
    except OSError:
        return []
    return _identify([found[key] for key in sorted(found)])


def owner(url: str) -> Listener | None:
    """None for a remote URL, or where nothing listens."""
    listening = listening_socket(url)
    return _identify([listening])[0] if listening else None


def command_lines(url: str, pattern: str = "") -> list[str]:
    """Of the processes that hold a local URL's port, where /proc shows them. May hold secrets.

    Only those that match `pattern` are looked into, which is the costly part.
    """
    listening = listening_socket(url)
    if not listening:
        return []
    return list(
        holders(listening, _cgroups_of([listening])[0], re.compile(pattern).search).values()
    )


def holders(listening: TcpSocket, cgroup: str, wanted: Callable[[str], object]) -> dict[int, str]:
    """The command lines, by pid, of the `wanted` processes that hold a socket."""
    return {
        pid: line
        for pid in (cgroups.pids(cgroup) if cgroup else _all_pids())
        for line in _command_lines([pid])
        if wanted(line) and listening.inode in _socket_inodes(pid)
    }


def cpu_wait_s(url: str) -> float | None:
    """A rising count of the seconds for which a local URL's server wanted a CPU and had none.

    None where /proc hides its processes, unless it has a service or a container to itself.
    """
    listening = listening_socket(url)
    if not listening:
        return None
    cgroup, wait = _cpu_wait(listening)
    if wait.pids:
        return wait.read_s(cgroups.pids(cgroup) if cgroup else _all_pids())
    unit = cgroups.owner_of(cgroup).unit
    alone = not why_not_restartable(unit, []) or _CONTAINER.fullmatch(unit or "")
    return cgroups.cpu_wait_s(cgroup) if alone else None


@lru_cache(SERVERS_KEPT)
def _cpu_wait(listening: TcpSocket) -> tuple[str, CpuWait]:
    cgroup = _cgroups_of([listening])[0]
    return cgroup, CpuWait(list(holders(listening, cgroup, bool)))


def command_line(pid: int) -> str:
    """Empty where /proc does not show it. May hold secrets."""
    with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
        words = file.read(COMMAND_LINE_MAX_BYTES)
        return words.replace(b"\0", b" ").strip().decode(errors="replace")
    return ""


def flows(url: str) -> Mapping[int, Flow] | None:
    """Others' connections to a local URL's port, by socket cookie; None where unreadable."""
    listening = listening_socket(url)
    if not listening:
        return None
    try:
        # The server's ends first: any of ours among them then shows in the second list too.
        served = tcp_sockets(ESTABLISHED, port=listening.port)
        clients = tcp_sockets(ESTABLISHED, peer_port=listening.port) if served else []
    except OSError:
        return None
    own_inodes = _socket_inodes(os.getpid()) if clients else set()
    own = {(sock.address, sock.port) for sock in clients if sock.inode in own_inodes}
    return {
        sock.cookie: Flow(sock.sent, sock.received)
        for sock in served
        if (sock.peer_address, sock.peer_port) not in own and _accepts(listening, sock.address)
    }


def listening_socket(url: str) -> TcpSocket | None:
    """The socket that a connection to `url` would reach, if it is on this machine."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        # The kernel prefers a socket that is bound to the very address.
        candidates = sorted(tcp_sockets(LISTEN, port=port), key=lambda s: s.address.is_unspecified)
        addresses = _local_addresses(parts.hostname or "") if candidates else []
    except (OSError, ValueError):
        return None
    return next((s for address in addresses for s in candidates if _accepts(s, address)), None)


def _local_addresses(host: str) -> list[Address]:
    """The addresses of `host`, or [] if any of them is another machine's."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [sockets.unmapped(ip_address(str(info[4][0]).partition("%")[0])) for info in found]
    outer = {
        address for address in addresses if not (address.is_loopback or address.is_unspecified)
    }
    if outer and not outer <= sockets.local_addresses():
        return []
    # A connection to 0.0.0.0 or :: goes to loopback.
    loopback = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
    return [loopback[a.version] if a.is_unspecified else a for a in addresses]


def _accepts(listening: TcpSocket, address: Address) -> bool:
    if not listening.address.is_unspecified:
        return listening.address == address
    dual_stack = listening.address.version == 6 and not listening.v6_only
    return dual_stack or listening.address.version == address.version


def _identify(listening: list[TcpSocket]) -> list[Listener]:
    async def ask() -> list[Listener]:
        managers = {"system": Manager("system"), "user": Manager("user")}
        try:
            pairs = zip(listening, _cgroups_of(listening), strict=True)
            return [await _listener(sock, cgroup, managers) for sock, cgroup in pairs]
        finally:
            for manager in managers.values():
                manager.close()

    # In a thread of its own, since the caller's may already be running an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: asyncio.run(ask())).result()


async def _listener(sock: TcpSocket, cgroup: str, managers: Mapping[str, Manager]) -> Listener:
    unit, scope, manager_uid = cgroups.owner_of(cgroup)
    manager = managers[scope] if manager_uid in {None, os.getuid()} else None
    activated = bool(unit and unit.endswith(".socket"))
    if unit and activated and manager:
        services = await manager.triggers(unit)
        unit = services[0] if len(services) == 1 else unit

    lines = []
    if unit and unit.endswith(".service"):
        # A hardened unit sees no other user's processes in /proc, but systemd lists them.
        lines = await manager.command_lines(unit) if manager else []
        lines = lines or _command_lines(cgroups.pids(cgroup))
        if not lines and activated and manager:  # it has not been started yet
            lines = [line] if (line := (await manager.describe(unit)).get("ExecStart")) else []
    why_not = why_not_restartable(unit, lines)
    if not why_not and not lines:
        why_not = f"probed cannot see what runs in {unit}"
    uid = sock.uid if manager_uid is None else manager_uid
    return Listener(str(sock.address), sock.port, unit, scope, uid, cgroup, why_not)


def _cgroups_of(listening: list[TcpSocket]) -> list[str]:
    paths = cgroups.paths({sock.cgroup_id for sock in listening if sock.cgroup_id})
    return [paths.get(sock.cgroup_id or 0, "") for sock in listening]


def _all_pids() -> list[int]:
    return [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal()]


def _command_lines(pids: list[int]) -> list[str]:
    return list(filter(None, map(command_line, pids)))


def _socket_inodes(pid: int) -> set[int]:
    inodes = set()
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                link = os.readlink(descriptor)  # noqa: PTH115 - a Path for each costs ten times more
                if link.startswith("socket:["):
                    inodes.add(int(link[8:-1]))
    return inodes
