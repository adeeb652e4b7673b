"""The tables of outages and days, and the summary that is read from them. Every call blocks."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from probed.history.days import DAY_S, Day, Mean
from probed.history.outages import Healer, Outage
from probed.history.summary import Summary, summarise
from probed.model.units import Hold
from probed.store.backlog import Backlog
from probed.store.records import FIELD_MAX_CHARS, from_blob, to_blob, to_text
from probed.text import clip

OUTAGES_MAX = 20_000
DAYS_MAX = 400_000  # of all targets: over a year for 1,000

TABLES = (
    "CREATE TABLE outages (target BLOB, began REAL, until REAL, ended INTEGER, "
    "body TEXT NOT NULL, PRIMARY KEY (target, began))",
    "CREATE TABLE days (target BLOB, number INTEGER, body TEXT NOT NULL, "
    "PRIMARY KEY (target, number))",
)


class PastTables:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def outages(self, target: str | None, since: float) -> Iterator[Outage]:
        """Those that reach past `since`, and those that are open."""
        rows = self._sql.execute(
            "SELECT body FROM outages WHERE (until >= :since OR NOT ended) "
            "AND (:target IS NULL OR target = :target)",
            {"since": since, "target": None if target is None else to_blob(target)},
        )
        return (_outage(text) for (text,) in rows)

    def whole_since(self) -> float:
        """Before this, outages may have been dropped to make room."""
        query = "SELECT count(*), min(began) FROM outages WHERE ended"
        count, oldest = self._sql.execute(query).fetchone()
        return float(oldest) if count >= OUTAGES_MAX else 0.0

    def targets(self) -> list[str]:
        rows = self._sql.execute("SELECT target FROM days UNION SELECT target FROM outages")
        return [from_blob(name) for (name,) in rows]

    def days(self, target: str, since: float) -> Iterator[Day]:
        query = "SELECT body FROM days WHERE target = ? AND number >= ?"
        return (
            _day(text) for (text,) in self._sql.execute(query, (to_blob(target), since // DAY_S))
        )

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
            whole = sum((_day(text) for (text,) in found), day)
            self._sql.execute(
                "INSERT OR REPLACE INTO days VALUES (?, ?, ?)", (*key, to_text(whole))
            )

    def expire(self, before: float) -> None:
        self._sql.execute("DELETE FROM outages WHERE until < ?", (before,))
        self._sql.execute("DELETE FROM days WHERE number < ?", (before // DAY_S,))
        self._keep_latest("days", "1", DAYS_MAX)

    def _keep_latest(self, table: str, condition: str, count: int) -> None:
        self._sql.execute(
            f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} "
            f"ORDER BY rowid DESC LIMIT -1 OFFSET {count})"
        )


def read_summary(
    tables: PastTables | None, held: Backlog, names: Collection[str], since: float, until: float
) -> Summary:
    """Of what is stored and what is `held` for writing. One target's days are read at a time."""
    since = max(since, tables.whole_since() if tables else 0)
    only = next(iter(names)) if len(names) == 1 else None
    found = {(o.target, o.began): o for o in (tables.outages(only, since) if tables else ())}
    outages = [o for o in (found | held.outages).values() if o.until >= since and o.target in names]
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
        return [day for _, day in sorted(merged.items()) if day.last >= since]

    return Summary(
        since=since,
        until=until,
        targets={name: summarise(by_target[name], days(name), since) for name in names},
        outages=sorted(outages, key=lambda outage: outage.began, reverse=True),
    )


def _outage(text: str) -> Outage:
    record = json.loads(text)
    record["healer"] = Healer(record["healer"])
    record["holds"] = tuple(map(Hold, record["holds"]))
    record["incidents"] = tuple(record["incidents"])
    return Outage(**record)


def _day(text: str) -> Day:
    record = json.loads(text)
    means = {key: Mean(**record[key]) for key in ("first_token_s", "tokens_per_s")}
    return Day(**record | means)
