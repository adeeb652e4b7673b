"""The probe schedule. The only module that knows APScheduler.

APScheduler runs on the wall clock, which can step. So each job's next run is also kept on the
monotonic clock, which wins: no job runs before that time, and after a step, or when
a job is late, those whose two times differ are realigned.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from typing import NamedTuple

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.base import BaseTrigger

from probed.recovery.planning import HURRY_GAP_S
from probed.tasks import Tasks
from probed.text import duration

log = logging.getLogger(__name__)

CLOCK_CHECK_S = 1.0
CLOCK_STEP_MIN_S = 0.5
ABSENCE_MIN_S = 5.0  # a shorter stall is no gap in watching
OVERDUE_S = 30.0  # a job this late means that the scheduler is stuck


class _Every(BaseTrigger):  # type: ignore[misc]
    """Unlike IntervalTrigger, it does not list each run it missed, which takes seconds for days."""

    def __init__(self, interval_s: float) -> None:
        self.interval = timedelta(seconds=interval_s)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        previous = previous_fire_time or now
        return previous + self.interval * (max((now - previous) // self.interval, 0) + 1)


@dataclass(slots=True)
class _Job:
    run: Callable[[], None]
    interval_s: float
    due: float


class Schedule:
    def __init__(self, on_wake: Callable[[], None]) -> None:
        """`on_wake` is called when the machine has resumed from suspend."""
        self._on_wake = on_wake
        self._jobs: dict[str, _Job] = {}
        self._clock_task: asyncio.Task[None] | None = None
        self._check_due = inf
        self._frozen_s = 0.0
        self._absences, self._ran_at = 0, inf
        logging.getLogger("apscheduler").setLevel(logging.ERROR)
        self._scheduler = AsyncIOScheduler(
            timezone=UTC,  # it raises on a POSIX TZ such as UTC+3
            executors={"default": DebugExecutor()},  # calls in the loop; jobs only start a task
            job_defaults={"misfire_grace_time": None, "coalesce": True},  # run late, and once
        )

    def start(self) -> None:
        self._scheduler.start()
        self._clock_task = asyncio.create_task(self._watch_the_clock())

    def stop(self) -> None:
        if self._clock_task:
            self._clock_task.cancel()
            self._scheduler.shutdown(wait=False)

    def add(self, name: str, run: Callable[[], None], interval_s: float, first_s: float) -> None:
        job = self._jobs[name] = _Job(run, interval_s, time.monotonic() + first_s)
        self._scheduler.add_job(
            _fire,
            _Every(interval_s),
            args=[job],
            id=name,
            next_run_time=_wall(first_s),
            replace_existing=True,
        )

    def remove(self, name: str) -> None:
        del self._jobs[name]
        self._scheduler.remove_job(name)

    def move(self, name: str, delay_s: float) -> None:
        """Run a job next after `delay_s`, and at its interval from then on."""
        self._jobs[name].due = time.monotonic() + delay_s
        self._scheduler.modify_job(name, next_run_time=_wall(delay_s))

    def due_in_s(self, name: str) -> float:
        return max(self._jobs[name].due - time.monotonic(), 0)

    def on_time(self) -> bool:
        return self._late_s() < OVERDUE_S

    def frozen_s(self) -> float:
        """For how long in all probed could not run: stopped, swapped out or blocked."""
        return self._frozen_s + max(time.monotonic() - self._check_due, 0)

    def absences(self) -> int:
        """How often probed has been frozen, or the machine suspended, for more than a moment."""
        if self._clock_task:
            now = time.monotonic() + _offsets()[1]
            self._absences += now - self._ran_at > ABSENCE_MIN_S
            self._ran_at = now
        return self._absences

    def _late_s(self) -> float:
        return time.monotonic() - min((job.due for job in self._jobs.values()), default=inf)

    async def _watch_the_clock(self) -> None:
        wall, slept = _offsets()
        while True:
            self._frozen_s, self._check_due = self.frozen_s(), time.monotonic() + CLOCK_CHECK_S
            self.absences()
            await asyncio.sleep(CLOCK_CHECK_S)
            (wall_was, slept_was), (wall, slept) = (wall, slept), _offsets()
            if abs(wall - wall_was) >= CLOCK_STEP_MIN_S or self._late_s() > 0:
                self._realign(wall)
            if slept - slept_was >= CLOCK_STEP_MIN_S:
                log.info("resumed after %s of suspend; probing now", duration(slept - slept_was))
                self._on_wake()
            elif abs(wall - wall_was) >= CLOCK_STEP_MIN_S:
                way = "forward" if wall > wall_was else "back"
                log.info("the clock stepped %s %s", way, duration(abs(wall - wall_was)))

    def _realign(self, wall_offset: float) -> None:
        """Check every job, since a step may have come and gone between two checks of the clock."""
        for entry in self._scheduler.get_jobs():
            due = self._jobs[entry.id].due + wall_offset
            if abs(entry.next_run_time.timestamp() - due) >= CLOCK_STEP_MIN_S:
                entry.modify(next_run_time=datetime.fromtimestamp(due, UTC))
        self._scheduler.wakeup()  # its timer, too, may have been set by the wrong clock


class NextRound(NamedTuple):
    """The seconds until a target wants its next round."""

    plain_s: float
    extra_s: float = inf  # for users who wait in the proxy


class Rounds:
    """One target's rounds, never two at once.

    A round that is brought forward is an extra one, and so are those that follow it up. They leave
    the plain schedule as it is, so that its rounds stay a fair sample of how the server is.
    """

    def __init__(
        self, name: str, schedule: Schedule, round: Callable[[bool], Awaitable[NextRound]]
    ) -> None:
        """`round` takes whether it is urgent."""
        self.extra = False  # of the round in flight
        self._name, self._schedule, self._round = name, schedule, round
        self._interval_s: float | None = None  # None: not on the schedule
        self._tasks = Tasks()
        self._again = self._urgent = False
        self._due = False  # the plain schedule has asked for a round, and none has ended since
        self._extra: asyncio.TimerHandle | None = None
        self._hurried_at = -inf
        self._hurry: asyncio.TimerHandle | None = None

    def start(self, interval_s: float, first_s: float) -> None:
        self._interval_s = interval_s
        self._schedule.add(self._name, self._fall_due, interval_s, first_s)

    def now(self, *, urgent: bool = False) -> None:
        """Run a round now, or straight after the one in flight, which may be out of date."""
        self._urgent |= urgent
        self._again = bool(self._tasks)
        self._begin()

    def hurry(self) -> None:
        """Run an urgent round as soon as the rate limit allows."""
        if self._hurry is None:
            wait_s = self._hurried_at + HURRY_GAP_S - time.monotonic()
            self._hurry = asyncio.get_running_loop().call_later(max(wait_s, 0), self._hurried)

    def within(self, delay_s: float) -> None:
        """Have a round begin by then, unless one is in flight."""
        if not self._tasks:
            self._extra_within(delay_s)

    def absences(self) -> int:
        """It goes up whenever no round could run for a while."""
        return self._schedule.absences()

    def abandon(self) -> None:
        """Drop the round in flight."""
        self._tasks.cancel()

    def stop(self) -> None:
        if self._interval_s is not None:
            self._interval_s = None
            self._schedule.remove(self._name)
        self.abandon()

    async def stopped(self) -> None:
        await self._tasks.wait()

    def _fall_due(self) -> None:
        self._due = True
        self._begin()

    def _hurried(self) -> None:
        self._hurry, self._hurried_at = None, time.monotonic()
        self.now(urgent=True)

    def _extra_within(self, delay_s: float) -> None:
        loop = asyncio.get_running_loop()
        sooner = self._extra is None or loop.time() + delay_s < self._extra.when()
        if sooner and self._interval_s and delay_s < self._schedule.due_in_s(self._name):
            self._cancel_extra()
            self._extra = loop.call_later(delay_s, self.now)

    def _cancel_extra(self) -> None:
        if self._extra:
            self._extra.cancel()
            self._extra = None

    def _begin(self) -> None:
        if self._interval_s is not None and not self._tasks:
            self._cancel_extra()
            self._tasks.start(self._run()).add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if self._again:
            self._begin()

    async def _run(self) -> None:
        urgent, self._urgent, self._again = self._urgent, False, False
        self.extra = not self._due
        wanted = await self._round(urgent)
        due, self._due = self._due, False
        if due and self._interval_s and wanted.plain_s < self._interval_s:
            self._schedule.move(self._name, wanted.plain_s)
        self._extra_within(wanted.extra_s if due else min(wanted))


def _fire(job: _Job) -> None:
    late_s = time.monotonic() - job.due
    if late_s > -CLOCK_STEP_MIN_S:
        job.due += job.interval_s * (max(late_s // job.interval_s, 0) + 1)
        job.run()


def _wall(delay_s: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=delay_s)


def _offsets() -> tuple[float, float]:
    """How far the wall clock, and the clock that counts suspend, are ahead of the monotonic one."""
    now = time.monotonic()
    boot_clock = getattr(time, "CLOCK_BOOTTIME", None)  # Linux only
    return time.time() - now, 0 if boot_clock is None else time.clock_gettime(boot_clock) - now
