"""Keeps the database in step with memory, through whatever the disk does. Every call blocks."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from probed.store.backlog import Backlog
from probed.store.database import FILE_NAME, TROUBLE, Database, check_format, is_corruption
from probed.store.documents import Documents
from probed.store.folder import Folder, StoreError
from probed.store.ledger import Clock, Ledger
from probed.store.salvage import salvage, start_anew
from probed.text import printable

EXPIRE_EVERY_S = 3600

T = TypeVar("T")
log = logging.getLogger(__name__)


class SharedState:
    """All that the event loop and the writer share. Nobody holds the lock across I/O."""

    def __init__(self, clock: Clock) -> None:
        self.lock = threading.Lock()
        self.ledger = Ledger(clock)
        self.documents = Documents()
        self.backlog = Backlog()

    def take_in(self, stored: Backlog) -> None:
        """Add what was read from a file, and queue whatever that file lacks."""
        with self.lock:
            backlog, ledger = self.backlog, self.ledger
            backlog.ledger |= ledger.merge(filter(None, stored.ledger.values()))
            for id, entry in ledger.entries.items():
                if stored.ledger.get(id) != entry:
                    backlog.ledger[id] = entry
            for name, text in stored.documents.items():
                if name not in backlog.documents and self.documents.get(*name) is None:
                    edits = self.documents.set(*name, text)
                    backlog.documents |= {evicted: None for evicted in edits if evicted != name}
            for name, text in self.documents.everything().items():
                if stored.documents.get(name) != text:
                    backlog.documents[name] = text


class Disk:
    def __init__(
        self, state_dir: Path, memory: SharedState, clock: Clock, retention_s: float
    ) -> None:
        self._retention_s = retention_s
        self.failure: str | None = None  # why writes fail
        self.damage: str | None = None  # said until the operator removes the corrupt file
        self.read_whole: bool | None = None  # whether the first look found the whole ledger
        self._folder = Folder(state_dir)
        self._path = state_dir / FILE_NAME
        self._memory = memory
        self._clock = clock
        self._boot_wall = clock.wall() - clock.monotonic()
        self._next_expiry = clock.monotonic()
        self._database: Database | None = None
        self._corruption: Exception | None = None
        self._aside: Path | None = None

    def claim(self) -> None:
        """Raises StoreError, before anything is changed, if the store is not ours to use."""
        try:
            self._folder.claim()
            check_format(self._path)
        except StoreError:
            self._folder.release()
            raise
        except TROUBLE:
            if _is_absent(self._path):
                self.read_whole = True  # there is nothing to lose

    def write(self) -> None:
        """Write the backlog, or keep it and say why not."""
        was_open = self._database is not None
        error = self._try_write()
        if error and (was_open or is_corruption(error)):
            error = self._try_write()  # which opens the file anew, or replaces it
        if error:
            reason = getattr(error, "strerror", None) or error
            self.fail(str(reason))
        elif self.failure:
            self.failure = None
            log.warning("%s works again, and what was held back is written", self._path)

    def fail(self, reason: str) -> None:
        said_before = self.failure
        self.failure = printable(
            f"cannot write {self._path}: {reason}; probed works from memory and keeps trying; "
            "check the folder's free space, mount and owner"
        )
        if not said_before:
            log.error("%s", self.failure)

    def read(self, query: Callable[[Database], Iterable[T]]) -> list[T]:
        """Nothing, where the database cannot be read."""
        try:
            return list(query(self._connect()))
        except (StoreError, *TROUBLE) as error:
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
            with memory.lock:
                batch, memory.backlog = memory.backlog, batch
            database.write(batch, self._expire_before())
        except (StoreError, *TROUBLE) as error:
            self._disconnect(error)
            with memory.lock:
                batch.extend(memory.backlog)
                memory.backlog = batch
            return error
        return None

    def _expire_before(self) -> float | None:
        now = self._clock.monotonic()
        if now < self._next_expiry:
            return None
        self._next_expiry = now + EXPIRE_EVERY_S
        # A wall clock that leaps ahead must not expire everything.
        return min(self._clock.wall(), self._boot_wall + now) - self._retention_s

    def _disconnect(self, error: Exception | None) -> None:
        """The next use opens the file anew, since it may have been remounted or replaced."""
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
            self._start_anew()
        check_format(self._path)
        database = self._database = Database(self._path)
        database.check(ledger_only=self.failure is not None)  # retries must stay cheap
        stored = Backlog(documents=dict(database.documents()))
        stored.ledger = {entry.attempt.id: entry for entry in database.entries()}
        self._memory.take_in(stored)
        if self.read_whole is None:
            self.read_whole = True
        return database

    def _start_anew(self) -> None:
        found, whole = salvage(self._path)
        if self.read_whole is None:
            self.read_whole = whole
        self._memory.take_in(found)
        with self._memory.lock:
            found.ledger = dict(self._memory.ledger.entries)
        aside = start_anew(self._path, found)
        corruption, self._corruption = self._corruption, None
        if aside:
            self._aside = aside
            self.damage = printable(
                f"{self._path} was corrupt ({corruption}) and is set aside as {aside.name}; "
                "check the disk, then remove that file"
            )
            log.error("%s", self.damage)
        self._folder.sync()


def _is_absent(path: Path) -> bool:
    """For certain: a file in a folder that cannot be searched may well be there."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
