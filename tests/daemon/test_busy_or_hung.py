"""Work excuses a silence only while it serves somebody. Timings are the defaults."""

import asyncio
import itertools
import time

import pytest

from probed.model.units import PortFacts
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama, FakeVllm, Response

pytestmark = pytest.mark.virtual_time

OLLAMA_BUSY = (503, "server busy, please try again.  maximum pending requests exceeded")
OUT_OF_MEMORY = (503, "CUDA out of memory. GPU 0 has a total capacity of 23.64 GiB")
WAITING = (1, 300)


async def after(minutes, daemon):
    await asyncio.sleep(minutes * 60)
    return daemon.status()


async def minutes_to_restart(unit, limit):
    """None if there is no restart within `limit` minutes."""
    for tenth in range(limit * 10):
        if unit.restarts:
            return tenth / 10
        await asyncio.sleep(6)
    return None


def stopwatch():
    began = time.monotonic()
    return lambda: time.monotonic() - began


@pytest.mark.parametrize(
    ("flows", "least", "most"),
    [({}, 5, 8), ({1: WAITING}, 30, 33), (None, 30, 33)],
    ids=["nobody connected", "a client waits", "connections cannot be read"],
)
async def test_a_spin(watch, systemd, unit, flows, least, most):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang, unit.cpu_s, systemd.flows = True, time.monotonic, lambda: flows
        assert least <= await minutes_to_restart(unit, 35) <= most


async def test_a_slow_server_gets_time_for_the_probe_once_its_users_have_left(watch, systemd, unit):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang, unit.cpu_s, systemd.flows = True, time.monotonic, lambda: {1: WAITING}
        await after(9, daemon)
        systemd.flows = dict
        await after(4, daemon)
        server.hang = False
        assert ((await after(1, daemon)).state, unit.restarts) == ("healthy", 0)


async def test_a_silent_load_with_nobody_connected_stretches_grace(watch, unit):
    unit.started, unit.cpu_s = time.monotonic(), time.monotonic
    async with FakeMinimal(hang=True) as server, watch(server):
        assert await minutes_to_restart(unit, 25) is None


@pytest.mark.parametrize(
    ("error", "flows", "restarted"),
    [
        (OLLAMA_BUSY, {}, True),
        (OLLAMA_BUSY, {1: WAITING}, False),
        (OLLAMA_BUSY, None, False),
        ((503, "The server is at capacity"), {}, False),
        ((429, "server busy"), {}, False),
    ],
    ids=str,
)
async def test_a_server_that_says_it_is_busy(watch, systemd, unit, error, flows, restarted):
    async with FakeOllama() as server, watch(server, max_verdict_age=30) as daemon:
        await daemon.probes(1)
        server.error, systemd.flows = error, lambda: flows
        assert ((await after(4, daemon)).state, unit.restarts) == ("busy", 0)
        assert (await minutes_to_restart(unit, 4) is not None) == restarted


@pytest.mark.parametrize("kind", [FakeLlama, FakeVllm, FakeMinimal])
@pytest.mark.parametrize("error", [(503, ""), (503, "Service Unavailable"), OUT_OF_MEMORY], ids=str)
async def test_a_503_from_a_server_that_was_up_is_a_failure(watch, unit, kind, error):
    async with kind() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.error = error
        assert await minutes_to_restart(unit, 2) is not None


@pytest.mark.parametrize("sign", ["new process", "work", "word"])
async def test_a_503_is_a_load_with_a_sign_of_one(watch, unit, sign):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.error = (503, "Loading model" if sign == "word" else "")
        if sign == "new process":
            unit.started = time.monotonic()
        if sign == "work":
            unit.cpu_s = time.monotonic
        assert ((await after(9, daemon)).state, unit.restarts) == ("starting", 0)


# Connections, by the seconds since the probe began to wait.


def calls_in_turn(now):
    """One kept-alive connection, on which each reply is followed by the next request."""
    return {1: (9000 * int(now // 8), 300 * int(now // 8 + 1), int(now % 8 * 1000) + 1)}


def long_queue(now):
    """A connection for each call. One ends every 40 s."""
    return dict.fromkeys(range(int(now // 40), 200), WAITING)


def scraper(now):
    return {1: (9000 * int(now // 15 + 1), 300 * int(now // 15 + 1), 0)}


def clients_that_give_up(now):
    return {(client, int((now + 100 * client) // 600)): WAITING for client in range(5)}


def calls_that_fail(now):
    return {1: (200 * int(now // 8), 300 * int(now // 8 + 1), int(now % 8 * 1000) + 1)}


@pytest.mark.parametrize(
    ("flows", "models", "restarted"),
    [
        (calls_in_turn, ["a:latest"], False),
        (long_queue, ["a:latest"], False),
        (scraper, ["a:latest"], True),
        (clients_that_give_up, ["a:latest"], True),
        (calls_that_fail, ["a:latest"], True),
        (calls_in_turn, ["a:latest", "b:latest"], True),
    ],
)
async def test_calls_that_complete_are_progress(watch, systemd, unit, flows, models, restarted):
    async with FakeOllama(*models, embedding=True) as server, watch(server) as daemon:
        await daemon.probes(1)
        now, server.model.hang, unit.cpu_s = stopwatch(), True, time.monotonic
        systemd.flows = lambda: flows(now())
        await after(42, daemon)
        assert bool(await daemon.incidents()) == restarted


@pytest.mark.parametrize(("share", "least", "most"), [(1, 30, 34), (0.1, 0, 3)])
async def test_behind_a_proxy_the_hosts_pressure_excuses_for_a_time(
    watch, systemd, unit, share, least, most
):
    systemd.port = PortFacts(holder="nginx.service", forwards=True)
    systemd.host_cpu_wait_s = lambda: share * time.monotonic()
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang = True
        assert least <= await minutes_to_restart(unit, 35) <= most


# Hanging up.


@pytest.mark.parametrize(("flows", "finishes"), [({1: WAITING}, True), ({}, False)])
async def test_a_slow_reply_is_read_to_its_end_while_others_are_there(
    watch, systemd, unit, flows, finishes
):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.text, server.drip_s = "Hello there, and a very good day to you!", 8
        systemd.flows = lambda: flows
        texts = {(await after(0.1, daemon)).last_probe.text for _ in range(30)}
    assert (server.model.text in texts, unit.restarts) == (finishes, 0)


async def test_a_probe_keeps_its_place_where_users_cannot_be_seen(watch, systemd):
    async with FakeMinimal() as server, watch(server) as daemon:
        await after(5, daemon)
        server.hang, systemd.flows, asked = True, lambda: None, len(server.chats)
        await after(4, daemon)
        assert len(server.chats) == asked + 1
        await after(3, daemon)
        assert len(server.chats) == asked + 2


# GPU engines.


@pytest.mark.parametrize(("cores", "least", "most"), [(1, 5, 8), (0, 0, 3)])
async def test_vllm_in_its_first_step_is_excused_while_it_computes(watch, unit, cores, least, most):
    async with FakeVllm() as server:
        unit.cpu_s = lambda: server.model.steps + cores * time.monotonic()
        async with watch(server) as daemon:
            await daemon.probes(1)
            server.hang = True
            assert least <= await minutes_to_restart(unit, 10) <= most


@pytest.mark.parametrize(("waiting", "restarted"), [(0, True), (3, False)])
async def test_another_engines_work_excuses_only_with_a_queue(watch, unit, waiting, restarted):
    def metrics(_):
        return Response(
            'vllm:generation_tokens_total{engine="0"} 5\n'
            'vllm:num_requests_running{engine="0"} 0\n'
            f'vllm:generation_tokens_total{{engine="1"}} {time.monotonic()}\n'
            'vllm:num_requests_running{engine="1"} 1\n'
            f'vllm:num_requests_waiting{{engine="1"}} {waiting}\n'
        )

    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang, server.routes["/metrics"] = True, metrics
        assert (await minutes_to_restart(unit, 15) is not None) == restarted


async def test_counters_of_two_backends_excuse_nothing(watch, unit):
    totals = itertools.cycle([100, 9000, 9000])
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang = True
        server.routes["/metrics"] = lambda _: Response(
            f"vllm:generation_tokens_total {next(totals)}\nvllm:num_requests_running 1\n"
        )
        assert await minutes_to_restart(unit, 10) is not None
