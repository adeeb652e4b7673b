import asyncio

import aiohttp
import pytest

from probed.cli.healthcheck import is_healthy
from probed.config import Target
from probed.probe.once import check_once
from probed.transport import Transport
from tests.support.fake_servers import FakeLlama, FakeOllama, FakeVllm
from tests.support.ports import free_port
from tests.unit.cli.test_check import probed

FULL = (429, "too many requests")


async def healthy(server):
    target = Target(name="", url=server.url)
    async with Transport() as transport:
        return await is_healthy(target, (await check_once(target, transport))[1], transport)


@pytest.mark.virtual_time
@pytest.mark.parametrize("kind", [FakeLlama, FakeVllm])
@pytest.mark.parametrize(
    ("behaviour", "passes"),
    [
        ({}, True),
        ({"busy": "moving"}, True),
        ({"busy": "moving", "error": FULL}, True),
        ({"busy": "still"}, False),
        ({"busy": "still", "error": FULL}, False),
        ({"error": FULL}, True),
        ({"hang": True}, False),
        ({"frozen": True}, False),
        ({"stall_after": 1}, False),
        ({"text": "G" * 64}, False),
        ({"text": ["GGGG"] * 32, "drip_s": 5}, False),
        ({"loading": True}, False),
        ({"api_key": "another"}, False),
    ],
    ids=str,
)
async def test_busy_passes_only_with_work_to_show(kind, behaviour, passes):
    async with kind(**behaviour) as server:
        assert await healthy(server) is passes


@pytest.mark.parametrize(("kind", "state"), [(FakeLlama, "sleeping"), (FakeOllama, "unloaded")])
async def test_a_sleeping_model_passes_and_sleeps_on(kind, state):
    async with kind() as server:
        server.model.state = state
        code, _, _ = await probed("check", "--healthcheck", server.url)
    assert (code, server.effects) == (0, [])


@pytest.mark.parametrize(("drip_s", "code"), [(0.05, 0), (600, 1)])
async def test_without_counters_a_stream_to_another_client_is_the_witness(drip_s, code):
    async with FakeOllama(text=["word "] * 2000, drip_s=drip_s) as server:
        body = {"model": server.model.name, "messages": [{"role": "user", "content": "A story"}]}
        async with aiohttp.request("POST", server.url + server.chat_path, json=body) as response:
            server.hang = True
            reading = asyncio.create_task(response.read())
            got, _, _ = await probed("check", "--healthcheck", "--timeout", "1s", server.url)
            reading.cancel()
    assert got == code


@pytest.mark.parametrize(("busy", "code", "probes"), [("moving", 0, 0), ("still", 1, 1)])
async def test_no_probe_joins_a_queue_that_it_could_not_wait_out(busy, code, probes):
    async with FakeLlama(busy=busy) as server:
        got, _, _ = await probed("check", "--healthcheck", "--timeout", "0.5s", server.url)
    assert (got, len(server.chats)) == (code, probes)


@pytest.mark.parametrize(("slots", "probes"), [(1, 0), (4, 1)])
async def test_a_llama_at_work_is_probed_if_it_has_a_free_slot(slots, probes):
    class Llama(FakeLlama):
        def own_route(self, path, request):
            answer = super().own_route(path, request)
            return answer | {"total_slots": slots} if path == "/props" else answer

    async with Llama(busy="moving") as server:
        await probed("check", "--healthcheck", "--timeout", "0.5s", server.url)
    assert len(server.chats) == probes


async def test_an_engine_with_room_is_probed_among_its_users():
    async with FakeVllm(neighbour=True, text="G" * 64) as server:
        assert (await probed("check", "--healthcheck", server.url))[0] == 1


@pytest.mark.virtual_time
async def test_a_probe_waits_on_while_others_are_served():
    async with FakeVllm(busy="moving") as server, Transport() as transport:
        asyncio.get_running_loop().call_later(45, setattr, server, "busy", None)
        _, results = await check_once(Target(name="", url=server.url), transport)
    assert results["smol"].text == "Hello there!"


@pytest.mark.parametrize("args", [[], ["--timeout", "soon"], ["-c", "/no/such.yaml"]])
async def test_every_failure_exits_1(args):
    code, out, err = await probed("check", f"127.0.0.1:{free_port()}", *args, "--healthcheck")
    assert code == 1
    assert "Error: " in err if args else "refused" in out
