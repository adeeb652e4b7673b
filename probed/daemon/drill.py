"""A drill: asks a unit for one restart, and times each step of the usual way to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from probed.daemon.supervisor import Supervisor
from probed.daemon.target import TargetLoop
from probed.model.status import DrillStatus, DrillStep
from probed.model.units import Hold, Incident, Outcome
from probed.notify import Notifier
from probed.recovery.events import DrillWanted
from probed.recovery.holds import drill_refusal
from probed.recovery.view import describe
from probed.text import duration

POLL_S = 0.05
PROBE_EVERY_S = 2.0  # while it waits, since only a round brings a restart about
UNWATCHED_S = 10.0  # then it is called off: nobody expects a restart from a killed command
ALERTS_WAIT_S = 30.0


class _Failed(Exception):
    pass


class Drill:
    def __init__(self, loop: TargetLoop, notifier: Notifier) -> None:
        self._loop, self._notifier = loop, notifier
        self._steps: list[DrillStep] = []
        self._waiting = ""
        self._hold: Hold | None = None
        self._watched_at = time.monotonic()
        self._supervisor = min(loop.units, key=lambda each: bool(self._refusal(each)))
        self._earlier = self._supervisor.incident
        self._called_off = False
        self.running = True

    @property
    def refusal(self) -> str:
        return self._refusal(self._supervisor)

    def watch(self) -> DrillStatus:
        self._watched_at = time.monotonic()
        incident = self._incident
        return DrillStatus(
            unit=self._supervisor.control.name or "",
            running=self.running,
            steps=tuple(self._steps),
            waiting=self._waiting if self.running else "",
            hold=self._hold if self.running else None,
            incident=incident.id if incident else None,
        )

    def call_off(self) -> None:
        """It has no effect once the restart has begun."""
        self._called_off = True
        self._want(False)

    async def run(self) -> None:
        try:
            begun = await self._step("turns", self._wait_for_turns)
            if begun and await self._step("restart", self._restart):
                await self._step("reply", self._reply)
                await self._step("alerts", self._alerts)
        finally:
            self._want(False)
            self.running = False

    async def _step(self, name: str, work: Callable[[], Awaitable[str]]) -> bool:
        began, self._waiting, self._hold = time.monotonic(), "", None
        try:
            ok, detail = True, await work()
        except _Failed as failure:
            ok, detail = False, str(failure)
        self._steps.append(DrillStep(name, ok, time.monotonic() - began, detail))
        return ok

    async def _wait_for_turns(self) -> str:
        supervisor, wait_s = self._supervisor, self._loop.target.turn_wait
        began, probed_at = time.monotonic(), -PROBE_EVERY_S
        self._want(not self._called_off)
        while not self._incident:
            now, held = time.monotonic(), supervisor.unit.waiting
            if held:
                self._waiting, self._hold = held.reason, held.hold
            if why := self._why_called_off(now):
                raise _Failed(f"{why}; nothing was restarted")
            if now - began > wait_s + (0 if self._waiting else self._loop.target.timeout):
                why = self._waiting or "the server has answered no probe"
                raise _Failed(f"{why}, after {duration(now - began)}; nothing was restarted")
            if now - probed_at >= PROBE_EVERY_S:
                probed_at = now
                self._loop.rounds.within(0)
            await asyncio.sleep(POLL_S)
        return f"waited while {self._waiting}" if self._waiting else "no user's request is running"

    def _why_called_off(self, now: float) -> str:
        member = self._supervisor.unit.members.get(self._loop.name)
        if self._called_off or now - self._watched_at > UNWATCHED_S:
            return "the drill was called off"
        if member is None:
            return "the target's config or unit changed meanwhile"
        return self.refusal or ("" if member.drill else "the server was started anew meanwhile")

    async def _restart(self) -> str:
        while self._supervisor.unit.acting:
            await asyncio.sleep(POLL_S)
        await asyncio.sleep(POLL_S)  # for a refusal to reach the incident
        incident = self._incident
        if incident and incident.outcome in {Outcome.DENIED, Outcome.FAILED, Outcome.STOPPED}:
            raise _Failed(incident.outcome_detail)
        return f"restarted {self._supervisor.control.name}"

    async def _reply(self) -> str:
        self._waiting = "the server is starting"
        while (incident := self._incident) and incident.outcome is Outcome.PENDING:
            if self._loop.name not in self._supervisor.unit.members:
                raise _Failed("the target's config or unit changed meanwhile")
            await asyncio.sleep(POLL_S)
        if incident is None or incident.outcome is not Outcome.CURED:
            raise _Failed(incident.outcome_detail if incident else "it needed another restart")
        result = self._loop.prober.models.state(incident.model).result
        return result.detail if result else incident.outcome_detail

    async def _alerts(self) -> str:
        deliveries = await self._notifier.deliveries(ALERTS_WAIT_S)
        if problems := "; ".join(filter(None, deliveries.values())):
            raise _Failed(problems)
        if not deliveries:
            return "none was sent, since `notify` names no receiver of alerts"
        return f"delivered to {', '.join(deliveries)}"

    @property
    def _incident(self) -> Incident | None:
        """The drill's own. A denied incident's id is used again, so they are compared by time."""
        latest, earlier = self._supervisor.incident, self._earlier
        return latest if latest and latest.drill and latest.at != (earlier and earlier.at) else None

    def _refusal(self, supervisor: Supervisor) -> str:
        unit, now = supervisor.unit, time.monotonic()
        return drill_refusal(unit, self._loop.name, now, lambda n: describe(unit, n, now).state)

    def _want(self, wanted: bool) -> None:
        member = self._supervisor.unit.members.get(self._loop.name)
        if member and member.drill != wanted:
            self._supervisor.send(DrillWanted(self._loop.name, wanted))
