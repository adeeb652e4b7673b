"""List this machine's listening ports, and choose which of them may be contacted.

A stray HTTP request can upset a database, or the sockets between a server's own workers, so a
port must first look like a model server's by its process, its unit, its image or its number.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from probed.config import Address
from probed.control import port_owner
from probed.control.container_state import RunningContainer, runs_container_tool, wrapped
from probed.control.engine import Engine
from probed.control.errors import EngineError
from probed.control.port_owner import Listener, PortProcess
from probed.host import cgroups
from probed.host.cgroups import CgroupOwner
from probed.host.processes import command_line
from probed.host.programs import MODEL_SERVERS, names, why_not_restartable
from probed.model.units import Scope
from probed.setup.layout import PROXY_SERVICE, PROXY_SOCKET
from probed.setup.proxy import SocketUnit, is_up, url_of

USUAL_PORTS = frozenset({1234, 3000, 5000, 5001, 7997, 8000, 8080, 11434, 13305, 23333, 30000})
CONTAINERS_MAX = 256
IS_A_GATEWAY = (
    "it is a gateway: a probe may be a paid call, and a restart cures no provider's fault; "
    "watch the servers behind it"
)

_SERVER_NAMES = re.compile(
    r"(?i)llama|llm|sglang|\btgi\b|text-generation|lm-?studio|kobold|local-?ai"
)
# Each starts a server for every model, on a port that comes and goes with the model.
_LAUNCHERS = re.compile(r"(?i)ollama|llama-swap|llama-server|lm-?studio|llmster|lemond|lemonade")
# These take their port from the command line only, and their workers listen on many more.
_WITH_WORKERS = re.compile(r"(?i)vllm|sglang|aphrodite|lmdeploy")
# These pass requests on to other servers or to paid providers. Matches a program or an image.
_GATEWAYS = re.compile(r"(?i)(litellm|one-api|new-api|portkey|bifrost|tensorzero|open[-_]webui)")
_PROXY = re.compile(r"(?:^|[\s/])probed proxy(?:\s|$)")

_SHELL = re.compile(r"(\S*/)?(ba|da)?sh\s")
# Podman's monitor stays in the cgroup of whichever service started the container.
_CONMON = re.compile(r"(\S*/)?conmon\s")


@dataclass(frozen=True, slots=True, kw_only=True)
class InContainer:
    """The container that a port leads to."""

    name: str
    socket: Path
    image: str = ""
    inner_port: int | None = None  # of a published port; None on the host's network
    unit: str | None = None  # the unit that runs the container
    scope: Scope = "system"


@dataclass(frozen=True, slots=True)
class Port:
    listener: Listener
    # The processes that hold the port or, if this user cannot see that, all those of its service.
    processes: tuple[PortProcess, ...] = ()
    container: InContainer | None = None
    proxy_socket: bool = False  # probed-proxy.socket holds it
    has_ipv6: bool = True  # ::1 exists; a server can listen on :: without it, and then takes IPv4

    @property
    def number(self) -> int:
        return self.listener.port

    @property
    def url(self) -> str:
        address = Address(self.listener.host, self.number)
        return address.url if self.has_ipv6 else url_of(address)


def open_ports() -> list[Port]:
    """Every listening TCP port, with its processes. Blocks, and contacts none of them."""
    units = [SocketUnit.read("system"), SocketUnit.read("user")]
    has_ipv6 = is_up(Address("::1", 0))
    return [
        Port(
            listener,
            port_owner.processes_of(listener),
            proxy_socket=any(u.holds(listener) for u in units),
            has_ipv6=has_ipv6,
        )
        for listener in port_owner.listeners()
    ]


@dataclass(frozen=True, slots=True)
class Candidate:
    port: Port
    likely: bool  # its process, unit or image suggests a model server, not only its number


@dataclass(frozen=True, slots=True)
class LeftOut:
    where: str
    why: str


@dataclass(frozen=True, slots=True)
class Selection:
    candidates: tuple[Candidate, ...]
    left_out: tuple[LeftOut, ...] = ()
    not_contacted: tuple[int, ...] = ()  # ports with no sign of a model server


def choose(ports: Iterable[Port], only: Collection[int] = ()) -> Selection:
    """Sort ports into those to contact and those to leave alone. No I/O.

    The ports in `only` are contacted whatever they look like, unless a proxy or gateway has them.
    """
    ports = [port for port in _one_per_server(ports) if not only or port.number in only]
    ports += map(_without_socket, sorted(set(only) - {port.number for port in ports}))
    why = "it is probed's proxy; the server behind it has a port of its own"
    left_out = [LeftOut(port.url, why) for port in ports if _is_proxy(port)]
    left_out += [LeftOut(port.url, IS_A_GATEWAY) for port in ports if _is_gateway(port)]
    ports = [port for port in ports if not _is_proxy(port) and not _is_gateway(port)]
    if only:
        return Selection(tuple(Candidate(port, likely=True) for port in ports), tuple(left_out))

    candidates, not_contacted = [], []
    owned = Counter(_owner(port) for port in ports if not _launcher(port))
    for port in ports:
        likely = _looks_like_a_server(port)
        if likely and (launcher := _launcher(port)):
            left_out.append(
                LeftOut(port.url, f"{launcher} started it for one model; watch {launcher}")
            )
        elif port.number in USUAL_PORTS or (likely and _is_the_api(port, owned[_owner(port)])):
            candidates.append(Candidate(port, likely))
        elif likely:
            why = f"it may be internal to its server; if it is the API, pass --port {port.number}"
            left_out.append(LeftOut(port.url, why))
        else:
            not_contacted.append(port.number)
    return Selection(tuple(candidates), tuple(left_out), tuple(dict.fromkeys(not_contacted)))


def _without_socket(number: int) -> Port:
    """A port that nothing listens on, but which a firewall rule may forward to a container."""
    return Port(Listener("127.0.0.1", number, None, "system", 0, "", "no process holds the port"))


def _one_per_server(ports: Iterable[Port]) -> list[Port]:
    """Keep one address of a server that listens on several, and prefer IPv4 loopback."""
    best: dict[tuple[int, str], Port] = {}
    for port in sorted(
        ports, key=lambda p: (p.number, "//127." not in p.url, "[::1]" not in p.url)
    ):
        best.setdefault((port.number, port.listener.cgroup), port)
    return list(best.values())


def _is_proxy(port: Port) -> bool:
    if port.proxy_socket or port.listener.unit in {PROXY_SERVICE, PROXY_SOCKET}:
        return True
    return bool(port.processes) and all(_PROXY.search(each.line) for each in port.processes)


def _is_gateway(port: Port) -> bool:
    if port.container and _GATEWAYS.search(port.container.image):
        # An image such as Open WebUI's may bring a model server along.
        return not _runs(port, MODEL_SERVERS)
    return _runs(port, _GATEWAYS) and not _runs(port, MODEL_SERVERS)


def _looks_like_a_server(port: Port) -> bool:
    listener = port.listener
    if port.container and _SERVER_NAMES.search(port.container.image):
        return True
    by_unit = listener.restartable and _SERVER_NAMES.search(listener.unit or "")
    return bool(by_unit) or _runs(port, MODEL_SERVERS)


def _is_the_api(port: Port, ports_of_owner: int) -> bool:
    """Whether this is a server's API port, and not one for its workers or metrics."""
    inner = port.container.inner_port if port.container else None
    if named := {process.port for process in port.processes} - {None}:
        return (inner or port.number) in named
    if inner in USUAL_PORTS:
        return True
    return ports_of_owner == 1 and not _runs(port, _WITH_WORKERS)


def _owner(port: Port) -> object:
    """A key that is equal for the ports of one server."""
    if port.container:
        return port.container.socket, port.container.name
    return port.listener.cgroup if port.listener.restartable else port.processes


def _launcher(port: Port) -> str | None:
    """The program that started this port's server for one of its models, if any."""
    for process in port.processes:
        parent = process.parent.partition(" ")[0].rpartition("/")[2]
        forked = process.parent == process.line
        if process.port == port.number and not forked and (found := _LAUNCHERS.match(parent)):
            return found[0]
    return None


def _runs(port: Port, programs: re.Pattern[str]) -> bool:
    return any(programs.match(name) for each in port.processes for name in names(each.line))


async def with_containers(
    ports: Iterable[Port], sockets: Iterable[Path]
) -> tuple[list[Port], list[LeftOut]]:
    """Add to each port the container behind it. Also returns the engines that did not answer."""
    ports, failed = list(ports), []
    for socket in sockets:
        engine = Engine(str(socket))
        try:
            running = [each for each in await engine.running() if not each.is_infra]
            del running[CONTAINERS_MAX:]
            owners = {
                wrapped(u.unit or "", lines, running): u for u, lines in _wrapper_units().items()
            }
            for each in running:
                inside = _inside(each, socket, owners.get(each.name))
                lines = await engine.command_lines(each.id) if each.published else []
                ports = list(_attach(ports, each, inside, lines))
        except EngineError as error:
            failed.append(LeftOut(f"the containers at {socket}", str(error)))
        finally:
            await engine.close()
    return ports, failed


def _inside(container: RunningContainer, socket: Path, owner: CgroupOwner | None) -> InContainer:
    scope: Scope = "user" if socket.is_relative_to("/run/user") else "system"
    unit, scope = (owner.unit, owner.scope) if owner else (container.unit, scope)
    # podman-compose sets the label whether or not that unit runs it.
    if unit and not owner and unit.startswith("podman-compose@"):
        unit = None
    return InContainer(
        name=container.name, socket=socket, image=container.image, unit=unit, scope=scope
    )


def _attach(
    ports: Sequence[Port], container: RunningContainer, inside: InContainer, lines: Sequence[str]
) -> Iterator[Port]:
    """Mark the ports that lead to `container`: published, or on the host's network."""
    published = {each.port for each in container.published}
    for port in ports:
        if port.number not in published:
            ours = container.id and container.id in port.listener.cgroup
            yield replace(port, container=inside) if ours else port
        elif port.container:  # another container's, on another address
            yield port
    # These replace the forwarder's sockets. A firewall rule forwards without any socket.
    for each in container.published:
        listener = Listener(
            each.host, each.port, None, "system", 0, container.id, "it is published"
        )
        inner = replace(inside, inner_port=each.inner_port)
        yield Port(listener, tuple(map(PortProcess, lines)), inner)


def _wrapper_units() -> Mapping[CgroupOwner, list[str]]:
    """The services that run only docker, podman or the like, with their command lines."""
    found = {}
    for cgroup in _cgroups_with_tools():
        owner = cgroups.owner_of(cgroup)
        lines = list(filter(None, map(command_line, cgroups.pids(cgroup))))
        tools = [line for line in lines if not (_SHELL.match(line) or _CONMON.match(line))]
        only_tools = tools and all(runs_container_tool([line]) for line in tools)
        if only_tools and not why_not_restartable(owner.unit, []):
            found[owner] = tools
    return found


def _cgroups_with_tools() -> set[str]:
    found = set()
    for entry in Path("/proc").iterdir():
        if entry.name.isdecimal() and runs_container_tool([command_line(int(entry.name))]):
            with suppress(OSError):
                found.update(re.findall(r"(?m)^0::(.*)", (entry / "cgroup").read_text()))
    return found
