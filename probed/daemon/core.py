"""The daemon's parts, wired from the settings, and what the web routes may ask of them."""

import asyncio
import socket
import time
from collections import Counter
from weakref import WeakValueDictionary

from probed.config import Settings
from probed.daemon.gate import Gate
from probed.daemon.schedule import Schedule
from probed.daemon.senses import Scanner
from probed.daemon.units import Units
from probed.daemon.watch import Services, Watch
from probed.fleet import FleetGate
from probed.model import Cause, Incident, Report, Sample, Snapshot, TargetStatus
from probed.notify import Notifier
from probed.store import Store
from probed.transport import Transport
from probed.web.backend import UnknownTarget

SPREAD_MAX_S = 10.0
SLOT_S = (
    0.05  # probes that begin together wake the processor once, which is a good part of the cost
)
BATCH = 100  # targets handled between two turns of the event loop


class Daemon:
    """Fits `probed.web.backend.Backend`."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.schedule = Schedule(on_wake=self._probe_all)
        self.config_problem = ""
        self._store = store
        self._watches: dict[str, Watch] = {}
        self._notifier = Notifier(settings.notify, store, alive=self.alive)
        member = f"{socket.gethostname()}:{settings.listen.port}"
        fleet = FleetGate(settings.fleet, member) if settings.fleet else None
        self._units = Units(store, Gate(fleet))
        self._services = Services(
            store,
            Transport(),
            self.schedule,
            self._units,
            self._notifier,
            Scanner(),
            WeakValueDictionary(),
        )

    async def configure(self, settings: Settings) -> None:
        """Targets that stay keep their state. Probes begin once the schedule is started."""
        self.settings = settings
        self._notifier.configure(settings.notify, settings.targets)
        for name in self._watches.keys() - settings.targets.keys():
            self._watches.pop(name).close()
        new = [target for target in settings.targets.values() if target.name not in self._watches]
        for name, watch in self._watches.items():
            watch.configure(settings.targets[name], dry_run=settings.dry_run)
        added = {t.name: Watch(t, self._services, dry_run=settings.dry_run) for t in new}
        self._watches = {name: added.get(name) or self._watches[name] for name in settings.targets}
        await self._units.observe()
        began = time.monotonic()
        for index, watch in enumerate(added.values()):
            first_s = min(watch.target.interval, SPREAD_MAX_S) * index / len(added)
            watch.pacer.start(max(began + first_s - first_s % SLOT_S - time.monotonic(), 0))

    def start(self) -> None:
        self.schedule.start()
        self._notifier.start()

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.pacer.stop()
        await asyncio.gather(*(watch.pacer.stopped() for watch in self._watches.values()))
        await self._units.close()
        self.schedule.stop()
        await self._notifier.close()
        await self._services.transport.close()
        self._services.scanner.close()

    def summary(self) -> str:
        states = Counter(watch.told.state for watch in self._watches.values() if watch.told)
        return ", ".join(f"{count} {state}" for state, count in states.most_common())

    def alive(self) -> bool:
        return self.schedule.on_time()

    async def snapshot(self) -> Snapshot:
        targets: dict[str, TargetStatus] = {}
        problems = {self._store.problem, self.config_problem, *self._notifier.problems}
        for index, watch in enumerate(list(self._watches.values()), 1):
            if self._watches.get(watch.name) is watch:  # a reload may come between two batches
                targets[watch.name] = watch.status()
                problems.add(watch.pacer.problem)
            if index % BATCH == 0:
                await asyncio.sleep(0)
        return Snapshot(
            at=time.time(),
            targets=targets,
            dry_run=self.settings.dry_run,
            problems=tuple(sorted(filter(None, problems | self._units.problems()))),
        )

    def target(self, name: str) -> TargetStatus:
        return self._watch(name).status()

    async def history(self, name: str, since: float) -> list[Sample]:
        return await self._store.history(self._watch(name).name, since)

    async def incidents(self, target: str | None, limit: int) -> list[Incident]:
        return await self._store.incidents(target, limit, evidence=False)

    async def incident(self, id: str) -> Incident | None:
        return await self._store.incident(id)

    def begin_turn(self, name: str, ttl_s: float) -> str:
        return self._watch(name).leases.begin(ttl_s, time.monotonic())

    def renew_turn(self, name: str, id: str, ttl_s: float) -> bool:
        return self._watch(name).leases.renew(id, ttl_s, time.monotonic())

    def end_turn(self, name: str, id: str) -> bool:
        watch = self._watch(name)
        ended = watch.leases.end(id, time.monotonic())
        if ended:
            watch.supervisor.turn_ended()
        return ended

    def report(self, name: str, report: Report) -> Cause | None:
        return self._watch(name).report(report)

    async def pause(self, name: str, for_s: float) -> None:
        self._watch(name).pause(for_s)
        await self._store.flush()

    async def resume(self, name: str) -> None:
        self._watch(name).resume()
        await self._store.flush()

    def probe(self, name: str) -> None:
        self._watch(name).pacer.now(urgent=True)

    async def rebaseline(self, name: str) -> None:
        self._watch(name).rebaseline()
        await self._store.flush()

    def _watch(self, name: str) -> Watch:
        if name not in self._watches:
            raise UnknownTarget(name)
        return self._watches[name]

    def _probe_all(self) -> None:
        """After a suspend, which a GPU often does not survive."""
        for watch in self._watches.values():
            watch.pacer.now(urgent=True)
