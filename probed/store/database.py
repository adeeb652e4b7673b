"""The SQLite file: its format and its tables. Every call blocks.

It uses a rollback journal. Unlike a write-ahead log, that needs no write in order to read, so the
ledger can be read from a full or read-only disk.
"""

import errno
import json
import math
import os
import shlex
import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from probed.history import upgrade
from probed.history.outages import Outage
from probed.history.stretches import TOUCH_S
from probed.history.summary import DAY_S, Day, Summary, summarise
from probed.model.causes import Cause
from probed.model.status import Sample, State
from probed.model.units import Incident
from probed.store.copies import copies_of
from probed.store.ledger import Entry
from probed.store.memory import TARGET_SAMPLES_MAX, Backlog, Name
from probed.store.records import (
    FIELD_MAX_CHARS,
    JSON_ERRORS,
    IncidentRow,
    from_blob,
    from_text,
    to_blob,
    to_incident,
    to_text,
)
from probed.text import clip

FILE_NAME = "probed.db"
# Raise this whenever the last release could not read what this one writes. Format 3 has the tables
# of format 2, but records with new fields, for which 0.2.0 would set the file aside as corrupt.
FORMAT = 3
INCIDENTS_MAX = 1000
SAMPLES_MAX = 300_000  # shared among the targets that are being probed
OUTAGES_MAX = 20_000
DAYS_MAX = 400_000  # of all targets: over a year for 1,000
BUSY_WAIT_S = 2
FULL_CHECK_MAX_BYTES = 32 * 1024 * 1024  # above this, start-up checks only the ledger

_MAGIC = b"SQLite format 3\0"
# A new file is created in format 1 and migrated, so there is only one path to each format.
_FORMAT_1 = """
BEGIN;
CREATE TABLE ledger (id BLOB PRIMARY KEY, entry TEXT NOT NULL);
CREATE TABLE documents (kind BLOB, key BLOB, body TEXT NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE incidents (id BLOB PRIMARY KEY, target BLOB, at REAL, body TEXT NOT NULL);
CREATE INDEX incidents_by_time ON incidents (at);
CREATE TABLE samples (
    target BLOB, number INTEGER, at REAL, state TEXT, cause TEXT,
    first_token_s REAL, tokens_per_s REAL, PRIMARY KEY (target, number)
) WITHOUT ROWID;
PRAGMA user_version = 1;
COMMIT;
"""
_ADDED_IN_FORMAT_2 = (
    "CREATE TABLE outages (target BLOB, began REAL, until REAL, ended INTEGER, "
    "body TEXT NOT NULL, PRIMARY KEY (target, began))",
    "CREATE TABLE days (target BLOB, number INTEGER, body TEXT NOT NULL, "
    "PRIMARY KEY (target, number))",
)


class StoreError(Exception):
    """This probed must not or cannot use the store. The message gives the fix."""


class Corrupt(Exception):
    """The file is damaged, or is not probed's."""


# Everything but StoreError that a call here can raise.
DATABASE_ERRORS = (OSError, sqlite3.Error, Corrupt, *JSON_ERRORS)


def is_corruption(error: Exception) -> bool:
    """Whether the file is at fault, rather than the disk."""
    if isinstance(error, sqlite3.ProgrammingError | sqlite3.InterfaceError):
        return False  # probed's own bug
    if isinstance(error, sqlite3.Error):
        # SQLITE_ERROR is a missing table or column. Text that is not UTF-8 comes with no code.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        return code in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}
    return not isinstance(error, OSError | StoreError)


def check_format(path: Path) -> None:
    """Raise StoreError for a newer format, and Corrupt for a file that is not a store.

    It reads the header itself, because SQLite may change a file when it opens it.
    """
    with path.open("rb") as file:
        header = file.read(100)
    if len(header) < 100 or not header.startswith(_MAGIC):
        raise Corrupt("not a database")
    found = int.from_bytes(header[60:64], "big")
    log = Path(f"{path}-wal")
    if found <= FORMAT and log.exists():  # the log may hold a later header
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(log, scratch)
            with closing(Database(Path(shutil.copy(path, scratch)))) as copy:
                found = copy.format()
                if 1 <= found <= FORMAT:
                    copy.check()
    if found > FORMAT:
        raise StoreError(
            f"{path} has format {found}, from a newer probed, and this one reads format {FORMAT}; "
            f"upgrade probed, or {_way_back(path)}"
        )
    if found < 1:
        raise Corrupt("not probed's database")


def _way_back(path: Path) -> str:
    usable = [copy.path for copy in copies_of(path) if copy.format <= FORMAT]
    if not usable:
        return "replace that file with a backup from before the upgrade, or use another state_dir"
    # SQLite would apply a journal that the newer release left to the restored file.
    tidy = shlex.join(["sudo", "rm", "-f", f"{path}-journal"])
    copy = shlex.join(["sudo", "cp", "-p", "--backup=numbered", str(usable[-1]), str(path)])
    return f"stop it and go back to the store from before the upgrade: `{tidy} && {copy}`"


class Database:
    def __init__(self, path: Path, options: str = "mode=rw") -> None:
        self._path = path
        self._old_probes_counted = False
        self._sql = sqlite3.connect(
            f"{path.absolute().as_uri()}?{options}",
            uri=True,
            timeout=BUSY_WAIT_S,
            isolation_level=None,
            check_same_thread=False,  # opened at start-up, then used by the writer alone
        )

    @classmethod
    def create(cls, path: Path) -> "Database":
        with closing(cls._empty(path)) as database:
            database._sql.executescript(_FORMAT_1)
        return cls(path)

    @classmethod
    def _empty(cls, path: Path) -> "Database":
        for leftover in (path, Path(f"{path}-journal")):
            leftover.unlink(missing_ok=True)
        path.touch(0o600, exist_ok=False)
        return cls(path)

    @classmethod
    def damaged(cls, path: Path) -> "Database":
        """Open a corrupt file for salvage: nothing is written, and a truncated file is read."""
        database = cls(path, "mode=ro&immutable=1")
        database._sql.execute("PRAGMA writable_schema = ON")
        return database

    def close(self) -> None:
        self._sql.close()

    def back_up(self, path: Path) -> None:
        """Write a consistent, private copy, which is synced before this returns."""
        disk = shutil.disk_usage(path.parent)
        if disk.total and disk.free < self._path.stat().st_size:  # or each retry would fill it up
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with closing(self._empty(path)) as copy, self._sql:
            copy._sql.execute("PRAGMA journal_mode = OFF")
            # Take the read lock first, because `backup` would wait for it without a limit.
            self._sql.execute("BEGIN")
            self._sql.execute("SELECT count(*) FROM sqlite_master").fetchall()
            self._sql.backup(copy._sql)

    def format(self) -> int:
        return int(self._sql.execute("PRAGMA user_version").fetchone()[0])

    def report_tables(self) -> "ReportTables | None":
        """The tables of outages and days. None until the first write migrates format 1."""
        return ReportTables(self._sql) if self.format() > 1 else None

    def check(self, *, ledger_only: bool = False) -> None:
        ledger_only = ledger_only or self._path.stat().st_size > FULL_CHECK_MAX_BYTES
        check = "integrity_check(ledger)" if ledger_only else "integrity_check"
        if self._sql.execute(f"PRAGMA {check}").fetchall() != [("ok",)]:
            raise Corrupt("it fails SQLite's integrity check")

    def entries(self) -> Iterator[Entry]:
        for (text,) in self._sql.execute("SELECT entry FROM ledger"):
            yield from_text(text, Entry)

    def documents(self) -> Iterator[tuple[Name, str]]:
        for kind, key, text in self._sql.execute("SELECT * FROM documents ORDER BY rowid"):
            json.loads(text)  # so that damage shows now, and not in a caller
            yield (from_blob(kind), from_blob(key)), text

    def incidents(
        self, target: str | None, prefix: str, limit: int, *, evidence: bool = True
    ) -> Iterator[Incident]:
        rows = self._sql.execute(
            "SELECT body FROM incidents WHERE (:target IS NULL OR target = :target) "
            "AND id >= :prefix AND id < :beyond ORDER BY at DESC, rowid DESC LIMIT :limit",
            {
                "target": None if target is None else to_blob(target),
                "prefix": to_blob(prefix),
                "beyond": to_blob(prefix) + b"\xff",
                "limit": max(0, min(limit, INCIDENTS_MAX)),
            },
        )
        return (to_incident(text, evidence=evidence) for (text,) in rows)

    def samples(self, target: str, since: float) -> Iterator[Sample]:
        for at, state, cause, first_token_s, tokens_per_s in self._sql.execute(
            "SELECT at, state, cause, first_token_s, tokens_per_s FROM samples "
            "WHERE target = ? AND at >= ? ORDER BY number",
            (to_blob(target), since),
        ):
            yield Sample(
                at=at,
                state=State(state),
                cause=Cause(cause) if cause else None,
                first_token_s=first_token_s,
                tokens_per_s=tokens_per_s,
            )

    def write(self, backlog: Backlog, expire_before: float | None = None) -> None:
        """Write the backlog in one transaction, which is synced before this returns."""
        self._sql.execute("PRAGMA synchronous = EXTRA")
        self._sql.execute("BEGIN IMMEDIATE")
        with self._sql:
            tables = self.report_tables() or self._migrate()
            if not self._old_probes_counted:
                self._count_old_probes(tables)
            # A real write even for an empty backlog, so that success proves that the disk works.
            self._sql.execute(f"PRAGMA user_version = {FORMAT}")
            if expire_before is not None:
                self._sql.execute("DELETE FROM samples WHERE at < ?", (expire_before,))
                self._sql.execute("DELETE FROM incidents WHERE at < ?", (expire_before,))
                tables.expire(expire_before)
            tables.write(backlog.outages.values(), backlog.days)
            for id, entry in backlog.ledger.items():
                self._sql.execute("DELETE FROM ledger WHERE id = ?", (to_blob(id),))
                if entry:
                    self._sql.execute(
                        "INSERT INTO ledger VALUES (?, ?)", (to_blob(id), to_text(entry))
                    )
            for (kind, key), text in backlog.documents.items():
                name = to_blob(kind), to_blob(key)
                self._sql.execute("DELETE FROM documents WHERE kind = ? AND key = ?", name)
                if text:
                    self._sql.execute("INSERT INTO documents VALUES (?, ?, ?)", (*name, text))
            for row in backlog.incidents.values():
                self._write_incident(row)
            for target, samples in backlog.samples.items():
                keep = min(TARGET_SAMPLES_MAX, SAMPLES_MAX // len(backlog.samples))
                self._write_samples(to_blob(target), samples[-keep:], keep)
        self._old_probes_counted = True

    def _migrate(self) -> "ReportTables":
        """Migrate from format 1, and reconstruct its outages from its incidents."""
        for table in _ADDED_IN_FORMAT_2:
            self._sql.execute(table)
        rows = self._sql.execute("SELECT body FROM incidents ORDER BY at")
        tables = ReportTables(self._sql)
        tables.write(list(upgrade.from_incidents(to_incident(text) for (text,) in rows)), {})
        return tables

    def _count_old_probes(self, tables: "ReportTables") -> None:
        """Make days and outages of the probes that 0.1.0 stored. 0.2.0 left them uncounted."""
        for (blob,) in self._sql.execute("SELECT DISTINCT target FROM samples").fetchall():
            target = from_blob(blob)
            oldest = tables.oldest_day(target)
            if oldest and oldest.first <= self._oldest_sample_at(blob) + TOUCH_S:
                continue
            before = oldest.first if oldest else math.inf
            samples = [each for each in self.samples(target, 0) if each.at < before]
            if not samples:
                continue
            known = [each for each in tables.outages(target, samples[0].at) if each.began < before]
            known.sort(key=lambda each: each.began)
            days = Backlog()
            for day in upgrade.days_from_samples(samples, known):
                days.add_day(target, day)
            tables.delete(known)
            tables.write(upgrade.outages_from_samples(target, samples, known), days.days)

    def _oldest_sample_at(self, target: bytes) -> float:
        query = "SELECT at FROM samples WHERE target = ? ORDER BY number LIMIT 1"
        return float(self._sql.execute(query, (target,)).fetchone()[0])

    def _write_incident(self, row: IncidentRow) -> None:
        self._sql.execute(
            "INSERT INTO incidents VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET target = excluded.target, at = excluded.at, body = excluded.body",
            (to_blob(row.id), to_blob(row.target), row.at, row.text),
        )
        self._sql.execute(
            "DELETE FROM incidents WHERE rowid <= (SELECT max(rowid) FROM incidents) - ?",
            (INCIDENTS_MAX,),
        )

    def _write_samples(self, target: bytes, samples: list[Sample], keep: int) -> None:
        query = "SELECT coalesce(max(number), 0) FROM samples WHERE target = ?"
        (last,) = self._sql.execute(query, (target,)).fetchone()
        self._sql.execute(
            "DELETE FROM samples WHERE target = ? AND number <= ?",
            (target, last + len(samples) - keep),
        )
        self._sql.executemany(
            "INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (target, number, s.at, s.state, s.cause, s.first_token_s, s.tokens_per_s)
                for number, s in enumerate(samples, last + 1)
            ),
        )


class ReportTables:
    """The tables of outages and daily figures, which `probed report` reads."""

    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def outages(self, target: str | None, since: float) -> Iterator[Outage]:
        """The outages that lasted until `since` or later, and all open ones."""
        rows = self._sql.execute(
            "SELECT body FROM outages WHERE (until >= :since OR NOT ended) "
            "AND (:target IS NULL OR target = :target)",
            {"since": since, "target": None if target is None else to_blob(target)},
        )
        return (from_text(text, Outage) for (text,) in rows)

    def complete_since(self) -> float:
        """The time before which outages may have been dropped to make room."""
        query = "SELECT count(*), min(began) FROM outages WHERE ended"
        count, oldest = self._sql.execute(query).fetchone()
        return float(oldest) if count >= OUTAGES_MAX else 0.0

    def targets(self) -> list[str]:
        rows = self._sql.execute("SELECT target FROM days UNION SELECT target FROM outages")
        return [from_blob(name) for (name,) in rows]

    def days(self, target: str, since: float) -> Iterator[Day]:
        query = "SELECT body FROM days WHERE target = ? AND number >= ?"
        return (
            from_text(text, Day)
            for (text,) in self._sql.execute(query, (to_blob(target), since // DAY_S))
        )

    def oldest_day(self, target: str) -> Day | None:
        query = "SELECT body FROM days WHERE target = ? ORDER BY number LIMIT 1"
        row = self._sql.execute(query, (to_blob(target),)).fetchone()
        return from_text(row[0], Day) if row else None

    def delete(self, outages: Iterable[Outage]) -> None:
        keys = ((to_blob(outage.target), outage.began) for outage in outages)
        self._sql.executemany("DELETE FROM outages WHERE target = ? AND began = ?", keys)

    def write(self, outages: Iterable[Outage], days: Mapping[tuple[str, int], Day]) -> None:
        any_ended = False
        for outage in outages:
            any_ended |= outage.ended
            body = to_text(replace(outage, reason=clip(outage.reason, FIELD_MAX_CHARS)))
            self._sql.execute(
                "INSERT OR REPLACE INTO outages VALUES (?, ?, ?, ?, ?)",
                (to_blob(outage.target), outage.began, outage.until, outage.ended, body),
            )
        if any_ended:
            self._keep_latest("outages", "ended", OUTAGES_MAX)
        for (target, number), day in days.items():
            key = to_blob(target), number
            found = self._sql.execute("SELECT body FROM days WHERE target = ? AND number = ?", key)
            whole = sum((from_text(text, Day) for (text,) in found), day)
            self._sql.execute(
                "INSERT OR REPLACE INTO days VALUES (?, ?, ?)", (*key, to_text(whole))
            )

    def expire(self, before: float) -> None:
        # Both by whole days. A day that outlived its outages would read as one without any.
        self._sql.execute("DELETE FROM outages WHERE until < ?", (before // DAY_S * DAY_S,))
        self._sql.execute("DELETE FROM days WHERE number < ?", (before // DAY_S,))
        self._keep_latest("days", "1", DAYS_MAX)

    def _keep_latest(self, table: str, condition: str, count: int) -> None:
        self._sql.execute(
            f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} "
            f"ORDER BY rowid DESC LIMIT -1 OFFSET {count})"
        )


def read_summary(
    tables: ReportTables | None,
    held: Backlog,
    names: Collection[str],
    since: float,
    until: float,
    only: str | None = None,
) -> Summary:
    """Summarise what is stored plus what is still `held` in the backlog.

    It covers `names`, and any former target with an outage in the range, or `only` one of those.
    Days are read for one target at a time, to bound memory.
    """
    since = min(max(since, tables.complete_since() if tables else 0), until)
    found = {(o.target, o.began): o for o in (tables.outages(only, since) if tables else ())}
    outages = [
        outage
        for outage in (found | held.outages).values()
        if only in (None, outage.target)
        and outage.began <= until
        and (outage.until >= since or not outage.ended)
    ]
    outages.sort(key=lambda outage: (not outage.ended, outage.began), reverse=True)
    by_target = defaultdict(list)
    for outage in outages:
        by_target[outage.target].append(outage)
    held_days = defaultdict(list)
    for (name, _), day in held.days.items():
        held_days[name].append(day)

    def days(name: str) -> list[Day]:
        merged: dict[int, Day] = {}
        for day in (*(tables.days(name, since) if tables else ()), *held_days[name]):
            merged[day.number] = merged[day.number] + day if day.number in merged else day
        return [
            day for _, day in sorted(merged.items()) if since <= day.last and day.first <= until
        ]

    targets = {
        name: summarise(by_target[name], days(name), since, until, removed=name not in names)
        for name in dict.fromkeys((*names, *by_target))
        if only in (None, name)
    }
    return Summary(since=since, until=until, targets=targets, outages=outages)
