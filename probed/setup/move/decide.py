"""Where a server and its proxy go, or why a person must move the server. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from probed.config import Address, Settings, Target
from probed.config.values import overlap, url_address
from probed.control.port_owner import Listener
from probed.model.units import Scope
from probed.setup import SetupError
from probed.setup.layout import PROXY_SOCKET
from probed.setup.move.edit import Addresses
from probed.setup.move.ollama import VARIABLE, HostSetting, OllamaService, drop_in_text
from probed.setup.proxy import WILDCARDS, is_loopback, url_of
from probed.setup.steps import Remove, Step, Write

LOOPBACK = "127.0.0.1"
PORT_MAX = 65535


@dataclass(frozen=True, slots=True)
class Sighting:
    """What is seen of a target's server."""

    listener: Listener | None = None  # None if it is down or on another machine
    is_ollama: bool = False  # the process that holds the port
    service: OllamaService | None = None  # if Ollama is a service of the installation's scope
    started_with: str | None = None  # its process's OLLAMA_HOST, if known
    sharers: tuple[str, ...] = ()  # the other targets whose `url` reaches it
    ports: frozenset[int] = frozenset()  # those on which anything listens


@dataclass(frozen=True, slots=True)
class Move:
    changes: dict[str, Addresses] = field(default_factory=dict)  # to the config, by target
    server: Address | None = None  # where the server goes; None if it stays
    service: OllamaService | None = None  # None if probed cannot move the server
    files: tuple[Step, ...] = ()  # for the server's unit
    obstacle: str = ""  # why a person must do it
    notes: tuple[str, ...] = ()


def move_aside(settings: Settings, target: Target, seen: Sighting, scope: Scope) -> Move:
    """The server goes to loopback, and the proxy takes the address that the server had."""
    listener, at = seen.listener, url_address(target.url)
    if listener is None:
        if is_loopback(at.host):
            raise SetupError(f"nothing listens at {target.url}", "start the server, and try again")
        if target.proxy:
            return Move()
        proxy = Address(LOOPBACK, _free_port(at.port, settings, seen))
        changes = {target.name: Addresses(target.url, proxy)}
        return Move(changes, obstacle="its server is not on this machine")
    if target.proxy is None:
        if other := next((name for name in seen.sharers if settings.targets[name].proxy), None):
            address = settings.targets[other].proxy
            raise SetupError(f"this server has a proxy already: that of {other}, at {address}")
    elif listener.port == at.port and is_loopback(listener.host):
        return Move()

    had = Address("0.0.0.0" if listener.host in WILDCARDS else listener.host, listener.port)
    proxy = target.proxy or had
    port = at.port if at.port != proxy.port else _free_port(at.port, settings, seen)
    server = Address(LOOPBACK, port)
    changes = {name: Addresses(server.url, settings.targets[name].proxy) for name in seen.sharers}
    changes[target.name] = Addresses(server.url, proxy)
    if seen.service:
        seen = replace(seen, service=_sorted_out(seen.service, settings.targets.values()))
    obstacle = _obstacle(target, listener, seen, scope)
    if obstacle or not (service := seen.service):
        return Move(changes, server, obstacle=obstacle)

    write = Write(service.drop_in, drop_in_text(server).encode(), f"Ollama moves to {server}")
    replaced = [Remove(each.file) for each in service.moved_by if each.file != service.drop_in]
    notes = () if had == proxy else (f"Ollama no longer answers at {had}. Clients use {proxy}.",)
    return Move(changes, server, service, (write, *replaced), notes=notes)


def _obstacle(target: Target, listener: Listener, seen: Sighting, scope: Scope) -> str:
    """Why a drop-in cannot move this server, or "" if it can."""
    unit, service = listener.unit, seen.service
    if target.container or listener.forwards:
        return "its server is in a container, or behind another proxy"
    if listener.socket_unit:
        return f"{listener.socket_unit} holds its server's port"
    if not seen.is_ollama:
        return "probed can move no server but Ollama"
    if not listener.restartable:
        return f"Ollama has no unit of its own: {listener.not_restartable}"
    if service is None:
        return f"{unit} is a {listener.scope} unit, and probed is a {scope} service"
    if service.in_command:
        return f"the ExecStart= of {unit} sets {VARIABLE}, which overrides a drop-in"
    if last := next((each for each in reversed(service.hosts) if each.overrides), None):
        return f"{last.file} sets {VARIABLE}, which overrides a drop-in"
    if service.filters and not target.proxy and not is_loopback(listener.host):
        return (
            f"{unit} keeps some clients out with {service.filters[0]}=, and the proxy would let "
            f"them in. Put the same rules in a drop-in for {PROXY_SOCKET} first"
        )
    if not service.moved_by and seen.started_with not in {None, service.loaded}:
        return (
            f"Ollama runs with another {VARIABLE} than {unit} gives it, so a script sets that, "
            "or the unit has changed since it started"
        )
    return ""


def _free_port(after: int, settings: Settings, seen: Sighting) -> int:
    """The next port that nothing listens on, and that the config does not name."""
    targets = settings.targets.values()
    taken = {*seen.ports, settings.listen.port, *(url_address(each.url).port for each in targets)}
    taken.update(each.proxy.port for each in targets if each.proxy)
    taken.update(url_address(each.fallback).port for each in targets if each.fallback)
    # Ollama's user may not bind a port below 1024.
    for port in range(max(after, 1023) + 1, PORT_MAX + 1):
        if port not in taken:
            return port
    raise SetupError(f"no port above {after} is free")


def targets_of(service: OllamaService, targets: Iterable[Target]) -> list[Target]:
    """The targets whose `url` is where a drop-in has moved this Ollama."""
    return [
        target
        for target in targets
        if any(each.address and _reaches(target, each.address) for each in service.moved_by)
    ]


def _reaches(target: Target, server: Address) -> bool:
    at = url_address(target.url)
    is_here = is_loopback(at.host) or at.host == server.host or bool(target.unit)
    return is_here and overlap(server, at)


def moved_for_proxy(
    services: Iterable[OllamaService], targets: Collection[Target]
) -> list[OllamaService]:
    return [each for service in services if (each := _sorted_out(service, targets)).moved_by]


def _sorted_out(service: OllamaService, targets: Collection[Target]) -> OllamaService:
    """A handwritten drop-in is the operator's own, unless a proxy has the port that it freed."""
    freed = service.own_address
    heirs = [each for each in targets if freed and each.proxy and each.proxy.port == freed.port]

    def made_room(host: HostSetting) -> bool:
        at = host.address
        return host.file == service.drop_in or any(at and _reaches(each, at) for each in heirs)

    hosts = (replace(each, for_proxy=each.for_proxy and made_room(each)) for each in service.hosts)
    return replace(service, hosts=tuple(hosts))


def move_back(service: OllamaService, targets: Iterable[Target]) -> Move:
    """Ollama goes where its own settings say, and its targets follow it and lose their proxy."""
    own = targets_of(service, targets)
    server = service.own_address or next((each.proxy for each in own if each.proxy), None)
    changes = {each.name: Addresses(url_of(server), None) for each in own if server}
    files = tuple(Remove(each.file, with_folder=True) for each in service.moved_by)
    notes = (f"{service.name} has its own address again{f', {server}' if server else ''}.",)
    return Move(changes, server, service, files, notes=notes)
