"""The processes behind a listening port, as far as /proc shows them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probed.config import Address
from probed.systemd import cgroups, ports
from probed.systemd.ports import Listener

_PORT_OPTION = re.compile(r"\s--?(?:port|listen|p)[= ](?:\S*:)?(\d{1,5})(?=\s|$)")


@dataclass(frozen=True, slots=True)
class Process:
    line: str  # may hold secrets
    parent: str = ""  # the parent's command line

    @property
    def port(self) -> int | None:
        """The one that its command line names."""
        named = _PORT_OPTION.findall(self.line)
        return int(named[-1]) if named else None


@dataclass(frozen=True, slots=True)
class Port:
    listener: Listener
    # Those that hold it. Only root sees that of other users, who get the whole service's instead.
    processes: tuple[Process, ...] = ()

    @property
    def number(self) -> int:
        return self.listener.port

    @property
    def url(self) -> str:
        return Address(self.listener.host, self.number).url


def open_ports() -> list[Port]:
    """Blocks. Contacts none of them."""
    return [Port(listener, _behind(listener)) for listener in ports.listeners()]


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
