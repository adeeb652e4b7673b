"""The daemon's parts, wired from the settings, and what the web routes may ask of them."""

import asyncio
import secrets
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from math import isfinite
from pathlib import Path
from weakref import WeakValueDictionary

import probed
from probed.activity.handover import Handover, without_rechecks
from probed.activity.proxy_protocol import AdmissionUpdate, ProxyMessage, TrafficUpdate
from probed.activity.usage import LEASES_MAX
from probed.config import Settings
from probed.daemon import stored, users
from probed.daemon.drill import Drill
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.host import Outside
from probed.daemon.readiness import Readiness
from probed.daemon.reload import Reloader
from probed.daemon.report import log as lines
from probed.daemon.report.reporter import Reporter
from probed.daemon.schedule import Schedule
from probed.daemon.supervisor import FleetSlots
from probed.daemon.target import Services, TargetLoop
from probed.daemon.units import Supervisors
from probed.fleet import FleetGate, member_name
from probed.history.summary import Summary
from probed.model.causes import Cause
from probed.model.gpus import GpuFault
from probed.model.status import DrillStatus, Sample, Snapshot, TargetStatus
from probed.model.traffic import Judged, Report
from probed.model.units import Incident
from probed.notify import Notifier
from probed.notify.alert import Kind
from probed.peers.asking import Peers
from probed.tasks import Tasks
from probed.text import duration
from probed.web.backend import Declined, Rejected, UnknownTarget

SPREAD_MAX_S = 10.0
# Probes that begin together wake the processor once, which is a good part of the cost.
SLOT_S = 0.05
BATCH = 100  # targets handled between two turns of the event loop
FIRST_READ_S = 3.0
READINESS_WAIT_S = 10.0  # how long a reload waits for polkit and etcd to answer
PROXY_FIRST_S = 1.5  # for a proxy to send its clients' load options, before the first probe


class Daemon:
    """It implements `probed.web.backend.Backend`."""

    def __init__(
        self,
        settings: Settings,
        outside: Outside,
        read_config: Callable[[], Settings] | None = None,
        mistakes: str = "",
        keep: Callable[[], None] | None = None,
    ) -> None:
        """`mistakes` are those of the config file, if `settings` are the last good ones.

        `keep` makes what was last read the last good config.
        """
        store, system = outside.store, outside.system
        self.settings = settings
        self.schedule = Schedule(on_wake=self._probe_all)
        self._reloader = Reloader(settings, read_config, self.configure, mistakes, keep)
        self._installed = _installed()
        self._instance = secrets.token_hex(8)
        self.peers = Peers()
        self._drills: dict[str, Drill] = {}  # each target's latest
        self._handovers: defaultdict[str, Handover] = defaultdict(Handover)
        self._tasks = Tasks()
        self._store = store
        self._loops: dict[str, TargetLoop] = {}
        self._notifier = Notifier(
            settings.notify,
            store,
            alive=self.alive,
            new_transport=outside.new_transport,
            commands=system.commands,
        )
        self._reporter = Reporter(self._loops, self._notifier, store)
        self._proxy = self._reporter.proxy
        fleet = FleetGate(settings.fleet, member_name(settings.listen)) if settings.fleet else None
        self._readiness = Readiness(self._loops, fleet, self._notifier, self._reporter.refresh)
        self._gpus = GpuWatch(system.gpus, store, self._alert_on_gpus)
        self._supervisors = Supervisors(
            store, system, FleetSlots(fleet), self._gpus, self._reporter.transition
        )
        self._services = Services(
            store,
            outside.new_transport(),
            self.schedule,
            self._supervisors,
            system.scanner,
            self._gpus,
            WeakValueDictionary(),
        )

    async def configure(self, settings: Settings) -> None:
        """Targets that stay keep their state. Probes begin once the schedule is started."""
        await self._reporter.history.configure(settings.targets)
        self.settings = settings
        self.peers.configure(settings.peers, settings.listen.port)
        self._notifier.configure(settings.notify, settings.targets)
        for name in self._loops.keys() - settings.targets.keys():
            self._loops.pop(name).close()
            self._drills.pop(name, None)
            self._handovers.pop(name, None)
        self._reporter.since.keep_only(settings.targets)
        stored.follow_renames(self._store, settings.targets)
        added = []
        for name, target in settings.targets.items():
            if loop := self._loops.pop(name, None):  # put back in the config's order
                loop.configure(target, dry_run=settings.dry_run)
            else:
                added.append(loop := TargetLoop(target, self._services, dry_run=settings.dry_run))
            self._loops[name] = loop
        # Read the units now, so that one that has long been up is not shown as starting.
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_READ_S):
                for loop in self._loops.values():
                    if not all(unit.observed for unit in loop.units):
                        await loop.read_units()
        began = time.monotonic()
        for index, loop in enumerate(added):
            interval_s = loop.target.interval
            first_s = min(interval_s, SPREAD_MAX_S) * index / len(added)
            if loop.target.proxy:
                first_s = max(first_s, min(interval_s, PROXY_FIRST_S))
            first_at = began + first_s - first_s % SLOT_S
            loop.rounds.start(interval_s, max(first_at - time.monotonic(), 0))
        self._proxy.configure()
        self._gpus.configure(target.interval for target in settings.targets.values())

    def start(self) -> None:
        self.schedule.start()
        self._notifier.start()
        self._readiness.start()
        self._gpus.start()
        self._review_config()

    async def reload(self) -> None:
        # A caller that leaves must not leave the config half applied.
        await asyncio.shield(self._reload())
        await self._readiness.check_again(READINESS_WAIT_S)

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        await self.peers.close()
        await self._readiness.close()
        await self._proxy.close()
        for loop in self._loops.values():
            loop.stop()
        await asyncio.gather(*(loop.rounds.stopped() for loop in self._loops.values()))
        await self._supervisors.close()
        await self._gpus.close()
        await self._reporter.errors.close()
        self.schedule.stop()
        await self._notifier.close()
        await self._services.transport.close()

    def summary(self) -> str:
        statuses = filter(None, map(self._reporter.last_reported, self._loops.values()))
        states = Counter(status.state for status in statuses)
        return ", ".join(f"{count} {state}" for state, count in states.most_common())

    def alive(self) -> bool:
        """Whether probes are made on time, and come to a verdict on at least one target."""
        failing = (loop.cannot_probe for loop in self._loops.values())
        return self.schedule.on_time() and not (self._loops and all(failing))

    async def snapshot(self) -> Snapshot:
        targets: dict[str, TargetStatus] = {}
        problems = {self._store.problem, self._reloader.problem, self._reporter.problem}
        problems |= {*self._notifier.problems, *self._supervisors.problems()}
        problems |= {self._readiness.fleet_problem, self._reloader.start_problem}
        problems |= {self._proxy.config_problem or "", self._proxy.unanswered}
        problems.add(self._gpus.reading.problem)
        for index, loop in enumerate(list(self._loops.values()), 1):
            if self._loops.get(loop.name) is loop:  # a reload may come between two batches
                targets[loop.name] = self.target(loop.name)
                problems.add(loop.internal_error)
            if index % BATCH == 0:
                await asyncio.sleep(0)
        escalated_at = time.time() - time.monotonic() + self._gpus.escalated_at
        return Snapshot(
            at=time.time(),
            targets=targets,
            host=socket.gethostname(),
            instance=self._instance,
            probing=self.alive(),
            peers=len(self.settings.peers),
            dry_run=self.settings.dry_run,
            problems=tuple(sorted(filter(None, problems))),
            gpus=self._gpus.reading,
            escalated_at=escalated_at if isfinite(escalated_at) else None,
            outdated=_installed() != self._installed,
            reloaded_at=self._reloader.reloaded_at,
            start_settings=self._reloader.start_settings,
        )

    def target(self, name: str) -> TargetStatus:
        status = self._reporter.status(self._loop(name))
        return replace(status, since=self._reporter.since.note(status))

    async def history(self, name: str, since: float) -> list[Sample]:
        return await self._store.history(self._loop(name).name, since)

    async def incidents(self, target: str | None, limit: int) -> list[Incident]:
        return await self._store.incidents(target, limit, evidence=False)

    async def incident(self, id: str) -> Incident | None:
        return await self._store.incident(id)

    async def past(self, target: str | None, since: float, until: float) -> Summary | None:
        loops = (loop for name, loop in self._loops.items() if target in (None, name))
        await self._reporter.history.catch_up(loops)
        summary = await self._store.summary(dict.fromkeys(self._loops), since, until, target)
        if target and summary and target not in summary.targets:
            raise UnknownTarget(target)
        return summary

    def begin_drill(self, name: str, *, dry_run: bool) -> DrillStatus:
        if (earlier := self._drills.get(name)) and earlier.running:
            raise Declined(f"a drill of {name} is under way")
        drill = Drill(self._loop(name), self._notifier)
        if drill.refusal:
            raise Declined(f"no drill: {drill.refusal}")
        if not dry_run:
            self._drills[name] = drill
            lines.operator(self.target(name), "a drill begins")
            self._tasks.start(drill.run())
        return drill.watch()

    def drill(self, name: str, *, call_off: bool) -> DrillStatus:
        if (drill := self._drills.get(self._loop(name).name)) is None:
            raise Declined(f"there has been no drill of {name} since probed started")
        if call_off and drill.running:
            drill.call_off()
        return drill.watch()

    def begin_turn(self, name: str, ttl_s: float) -> str:
        id = secrets.token_hex(8)
        if not self._loop(name).leases.begin(id, ttl_s, time.monotonic()):
            raise Rejected(429, f"{LEASES_MAX} turns are open on this target; end some first")
        return id

    def renew_turn(self, name: str, id: str, ttl_s: float) -> bool:
        return self._loop(name).leases.renew(id, ttl_s, time.monotonic())

    def end_turn(self, name: str, id: str) -> bool:
        loop = self._loop(name)
        if ended := loop.leases.end(id, time.monotonic()):
            loop.turn_ended()
        return ended

    def report(self, name: str, report: Report) -> Cause | None:
        loop = self._loop(name)
        judged = users.receive_report(loop, report, time.monotonic())
        self._count(loop, [judged])
        return judged.cause

    def proxy_config(self, message: ProxyMessage) -> float:
        self._proxy.receive_message(message, time.monotonic())
        self._review_config()
        return self._proxy.loaded_at

    def proxy_update(self, name: str, update: TrafficUpdate) -> AdmissionUpdate | None:
        loop, now = self._loops.get(name), time.monotonic()
        if loop is None:
            return None
        if loop.target.url != update.url:
            self._proxy.receive_update(loop, update, now)
            return None
        update = self._handovers[name].without_repeats(update)
        self._proxy.receive_update(loop, update, now)
        if merged := self._handovers[name].merge(update, now):
            self._count(loop, users.receive_update(loop, merged, now))
            return users.admission_update(loop, now)
        return without_rechecks(users.admission_update(loop, now), update)

    async def pause(self, name: str, for_s: float, *, mute: bool = False) -> None:
        self._loop(name).pause(time.monotonic() + for_s, mute=mute)
        held = "restarts and alerts" if mute else "restarts"
        lines.operator(
            self.target(name), f"paused for {duration(for_s)}; probes go on, {held} wait"
        )
        await self._store.flush()

    async def resume(self, name: str, *, refill: bool = False) -> None:
        self._loop(name).resume(refill=refill)
        lines.operator(self.target(name), "resumed" + ", with a full restart budget" * refill)
        await self._store.flush()

    def probe(self, name: str) -> None:
        self._loop(name).rounds.now(urgent=True)

    async def rebaseline(self, name: str) -> None:
        self._loop(name).prober.models.rebaseline()
        self._loop(name).gpus.forget()
        self._gpus.forget_missing()
        self.probe(name)
        lines.operator(self.target(name), "the baseline is forgotten, and will be learned anew")
        await self._store.flush()

    async def _reload(self) -> None:
        await self._reloader.reload()
        await self._proxy.wait_until_followed()
        self._review_config()

    def _review_config(self) -> None:
        # An open alert stays open until the proxy, too, has said that it runs the file.
        if (problem := self._reloader.start_problem or self._proxy.config_problem) is not None:
            self._notifier.about_itself(Kind.CONFIG, problem)
        if self._reloader.on_trial and self._proxy.runs_config and not self._store.problem:
            self._tasks.start(self._reloader.keep())

    def _alert_on_gpus(self, faults: Collection[GpuFault], again: bool) -> None:
        users = (name for name, loop in self._loops.items() if faults and loop.gpus.view().faults)
        self._notifier.about_gpus(faults, users, again=again)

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
        """Called after a suspend, which a GPU often does not survive."""
        for loop in self._loops.values():
            loop.rounds.now(urgent=True)


def _installed() -> int | None:
    """Changes when probed is installed again, whatever its version then says."""
    try:
        return Path(probed.__file__).stat().st_mtime_ns
    except OSError:
        return None
