"""An older release's store is copied before it is converted."""

import logging
import shutil
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from probed.store import Store, StoreError, database, read_documents, read_incidents, read_past
from probed.store.copies import COPIES_MAX
from tests.unit.store.records import attempt, clock, ids

NOON, DAY = 1_800_000_000, 86400
FORMATS = {"0.1.0": 1, "0.2.0": 2}
every_release = pytest.mark.parametrize("release", FORMATS)


def place(state, release):
    state.mkdir(exist_ok=True)
    recorded = Path(__file__).parents[2] / f"daemon/state-{release}.db"
    return Path(shutil.copy(recorded, state / "probed.db"))


def dump(file):
    """The format, and every table and row."""
    with closing(sqlite3.connect(file)) as sql:
        return sql.execute("PRAGMA user_version").fetchone()[0], list(sql.iterdump())


def beside(state):
    return sorted(path for path in state.iterdir() if path.name != "probed.db")


def on_day(number):
    return {"clock": clock(f"boot {number}", 50, NOON + number * DAY), "retention_s": 30 * DAY}


def sqlite_error(text, code):
    error = sqlite3.OperationalError(text)
    error.sqlite_errorcode = code
    return error


@every_release
async def test_the_copy_is_whole_and_private_and_made_once(reopen, state, release, caplog):
    caplog.set_level(logging.INFO)
    before = dump(file := place(state, release))
    for _ in range(2):
        store = await reopen(**on_day(0))
        await store.record(attempt())
        assert store.problem is None
    [copy] = beside(state)
    assert copy.name == f"probed.db.format-{FORMATS[release]}-20270115T080000Z-1"
    assert (dump(copy), stat.S_IMODE(copy.stat().st_mode)) == (before, 0o600)
    assert dump(file)[0] > max(FORMATS.values())  # so they refuse it, and do not call it corrupt
    [line] = caplog.messages
    assert str(copy) in line and "deleted in 30d" in line


async def test_a_store_of_this_release_is_not_copied(reopen, state):
    for _ in range(2):
        await (await reopen()).record(attempt())
    assert beside(state) == []


async def test_the_copy_has_what_is_only_in_a_write_ahead_log(reopen, state, tmp_path):
    with closing(sqlite3.connect(place(tmp_path / "live", "0.2.0"))) as sql:
        sql.executescript("PRAGMA journal_mode=wal; UPDATE samples SET tokens_per_s = 1234.5")
        before = list(sql.iterdump())
        shutil.copytree(tmp_path / "live", state)  # as a crash would leave it
    await (await reopen()).close()
    [copy] = beside(state)
    assert dump(copy) == (2, before)


@every_release
def test_commands_that_read_change_nothing(state, release):
    before = (file := place(state, release)).read_bytes()
    assert read_incidents(state) and read_documents(state, "pause")
    with suppress(StoreError):  # format 1 has no outages
        read_past(state, None, 0, 1e10)
    assert (file.read_bytes(), beside(state)) == (before, [])


@every_release
@pytest.mark.parametrize("fault", ["no room", "fails halfway"])
@pytest.mark.usefixtures("runtime")
async def test_without_a_copy_nothing_is_converted(reopen, state, release, fault, monkeypatch):
    def halfway(_, draft):
        draft.write_bytes(b"half")
        raise sqlite_error("SQL logic error", sqlite3.SQLITE_ERROR)  # as of a corrupt store

    file = place(state, release)
    content, before = file.read_bytes(), dump(file)
    with monkeypatch.context() as patched:
        if fault == "no room":
            room = SimpleNamespace(total=1 << 30, free=len(content) - 1)
            patched.setattr(shutil, "disk_usage", lambda _: room)
        else:
            patched.setattr(database.Database, "back_up", halfway)
        store = await reopen(retention_s=1e10)
        await store.record(attempt("during", unit="new"))
        assert "must be copied first" in store.problem and "works from memory" in store.problem
        assert store.keys("pause") and await store.incidents() and not store.ledger_lost
        assert (file.read_bytes(), beside(state)) == (content, [])
    await store.flush()
    assert store.problem is None
    assert list(map(dump, beside(state))) == [before]
    assert ids(await reopen(), "new") == ["during"]


async def test_a_conversion_that_is_tried_again_makes_no_second_copy(reopen, state, monkeypatch):
    place(state, "0.2.0")
    full = sqlite_error("database or disk is full", sqlite3.SQLITE_FULL)
    with monkeypatch.context() as patched:
        patched.setattr(database.ReportTables, "write", Mock(side_effect=full))
        store = await reopen()
        await store.flush()
        assert "disk is full" in store.problem
    await store.flush()
    assert (store.problem, len(beside(state))) == (None, 1)


async def test_going_back_and_upgrading_again_overwrites_no_copy(reopen, state):
    first = dump(file := place(state, "0.2.0"))
    await (await reopen(**on_day(0))).close()
    shutil.copy(beside(state)[0], file)
    with closing(sqlite3.connect(file)) as sql, sql:
        sql.execute("DELETE FROM samples")
    second = dump(file)
    await reopen(**on_day(0))  # even within the same second
    assert list(map(dump, beside(state))) == [first, second]


async def test_the_latest_copies_of_each_format_are_kept(reopen, state):
    for day, release in enumerate(["0.1.0", *["0.2.0"] * (COPIES_MAX + 1)]):
        place(state, release)
        await (await reopen(**on_day(day))).close()
    kept = [path.name.removeprefix("probed.db.format-")[:10] for path in beside(state)]
    assert kept == ["1-20270115", *(f"2-202701{17 + n}" for n in range(COPIES_MAX))]


async def test_a_copy_expires_with_the_retention_unless_it_is_renamed(reopen, state):
    place(state, "0.2.0")
    await reopen(**on_day(0))
    [copy] = beside(state)
    mine = Path(shutil.copy(copy, f"{copy}.keep"))
    await reopen(**on_day(29))
    assert beside(state) == [copy, mine]
    await reopen(**on_day(31))
    assert beside(state) == [mine]


async def test_the_error_for_a_newer_store_names_a_way_back_that_works(reopen, state):
    store, file = await reopen(), state / "probed.db"
    await store.record(attempt())
    await store.close()
    ours = file.read_bytes()
    with closing(sqlite3.connect(file)) as sql:
        sql.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="a backup from before the upgrade"):
        Store.open(state, retention_s=1)

    (state / "probed.db.format-1-20270101T000000Z-1").write_text("older")
    (state / f"probed.db.format-{database.FORMAT}-20270102T000000Z-1").write_bytes(ours)
    (state / "probed.db.format-98-20270103T000000Z-1").write_text("too new")
    with pytest.raises(StoreError) as refusal:
        Store.open(state, retention_s=1)
    command = str(refusal.value).split("`")[1].removeprefix("sudo ")
    subprocess.run(command.replace("sudo ", ""), shell=True, check=True)
    assert ids(await reopen()) == ["a"]
