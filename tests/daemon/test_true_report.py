"""The report says what probed saw, and what it does not know. Default timings."""

import asyncio
import time
from dataclasses import replace

import aiohttp
import pytest

from probed.model.traffic import Report
from probed.text import rfc3339
from tests.daemon.test_outages import DAY_S, GARBAGE, about, outages, report
from tests.support.daemon import Running

pytestmark = pytest.mark.virtual_time


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(Running, "patience_s", 1200)


async def chat(daemon, query="since=30d"):
    return (await report(daemon, query))["targets"]["chat"]


async def history(daemon, span):
    url = f"{daemon.url}/history/chat?span={span}"
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return await response.json()


async def break_it(daemon, server):
    """With restarts paused. It returns once the outage has lasted for about 10 s."""
    await daemon.probes(1)
    await daemon.core.pause("chat", DAY_S)
    server.text = GARBAGE
    await daemon.reaches("unhealthy")


async def test_an_outage_that_ends_while_probed_is_stopped(watch, server):
    async with watch(server) as daemon:
        await break_it(daemon, server)
    await asyncio.sleep(35)
    server.heal()
    async with watch(server) as daemon:
        await asyncio.sleep(15)
        assert await outages(daemon, "down_s", "ended_by") == [(about(10), "unknown")]
        figures, timeline = await chat(daemon), await history(daemon, 90)
    assert (figures["watched_s"], figures["down_s"]) == (about(55), about(10))
    assert figures["cure_s"] is None
    assert all(timeline["slots"][1:39]) and all(timeline["slots"][76:])
    assert not any(timeline["slots"][42:74])
    assert timeline["availability"] == about(figures["availability"], 0.005)


@pytest.mark.parametrize("how", ["frozen", "suspended"])
@pytest.mark.parametrize("healed", [True, False])
async def test_time_in_which_probed_cannot_run_is_neither_up_nor_down(
    watch, server, virtual_clock, monkeypatch, how, healed
):
    async with watch(server) as daemon:
        await break_it(daemon, server)
        await asyncio.sleep(0.1)
        if how == "frozen":
            virtual_clock.now += 300
        else:
            virtual_clock.wall_offset += 300
            monkeypatch.setattr(time, "clock_gettime", lambda _: virtual_clock.now + 300)
        if not healed:
            await daemon.probes(1)
        server.heal()
        await daemon.reaches("healthy")
        [found] = await outages(daemon, "ended_by", "down_s", "unwatched_s")
        assert (await chat(daemon))["watched_s"] < 80
    assert found == (
        ("unknown", about(10), 0) if healed else ("itself", about(25, 20), about(300, 6))
    )


@pytest.mark.parametrize("step_s", [-600, 600])
async def test_a_step_of_the_clock_changes_no_length(watch, server, virtual_clock, step_s):
    async with watch(server) as daemon:
        began = time.monotonic()
        await break_it(daemon, server)
        virtual_clock.wall_offset += step_s
        await asyncio.sleep(900)
        server.heal()
        await daemon.reaches("healthy")
        figures, passed_s = await chat(daemon), time.monotonic() - began
    assert (figures["watched_s"], figures["down_s"]) == (about(passed_s), about(passed_s - 30))
    assert figures["outages"] == 1


async def test_bad_replies_in_a_short_range_are_exact_or_said_to_be_unknown(watch, server):
    async with watch(server) as daemon:
        await asyncio.sleep(50)
        for _ in range(3):
            daemon.core.report("chat", Report(text=GARBAGE))
        await asyncio.sleep(4)
        counts = [(await chat(daemon, f"since={s}s"))["bad_replies"] for s in (6, 2)]
        assert counts == [3, 0]
        for _ in range(100):  # more than a day's record keeps apart
            await asyncio.sleep(60)
            daemon.core.report("chat", Report(text=GARBAGE))
        await asyncio.sleep(1)
        ranges = [await chat(daemon, f"since={60 * n - 30}") for n in range(1, 100)]
    for count, figures in enumerate(ranges, 1):
        least, most = figures["bad_replies_range"]
        assert least <= count <= most
        assert figures["bad_replies"] == (count if least == most else None)
    assert any(figures["bad_replies"] is None for figures in ranges)


async def test_a_target_that_refuses_every_probe_is_not_up(watch, server):
    server.error = (401, "invalid key")
    async with watch(server) as daemon:
        await asyncio.sleep(120)
        figures = await chat(daemon)
        assert (figures["availability"], figures["ongoing"]) == (None, "misconfigured")
        assert (figures["misconfigured_s"], figures["outages"]) == (about(120), 0)
        assert (await history(daemon, 120))["availability"] is None
        server.heal()
        await daemon.reaches("healthy")
        await asyncio.sleep(60)
        assert await outages(daemon, "kind", "causes") == [
            ("misconfigured", ["misconfigured", "auth"])
        ]
        figures = await chat(daemon)
    assert (figures["availability"], figures["ongoing"], figures["watched_s"]) == (
        1,
        None,
        about(60),
    )


async def test_blips_stay_out_of_the_medians_and_of_the_incident(watch, server):
    async with watch(server) as daemon:
        for _ in range(3):
            await daemon.probes(8)
            server.error = (500, "oops")
            await daemon.reaches("suspect")
            server.heal()
            await daemon.reaches("healthy")
        await daemon.probes(8)
        good, server.text = time.time(), GARBAGE
        await daemon.reaches("suspect")
        await daemon.reaches("healthy")
        figures, [incident] = await chat(daemon), await daemon.incidents()
        [*_, (last_good,)] = await outages(daemon, "last_good")
    assert figures["outages"] == 4
    assert (figures["notice_s"], figures["notice_max_s"]) == (about(10), about(40))
    assert figures["notice_s"] <= figures["cure_s"] == about(figures["cure_max_s"] - 30)
    assert rfc3339(good - 1) <= last_good <= rfc3339(good)
    assert [probe["cause"] for probe in incident.evidence["probes"]] == ["char_run"] * 3


async def test_an_outage_keeps_its_causes_and_failed_restarts_and_outlives_its_target(
    watch, server, unit
):
    async with watch(server) as daemon:
        await daemon.probes(1)
        server.text, unit.on_restart = GARBAGE, lambda: None
        await daemon.shows(lambda _: unit.restarts == 1)
        server.error = (500, "oops")
        await daemon.shows(lambda _: unit.restarts == 2)
        assert (await chat(daemon))["ongoing"] == "fault"
        await daemon.core.configure(replace(daemon.core.settings, targets={}))
        assert await outages(daemon, "causes", "restarts_failed", "ended_by", "cost") == [
            (["char_run", "server_error"], 1, "unknown", None)
        ]
        assert (await chat(daemon, "target=chat"))["removed"]
        assert "unknown" in (await report(daemon, "target=other"))["error"]


async def test_until_ends_the_range(watch, server):
    async with watch(server) as daemon:
        await break_it(daemon, server)
        await asyncio.sleep(100)
        before = await report(daemon, f"until={rfc3339(time.time() - 115)}")
        during = await chat(daemon, "since=60&until=20")
        assert "must be before" in (await report(daemon, "since=20&until=60"))["error"]
    assert (before["outages"], before["targets"]["chat"]["availability"]) == ([], 1)
    assert (during["watched_s"], during["down_s"]) == (about(40, 0.1), about(40, 0.1))
