"""A probed that may not have the state folder or the port says so, and disturbs nothing."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.daemon import Restarter
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("shared", "fix"),
    [("folder", "its own state_dir"), ("link", "its own state_dir"), ("port", "change `listen`")],
)
async def test_a_second_probed_is_refused_and_the_first_goes_on(tmp_path, shared, fix):
    (tmp_path / "second").mkdir()
    async with (
        FakeVllm() as server,
        FakeVllm(text="GGGG") as other,
        Restarter(server.heal) as cure,
        Process(tmp_path, chat={"url": server.url, **cure.config}) as first,
    ):
        await first.reaches("healthy")
        token = (first.state / "token").read_text()
        (tmp_path / "link").symlink_to(first.state)
        top = {
            "folder": {"state_dir": str(first.state)},
            "link": {"state_dir": str(tmp_path / "link")},
            "port": {"listen": first.url.removeprefix("http://")},
        }[shared]
        target = {"url": other.url, "grace": 0, **cure.config}
        second = Process(tmp_path / "second", top, chat=target).launch()

        assert await second.exit_code() == 3
        [line] = second.log.splitlines()
        assert "another probed" in line and fix in line
        assert (other.requests, cure.count) == ([], 0)
        assert (first.state / "address").read_text().strip() == first.url
        assert (first.state / "token").read_text() == token

        server.text = "GGGG"
        await first.reaches("healthy", restarts=1)
        assert await first.problems() == ""


async def test_a_store_from_a_newer_probed_is_refused_and_untouched(tmp_path):
    async with FakeVllm() as server:
        async with Process(tmp_path, chat={"url": server.url}) as daemon:
            await daemon.reaches("healthy")
            assert await daemon.stop() == 0
        with closing(sqlite3.connect(daemon.state / "probed.db")) as database:
            database.execute("PRAGMA user_version = 99")
        before = contents(daemon.state)
        server.requests.clear()

        assert await daemon.launch().exit_code() == 3
        [line] = daemon.log.splitlines()
        assert "from a newer probed" in line and "upgrade" in line
        assert contents(daemon.state) == before
        assert server.requests == []
