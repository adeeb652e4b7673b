"""One target's loop: probe it, judge what was seen, and send the results to its models' units."""

import logging
import math
import time
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from probed.activity.samples import WorkSample
from probed.activity.usage import Leases, Usage, reported_usage
from probed.config import Target
from probed.control.systemd.names import PLACEHOLDER
from probed.daemon import stored
from probed.daemon.costs import CostLog
from probed.daemon.gpu_use import ServerGpus
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.host import LocalSignals
from probed.daemon.report.incidents import ProbeEvidence
from probed.daemon.schedule import NextRound, Rounds, Schedule
from probed.daemon.supervisor import (
    CollectEvidence,
    FinishRound,
    MeasureUsage,
    ProbeNow,
    Supervisor,
    TargetRequest,
    Unload,
)
from probed.daemon.traffic import TrafficLog
from probed.daemon.units import Supervisors, UnitChoice
from probed.host import memory
from probed.host.scanner import Scanner
from probed.model.causes import Cause, Fault
from probed.model.probes import SERVER, RoundPlan, Skip, Warn
from probed.model.traffic import Cost
from probed.model.units import Outcome, Policy
from probed.probe.models import Uses
from probed.probe.round import Prober
from probed.probe.verdict import Observation, judge
from probed.recovery import planning
from probed.recovery.events import Acted, Event, Paused, Resumed, RoundEnded, RoundFailed
from probed.recovery.leaks import Leak, MemorySeries
from probed.recovery.preconditions import next_port_facts
from probed.recovery.rechecks import Rechecks
from probed.store import Store
from probed.transport import LocalError, Transport

log = logging.getLogger(__name__)

_NOT_LOADED = {Cause.LOADING, Cause.REFUSED}

Observed = dict[str, Observation]  # by model


@dataclass(frozen=True, slots=True)
class Services:
    """What all targets share."""

    store: Store
    transport: Transport
    schedule: Schedule
    supervisors: Supervisors
    scanner: Scanner
    gpus: GpuWatch
    uses: MutableMapping[str, Uses]  # by URL


class TargetLoop:
    def __init__(self, target: Target, services: Services, *, dry_run: bool) -> None:
        self.name, self.target, self.dry_run = target.name, target, dry_run
        self.rounds = Rounds(self.name, services.schedule, self._guarded_round)
        self.units: dict[Supervisor, UnitChoice] = {}  # of its models; never empty
        self.memory: dict[Supervisor, MemorySeries] = {}
        self.leases = Leases()
        self.rechecks = Rechecks()
        self.traffic = TrafficLog(target, services.store)
        self.costs = CostLog(self.name, services.store)
        self.proxy_set_at = time.monotonic()  # when the config named its present proxy
        self.internal_error = ""  # why the last round gave no verdict, if the fault was probed's
        self.refusal = ""  # the text of the warning `cannot_restart`, which `readiness` sets
        self.bad_since = 0.0  # when the first of the bad replies came that are not yet taken
        self._services = services
        self._bad_replies: int | None = None  # None: no proxy or application has reported any reply
        self._recheck_failed = False  # and no round has passed since
        self._port_read_in: tuple[str, int] | None = None  # a run's id and an epoch
        self._set_server()
        self._join_units()

    @property
    def cannot_probe(self) -> bool:
        """Whether its rounds keep failing through probed's own fault."""
        return any(supervisor.unit.members[self.name].cannot_probe for supervisor in self.units)

    @property
    def pause_mutes(self) -> bool:
        return stored.pause_mutes(self._services.store, self.name)

    # From operators and users.

    def configure(self, target: Target, *, dry_run: bool) -> None:
        old, self.target, self.dry_run = self.target, target, dry_run
        if (old.url, old.proxy) != (target.url, target.proxy):
            self.proxy_set_at = time.monotonic()
        if (old.url, old.server, old.model) != (target.url, target.server, target.model):
            self.rounds.abandon()
            self.prober.hang_up()
            for supervisor in self.units:
                supervisor.leave(self.name)  # nothing that was found holds for another server
            self._set_server()
        elif target != old:
            self.prober.configure(target)
            if (old.unit, old.container) != (target.unit, target.container):
                self.prober.progress.forget_unit()
                self._set_unit()
        self.traffic.configure(target)
        self._join_units(again=True)
        if target != old:
            first_s = min(self._services.schedule.due_in_s(self.name), target.retry_interval)
            self.rounds.start(target.interval, first_s)

    def stop(self) -> None:
        self.rounds.stop()
        self.prober.hang_up()
        self.costs.save()

    def close(self) -> None:
        self.stop()
        for supervisor in self.units:
            self._services.supervisors.leave(supervisor, self.name)

    def pause(self, until: float, *, mute: bool) -> None:
        stored.pause(self._services.store, self.target, until, mute=mute)
        self._send(Paused(self.name, until))

    def resume(self, *, refill: bool) -> None:
        stored.resume(self._services.store, self.name)
        self.gpus.overrule()
        self._send(Resumed(self.name, refill))
        self.rounds.now()

    def turn_ended(self) -> None:
        for supervisor in self.units:
            supervisor.turn_ended()

    def note_replies(self, *, bad: int) -> None:
        if bad and not self._bad_replies:
            self.bad_since = time.monotonic()
        self._bad_replies = (self._bad_replies or 0) + bad

    def take_bad_replies(self) -> int | None:
        """How many bad replies users got since the last call; None if nothing reports them."""
        bad, self._bad_replies = self._bad_replies, self._bad_replies and 0
        return bad

    def take_cost(self) -> Cost | None:
        """What users have met in the proxy since the last call; None while no proxy reports."""
        return self.costs.take(time.monotonic())

    def open_requests(self) -> int:
        """The requests that the proxy has counted, and that have not ended."""
        return self.costs.open_requests(time.monotonic())

    def recheck_interval_s(self, now: float) -> float:
        """From the start of one round to the next, while the proxy waits for a verdict."""
        proxied = self.prober.proxied
        if not (proxied.connected(now) and (proxied.waiting or self._recheck_failed)):
            return math.inf
        return min(planning.recheck_interval_s(each.unit, self.name, now) for each in self.units)

    # A round.

    async def _guarded_round(self, urgent: bool) -> NextRound:
        """Run a round. probed's own errors blame nobody."""
        try:
            wanted = await self._round(urgent)
        except LocalError as error:
            self._round_failed(f"cannot make a probe, through no fault of the server: {error}")
        except Exception as error:
            self._round_failed(f"a bug in probed spoiled a probe: {type(error).__name__}", error)
        else:
            self.internal_error = ""
            return wanted
        return NextRound(self.target.retry_interval)

    async def _round(self, urgent: bool) -> NextRound:
        await self.read_units()
        for supervisor in list(self.units):
            await supervisor.settled()
        if self._port_read_in is None or self._identity.port.socket:
            await self._read_port(answering=False)
        await self.gpus.find_owners(self.units, self._identity.port, self.target.require_gpu)

        began = time.monotonic()
        plans = {
            s: planning.plan_round(s.unit, self.name, began, urgent=urgent) for s in self.units
        }
        confirming = any(plan.confirming for plan in plans.values())
        rechecks = self.rechecks.take(probing_anyway=urgent or confirming)
        in_use = self.leases.count(began) > 0
        plans = {s: replace(p, rechecks=rechecks.models, in_use=in_use) for s, p in plans.items()}
        answered = passed = False
        try:
            observed = await self._probe(plans, began)
            answered = observed is not None and not any(
                (seen.turned_away or seen.greeting.silent)
                and self.prober.proxied.among(model, rechecks.models)
                for model, seen in observed.items()
            )
            passed = observed is not None and self._all_pass(observed)
        finally:
            self.rechecks.end(rechecks, answered=answered, passed=passed)
        wanted = NextRound(math.inf) if observed is None else self._next_round(observed, began)
        retry_s = math.inf if answered else self.target.retry_interval
        return NextRound(min(wanted.plain_s, retry_s), wanted.extra_s)

    async def _probe(self, plans: Mapping[Supervisor, RoundPlan], began: float) -> Observed | None:
        """Probe, and send the results to the units. Returns None if they had to be dropped."""
        frozen_s, first = self._services.schedule.frozen_s(), next(iter(plans.values()))
        leaking = await self._to_restart_for_memory(first)
        observed = await self._skip_idle_socket(first) or await self.prober.round(
            lambda model: plans.get(self._unit_of(model), first)
        )
        if self.prober.identified:
            self._identity.note_answer()
        failed = not all(seen.passed for seen in observed.values())
        if failed and self._services.schedule.frozen_s() - frozen_s > self.target.timeout / 2:
            return None  # probed itself was not running, and the reply may have lain unread

        # If something else has taken the port, that shows as a failure or as a new run.
        if failed or not self._port_known(first) or self._identity.port.foreign:
            self._port_read_in = first.run.id, first.epoch
            if self.target.unit == "auto":
                await self._services.supervisors.find_owner(self.target)
            await self._read_port(answering=not failed)
        await self.read_units(fresh=failed)
        if failed and not self.units.keys() <= plans.keys():
            return None  # the failure may have been another unit's
        if any(s in plans and plans[s].epoch != s.unit.epoch for s in self.units):
            self.rounds.now()  # the process changed during the probe
            return None
        self._judge_and_send(observed, leaking, began)
        rechecking = self._recheck_failed or bool(first.rechecks)
        self._recheck_failed = rechecking and not self._all_pass(observed)
        await self._sample_memory(observed)
        return observed

    async def _skip_idle_socket(self, plan: RoundPlan) -> Observed:
        """Stands in for a probe, if even a connection would start the server or keep it up."""
        port, judged = self._identity.port, self.prober.models.judged
        if planning.probe_would_start((each.unit for each in self.units), port):
            why = "it is idle, and a probe would start it"
            return {SERVER: Observation.skipped(Skip.ASLEEP, why)}
        may_skip = port.idle_exit and plan.routine and self._port_known(plan)
        if may_skip and SERVER not in judged and await self.prober.unused():
            why = "idle; not checked until it is used again, so that it can exit"
            return {model: Observation.skipped(Skip.IDLE, why) for model in judged}
        return {}

    def _judge_and_send(self, observed: Observed, leaking: set[Supervisor], began: float) -> None:
        self.gpus.follow(self.target, self.prober, observed, self._unit_of)
        results = {
            name: judge(
                name,
                seen,
                self.target,
                crash_looping=self._unit_of(name).unit.crash_looping,
                never_passed=self.prober.models.never_passed(name),
            )
            for name, seen in observed.items()
        }
        self.prober.keep(results, time.monotonic())
        paused = any(model.cannot_wake for model in self.prober.models.listed.values())
        for supervisor in self.units:
            leak = self.leak(supervisor) if supervisor in leaking and not paused else None
            ended = RoundEnded(
                self.name,
                supervisor.unit.epoch,
                planning.results_for(supervisor, results, self._unit_of),
                on_demand=bool(self.prober.server and self.prober.server.on_demand),
                answered=self._identity.answered,
                port=self._identity.port,
                leak=str(leak or ""),
                gpus=self.gpus.facts(supervisor.unit.key),
                took_s=time.monotonic() - began,
                extra=self.rounds.extra,
            )
            supervisor.send(ended)

    def _representative(self, observed: Observed) -> Observed:
        """Without the models that fail as they always have, which no probe need follow up."""
        results = {name: self.prober.models.state(name).result for name in observed}
        unproven = {name for name, result in results.items() if result and result.unproven}
        return {name: seen for name, seen in observed.items() if name not in unproven}

    def _all_pass(self, observed: Observed) -> bool:
        return all(seen.passed for seen in self._representative(observed).values())

    def _next_round(self, observed: Observed, began: float) -> NextRound:
        now = time.monotonic()
        took_s = now - began
        plain_s = min(
            *(planning.next_probe_s(each.unit, self.name, now, took_s) for each in self.units),
            self.prober.next_round_s(self._representative(observed)),
        )
        return NextRound(plain_s, max(self.recheck_interval_s(now) - took_s, 0))

    def _round_failed(self, problem: str, bug: Exception | None = None) -> None:
        if problem != self.internal_error:
            log.error("%s: %s", self.name, problem, exc_info=bug, extra={"target": self.name})
        self.internal_error = problem
        self._send(RoundFailed(self.name, problem))

    # Its units' requests.

    async def _answer(self, supervisor: Supervisor, request: TargetRequest[Any]) -> object:
        prober = self.prober
        match request:
            case ProbeNow():
                self.rounds.now()
            case FinishRound():
                async with prober.in_round:
                    pass
            case MeasureUsage():
                return await self._measure_usage(supervisor, request)
            case CollectEvidence(model):
                # Failures from before an earlier attempt belong to that attempt's incident.
                attempts = (attempt for each in self.units for attempt in each.unit.attempts)
                earlier = (a.began for a in attempts if a is not supervisor.unit.pending)
                since = max(earlier, default=-math.inf)
                kind = prober.server.kind if prober.server else ""
                evidence = prober.evidence(model, since) | self.gpus.evidence()
                return ProbeEvidence(kind, prober.version, evidence)
            case Unload(model):
                try:
                    await prober.unload(model)
                except Fault as fault:
                    return Acted(Outcome.FAILED, fault.detail)
                return Acted()
        return None

    async def _measure_usage(self, supervisor: Supervisor, request: MeasureUsage) -> Usage:
        prober, sampled = self.prober, Usage()
        if request.due_at is not None:
            activity = await prober.serves_others(request.models)
            earlier = prober.progress.began_earlier(activity, request.due_at)
            sampled = Usage(activity=activity, began_earlier=earlier)
        now = time.monotonic()
        # Only the requests that this unit's restart would end.
        models = self.models_of(supervisor) if self.unit_per_model else []
        proxied, answers = prober.proxied.traffic(models, now), prober.answers(request.models)
        usage = reported_usage(self.leases, proxied, now, engine_answers=answers)
        return replace(usage, activity=sampled.activity, began_earlier=sampled.began_earlier)

    # Its units' memory.

    def leak(self, supervisor: Supervisor) -> Leak | None:
        series = self.memory[supervisor]
        return series.leak if series.run_id == supervisor.unit.members[self.name].run.id else None

    async def _to_restart_for_memory(self, plan: RoundPlan) -> set[Supervisor]:
        """Call before a round, whose probe would hide that the server has been quiet."""
        early, interval_s = Warn.MEMORY in self.target.restart_on, self.target.interval
        in_use = plan.in_use or self.prober.proxied.turns(time.monotonic()) > 0
        return {
            each
            for each, series in list(self.memory.items())
            if series.leak
            and series.restart_now(await _cpu(each), interval_s, in_use=in_use, early=early)
        }

    async def _sample_memory(self, observed: Observed) -> None:
        if any(seen.greeting.cause in _NOT_LOADED for seen in observed.values()):
            return
        awake, now = [model.name for model in self.prober.models.awake], time.monotonic()
        for supervisor, series in list(self.memory.items()):
            run_id = supervisor.unit.members[self.name].run.id
            models = frozenset(name for name in awake if self._unit_of(name) is supervisor)
            if (series.run_id, series.models) != (run_id, models):
                self.memory[supervisor] = MemorySeries(run_id, models)
        for supervisor, series in list(self.memory.items()):
            wanted = series.wants_sample(now, self.target.interval)
            if wanted and (use := await supervisor.control.memory()):
                series.add(now, use.own + use.swapped, memory.room(use))
            series.cpu_after_round = await _cpu(supervisor) if series.leak else None

    # Its server, its port and its units.

    @property
    def unit_per_model(self) -> bool:
        unit = self.target.unit
        return isinstance(unit, Mapping) or PLACEHOLDER in (unit or "")

    def models_of(self, supervisor: Supervisor) -> list[str]:
        """The models that run under this unit, or did before its restart."""
        names = [model.name for model in self.prober.models.last_running]
        pending = supervisor.unit.pending
        names += [pending.model] if pending and pending.target == self.name else []
        return [name for name in names if name and self._unit_of(name) is supervisor]

    async def read_units(self, *, fresh: bool = False) -> None:
        """Find the units of the models that run now, and have their status read."""
        for choice in self._choices():
            await self._services.supervisors.follow_alias(choice)
        self._join_units()
        for supervisor in list(self.units):
            await supervisor.observe(fresh=fresh)

    def _port_known(self, plan: RoundPlan) -> bool:
        return self._port_read_in == (plan.run.id, plan.epoch)

    async def _read_port(self, *, answering: bool) -> None:
        found = await self._unit_of(SERVER).control.port_facts(self.target.url)
        # With a unit for each model, the port rightly belongs to something in front of them.
        if self.unit_per_model or not self.target.unit:
            found = replace(found, foreign=False)
        works = found.foreign and await self.prober.progress.works_for_probes()
        port = next_port_facts(self._identity.port, found, answering=answering, unit_works=works)
        self._identity.note_port(port)
        self._host.behind_proxy = port.forwards or bool(self.target.container)

    def _set_server(self) -> None:
        target, services = self.target, self._services
        self._host = LocalSignals(target.url, lambda m: self._unit_of(m).control, services.scanner)
        uses = services.uses.setdefault(target.url, Uses())
        self.prober = Prober(
            target, services.transport, self._host, services.store, uses, self.leases
        )
        self._set_unit()

    def _set_unit(self) -> None:
        self._identity = stored.ServerIdentity(self.target, self._services.store)
        self.gpus = ServerGpus(self.target, self._services.store, self._services.gpus)
        self._port_read_in = None
        if self.prober.models.last_running:
            self._identity.note_answer()  # a store of 0.1.0 shows it only by these models

    def _choices(self) -> list[UnitChoice]:
        named = None if self.target.model == "auto" else self.target.model
        models: list[str | None] = [model.name for model in self.prober.models.last_running]
        # A model that its unit's restart has taken off the list has yet to confirm the cure.
        pending = (supervisor.unit.pending for supervisor in self.units)
        models += [a.model for a in pending if a and a.target == self.name and a.model]
        choose = self._services.supervisors.choose
        return list(dict.fromkeys(choose(self.target, model) for model in models or [named]))

    def _join_units(self, *, again: bool = False) -> None:
        """Become a member of its models' units, and of no others. `again`: with new settings."""
        supervisors, old = self._services.supervisors, self.units
        self.units = {supervisors.of(self.target, choice): choice for choice in self._choices()}
        self.memory = {each: self.memory.get(each) or MemorySeries() for each in self.units}
        for supervisor in old.keys() - self.units.keys():
            supervisors.leave(supervisor, self.name)
        for supervisor in self.units.keys() - (() if again else old.keys()):
            policy = policy_of(self.target, dry_run=self.dry_run)
            supervisor.join(self.target, policy, partial(self._answer, supervisor))
            if until := stored.paused_until(self._services.store, self.name):
                supervisor.send(Paused(self.name, until))

    def _unit_of(self, model: str) -> Supervisor:
        """The first unit stands for the server itself, and for a model that is not running."""
        first = next(iter(self.units))
        if len(self.units) == 1 or model == SERVER:
            return first
        supervisors = self._services.supervisors
        key = supervisors.control(self.target, supervisors.choose(self.target, model)).key
        return next((each for each in self.units if each.unit.key == key), first)

    def _send(self, event: Event) -> None:
        for supervisor in self.units:
            supervisor.send(event)


async def _cpu(supervisor: Supervisor) -> WorkSample:
    return WorkSample(at=time.monotonic(), cpu_s=await supervisor.control.cpu_s())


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
        restart_leaking=Warn.MEMORY in target.restart_on,
        escalate_unit=target.escalate_unit,
        dry_run=dry_run,
    )
