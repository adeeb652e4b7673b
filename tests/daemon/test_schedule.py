"""When probes run, and that systemd's watchdog hears from probed only while they do."""

import asyncio
import signal
import socket

import pytest

from probed.daemon.app import SPREAD_MAX_S
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process, eventually, probed_again
from tests.support.waiting import until


@pytest.fixture
async def server():
    async with FakeVllm() as server:
        yield server


@pytest.mark.parametrize("interval_s", [5, 3600])
@pytest.mark.virtual_time
async def test_first_probes_are_spread_and_the_first_is_at_once(tmp_path, server, interval_s):
    targets = {f"t{n}": {"url": server.url, "interval": interval_s} for n in range(5)}
    async with probed(tmp_path, **targets) as daemon:
        first, *others = (daemon.core.schedule.due_in_s(name) for name in targets)
        gap_s = min(interval_s, SPREAD_MAX_S) / len(targets)
        assert first == 0
        assert [others[-1] - due for due in others] == pytest.approx(
            [3 * gap_s, 2 * gap_s, gap_s, 0], abs=gap_s / 2
        )
        await until(lambda: daemon.probe_count("t0"))


@pytest.mark.virtual_time
async def test_a_late_run_is_not_dropped(tmp_path, server, virtual_clock):
    """APScheduler's default drops one that is over a second late; the next is an hour away."""
    async with probed(tmp_path, chat={"url": server.url, "interval": "1h"}) as daemon:
        virtual_clock.now += 1.5
        assert server.requests == []
        await daemon.probes(1)


@pytest.mark.virtual_time
async def test_missed_runs_are_not_made_up(tmp_path, server):
    async with probed(tmp_path, chat={"url": server.url, "interval": "1h"}) as daemon:
        runs = []
        daemon.core.schedule.add("behind", lambda: runs.append("run"), 3600, -400 * 86400 - 1800)
        await daemon.probes(1)
        assert runs == ["run"]


async def test_one_probe_is_in_flight_however_many_are_asked_for(tmp_path, server):
    server.hang = True
    async with FakeVllm() as other:
        targets = {"chat": {"url": server.url, "timeout": "1h"}, "other": {"url": other.url}}
        async with Process(tmp_path, **targets) as daemon:
            await until(lambda: server.chats)
            await daemon.call("POST", "/targets/chat/probe")
            await daemon.call("POST", "/targets/chat/replies", {"text": "G" * 500})
            await daemon.call("POST", "/targets/chat/resume")
            await daemon.reload(**targets | {"chat": targets["chat"] | {"interval": 0.01}})
            await probed_again(other, 20)
            assert len(server.chats) == 1
            server.heal()
            await probed_again(server)


async def test_a_frozen_probed_does_not_blame_the_server(tmp_path, server):
    """Its time-out passes while the reply lies unread, as when probed is swapped out."""
    async with Restarter() as never:
        chat = {"url": server.url, "timeout": 2, "turn_wait": 0, "failure_threshold": 1}
        async with Process(tmp_path, chat=chat | never.config) as daemon:
            await daemon.reaches("healthy", verdict="ok")
            server.hang = True
            await probed_again(server, 1)
            daemon.signal(signal.SIGSTOP)
            server.heal()
            await asyncio.sleep(chat["timeout"] + 0.5)
            daemon.signal(signal.SIGCONT)
            await probed_again(server)
            assert never.count == 0


# APScheduler runs no job once the file exists, though the event loop goes on.
STUCK = """
import os, probed.daemon.schedule as schedule
schedule.OVERDUE_S = 1
work = schedule.AsyncIOScheduler._process_jobs
schedule.AsyncIOScheduler._process_jobs = lambda self: None if os.path.exists({!r}) else work(self)
"""


async def test_the_watchdog_is_pinged_only_while_probes_are_scheduled(tmp_path, server):
    def heard():
        messages = []
        while True:
            try:
                messages.append(systemd.recv(4096).decode())
            except BlockingIOError:
                return messages

    stuck = tmp_path / "stuck"
    env = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "400000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(env["NOTIFY_SOCKET"])
        chat = {"url": server.url, "timeout": "1h"}
        async with Process(
            tmp_path, env=env, prelude=STUCK.format(str(stuck)), chat=chat
        ) as daemon:
            await until(lambda: "READY=1" in heard())
            await until(lambda: "STATUS=1 healthy" in heard())
            server.hang = True  # a server's hang is not probed's
            for _ in range(15):
                await until(lambda: "WATCHDOG=1" in heard())

            stuck.touch()
            await eventually(lambda: daemon.call("GET", "/health"), lambda got: got[0] == 503)
            heard()
            await asyncio.sleep(1)  # ten pings' worth
            assert "WATCHDOG=1" not in heard()
