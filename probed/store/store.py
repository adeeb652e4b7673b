"""The store as the daemon sees it. Once it is open, no call raises and none blocks on the disk."""

import json
import logging
import math
from collections.abc import Collection
from pathlib import Path

from probed.history.days import Day
from probed.history.outages import Outage
from probed.history.summary import Summary
from probed.model import Json
from probed.model.status import Sample
from probed.model.units import Attempt, Incident
from probed.store import moments
from probed.store.backlog import TARGET_SAMPLES_MAX, Backlog
from probed.store.database import Database
from probed.store.disk import Disk, SharedState
from probed.store.documents import DOCUMENT_MAX_BYTES
from probed.store.ledger import Clock
from probed.store.past import read_summary
from probed.store.records import (
    MATCHES_MAX,
    UNDECODABLE,
    incident_row,
    named_by,
    to_incident,
    to_text,
)
from probed.store.spare import Spare
from probed.store.writer import Writer
from probed.text import quote

log = logging.getLogger(__name__)

_LOST = ("ledger", "lost")


class Store:
    def __init__(
        self, disk: Disk, memory: SharedState, spare: Spare, clock: Clock, *, ledger_lost: bool
    ) -> None:
        self.ledger_lost = ledger_lost  # restarts from before this start may be unknown
        self._disk = disk
        self._memory = memory
        self._spare = spare
        self._refused_kinds: set[str] = set()
        self._clock = clock
        if ledger_lost:  # the next start finds a sound database, and must still know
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
        whole = bool(spare_is_whole or disk.read_whole)
        if disk.failure and spare_is_whole is False:
            whole = False
        spare.rewrite(entries, whole=whole)
        # Where neither can be written, the run before this one kept its attempts in memory only.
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
        """Insert or update. On return it is on the disk, or `problem` says why not."""
        memory = self._memory
        with memory.lock:
            memory.backlog.ledger |= memory.ledger.record(attempt)
            entry = memory.ledger.entries.get(attempt.id)
            entries = list(memory.ledger.entries.values())
        # Not left to the writer, which may be stuck on the disk. The runtime folder is memory.
        if entry and not self._writer.closed:
            self._spare.append(entry, entries, whole=not self.ledger_lost)
        await self.flush()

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
        except UNDECODABLE as error:
            if kind not in self._refused_kinds:
                self._refused_kinds.add(kind)
                log.warning("cannot remember %s %s: %s", kind, quote(key), error)
        else:
            self._set(kind, key, text)

    def get_moment(self, kind: str, key: str) -> float | None:
        """On the monotonic clock, so that a step of the wall clock does not move it."""
        stored = self.get(kind, key)
        return moments.from_stored(stored, self._clock) if stored else None

    def put_moment(self, kind: str, key: str, moment: float) -> None:
        self.put(kind, key, moments.to_stored(moment, self._clock))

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
        """Oldest first, from the wall-clock time `since`."""

        def held() -> list[Sample]:
            with self._memory.lock:
                return [s for s in self._memory.backlog.samples.get(target, ()) if s.at >= since]

        # Both in one job, so that no write moves samples from one to the other in between.
        found = await self._writer.call(
            lambda: self._disk.read(lambda database: database.samples(target, since)) + held()
        )
        return (held() if found is None else found)[-TARGET_SAMPLES_MAX:]

    def save_outage(self, outage: Outage, *, news: bool = True) -> None:
        """Insert or update. What is no `news` waits for the next write of history."""
        with self._memory.lock:
            self._memory.backlog.add_outage(outage)
            self._memory.backlog.outage_news |= news

    def add_day(self, target: str, part: Day) -> None:
        with self._memory.lock:
            self._memory.backlog.add_day(target, part)

    async def open_outages(self) -> list[Outage]:
        """Those that an earlier probed did not see end."""

        def query(database: Database) -> list[Outage]:
            return list(past.outages(None, math.inf)) if (past := database.past()) else []

        return await self._writer.call(lambda: self._disk.read(query)) or []

    async def summary(self, names: Collection[str], since: float, until: float) -> Summary | None:
        """None where the disk cannot be read, since no outages would pass for good news."""

        def query(database: Database) -> list[Summary]:
            with self._memory.lock:
                backlog = self._memory.backlog
                held = Backlog(outages=dict(backlog.outages), days=dict(backlog.days))
            return [read_summary(database.past(), held, names, since, until)]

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
        """None also where the prefix fits several."""
        matches = await self._find_incidents(None, id_or_prefix, MATCHES_MAX, evidence=True)
        return named_by(id_or_prefix, matches)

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
