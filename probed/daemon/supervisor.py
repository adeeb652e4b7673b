"""One unit's loop: step its state machine, and carry out the actions that come out.

An event is stepped at once. Its actions go into an inbox, which one task works through in order.
The supervisor never talks to a model server. What it needs from one, it requests from the target.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, TypeVar

from probed.activity.usage import Usage, open_turn
from probed.config import Target
from probed.control.errors import RecoveryError
from probed.control.kinds import Control
from probed.daemon import stored
from probed.daemon.report.incidents import Incidents, ProbeEvidence, collect_from_host
from probed.fleet import FleetGate
from probed.model import Json
from probed.model.units import Hold, Incident, Method, Outcome, Phase, Policy, UnitStatus
from probed.recovery import holds
from probed.recovery.events import (
    Acted,
    Action,
    Check,
    Checked,
    Event,
    Inherited,
    Joined,
    Left,
    Prepare,
    Prepared,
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

ROUNDS_WAIT_S = 2.0  # for probes in flight, whose work would pass for a user's turn
EVIDENCE_WAIT_S = 1.0

T = TypeVar("T")


class TargetRequest(Generic[T]):
    """Something that a supervisor asks of a target, which answers with a T."""


class ProbeNow(TargetRequest[None]):
    pass


class FinishRound(TargetRequest[None]):
    """Answered once no probe is in flight."""


@dataclass(frozen=True)
class MeasureUsage(TargetRequest[Usage]):
    models: Collection[str]
    due_at: float | None  # if given, also sample the server for turns that began by then


@dataclass(frozen=True)
class CollectEvidence(TargetRequest[ProbeEvidence]):
    model: str


@dataclass(frozen=True)
class Unload(TargetRequest[Acted]):
    model: str


@dataclass(frozen=True, slots=True)
class _Member:
    target: Target
    answer: Callable[[TargetRequest[Any]], Awaitable[Any]]

    def ask(self, request: TargetRequest[T]) -> Awaitable[T]:
        return self.answer(request)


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


class FleetSlots:
    """The fleet's restart slots that this box holds."""

    def __init__(self, fleet: FleetGate | None) -> None:
        self._fleet = fleet
        self._held: set[str] = set()  # or asked for; by the unit's key
        self._lock = asyncio.Lock()  # keeps a release from overtaking the next acquire
        self._tasks = Tasks()

    async def acquire(self, key: str, *, serves_nobody: bool) -> str | None:
        """Returns why no slot could be had, or None."""
        self._held.add(key)
        return await self._acquire(key, serves_nobody=serves_nobody)

    def keep(self, key: str, *, needed: bool) -> None:
        """Give back a slot that is no longer needed, or take up one that an earlier probed held."""
        if needed != (key in self._held):
            self._held ^= {key}
            self._tasks.start(self._acquire(key) if needed else self._release(key))

    async def close(self) -> None:
        await self._tasks.wait()
        if self._fleet:
            await self._fleet.close()

    async def _acquire(self, key: str, *, serves_nobody: bool = True) -> str | None:
        if self._fleet is None:
            return None
        async with self._lock:
            refusal = await self._fleet.acquire(key, serves_nobody=serves_nobody)
        if refusal:
            self._held.discard(key)
        return refusal

    async def _release(self, key: str) -> None:
        async with self._lock:
            if self._fleet:
                await self._fleet.release(key)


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
            stopped_run=stored.stopped_run(box.store, control.key),
        )
        self._box = box
        self._members: dict[str, _Member] = {}
        self._incidents = Incidents(box.store)
        self._inbox: deque[Check | Record] = deque()  # one check, and a record for each attempt
        self._worker: asyncio.Task[None] | None = None
        self._tasks = Tasks()
        self._no_check = asyncio.Event()  # set while none is in the inbox or under way
        self._no_check.set()
        self._status_lock = asyncio.Lock()
        self._reads_begun = self._last_fresh_read = 0
        self._last_status: UnitStatus | None = None
        self.inherit(control.key)

    @property
    def idle(self) -> bool:
        return not (self._members or self._tasks)

    @property
    def observed(self) -> bool:
        """Whether the unit's status has been read at least once."""
        return self._last_status is not None

    @property
    def incident(self) -> Incident | None:
        """The latest."""
        return self._incidents.latest

    def add_evidence(self, evidence: Json) -> None:
        """Add to the latest incident."""
        if evidence and self.incident:
            self._incidents.add(self.incident.id, evidence)

    # Events.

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
        if isinstance(event, RoundEnded | UnitSeen | Acted):
            names = [event.target] if isinstance(event, RoundEnded) else self.unit.members
            stored.save_runs(self._box.store, before, self.unit, names)
        self._keep_slot()
        incident = self._incidents.latest
        transition = Transition(self.control, before, event, self.unit, actions, now, incident)
        asyncio.get_running_loop().call_soon(self._box.report, transition)
        return actions

    def inherit(self, key: str) -> None:
        """Take on the attempts that the ledger holds under `key`."""
        if attempts := self._box.store.attempts(key):
            self.send(Inherited(tuple(attempts)))
            self._tasks.start(self._incidents.catch_up(attempts))

    def join(
        self, target: Target, policy: Policy, answer: Callable[[TargetRequest[Any]], Awaitable[Any]]
    ) -> None:
        self._members[target.name] = _Member(target, answer)
        passed_run = stored.passed_run(self._box.store, self.unit.key, target.name)
        self.send(Joined(target.name, policy, passed_run))

    def leave(self, name: str) -> None:
        if self._members.pop(name, None):
            self.send(Left(name))

    async def observe(self, *, fresh: bool) -> None:
        """Read the unit's status. One read at a time, so that no answer overtakes a newer one."""
        asked_after = self._reads_begun
        async with self._status_lock:
            if self._last_fresh_read > asked_after:
                return  # a read that began after this call has answered it
            self._reads_begun += 1
            targets = (member.target for member in self._members.values())
            status = await self.control.status(targets, fresh=fresh)
            if fresh:
                self._last_fresh_read = self._reads_begun
            if status != self._last_status:
                self._last_status = status
                self.send(UnitSeen(status))

    def turn_ended(self) -> None:
        """If a restart was waiting for that turn alone, let it follow at once."""
        if self.unit.waiting and self.unit.waiting.hold is Hold.TURN:
            self._tasks.start(self._probe_unless_in_use())

    async def settled(self) -> None:
        """Return once no restart is being checked or carried out."""
        while not self._no_check.is_set():
            await self._no_check.wait()

    async def close(self, wait_s: float) -> None:
        """Give a restart that has begun time to end, or a script may stop and never start."""
        if self._worker and (self.unit.acting or self._no_check.is_set()):
            await asyncio.wait([self._worker], timeout=wait_s)
        if self._worker:
            self._worker.cancel()
        await self._tasks.wait(EVIDENCE_WAIT_S)

    # Actions.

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
                    await self._probe_all()
        self._worker = None

    async def _check(self, check: Check) -> None:
        slots, unused = self._box.slots, holds.serves_nobody(self.unit)
        queue = self._queue() or await slots.acquire(self.unit.key, serves_nobody=unused)
        usage = await self._sampled_usage(check) if check.wait_for_turns and not queue else {}
        for action in self.send(Checked(check, queue, usage)):
            if isinstance(action, Prepare):
                await self._prepare(check)

    async def _prepare(self, check: Check) -> None:
        evidence: Json = {}
        collecting = self._tasks.start(collect_from_host(self.control, evidence))
        await asyncio.wait([collecting], timeout=EVIDENCE_WAIT_S)
        # The unit may have been stopped meanwhile, or another unit restarted.
        await self.observe(fresh=True)
        usage, id = await self._reported_usage(), self._incidents.next_id()
        for action in self.send(Prepared(check, self._queue(), usage, id)):
            if isinstance(action, Recover):
                if not collecting.done():
                    collecting.add_done_callback(lambda _: self._incidents.add(id, evidence))
                await self._recover(action, evidence)

    async def _recover(self, action: Recover, host_evidence: Json) -> None:
        attempt = action.attempt
        member = self._members[action.escalator or attempt.target]
        self._box.store.save_attempt(attempt)  # or a crash could leave an incident that never ends
        try:
            self._incidents.open(action, self.control.unit)
            request = CollectEvidence(attempt.model)
            self._incidents.add_probes(await self._members[attempt.target].ask(request))
            self._incidents.add(attempt.id, host_evidence)
        except Exception:
            log.exception("a bug in probed spoiled the evidence of incident %s", attempt.id)
        await self._box.store.flush()  # first, so that no crash can refill the budget
        acted = Acted()
        try:
            if attempt.method is Method.UNLOAD:
                acted = await member.ask(Unload(attempt.model))
            elif attempt.method is Method.ESCALATE:
                await self._box.escalate(member.target)
            else:
                await self.control.restart(attempt.invocation)
        except RecoveryError as error:
            acted = Acted(error.outcome, error.detail)
        await self.observe(fresh=True)
        self.send(acted)

    async def _record(self, record: Record) -> None:
        """Write the ledger's line and the incident's outcome, so that they reach disk together."""
        attempt = record.attempt
        writes = [self._box.store.record(attempt)]
        if record.detail:
            took_s = time.monotonic() - attempt.began
            writes.append(self._incidents.close(attempt, record.detail, took_s))
        await asyncio.gather(*writes)

    # Users, and other units.

    async def _sampled_usage(self, check: Check) -> dict[str, Usage]:
        """Who is using each target, with samples of its server. It takes a second or more."""
        if self.unit.status.phase is Phase.CRASHED:
            return await self._reported_usage()
        with suppress(TimeoutError):
            async with asyncio.timeout(ROUNDS_WAIT_S):
                for member in list(self._members.values()):
                    await member.ask(FinishRound())
        asked = {name: self._measure(name, check.due_at) for name in self._members}
        return dict(zip(asked, await asyncio.gather(*asked.values()), strict=True))

    async def _reported_usage(self) -> dict[str, Usage]:
        """Who is using each target, by its leases and its proxy. Targets answer this at once."""
        return {name: await self._measure(name, None) for name in self._members}

    def _measure(self, name: str, due_at: float | None) -> Awaitable[Usage]:
        return self._members[name].ask(MeasureUsage(self.unit.members[name].models, due_at))

    async def _probe_unless_in_use(self) -> None:
        if not open_turn(await self._reported_usage(), self.unit.turn_since or inf):
            await self._probe_all()

    async def _probe_all(self) -> None:
        for member in self._members.values():
            await member.ask(ProbeNow())

    def _queue(self) -> str | None:
        return holds.queue_on_box(self.unit, self._box.units(), time.monotonic())

    def _keep_slot(self) -> None:
        if self._no_check.is_set():
            needed = bool(self._members) and holds.needs_fleet_slot(self.unit, time.monotonic())
            self._box.slots.keep(self.unit.key, needed=needed)
