"""The GPUs as `doctor` and `probed check` see them, without the daemon."""

import asyncio

from probed.config import Target
from probed.control.kinds import ContainerControl, Control, NoUnit, SystemdControl
from probed.control.system import LocalSystem
from probed.host.cgroups import CgroupOwner
from probed.model.gpus import GpuReading
from probed.probe.placement import DriverView
from probed.setup.named import unit_for


class GpuLook:
    """One reading for all targets, so that a blocked driver is waited for only once."""

    def __init__(self) -> None:
        self._system = LocalSystem()
        self._reading: asyncio.Task[GpuReading] | None = None

    async def reading(self) -> GpuReading:
        self._reading = self._reading or asyncio.create_task(self._system.gpus.read())
        return await self._reading

    async def driver(self, target: Target, model: str) -> DriverView:
        """The reading, and whose processes in it are the server's."""
        control = self._control(target, model)
        await control.status([target], fresh=True)  # finds the container that a unit wraps
        owners = await control.gpu_owners() or await self._port_holder(target.url)
        return DriverView(await self.reading(), owners)

    async def aclose(self) -> None:
        await self._system.close()

    async def _port_holder(self, url: str) -> frozenset[str]:
        """Only a unit that is the server's own. Any other may only pass requests on."""
        listener = await self._system.ports.owner(url)
        if not listener or not listener.restartable or listener.forwards:
            return frozenset()
        return frozenset({CgroupOwner(listener.unit, listener.scope, listener.uid).full_name})

    def _control(self, target: Target, model: str) -> Control:
        system = self._system
        if unit := unit_for(target, model):
            return SystemdControl(system, system.managers[target.scope], unit)
        if target.container:
            engine = system.engine(target.container_socket)
            return ContainerControl(system, engine, target.container)
        return NoUnit(system, target.name, "")
