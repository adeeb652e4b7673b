"""The links from a target to its container: the engine, the container, and its port."""

from contextlib import suppress
from dataclasses import replace

from probed.config import Target
from probed.control.containers.api import NO_PERMISSION, EngineError
from probed.control.containers.engine import Engine
from probed.control.systemd.manager import Manager
from probed.control.systemd.ports import Listener
from probed.model.units import Phase, UnitStatus
from probed.setup import wrappers
from probed.setup.doctor.checks import Diagnosis, Grade


async def links(target: Target, listener: Listener | None, as_root: str) -> list[Diagnosis]:
    engine = Engine(target.container_socket)
    try:
        status = await engine.status(target.container or "", fresh=True)
        link = _state(target, status)
        if status.detail.startswith(NO_PERMISSION):  # the service may have what this shell lacks
            link = replace(link, grade=Grade.WARN, fix=as_root)
        if listener and status.phase is Phase.RUNNING:
            link = await _wrong_container(engine, status.name, listener) or link
        return [link]
    finally:
        await engine.close()


async def wrapper(target: Target, unit: str, manager: Manager, shut_out: bool) -> list[Diagnosis]:
    """`shut_out`: the service was given no socket, whatever this shell can reach."""
    if not await wrappers.wraps_container(manager, unit):
        return []
    fix = wrappers.OPT_IN
    if not shut_out:
        engine = Engine(target.container_socket)
        try:
            name = await engine.wrapped_by(unit, await manager.command_lines(unit))
        finally:
            await engine.close()
        if name:
            return [Diagnosis("container", Grade.OK, f"{unit} wraps container {name}")]
        if target.container_socket:
            fix = "check that the container runs and `container_socket` answers, or set `container`"
    return [Diagnosis("container", Grade.WARN, wrappers.unseen(unit), fix)]


def _state(target: Target, status: UnitStatus) -> Diagnosis:
    name = f"container {status.name}"
    if status.phase in {Phase.MISSING, Phase.UNKNOWN}:
        detail, _, fix = status.detail.partition("; ")
        # A unit commonly removes its container when it stops.
        removed = status.phase is Phase.MISSING and target.unit
        return Diagnosis("container", Grade.WARN if removed else Grade.FAIL, detail, fix)
    if status.phase is Phase.CRASHED:
        return Diagnosis("container", Grade.FAIL, f"{name} has crashed", "see its log")
    if status.phase is Phase.RUNNING:
        return Diagnosis("container", Grade.OK, f"{name} is running")
    detail = status.detail or f"{name} is {status.phase}"
    return Diagnosis("container", Grade.WARN, detail, "start or unpause it if it should run")


async def _wrong_container(engine: Engine, name: str, listener: Listener) -> Diagnosis | None:
    """Only a warning, since the other container may be a proxy in front of this one."""
    with suppress(EngineError):
        holders = [
            each.name
            for each in await engine.running()
            if each.id in listener.cgroup or listener.port in {p.port for p in each.published}
        ]
        if holders and name not in holders:
            detail = f"port {listener.port} belongs to container {holders[0]}, not to {name}"
            fix = f"set `container: {holders[0]}`, unless that is a proxy"
            return Diagnosis("container", Grade.WARN, detail, fix)
    return None
