"""The daemon's parts, wired from the settings, and what the web routes may ask of them."""

import asyncio
import socket
import time
from collections import Counter
from contextlib import suppress
from weakref import WeakValueDictionary

from probed.config import Settings
from probed.daemon import advice, pauses
from probed.daemon.host import Scanner
from probed.daemon.report import log as lines
from probed.daemon.report.reporter import Reporter
from probed.daemon.schedule import Schedule
from probed.daemon.slots import FleetSlots
from probed.daemon.target import Services, TargetLoop
from probed.daemon.units import Supervisors
from probed.fleet import FleetGate
from probed.model import Cause, Incident, Report, Sample, Snapshot, TargetStatus
from probed.notify import Notifier
from probed.proxy_protocol import ProxyAdvice, ProxyNews, model_key
from probed.store import Store
from probed.text import duration
from probed.traffic import Judged, judge_report, shape_of
from probed.transport import Transport
from probed.web.backend import UnknownTarget

SPREAD_MAX_S = 10.0
# Probes that begin together wake the processor once, which is a good part of the cost.
SLOT_S = 0.05
BATCH = 100  # targets handled between two turns of the event loop
FIRST_LOOK_S = 3.0
PROXY_FIRST_S = 1.5  # for a proxy to tell its clients' load options, before the first probe


class Daemon:
    """Fits `probed.web.backend.Backend`."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.schedule = Schedule(on_wake=self._probe_all)
        self.config_problem = ""
        self._store = store
        self._loops: dict[str, TargetLoop] = {}
        self._notifier = Notifier(settings.notify, store, alive=self.alive)
        self._reporter = Reporter(self._loops, self._notifier, store)
        member = f"{socket.gethostname()}:{settings.listen.port}"
        slots = FleetSlots(FleetGate(settings.fleet, member) if settings.fleet else None)
        self._supervisors = Supervisors(store, slots, self._reporter.transition)
        self._services = Services(
            store, Transport(), self.schedule, self._supervisors, Scanner(), WeakValueDictionary()
        )

    async def configure(self, settings: Settings) -> None:
        """Targets that stay keep their state. Probes begin once the schedule is started."""
        self.settings = settings
        self._notifier.configure(settings.notify, settings.targets)
        for name in self._loops.keys() - settings.targets.keys():
            self._loops.pop(name).close()
        pauses.follow_renames(self._store, settings.targets)
        added = []
        for name, target in settings.targets.items():
            if loop := self._loops.pop(name, None):  # put back in the config's order
                loop.configure(target, dry_run=settings.dry_run)
            else:
                added.append(loop := TargetLoop(target, self._services, dry_run=settings.dry_run))
            self._loops[name] = loop
        # So that a unit that is long up does not show as starting. Each first round looks again.
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_LOOK_S):
                for loop in self._loops.values():
                    if not all(unit.observed for unit in loop.units):
                        await loop.look_at_units()
        began = time.monotonic()
        for index, loop in enumerate(added):
            interval_s = loop.target.interval
            first_s = min(interval_s, SPREAD_MAX_S) * index / len(added)
            if loop.target.proxy:
                first_s = max(first_s, min(interval_s, PROXY_FIRST_S))
            first_at = began + first_s - first_s % SLOT_S
            loop.rounds.start(interval_s, max(first_at - time.monotonic(), 0))

    def start(self) -> None:
        self.schedule.start()
        self._notifier.start()

    async def close(self) -> None:
        for loop in self._loops.values():
            loop.stop()
        await asyncio.gather(*(loop.rounds.stopped() for loop in self._loops.values()))
        await self._supervisors.close()
        self.schedule.stop()
        await self._notifier.close()
        await self._services.transport.close()
        self._services.scanner.close()

    def summary(self) -> str:
        told = filter(None, map(self._reporter.last_told, self._loops.values()))
        states = Counter(status.state for status in told)
        return ", ".join(f"{count} {state}" for state, count in states.most_common())

    def alive(self) -> bool:
        """Whether probes are made on time, and come to a verdict on at least one target."""
        blind = (loop.blind for loop in self._loops.values())
        return self.schedule.on_time() and not (self._loops and all(blind))

    async def snapshot(self) -> Snapshot:
        targets: dict[str, TargetStatus] = {}
        problems = {self._store.problem, self.config_problem, self._reporter.problem}
        problems |= {*self._notifier.problems, *self._supervisors.problems()}
        for index, loop in enumerate(list(self._loops.values()), 1):
            if self._loops.get(loop.name) is loop:  # a reload may come between two batches
                targets[loop.name] = self._reporter.status(loop)
                problems.add(loop.problem)
            if index % BATCH == 0:
                await asyncio.sleep(0)
        return Snapshot(
            at=time.time(),
            targets=targets,
            dry_run=self.settings.dry_run,
            problems=tuple(sorted(filter(None, problems))),
        )

    def target(self, name: str) -> TargetStatus:
        return self._reporter.status(self._loop(name))

    async def history(self, name: str, since: float) -> list[Sample]:
        return await self._store.history(self._loop(name).name, since)

    async def incidents(self, target: str | None, limit: int) -> list[Incident]:
        return await self._store.incidents(target, limit, evidence=False)

    async def incident(self, id: str) -> Incident | None:
        return await self._store.incident(id)

    def begin_turn(self, name: str, ttl_s: float) -> str:
        return self._loop(name).leases.begin(ttl_s, time.monotonic())

    def renew_turn(self, name: str, id: str, ttl_s: float) -> bool:
        return self._loop(name).leases.renew(id, ttl_s, time.monotonic())

    def end_turn(self, name: str, id: str) -> bool:
        loop = self._loop(name)
        ended = loop.leases.end(id, time.monotonic())
        for supervisor in loop.units if ended else ():
            supervisor.turn_ended()
        return ended

    def report(self, name: str, report: Report) -> Cause | None:
        loop = self._loop(name)
        judged = judge_report(report, loop.target)
        self._count(loop, [judged])
        if judged.degenerate:
            shape = shape_of(report, loop.leases.count(time.monotonic()))
            loop.prober.follow(model_key(report.model or ""), shape)
        if judged.cause:
            loop.rounds.hurry()
        return judged.cause

    def proxy_news(self, name: str, news: ProxyNews) -> ProxyAdvice | None:
        loop, now = self._loops.get(name), time.monotonic()
        if loop is None or loop.target.url != news.url:
            return None
        advice.hear(loop, news, now)
        self._count(loop, [advice.as_report(loop, each) for each in news.replies if each.judged])
        return advice.advise(loop, now)

    async def pause(self, name: str, for_s: float) -> None:
        self._loop(name).pause(time.monotonic() + for_s)
        what = f"paused for {duration(for_s)}; probes go on, restarts wait"
        lines.operator(self.target(name), what)
        await self._store.flush()

    async def resume(self, name: str) -> None:
        self._loop(name).resume()
        lines.operator(self.target(name), "resumed")
        await self._store.flush()

    def probe(self, name: str) -> None:
        self._loop(name).rounds.now(urgent=True)

    async def rebaseline(self, name: str) -> None:
        self._loop(name).prober.models.rebaseline()
        self.probe(name)
        lines.operator(self.target(name), "the baseline is forgotten, and will be learned anew")
        await self._store.flush()

    def _count(self, loop: TargetLoop, replies: list[Judged]) -> None:
        spiked = loop.traffic.spike is not None
        for judged in replies:
            loop.traffic.add(judged)
        if spiked != (loop.traffic.spike is not None):
            self._reporter.refresh(loop)
        if garbage := next((each for each in replies if each.degenerate), None):
            self._notifier.degenerate_report(self.target(loop.name), garbage)

    def _loop(self, name: str) -> TargetLoop:
        if name not in self._loops:
            raise UnknownTarget(name)
        return self._loops[name]

    def _probe_all(self) -> None:
        """After a suspend, which a GPU often does not survive."""
        for loop in self._loops.values():
            loop.rounds.now(urgent=True)
