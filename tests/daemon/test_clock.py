"""The wall clock may do anything: probes keep their pace, and no wait ends early."""

import signal
from datetime import datetime

import pytest

from tests.support.clocks import Clocks
from tests.support.daemon import Restarter
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process, probed_again

DAY_S = 86400
STEPS = pytest.mark.parametrize("step_s", [-400 * DAY_S, 400 * DAY_S], ids=["back", "forward"])


@pytest.fixture
async def server():
    async with FakeVllm() as server:
        yield server


@pytest.fixture
def clocks(tmp_path):
    return Clocks(tmp_path)


async def wall_clock(daemon):
    return datetime.fromisoformat((await daemon.get("/status"))["time"]).timestamp()


@STEPS
async def test_a_step_ends_no_wait_and_stops_no_probe(tmp_path, server, clocks, step_s):
    holds = {"budget": {"max_restarts": 1}, "cooldown": {"cooldown": "1h"}, "paused": {}}
    async with (
        FakeVllm(loading=True) as loading,
        FakeVllm() as healthy,
        Restarter() as budget,
        Restarter() as cooldown,
        Restarter() as never,
    ):
        restarters = {"budget": budget, "cooldown": cooldown, "paused": never}
        targets = {
            hold: {"url": server.url, "grace": 0, **restarters[hold].config, **settings}
            for hold, settings in holds.items()
        }
        targets["loading"] = {"url": loading.url, "grace": "1h", "restart_command": ["true"]}
        targets["healthy"] = {"url": healthy.url}

        async def all_is_held():
            for hold in holds:
                await daemon.shows(lambda status, hold=hold: status["hold"] == hold, hold)
            await probed_again(healthy)
            await daemon.reaches("starting", "loading", restarts=0)
            assert (budget.count, cooldown.count, never.count) == (1, 1, 0)

        async with Process(tmp_path, prelude=clocks.prelude, **targets) as daemon:
            await daemon.call("POST", "/targets/paused/pause", {"for": "1h"})
            server.text = "GGGGGGGG"
            await all_is_held()
            before = await wall_clock(daemon)

            clocks.step(step_s)
            await daemon.says("the clock stepped")
            assert await wall_clock(daemon) - before == pytest.approx(step_s, abs=600)
            await all_is_held()
            assert (await daemon.call("GET", "/health"))[0] == 200
            assert 0 <= (await daemon.status("healthy"))["last_probe"]["age_s"] < 600


@STEPS
async def test_a_step_and_a_crash_refill_no_budget(tmp_path, server, clocks, step_s):
    server.text = "GGGGGGGG"
    async with Restarter() as restarter:
        chat = {"url": server.url, "grace": 0, "max_restarts": 1, **restarter.config}
        async with Process(tmp_path, prelude=clocks.prelude, chat=chat) as daemon:
            await daemon.reaches("gave_up")
            await daemon.stop(signal.SIGKILL)
            clocks.step(step_s)
            await daemon.start()
            await daemon.reaches("gave_up", hold="budget", restarts=1)
            await probed_again(server)
            assert restarter.count == 1


@STEPS
async def test_a_pause_keeps_its_length_over_a_step_and_a_crash(tmp_path, server, clocks, step_s):
    async with Process(tmp_path, prelude=clocks.prelude, chat={"url": server.url}) as daemon:
        await daemon.call("POST", "/targets/chat/pause", {"for": "1h"})
        clocks.step(step_s)
        await daemon.stop(signal.SIGKILL)
        await daemon.start()
        until = (await daemon.status())["paused_until"]
        assert until, "the pause is gone"
        left_s = datetime.fromisoformat(until).timestamp() - await wall_clock(daemon)
        assert left_s == pytest.approx(3600, abs=600)


async def test_a_step_that_is_undone_at_once(tmp_path, server, clocks):
    """It may come and go between two looks at the clock, with probes scheduled in between."""
    async with Process(tmp_path, prelude=clocks.prelude, chat={"url": server.url}) as daemon:
        await daemon.reaches("healthy")
        for _ in range(3):
            clocks.step(DAY_S)
            await probed_again(server, 2)
            clocks.step(-DAY_S)
            await probed_again(server, 5)


async def test_a_step_back_during_start_up(tmp_path, server, clocks):
    """As when NTP first answers, early in a boot."""
    step = f"""
import sys
from pathlib import Path
from tests.support.clocks import Clocks
sys.addaudithook(
    lambda event, _: event == "socket.bind" and Clocks(Path({str(tmp_path)!r})).step(-3600)
)"""
    prelude = f"{clocks.prelude}\nimport probed.daemon.run{step}"
    async with Process(tmp_path, prelude=prelude, chat={"url": server.url}):
        await probed_again(server)


async def test_a_step_forward_brings_no_probe_forward(tmp_path, server, clocks):
    """Or every target would be probed in the same instant."""
    async with FakeVllm() as rare:
        targets = {"rare": {"url": rare.url, "interval": "1h"}, "often": {"url": server.url}}
        async with Process(tmp_path, prelude=clocks.prelude, **targets) as daemon:
            await daemon.reaches("healthy", "rare")
            asked = len(rare.chats)
            clocks.step(DAY_S)
            await daemon.says("the clock stepped forward")
            await probed_again(server)
            assert len(rare.chats) == asked


async def test_a_server_that_suspend_broke_is_healed_at_once(tmp_path, server, clocks):
    async with Restarter(server.heal) as restarter:
        chat = {"url": server.url, "interval": "1h", **restarter.config}
        async with Process(tmp_path, prelude=clocks.prelude, chat=chat) as daemon:
            await daemon.reaches("healthy")
            server.text = "GGGGGGGG"
            clocks.suspend(60)
            await daemon.reaches("healthy", restarts=1)
            assert "resumed after 1m of suspend" in daemon.log


@pytest.mark.parametrize("zone", ["UTC+3", "CET-1CEST,M3.5.0,M10.5.0/3", "Nowhere/Land"])
async def test_any_time_zone(tmp_path, server, zone):
    async with Process(tmp_path, env={"TZ": zone}, chat={"url": server.url}) as daemon:
        await probed_again(server, 5)
        assert await wall_clock(daemon) == pytest.approx(datetime.now().timestamp(), abs=600)
