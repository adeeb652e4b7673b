"""What only looks like work, load or sleep excuses no outage. Timings are the defaults."""

import asyncio

import pytest

from probed.model.probes import Warn
from tests.support.fake_servers import FakeLlama, FakeLlamaRouter, FakeLlamaSwap, FakeVllm

pytestmark = pytest.mark.virtual_time

MINUTE = 60
FULL = (500, "Context size has been exceeded.")
FORMAT = (500, "The model produced output that does not match the expected peg-native format")


async def after(minutes, daemon):
    await asyncio.sleep(minutes * MINUTE)
    return daemon.status()


async def restarted_within(minutes, unit):
    for _ in range(minutes * 6):
        if unit.restarts:
            return True
        await asyncio.sleep(10)
    return False


async def test_task_ids_from_retries_on_a_wedged_slot_are_no_progress(watch, unit):
    async with FakeLlama(metrics=False) as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.busy = "retries"
        assert await restarted_within(15, unit)


async def test_short_tasks_are_progress(watch, unit):
    async with FakeLlama(metrics=False) as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.busy = "short tasks"
        assert ((await after(15, daemon)).state, unit.restarts) == ("busy", 0)


async def test_an_engine_at_work_is_no_excuse_for_a_hung_one(watch, unit):
    async with FakeVllm(neighbour=True) as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.busy = "still"
        assert await restarted_within(10, unit)


async def test_engines_that_all_work_are_busy(watch, unit):
    async with FakeVllm(neighbour=True) as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.busy = "moving"
        assert ((await after(10, daemon)).state, unit.restarts) == ("busy", 0)


@pytest.mark.parametrize("steps", [0, 1])
async def test_a_full_context_with_no_slot_at_work_is_restarted(watch, unit, steps):
    def full(_):
        server.model.steps += steps  # llama.cpp may count a decode that fails
        return FULL

    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.error = full
        assert await restarted_within(5, unit)


async def test_a_full_context_with_slots_at_work_is_busy(watch, unit):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.error, server.busy = FULL, "moving"
        assert ((await after(10, daemon)).state, unit.restarts) == ("busy", 0)


@pytest.mark.parametrize("where", ["error", "stream_error"])
async def test_a_format_error_counts_when_no_grammar_was_sent(watch, unit, where):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        setattr(server, where, FORMAT)
        assert await restarted_within(5, unit)


@pytest.mark.parametrize("model", ["auto", "smol"])
async def test_a_routers_failed_child_is_a_failure(watch, unit, model):
    async with FakeLlamaRouter() as server, watch(server, model=model) as daemon:
        await daemon.reaches("healthy")
        server.model.state, server.model.exit_code = "unloaded", 134
        assert "exit code 134" in (await daemon.reaches("suspect")).reason
        await after(5, daemon)
        assert await daemon.incidents()


async def test_a_routers_unloaded_child_is_asleep(watch, unit):
    async with FakeLlamaRouter() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        server.model.state = "unloaded"
        assert ((await after(5, daemon)).state, unit.restarts) == ("asleep", 0)


async def test_llama_swap_that_refuses_everyone_is_told_of(watch, unit):
    async with (
        FakeLlama() as worker,
        FakeLlamaSwap(upstreams={"smol": worker.url}) as server,
        watch(server) as daemon,
    ):
        await daemon.reaches("healthy")
        server.at_limit = True
        status = await after(10, daemon)
        assert (Warn.STARVED in status.warnings, unit.restarts) == (True, 0)
        assert "llama-swap turns requests away" in status.reason
        server.at_limit = False
        status = await after(2, daemon)
        assert (status.state, Warn.STARVED in status.warnings) == ("healthy", False)


async def test_llama_swaps_refusal_hides_no_garbage(watch):
    async with (
        FakeLlama() as worker,
        FakeLlamaSwap(upstreams={"smol": worker.url}) as server,
        watch(server) as daemon,
    ):
        await daemon.reaches("healthy")
        server.at_limit, worker.text = True, "G" * 30
        await after(5, daemon)
        assert await daemon.incidents()
