"""A machine's GPUs, one for each server that has any, and what their driver shows of them."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from probed.host.gpus import DEADLINE_S
from probed.model.gpus import Gpu, GpuCure, GpuFault, GpuFaultKind, GpuProcess, GpuReading
from tests.simulation.gpu_referee import DriverReferee
from tests.simulation.pacing import NEVER
from tests.simulation.scenario import MINUTE
from tests.simulation.servers import Fault

GB = 10**9
READ_S = 0.3
RIVAL = GpuProcess(pid=1, memory_bytes=20 * GB, name="python", unit="train.service")
SHOWN_AS = {
    "lost": (GpuFaultKind.LOST, GpuCure.REBOOT),
    "gone": (GpuFaultKind.LOST, GpuCure.REBOOT),
    "needs a reset": (GpuFaultKind.NEEDS_RESET, GpuCure.RESET),
    "mismatch": (GpuFaultKind.MISMATCH, GpuCure.RELOAD),
    "wedged": (GpuFaultKind.NO_ANSWER, None),
    "Xid": (GpuFaultKind.KERNEL, None),
}
OF_THE_DRIVER = {"mismatch", "wedged", "endless reading"}
BREAKS_ITS_SERVER = {"lost", "needs a reset"}
SENDS_TO_THE_CPU = {"gone", "taken", "fallback", "lasting fallback"}


@dataclass(eq=False)
class Trouble:
    kind: str  # one of `GPU_FAULTS`
    card: "Card | None"  # None: the driver's, and so every card's
    since: float
    shown: GpuFault | None
    yields_to_reset: bool
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Card:
    def __init__(self, driver, service):
        self.id = f"0000:{len(driver.cards) + 1:02}:00.0"
        self.service, self._driver = service, driver
        self.on_cpu = False  # its server is, until it starts again
        self.fallback_restarts = 0

    @property
    def trouble(self):
        trouble = self._driver.trouble
        return trouble if trouble and trouble.card in (None, self) else None

    @property
    def needs_more(self):
        """Than a restart of its server."""
        return bool(self.trouble and self.trouble.shown and self.trouble.shown.cure)

    @property
    def unavailable(self):
        return self.needs_more or bool(self.trouble and self.trouble.kind == "taken")

    def server_started(self):
        lasts = self.trouble and self.trouble.kind == "lasting fallback"
        self.on_cpu = bool(self.unavailable or lasts)
        if not self.on_cpu:
            self.fallback_restarts = 0

    def reset(self):
        if self.needs_more and self.trouble.yields_to_reset:
            self._driver.repair("GPU reset")

    def as_read(self):
        kind = self.trouble and self.trouble.kind
        if kind in {"lost", "gone", *OF_THE_DRIVER}:
            return Gpu(id=self.id)
        service, server = self.service, self.service.server
        processes = [RIVAL] if kind == "taken" else []
        if server and not self.on_cpu and (server.loaded() or server.engine.running):
            owner = {"unit": service.unit} if service.unit else {"container": service.name}
            processes.append(GpuProcess(pid=service.port, memory_bytes=8 * GB, **owner))
        return Gpu(id=self.id, memory_total_bytes=24 * GB, processes=tuple(processes))


class Driver:
    """It stands in for `GpuReader`. A machine has one trouble at a time."""

    def __init__(self, world):
        self.cards, self.trouble = [], None
        self.open_by = None  # when the probed started whose reader has the devices open
        self.listed = set()  # the cards whose servers the latest reading showed
        self.faulty_at = NEVER
        self.referee = DriverReferee(world, self)
        self._world, self._rng = world, world.rng("gpus")
        self._present = self._rng.random() < world.scenario.gpu_share

    def plug_in(self, service):
        """Its card and its `escalate_unit`, if it gets them."""
        if not (self._present and service.has_unit):
            return None, None
        self.cards.append(Card(self, service))
        escalates = self._rng.random() < self._world.scenario.escalating_share
        return self.cards[-1], f"reset-{service.name}.service" if escalates else None

    async def read(self):
        await self._world.probed.reach_out()
        self.open_by = self._world.probed.started  # and a cancelled reading leaves them open
        self.referee.check_released()
        kind = self.trouble and self.trouble.kind
        if kind == "endless reading":
            await self.trouble.over.wait()
        await asyncio.sleep(DEADLINE_S if kind == "wedged" else READ_S)
        if kind != "wedged":
            self.open_by = None
        gpus = {card: card.as_read() for card in self.cards}
        self.listed = {card for card, gpu in gpus.items() if set(gpu.processes or ()) - {RIVAL}}
        shown = self.trouble and self.trouble.shown
        return GpuReading(gpus=tuple(gpus.values()), faults=(shown,) if shown else ())

    async def release(self):
        self.open_by = None

    async def mishap(self, rng):
        """One trouble, until the escalation or an operator ends it."""
        scenario, card = self._world.scenario, rng.choice(self.cards)
        service, kind = card.service, rng.choice(scenario.gpu_faults)
        if kind in BREAKS_ITS_SERVER | SENDS_TO_THE_CPU and (card.on_cpu or not service.calm):
            return
        trouble = self._begin(kind, card, rng)
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.choice(scenario.gpu_faults_last_s)):
                await trouble.over.wait()
        if self.trouble:
            self.repair("GPU repaired")
            if kind in BREAKS_ITS_SERVER and rng.random() < 0.5:
                await self._restart_by_hand(service)
        await asyncio.sleep(MINUTE)  # so that a reading falls between two troubles

    def repair(self, how):
        trouble, self.trouble = self.trouble, None
        self._world.note(how, trouble.kind)
        if trouble.shown:
            self.faulty_at = time.monotonic()
        if trouble.kind in BREAKS_ITS_SERVER:
            trouble.card.service.fault.incurable_until = time.monotonic()
        trouble.over.set()

    def _begin(self, kind, card, rng):
        now, service = time.monotonic(), card.service
        whose = None if kind in OF_THE_DRIVER else card
        yields = kind not in {"lost", "gone"} or rng.random() < 0.3
        self.trouble = Trouble(kind, whose, now, _shown(kind, whose), yields)
        service.note(f"GPU {kind}")
        card.on_cpu |= kind in SENDS_TO_THE_CPU
        if kind in BREAKS_ITS_SERVER:
            # Nobody would notice another fault in a server that loads on demand and is not in use.
            fails = "dead" if service.kind.on_demand else rng.choice(["errors", "hang", "dead"])
            service.strike(Fault(fails, now, incurable_until=inf))
        return self.trouble

    async def _restart_by_hand(self, service):
        if not (service.stopped or service.job):
            service.note("restart by hand")
            await service.restart_by_hand()


def _shown(kind, card):
    if kind not in SHOWN_AS:
        return None
    fault, cure = SHOWN_AS[kind]
    gpu, logged_at = card.id if card else "", time.monotonic() if kind == "Xid" else None
    detail = f"{gpu or 'the driver'} reports {fault.replace('_', ' ')}"
    return GpuFault(kind=fault, detail=detail, gpu=gpu, cure=cure, logged_at=logged_at)
