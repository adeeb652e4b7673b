"""Find the model servers on this machine, with requests that load and wake nothing."""

import asyncio
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from probed.config import Target
from probed.control.containers.paths import usual_sockets
from probed.control.systemd.manager import Manager
from probed.control.systemd.ports import Listener
from probed.model.causes import Cause, Fault
from probed.model.servers import Model
from probed.model.units import Phase
from probed.servers.openai import UNNAMED
from probed.servers.recognise import connect
from probed.setup.discover import gateways
from probed.setup.discover.candidates import Candidate, LeftOut, Port, choose, open_ports
from probed.setup.discover.containers import with_containers
from probed.text import quote
from probed.transport import Transport

ANSWER_WAIT_S = 5.0

_KEY_OPTION = re.compile(r"\s--api[-_]key")
# A model server that gives one of these is still a model server.
_INDEFINITE = {Cause.AUTH, Cause.LOADING, Cause.OVERLOADED, Cause.SERVER_ERROR, Cause.TIMEOUT}
_INDEFINITE |= {Cause.BAD_REQUEST}  # it lists several models, and one must be chosen


@dataclass(frozen=True, slots=True, kw_only=True)
class Found:
    port: Port
    kind: str | None = None  # None: it would not say
    version: str = ""
    models: tuple[Model, ...] = ()
    fault: Fault | None = None
    dormant: bool = False  # a connection would start it, so none was made

    @property
    def needs_key(self) -> bool:
        # Some servers list their models to anyone.
        told = any(_KEY_OPTION.search(process.line) for process in self.port.processes)
        return told or (self.fault is not None and self.fault.cause is Cause.AUTH)


@dataclass(frozen=True, slots=True)
class Discovery:
    found: tuple[Found, ...]
    left_out: tuple[LeftOut, ...] = ()
    unlike: tuple[int, ...] = ()  # ports that were not contacted


def discover(only: Collection[int] = ()) -> Discovery:
    ports, unread = asyncio.run(with_containers(open_ports(), usual_sockets()))
    discovery = asyncio.run(examine(ports, only))
    return replace(discovery, left_out=(*discovery.left_out, *unread))


async def examine(ports: Iterable[Port], only: Collection[int] = ()) -> Discovery:
    choice = choose(ports, only)
    async with Transport() as transport:
        seen = await asyncio.gather(*(_look(each, transport) for each in choice.candidates))
    return Discovery(
        tuple(each for each in seen if isinstance(each, Found)),
        (*(each for each in seen if isinstance(each, LeftOut)), *choice.left_out),
        choice.unlike,
    )


async def _look(candidate: Candidate, transport: Transport) -> Found | LeftOut:
    seen = await _ask(candidate, transport)
    unknown = isinstance(seen, Found) and seen.kind in {None, "openai"} and not seen.dormant
    if unknown and await gateways.answers_as_litellm(candidate.port.url, transport, ANSWER_WAIT_S):
        return LeftOut(candidate.port.url, gateways.WHY)
    return seen


async def _ask(candidate: Candidate, transport: Transport) -> Found | LeftOut:
    port = candidate.port
    found = Found(port=port)
    if await is_dormant(port.listener):
        if candidate.likely and port.listener.restartable:
            return replace(found, dormant=True)
        return LeftOut(port.url, "a connection would start the service behind it")
    try:
        server = await connect(Target(name="", url=port.url), transport, ANSWER_WAIT_S)
        # Whatever is not recognised passes for `openai`, until it fails to list its models.
        found = replace(found, kind=None if server.kind == "openai" else server.kind)
        server.note_command_lines([process.line for process in port.processes])
        survey = await server.survey(ANSWER_WAIT_S)
    except Fault as fault:
        if found.kind or (candidate.likely and fault.cause in _INDEFINITE):
            return replace(found, fault=fault)
        why = f"it does not answer as a model server: {quote(fault.detail, 160)}"
        if fault.cause in _INDEFINITE:
            why += f"; if it is one, pass --port {port.number}"
        return LeftOut(port.url, why)
    if server.kind == "openai" and all(model.name == UNNAMED for model in survey.models):
        return LeftOut(port.url, "it lists no model at /v1/models")
    return replace(found, kind=server.kind, version=survey.version, models=survey.models)


async def is_dormant(listener: Listener) -> bool:
    """Whether systemd holds the port for a service that is not known to run."""
    if not listener.cgroup.endswith(".socket"):
        return False
    if listener.unit is None or listener.unit.endswith(".socket"):
        return True
    manager = Manager(listener.scope)
    try:
        return (await manager.status(listener.unit)).phase is not Phase.RUNNING
    finally:
        manager.close()
