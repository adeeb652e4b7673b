"""The listening ports, the processes behind them, and which ports may be contacted.

A stray HTTP request can upset a database, or the sockets between a server's own workers, so a
port must first look like a model server's by its process, its unit or its number.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probed.config import Address
from probed.control.systemd import ports
from probed.control.systemd.ports import Listener
from probed.control.systemd.programs import MODEL_SERVERS, names
from probed.host import cgroups
from probed.model.units import Scope
from probed.setup.discover import gateways
from probed.setup.layout import PROXY_SERVICE, PROXY_SOCKET
from probed.setup.proxy import SocketUnit

USUAL_PORTS = frozenset({1234, 3000, 5000, 5001, 7997, 8000, 8080, 11434, 13305, 23333, 30000})

_PORT_OPTION = re.compile(r"\s--?(?:port|listen|p)[= ](?:\S*:)?(\d{1,5})(?=\s|$)")
_UNITS = re.compile(r"(?i)llama|llm|sglang|\btgi\b|text-generation|lm-?studio|kobold|local-?ai")
# Each starts a server for every model, on a port that comes and goes with the model.
_LAUNCHERS = re.compile(r"(?i)ollama|llama-swap|llama-server|lm-?studio|llmster|lemond|lemonade")
# These take their port from the command line only, and their workers listen on many more.
_WITH_WORKERS = re.compile(r"(?i)vllm|sglang|aphrodite|lmdeploy")
_PROXY = re.compile(r"(?:^|[\s/])probed proxy(?:\s|$)")


@dataclass(frozen=True, slots=True)
class Process:
    line: str  # may hold secrets
    parent: str = ""  # the parent's command line

    @property
    def port(self) -> int | None:
        """The one that its command line names."""
        named = _PORT_OPTION.findall(self.line)
        return int(named[-1]) if named else None


@dataclass(frozen=True, slots=True, kw_only=True)
class InContainer:
    """The container that a port leads to."""

    name: str
    socket: Path
    image: str = ""
    inner_port: int | None = None  # of a published port; None on the host's network
    unit: str | None = None  # that wraps it
    scope: Scope = "system"


@dataclass(frozen=True, slots=True)
class Port:
    listener: Listener
    # Those that hold it. Only root sees that of other users, who get the whole service's instead.
    processes: tuple[Process, ...] = ()
    container: InContainer | None = None
    proxy_socket: bool = False  # probed-proxy.socket holds it

    @property
    def number(self) -> int:
        return self.listener.port

    @property
    def url(self) -> str:
        return Address(self.listener.host, self.number).url


def open_ports() -> list[Port]:
    """Blocks. Contacts none of them."""
    units = [SocketUnit.read("system"), SocketUnit.read("user")]
    return [
        Port(listener, _behind(listener), proxy_socket=any(u.holds(listener) for u in units))
        for listener in ports.listeners()
    ]


def _behind(listener: Listener) -> tuple[Process, ...]:
    around = list(filter(None, map(_process, cgroups.pids(listener.cgroup or "/"))))
    if holders := ports.command_lines(Port(listener).url):
        parents = {process.line: process.parent for process in around}
        return tuple(Process(line, parents.get(line, "")) for line in holders)
    named = tuple(process for process in around if process.port == listener.port)
    if named or not listener.restartable:  # a session's other processes say nothing of this port
        return named
    return tuple(process for process in around if process.port is None) or tuple(around)


def _process(pid: int) -> Process | None:
    with suppress(OSError):
        parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
        return Process(ports.command_line(pid), ports.command_line(int(parent)))
    return None


@dataclass(frozen=True, slots=True)
class Candidate:
    port: Port
    likely: bool  # more than its number speaks for it


@dataclass(frozen=True, slots=True)
class LeftOut:
    where: str
    why: str


@dataclass(frozen=True, slots=True)
class Choice:
    candidates: tuple[Candidate, ...]
    left_out: tuple[LeftOut, ...] = ()
    unlike: tuple[int, ...] = ()  # ports that look like no model server's


def choose(ports: Iterable[Port], only: Collection[int] = ()) -> Choice:
    """`only` names the ports to look at, whatever they look like, but no proxy or gateway."""
    ports = [port for port in _one_per_server(ports) if not only or port.number in only]
    ports += map(_unseen, sorted(set(only) - {port.number for port in ports}))
    why = "it is probed's proxy; the server behind it has a port of its own"
    left_out = [LeftOut(port.url, why) for port in ports if _is_proxy(port)]
    left_out += [LeftOut(port.url, gateways.WHY) for port in ports if _is_gateway(port)]
    ports = [port for port in ports if not _is_proxy(port) and not _is_gateway(port)]
    if only:
        return Choice(tuple(Candidate(port, likely=True) for port in ports), tuple(left_out))

    candidates, unlike = [], []
    owned = Counter(_owner(port) for port in ports if not _launcher(port))
    for port in ports:
        likely = _looks_like_a_server(port)
        if likely and (launcher := _launcher(port)):
            left_out.append(
                LeftOut(port.url, f"{launcher} runs it for one model, and answers for it")
            )
        elif port.number in USUAL_PORTS or (likely and _is_the_api(port, owned[_owner(port)])):
            candidates.append(Candidate(port, likely))
        elif likely:
            why = f"it may be internal to its server; if it is the API, pass --port {port.number}"
            left_out.append(LeftOut(port.url, why))
        else:
            unlike.append(port.number)
    return Choice(tuple(candidates), tuple(left_out), tuple(dict.fromkeys(unlike)))


def _unseen(number: int) -> Port:
    """A firewall rule can forward a port to a container, with no socket to show for it."""
    return Port(Listener("127.0.0.1", number, None, "system", 0, "", "no process holds the port"))


def _one_per_server(ports: Iterable[Port]) -> list[Port]:
    """A server may listen on several addresses. IPv4 loopback is the plainest."""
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
    if port.container and gateways.GATEWAYS.search(port.container.image):
        # An image such as Open WebUI's may bring a model server along.
        return not _runs(port, MODEL_SERVERS)
    return _runs(port, gateways.GATEWAYS) and not _runs(port, MODEL_SERVERS)


def _looks_like_a_server(port: Port) -> bool:
    listener = port.listener
    if port.container and _UNITS.search(port.container.image):
        return True
    by_unit = listener.restartable and _UNITS.search(listener.unit or "")
    return bool(by_unit) or _runs(port, MODEL_SERVERS)


def _is_the_api(port: Port, ports_of_owner: int) -> bool:
    inner = port.container.inner_port if port.container else None
    if named := {process.port for process in port.processes} - {None}:
        return (inner or port.number) in named
    if inner in USUAL_PORTS:
        return True
    return ports_of_owner == 1 and not _runs(port, _WITH_WORKERS)


def _owner(port: Port) -> object:
    if port.container:
        return port.container.socket, port.container.name
    return port.listener.cgroup if port.listener.restartable else port.processes


def _launcher(port: Port) -> str | None:
    for process in port.processes:
        parent = process.parent.partition(" ")[0].rpartition("/")[2]
        forked = process.parent == process.line
        if process.port == port.number and not forked and (found := _LAUNCHERS.match(parent)):
            return found[0]
    return None


def _runs(port: Port, programs: re.Pattern[str]) -> bool:
    return any(programs.match(name) for each in port.processes for name in names(each.line))
