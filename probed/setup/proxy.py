"""The proxy's addresses on this machine: what they resolve to, and who holds them."""

import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address

from probed.config import Address, Target
from probed.config.spelling import parse_address, url_address
from probed.control.systemd.ports import Listener
from probed.host.sockets import local_addresses
from probed.model.units import Scope
from probed.setup import SetupError
from probed.setup.layout import PROXY_SERVICE, PROXY_SOCKET
from probed.setup.service import show

ACCEPT_WAIT_S = 20.0  # it may have to start first


@dataclass(frozen=True, slots=True)
class SocketUnit:
    """probed-proxy.socket, as systemd has loaded it."""

    scope: Scope = "system"
    listed: frozenset[Address] = frozenset()
    active: bool = False
    enabled: bool = False

    @classmethod
    def read(cls, scope: Scope) -> "SocketUnit":
        pairs = show(scope, PROXY_SOCKET, "Listen", "ActiveState", "UnitFileState")
        listed = set()
        for value in (value for name, value in pairs if name == "Listen"):
            with suppress(ValueError):  # somebody's own unit may list a path
                listed.add(parse_address(value.removesuffix(" (Stream)")))
        found = dict(pairs)
        active, enabled = found.get("ActiveState"), found.get("UnitFileState")
        return cls(scope, frozenset(listed), active == "active", enabled == "enabled")

    def holds(self, listener: Listener) -> bool:
        if listener.cgroup and not listener.cgroup.endswith("/init.scope"):
            return listener.scope == self.scope and listener.cgroup.endswith(f"/{PROXY_SOCKET}")
        # An old kernel names no cgroup, and without BPF systemd binds in its own.
        return self.active and bound(listener) in self.listed

    def owns(self, listener: Listener) -> bool:
        """Also an address that the service bound by itself, after a reload."""
        return self.holds(listener) or (listener.unit, listener.scope) == (
            PROXY_SERVICE,
            self.scope,
        )


def bound(listener: Listener) -> Address:
    return Address(listener.host, listener.port)


def resolve(target: Target) -> tuple[Address, ...]:
    """A target's `proxy` as IP addresses, which is all that systemd takes. Raises SetupError."""
    if target.proxy is None:
        return ()
    try:
        found = socket.getaddrinfo(target.proxy.host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot resolve {target.proxy.host}, in the `proxy` of {target.name} ({error}); "
            "write an IP address of this machine"
        ) from None
    hosts = {str(info[4][0]) for info in found}
    # `localhost` names ::1 even where the kernel has no IPv6.
    usable = {str(info[4][0]) for info in found if _has_family(info[0])}
    return tuple(Address(host, target.proxy.port) for host in sorted(usable or hosts))


def clash(one: Address, other: Address) -> bool:
    """Whether two IP addresses cannot both be bound."""
    hosts = {one.host, other.host}
    all_ipv4 = "0.0.0.0" in hosts and not any(":" in host for host in hosts)
    return one.port == other.port and (len(hosts) == 1 or "::" in hosts or all_ipv4)


def in_the_way(addresses: Collection[Address], listeners: Iterable[Listener]) -> list[Listener]:
    return [each for each in listeners if any(clash(bound(each), a) for a in addresses)]


def held(target: Target, listener: Listener) -> tuple[str, str]:
    """What is wrong when something else has the proxy's address, and the fix."""
    is_service = listener.unit and not listener.unit.endswith(".scope")
    holder, server = listener.unit if is_service else "another program", url_address(target.url)
    how = ""
    if "ollama" in (listener.unit or ""):
        how = f" (Environment=OLLAMA_HOST={server}, with `systemctl edit {listener.unit}`)"
    return (
        f"{holder} listens on {bound(listener)}, which the proxy of {target.name} needs",
        f"if that is the model server, move it to {server}{how} and restart it; "
        "otherwise stop it, or change `proxy`",
    )


def is_up(address: Address) -> bool:
    """Whether an interface has this IP address now. True where that cannot be read."""
    host = ip_address(address.host)
    if host.is_unspecified or (host.is_loopback and host.version == 4):
        return True
    try:
        return host in local_addresses()
    except OSError:
        return True


def accepts(address: Address) -> bool:
    """Whether a process takes connections there, and not only systemd's queue.

    It is sent nothing, so it has nothing to pass on, and shows itself by hanging up in turn.
    """
    near = url_address(address.url)
    try:
        with socket.create_connection((near.host, near.port), ACCEPT_WAIT_S) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except OSError:
        return False
    return True


def _has_family(family: socket.AddressFamily) -> bool:
    try:
        socket.socket(family).close()
    except OSError:
        return False
    return True
