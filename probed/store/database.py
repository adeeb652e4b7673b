"""The SQLite file: its format and its tables. Every call blocks.

It uses a rollback journal. Unlike a write-ahead log, that needs no write in order to read, so the
ledger can be read from a full or read-only disk.
"""

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from probed.history.outages import from_incidents
from probed.model.causes import Cause
from probed.model.status import Sample, State
from probed.model.units import Incident
from probed.store.backlog import TARGET_SAMPLES_MAX, Backlog
from probed.store.documents import Name
from probed.store.folder import StoreError, private
from probed.store.ledger import Entry
from probed.store.past import TABLES, PastTables
from probed.store.records import UNDECODABLE, IncidentRow, from_blob, to_blob, to_incident

FILE_NAME = "probed.db"
FORMAT = 2
INCIDENTS_MAX = 1000
SAMPLES_MAX = 300_000  # shared among the targets that are being probed
BUSY_WAIT_S = 2
FULL_CHECK_MAX_BYTES = 32 * 1024 * 1024  # above this, start-up checks only the ledger

_MAGIC = b"SQLite format 3\0"
# A new file begins as format 1 too, so that every write goes the way of a migration.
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


class Corrupt(Exception):
    pass


# All that a call here can raise, StoreError apart.
TROUBLE = (OSError, sqlite3.Error, Corrupt, *UNDECODABLE)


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
    """Decided without SQLite opening the file, which could change it."""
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
            "upgrade probed, or use another state_dir"
        )
    if found < 1:
        raise Corrupt("not probed's database")


class Database:
    def __init__(self, path: Path, options: str = "mode=rw") -> None:
        self._path = path
        self._sql = sqlite3.connect(
            f"{path.absolute().as_uri()}?{options}",
            uri=True,
            timeout=BUSY_WAIT_S,
            isolation_level=None,
            check_same_thread=False,  # opened at start-up, then used by the writer alone
        )

    @classmethod
    def create(cls, path: Path) -> "Database":
        for leftover in (path, Path(f"{path}-journal")):
            leftover.unlink(missing_ok=True)
        open(path, "xb", opener=private).close()
        with closing(cls(path)) as database:
            database._sql.executescript(_FORMAT_1)
        return cls(path)

    @classmethod
    def damaged(cls, path: Path) -> "Database":
        """Opened so that nothing is written, and a file that was cut short is still read."""
        database = cls(path, "mode=ro&immutable=1")
        database._sql.execute("PRAGMA writable_schema = ON")
        return database

    def close(self) -> None:
        self._sql.close()

    def format(self) -> int:
        return int(self._sql.execute("PRAGMA user_version").fetchone()[0])

    def past(self) -> PastTables | None:
        """None in a file of format 1 that has not been written to since, as on a full disk."""
        return PastTables(self._sql) if self.format() > 1 else None

    def check(self, *, ledger_only: bool = False) -> None:
        ledger_only = ledger_only or self._path.stat().st_size > FULL_CHECK_MAX_BYTES
        check = "integrity_check(ledger)" if ledger_only else "integrity_check"
        if self._sql.execute(f"PRAGMA {check}").fetchall() != [("ok",)]:
            raise Corrupt("it fails SQLite's integrity check")

    def entries(self) -> Iterator[Entry]:
        for (text,) in self._sql.execute("SELECT entry FROM ledger"):
            yield Entry.from_text(text)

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
        """All or nothing, and on the disk when this returns."""
        self._sql.execute("PRAGMA synchronous = EXTRA")
        self._sql.execute("BEGIN IMMEDIATE")
        with self._sql:
            past = self.past() or self._migrate()
            # A real write even for an empty backlog, so that success shows the disk to work.
            self._sql.execute(f"PRAGMA user_version = {FORMAT}")
            if expire_before is not None:
                self._sql.execute("DELETE FROM samples WHERE at < ?", (expire_before,))
                self._sql.execute("DELETE FROM incidents WHERE at < ?", (expire_before,))
                past.expire(expire_before)
            past.write(backlog.outages.values(), backlog.days)
            for id, entry in backlog.ledger.items():
                self._sql.execute("DELETE FROM ledger WHERE id = ?", (to_blob(id),))
                if entry:
                    self._sql.execute(
                        "INSERT INTO ledger VALUES (?, ?)", (to_blob(id), entry.to_text())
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

    def _migrate(self) -> PastTables:
        """From format 1, whose only word of outages is in its incidents."""
        for table in TABLES:
            self._sql.execute(table)
        rows = self._sql.execute("SELECT body FROM incidents ORDER BY at")
        past = PastTables(self._sql)
        past.write(list(from_incidents(to_incident(text) for (text,) in rows)), {})
        return past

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
