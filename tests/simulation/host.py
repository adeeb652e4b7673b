"""What systemd, the kernel and other programs tell probed about the simulated services."""

import time
from urllib.parse import urlsplit

from probed.model import Outcome, Phase, PortFacts, UnitStatus
from probed.systemd.command import Completed
from probed.systemd.errors import RecoveryError
from probed.systemd.ports import Flow
from tests.simulation.network import Session
from tests.simulation.service import CRASH_AFTER_S

TOKEN_BYTES, REQUEST_BYTES = 200, 500
READ_BYTES_PER_S = 50 << 20


class Host:
    def __init__(self, world):
        self._world = world

    def edges(self):
        """All that is replaced of probed, by its dotted name."""
        session = Session(self._world)
        manager = "probed.systemd.manager.Manager"
        return {
            "probed.transport.Transport._open": lambda _: session,
            f"{manager}.status": self.status,
            f"{manager}.restart": self.restart,
            f"{manager}.cpu_s": self.cpu_s,
            f"{manager}.cpu_wait_s": self.unknown,
            "probed.systemd.holder.port_facts": self.port_facts,
            "probed.systemd.ports.cpu_wait_s": lambda _: None,
            f"{manager}.work_done": self.work_done,
            f"{manager}.describe": self.describe,
            f"{manager}.command_lines": self.no_lines,
            f"{manager}.triggers": self.no_lines,
            "probed.systemd.journal.tail": self.no_lines,
            "probed.systemd.ports.flows": self.flows,
            "probed.systemd.ports.command_lines": lambda *_: [],
            "probed.systemd.ports.owner": lambda _: None,
            "probed.systemd.command.run": self.run,
        }

    async def status(self, unit, *, fresh=False):
        service = await self._service(unit)
        phase = _phase(service)
        return UnitStatus(
            phase=phase,
            invocation="" if phase is Phase.STOPPED else f"{service.invocation:032x}",
            started=service.started,
            auto_restarts=service.auto_restarts,
        )

    async def restart(self, unit, invocation):
        service = await self._service(unit)
        if invocation != f"{service.invocation:032x}" and not service.stopped:
            raise RecoveryError(Outcome.DENIED, f"{unit} has started anew")
        if not await service.restart():
            raise RecoveryError(Outcome.STOPPED, f"{unit} was stopped on purpose")

    async def cpu_s(self, unit):
        return (await self.work_done(unit)).get("cpu_s")

    async def work_done(self, unit):
        if server := (await self._service(unit)).server:
            return {"cpu_s": server.cpu_s(), "read_bytes": server.load_done_s() * READ_BYTES_PER_S}
        return {}

    async def describe(self, unit):
        return {"Id": unit}

    async def unknown(self, *_):
        return None

    async def port_facts(self, url, manager, unit):
        return PortFacts(holder=unit or "", ours=bool(unit))

    async def no_lines(self, *_):
        return []

    def flows(self, url):
        server = self._world.service_at(urlsplit(url).port).server
        if server is None:
            return None
        return {
            job.connection: Flow(
                max(server.engine.tokens(job), 0) * TOKEN_BYTES * job.streams, REQUEST_BYTES
            )
            for job in server.engine.user_jobs
        }

    async def run(self, argv, timeout_s):
        match argv:
            case ["status", name]:
                return Completed(int((await self._service(name)).stopped), "")
            case ["restart", name]:
                return Completed(int(not await (await self._service(name)).restart()), "")
        raise FileNotFoundError(argv[0])

    async def _service(self, unit):
        await self._world.probed.reach_out()
        return self._world.services[unit.removesuffix(".service")]


def _phase(service):
    if service.job:
        return Phase.STOPPING
    if service.stopped:
        return Phase.STOPPED
    if service.server:
        return Phase.RUNNING
    crashes_at = service.started + CRASH_AFTER_S
    on_its_way_up = service.auto_restarts and time.monotonic() < crashes_at
    return Phase.RUNNING if on_its_way_up else Phase.CRASHED
