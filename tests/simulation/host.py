"""A stand-in for `LocalSystem`: what systemd, containers and the kernel show of the services."""

import time
from dataclasses import replace
from urllib.parse import urlsplit

from probed.control.errors import RecoveryError
from probed.host.command import Completed
from probed.host.sockets import Flow
from probed.model.commands import Commands
from probed.model.gpus import GpuReading
from probed.model.units import Outcome, Phase, PortFacts, UnitStatus
from tests.simulation.referee import Violation
from tests.simulation.service import BYSTANDER, CRASH_AFTER_S, MEMORY_LIMIT

TOKEN_BYTES, REQUEST_BYTES = 200, 500
READ_BYTES_PER_S = 50 << 20


async def _nothing(*_, **__):
    return None


async def _no_lines(*_):
    return []


class NoGpus:
    release = _nothing

    async def read(self):
        return GpuReading()


class SimulatedSystem:
    """It outlives each probed, as a real machine does."""

    close = _nothing
    gpu_faults = _no_lines
    commands = Commands()

    def __init__(self, world):
        self._units = Units(world)
        self.gpus = world.driver if world.driver.cards else NoGpus()
        self.managers = {"system": self._units}
        self.scanner = self.ports = Ports(world, self._units)

    def engine(self, socket):
        return self._units

    async def run(self, argv, timeout_s, *, starts_server=False):
        match argv:
            case ["status", name]:
                return Completed(int((await self._units.service(name)).stopped), "")
            case ["restart", name]:
                return Completed(int(not await (await self._units.service(name)).restart()), "")
        raise FileNotFoundError(argv[0])


class Units:
    """Both systemd's `Manager` and a container `Engine`."""

    scope, key, program = "system", "simulated", "docker"
    refusal = cgroup = wrapped_by = _nothing
    command_lines = logs = _no_lines

    def __init__(self, world):
        self._world = world
        self._booted = time.monotonic()
        self._saw_stop = {}  # which probed first did, by unit and invocation

    async def status(self, unit, *, fresh=False):
        service = await self.service(unit)
        if service is None:
            return UnitStatus(phase=Phase.RUNNING, invocation="f" * 32, started=self._booted)
        phase = _phase(service)
        forgotten = phase is Phase.STOPPED and not (service.frozen or service.stop_failed)
        if phase is Phase.STOPPED and service.stop_failed:
            # Only who saw the job can tell this `failed` from a crash.
            probed = self._world.probed.started
            if self._saw_stop.setdefault((unit, service.invocation), probed) != probed:
                phase = Phase.CRASHED
        return UnitStatus(
            phase=phase,
            invocation="" if forgotten else f"{service.invocation:032x}",
            started=service.started,
            auto_restarts=service.auto_restarts,
            unasked=service.exited,
            exited=service.exited,
            on_demand=service.front.on_demand and not service.front.forwards,
        )

    async def restart(self, unit, invocation):
        service = await self.service(unit)
        if service is None:
            self._world.fail(Violation("wrong unit", f"probed restarts {unit}"))
            return
        forgotten = service.stopped or service.exited
        if invocation != f"{service.invocation:032x}" and not forgotten:
            raise RecoveryError(Outcome.DENIED, f"{unit} has started anew")
        if not await service.restart():
            raise RecoveryError(Outcome.STOPPED, f"{unit} was stopped on purpose")

    async def start(self, unit):
        await (await self.service(unit.removeprefix("reset-"))).escalate()

    async def cpu_s(self, unit):
        return (await self.work_done(unit)).get("cpu_s")

    async def work_done(self, unit):
        service = await self.service(unit)
        if service is None:
            return {"cpu_s": 0}
        if server := service.server:
            return {"cpu_s": server.cpu_s(), "read_bytes": server.load_done_s() * READ_BYTES_PER_S}
        return {}

    async def describe(self, unit):
        return {"Id": unit}

    async def cpu_wait_s(self, unit):
        service = await self.service(unit)
        return service.server.engine.waited_s() if service and service.server else None

    async def first_process(self, container):
        return container, 0  # with no pid, its wait for a processor shows only in the host's

    async def memory(self, container):
        share = (await self.service(container)).memory_share
        return "", {"anon": share * MEMORY_LIMIT} if share else {}, MEMORY_LIMIT

    async def service(self, unit):
        await self._world.probed.reach_out()
        return None if unit == BYSTANDER else self._world.services[unit.removesuffix(".service")]


class Ports:
    """Both the `Scanner` and `PortOwners`."""

    owner = _nothing
    command_lines = _no_lines

    def __init__(self, world, units):
        self._world, self._units = world, units

    async def cpu_wait_s(self, url):
        service = self._world.service_at(urlsplit(url).port)
        if not (service and service.listening):
            return None
        return 0 if service.front.forwards else service.server.engine.waited_s()

    async def host_cpu_wait_s(self):
        return sum(service.waited_s for service in self._world.services.values())

    async def facts(self, url, unit=None, scope="system"):
        await self._world.probed.reach_out()
        service = self._world.service_at(urlsplit(url).port)
        facts = service.front.facts(unit) if service else PortFacts()
        named = unit and await self._units.service(unit)
        if named and named.listening and not facts.ours:
            return replace(facts, unit_ports=(named.port,))
        return facts

    async def flows(self, url):
        service = self._world.service_at(urlsplit(url).port)
        if not (service and (server := service.server)):
            return None
        return {
            job.connection: Flow(
                max(server.engine.tokens(job), 0) * TOKEN_BYTES * job.streams, REQUEST_BYTES
            )
            for job in server.engine.user_jobs
            if service.front.shows_users
        }


def _phase(service):
    if service.job:
        return Phase.STOPPING
    if service.stopped or service.exited:
        return Phase.STOPPED
    if service.server:
        return Phase.RUNNING
    crashes_at = service.started + CRASH_AFTER_S
    on_its_way_up = service.auto_restarts and time.monotonic() < crashes_at
    return Phase.RUNNING if on_its_way_up else Phase.CRASHED
