"""One target: probes it, and tells the supervisor of its unit what was found."""

import asyncio
import time
from collections.abc import MutableMapping
from dataclasses import dataclass, replace

from probed.config import Target
from probed.daemon import story
from probed.daemon.dossier import Dossier
from probed.daemon.leases import Leases
from probed.daemon.pacer import Pacer
from probed.daemon.schedule import Schedule
from probed.daemon.senses import HostSenses, Scanner
from probed.daemon.status import incident_of, policy_of, sample_of, status_of
from probed.daemon.units import Place, Units
from probed.model import SILENCE, Cause, Incident, Phase, Report, TargetStatus
from probed.notify import Notifier
from probed.probe.prober import Errand, Prober, Round
from probed.probe.residents import Visits
from probed.recovery import describe
from probed.recovery.events import Paused, Probed, Recover, Resumed
from probed.recovery.machine import in_crash_loop
from probed.recovery.state import SERVER, Reading, Signs, Skip
from probed.recovery.view import confirming, next_probe_s
from probed.store import Store
from probed.text import duration
from probed.traffic import TrafficLog
from probed.transport import Transport

_PAUSE = "pause"


@dataclass(frozen=True, slots=True)
class Services:
    """What all targets share."""

    store: Store
    transport: Transport
    schedule: Schedule
    units: Units
    notifier: Notifier
    scanner: Scanner
    visits: MutableMapping[str, Visits]  # by URL


class Watch:
    def __init__(self, target: Target, services: Services, *, dry_run: bool) -> None:
        self.name, self.target = target.name, target
        self.leases = Leases()
        self._services, self._dry_run = services, dry_run
        self._traffic = TrafficLog(target, services.store)
        self._probing = asyncio.Lock()
        self._owner_epoch: int | None = None  # the unit's, when `unit: auto` was last looked up
        self.told: TargetStatus | None = None  # as the log and the alerts last heard it
        self._meet_server()
        self._place = self._find_place()
        self.supervisor = services.units.supervisor(target, self._place)
        self._join()
        self.pacer = Pacer(self.name, services.schedule, self._round, target.interval)

    def configure(self, target: Target, *, dry_run: bool) -> None:
        old, self.target, self._dry_run = self.target, target, dry_run
        if (old.url, old.server, old.model) != (target.url, target.server, target.model):
            self.pacer.abandon()
            self.supervisor.leave(self.name)  # nothing that was found holds for another server
            self._meet_server()
        elif target != old:
            self._prober.configure(target)
        self._traffic.configure(target)
        self._move(self._find_place())
        if target != old:
            self.pacer.retime(target.interval, within_s=target.retry_interval)

    def close(self) -> None:
        self.pacer.stop()
        self.supervisor.leave(self.name)
        self._services.units.forget_if_idle(self.supervisor)

    def status(self) -> TargetStatus:
        return status_of(
            self.name,
            self.supervisor,
            self._prober,
            self._dossier,
            self._traffic,
            self.leases.count(time.monotonic()),
        )

    # What operators and applications ask for.

    def report(self, report: Report) -> Cause | None:
        spiked = self._traffic.spike is not None
        judged = self._traffic.add(report)
        if spiked != (self._traffic.spike is not None):
            self.refresh()
        if judged.degenerate:
            self._services.notifier.degenerate_report(self.status(), judged)
        if judged.cause:
            self.pacer.hurry()
        return judged.cause

    def pause(self, for_s: float) -> None:
        until = time.monotonic() + for_s
        self._services.store.put_moment(_PAUSE, self.name, until)
        story.operator(self.status(), f"paused for {duration(for_s)}; probes go on, restarts wait")
        self.supervisor.apply(Paused(self.name, until))

    def resume(self) -> None:
        self._services.store.delete(_PAUSE, self.name)
        story.operator(self.status(), "resumed")
        self.supervisor.apply(Resumed(self.name))
        self.probe_now()

    def rebaseline(self) -> None:
        self._prober.examiner.rebaseline()
        story.operator(self.status(), "the baseline is forgotten, and will be learned anew")
        self.pacer.now(urgent=True)

    # What the supervisor asks for.

    def refresh(self) -> None:
        if self.supervisor.observed:
            status, before = self.status(), self.told
            if status.hold and status.hold != (before and before.hold):
                self._dossier.count_hold(status.hold)
            story.tell(before, status)
            self._services.notifier.observe(status)
            self.told = status

    def probe_now(self) -> None:
        self.pacer.now()

    async def quiet(self) -> None:
        async with self._probing:
            pass

    def declared_turn(self) -> str | None:
        is_open = self.leases.count(time.monotonic()) > 0
        return f"a user's turn is open on {self.name}" if is_open else None

    async def observed_turn(self, trust_indirect: bool) -> str | None:
        shown = self._dossier.shown
        answers = bool(shown and shown.first_token_s and shown.cause not in SILENCE)
        seen = await self._prober.turn(engine_answers=answers)
        if seen.signs is Signs.COUNTERS or (seen.signs is Signs.INDIRECT and trust_indirect):
            return f"a user's turn is running: {seen}"
        return None

    async def unload(self, model: str) -> None:
        await self._prober.unload(model)

    def incident(self, action: Recover) -> Incident:
        status = self.status()
        story.attempt_began(status, self.supervisor.handle, action)
        return incident_of(action, status, self._prober, self._dossier)

    def restarted(self, incident: Incident) -> None:
        self._dossier.count_attempt(incident.method)
        self._dossier.forget_failures()
        if self.name in self.supervisor.unit.members:  # a reload may have removed it meanwhile
            self._services.notifier.restarted(self.status(), incident)

    # A round.

    async def _round(self, urgent: bool) -> float:
        await self.supervisor.observe(fresh=False)
        await self.supervisor.settled()
        supervisor, unit = self.supervisor, self.supervisor.unit
        if unit.status.on_demand and unit.status.phase in {Phase.STOPPING, Phase.STOPPED}:
            return self.target.interval  # a connection to its socket would start it
        began, frozen_s = time.monotonic(), self._services.schedule.frozen_s()
        async with self._probing:
            found = await self._prober.probe(self._errand(urgent))
        frozen_s = self._services.schedule.frozen_s() - frozen_s
        if found.troubled and frozen_s > self.target.timeout / 2:
            return self.target.retry_interval  # probed stood still, and the reply may lie unread

        # Whatever else may have taken the port shows as a failure, or as a new start.
        if self.target.unit == "auto" and (found.troubled or self._owner_epoch != unit.epoch):
            self._owner_epoch = unit.epoch
            await self._services.units.find_owner(self.target)
        if (place := self._find_place(found)) != self._place:
            self._move(place)
        await self.supervisor.observe(fresh=found.troubled)
        if self.supervisor is supervisor:
            self._hand_in(found, unit.epoch)
        elif not found.troubled:  # a failure may have been another process's
            self._hand_in(found, self.supervisor.unit.epoch)
        else:
            return self.target.retry_interval

        unit, now = self.supervisor.unit, time.monotonic()
        next_s = next_probe_s(unit, self.name, describe(unit, self.name, now), now, now - began)
        if any(reading.skip is Skip.IN_USE for reading in found.readings.values()):
            return min(next_s, self._prober.residents.lull_s)
        return next_s

    def _errand(self, urgent: bool) -> Errand:
        unit = self.supervisor.unit
        attempt = unit.pending
        return Errand(
            start=self.supervisor.start,
            confirming=confirming(unit, self.name, describe(unit, self.name, time.monotonic())),
            urgent=urgent,
            curing=attempt if attempt and attempt.target == self.name else None,
        )

    def _hand_in(self, found: Round, epoch: int) -> None:
        unit = self.supervisor.unit
        if epoch != unit.epoch:
            self.probe_now()  # the process changed under the probe, which so says nothing
            return
        results = {
            model: replace(result, cause=Cause.CRASH_LOOP)
            if in_crash_loop(unit, found.readings[model])
            else result
            for model, result in found.results.items()
        }
        self._dossier.add(found.readings, results, time.monotonic())
        # Another unit's model is shown, but is no reason to restart this one.
        ours = {
            model: reading
            for model, reading in found.readings.items()
            if model == SERVER or len(found.readings) == 1 or self._place_of(model) == self._place
        }
        ours = ours or {SERVER: Reading(skip=Skip.ASLEEP, detail="none of its models is loaded")}
        self.supervisor.apply(Probed(self.name, epoch, ours, found.on_demand))
        if results and self.told and (shown := self._dossier.shown):
            self._services.store.add_sample(self.name, sample_of(shown, self.told.state))

    # Its server and its unit.

    def _meet_server(self) -> None:
        senses = HostSenses(self.target.url, lambda: self.supervisor.handle, self._services.scanner)
        visits = self._services.visits.setdefault(self.target.url, Visits())
        self._prober = Prober(
            self.target, self._services.transport, senses, self._services.store, visits
        )
        self._dossier = Dossier()
        self._owner_epoch = None

    def _find_place(self, found: Round | None = None) -> Place:
        """Where several models have units of their own, a failing model's unit comes first."""
        models = [model.name for model in self._prober.residents.last_running]
        if found and len(models) > 1:
            failing = [m for m in models if m in found.readings and found.readings[m].cause]
            places = [self._place_of(model) for model in failing or models]
            return self._place if self._place in places else places[0]
        named = None if self.target.model == "auto" else self.target.model
        return self._place_of(models[0] if models else named)

    def _place_of(self, model: str | None) -> Place:
        return self._services.units.place(self.target, model)

    def _move(self, place: Place) -> None:
        old, self._place = self.supervisor, place
        self.supervisor = self._services.units.supervisor(self.target, place)
        if old is not self.supervisor:
            old.leave(self.name)
        self._join()
        self._services.units.forget_if_idle(old)

    def _join(self) -> None:
        self.supervisor.join(self.name, self, policy_of(self.target, dry_run=self._dry_run))
        if until := self._services.store.get_moment(_PAUSE, self.name):
            self.supervisor.apply(Paused(self.name, until))
