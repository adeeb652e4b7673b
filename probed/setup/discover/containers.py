"""Which container each port leads to: by a published port, or on the host's network."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from probed.control.containers.api import EngineError
from probed.control.containers.engine import Engine
from probed.control.containers.listing import RunningContainer, runs_container_tool, wrapped
from probed.control.systemd.hosts import why_not_restartable
from probed.control.systemd.ports import Listener, command_line
from probed.host import cgroups
from probed.host.cgroups import CgroupOwner
from probed.model.units import Scope
from probed.setup.discover.candidates import InContainer, LeftOut, Port, Process

CONTAINERS_MAX = 256

_SHELL = re.compile(r"(\S*/)?(ba|da)?sh\s")
# It stays behind in whichever service happened to start a container.
_CONMON = re.compile(r"(\S*/)?conmon\s")


async def with_containers(
    ports: Iterable[Port], sockets: Iterable[Path]
) -> tuple[list[Port], list[LeftOut]]:
    """The ports with their containers, and the engines that could not be asked."""
    ports, unread = list(ports), []
    for socket in sockets:
        engine = Engine(str(socket))
        try:
            running = [each for each in await engine.running() if not each.is_infra][
                :CONTAINERS_MAX
            ]
            owners = {wrapped(u.unit or "", lines, running): u for u, lines in _wrappers().items()}
            for each in running:
                inside = _inside(each, socket, owners.get(each.name))
                lines = await engine.command_lines(each.id) if each.published else []
                ports = list(_attach(ports, each, inside, lines))
        except EngineError as error:
            unread.append(LeftOut(f"the containers at {socket}", str(error)))
        finally:
            await engine.close()
    return ports, unread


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
    published = {each.port for each in container.published}
    for port in ports:
        if port.number not in published:
            ours = container.id and container.id in port.listener.cgroup
            yield replace(port, container=inside) if ours else port
        elif port.container:  # another container's, on another address
            yield port
    # In place of the forwarder's socket, of which a firewall rule leaves none.
    for each in container.published:
        listener = Listener(
            each.host, each.port, None, "system", 0, container.id, "it is published"
        )
        inner = replace(inside, inner_port=each.inner_port)
        yield Port(listener, tuple(map(Process, lines)), inner)


def _wrappers() -> Mapping[CgroupOwner, list[str]]:
    """The services that run a container tool and nothing else, with those command lines."""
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
