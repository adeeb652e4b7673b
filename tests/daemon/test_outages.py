"""Every outage is on record, from its first failure to its cure. Default timings."""

import asyncio
import time

import aiohttp
import pytest

from probed.host.memory import MemoryUse
from probed.model.traffic import Report
from probed.model.units import Phase
from tests.support.daemon import Running, probed
from tests.support.fake_servers import FakeOllama

pytestmark = pytest.mark.virtual_time

GARBAGE, DAY_S = "G" * 30, 86400


async def report(daemon, query="since=30d"):
    async with aiohttp.ClientSession() as session, session.get(f"{daemon.url}/report?{query}") as r:
        return await r.json()


async def outages(daemon, *keys):
    """Oldest first."""
    await asyncio.sleep(0.01)
    return [tuple(map(each.get, keys)) for each in reversed((await report(daemon))["outages"])]


def about(seconds, within=1.5):
    return pytest.approx(seconds, abs=within)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(Running, "patience_s", 600)


async def test_a_sound_server_has_none(watch, server):
    async with watch(server) as daemon:
        await asyncio.sleep(605)
        chat = (await report(daemon))["targets"]["chat"]
    assert (chat["availability"], chat["outages"], chat["bad_replies"]) == (1, 0, None)
    assert chat["watched_s"] == about(605)


async def test_a_held_restart_is_part_of_the_outage(watch, server, unit):
    async with watch(server) as daemon:
        await asyncio.sleep(600)
        await daemon.core.pause("chat", 150)
        server.text, unit.restart_s = GARBAGE, 7
        await daemon.reaches("suspect")
        began = time.monotonic()
        for _ in range(5):
            daemon.core.report("chat", Report(text=GARBAGE))
        daemon.core.report("chat", Report(error="HTTP 400: your prompt is too long"))
        await daemon.reaches("healthy")
        lasted_s = time.monotonic() - began
        [incident] = await daemon.incidents()
        keys = "cause", "down_s", "notice_s", "ended_by", "holds", "incidents", "bad_replies"
        assert await outages(daemon, *keys) == [
            ("char_run", about(lasted_s), about(3, 3), "probed", ["paused"], [incident.id], 5)
        ]
        chat = (await report(daemon))["targets"]["chat"]
    assert lasted_s > 120 and incident.recover_s < 10
    assert chat["availability"] == about(1 - lasted_s / chat["watched_s"], 0.005)
    assert (chat["causes"], chat["cure_s"]) == ({"char_run": 1}, about(lasted_s))
    assert chat["bad_replies"] == 5


async def test_what_a_dry_run_would_have_done(tmp_path, server, unit):
    top = {"defaults": {}, "dry_run": True}
    async with probed(tmp_path, top, chat={"url": server.url, "unit": unit.name}) as daemon:
        await daemon.probes(1)
        server.text = GARBAGE
        await daemon.reaches("unhealthy")
        assert await outages(daemon, "holds", "ended", "ended_by") == [(["dry_run"], None, None)]
        server.heal()
        await daemon.reaches("healthy")
        assert await outages(daemon, "holds", "ended_by") == [(["dry_run"], "itself")]


async def test_a_crash_that_systemd_healed_between_two_probes(watch, server, unit):
    async with watch(server) as daemon:
        await daemon.probes(2)
        await asyncio.sleep(20)
        unit.started, unit.status = time.monotonic(), {"auto_restarts": 1}
        await daemon.probes(1)
        found = await outages(daemon, "cause", "down_s", "ended_by")
    assert found == [("crash", about(10), "service_manager")]


async def test_a_crash_is_one_outage_however_it_is_first_seen(watch, server, unit):
    async with watch(server) as daemon:
        await daemon.probes(2)
        await daemon.core.pause("chat", 3600)
        await server.stop()
        unit.phase = Phase.CRASHED
        await daemon.reaches("unhealthy")
        unit.phase, unit.started = Phase.RUNNING, time.monotonic()
        unit.status = {"auto_restarts": 1}
        await asyncio.sleep(60)
        await server.start()
        await daemon.reaches("healthy")
        assert await outages(daemon, "cause", "ended_by") == [("crash", "service_manager")]


@pytest.mark.parametrize(("unasked", "cause"), [(False, "stopped"), (True, "exit")])
async def test_only_a_stop_that_nobody_asked_for_counts(watch, server, unit, unasked, cause):
    async with watch(server) as daemon:
        await asyncio.sleep(600)
        await server.stop()
        unit.phase, unit.status = Phase.STOPPED, {"unasked": unasked}
        await daemon.reaches("stopped")
        await asyncio.sleep(2000)
        unit.phase, unit.started, unit.status = Phase.RUNNING, time.monotonic(), {}
        await asyncio.sleep(40)
        await server.start()
        await daemon.reaches("healthy")
        found = await outages(daemon, "cause", "down_s", "ended_by")
        chat = (await report(daemon))["targets"]["chat"]
    assert found == [(cause, about(2040, 5), "operator")]
    assert (chat["outages"], chat["availability"] < 0.5) == (unasked, unasked)
    assert unasked or chat["availability"] == 1


@pytest.mark.parametrize(
    ("stop_s", "causes"), [(60, ["char_run"]), (7200, ["char_run", "stopped"])]
)
async def test_an_operators_repair_is_part_of_it_but_not_a_long_stop(
    watch, server, unit, stop_s, causes
):
    async with watch(server) as daemon:
        await daemon.probes(1)
        await daemon.core.pause("chat", DAY_S)
        server.text = GARBAGE
        await daemon.reaches("unhealthy")
        await server.stop()
        unit.phase = Phase.STOPPED
        await asyncio.sleep(stop_s)
        server.heal()
        await server.start()
        unit.phase, unit.started = Phase.RUNNING, time.monotonic()
        await daemon.reaches("healthy")
        assert await outages(daemon, "cause", "ended_by") == [(c, "operator") for c in causes]
        assert 30 < (await report(daemon))["targets"]["chat"]["down_s"] < 120


async def test_a_start_that_goes_wrong_is_no_longer_planned(watch, server, unit):
    async with watch(server, grace=60) as daemon:
        await daemon.probes(1)
        await server.stop()
        unit.started, unit.on_restart = (
            time.monotonic(),
            lambda: asyncio.create_task(server.start()),
        )
        await daemon.reaches("starting")
        await daemon.reaches("healthy")
        found = await outages(daemon, "cause", "ended_by", "down_s")
        chat = (await report(daemon))["targets"]["chat"]
    assert found == [("stopped", "operator", about(0)), ("refused", "probed", about(75, 10))]
    assert chat["availability"] < 0.1


async def test_a_short_range_is_exact_after_a_stop_and_an_absence_of_probed(watch, server, unit):
    async with watch(server, interval="5m") as daemon:
        await daemon.probes(1)
    await asyncio.sleep(5 * 3600)
    async with watch(server, interval="5m") as daemon:
        await server.stop()
        unit.phase = Phase.STOPPED
        await asyncio.sleep(3 * 3600 + 1)
        await server.start()
        unit.phase = Phase.RUNNING
        await asyncio.sleep(1800)
        watched = [(await report(daemon, f"since={s}"))["targets"]["chat"] for s in ("20m", "2h")]
    assert [each["watched_s"] for each in watched] == [about(1200, 5), about(1500, 305)]


async def test_a_busy_or_sleeping_server_is_not_down(watch, server):
    async with watch(server) as daemon:
        await daemon.probes(1)
        server.busy = "moving"
        await asyncio.sleep(600)
        server.busy = None
        await daemon.reaches("healthy")
        assert await outages(daemon, "cause") == []
    async with FakeOllama(idle_s=60) as ollama, watch(ollama) as daemon:
        await asyncio.sleep(300)
        assert (daemon.status().state, await outages(daemon, "cause")) == ("asleep", [])


async def test_a_hang_begins_with_the_probe_that_got_no_reply(watch, server):
    async with watch(server) as daemon:
        await daemon.probes(1)
        server.hang, began = True, time.monotonic() + 30
        await daemon.shows(lambda status: status.state != "healthy")
        await daemon.reaches("healthy")
        assert await outages(daemon, "cause", "down_s") == [
            ("timeout", about(time.monotonic() - began, 3))
        ]


@pytest.mark.parametrize(
    ("away_s", "expected"),
    [
        (60, [("itself", about(80, 5))]),
        (3600, [("unknown", about(10)), ("itself", about(60, 35))]),
    ],
)
async def test_an_outage_outlasts_a_short_absence_of_probed(watch, server, away_s, expected):
    async with watch(server) as daemon:
        await daemon.probes(1)
        await daemon.core.pause("chat", DAY_S)
        server.text = GARBAGE
        await daemon.reaches("unhealthy")
    await asyncio.sleep(away_s)
    async with watch(server) as daemon:
        await asyncio.sleep(45)
        server.heal()
        await daemon.reaches("healthy")
        assert await outages(daemon, "ended_by", "down_s") == expected


async def test_days_add_up_across_starts_of_probed_and_show_the_trend(watch, server, unit):
    await asyncio.sleep(-time.time() % DAY_S)
    for day in range(1, 5):
        unit.memory = lambda day=day: MemoryUse(day * 1e9)
        for _ in range(2):
            async with watch(server, interval="10m"):
                await asyncio.sleep(1900)
        await asyncio.sleep(-time.time() % DAY_S)
    async with watch(server) as daemon:
        await daemon.probes(1)
        chat = (await report(daemon))["targets"]["chat"]
        lately = (await report(daemon, "since=1410m&target=chat"))["targets"]["chat"]
    assert (len(chat["days"]), chat["watched_s"]) == (5, about(4 * 3600, 10))
    assert chat["trend"]["memory_bytes"] == {"before": 2e9, "after": 4e9}
    assert lately["watched_s"] == about(1800, 100)
