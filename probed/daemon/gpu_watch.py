"""Reads the machine's GPUs in the background. Nothing else in the daemon waits for a driver."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from math import inf

from probed.host.gpus import GpuReader
from probed.model.gpus import GpuFault, GpuReading
from probed.notify.gpu_wording import gpu_advice
from probed.notify.rules import CLEAR_AFTER_S
from probed.tasks import Tasks

log = logging.getLogger(__name__)

EVERY_MIN_S, EVERY_MAX_S = 5.0, 30.0  # between those, as often as the most probed target
PAUSE_S = 2.0  # between two readings, however often one is asked for


class GpuWatch:
    def __init__(self, reader: GpuReader, alert: Callable[[Collection[GpuFault]], None]) -> None:
        """`alert` gets the present faults when one is new, and none once they are over."""
        self.reading = GpuReading()
        self.read_at = -inf  # when that reading began
        self.escalated_at = -inf  # what was read before this may have been cured
        self._reader, self._alert = reader, alert
        self._every_s = EVERY_MAX_S
        self._wanted = asyncio.Event()
        self._tasks = Tasks()
        self._escalations = 0
        self._running = False
        self._alerting: dict[str, GpuFault] = {}  # by their words
        self._fault_seen_at = -inf

    def configure(self, intervals_s: Iterable[float]) -> None:
        self._every_s = max(min([EVERY_MAX_S, *intervals_s]), EVERY_MIN_S)

    def start(self) -> None:
        self._running = True
        self._tasks.start(self._keep_reading())

    async def close(self) -> None:
        self._running = False
        await self._let_go()

    def read_soon(self) -> None:
        if self.reading.gpus:
            self._wanted.set()

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Keep off the devices. No GPU can be reset while a process has it open."""
        self._escalations += 1
        try:
            await self._let_go()
            yield
            self.escalated_at = time.monotonic()
        finally:
            self._escalations -= 1
            if self._running and not self._escalations:
                self.start()

    async def _let_go(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        await self._reader.release()

    async def _keep_reading(self) -> None:
        while True:
            began = time.monotonic()
            self._wanted.clear()
            try:
                self._take(await self._reader.read(), began)
            except Exception as error:
                problem = f"a bug in probed spoiled a reading of the GPUs: {type(error).__name__}"
                if problem != self.reading.problem:
                    log.exception("%s", problem)
                self.reading, self.read_at = GpuReading(problem=problem), began
            await asyncio.sleep(PAUSE_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._every_s - PAUSE_S):
                    await self._wanted.wait()

    def _take(self, reading: GpuReading, began: float) -> None:
        if reading.problem and reading.problem != self.reading.problem:
            log.warning("%s", reading.problem)
        # The kernel logs no reset, so a fault that it logged ends with the escalation.
        faults = (f for f in reading.faults if (f.logged_at or inf) > self.escalated_at)
        reading = replace(reading, faults=tuple(faults))
        self.reading, self.read_at = reading, began
        new = {each.detail: each for each in reading.faults if each.detail not in self._alerting}
        for fault in new.values():
            log.error("%s; advice: %s", fault.detail, gpu_advice([fault]))
        # The alert changes only for a fault that it has not told of, and closes after a quiet
        # spell. So a driver that answers only now and then sends one alert.
        if reading.faults:
            self._fault_seen_at = began
        if new:
            self._alerting |= new
            self._alert(reading.faults)
        elif not reading.problem and began - self._fault_seen_at >= CLEAR_AFTER_S:
            if self._alerting:
                log.info("the GPUs show no fault any more")
            self._alerting = {}
            self._alert(())
