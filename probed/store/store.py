"""The store's interface: `Store` for the daemon, and functions for commands that read the file."""

import json
import logging
import math
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from probed.history.outages import Outage, end_unwatched
from probed.history.summary import Day, Summary
from probed.model import Json
from probed.model.status import Sample
from probed.model.units import Attempt, Incident
from probed.store.database import (
    DATABASE_ERRORS,
    FILE_NAME,
    Database,
    StoreError,
    check_format,
    read_summary,
)
from probed.store.disk import Disk, Writer
from probed.store.ledger import Clock, Spare
from probed.store.memory import DOCUMENT_MAX_BYTES, TARGET_SAMPLES_MAX, Backlog, SharedState
from probed.store.records import JSON_ERRORS, incident_row, to_incident, to_text
from probed.text import quote

log = logging.getLogger(__name__)

MATCHES_MAX = 100  # incidents read when one is looked up by the start of its id

_LOST = ("ledger", "lost")  # the document that says when the ledger was last lost

T = TypeVar("T")


class Store:
    """The daemon's store. Once it is open, no call raises and none blocks on the disk."""

    def __init__(
        self, disk: Disk, memory: SharedState, spare: Spare, clock: Clock, *, ledger_lost: bool
    ) -> None:
        self.ledger_lost = ledger_lost  # restarts from before this start may be unknown
        self._disk = disk
        self._memory = memory
        self._spare = spare
        self._refused_kinds: set[str] = set()
        self._clock = clock
        if ledger_lost:  # the next start will find a healthy database, and must know this too
            self.put_moment(*_LOST, clock.monotonic())
            disk.write()
        self.ledger_lost_at = self.get_moment(*_LOST)
        self._writer = Writer(disk, memory)

    @classmethod
    def open(cls, state_dir: Path, *, retention_s: float, clock: Clock | None = None) -> "Store":
        """Blocks. Raises StoreError if another probed holds the store or a newer one wrote it."""
        clock = clock or Clock()
        memory = SharedState(clock)
        disk = Disk(state_dir, memory, clock, retention_s)
        disk.claim()
        spare = Spare(state_dir)
        spared, spare_is_whole = spare.read()
        memory.backlog.ledger |= memory.ledger.merge(spared)
        disk.write()

        entries = list(memory.ledger.entries.values())
        whole = bool(spare_is_whole or disk.ledger_complete)
        if disk.failure and spare_is_whole is False:
            whole = False
        spare.rewrite(entries, whole=whole)
        # If neither can be written, the previous run may have kept its attempts only in memory.
        if disk.failure and not spare.working and not spare_is_whole:
            whole = False
        if not whole:
            log.error("restarts from before this start may be missing from the ledger")
        return cls(disk, memory, spare, clock, ledger_lost=not whole)

    @property
    def problem(self) -> str | None:
        return self._disk.failure or self._disk.damage

    async def flush(self) -> None:
        await self._writer.call(self._writer.flush)

    async def close(self) -> None:
        await self._writer.close()

    async def record(self, attempt: Attempt) -> None:
        """Insert or update an attempt. On return it is on disk, or `problem` says why not."""
        self.save_attempt(attempt)
        await self.flush()

    def save_attempt(self, attempt: Attempt) -> None:
        """As `record`, without waiting for the disk."""
        memory = self._memory
        with memory.lock:
            memory.backlog.ledger |= memory.ledger.record(attempt)
            entry = memory.ledger.entries.get(attempt.id)
            entries = list(memory.ledger.entries.values())
        # Written here, since the writer may be stuck on the disk. The spare is in RAM, so is quick.
        if entry and not self._writer.closed:
            self._spare.append(entry, entries, whole=not self.ledger_lost)

    def attempts(self, unit: str) -> list[Attempt]:
        """Oldest first, with `began` on this boot's monotonic clock."""
        with self._memory.lock:
            return self._memory.ledger.attempts(unit)

    def get(self, kind: str, key: str) -> Json | None:
        with self._memory.lock:
            text = self._memory.documents.get(kind, key)
        return None if text is None else json.loads(text)

    def put(self, kind: str, key: str, value: Json) -> None:
        try:
            text = to_text(value)
            if len(text) > DOCUMENT_MAX_BYTES:
                raise ValueError(f"it is larger than {DOCUMENT_MAX_BYTES} bytes")
        except JSON_ERRORS as error:
            if kind not in self._refused_kinds:
                self._refused_kinds.add(kind)
                log.warning("cannot remember %s %s: %s", kind, quote(key), error)
        else:
            self._set(kind, key, text)

    def get_moment(self, kind: str, key: str) -> float | None:
        """A time from `put_moment`, on this boot's monotonic clock."""
        stored = self.get(kind, key)
        return self._clock.from_stored(stored) if stored else None

    def put_moment(self, kind: str, key: str, moment: float) -> None:
        self.put(kind, key, self._clock.to_stored(moment))

    def delete(self, kind: str, key: str) -> None:
        self._set(kind, key, None)

    def keys(self, kind: str, prefix: str = "") -> list[str]:
        with self._memory.lock:
            return self._memory.documents.keys(kind, prefix)

    def _set(self, kind: str, key: str, text: str | None) -> None:
        with self._memory.lock:
            self._memory.backlog.documents |= self._memory.documents.set(kind, key, text)

    def add_sample(self, target: str, sample: Sample) -> None:
        with self._memory.lock:
            self._memory.backlog.add_sample(target, sample)

    async def history(self, target: str, since: float) -> list[Sample]:
        """A target's probe samples from the wall-clock time `since`, oldest first."""

        def held() -> list[Sample]:
            with self._memory.lock:
                return [s for s in self._memory.backlog.samples.get(target, ()) if s.at >= since]

        # Both in one job, so that no write moves samples from one to the other in between.
        found = await self._writer.call(
            lambda: self._disk.read(lambda database: database.samples(target, since)) + held()
        )
        return (held() if found is None else found)[-TARGET_SAMPLES_MAX:]

    def save_outage(self, outage: Outage, *, urgent: bool = True) -> None:
        """Insert or update. A change that is not `urgent` waits for the next batch."""
        with self._memory.lock:
            self._memory.backlog.add_outage(outage)
            self._memory.backlog.outage_changed |= urgent

    def add_day(self, target: str, part: Day) -> None:
        with self._memory.lock:
            self._memory.backlog.add_day(target, part)

    async def open_outages(self) -> list[Outage]:
        """The outages that were still open when probed last stopped."""

        def query(database: Database) -> list[Outage]:
            tables = database.report_tables()
            return list(tables.outages(None, math.inf)) if tables else []

        return await self._writer.call(lambda: self._disk.read(query)) or []

    async def summary(
        self, names: Collection[str], since: float, until: float, only: str | None = None
    ) -> Summary | None:
        """The report for a range. None if the disk cannot be read: an empty one would mislead."""

        def query(database: Database) -> list[Summary]:
            with self._memory.lock:
                backlog = self._memory.backlog
                held = Backlog(outages=dict(backlog.outages), days=dict(backlog.days))
            return [read_summary(database.report_tables(), held, names, since, until, only)]

        found = await self._writer.call(lambda: self._disk.read(query))
        return found[0] if found else None

    def save_incident(self, incident: Incident) -> None:
        """Insert or update."""
        row = incident_row(incident)
        with self._memory.lock:
            self._memory.backlog.add_incident(row)

    async def incidents(
        self, target: str | None = None, limit: int = 100, *, evidence: bool = True
    ) -> list[Incident]:
        """Newest first. Without `evidence`, only one incident's is in memory at a time."""
        return await self._find_incidents(target, "", limit, evidence=evidence)

    async def incident(self, id_or_prefix: str) -> Incident | None:
        """The incident, or None if the prefix matches none or several."""
        matches = await self._find_incidents(None, id_or_prefix, MATCHES_MAX, evidence=True)
        return _pick_by_id(id_or_prefix, matches)

    async def _find_incidents(
        self, target: str | None, prefix: str, limit: int, *, evidence: bool
    ) -> list[Incident]:
        def with_held(stored: list[Incident]) -> list[Incident]:
            with self._memory.lock:
                rows = list(self._memory.backlog.incidents.values())
            by_id = {incident.id: incident for incident in reversed(stored)}
            for row in rows:
                if target in (None, row.target) and row.id.startswith(prefix):
                    by_id[row.id] = to_incident(row.text, evidence=evidence)
            return sorted(by_id.values(), key=lambda incident: incident.at)[::-1][: max(limit, 0)]

        def query(database: Database) -> list[Incident]:
            return list(database.incidents(target, prefix, limit, evidence=evidence))

        found = await self._writer.call(lambda: with_held(self._disk.read(query)))
        return with_held([]) if found is None else found


def read_incidents(
    state_dir: Path, target: str | None = None, limit: int = 100, *, evidence: bool = True
) -> list[Incident]:
    """Newest first; none where there is no store. Raises StoreError if it cannot be read."""
    return _read(state_dir, lambda db: list(db.incidents(target, "", limit, evidence=evidence)))


def read_incident(state_dir: Path, id_or_prefix: str) -> Incident | None:
    matches = _read(state_dir, lambda db: list(db.incidents(None, id_or_prefix, MATCHES_MAX)))
    return _pick_by_id(id_or_prefix, matches)


def read_past(state_dir: Path, target: str | None, since: float, until: float) -> Summary:
    """The report of one target, or of all on record, while no probed runs. Raises StoreError."""

    def query(database: Database) -> list[Summary]:
        if (tables := database.report_tables()) is None:
            return []
        unseen = Backlog()
        for outage in tables.outages(target, math.inf):
            unseen.add_outage(end_unwatched(outage))
        return [read_summary(tables, unseen, dict.fromkeys(tables.targets()), since, until, target)]

    if found := _read(state_dir, query):
        return found[0]
    raise StoreError(f"{state_dir} has no record of outages yet; start probed, which makes one")


def read_documents(state_dir: Path, kind: str) -> dict[str, Json]:
    """The documents of one kind, by key. Empty if the store is missing or cannot be read."""
    try:
        check_format(state_dir / FILE_NAME)
        with closing(Database(state_dir / FILE_NAME, "mode=ro")) as database:
            return {key: json.loads(text) for (of, key), text in database.documents() if of == kind}
    except (OSError, StoreError, *DATABASE_ERRORS):
        return {}


def _read(state_dir: Path, query: Callable[[Database], list[T]]) -> list[T]:
    """Query the file directly, without locking the folder or writing, beside any daemon."""
    path = state_dir / FILE_NAME
    try:
        check_format(path)
        with closing(Database(path, "mode=ro")) as database:
            return query(database)
    except FileNotFoundError:
        return []
    except PermissionError:
        raise StoreError(f"cannot read {path}; run this with sudo, or as probed's user") from None
    except DATABASE_ERRORS as error:
        raise StoreError(f"cannot read {path}: {error}; start probed, which repairs it") from None


def _pick_by_id(prefix: str, matches: list[Incident]) -> Incident | None:
    """The incident with exactly this id, or else the only one whose id starts with it."""
    exact = [incident for incident in matches if incident.id == prefix]
    return (exact or matches)[0] if exact or (prefix and len(matches) == 1) else None
