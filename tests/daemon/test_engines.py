"""vLLM and SGLang as they really behave, under the whole daemon at its default timings."""

import asyncio
import time

import pytest

from probed.probe.models import CORRUPTION_TOLD_S
from tests.daemon.test_other_servers import becomes, is_cured, pause, set_state, stays
from tests.daemon.test_released_state import store_in
from tests.support.fake_servers import FakeLlama, FakeLmDeploy, FakeSglang, FakeVllm
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time


def checkpoint(state):
    return lambda server, on: setattr(server, "checkpoint", state if on else "running")


def dev_vllm():
    return FakeVllm(dev_mode=True)


def checkpointing_vllm():
    return FakeVllm(checkpoint="running")


PAUSES = [
    (dev_vllm, pause),
    (FakeVllm, set_state("sleeping")),
    (checkpointing_vllm, checkpoint("prepared")),
    (FakeSglang, pause),
    (FakeLmDeploy, set_state("sleeping")),
]


def failures(daemon):
    return sum(count for cause, count in daemon.status().tally.probes.items() if cause)


async def next_chat(server):
    before = len(server.chats)
    await until(lambda: len(server.chats) > before, timeout=120)


# Pauses.


@pytest.mark.parametrize(("kind", "sleep"), PAUSES)
async def test_probes_go_on_after_a_pause_and_find_a_fault(watch, unit, kind, sleep):
    async with kind() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        sleep(server, True)
        await stays(daemon, unit, "asleep")
        sleep(server, False)
        await becomes(daemon, "healthy")
        await asyncio.sleep(120)
        server.error = (500, "engine dead")
        assert await is_cured(daemon, unit, server) == "server_error"


@pytest.mark.parametrize(("kind", "probed_on"), [(FakeVllm, 1), (FakeSglang, 1), (FakeLlama, 0)])
async def test_a_stored_sleep_is_an_idle_timer_only_on_llama_server(
    watch, tmp_path, kind, probed_on
):
    async with kind() as server:
        async with store_in(tmp_path / "state") as store:
            store.put("residents", "chat", {"url": server.url, "models": [], "sleeps": True})
        async with watch(server):
            await asyncio.sleep(300)
            before = len(server.chats)
            await asyncio.sleep(300)
            assert (len(server.chats) > before) == probed_on


@pytest.mark.parametrize("state", ["preparing", "prepared", "resuming"])
async def test_vllm_is_left_alone_through_a_checkpoint(watch, unit, state):
    async with FakeVllm(checkpoint=state) as server, watch(server) as daemon:
        await stays(daemon, unit, "asleep")
        assert server.chats == []


async def test_a_failed_checkpoint_is_restarted(watch, unit):
    async with checkpointing_vllm() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.checkpoint = "failed"
        server.heal = lambda: setattr(server, "checkpoint", "running")
        assert await is_cured(daemon, unit, server) == "server_error"


async def test_vllms_word_shows_a_pause_that_no_route_does(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.error = (503, "Generation is paused.")
        await stays(daemon, unit, "asleep")
        server.error = (503, "The engine has faulted.")
        await is_cured(daemon, unit, server)


@pytest.mark.parametrize(("kind", "sleep"), PAUSES)
async def test_a_pause_that_lands_on_a_probe_is_no_failure(watch, unit, kind, sleep):
    async with kind() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.hang = True
        await next_chat(server)
        sleep(server, True)
        await stays(daemon, unit, "asleep")
        assert failures(daemon) == 0


async def test_one_aborted_probe_is_no_failure_but_all_of_them_are(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        for _ in range(2):
            await becomes(daemon, "healthy")
            server.finish_reason = "abort"
            await becomes(daemon, "asleep")
            server.heal()
        await becomes(daemon, "healthy")
        assert failures(daemon) == 0
        server.finish_reason = "abort"
        assert await is_cured(daemon, unit, server) == "server_error"


# vLLM's steps.


async def test_a_long_first_step_is_waited_for_and_a_frozen_one_is_not(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        unit.cpu_s, server.busy = time.monotonic, "step"
        await asyncio.sleep(240)
        assert (daemon.status().state, unit.restarts) == ("busy", 0)
        server.heal()
        await becomes(daemon, "healthy")
        frozen_at = time.monotonic()
        unit.cpu_s, server.busy = lambda: frozen_at, "step"
        assert await is_cured(daemon, unit, server) == "timeout"


# SGLang.


@pytest.mark.parametrize("metrics", [True, False])
async def test_a_hung_detokenizer_is_a_hang(watch, unit, metrics):
    async with FakeSglang(metrics=metrics) as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.detokenizer_hung = True
        assert await is_cured(daemon, unit, server) == "timeout"


async def test_a_full_queue_does_not_excuse_a_hung_detokenizer(watch, unit):
    async with FakeSglang() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.detokenizer_hung, server.backlog = True, 5
        assert await is_cured(daemon, unit, server) == "timeout"


@pytest.mark.parametrize("metrics", [True, False])
async def test_a_saturated_sglang_is_busy(watch, unit, metrics):
    async with FakeSglang(metrics=metrics) as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.busy = "moving"
        await stays(daemon, unit, "busy")


async def test_somebody_elses_failed_health_check_restarts_nothing(watch, unit):
    async with FakeSglang(unhealthy=True) as server, watch(server) as daemon:
        await stays(daemon, unit, "healthy")
        server.hang = True
        assert await is_cured(daemon, unit, server) == "timeout"


async def test_a_health_check_that_fails_during_a_pause_does_not_end_it(watch, unit):
    async with FakeSglang(paused=True) as server, watch(server) as daemon:
        await becomes(daemon, "asleep")
        server.unhealthy = True
        await stays(daemon, unit, "asleep")
        server.paused = False
        await becomes(daemon, "healthy")
        server.hang = True
        assert await is_cured(daemon, unit, server) == "timeout"


async def test_sglang_is_starting_through_its_warm_up(watch, unit):
    async with FakeSglang(loading=True) as server, watch(server) as daemon:
        await asyncio.sleep(300)
        assert (daemon.status().state, unit.restarts) == ("starting", 0)
        server.loading = False
        await becomes(daemon, "healthy")


# Corrupted requests.


@pytest.mark.parametrize("dev_mode", [False, True])
async def test_a_rise_in_corrupted_requests_is_told_of(watch, unit, dev_mode):
    async with FakeVllm(corrupted=7, dev_mode=dev_mode) as server, watch(server) as daemon:
        assert not (await stays(daemon, unit, "healthy")).warnings
        server.corrupted += 2
        warnings = (await stays(daemon, unit, "healthy")).warnings
        assert "of 2 requests" in warnings["corrupted_requests"]
        await asyncio.sleep(CORRUPTION_TOLD_S)
        assert not daemon.status().warnings


async def test_a_restart_ends_the_warning_of_corrupted_requests(watch):
    async with FakeVllm(corrupted=0) as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        for count, warned in ((1, True), (0, False)):
            server.corrupted = count
            await asyncio.sleep(120)
            assert ("corrupted_requests" in daemon.status().warnings) is warned
