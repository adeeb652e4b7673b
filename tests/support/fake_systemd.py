"""Units in memory behind `Manager`, for tests of the daemon on the virtual clock."""

import time
from dataclasses import dataclass, field
from typing import Any

from probed.model import Phase, UnitStatus
from probed.systemd.manager import Manager


@dataclass
class FakeUnit:
    name: str
    on_restart: Any
    phase: Phase = Phase.RUNNING
    started: float = 0.0  # long ago
    restarts: int = 0
    status: dict = field(default_factory=dict)  # other fields of its UnitStatus


class FakeSystemd:
    def __init__(self, monkeypatch):
        self.units = {}
        for method in ("status", "restart"):
            monkeypatch.setattr(Manager, method, getattr(self, method))
        for method in ("describe", "command_lines", "cpu_s"):
            monkeypatch.setattr(Manager, method, _nothing)
        monkeypatch.setattr(Manager, "work_done", _no_work)
        monkeypatch.setattr("probed.systemd.journal.tail", _nothing)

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
        unit.phase, unit.started = Phase.RUNNING, time.monotonic()
        unit.restarts += 1
        unit.on_restart()


async def _nothing(*_):
    return None


async def _no_work(*_):
    return {}
