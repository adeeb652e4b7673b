"""One target's loop: probe it, judge what was seen, and send that to its models' units."""

import logging
import math
import time
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial

from probed.activity.leases import Leases
from probed.activity.proxy_protocol import ModelTraffic
from probed.config import Target
from probed.control.systemd.names import PLACEHOLDER
from probed.daemon import pauses
from probed.daemon.doubts import Doubts
from probed.daemon.host import LocalSignals, Scanner
from probed.daemon.identity import ServerIdentity
from probed.daemon.memory import MemoryWatch
from probed.daemon.schedule import Rounds, Schedule
from probed.daemon.supervisor import Supervisor, TargetAccess
from probed.daemon.traffic import TrafficLog
from probed.daemon.units import Supervisors, UnitChoice
from probed.model.causes import Cause
from probed.model.probes import SERVER, RoundPlan, Skip, Warn
from probed.model.units import DOWN_ON_PURPOSE, Policy, Run, Trigger
from probed.probe.models import Uses
from probed.probe.round import Prober
from probed.probe.verdict import Observation, judge
from probed.recovery.admission import recheck_interval_s
from probed.recovery.events import Event, Paused, Resumed, RoundEnded, RoundFailed
from probed.recovery.leaks import Leak
from probed.recovery.planning import next_probe_s, plan_round, route
from probed.recovery.view import describe
from probed.store import Store
from probed.transport import LocalError, Transport

log = logging.getLogger(__name__)

_NOT_LOADED = {Cause.LOADING, Cause.REFUSED}


@dataclass(frozen=True, slots=True)
class Services:
    """What all targets share."""

    store: Store
    transport: Transport
    schedule: Schedule
    supervisors: Supervisors
    scanner: Scanner
    uses: MutableMapping[str, Uses]  # by URL


class TargetLoop:
    def __init__(self, target: Target, services: Services, *, dry_run: bool) -> None:
        self.name, self.target = target.name, target
        self.leases = Leases()
        self.doubts = Doubts()
        self.waiting = 0  # requests that the proxy holds
        self.configured_at = time.monotonic()  # with its present proxy
        self.traffic = TrafficLog(target, services.store)
        self.rounds = Rounds(self.name, services.schedule, self._guarded_round)
        self.units: dict[Supervisor, UnitChoice] = {}  # of its models; never empty
        self.problem = ""  # why the last round gave no verdict, where the fault was probed's
        self.refusal = ""  # why a restart would be refused
        self._bad_replies: int | None = None  # None: no proxy or application has told of any reply
        self._services, self.dry_run = services, dry_run
        self.memory: dict[Supervisor, MemoryWatch] = {}
        self._doubt_stands = False  # no round has passed since the proxy raised one
        self._port_run: Run | None = None  # in which the port's holder was last looked up
        self._meet_server()
        self._place()

    @property
    def blind(self) -> bool:
        """Whether its rounds keep failing through probed's own fault."""
        return any(supervisor.unit.members[self.name].blind for supervisor in self.units)

    @property
    def pause_mutes(self) -> bool:
        return pauses.mutes(self._services.store, self.name)

    @property
    def unit_per_model(self) -> bool:
        unit = self.target.unit
        return isinstance(unit, Mapping) or PLACEHOLDER in (unit or "")

    def models_of(self, supervisor: Supervisor) -> list[str]:
        """Those that run under this unit, or did before its restart."""
        names = [model.name for model in self.prober.models.last_running]
        pending = supervisor.unit.pending
        names += [pending.model] if pending and pending.target == self.name else []
        return [name for name in names if name and self._unit_of(name) is supervisor]

    def leak(self, supervisor: Supervisor) -> Leak | None:
        return self.memory[supervisor].leak_in(supervisor.unit.run(self.name))

    def hasty_s(self, now: float) -> float:
        """From the start of one round to the next, while the proxy wants a verdict."""
        if not (self.prober.proxied.live(now) and (self.waiting or self._doubt_stands)):
            return math.inf
        return min(recheck_interval_s(supervisor.unit, self.name, now) for supervisor in self.units)

    def configure(self, target: Target, *, dry_run: bool) -> None:
        old, self.target, self.dry_run = self.target, target, dry_run
        if (old.url, old.proxy) != (target.url, target.proxy):
            self.configured_at = time.monotonic()
        if (old.url, old.server, old.model) != (target.url, target.server, target.model):
            self.rounds.abandon()
            self.prober.hang_up()
            for supervisor in self.units:
                supervisor.leave(self.name)  # nothing that was found holds for another server
            self._meet_server()
        elif target != old:
            self.prober.configure(target)
            if (old.unit, old.container) != (target.unit, target.container):
                self.prober.progress.forget_proof()
                self._meet_unit()
        self.traffic.configure(target)
        self._place(anew=True)
        if target != old:
            first_s = min(self._services.schedule.due_in_s(self.name), target.retry_interval)
            self.rounds.start(target.interval, first_s)

    def stop(self) -> None:
        self.rounds.stop()
        self.prober.hang_up()

    def close(self) -> None:
        self.stop()
        for supervisor in self.units:
            self._services.supervisors.leave(supervisor, self.name)

    def pause(self, until: float, *, mute: bool) -> None:
        pauses.pause(self._services.store, self.target, until, mute=mute)
        self._send(Paused(self.name, until))

    def resume(self, *, refill: bool) -> None:
        pauses.resume(self._services.store, self.name)
        self._send(Resumed(self.name, refill))
        self.rounds.now()

    def note_replies(self, *, bad: int) -> None:
        self._bad_replies = (self._bad_replies or 0) + bad

    def take_bad_replies(self) -> int | None:
        """Those that users met since this was last asked."""
        bad, self._bad_replies = self._bad_replies, self._bad_replies and 0
        return bad

    async def look_at_units(self, *, fresh: bool = False) -> None:
        """Find the units of the models that run now, and tell each supervisor how its unit is."""
        for choice in self._choices():
            await self._services.supervisors.follow_alias(choice)
        self._place()
        for supervisor in list(self.units):
            await supervisor.observe(fresh=fresh)

    # A round.

    async def _guarded_round(self, urgent: bool) -> float:
        try:
            next_s = await self._round(urgent)
        except LocalError as error:
            self._spoiled(f"cannot make a probe, through no fault of the server: {error}")
        except Exception as error:
            self._spoiled(f"a bug in probed spoiled a probe: {type(error).__name__}", error)
        else:
            self.problem = ""
            return next_s
        return self.target.retry_interval

    async def _round(self, urgent: bool) -> float:
        await self.look_at_units()
        for supervisor in list(self.units):
            await supervisor.settled()
        if self._port_run is None or self._identity.port.socket:
            await self._look_at_port(answering=False)

        now = time.monotonic()
        plans = {s: plan_round(s.unit, self.name, now, urgent=urgent) for s in self.units}
        batch = self.doubts.take(anyway=urgent or any(plan.confirming for plan in plans.values()))
        observed, answered = None, False
        try:
            in_use = self.leases.count(now) > 0
            observed = await self._probe(
                {s: replace(p, doubted=batch.models, in_use=in_use) for s, p in plans.items()}
            )
            answered = observed is not None and not any(
                (seen.turned_away or seen.greeting.silent)
                and self.prober.proxied.among(model, batch.models)
                for model, seen in observed.items()
            )
        finally:
            self.doubts.end(batch, judged=answered)
        if observed is None:
            return self.target.retry_interval
        next_s = self._next_s(observed, now)
        return next_s if answered else min(next_s, self.target.retry_interval)

    async def _probe(self, plans: Mapping[Supervisor, RoundPlan]) -> dict[str, Observation] | None:
        """What was seen and sent on, or None if the round came to no verdict."""
        frozen_s = self._services.schedule.frozen_s()
        first = next(iter(plans.values()))
        recycle = await self._to_recycle(first)
        observed = await self._left_alone(first) or await self.prober.round(
            lambda model: plans.get(self._unit_of(model), first)
        )
        if self.prober.identified:
            self._identity.note_answer()
        failed = not all(seen.passed for seen in observed.values())
        if failed and self._services.schedule.frozen_s() - frozen_s > self.target.timeout / 2:
            return None  # probed stood still, and the reply may lie unread

        # Whatever else may have taken the port shows as a failure, or as a new run.
        look_anew = failed or self._port_run != first.run or self._identity.port.foreign
        self._port_run = first.run
        if look_anew and self.target.unit == "auto":
            await self._services.supervisors.find_owner(self.target)
        if look_anew:
            await self._look_at_port(answering=not failed)
        await self.look_at_units(fresh=failed)
        if failed and not self.units.keys() <= plans.keys():
            return None  # the failure may have been another process's
        if any(s in plans and plans[s].run.epoch != s.unit.epoch for s in self.units):
            self.rounds.now()  # a process changed under the probe, which so says nothing
            return None
        self._judge_and_send(observed, recycle)
        self._doubt_stands = failed and (self._doubt_stands or bool(first.doubted))
        await self._sample_memory(observed)
        return observed

    async def _to_recycle(self, plan: RoundPlan) -> dict[Supervisor, str]:
        """Why each unit is to be restarted for its memory, or ""."""
        if Warn.MEMORY not in self.target.restart_on:
            return {}
        in_use = plan.in_use or self.prober.proxied.turns(time.monotonic()) > 0
        return {
            each: await watch.recycle(each.control, self.target.interval, in_use=in_use)
            for each, watch in list(self.memory.items())
        }

    async def _sample_memory(self, observed: Mapping[str, Observation]) -> None:
        if any(seen.greeting.cause in _NOT_LOADED for seen in observed.values()):
            return
        awake = [model.name for model in self.prober.models.awake]
        for supervisor, watch in list(self.memory.items()):
            models = frozenset(name for name in awake if self._unit_of(name) is supervisor)
            run = supervisor.unit.run(self.name)
            await watch.sample(supervisor.control, run, models, self.target.interval)

    async def _left_alone(self, plan: RoundPlan) -> dict[str, Observation]:
        """In place of a round, where even a connection would start the server or keep it up."""
        port, statuses = self._identity.port, [supervisor.unit.status for supervisor in self.units]
        if port.dormant or any(s.on_demand and s.phase in DOWN_ON_PURPOSE for s in statuses):
            return {
                SERVER: Observation.skipped(Skip.ASLEEP, "it is idle, and a probe would start it")
            }
        judged = self.prober.models.judged
        settled = self._port_run == plan.run and not (
            plan.urgent or plan.doubted or plan.confirming or plan.curing
        )
        if port.idle_exit and settled and SERVER not in judged and await self.prober.unused():
            why = "unused since the last probe; another would keep it from its idle exit"
            return {model: Observation.skipped(Skip.IDLE, why) for model in judged}
        return {}

    async def _look_at_port(self, *, answering: bool) -> None:
        # With a unit for each model, the port is rightly that of something in front of them.
        one_unit = self.target.unit and not self.unit_per_model
        control = self._unit_of(SERVER).control
        port = await control.port_facts(self.target.url)
        port = port if one_unit else replace(port, foreign=False)
        works = port.foreign and await self.prober.progress.works_for_probes()
        self._identity.note_port(port, answering=answering, unit_works=works)
        self._host.behind_proxy = self._identity.port.forwards or bool(self.target.container)

    def _judge_and_send(
        self, observed: Mapping[str, Observation], recycle: Mapping[Supervisor, str]
    ) -> None:
        runs = {supervisor: supervisor.unit.run(self.name) for supervisor in self.units}
        readings = {
            model: judge(model, seen, runs[self._unit_of(model)], self.target)
            for model, seen in observed.items()
        }
        self.prober.keep(readings, time.monotonic())
        on_demand = bool(self.prober.server and self.prober.server.on_demand)
        paused = any(model.paused for model in self.prober.models.listed.values())
        for supervisor, run in runs.items():
            ours = route(readings, supervisor, self._unit_of)
            answered, port = self._identity.answered, self._identity.port
            leak = recycle.get(supervisor, "") if self.leak(supervisor) and not paused else ""
            supervisor.send(RoundEnded(self.name, run.epoch, ours, on_demand, answered, port, leak))

    def _next_s(self, observed: Mapping[str, Observation], began: float) -> float:
        now = time.monotonic()
        waits = [
            next_probe_s(s.unit, self.name, describe(s.unit, self.name, now), now, now - began)
            for s in self.units
        ]
        hasty_s = max(self.hasty_s(now) - (now - began), 0)
        return min(*waits, hasty_s, self.prober.look_again_s(observed))

    def _spoiled(self, problem: str, bug: Exception | None = None) -> None:
        if problem != self.problem:
            log.error("%s: %s", self.name, problem, exc_info=bug, extra={"target": self.name})
        self.problem = problem
        self._send(RoundFailed(self.name, problem))

    # Its server and its units.

    def _meet_server(self) -> None:
        target, services = self.target, self._services
        self._host = host = LocalSignals(
            target.url, lambda m: self._unit_of(m).control, services.scanner
        )
        uses = services.uses.setdefault(target.url, Uses())
        self.prober = Prober(target, services.transport, host, services.store, uses)
        self._meet_unit()

    def _meet_unit(self) -> None:
        self._identity = ServerIdentity(self.target, self._services.store)
        self._port_run = None
        if self.prober.models.last_running:
            self._identity.note_answer()  # all that 0.1.0 stored of it

    def _choices(self) -> list[UnitChoice]:
        named = None if self.target.model == "auto" else self.target.model
        models: list[str | None] = [model.name for model in self.prober.models.last_running]
        # A model that its unit's restart has taken off the list has yet to confirm the cure.
        pending = (supervisor.unit.pending for supervisor in self.units)
        models += [a.model for a in pending if a and a.target == self.name and a.model]
        choose = self._services.supervisors.choose
        return list(dict.fromkeys(choose(self.target, model) for model in models or [named]))

    def _place(self, *, anew: bool = False) -> None:
        """Be a member of its models' units, and of no others."""
        supervisors, old = self._services.supervisors, self.units
        self.units = {supervisors.of(self.target, choice): choice for choice in self._choices()}
        self.memory = {each: self.memory.get(each) or MemoryWatch() for each in self.units}
        for supervisor in old.keys() - self.units.keys():
            supervisors.leave(supervisor, self.name)
        for supervisor in self.units.keys() - (() if anew else old.keys()):
            proxied = partial(self._proxied_turns, supervisor)
            access = TargetAccess(self.prober, self.leases, self.rounds, proxied)
            supervisor.join(self.name, policy_of(self.target, dry_run=self.dry_run), access)
            if until := pauses.paused_until(self._services.store, self.name):
                supervisor.send(Paused(self.name, until))

    def _unit_of(self, model: str) -> Supervisor:
        """The first stands for the server itself, and for a model that is not running."""
        first = next(iter(self.units))
        if len(self.units) == 1 or model == SERVER:
            return first
        supervisors = self._services.supervisors
        key = supervisors.control(self.target, supervisors.choose(self.target, model)).key
        return next((each for each in self.units if each.unit.key == key), first)

    def _proxied_turns(self, supervisor: Supervisor) -> list[ModelTraffic]:
        """Those that a restart of this unit would end."""
        proxied = self.prober.proxied
        models = self.models_of(supervisor) if self.unit_per_model else []
        return proxied.traffic(models, time.monotonic())

    def _send(self, event: Event) -> None:
        for supervisor in self.units:
            supervisor.send(event)


def policy_of(target: Target, *, dry_run: bool) -> Policy:
    return Policy(
        interval_s=target.interval,
        retry_interval_s=target.retry_interval,
        failure_threshold=target.failure_threshold,
        flaky_threshold=target.flaky_threshold,
        grace_s=target.grace,
        cooldown_s=target.cooldown,
        max_restarts=target.max_restarts,
        restart_window_s=target.restart_window,
        turn_wait_s=target.turn_wait,
        busy_limit_s=target.busy_limit,
        restart_starved=Warn.STARVED in target.restart_on,
        restart_exited=Trigger.EXIT in target.restart_on,
        escalate_unit=target.escalate_unit,
        dry_run=dry_run,
    )
