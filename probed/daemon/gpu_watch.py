"""Reads the machine's GPUs in the background. Nothing else in the daemon waits for a driver."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from math import inf

from probed.host.gpus import GpuReader
from probed.model.gpus import GpuFault, GpuReading
from probed.notify.gpu_wording import gpu_advice
from probed.notify.rules import CLEAR_AFTER_S
from probed.store import Store
from probed.tasks import Tasks

log = logging.getLogger(__name__)

EVERY_MIN_S, EVERY_MAX_S = 5.0, 30.0  # between those, as often as the most probed target
PAUSE_S = 2.0  # between two readings, however often one is asked for
_ESCALATION, _MISSING = ("gpu", "escalated"), ("gpu", "missing")  # kinds and keys in the store

# Gets the present faults when one is new, and none once all are over. The flag says that this
# probed has sent the alert before, so that the same words are news.
Alerter = Callable[[Collection[GpuFault], bool], None]


class GpuWatch:
    def __init__(self, reader: GpuReader, store: Store, alert: Alerter) -> None:
        self.reading = GpuReading()
        self.read_at = -inf  # when that reading began
        # What was read or logged before this may have been cured.
        self.escalated_at = store.get_moment(*_ESCALATION) or -inf
        self._store = store
        self._reader, self._alert = reader, alert
        reader.missing = store.get(*_MISSING) or {}  # no driver tells of a GPU that it has lost
        self._watched_since = time.monotonic()
        self._every_s = EVERY_MAX_S
        self._wanted = asyncio.Event()
        self._tasks = Tasks()
        self._escalations = 0
        self._running = False
        self._seen_at: dict[str, float] = {}  # each fault that was told of, by its words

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

    def forget_missing(self) -> None:
        """Take it that the GPUs which are no longer listed were removed on purpose."""
        for card in self._reader.missing:
            log.info("GPU %s is no longer expected", card)
        self._reader.missing = {}
        self._store_missing()
        self.read_soon()

    @asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Keep off the devices. No GPU can be reset while a process has it open."""
        self._escalations += 1
        try:
            await self._let_go()
            yield
            self.escalated_at = time.monotonic()
            self._store.put_moment(*_ESCALATION, self.escalated_at)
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

    def _store_missing(self) -> None:
        if self._reader.missing != (self._store.get(*_MISSING) or {}):
            self._store.put(*_MISSING, self._reader.missing)

    def _take(self, reading: GpuReading, began: float) -> None:
        if reading.problem and reading.problem != self.reading.problem:
            log.warning("%s", reading.problem)
        self._store_missing()
        reading = reading.after(self.escalated_at)
        self.reading, self.read_at = reading, began
        # A fault is over only after a quiet spell, so a driver that answers now and then sends
        # one alert. A reading that shows no GPU's state ends none.
        told = self._seen_at
        blind = reading.problem and all(gpu.memory_total_bytes is None for gpu in reading.gpus)
        standing = {words: at for words, at in told.items() if blind or began - at < CLEAR_AFTER_S}
        self._seen_at = standing | {fault.detail: began for fault in reading.faults}
        new = [fault for fault in reading.faults if fault.detail not in told]
        for fault in new:
            log.error("%s; advice: %s", fault.detail, gpu_advice([fault]))
        if told and not self._seen_at:
            log.info("the GPUs show no fault any more")
        # An earlier probed's alert needs that spell too: just after boot, no driver says a thing.
        watched_enough = began - self._watched_since >= CLEAR_AFTER_S
        if new or (watched_enough and not (self._seen_at or blind)):
            self._alert(reading.faults, bool(told))
