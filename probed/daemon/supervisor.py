"""One unit: steps its state machine, and carries out what that asks for.

An event is stepped at once. Its actions go into the inbox, which one task works through in order.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from probed.activity.leases import Leases
from probed.activity.proxy_protocol import ModelTraffic
from probed.config import Target
from probed.control.errors import RecoveryError
from probed.control.kinds import Control
from probed.daemon.report.incidents import Incidents, collect_from_host
from probed.daemon.schedule import Rounds
from probed.daemon.slots import FleetSlots
from probed.model import Json
from probed.model.causes import Fault
from probed.model.probes import Signs
from probed.model.units import Hold, Incident, Method, Outcome, Phase, Policy, UnitStatus
from probed.probe.round import Prober
from probed.recovery import restraint
from probed.recovery.events import (
    Acted,
    Action,
    Check,
    Checked,
    Event,
    Inherited,
    Joined,
    Left,
    Record,
    Recover,
    RoundEnded,
    UnitSeen,
)
from probed.recovery.machine import step
from probed.recovery.state import Unit
from probed.store import Store
from probed.tasks import Tasks

log = logging.getLogger(__name__)

QUIET_WAIT_S = 2.0  # for probes in flight, whose work would pass for a user's turn
EVIDENCE_WAIT_S = 1.0
NEWS_AGE_S = 0.5
_STOP, _PASSED = "stop", "passed"


@dataclass(frozen=True, slots=True)
class TargetAccess:
    """What a supervisor may use of a target: its server, its open turns and its schedule."""

    prober: Prober
    leases: Leases
    rounds: Rounds
    proxied: Callable[[], list[ModelTraffic]]


@dataclass(frozen=True, slots=True)
class Transition:
    """One step of a unit, for whoever reports on it."""

    control: Control
    before: Unit
    event: Event
    after: Unit
    actions: list[Action]
    at: float
    incident: Incident | None  # the unit's latest


@dataclass(frozen=True, slots=True)
class Box:
    """What the units of this machine share."""

    store: Store
    slots: FleetSlots
    units: Callable[[], Iterable[Unit]]
    report: Callable[[Transition], None]  # called later, by the event loop
    escalate: Callable[[Target], Awaitable[None]]


class Supervisor:
    def __init__(self, control: Control, box: Box) -> None:
        self.control = control
        self.unit = Unit(
            key=control.key,
            name=control.name,
            ledger_lost_at=box.store.ledger_lost_at,
            stopped_invocation=(box.store.get(_STOP, control.key) or {}).get("invocation", ""),
        )
        self._box = box
        self._targets: dict[str, TargetAccess] = {}
        self._incidents = Incidents(box.store)
        self._inbox: deque[Check | Record] = deque()  # one check, and a record for each attempt
        self._worker: asyncio.Task[None] | None = None
        self._tasks = Tasks()
        self._no_check = asyncio.Event()  # none is in the inbox or under way
        self._no_check.set()
        self._status_lock = asyncio.Lock()
        self._reads_begun = self._last_fresh_read = 0
        self._last_status: UnitStatus | None = None
        self.inherit(control.key)

    @property
    def idle(self) -> bool:
        return not (self._targets or self._tasks)

    @property
    def observed(self) -> bool:
        return self._last_status is not None

    @property
    def incident(self) -> Incident | None:
        """The latest."""
        return self._incidents.latest

    @property
    def gpu_fault(self) -> str:
        """The kernel's last word of one, until a good reply comes."""
        incident = self._incidents.latest if self.unit.futile else None
        return str(incident.evidence.get("kernel", [""])[-1]) if incident else ""

    def inherit(self, key: str) -> None:
        """Take on the attempts that the ledger holds under `key`."""
        if attempts := self._box.store.attempts(key):
            self.send(Inherited(tuple(attempts)))
            self._tasks.start(self._incidents.catch_up(attempts))

    def join(self, name: str, policy: Policy, access: TargetAccess) -> None:
        self._targets[name] = access
        passed = self._box.store.get(_PASSED, f"{self.unit.key}/{name}") or {}
        self.send(Joined(name, policy, passed.get("invocation")))

    def leave(self, name: str) -> None:
        if self._targets.pop(name, None):
            self.send(Left(name))

    def turn_ended(self) -> None:
        """A restart that waited for the last open turn follows at once."""
        waiting = self.unit.waiting
        due_at = self.unit.turn_since or math.inf
        held = waiting and waiting.hold is Hold.TURN
        if held and not (self._declared_turn(due_at) or self._unseen_turn(due_at)):
            self._probe_all()

    async def settled(self) -> None:
        """Return once no restart is being weighed or carried out."""
        while not self._no_check.is_set():
            await self._no_check.wait()

    async def observe(self, *, fresh: bool) -> None:
        """One read at a time, so that no answer overtakes a newer one."""
        asked_after = self._reads_begun
        async with self._status_lock:
            if self._last_fresh_read > asked_after:
                return  # one that began after this call has answered it
            self._reads_begun += 1
            targets = (access.prober.target for access in self._targets.values())
            status = await self.control.status(targets, fresh=fresh)
            if fresh:
                self._last_fresh_read = self._reads_begun
            if status != self._last_status:
                self._last_status = status
                self.send(UnitSeen(status))

    def send(self, event: Event) -> list[Action]:
        before, now = self.unit, time.monotonic()
        self.unit, actions = step(before, event, now)
        for action in actions:
            if isinstance(action, Record):
                self._inbox.append(action)
            elif isinstance(action, Check) and self._no_check.is_set():
                self._no_check.clear()
                self._inbox.append(action)
        if self._inbox and self._worker is None:
            self._worker = self._tasks.start(self._work())
        self._remember(before, event)
        self._keep_slot()
        incident = self._incidents.latest
        transition = Transition(self.control, before, event, self.unit, actions, now, incident)
        asyncio.get_running_loop().call_soon(self._box.report, transition)
        return actions

    async def close(self, wait_s: float) -> None:
        """A restart that has begun gets time to end, lest a script stop between stop and start."""
        if self._worker and (self.unit.acting or self._no_check.is_set()):
            await asyncio.wait([self._worker], timeout=wait_s)
        if self._worker:
            self._worker.cancel()
        await self._tasks.wait(EVIDENCE_WAIT_S)

    async def _work(self) -> None:
        while self._inbox:
            action = self._inbox.popleft()
            try:
                await (self._check(action) if isinstance(action, Check) else self._record(action))
            except Exception:
                log.exception("a bug in probed interrupted the recovery of %s", self.control.name)
                if self.unit.acting:
                    self.send(Acted(Outcome.FAILED, "a bug in probed interrupted it"))
            if isinstance(action, Check):
                self._no_check.set()
                self._keep_slot()
                if self.unit.pending:
                    self._probe_all()
        self._worker = None

    async def _check(self, check: Check) -> None:
        queue = self._queue() or await self._box.slots.acquire(self.unit.key)
        answer = Checked(check.target, check.epoch, queue=queue, due_at=check.due_at)
        if check.mind_turns and not queue:
            answer = await self._with_turn(answer, check.trust_indirect)
        # The machine asks for another check if the wait for that turn has run out.
        held = answer.queue or answer.turn
        if held and not any(isinstance(action, Check) for action in self.send(answer)):
            return

        evidence: Json = {}
        collecting = self._tasks.start(collect_from_host(self.control, evidence))
        await asyncio.wait([collecting], timeout=EVIDENCE_WAIT_S)
        # The unit may have been stopped meanwhile, or another unit restarted.
        await self.observe(fresh=True)
        id = self._incidents.next_id()
        turn = self._declared_turn(check.due_at)
        checked = Checked(check.target, check.epoch, id, turn, self._queue(), due_at=check.due_at)
        for action in self.send(checked):
            if isinstance(action, Recover):
                if not collecting.done():
                    collecting.add_done_callback(lambda _: self._incidents.add(id, evidence))
                await self._recover(action, evidence)

    async def _recover(self, action: Recover, evidence: Json) -> None:
        attempt = action.attempt
        prober = self._targets[attempt.target].prober
        try:
            self._incidents.open(action, self.control.unit, prober)
            self._incidents.add(attempt.id, evidence)
        except Exception:
            log.exception("a bug in probed spoiled the evidence of incident %s", attempt.id)
        await self._box.store.record(attempt)  # first, so that no crash can refill the budget
        acted = Acted()
        try:
            if attempt.method is Method.UNLOAD:
                await prober.unload(attempt.model)
            elif action.escalator:
                await self._box.escalate(self._targets[action.escalator].prober.target)
            else:
                await self.control.restart(attempt.invocation)
        except RecoveryError as error:
            acted = Acted(error.outcome, error.detail)
        except Fault as fault:
            acted = Acted(Outcome.FAILED, fault.detail)
        await self.observe(fresh=True)
        if acted.outcome is not Outcome.DENIED:
            prober.failures.clear()  # they were another process's
        self.send(acted)

    async def _record(self, record: Record) -> None:
        """The ledger's line and the incident's outcome reach the disk together."""
        attempt = record.attempt
        writes = [self._box.store.record(attempt)]
        if record.detail:
            took_s = time.monotonic() - attempt.began
            writes.append(self._incidents.close(attempt, record.detail, took_s))
        await asyncio.gather(*writes)

    def _remember(self, before: Unit, event: Event) -> None:
        """Store what a later probed could not see for itself."""
        store, unit = self._box.store, self.unit
        if unit.stopped_invocation != before.stopped_invocation:
            store.put(_STOP, unit.key, {"invocation": unit.stopped_invocation})
        names = [event.target] if isinstance(event, RoundEnded) else []
        for name in unit.members if unit.epoch != before.epoch else names:
            if (
                name in before.members
                and unit.members[name].passed_in != before.members[name].passed_in
            ):
                store.put(
                    _PASSED, f"{unit.key}/{name}", {"invocation": unit.members[name].passed_in}
                )

    def _queue(self) -> str | None:
        return restraint.queue(self.unit, self._box.units(), time.monotonic())

    def _declared_turn(self, due_at: float) -> str | None:
        now = time.monotonic()
        for name, access in self._targets.items():
            if access.leases.count(now, due_at):
                return f"a user's turn is open on {name}"
            if any(_began_by(each.served_s, due_at) for each in access.proxied()):
                return f"a user's reply is streaming through the proxy of {name}"
        return None

    def _unseen_turn(self, due_at: float) -> str | None:
        """A request through the proxy with no output to show, to an engine that still answers."""
        for name, access in self._targets.items():
            waits = any(_began_by(each.unseen_s, due_at) for each in access.proxied())
            if waits and access.prober.answers(self.unit.members[name].tracks):
                return f"a user awaits a reply through the proxy of {name}"
        return None

    async def _with_turn(self, answer: Checked, trust_indirect: bool) -> Checked:
        """Add a user's turn, declared or seen, that was under way when the restart fell due."""
        if self.unit.status.phase is Phase.CRASHED:
            return replace(answer, turn=self._declared_turn(answer.due_at))
        probers = {self._targets[name].prober: m.tracks for name, m in self.unit.members.items()}
        with suppress(TimeoutError):
            async with asyncio.timeout(QUIET_WAIT_S):
                for prober in probers:
                    async with prober.in_round:
                        pass
        trusted = {Signs.COUNTERS, Signs.INDIRECT} if trust_indirect else {Signs.COUNTERS}
        seen = await asyncio.gather(*(prober.turn(models) for prober, models in probers.items()))
        for prober, activity in zip(probers, seen, strict=True):
            earlier = prober.progress.earlier_turn(answer.due_at, activity)
            if (
                activity.signs in trusted
                and earlier is not False
                and (answer.indistinct or not answer.turn)
            ):
                turn = f"a user's turn is running: {activity}"
                answer = replace(answer, turn=turn, indistinct=earlier is None)
        if not answer.turn and (unseen := self._unseen_turn(answer.due_at)):
            answer = replace(answer, turn=unseen, indistinct=True)
        declared = self._declared_turn(answer.due_at)
        return replace(answer, turn=declared, indistinct=False) if declared else answer

    def _probe_all(self) -> None:
        for access in self._targets.values():
            access.rounds.now()

    def _keep_slot(self) -> None:
        if self._no_check.is_set():
            needed = bool(self._targets) and restraint.needs_fleet_slot(self.unit, time.monotonic())
            self._box.slots.keep(self.unit.key, needed=needed)


def _began_by(age_s: float | None, moment: float) -> bool:
    """The age is as old as the proxy's last message, so that much is allowed for."""
    return age_s is not None and time.monotonic() - age_s - NEWS_AGE_S <= moment
