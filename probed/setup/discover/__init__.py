"""Find the model servers on this machine, with requests that load and wake nothing.

`candidates` chooses the ports, this module contacts them, and `starter` writes the config.
"""

import asyncio
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from probed.config import Target
from probed.control.engine import usual_sockets
from probed.control.port_owner import Listener
from probed.control.systemd.manager import Manager
from probed.model.causes import Cause, Fault
from probed.model.servers import Model
from probed.model.units import Phase
from probed.servers.endpoint import Deadline, Endpoint
from probed.servers.openai import DEFAULT_MODEL
from probed.servers.recognise import connect
from probed.setup.discover.candidates import (
    IS_A_GATEWAY,
    Candidate,
    LeftOut,
    Port,
    choose,
    open_ports,
    with_containers,
)
from probed.text import quote
from probed.transport import Transport

ANSWER_WAIT_S = 5.0

_KEY_OPTION = re.compile(r"\s--api[-_]key")
# These faults do not show that a port is not a model server's.
_INCONCLUSIVE = {Cause.AUTH, Cause.LOADING, Cause.OVERLOADED, Cause.SERVER_ERROR, Cause.TIMEOUT}
_INCONCLUSIVE |= {Cause.BAD_REQUEST}  # it lists several models, and one must be chosen


@dataclass(frozen=True, slots=True, kw_only=True)
class Found:
    """A model server."""

    port: Port
    kind: str | None = None  # None if it could not be recognised
    version: str = ""
    models: tuple[Model, ...] = ()
    fault: Fault | None = None
    dormant: bool = False  # a connection would start it, so none was made

    @property
    def needs_key(self) -> bool:
        # Some servers list their models without a key, so look at their flags too.
        in_flags = any(_KEY_OPTION.search(process.line) for process in self.port.processes)
        return in_flags or (self.fault is not None and self.fault.cause is Cause.AUTH)


@dataclass(frozen=True, slots=True)
class Discovery:
    found: tuple[Found, ...]
    left_out: tuple[LeftOut, ...] = ()
    not_contacted: tuple[int, ...] = ()  # ports with no sign of a model server


def discover(only: Collection[int] = ()) -> Discovery:
    """Look at this machine's ports, or at those in `only`."""
    ports, failed = asyncio.run(with_containers(open_ports(), usual_sockets()))
    discovery = asyncio.run(examine(ports, only))
    return replace(discovery, left_out=(*discovery.left_out, *failed))


async def examine(ports: Iterable[Port], only: Collection[int] = ()) -> Discovery:
    """Contact those of these ports that may be a model server's."""
    selection = choose(ports, only)
    async with Transport() as transport:
        seen = await asyncio.gather(*(_identify(each, transport) for each in selection.candidates))
    return Discovery(
        tuple(each for each in seen if isinstance(each, Found)),
        (*(each for each in seen if isinstance(each, LeftOut)), *selection.left_out),
        selection.not_contacted,
    )


async def _identify(candidate: Candidate, transport: Transport) -> Found | LeftOut:
    seen = await _survey(candidate, transport)
    unknown = isinstance(seen, Found) and seen.kind in {None, "openai"} and not seen.dormant
    if unknown and await _answers_as_litellm(candidate.port.url, transport):
        return LeftOut(candidate.port.url, IS_A_GATEWAY)
    return seen


async def _survey(candidate: Candidate, transport: Transport) -> Found | LeftOut:
    port = candidate.port
    found = Found(port=port)
    if await is_dormant(port.listener):
        if candidate.likely and port.listener.restartable:
            return replace(found, dormant=True)
        return LeftOut(port.url, "a connection would start the service behind it")
    try:
        server = await connect(Target(name="", url=port.url), transport, ANSWER_WAIT_S)
        # Anything unrecognised is called `openai`, so trust that only once it lists its models.
        found = replace(found, kind=None if server.kind == "openai" else server.kind)
        server.note_command_lines([process.line for process in port.processes])
        survey = await server.survey(ANSWER_WAIT_S)
    except Fault as fault:
        if found.kind or (candidate.likely and fault.cause in _INCONCLUSIVE):
            return replace(found, fault=fault)
        why = f"it does not answer as a model server: {quote(fault.detail, 160)}"
        if fault.cause in _INCONCLUSIVE:
            why += f"; if it is one, pass --port {port.number}"
        return LeftOut(port.url, why)
    if server.kind == "openai" and all(model.name == DEFAULT_MODEL for model in survey.models):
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


async def _answers_as_litellm(url: str, transport: Transport) -> bool:
    """Ask LiteLLM's liveness route, which needs no key. Its /health would call every provider."""
    endpoint = Endpoint(Target(name="", url=url), transport)
    try:
        response = await endpoint.get("/health/liveliness", Deadline(ANSWER_WAIT_S))
    except Fault:
        return False
    return response.body == b'"I\'m alive!"'
