import math
import shutil
import sqlite3
import stat
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from probed.history.outages import Outage
from probed.history.summary import Day
from probed.model.causes import Cause
from probed.model.units import Method, Outcome
from probed.store import database, memory, read_incident, read_incidents, records
from probed.store.database import _ADDED_IN_FORMAT_2, ReportTables
from probed.store.ledger import Clock
from tests.support.waiting import until
from tests.unit.store.records import UNIT, attempt, clock, incident, sample

ODD = "\ud83d \0 é"
NOON = 1_800_000_000


async def test_documents(reopen):
    store = await reopen()
    value = {"text": ODD, "far": math.inf, "nan": math.nan}
    store.put("baseline", ODD, value)
    value["text"] = "changed afterwards"
    for key in ("chat/b", "chat/a", "gone"):
        store.put("baseline", key, {})
    await store.flush()
    store.delete("baseline", "gone")
    store = await reopen()
    found = store.get("baseline", ODD)
    assert (found["text"], found["far"], math.isnan(found["nan"])) == (ODD, math.inf, True)
    assert store.keys("baseline", "chat/") == ["chat/a", "chat/b"]
    assert store.get("baseline", "chat/a") == {}
    assert store.get("baseline", "gone") is store.get("pause", ODD) is None


async def test_documents_are_bounded(reopen, monkeypatch, caplog):
    monkeypatch.setattr(memory, "KIND_DOCUMENTS_MAX", 2)
    store = await reopen()
    store.put("pause", "chat", {})
    for key in "abac":
        store.put("baseline", key, {})
    store.put("baseline", "huge", {"x": "x" * memory.DOCUMENT_MAX_BYTES})
    store.put("baseline", "odd", {(1, 2): 3})
    monkeypatch.undo()
    store = await reopen()
    assert (store.keys("baseline"), store.keys("pause")) == (["a", "c"], ["chat"])
    assert caplog.text.count("cannot remember") == 1


async def test_history_joins_the_written_and_the_unwritten(reopen):
    store, now = await reopen(), time.time()
    samples = [sample(now), sample(now + 1, Cause.LOOP), sample(now + 2)]
    store.add_sample(ODD, samples[0])
    store.add_sample(ODD, samples[1])
    store.add_sample("other", samples[0])
    await store.flush()
    store.add_sample(ODD, samples[2])
    assert await store.history(ODD, now + 1) == samples[1:]
    assert await (await reopen()).history(ODD, 0) == samples


async def test_the_file_stops_growing(reopen, state):
    store, now, sizes = await reopen(), time.time(), []
    for batch in range(12):
        for n in range(1000):
            for target in ("a", "b"):
                store.add_sample(target, sample(now + batch * 1000 + n))
        await store.flush()
        sizes.append((state / "probed.db").stat().st_size)
    assert sizes[-1] <= sizes[4] * 1.05
    history = await store.history("a", 0)
    assert len(history) == memory.TARGET_SAMPLES_MAX >= 86400 / 30
    assert history[-1].at == now + 11 * 1000 + 999


async def test_many_targets_share_one_bound_on_history(reopen, monkeypatch):
    monkeypatch.setattr("probed.store.database.SAMPLES_MAX", 100)
    store, now = await reopen(), time.time()
    for n in range(1000):
        store.add_sample(str(n % 10), sample(now + n))
    await store.flush()
    assert [s.at for s in await store.history("9", 0)] == [now + n for n in range(909, 1000, 10)]


def test_the_backlog_is_bounded():
    held = memory.Backlog()
    for n in range(60_000):
        held.add_sample(str(n % 100), sample(n))
    for n in range(200):
        held.add_incident(records.incident_row(incident(str(n))))
    assert sum(map(len, held.samples.values())) == memory.HELD_SAMPLES_MAX
    assert held.samples["99"][-1].at == 59_999
    assert list(held.incidents) == [str(n) for n in range(100, 200)]


async def test_retention_runs_by_elapsed_time_not_by_a_leaping_clock(reopen):
    now = {"monotonic": 0, "wall": NOON}
    store = await reopen(clock=Clock("A", lambda: now["monotonic"], lambda: now["wall"]))
    store.add_sample("chat", sample(NOON))
    store.save_incident(incident(at=NOON))
    await store.flush()
    for elapsed, left in ((7200, 1), (90_000, 0)):
        now.update(monotonic=elapsed, wall=NOON + 10**8)
        await store.record(attempt())
        assert len(await store.history("chat", 0)) == len(await store.incidents()) == left


def test_a_day_does_not_outlive_its_outages():
    sql = sqlite3.connect(":memory:")
    sql.executescript(";".join(_ADDED_IN_FORMAT_2))
    tables = ReportTables(sql)
    outage = Outage(target="chat", began=NOON - 7200, until=NOON - 3600, cause="nan", ended=True)
    tables.write([outage], {})
    for before, left in ((NOON, [outage]), (NOON + 86400, [])):
        tables.expire(before)
        assert list(tables.outages("chat", 0)) == left


async def test_incidents(reopen, state):
    store, now = await reopen(), time.time()
    old = incident("ab", at=now, model=ODD, evidence={"drift": math.inf, "text": ODD})
    new = incident("abc", at=now + 1, target=ODD, cause=None)
    store.save_incident(old)
    await store.flush()
    old = replace(old, outcome=Outcome.CURED, recover_s=4.5)
    store.save_incident(new)
    store.save_incident(old)
    for _ in ("unwritten", "written"):
        assert await store.incidents() == [new, old]
        assert await store.incidents(evidence=False) == [new, replace(old, evidence={})]
        assert await store.incidents(limit=1) == await store.incidents(ODD) == [new]
        assert [await store.incident(id) for id in ("ab", "abc", "a", "%", "")] == [
            *(old, new, None, None, None)
        ]
        store = await reopen()
    assert read_incidents(state) == [new, old]
    assert read_incidents(state, evidence=False) == [new, replace(old, evidence={})]
    assert read_incident(state, "abc") == new
    assert read_incidents(state / "nowhere") == []


async def test_incidents_are_written_without_a_flush(reopen, state):
    (await reopen()).save_incident(incident("abc"))
    assert (await until(lambda: read_incident(state, "a"))).id == "abc"


async def test_incidents_are_bounded_in_count_and_size(reopen, monkeypatch):
    monkeypatch.setattr(database, "INCIDENTS_MAX", 2)
    store = await reopen()
    evidence = {"journal": [f"{n} " + "é" * 900 for n in range(2000)], "gpu": "g" * 10**6}
    for id in "abc":
        store.save_incident(incident(id, evidence=evidence))
    await store.flush()
    monkeypatch.undo()
    found = await store.incidents()
    assert [each.id for each in found] == ["c", "b"]
    assert len(records.to_text(found[0])) <= records.INCIDENT_MAX_BYTES
    assert found[0].evidence["journal"][-1].startswith("1999 ")


async def test_files_are_private(reopen, state, runtime):
    await (await reopen()).record(attempt())
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    files = [*state.iterdir(), *runtime.iterdir()]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]


async def test_format_1_opens_whole(reopen, state):
    """Every later release must pass this. Never write the fixture anew."""
    state.mkdir()
    shutil.copy(Path(__file__).parent / "fixtures/format-1.db", state / "probed.db")
    store = await reopen(clock=clock("another boot", 50, NOON + 1000))
    assert (store.problem, store.ledger_lost) == (None, False)
    assert store.attempts(UNIT) == [
        attempt("one", began=-1050, invocation="i", outcome=Outcome.CURED, settled=True),
        attempt("two", began=-950, method=Method.UNLOAD),
    ]
    assert store.get("pause", ODD) == {"until": math.inf}
    assert await store.history("chat", 0) == [sample(NOON), sample(NOON + 1, Cause.NAN)]
    assert await store.incidents() == [incident("one", at=NOON, evidence={"journal": [ODD]})]


async def test_the_incidents_of_format_1_become_outages_once(reopen, state):
    state.mkdir()
    shutil.copy(Path(__file__).parents[2] / "daemon/state-0.1.0.db", state / "probed.db")
    for _ in range(2):
        store = await reopen(retention_s=1e10)
        ids = [each.id for each in await store.incidents()][::-1]
        summary = await store.summary(["chat"], 0, 1e10)
        assert [(o.cause, list(o.incidents), o.healer) for o in summary.outages] == [
            ("char_run", ids, "unknown")
        ]
        chat = summary.targets["chat"]  # 12 good probes in 0.636 s, then 12 bad ones in 0.59 s
        assert (chat.watched_s, chat.down_s, summary.outages[0].restarts_failed) == (1.226, 0.59, 3)


async def test_a_store_that_0_2_0_has_migrated_comes_right_too(reopen, state):
    state.mkdir()
    shutil.copy(Path(__file__).parents[2] / "daemon/state-0.1.0.db", state / "probed.db")
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(database.Database, "_count_old_probes", lambda *_: None)
        store, upgraded = await reopen(retention_s=1e10), 1798197200
        store.add_day("chat", Day(first=upgraded, last=upgraded + 0.1, watched_s=0.1))
        await store.flush()
        chat = (await store.summary(["chat"], 0, 1e10)).targets["chat"]
        assert (chat.watched_s, chat.down_s) == (
            0.1,
            0,
        )  # its outage was before any watch on record
    for _ in range(2):
        chat = (await (await reopen(retention_s=1e10)).summary(["chat"], 0, 1e10)).targets["chat"]
        assert (chat.watched_s, chat.down_s, chat.outages) == (1.326, 0.59, 1)


async def test_a_migration_that_fails_leaves_format_1_whole(reopen, state, monkeypatch):
    fail_as_full = sqlite3.OperationalError("database or disk is full")
    fail_as_full.sqlite_errorcode = sqlite3.SQLITE_FULL
    state.mkdir()
    fixture = Path(__file__).parent / "fixtures/format-1.db"
    shutil.copy(fixture, state / "probed.db")
    with monkeypatch.context() as patched:
        patched.setattr(database.ReportTables, "write", Mock(side_effect=fail_as_full))
        store = await reopen(clock=clock("another boot", 50, NOON + 1000))
        assert "disk is full" in store.problem and len(store.attempts(UNIT)) == 2
        assert (state / "probed.db").read_bytes() == fixture.read_bytes()
    await store.flush()
    assert (store.problem, len((await store.summary(["chat"], 0, 1e10)).outages)) == (None, 2)


async def test_outages_are_bounded_and_the_range_shrinks_with_them(reopen, monkeypatch):
    monkeypatch.setattr(database, "OUTAGES_MAX", 3)
    store = await reopen(retention_s=1e10)
    for began in range(10, 60, 10):
        store.save_outage(Outage(target=ODD, began=began, until=began + 1, cause="nan", ended=True))
    await store.flush()
    summary = await store.summary([ODD], 0, 100)
    assert (summary.since, summary.targets[ODD].outages) == (30, 3)
