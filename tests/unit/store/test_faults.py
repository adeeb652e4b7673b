import asyncio
import logging
import shutil
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from probed.model.units import Outcome
from probed.store import Store, StoreError, database, disk, read_incidents
from tests.support.waiting import until
from tests.unit.store.records import UNIT, attempt, ids, incident, sample

PAGE = 4096


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def ruin_table(state, table):
    with closing(sqlite3.connect(state / "probed.db")) as sql:
        (page,) = sql.execute("SELECT rootpage FROM sqlite_master WHERE name=?", [table]).fetchone()
    with (state / "probed.db").open("r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(b"\xff" * PAGE)
        file.seek(24)  # the change counter, so that an open connection drops its cache
        file.write(b"\x7f")


@pytest.fixture
async def used(reopen):
    """A closed store with one of everything."""
    store = await reopen()
    store.put("pause", "chat", {"until": 1})
    store.add_sample("chat", sample(time.time()))
    store.save_incident(incident())
    await store.record(attempt())
    await store.close()


@pytest.fixture
def full(monkeypatch):
    """While `full.on`, writes fail. tests/e2e has a disk that is really full."""
    write = database.Database.write

    def failing(*args):
        if failing.on:
            raise OSError(28, "No space left on device")
        write(*args)

    failing.on = False
    monkeypatch.setattr(database.Database, "write", failing)
    return failing


async def test_a_second_probed_is_refused(reopen, state):
    await reopen()
    with pytest.raises(StoreError, match="in use by another probed"):
        Store.open(state, retention_s=1)
    assert (await reopen()).problem is None


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_newer_store_is_refused_and_untouched(used, state, tmp_path, journal):
    with closing(sqlite3.connect(state / "probed.db")) as sql:
        sql.executescript(f"PRAGMA journal_mode={journal}; PRAGMA user_version=99")
        newer = shutil.copytree(state, tmp_path / "newer")  # as a crash would leave it
    before = contents(newer)
    with pytest.raises(StoreError, match="format 99, from a newer probed"):
        Store.open(newer, retention_s=1)
    with pytest.raises(StoreError, match="newer"):
        read_incidents(newer)
    assert contents(newer) == before


@pytest.mark.parametrize("garbage", [b"", b"garbage" * 1000, b"SQLite format 3\0" + b"\0" * 999])
async def test_a_ruined_file_is_set_aside_with_its_log(reopen, state, garbage):
    state.mkdir()
    (state / "probed.db").write_bytes(garbage)
    (state / "probed.db-wal").write_bytes(b"log")
    with pytest.raises(StoreError, match="cannot read"):
        read_incidents(state)
    store = await reopen()
    aside, log = sorted(state.glob("*.corrupt-*"))
    assert (aside.read_bytes(), log.read_bytes()) == (garbage, b"log")
    assert aside.name in store.problem
    assert store.ledger_lost
    await store.record(attempt())
    aside.unlink()
    await until(lambda: store.problem is None)
    assert ids(await reopen()) == ["a"]


async def test_the_ledger_is_salvaged(used, reopen, state):
    ruin_table(state, "samples")
    store = await reopen()
    assert "corrupt" in store.problem
    assert not store.ledger_lost
    store = await reopen()
    assert (ids(store), store.get("pause", "chat")) == (["a"], {"until": 1})
    assert len(await store.incidents()) == 1


async def test_the_ledger_is_salvaged_from_a_file_cut_short(used, reopen, state):
    file = state / "probed.db"
    file.write_bytes(file.read_bytes()[: 4 * PAGE])
    store = await reopen()
    assert (ids(store), "corrupt" in store.problem) == (["a"], True)


async def test_a_ruined_ledger_is_lost(used, reopen, state):
    ruin_table(state, "ledger")
    store = await reopen()
    assert (store.ledger_lost, store.get("pause", "chat")) == (True, {"until": 1})


async def test_the_spare_replaces_a_ruined_ledger(runtime, used, reopen, state):
    ruin_table(state, "ledger")
    store = await reopen()
    assert (store.ledger_lost, ids(store)) == (False, ["a"])


@pytest.mark.parametrize("table", ["ledger", "samples"])
async def test_corruption_found_later(used, reopen, state, table):
    store = await reopen()
    ruin_table(state, table)
    await store.history("chat", 0)
    await store.record(attempt("b"))
    assert "corrupt" in store.problem
    assert not store.ledger_lost
    assert len(list(state.glob("*.corrupt-*"))) == 1
    assert ids(await reopen()) == ["a", "b"]


async def test_a_folder_that_is_deleted_is_written_anew(used, reopen, state):
    store = await reopen()
    shutil.rmtree(state)
    await store.record(attempt("b"))
    assert store.problem is None
    with pytest.raises(StoreError):
        Store.open(state, retention_s=1)
    store = await reopen()
    assert (ids(store), store.get("pause", "chat")) == (["a", "b"], {"until": 1})


async def test_without_a_folder_it_works_from_memory_and_catches_up(
    reopen, state, monkeypatch, caplog
):
    monkeypatch.setattr(disk, "RETRY_EVERY_S", 0)
    monkeypatch.setattr(disk, "TICK_S", 0.01)
    state.write_text("in the way")
    store = await reopen()
    assert str(state) in store.problem
    assert store.ledger_lost  # the run before may have been in the same plight
    caplog.clear()
    store.put("pause", "chat", {})
    store.add_sample("chat", sample(time.time()))
    store.save_incident(incident())
    await store.record(attempt())
    for _ in ("from memory", "from the disk"):
        assert (ids(store), store.keys("pause")) == (["a"], ["chat"])
        assert len(await store.history("chat", 0)) == len(await store.incidents()) == 1
        if state.is_file():
            state.unlink()
            await until(lambda store=store: store.problem is None)
            store = await reopen()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


async def test_the_spare_outlives_a_run_on_a_full_disk(runtime, used, reopen, full):
    full.on = True
    store = await reopen()
    await store.record(attempt("b"))
    await store.record(attempt("a", outcome=Outcome.CURED))
    with next(runtime.iterdir()).open("a") as file:
        file.write('{"torn')
    store = await reopen()
    assert "No space left" in store.problem
    assert (store.ledger_lost, ids(store)) == (False, ["a", "b"])
    full.on = False
    await store.close()
    shutil.rmtree(runtime)
    store = await reopen()
    assert [a.outcome for a in store.attempts(UNIT)] == [Outcome.CURED, Outcome.PENDING]


async def test_a_first_start_without_a_folder_loses_nothing_if_there_is_a_spare(
    runtime, reopen, state
):
    state.write_text("in the way")
    store = await reopen()
    assert not store.ledger_lost
    await store.record(attempt())
    store = await reopen()
    assert (store.ledger_lost, ids(store)) == (False, ["a"])


async def test_a_hung_disk_holds_up_nothing(reopen, monkeypatch):
    store, released = await reopen(), threading.Event()
    write = database.Database.write
    monkeypatch.setattr(database.Database, "write", lambda *args: released.wait() and write(*args))
    with monkeypatch.context() as impatient:
        impatient.setattr(disk, "WAIT_MAX_S", 0.05)
        await store.record(attempt())
        store.add_sample("chat", sample(1))
        assert await store.history("chat", 0) == [sample(1)]
    assert "no answer" in store.problem
    released.set()
    await store.flush()
    assert store.problem is None
    assert ids(await reopen()) == ["a"]


async def test_a_read_that_races_with_close_is_no_fault(reopen):
    store = await reopen()
    assert await asyncio.gather(store.close(), store.incidents()) == [None, []]
    assert store.problem is None


async def test_a_cancelled_record_is_still_written(reopen):
    store = await reopen()
    task = asyncio.create_task(store.record(attempt()))
    await asyncio.sleep(0)
    task.cancel()
    assert ids(await reopen()) == ["a"]


def edit_record(state, table, column, path, value):
    with closing(sqlite3.connect(state / "probed.db")) as sql, sql:
        sql.execute(f"UPDATE {table} SET {column} = json_set({column}, ?, ?)", (path, value))


async def test_a_field_of_the_wrong_type_costs_only_that_field(used, reopen, state):
    edit_record(state, "ledger", "entry", "$.attempt.model", None)
    edit_record(state, "incidents", "body", "$.reason", 3)
    edit_record(state, "incidents", "body", "$.recover_s", "soon")
    store = await reopen()
    [found] = await store.incidents()
    assert (store.problem, store.ledger_lost) == (None, False)
    assert store.attempts(UNIT) == [attempt(model="")]
    assert found == incident(at=found.at, reason="")


@pytest.mark.parametrize("path", ["$.attempt.began", "$.attempt.outcome", "$.attempt"])
async def test_an_attempt_that_cannot_be_counted_means_a_lost_ledger(used, reopen, state, path):
    edit_record(state, "ledger", "entry", path, "damaged")
    store = await reopen()
    assert (store.ledger_lost, "corrupt" in store.problem) == (True, True)
    assert len(await store.incidents()) == 1
