"""The proxy's addresses: what they resolve to, who holds them, and whether they can be bound."""

import socket
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from itertools import combinations
from pathlib import Path

from probed.config import Address, Settings, Target
from probed.config.values import parse_address, url_address
from probed.control import port_owner
from probed.control.port_owner import Listener
from probed.host.sockets import local_addresses
from probed.model.units import Scope
from probed.setup import SetupError, named
from probed.setup.layout import PROXY_SERVICE, PROXY_SOCKET, Layout, with_sudo
from probed.setup.service import show

ACCEPT_WAIT_S = 20.0  # the proxy may have to start first

FIRST_UNPRIVILEGED_PORT = 1024
WILDCARDS = ("0.0.0.0", "::")  # as to Ollama, either means all of IPv4 and IPv6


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
            with suppress(ValueError):  # a handwritten unit may list a path
                listed.add(parse_address(value.removesuffix(" (Stream)")))
        found = dict(pairs)
        active, enabled = found.get("ActiveState"), found.get("UnitFileState")
        return cls(scope, frozenset(listed), active == "active", enabled == "enabled")

    def holds(self, listener: Listener) -> bool:
        """Whether this socket unit has bound the listener."""
        if listener.cgroup and not listener.cgroup.endswith("/init.scope"):
            return listener.scope == self.scope and listener.cgroup.endswith(f"/{PROXY_SOCKET}")
        # An old kernel reports no cgroup, and without BPF systemd binds in its own cgroup.
        return self.active and bound(listener) in self.listed

    def owns(self, listener: Listener) -> bool:
        """Whether the socket unit holds it, or the proxy has bound it by itself after a reload."""
        bound_by_service = listener.unit == PROXY_SERVICE and listener.scope == self.scope
        return bound_by_service or self.holds(listener)


def bound(listener: Listener) -> Address:
    return Address(listener.host, listener.port)


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach it. No name is resolved."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def url_of(listener: Address) -> str:
    """The URL that reaches it from here. `::` takes IPv4 too, and ::1 may be switched off."""
    return Address("0.0.0.0", listener.port).url if listener.host == "::" else listener.url


def resolve(target: Target) -> tuple[Address, ...]:
    """Resolve a target's `proxy`, since systemd takes only IP addresses. Raises SetupError."""
    if target.proxy is None:
        return ()
    if target.proxy.host in WILDCARDS:
        return (Address("::" if _has_family(socket.AF_INET6) else "0.0.0.0", target.proxy.port),)
    try:
        found = socket.getaddrinfo(target.proxy.host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot resolve {target.proxy.host}, in the `proxy` of {target.name} ({error})",
            "write an IP address of this machine",
        ) from None
    hosts = {str(info[4][0]) for info in found}
    # `localhost` resolves to ::1 even where the kernel has no IPv6.
    usable = {str(info[4][0]) for info in found if _has_family(info[0])}
    return tuple(Address(host, target.proxy.port) for host in sorted(usable or hosts))


def clash(one: Address, other: Address) -> bool:
    """Whether two IP addresses cannot both be bound."""
    hosts = {one.host, other.host}
    all_ipv4 = "0.0.0.0" in hosts and not any(":" in host for host in hosts)
    return one.port == other.port and (len(hosts) == 1 or "::" in hosts or all_ipv4)


def listeners_on(addresses: Collection[Address], listeners: Iterable[Listener]) -> list[Listener]:
    """The listeners that clash with any of these addresses."""
    return [each for each in listeners if any(clash(bound(each), a) for a in addresses)]


def conflict(target: Target, listener: Listener) -> tuple[str, str]:
    """The problem and the fix, when another program listens on the proxy's address."""
    is_service = listener.unit and not listener.unit.endswith(".scope")
    holder, server = listener.unit if is_service else "another program", url_address(target.url)
    how = ""
    if "ollama" in (listener.unit or ""):
        edit = Layout.of(listener.scope).typed_systemctl("edit", listener.unit or "")
        how = f" (run `{edit}`, and put Environment=OLLAMA_HOST={server} under [Service])"
    return (
        f"{holder} listens on {bound(listener)}, which the proxy of {target.name} needs",
        f"if that is the model server, move it to {server}{how} and restart it; "
        "otherwise stop it, or change `proxy`",
    )


def is_up(address: Address) -> bool:
    """Whether an interface has this IP address now. True if that cannot be read."""
    host = ip_address(address.host)
    if host.is_unspecified or (host.is_loopback and host.version == 4):
        return True
    try:
        return host in local_addresses()
    except OSError:
        return True


def accepts(address: Address) -> bool:
    """Whether a process accepts connections there. systemd's queue alone does not count.

    This sends nothing, so nothing reaches the server. A running proxy answers by closing too.
    """
    near = url_address(url_of(address))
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


@dataclass(frozen=True, slots=True)
class ProxyAddresses:
    """The addresses for the proxy's socket unit."""

    wanted: tuple[Address, ...] = ()
    held: frozenset[Address] = frozenset()  # those that the socket unit holds now
    down: tuple[Address, ...] = ()  # those that no interface has yet


def proxy_addresses(settings: Settings, scope: Scope, leaving: str | None = None) -> ProxyAddresses:
    """Resolve every target's `proxy`. Raises SetupError if an address cannot be bound.

    `leaving` is a unit that is about to give up its address.
    """
    by_target = {target.name: resolve(target) for target in named.proxied(settings)}
    if not by_target:
        return ProxyAddresses()
    unit, listeners = SocketUnit.read(scope), port_owner.listeners()
    others = [
        each for each in listeners if not (unit.owns(each) or (leaving and each.unit == leaving))
    ]
    lowest = _lowest_user_port() if scope == "user" else 0
    if problems := list(obstacles(settings, by_target, others, lowest)):
        raise SetupError("\n".join([*problems, "Nothing was changed."]))
    wanted = tuple(address for addresses in by_target.values() for address in addresses)
    return ProxyAddresses(
        wanted,
        frozenset(bound(each) for each in listeners if unit.holds(each)),
        tuple(address for address in wanted if not is_up(address)),
    )


def obstacles(
    settings: Settings,
    by_target: Mapping[str, Sequence[Address]],
    others: Sequence[Listener],
    lowest_port: int,
) -> Iterator[str]:
    """Why addresses cannot be bound, each with its fix. No I/O."""
    for name, addresses in by_target.items():
        for listener in listeners_on(addresses, others)[:1]:
            yield "; ".join(conflict(settings.targets[name], listener))
        if (port := addresses[0].port) < lowest_port:
            yield (
                f"a user service cannot listen on port {port}, the `proxy` of {name}; "
                f"choose one from {lowest_port} up, or use `{with_sudo('install')}`"
            )
    for one, other in combinations(by_target, 2):
        if any(clash(a, b) for a in by_target[one] for b in by_target[other]):
            yield f"the proxies of {one} and {other} resolve to one address; give each its own"


def _lowest_user_port() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").read_text())
    return FIRST_UNPRIVILEGED_PORT
