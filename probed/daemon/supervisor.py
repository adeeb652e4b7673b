"""One unit: feeds its state machine, and carries out what that asks for."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from probed.daemon import story
from probed.daemon.gate import Gate
from probed.daemon.handles import Handle
from probed.daemon.incidents import Incidents, collect_from_host
from probed.model import Fault, Hold, Incident, Json, Method, Outcome, Phase
from probed.probe.examiner import Start
from probed.recovery import Policy, Unit, restraint, step
from probed.recovery.events import (
    Acted,
    Check,
    Checked,
    Event,
    Joined,
    Left,
    Probed,
    Record,
    Recover,
    UnitSeen,
)
from probed.store import Store
from probed.systemd.errors import RecoveryError

log = logging.getLogger(__name__)

QUIET_WAIT_S = 2.0  # for probes in flight, whose work would pass for a user's turn
EVIDENCE_WAIT_S = 1.0


class Tenant(Protocol):
    """A target, as the supervisor of its unit needs it."""

    def refresh(self) -> None:
        """Its state may have changed."""

    def probe_now(self) -> None: ...

    async def quiet(self) -> None:
        """Return once no probe of it is in flight."""

    def declared_turn(self) -> str | None: ...

    async def observed_turn(self, trust_indirect: bool) -> str | None: ...

    async def unload(self, model: str) -> None: ...

    def incident(self, action: Recover) -> Incident: ...

    def restarted(self, incident: Incident) -> None: ...


class Supervisor:
    def __init__(self, handle: Handle, store: Store, gate: Gate) -> None:
        self.handle = handle
        self.unit = Unit(
            key=handle.key,
            name=handle.name,
            attempts=tuple(
                a for a in store.attempts(handle.key) if a.outcome is not Outcome.DENIED
            ),
            amnesia_since=store.ledger_lost_at,
        )
        self._tenants: dict[str, Tenant] = {}
        self._store, self._gate = store, gate
        self._incidents = Incidents(store)
        self._work: asyncio.Task[None] | None = None  # a check, and the restart that follows it
        self._chores: set[asyncio.Task[None]] = set()
        self._asked = self._answered = 0
        if self.unit.attempts:
            self._chore(self._incidents.catch_up(self.unit.attempts))

    @property
    def idle(self) -> bool:
        return not (self._tenants or self._work or self._chores)

    @property
    def observed(self) -> bool:
        return self._answered > 0

    @property
    def start(self) -> Start:
        """The server's current start, and whether probed caused it."""
        if invocation := self.unit.status.invocation:
            return Start(invocation, any(a.successor == invocation for a in self.unit.attempts))
        return Start("", self.unit.futile > 0)

    @property
    def _label(self) -> str:
        return self.handle.unit or next(iter(self._tenants), "another server")

    def join(self, name: str, tenant: Tenant, policy: Policy) -> None:
        self._tenants[name] = tenant
        self.apply(Joined(name, policy))

    def leave(self, name: str) -> None:
        if self._tenants.pop(name, None):
            self.apply(Left(name))

    def turn_ended(self) -> None:
        """A restart that waited for the last open turn follows at once."""
        waiting = self.unit.waiting
        if waiting and waiting.hold is Hold.TURN and not self._declared_turn():
            self._probe_all()

    async def settled(self) -> None:
        """Return once no restart is being weighed or carried out."""
        while self._work:
            await asyncio.wait([self._work])

    async def observe(self, *, fresh: bool) -> None:
        self._asked = number = self._asked + 1
        status = await self.handle.status(fresh=fresh)
        # Answers may overtake each other, and an older one would look like yet another start.
        if number > self._answered:
            self._answered = number
            if status != self.unit.status:
                story.reach_changed(self.handle, self.unit.status, status)
                self.apply(UnitSeen(status))

    def apply(self, event: Event) -> Recover | None:
        """Take one step. An attempt to carry out is returned; other actions are seen to here."""
        before, now = self.unit, time.monotonic()
        self.unit, actions = step(before, event, now)
        for action in actions:
            if isinstance(action, Record):
                self._record(action, now)
            elif isinstance(action, Check) and self._work is None:
                self._work = asyncio.create_task(self._pursue(action))
        self._give_back()
        if isinstance(event, Probed | Joined) and self.unit.attempts is before.attempts:
            if tenant := self._tenants.get(event.target):
                tenant.refresh()
        elif not isinstance(event, Left):
            for tenant in self._tenants.values():
                tenant.refresh()
        return next((action for action in actions if isinstance(action, Recover)), None)

    async def close(self, wait_s: float) -> None:
        """A restart that has begun gets time to end, lest a script stop between stop and start."""
        if self._work and self.unit.acting:
            await asyncio.wait([self._work], timeout=wait_s)
        if self._work:
            self._work.cancel()
        if pending := {*self._chores, *filter(None, [self._work])}:
            await asyncio.wait(pending, timeout=EVIDENCE_WAIT_S)

    async def _pursue(self, check: Check) -> None:
        try:
            await self._check_and_act(check)
        except Exception:
            log.exception("%s: a bug in probed interrupted its recovery", check.target)
            if self.unit.acting:
                self.apply(Acted(Outcome.FAILED, "a bug in probed interrupted it"))
        finally:
            self._work = None
        self._give_back()
        if self.unit.pending:
            self._probe_all()

    def _probe_all(self) -> None:
        for tenant in self._tenants.values():
            tenant.probe_now()

    async def _check_and_act(self, check: Check) -> None:
        queue = await self._gate.enter(self.unit.key, self._label)
        turn = None
        if check.mind_turns and not queue:
            turn = self._declared_turn() or await self._observed_turn(check.trust_indirect)
        if queue or turn:
            self.apply(Checked(check.target, check.epoch, turn=turn, queue=queue))
            return

        evidence: Json = {}
        collecting = self._chore(collect_from_host(self.handle, evidence))
        await asyncio.wait([collecting], timeout=EVIDENCE_WAIT_S)
        # The unit may have been stopped meanwhile, or a turn begun.
        await self.observe(fresh=True)
        attempt_id = self._incidents.next_id()
        if action := self.apply(
            Checked(check.target, check.epoch, attempt_id, self._declared_turn())
        ):
            if not collecting.done():
                collecting.add_done_callback(lambda _: self._incidents.add(attempt_id, evidence))
            await self._act(action, evidence)

    async def _act(self, action: Recover, evidence: Json) -> None:
        attempt = action.attempt
        tenant = self._tenants[attempt.target]
        incident = tenant.incident(action)
        incident = self._incidents.open(replace(incident, evidence=incident.evidence | evidence))
        await self._store.record(attempt)  # first, so that no crash can refill the budget
        acted = Acted()
        try:
            if attempt.method is Method.UNLOAD:
                await tenant.unload(attempt.model)
            else:
                await self.handle.restart(attempt.invocation)
        except RecoveryError as error:
            acted = Acted(error.outcome, error.detail)
        except Fault as fault:
            acted = Acted(Outcome.FAILED, fault.detail)
        await self.observe(fresh=True)
        if acted.outcome in {Outcome.PENDING, Outcome.FAILED}:
            tenant.restarted(replace(incident, outcome=acted.outcome, outcome_detail=acted.detail))
        self.apply(acted)

    def _declared_turn(self) -> str | None:
        return next(filter(None, (each.declared_turn() for each in self._tenants.values())), None)

    async def _observed_turn(self, trust_indirect: bool) -> str | None:
        if self.unit.status.phase is Phase.CRASHED:
            return None
        tenants = list(self._tenants.values())
        with suppress(TimeoutError):
            async with asyncio.timeout(QUIET_WAIT_S):
                await asyncio.gather(*(tenant.quiet() for tenant in tenants))
        seen = await asyncio.gather(*(tenant.observed_turn(trust_indirect) for tenant in tenants))
        return next(filter(None, seen), None)

    def _record(self, record: Record, now: float) -> None:
        attempt = record.attempt
        self._chore(self._store.record(attempt))
        if record.detail:
            story.attempt_ended(attempt, self.handle, record.detail, now - attempt.began)
            self._chore(self._incidents.close(attempt, record.detail, now - attempt.began))

    def _give_back(self) -> None:
        if self._work is None:
            fleet = bool(self._tenants) and restraint.needs_fleet_slot(self.unit, time.monotonic())
            self._gate.keep(
                self.unit.key, self._label, box=restraint.is_loading(self.unit), fleet=fleet
            )

    def _chore(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task
