"""The one thread that touches the disk, so that a slow disk never holds up a probe."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from probed.store.disk import Disk, SharedState

WAIT_MAX_S = 10.0  # for any one answer from the disk
JOBS_MAX = 4096
TICK_S = 1.0  # documents and incidents wait this long at most
HISTORY_EVERY_S = 60.0
HISTORY_BATCH = 10_000  # this many samples are written without waiting for that
RETRY_EVERY_S = 15.0

T = TypeVar("T")
log = logging.getLogger(__name__)


class Writer:
    def __init__(self, disk: Disk, memory: SharedState) -> None:
        self._disk = disk
        self._memory = memory
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._written_at = time.monotonic()
        self._running = True
        self.closed = False
        # A daemon thread: one that is stuck on a dead disk must not keep the process alive.
        threading.Thread(target=self._run, name="store", daemon=True).start()

    async def call(self, job: Callable[[], T]) -> T | None:
        """The job's result, or None if the disk gives none in time. The job may yet be done."""
        if self.closed or self._jobs.qsize() >= JOBS_MAX:
            return None
        return await self._submit(job)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self._submit(self._stop)

    async def _submit(self, job: Callable[[], T]) -> T | None:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()  # so that a caller who leaves cancels no write
        self._jobs.put((job, result))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(result), WAIT_MAX_S)
        except TimeoutError:
            self._disk.fail(f"no answer in {WAIT_MAX_S:g}s")
            return None

    def flush(self) -> None:
        """A job. Of many that were queued together, the first does the work."""
        if not self._memory.backlog.empty or self._disk.failure:
            self._disk.write()
            self._written_at = time.monotonic()

    def _stop(self) -> None:
        """The last job."""
        self.flush()
        self._disk.close()
        self._running = False

    def _run(self) -> None:
        while self._running:
            try:
                job, result = self._jobs.get(timeout=TICK_S)
            except queue.Empty:
                self._guarded(self._tick)
            else:
                result.set_result(self._guarded(job))
                if self._running and time.monotonic() - self._written_at > TICK_S:
                    self._guarded(self._tick)  # a stream of reads must not hold writes back

    def _tick(self) -> None:
        self._disk.forget_removed_damage()
        backlog, waited_s = self._memory.backlog, time.monotonic() - self._written_at
        if self._disk.failure:
            due = waited_s >= RETRY_EVERY_S
        else:
            batch_is_full = backlog.sample_count >= HISTORY_BATCH
            due = backlog.urgent or batch_is_full or waited_s >= HISTORY_EVERY_S
        if due:
            self.flush()

    def _guarded(self, job: Callable[[], T]) -> T | None:
        try:
            return job()
        except Exception as error:
            if not self._disk.failure:
                log.exception("a bug in probed's store")
            self._disk.fail(repr(error))
            return None
