"""Requests that must not be run again: those that crash the server, or have side effects."""

import asyncio
import time

import pytest

from probed.model.units import Phase
from tests.support.fake_servers import FakeLlama, FakeOllama
from tests.support.proxy import PROMPT, by_prompt, sent_by_users
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE = "Hello there!", "G" * 64


async def die(server, unit, *, on_purpose=False):
    """The process ends, and systemd starts another."""
    if on_purpose:
        unit.phase = Phase.STOPPING
        await asyncio.sleep(40)
    await server.stop()
    await asyncio.sleep(1)
    unit.phase, unit.started = Phase.RUNNING, time.monotonic()
    await server.start()


async def crash_on_the_prompt(server, unit):
    while True:
        seen = len(sent_by_users(server))
        await until(lambda seen=seen: len(sent_by_users(server)) > seen, timeout=7200)
        await asyncio.sleep(0.5)
        await die(server, unit)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_crashes_the_server_runs_twice_and_spares_others(behind, unit, stream):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.drip_s, crashing = 0.7, asyncio.create_task(crash_on_the_prompt(server, unit))
        bystander = asyncio.create_task(user.ask("Something else"))
        answers = []
        for _ in range(5):
            try:
                answers.append(await user.ask(stream=stream))
            except Exception:  # a stream that has begun is cut
                await asyncio.sleep(0.5)
        assert ((await bystander).text, len(sent_by_users(server))) == (HELLO, 2)
        crashing.cancel()  # only now, since it also starts the server again
        assert (answers[-1].status, answers[-1].headers["X-Should-Retry"]) == (422, "false")
        assert "crashed twice" in answers[-1].error


async def test_so_does_one_that_crashes_ollama_s_runner_until_the_window_has_passed(behind):
    async with FakeOllama() as server, behind(server, restart_window=100) as (_, user):
        server.error = by_prompt((500, "model runner has unexpectedly stopped"), None)
        assert [(await user.ask()).status for _ in range(4)] == [500, 422, 422, 422]
        assert len(sent_by_users(server)) == 2
        server.error = None
        await asyncio.sleep(102)
        assert (await user.ask()).text == HELLO


async def test_the_load_after_a_runner_s_crash_is_not_blamed_on_the_probe(behind):
    def dies(request):
        if request.prompt != PROMPT:
            return None
        server.use(num_thread=2)  # so that the next request takes a load
        return 500, "model runner has unexpectedly stopped"

    async with FakeOllama(idle_s=300, slow_loads=True) as server, behind(server) as (daemon, user):
        await asyncio.sleep(35)
        server.error = dies
        await user.ask()
        await asyncio.sleep(5)
        assert ("reload", user.model) in server.effects and not daemon.status().warnings


async def test_equal_requests_at_one_crash_count_it_once(behind):
    async with FakeOllama() as server, behind(server) as (_, user):
        crash = (500, "an error was encountered while running the model: grammar.stacks.empty()")
        server.busy = "moving"
        server.stream_error = crash
        asking = [asyncio.create_task(user.ask(stream=True)) for _ in range(3)]
        await asyncio.sleep(1)
        server.busy = None
        await asyncio.wait(asking)
        await asyncio.sleep(1)
        assert [(await user.ask(stream=True)).status for _ in range(2)] == [200, 422]


async def test_errors_of_a_server_that_stays_up_are_no_crashes(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.error = by_prompt((500, "image input is not supported"), None)
        for _ in range(4):
            assert (await user.ask()).status == 500
            await asyncio.sleep(2)


async def test_nor_are_an_operator_s_restarts(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s = by_prompt(["Hello", " there!"] * 200, HELLO), 0.2
        asking = asyncio.create_task(user.ask())
        for sends in (1, 2):
            await until(lambda sends=sends: len(sent_by_users(server)) == sends)
            await die(server, unit, on_purpose=True)
        assert (await asking).status == 503
        server.heal()
        assert (await user.ask()).text == HELLO


async def test_a_good_reply_clears_a_request_of_its_crash(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.drip_s = 0.5
        for _ in range(3):
            asking = asyncio.create_task(user.ask())
            await asyncio.sleep(0.2)
            await die(server, unit)
            assert (await asking).text == HELLO
            await asyncio.sleep(2)


@pytest.mark.parametrize(
    ("request_has", "sends"),
    [
        ({"tools": [{"type": "mcp", "server_url": "https://tools.invalid"}]}, 1),
        ({"mcp_servers": [{"type": "url"}]}, 1),
        ({"tools": [{"type": "function", "function": {"name": "f"}}, {"name": "g"}]}, 2),
    ],
)
async def test_a_request_with_side_effects_is_never_sent_again(behind, request_has, sends):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = GARBAGE
        answer = await user.ask(PROMPT, **request_has)
        assert len(sent_by_users(server)) == sends
        if sends == 1:
            assert (answer.headers["X-Should-Retry"], answer.status) == ("false", 503)
            assert "may have had side effects" in answer.error
        else:
            assert answer.text == HELLO
