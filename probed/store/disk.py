"""Keeps the database in step with memory, on one thread, so that a slow disk never delays a probe.

When the disk fails, probed goes on from memory and retries. When the file is corrupt, what can be
read is copied into a new one. A file of an older format is copied before the first write to it.
Everything but `Writer`'s coroutines blocks.
"""

import asyncio
import fcntl
import logging
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from probed.store.copies import add_copy, expire_copies, unused_name
from probed.store.database import (
    DATABASE_ERRORS,
    FILE_NAME,
    FORMAT,
    Database,
    StoreError,
    check_format,
    is_corruption,
)
from probed.store.ledger import Clock
from probed.store.memory import HELD_INCIDENTS_MAX, Backlog, SharedState
from probed.store.records import incident_row
from probed.text import duration, printable

WAIT_MAX_S = 10.0  # for any one answer from the disk
JOBS_MAX = 4096
TICK_S = 1.0  # documents and incidents wait this long at most
HISTORY_EVERY_S = 60.0
HISTORY_BATCH = 10_000  # a backlog of this many samples is written at once
RETRY_EVERY_S = 15.0
EXPIRE_EVERY_S = 3600

_SQLITE_SIDE_FILES = ("-wal", "-shm", "-journal")

T = TypeVar("T")
log = logging.getLogger(__name__)


class FolderLock:
    """Keeps a second probed out of the state folder.

    The lock is on the folder itself, so it needs no write and ends with the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def claim(self) -> None:
        """Create and lock the folder, unless this very folder is already held."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._descriptor is not None:
            if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return
            self.release()
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StoreError(
                f"{self.path} is in use by another probed; stop that one, "
                "or give this one its own state_dir"
            ) from None
        except OSError:
            pass  # NFS cannot lock a folder, and a store without a lock beats none
        self._descriptor = descriptor

    def sync(self) -> None:
        """Make a rename durable."""
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Disk:
    """Reads and writes the database, and turns failures into `failure` and `damage`."""

    def __init__(
        self, state_dir: Path, memory: SharedState, clock: Clock, retention_s: float
    ) -> None:
        self._retention_s = retention_s
        self.failure: str | None = None  # why writes fail
        self.damage: str | None = None  # shown until the operator removes the corrupt file
        self.ledger_complete: bool | None = None  # whether the first read got all of it
        self._folder = FolderLock(state_dir)
        self._path = state_dir / FILE_NAME
        self._memory = memory
        self._clock = clock
        self._boot_wall = clock.wall() - clock.monotonic()
        self._next_expiry = clock.monotonic()
        self._database: Database | None = None
        self._corruption: Exception | None = None
        self._aside: Path | None = None
        self._copied = False  # so that the retries of a conversion make no further copies

    def claim(self) -> None:
        """Lock the folder. Raises StoreError, with nothing changed, if it must not be used."""
        try:
            self._folder.claim()
            check_format(self._path)
        except StoreError:
            self._folder.release()
            raise
        except DATABASE_ERRORS:
            if _is_absent(self._path):
                self.ledger_complete = True  # there is nothing to lose

    def write(self) -> None:
        """Write the backlog. If that fails, keep it and set `failure`."""
        was_open = self._database is not None
        error = self._try_write()
        if error and (was_open or is_corruption(error)):
            error = self._try_write()  # this reopens the file, or replaces it
        if error:
            self.fail(_reason(error))
        elif self.failure:
            self.failure = None
            log.warning("%s works again, and what was held back is written", self._path)

    def fail(self, reason: str) -> None:
        already_failing = self.failure
        self.failure = printable(
            f"cannot write {self._path}: {reason}; probed works from memory and keeps trying; "
            "check the folder's free space, mount and owner"
        )
        if not already_failing:
            log.error("%s", self.failure)

    def read(self, query: Callable[[Database], Iterable[T]]) -> list[T]:
        """The query's rows, or none if the database cannot be read."""
        try:
            return list(query(self._connect()))
        except (StoreError, *DATABASE_ERRORS) as error:
            self._disconnect(error)
            if not self.failure:
                self.write()
            return []

    def forget_removed_damage(self) -> None:
        if self._aside and not os.path.lexists(self._aside):
            self._aside = self.damage = None

    def close(self) -> None:
        self._disconnect(None)
        self._folder.release()

    def _try_write(self) -> Exception | None:
        memory, batch = self._memory, Backlog()
        try:
            database = self._connect()
            if database.format() < FORMAT and not self._copied:
                self._keep_copy(database)
            with memory.lock:
                batch, memory.backlog = memory.backlog, batch
            expire_before = self._expire_before()
            database.write(batch, expire_before)
        except (StoreError, *DATABASE_ERRORS) as error:
            self._disconnect(error)
            with memory.lock:
                batch.extend(memory.backlog)
                memory.backlog = batch
            return error
        self._copied = False
        if expire_before is not None:
            expire_copies(self._path, expire_before)
        return None

    def _keep_copy(self, database: Database) -> None:
        """Raises StoreError, so that a copy that fails is never taken for a corrupt store."""
        draft = Path(f"{self._path}.new")
        try:
            database.back_up(draft)
            copy = add_copy(self._path, draft, database.format(), self._clock.wall())
        except (OSError, sqlite3.Error) as error:
            with suppress(OSError):
                draft.unlink()
            raise StoreError(
                f"it is from an older probed, and must be copied first ({_reason(error)})"
            ) from None
        self._copied = True
        log.info(
            "kept the older probed's store as %s, so that you can go back; it may hold users' "
            "prompts from servers' logs, so it is deleted in %s (`retention`)",
            copy,
            duration(self._retention_s),
        )
        self._folder.sync()

    def _expire_before(self) -> float | None:
        now = self._clock.monotonic()
        if now < self._next_expiry:
            return None
        self._next_expiry = now + EXPIRE_EVERY_S
        # A wall clock that leaps ahead must not expire everything.
        return min(self._clock.wall(), self._boot_wall + now) - self._retention_s

    def _disconnect(self, error: Exception | None) -> None:
        """Close the file. The next use reopens it, in case it was remounted or replaced."""
        if error and is_corruption(error):
            self._corruption = error
        if self._database:
            self._database.close()
            self._database = None

    def _connect(self) -> Database:
        if self._database:
            return self._database
        self._folder.claim()
        if self._corruption or not self._path.exists():
            self._rebuild()
        check_format(self._path)
        database = self._database = Database(self._path)
        database.check(ledger_only=self.failure is not None)  # retries must stay cheap
        stored = Backlog(documents=dict(database.documents()))
        stored.ledger = {entry.attempt.id: entry for entry in database.entries()}
        self._memory.merge_stored(stored)
        if self.ledger_complete is None:
            self.ledger_complete = True
        return database

    def _rebuild(self) -> None:
        """Replace a corrupt or missing file with what memory and salvage can give."""
        found, whole = _salvage(self._path)
        if self.ledger_complete is None:
            self.ledger_complete = whole
        self._memory.merge_stored(found)
        with self._memory.lock:
            found.ledger = dict(self._memory.ledger.entries)
        aside = _replace_file(self._path, found)
        corruption, self._corruption = self._corruption, None
        if aside:
            self._aside = aside
            self.damage = printable(
                f"{self._path} was corrupt ({corruption}) and is set aside as {aside.name}; "
                "check the disk, then remove that file"
            )
            log.error("%s", self.damage)
        self._folder.sync()


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


def _is_absent(path: Path) -> bool:
    """Whether the file is certainly missing. A folder that cannot be searched may hold it."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _salvage(path: Path) -> tuple[Backlog, bool]:
    """What can still be read from a corrupt file, and whether that includes the whole ledger."""
    found, whole = Backlog(), False
    with suppress(*DATABASE_ERRORS), closing(Database.damaged(path)) as database:
        with suppress(*DATABASE_ERRORS):
            for entry in database.entries():
                found.ledger[entry.attempt.id] = entry
            database.check(ledger_only=True)
            whole = not Path(f"{path}-wal").exists()
        with suppress(*DATABASE_ERRORS):
            found.documents.update(database.documents())
        with suppress(*DATABASE_ERRORS):
            for incident in database.incidents(None, "", HELD_INCIDENTS_MAX):
                found.incidents = {incident.id: incident_row(incident)} | found.incidents
        with suppress(*DATABASE_ERRORS):
            for outage in tables.outages(None, 0) if (tables := database.report_tables()) else ():
                found.add_outage(outage)
    return found, whole


def _replace_file(path: Path, contents: Backlog) -> Path | None:
    """Put a new database at `path`, and return where the old one went, if there was one.

    The new one is complete before it takes the name, so that a crash leaves one or the other.
    """
    draft = Path(f"{path}.new")
    with closing(Database.create(draft)) as database:
        database.write(contents)
    aside = unused_name(path, "corrupt", time.time())
    existed = path.exists()
    if existed:
        try:
            os.link(path, aside)
        except OSError:  # a file system without hard links
            path.rename(aside)
    for suffix in _SQLITE_SIDE_FILES:  # SQLite would apply them to the new file
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    draft.replace(path)
    return aside if existed else None


class Writer:
    """The only thread that touches the disk. It runs jobs, and flushes the backlog when due."""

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
        """Run a job on the thread. Gives None after WAIT_MAX_S, though the job may still run."""
        if self.closed or self._jobs.qsize() >= JOBS_MAX:
            return None
        return await self._submit(job)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self._submit(self._stop)

    async def _submit(self, job: Callable[[], T]) -> T | None:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()  # a cancelled caller must not cancel a write
        self._jobs.put((job, result))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(result), WAIT_MAX_S)
        except TimeoutError:
            self._disk.fail(f"no answer in {WAIT_MAX_S:g}s")
            return None

    def flush(self) -> None:
        """A job that writes the backlog. Of several in the queue, only the first has work."""
        if not self._memory.backlog.empty or self._disk.failure:
            self._disk.write()
            self._written_at = time.monotonic()

    def _stop(self) -> None:
        """The last job: flush, close the database, and end the thread."""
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
