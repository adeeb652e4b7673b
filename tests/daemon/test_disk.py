"""On a broken store, probed keeps probing, says so, and still bounds its restarts.

Real full and read-only file systems need root, and are in tests/e2e/test_daemon_faults.py.
"""

import resource
import shutil
import signal
import threading

import pytest

from probed.recovery import ledger
from probed.store import disk
from probed.store.database import Database
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process, eventually, probed_again

GARBAGE = b"not a database " * 1000


@pytest.fixture
async def server():
    async with FakeVllm() as server:
        yield server


@pytest.fixture
async def restarter(server):
    async with Restarter(server.heal) as restarter:
        yield restarter


@pytest.fixture
def chat(server, restarter):
    return {"url": server.url, "max_restarts": 2, "grace": 0, **restarter.config}


async def break_and_heal(daemon, server, restarts):
    await daemon.reaches("healthy")
    server.text = "GGGGGGGG"
    await daemon.reaches("healthy", restarts=restarts)


async def break_and_be_held(daemon, server, hold="budget"):
    server.text = "GGGGGGGG"
    await daemon.reaches("gave_up" if hold == "budget" else "unhealthy", hold=hold)
    await probed_again(server)


async def test_writes_that_fail_are_made_good_later(tmp_path, server, restarter, chat):
    async with Process(tmp_path, chat=chat) as daemon:
        # Room for the log, but not for the database's later pages.
        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
        await break_and_heal(daemon, server, restarts=1)
        await break_and_heal(daemon, server, restarts=2)
        await break_and_be_held(daemon, server)
        assert "cannot write" in await daemon.problems()
        assert daemon.log.count("cannot write") == 1
        assert await daemon.outcomes() == ["cured", "cured"]

        resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        await daemon.call("POST", "/targets/chat/rebaseline")  # sooner than its own next try
        await eventually(daemon.problems, lambda problems: not problems)
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        await break_and_be_held(daemon, server)
        assert await daemon.outcomes() == ["cured", "cured"]
        assert restarter.count == 2


async def test_a_state_folder_that_cannot_be_made(tmp_path, server, restarter, chat):
    (tmp_path / "file").touch()
    top, env = {"state_dir": str(tmp_path / "file/state")}, {"RUNTIME_DIRECTORY": str(tmp_path)}
    async with Process(tmp_path, top, env=env, chat=chat) as daemon:
        for restarts in (1, 2):
            await break_and_heal(daemon, server, restarts)
            await daemon.stop(signal.SIGKILL)
            await daemon.start()
        await daemon.reaches("healthy")
        await break_and_be_held(daemon, server)
        assert "cannot write" in await daemon.problems()
        assert restarter.count == 2
        assert await daemon.stop() == 0


async def test_with_nowhere_to_write_a_crash_loop_restarts_nothing(
    tmp_path, server, restarter, chat
):
    (tmp_path / "file").touch()
    top = {"state_dir": str(tmp_path / "file/state")}
    async with Process(tmp_path, top, chat=chat | {"cooldown": "1h"}) as daemon:
        await break_and_be_held(daemon, server, "cooldown")
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        await break_and_be_held(daemon, server, "cooldown")
        assert restarter.count == 0


async def test_a_database_ruined_while_probed_was_down(tmp_path, server, restarter, chat):
    async with Process(tmp_path, chat=chat | {"cooldown": "1h"}) as daemon:
        await break_and_heal(daemon, server, restarts=1)
        await daemon.stop()
        (daemon.state / "probed.db").write_bytes(GARBAGE)
        await daemon.start()

        [aside] = daemon.state.glob("probed.db.corrupt-*")
        assert aside.read_bytes() == GARBAGE
        assert aside.name in await daemon.problems() and aside.name in daemon.log
        await break_and_be_held(daemon, server, "cooldown")

        await daemon.stop(signal.SIGKILL)  # the new, empty ledger must not pass for the whole
        await daemon.start()
        await daemon.shows(lambda status: status["hold"] or restarter.count > 1)
        assert restarter.count == 1


@pytest.mark.parametrize("harm", ["overwritten", "deleted"])
async def test_a_store_ruined_under_a_running_probed(tmp_path, server, restarter, chat, harm):
    async with Process(tmp_path, chat=chat) as daemon:
        await break_and_heal(daemon, server, restarts=1)
        await daemon.call("POST", "/targets/chat/rebaseline")  # returns once all is written
        if harm == "overwritten":
            (daemon.state / "probed.db").write_bytes(GARBAGE)
        else:
            shutil.rmtree(daemon.state)
        await break_and_heal(daemon, server, restarts=2)
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        await daemon.reaches("healthy")
        await break_and_be_held(daemon, server)
        assert restarter.count == 2
        assert len(list(daemon.state.glob("probed.db.corrupt-*[0-9]"))) == (harm == "overwritten")


async def test_a_disk_that_hangs_stops_no_cure(tmp_path, server, restarter, chat, monkeypatch):
    answers, write = threading.Event(), Database.write
    monkeypatch.setattr(ledger, "HOLD_INTERVALS", 10**9)
    async with probed(tmp_path, chat=chat) as daemon:
        try:
            monkeypatch.setattr(disk, "WAIT_MAX_S", 0.2)
            monkeypatch.setattr(Database, "write", lambda *args: answers.wait() and write(*args))
            await break_and_heal(daemon, server, restarts=1)
            await break_and_heal(daemon, server, restarts=2)
            await break_and_be_held(daemon, server)
            assert "no answer" in (await daemon.core.snapshot()).problems[0]
        finally:
            monkeypatch.undo()
            answers.set()
    async with probed(tmp_path, chat=chat) as daemon:
        await break_and_be_held(daemon, server)
    assert restarter.count == 2
