"""Units and ports in memory, for tests of the daemon on the virtual clock."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

from probed.control.errors import RecoveryError
from probed.control.port_owner import PortOwners
from probed.control.systemd.manager import Manager
from probed.host.scanner import Scanner
from probed.model.units import Outcome, Phase, PortFacts, UnitStatus


def _unknown(*_):
    return None


@dataclass
class FakeUnit:
    name: str
    on_restart: Any
    phase: Phase = Phase.RUNNING
    started: float = 0.0  # long ago
    restarts: int = 0
    restart_s: float = 0
    cpu_s: Any = _unknown
    cpu_wait_s: Any = _unknown
    memory: Any = _unknown
    status: dict = field(default_factory=dict)  # other fields of its UnitStatus


class FakeSystemd:
    def __init__(self, monkeypatch):
        self.units = {}
        self.port = PortFacts()
        self.uncovered = set()  # by the polkit rule
        self.kernel = []  # its lines about the GPU
        self.host_cpu_wait_s = _unknown
        self.flows = dict  # gives others' connections: bytes sent and received, by number
        for method in ("status", "restart", "cpu_s", "cpu_wait_s", "work_done", "command_lines"):
            monkeypatch.setattr(Manager, method, getattr(self, method))
        for method in ("start", "cgroup", "refusal"):
            monkeypatch.setattr(Manager, method, getattr(self, method))
        monkeypatch.setattr("probed.host.memory.of_cgroup", lambda name: self.units[name].memory())
        monkeypatch.setattr("probed.host.journal.gpu_faults", self._gpu_faults)
        monkeypatch.setattr(Manager, "describe", self._nothing)
        monkeypatch.setattr(Manager, "logs", self._nothing)
        monkeypatch.setattr(PortOwners, "facts", self._port_facts)
        monkeypatch.setattr("probed.host.sockets.flows", lambda _: self.flows())
        monkeypatch.setattr("probed.host.cgroups.host_cpu_wait_s", lambda: self.host_cpu_wait_s())
        monkeypatch.setattr(Scanner, "_cpu_wait_s", _unknown)

    def add(self, name, on_restart=lambda: None, aliases=()):
        unit = FakeUnit(name, on_restart)
        self.units |= dict.fromkeys([name, *aliases], unit)
        return unit

    async def status(self, name, *, fresh=False):
        unit = self.units[name]
        invocation = f"{unit.name} {unit.restarts} {unit.started}"
        fields = {"phase": unit.phase, "invocation": invocation, "started": unit.started}
        return UnitStatus(name=unit.name, **fields | unit.status)

    async def restart(self, name, invocation):
        unit = self.units[name]
        if refusal := await self.refusal(name):
            raise RecoveryError(Outcome.DENIED, refusal)
        if unit.restart_s:
            await asyncio.sleep(unit.restart_s)
        unit.phase, unit.started, unit.status = Phase.RUNNING, time.monotonic(), {}
        unit.restarts += 1
        unit.on_restart()

    async def start(self, name):
        await self.restart(name, "")

    async def refusal(self, name, *, start=False):
        return f"polkit does not let probed touch {name}" if name in self.uncovered else ""

    async def cgroup(self, name):
        return name

    async def _gpu_faults(self):
        return self.kernel

    async def cpu_s(self, name):
        return self.units[name].cpu_s()

    async def cpu_wait_s(self, name):
        return self.units[name].cpu_wait_s()

    async def work_done(self, name):
        return {} if (cpu_s := await self.cpu_s(name)) is None else {"cpu_s": cpu_s}

    async def command_lines(self, name):
        return ["server"]

    async def _nothing(self, *_):
        return {}

    async def _port_facts(self, *_):
        return self.port
