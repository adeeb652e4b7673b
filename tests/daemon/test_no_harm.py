"""Servers that are loading, busy, asleep or misconfigured are left alone."""

import pytest

from probed.model.traffic import Report
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeMinimal,
    FakeOllama,
    FakeSglang,
    FakeTgi,
    FakeVllm,
)
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def watch(tmp_path):
    """A daemon that restarts at the first failure that counts, which must never come."""
    async with Restarter() as restarter:
        strict = {"failure_threshold": 1, "grace": 0, **restarter.config}
        yield lambda server, **settings: probed(
            tmp_path, chat={"url": server.url, **strict, **settings}
        )
        assert restarter.count == 0


async def looks(server, count=10):
    goal = len(server.requests) + count
    await until(lambda: len(server.requests) >= goal)


@pytest.mark.parametrize(
    ("kind", "busy"),
    [(kind, "moving") for kind in (FakeLlama, FakeVllm, FakeSglang, FakeTgi)]
    + [(FakeVllm, "prefill")],
)
async def test_a_saturated_server_is_busy_and_then_starved(watch, kind, busy):
    async with kind(busy=busy) as server, watch(server, timeout=1, busy_limit=1) as daemon:
        await daemon.shows(lambda status: status.state == "busy" and "starved" in status.warnings)
        server.heal()
        assert not (await daemon.reaches("healthy")).warnings


async def test_a_rate_limit_before_an_idle_engine_is_busy(watch):
    async with FakeLlama(error=(429, "slow down")) as server, watch(server, timeout=1) as daemon:
        assert (await daemon.probes(30)).state == "busy"


async def test_a_reply_that_is_slow_but_flows_is_no_hang(watch):
    words = "Hello there, and a very good morning to you from all of us in the machine room today"
    async with FakeMinimal(text=words, drip_s=0.1) as server, watch(server, timeout=1.5) as daemon:
        assert (await daemon.probes(2)).state == "busy"


async def test_silence_with_no_signal_to_read_waits_for_turn_wait(watch):
    async with FakeMinimal(hang=True) as server, watch(server, timeout=0.5) as daemon:
        status = await daemon.probes(3)
    assert status.state == "suspect"
    assert "counts as a failure only after 5m" in status.reason


async def test_a_server_that_loads_a_model_is_starting(watch):
    async with FakeLlama() as server, watch(server, grace=600) as daemon:
        await daemon.reaches("healthy")
        server.loading, server.error = True, (503, "Loading model")
        assert (await daemon.probes(10)).state == "starting"


async def test_a_wrong_key_is_misconfigured_and_stays_out_of_status(watch, monkeypatch, caplog):
    monkeypatch.setenv("KEY", "sk-the-old-one")
    async with FakeLlama(api_key="new") as server, watch(server, api_key_env="KEY") as daemon:
        status = await daemon.probes(10)
    assert (status.state, status.last_probe.cause) == ("misconfigured", "auth")
    assert "sk-the-old-one" not in str(status) + caplog.text


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        (FakeLlama, "sleeping"),
        (FakeVllm, "sleeping"),
        (FakeOllama, "unloaded"),
        (FakeLlamaRouter, "unloaded"),
        (FakeLlamaRouter, "sleeping"),
        (FakeLlamaSwap, "unloaded"),
        (FakeLmStudio, "unloaded"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
async def test_a_model_is_never_loaded_or_woken(watch, kind, state, named):
    async with kind() as server:
        server.model.state = state
        async with watch(server, model=server.model.name if named else "auto") as daemon:
            await daemon.reaches("asleep")
            daemon.core.probe("chat")
            daemon.core.report("chat", Report(text="G" * 100))
            await looks(server)
            assert daemon.status().last_probe is None
    assert (server.effects, server.chats) == ([], [])


@pytest.mark.parametrize(
    ("kind", "settings"), [(FakeOllama, {}), (FakeLlamaRouter, {}), (FakeLlama, {"idle_unload": 2})]
)
async def test_probes_do_not_keep_a_model_from_its_idle_unload(watch, kind, settings):
    async with kind(idle_s=2) as server, watch(server, **settings) as daemon:
        status = await daemon.reaches("asleep")
        assert status.tally.probes == {None: 1}
        server.use()
        await daemon.probes(1)
    assert {effect for effect, _ in server.effects} == {"timer"}


async def test_a_llama_server_once_seen_asleep_is_let_sleep_again_by_a_later_probed(watch):
    async with FakeLlama(idle_s=2) as server:
        server.model.state = "sleeping"
        async with watch(server) as daemon:
            await daemon.reaches("asleep")
        server.use()
        async with watch(server) as daemon:
            assert (await daemon.reaches("asleep")).tally.probes == {None: 1}


async def test_an_idle_model_shows_its_last_verdict_and_a_bad_report_asks_it_anew(watch):
    async with FakeOllama(idle_s=600) as server, watch(server) as daemon:
        await daemon.probes(1)
        await looks(server)
        status = daemon.status()
        assert (status.state, daemon.probe_count()) == ("healthy", 1)
        assert status.last_probe_age_s > 0
        daemon.core.report("chat", Report(text="G" * 100))
        await daemon.probes(1)


async def test_an_embedding_model_is_probed_by_embedding(watch):
    async with FakeLlama(embedding=True) as server, watch(server) as daemon:
        assert (await daemon.probes(5)).tally.probes == {None: 5}


async def test_a_queue_whose_counters_began_again_is_not_stuck(watch):
    async with FakeLlama(busy="moving", error=(429, "queue full")) as server:
        server.model.steps = 10**6
        async with watch(server, timeout=1) as daemon:
            await daemon.probes(2)
            server.model.steps = 0
            assert set((await daemon.probes(40)).tally.probes) == {"overloaded"}


@pytest.mark.parametrize(("kind", "settings"), [(FakeOllama, {}), (FakeLlama, {"idle_unload": 2})])
async def test_two_targets_do_not_keep_one_model_loaded_between_them(tmp_path, kind, settings):
    async with kind(idle_s=2) as server:
        target = {"url": server.url, **settings}
        named = target | {"model": server.model.name, "interval": 0.3}
        async with probed(tmp_path, chat=target, named=named) as daemon:
            await daemon.reaches("asleep", "named")
            assert (daemon.probe_count("chat"), daemon.probe_count("named")) == (1, 1)


async def test_a_restart_loads_no_model_that_was_asleep_before_it(tmp_path):
    async with FakeOllama() as server, Restarter(server.start) as restarter:
        target = {"url": server.url, "model": "smol", **restarter.config}
        async with probed(tmp_path, chat=target) as daemon:
            await daemon.reaches("healthy")
            server.model.state = "unloaded"
            await daemon.reaches("asleep")
            await server.stop()
            await daemon.reaches("asleep", restarts=1)
    assert server.effects == []


async def test_a_unit_map_whose_models_all_sleep_still_has_a_status(tmp_path):
    async with FakeLlamaRouter("a", "b") as server:
        for model in server.models.values():
            model.state = "sleeping"
        # No model has been seen running, so no unit resolves and no systemd is asked.
        target = {"url": server.url, "unit": {"a": "a.service", "b": "b.service"}}
        async with probed(tmp_path, chat=target) as daemon:
            await daemon.reaches("asleep")
