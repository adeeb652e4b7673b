"""Drills, reloads, refills and muted pauses. The daemon runs at its default timings."""

import asyncio
import time

import aiohttp
import pytest

from probed.model.units import Phase
from probed.notify.wording import next_step
from probed.web.backend import Declined
from tests.support.daemon import Running, probed, write_config
from tests.support.fake_servers import FakeOllama
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

GARBAGE = "G" * 30


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(Running, "patience_s", 300)


@pytest.fixture
def top(hook):
    return {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}


@pytest.fixture
def watch(tmp_path, unit, top):
    return lambda server, **settings: probed(
        tmp_path, top, chat={"url": server.url, "unit": unit.name, **settings}
    )


def alerts(hook):
    return [(request.json["kind"], request.json["drill"]) for request in hook.requests]


async def end_of_drill(daemon):
    while (status := daemon.core.drill("chat", call_off=False)).running:
        await asyncio.sleep(0.25)
    return status


async def drill(daemon):
    daemon.core.begin_drill("chat", dry_run=False)
    return await end_of_drill(daemon)


# Drills.


async def test_a_drill_restarts_confirms_and_tells(watch, server, unit, hook):
    async with watch(server) as daemon:
        await daemon.probes(1)
        unit.restart_s = 7
        done = await drill(daemon)
        [incident] = await daemon.incidents()
        summary = await daemon.core.past(None, 0, time.time())
    assert done.passed and unit.restarts == 1
    assert [step.name for step in done.steps] == ["turns", "restart", "reply", "alerts"]
    assert done.steps[1].took_s == pytest.approx(7, abs=0.2)
    assert (incident.id, incident.drill, incident.outcome) == (done.incident, True, "cured")
    assert alerts(hook) == [("unhealthy", True), ("restarted", True), ("recovered", True)]
    assert all(request.json["title"].startswith("DRILL: ") for request in hook.requests)
    assert (summary.targets["chat"].causes, summary.targets["chat"].outages) == ({"drill": 1}, 0)


async def test_drills_spend_no_budget_and_start_no_cooldown(watch, server, unit):
    async with watch(server, max_restarts=1) as daemon:
        await daemon.probes(1)
        assert (await drill(daemon)).passed and (await drill(daemon)).passed
    async with watch(server, max_restarts=1) as daemon:
        assert (await daemon.probes(1)).restarts == 0
        server.text = GARBAGE
        await asyncio.sleep(45)
        assert (unit.restarts, daemon.status().state) == (3, "healthy")
        assert (await drill(daemon)).passed  # nor does a spent budget hold one


async def test_a_drill_loads_again_the_model_that_it_unloaded(watch, unit):
    async with FakeOllama() as server, watch(server) as daemon:
        unit.on_restart = lambda: setattr(server.model, "state", "unloaded")
        await daemon.probes(1)
        assert (await drill(daemon)).passed and server.loaded


async def test_every_turn_holds_a_drill_and_none_is_cut(watch, server, unit):
    async with watch(server, turn_wait=100) as daemon:
        await daemon.probes(1)
        first = daemon.core.begin_turn("chat", 3600)
        running = asyncio.create_task(drill(daemon))
        await asyncio.sleep(20)
        later = daemon.core.begin_turn("chat", 3600)
        daemon.core.end_turn("chat", first)
        done = await running
        assert "turn is open" in done.steps[0].detail and not done.passed
        daemon.core.end_turn("chat", later)
        await asyncio.sleep(600)
        assert unit.restarts == 0

        server.busy = "moving"
        running = asyncio.create_task(drill(daemon))
        await asyncio.sleep(60)
        assert unit.restarts == 0
        server.busy = None
        assert (await running).passed


async def test_one_request_after_another_holds_a_drill(watch, server, unit, systemd):
    async with watch(server, turn_wait=30) as daemon:
        await daemon.probes(1)
        server.busy = "moving"
        systemd.flows = lambda: {int(time.monotonic() / 0.9): (time.monotonic() % 0.9 * 1e3, 500)}
        await daemon.reaches("busy")
        assert (not (await drill(daemon)).passed, unit.restarts) == (True, 0)


@pytest.mark.parametrize("how", ["unwatched", "called off", "paused", "stopped"])
async def test_a_drill_that_waits_can_end_without_a_restart(watch, server, unit, how):
    async with watch(server) as daemon:
        await daemon.probes(1)
        daemon.core.begin_turn("chat", 15)
        daemon.core.begin_drill("chat", dry_run=False)
        await asyncio.sleep(3)
        with pytest.raises(Declined, match="under way"):
            daemon.core.begin_drill("chat", dry_run=False)
        if how == "called off":
            daemon.core.drill("chat", call_off=True)
        elif how == "paused":
            await daemon.core.pause("chat", 5)
        elif how == "stopped":
            unit.phase = Phase.STOPPED
        await (asyncio.sleep(60) if how == "unwatched" else end_of_drill(daemon))
        await asyncio.sleep(120)
        assert (unit.restarts, (await end_of_drill(daemon)).passed) == (0, False)


async def test_a_drill_is_declined_with_the_reason(tmp_path, watch, server, unit):
    async def declined(daemon, words):
        with pytest.raises(Declined, match=words):
            daemon.core.begin_drill("chat", dry_run=False)

    async with watch(server) as daemon:
        await daemon.probes(1)
        await daemon.core.pause("chat", 5)
        await declined(daemon, "paused")
        server.text = GARBAGE
        await declined(await daemon.reaches("suspect") and daemon, "chat is suspect")
        server.heal()
    async with probed(tmp_path, chat={"url": server.url}) as daemon:
        await declined(await daemon.probes(1) and daemon, "no `unit`")
    async with probed(
        tmp_path, {"dry_run": True}, chat={"url": server.url, "unit": unit.name}
    ) as d:
        await declined(await d.probes(1) and d, "dry_run")
    async with FakeOllama() as ollama:
        ollama.model.state = "unloaded"
        async with watch(ollama, model=ollama.model.name) as daemon:
            await declined(await daemon.reaches("asleep") and daemon, "no model is loaded")
    assert unit.restarts == 0


async def test_a_denied_drill_fails_and_holds_no_real_restart(watch, server, unit, systemd):
    async with watch(server) as daemon:
        await daemon.probes(1)
        systemd.uncovered.add(unit.name)
        for _ in range(2):
            last = (await drill(daemon)).steps[-1]
            assert (last.name, last.ok, "polkit" in last.detail) == ("restart", False, True)
        systemd.uncovered.clear()
        server.text = GARBAGE
        await asyncio.sleep(45)
    assert unit.restarts == 1


async def test_a_drill_that_breaks_the_server_raises_a_real_alert(watch, server, unit, hook):
    async with watch(server, grace=60) as daemon:
        await daemon.probes(1)
        unit.on_restart = lambda: setattr(server, "text", GARBAGE if unit.restarts == 1 else "Hi")
        done = await drill(daemon)
        await asyncio.sleep(60)
        assert (daemon.status().state, daemon.status().restarts) == ("healthy", 1)
    assert [step.ok for step in done.steps] == [True, True, False, True]
    assert alerts(hook)[2:] == [
        ("cleared", True),
        ("unhealthy", False),
        ("restarted", False),
        ("recovered", False),
    ]


async def test_a_drill_fails_where_an_alert_does_not_arrive(watch, server, top):
    top["notify"].append({"type": "gotify", "url": f"http://127.0.0.1:{free_port()}"})
    async with watch(server) as daemon:
        await daemon.probes(1)
        last = (await drill(daemon)).steps[-1]
    assert (last.name, last.ok) == ("alerts", False)
    assert last.detail.startswith("notify[1] (gotify): cannot deliver")


# Maintenance.


async def test_the_advice_after_giving_up_restarts_the_server(watch, server, unit):
    unit.on_restart = lambda: None
    async with watch(server, grace=10, cooldown=60) as daemon:
        await daemon.probes(1)
        server.text = GARBAGE
        await asyncio.sleep(600)
        assert daemon.status().state == "gave_up"
        assert "probed resume chat --refill" in next_step(daemon.status())
        await daemon.core.pause("chat", 3600)
        await daemon.core.resume("chat", refill=True)
        await daemon.core.pause("chat", 60)
    unit.on_restart = server.heal
    async with watch(server, grace=10, cooldown=60) as daemon:
        assert daemon.status().restarts == 0
        await asyncio.sleep(70)
        assert (daemon.status().state, daemon.status().restarts, unit.restarts) == ("healthy", 1, 4)


async def test_a_muted_pause_is_silent_until_it_ends(watch, server, unit, hook):
    async with watch(server) as daemon:
        await daemon.probes(1)
        await daemon.core.pause("chat", 600, mute=True)
        unit.started, unit.status = time.monotonic(), {"auto_restarts": 1}
        await daemon.probes(1)
        server.text = GARBAGE
        await asyncio.sleep(200)
    async with watch(server) as daemon:
        await asyncio.sleep(200)
        assert (daemon.status().state, daemon.status().muted, alerts(hook)) == (
            "unhealthy",
            True,
            [],
        )
        await asyncio.sleep(300)
    assert [kind for kind, _ in alerts(hook)] == ["unhealthy", "restarted", "recovered"]


# Reloads.


async def reload(daemon, tmp_path):
    headers = {"Authorization": f"Bearer {(tmp_path / 'state/token').read_text().strip()}"}
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{daemon.url}/reload", headers=headers) as response,
    ):
        return response.status, await response.json()


async def test_a_broken_config_is_refused_with_its_errors(tmp_path, watch, server):
    async with watch(server) as daemon:
        write_config(tmp_path, {"chat": {"url": server.url, "intervall": 5}})
        status, answer = await reload(daemon, tmp_path)
        assert (status, "intervall" in answer["error"]) == (409, True)
        assert "refused" in (await daemon.core.snapshot()).problems[0]
        assert (await daemon.probes(1)).unit == "llm.service"


async def test_a_unit_that_polkit_does_not_cover_is_told_at_once(
    tmp_path, watch, server, systemd, hook, top
):
    systemd.uncovered.add(systemd.add("new.service").name)
    async with watch(server) as daemon:
        write_config(tmp_path, {"code": {"url": server.url, "unit": "new.service"}}, **top)
        _, answer = await reload(daemon, tmp_path)
        assert answer["problems"] == ["code: polkit does not let probed touch new.service"]
        assert "new.service" in daemon.status("code").warnings["cannot_restart"]
        await until(lambda: hook.requests)
        systemd.uncovered.clear()
        await asyncio.sleep(35)
        assert not daemon.status("code").warnings
        await asyncio.sleep(330)
    assert alerts(hook) == [("cannot_restart", False), ("cleared", False)]


async def test_an_etcd_that_cannot_be_used_is_told_once(watch, server, hook, top):
    top["fleet"] = {"endpoints": [f"http://127.0.0.1:{free_port()}"], "group": "a"}
    for _ in range(2):
        async with watch(server) as daemon:
            await asyncio.sleep(100)
            assert (await daemon.core.snapshot()).problems[0].startswith("etcd cannot be used")
    del top["fleet"]
    async with watch(server):
        await asyncio.sleep(1)
    assert [(r.json["kind"], r.json["target"]) for r in hook.requests] == [
        ("fleet", "probed"),
        ("cleared", "probed"),
    ]
