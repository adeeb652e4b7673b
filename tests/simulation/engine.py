"""Slots and a queue. Work is read off the clock, so a long reply costs one timer."""

import asyncio
import time
from dataclasses import dataclass, field

from tests.simulation.scenario import SHORT_S

TOKENS_PER_S = 20
QUEUE_MAX = 4


@dataclass(eq=False)
class Job:
    model: str
    needs_s: float
    connection: int | None = None  # a user's; None for probed's own
    streams: bool = False
    target: str = ""  # that sent probed's own
    load_s: float = 0
    arrived: float = field(default_factory=lambda: time.monotonic())
    began: float | None = None
    timer: asyncio.TimerHandle | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    served: bool = False


class Engine:
    """`models` hears of each job, and says how long its model takes to load."""

    def __init__(self, slots, models):
        self.running, self.queue = [], []
        self.stuck_at = None
        self.starved = False  # stuck only for want of a processor
        self._slots, self._models = slots, models
        self._worked_s, self._booked_at = 0.0, time.monotonic()
        self._crowded_at = self._blocked_at = self._connected_at = self._waited_s = 0.0

    @property
    def full(self):
        return len(self.queue) >= QUEUE_MAX

    @property
    def user_jobs(self):
        return [job for job in self.running + self.queue if job.connection is not None]

    def worked_s(self):
        self._book()
        return self._worked_s

    def waited_s(self):
        """For a processor."""
        self._book()
        return self._waited_s

    def connected_at(self):
        """When a user last had a request in it."""
        self._book()
        return self._connected_at

    def crowded_at(self):
        """When users last held every slot and were being served, or filled the queue."""
        self._book()
        return self._crowded_at

    def blocked_at(self):
        """The same, but only where a place in the queue did not soon lead to a slot."""
        self._book()
        return self._blocked_at

    def tokens(self, job):
        if job.began is None:
            return 0
        return int(((self.stuck_at or time.monotonic()) - job.began) * TOKENS_PER_S)

    async def serve(self, job):
        """Whether the job was finished. To cancel this is to hang up."""
        self._book()
        self.queue.append(job)
        self._fill_slots()
        try:
            await job.ended.wait()
        finally:
            self._end(job)
        return job.served

    def stick(self):
        self._book()
        self.stuck_at = self.stuck_at or time.monotonic()
        for job in self.running:
            job.timer.cancel()

    def resume(self):
        self._book()
        lost_s, self.stuck_at, self.starved = time.monotonic() - self.stuck_at, None, False
        for job in self.running:
            job.began += lost_s
            self._set_timer(job)
        self._fill_slots()

    def kill(self):
        self.stick()
        for job in self.running + self.queue:
            self._end(job)

    def _fill_slots(self):
        while self.queue and len(self.running) < self._slots and not self.stuck_at:
            job = self.queue.pop(0)
            job.load_s = self._models.job_began(job)
            job.began = time.monotonic() + job.load_s
            self._set_timer(job)
            self.running.append(job)

    def _set_timer(self, job):
        left_s = job.began + job.needs_s - time.monotonic()
        job.timer = asyncio.get_running_loop().call_later(left_s, self._end, job, True)

    def _end(self, job, served=False):
        if job.ended.is_set():
            return
        self._book()
        self._models.job_ended(job)
        (self.running if job.timer else self.queue).remove(job)
        if job.timer:
            job.timer.cancel()
        job.served = served
        job.ended.set()
        self._fill_slots()

    def _book(self):
        now = time.monotonic()
        working = self.running and not self.stuck_at
        if working:
            self._worked_s += now - self._booked_at
        if self.starved and (self.running or self.queue):
            self._waited_s += now - self._booked_at
        if self.user_jobs:
            self._connected_at = now
        users = sum(job.connection is not None for job in self.running)
        if self.full or (working and users == self._slots):
            self._crowded_at = now
            if self.full or any(job.needs_s > SHORT_S for job in self.user_jobs):
                self._blocked_at = now
        self._booked_at = now
