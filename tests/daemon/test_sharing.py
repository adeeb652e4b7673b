"""Models, targets and units need not be one to one."""

import asyncio
import time

import pytest

from probed.host.command import Completed
from probed.model.traffic import Report
from probed.model.units import Attempt, Method, Outcome
from probed.store import Store
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama, FakeLlamaRouter
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

GARBAGE = "G" * 30


@pytest.mark.parametrize("of_a", [{"error": (400, "no")}, {"text": GARBAGE}, {}], ids=str)
async def test_each_models_result_goes_to_its_own_unit(tmp_path, systemd, of_a):
    async with FakeLlamaRouter("a", "b") as server:
        a, b = (systemd.add(f"llm@{n}.service", model.heal) for n, model in server.models.items())
        chat = {"url": server.url, "unit": "llm@{model}.service"}
        async with probed(tmp_path, chat=chat) as daemon:
            await daemon.probes(6)
            vars(server.models["a"]).update(of_a)
            server.models["b"].text = GARBAGE
            await until(lambda: b.restarts)
            status = await daemon.probes(20)
            incidents = await daemon.incidents()
    assert (a.restarts, b.restarts) == ("text" in of_a, 1)
    assert status.state == ("misconfigured" if "error" in of_a else "healthy")
    assert {(i.unit, i.outcome) for i in incidents if i.model == "b"} == {(b.name, "cured")}


async def test_a_wedged_queue_is_restarted_beside_a_healthy_model(tmp_path):
    async with FakeLlamaRouter("a", "b") as server, Restarter(server.heal) as restarter:
        chat = {"url": server.url, "timeout": 1, "turn_wait": 2, **restarter.config}
        async with probed(tmp_path, chat=chat) as daemon:
            await daemon.probes(4)
            vars(server.models["a"]).update(busy="still", error=(429, "queue full"))
            await daemon.reaches("healthy", restarts=1)
            [incident] = await daemon.incidents()
    assert (incident.model, incident.cause) == ("a", "stalled")


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize("other", [{"status_command": ["true"]}, {}], ids=["running", "silent"])
async def test_any_status_command_that_says_stopped_holds_a_shared_restart(tmp_path, order, other):
    async with FakeLlama(text=GARBAGE) as server, Restarter() as never:
        shared = {"url": server.url, "grace": 0, **never.config}
        targets = [("a", shared | {"status_command": ["false"]}), ("b", shared | other)]
        async with probed(tmp_path, **dict(targets[::order])) as daemon:
            await daemon.probes(6, "b")
            assert [daemon.status(name).state for name in "ab"] == ["stopped"] * 2
    assert never.count == 0


async def test_a_server_that_shares_its_command_with_a_stopped_one_is_still_watched(tmp_path):
    async with FakeLlama() as stopped, FakeLlama() as running, Restarter() as never:
        await stopped.stop()
        a = {"url": stopped.url, "status_command": ["false"], **never.config}
        async with probed(tmp_path, a=a, b={"url": running.url, **never.config}) as daemon:
            await daemon.reaches("stopped", "a")
            await daemon.reaches("healthy", "b")
            running.text = GARBAGE
            status = await daemon.reaches("unhealthy", "b", hold="paused")
    assert ("status_command of a" in status.hold_reason, never.count) == (True, 0)


async def test_a_cached_status_does_not_overtake_the_last_look(tmp_path, monkeypatch):
    ran = []

    async def run(argv, _timeout_s):
        ran.append(argv[0])
        if daemons and daemons[0].status().state == "unhealthy":  # the look before the restart
            daemons[0].core.report("chat", Report(text="G" * 100))
            await asyncio.sleep(1)
            ran.append("stopped")
        return Completed(int("stopped" in ran), "")

    daemons = []
    monkeypatch.setattr("probed.host.command.run", run)
    monkeypatch.setattr("probed.host.command.launch", run)
    async with FakeLlama(text=GARBAGE) as server:
        commands = {"restart_command": ["restart"], "status_command": ["status"]}
        async with probed(tmp_path, chat={"url": server.url, "grace": 0, **commands}) as daemon:
            daemons.append(daemon)
            await daemon.reaches("stopped")
            await daemon.probes(5)
    assert "restart" not in ran


async def test_a_unit_and_its_alias_have_one_budget(tmp_path, systemd):
    async with FakeLlama(text=GARBAGE) as server:
        unit = systemd.add("llama.service", aliases=["llm.service"])
        chat = {"url": server.url, "grace": 0, "max_restarts": 2}
        targets = {"alias": chat | {"unit": "llm.service"}, "real": chat | {"unit": unit.name}}
        async with probed(tmp_path, **targets) as daemon:
            for name in targets:
                await daemon.reaches("gave_up", name, restarts=2, unit=targets[name]["unit"])
    assert unit.restarts == 2


async def stored(folder, key, count, **last):
    """A ledger of restarts that did not help, except as `last` says."""
    store = Store.open(folder / "state", retention_s=3600)
    for number in range(count):
        fields = {"unit": key, "target": "chat", "model": "smol", "method": Method.RESTART}
        fields |= {"outcome": Outcome.NOT_CURED} | (last if number == count - 1 else {})
        await store.record(
            Attempt(id=str(number), began=time.monotonic() - count + number, **fields)
        )
    await store.close()


async def test_restarts_stored_under_an_alias_still_count(tmp_path, systemd):
    await stored(tmp_path, "system:llm.service", 3)
    async with FakeLlama(text=GARBAGE) as server:
        unit = systemd.add("llama.service", aliases=["llm.service"])
        async with probed(tmp_path, chat={"url": server.url, "unit": "llm.service"}) as daemon:
            assert (await daemon.probes(10)).state == "gave_up"
    assert unit.restarts == 0


async def test_a_cure_ends_a_run_of_attempts_however_long(tmp_path, systemd):
    await stored(tmp_path, "system:llama.service", 70, outcome=Outcome.CURED, settled=True)
    async with FakeLlama() as server:
        unit = systemd.add("llama.service")
        async with probed(tmp_path, chat={"url": server.url, "unit": unit.name}) as daemon:
            assert daemon.status().state != "gave_up"
            assert (await daemon.probes(1)).state == "healthy"
