"""When one target's rounds run: on schedule or brought forward, and never two at once."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from probed.daemon.schedule import Schedule
from probed.transport import LocalError

log = logging.getLogger(__name__)

HURRY_GAP_S = 5.0  # any user can cause a bad report, so those cannot bring probes any faster

# Takes whether the round is urgent, and gives the seconds until the next one is wanted.
Round = Callable[[bool], Awaitable[float]]


class Pacer:
    def __init__(self, name: str, schedule: Schedule, round: Round, interval_s: float) -> None:
        self.problem = ""  # why the last round gave no verdict, where the fault was probed's
        self._name, self._schedule, self._round = name, schedule, round
        self._interval_s = interval_s
        self._task: asyncio.Task[None] | None = None
        self._again = self._urgent = self._started = False
        self._hurried_at = float("-inf")
        self._hurry: asyncio.TimerHandle | None = None

    @property
    def _in_flight(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, first_s: float) -> None:
        self._started = True
        self._schedule.add(self._name, self._begin, self._interval_s, first_s)

    def now(self, *, urgent: bool = False) -> None:
        """Run a round now, or straight after the one in flight, which may be out of date."""
        self._urgent |= urgent
        self._again = self._in_flight
        self._begin()

    def hurry(self) -> None:
        """Run an urgent round as soon as the rate limit allows."""
        if self._hurry is None:
            wait_s = self._hurried_at + HURRY_GAP_S - time.monotonic()
            self._hurry = asyncio.get_running_loop().call_later(max(wait_s, 0), self._hurried)

    def retime(self, interval_s: float, within_s: float) -> None:
        self._interval_s = interval_s
        self.start(min(self._schedule.due_in_s(self._name), within_s))

    def abandon(self) -> None:
        """Drop the round in flight."""
        if self._task:
            self._task.cancel()

    def stop(self) -> None:
        if self._started:
            self._started = False
            self._schedule.remove(self._name)
        self.abandon()

    async def stopped(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    def _hurried(self) -> None:
        self._hurry, self._hurried_at = None, time.monotonic()
        self.now(urgent=True)

    def _begin(self) -> None:
        if self._started and not self._in_flight:
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if self._again:
            self._begin()

    async def _run(self) -> None:
        urgent, self._urgent, self._again = self._urgent, False, False
        try:
            next_s = await self._round(urgent)
        except LocalError as error:
            self._blame_probed(f"cannot make a probe, through no fault of the server: {error}")
        except Exception as error:
            self._blame_probed(f"a bug in probed spoiled a probe: {type(error).__name__}", error)
        else:
            self.problem = ""
            if next_s < self._interval_s:
                self._schedule.move(self._name, next_s)

    def _blame_probed(self, problem: str, bug: Exception | None = None) -> None:
        if problem != self.problem:
            log.error("%s: %s", self._name, problem, exc_info=bug, extra={"target": self._name})
        self.problem = problem
