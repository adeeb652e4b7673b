"""The addresses for the proxy's socket unit, and whether it can have them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from probed.config import Address, Settings
from probed.control.systemd import ports
from probed.control.systemd.ports import Listener
from probed.model.units import Scope
from probed.setup import SetupError, named, proxy
from probed.setup.layout import with_sudo
from probed.setup.proxy import SocketUnit

FIRST_UNPRIVILEGED_PORT = 1024


@dataclass(frozen=True, slots=True)
class ProxyAddresses:
    wanted: tuple[Address, ...] = ()
    held: frozenset[Address] = frozenset()  # by the socket unit, now
    down: tuple[Address, ...] = ()  # that no interface has yet


def proxy_addresses(settings: Settings, scope: Scope) -> ProxyAddresses:
    """Raises SetupError for an address that cannot be bound."""
    by_target = {target.name: proxy.resolve(target) for target in named.proxied(settings)}
    if not by_target:
        return ProxyAddresses()
    unit, listeners = SocketUnit.read(scope), ports.listeners()
    others = [each for each in listeners if not unit.owns(each)]
    lowest = _lowest_user_port() if scope == "user" else 0
    if problems := list(obstacles(settings, by_target, others, lowest)):
        raise SetupError("\n".join([*problems, "Nothing was changed."]))
    wanted = tuple(address for addresses in by_target.values() for address in addresses)
    return ProxyAddresses(
        wanted,
        frozenset(proxy.bound(each) for each in listeners if unit.holds(each)),
        tuple(address for address in wanted if not proxy.is_up(address)),
    )


def obstacles(
    settings: Settings,
    by_target: Mapping[str, Sequence[Address]],
    others: Sequence[Listener],
    lowest_port: int,
) -> Iterator[str]:
    """Each with its fix. No I/O."""
    for name, addresses in by_target.items():
        for listener in proxy.in_the_way(addresses, others)[:1]:
            yield "; ".join(proxy.held(settings.targets[name], listener))
        if (port := addresses[0].port) < lowest_port:
            yield (
                f"a user service cannot listen on port {port}, the `proxy` of {name}; "
                f"choose one from {lowest_port} up, or use `{with_sudo('install')}`"
            )
    for one, other in combinations(by_target, 2):
        if any(proxy.clash(a, b) for a in by_target[one] for b in by_target[other]):
            yield f"the proxies of {one} and {other} resolve to one address; give each its own"


def _lowest_user_port() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").read_text())
    return FIRST_UNPRIVILEGED_PORT
