"""A spare server stands in while the target's own is broken, and at no other time."""

import asyncio
import time
from unittest.mock import Mock

import aiohttp
import pytest

from probed.model.units import Phase
from tests.daemon.test_proxy_continuing import TOKEN_S, crash
from tests.support.fake_servers import FakeLlama, FakeOllama, Response
from tests.support.ports import free_port
from tests.support.proxy import by_prompt, proxy_alone, sent_by_users
from tests.support.speaker import HELLO, STORY, about_the_harbour, speaks, starts_anew

pytestmark = pytest.mark.virtual_time

SPARE, GARBAGE = "Greetings from the spare.", ["."] * 16


@pytest.fixture
async def spare():
    async with FakeLlama(text=SPARE) as spare:
        yield spare


@pytest.mark.parametrize("stream", [False, True])
async def test_it_stands_in_through_a_fault_and_its_cure(behind, unit, spare, stream):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (daemon, user):
        server.text, unit.restart_s, texts = GARBAGE, 60, []
        while HELLO not in texts:
            answer = await user.ask(stream=stream)
            assert answer.took_s < 1
            texts.append(answer.text)
            await asyncio.sleep(1)
        assert set(texts[:-1]) == {SPARE} and len(texts) > 50 and unit.restarts == 1
        await daemon.shows(lambda status: status.proxy.spared == len(texts) - 1)
        assert spare.requests[0].headers["host"] == f"127.0.0.1:{spare.port}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", [HELLO, " and so it goes" * 30, "A" * 64, "?!"])
async def test_a_sound_server_sends_it_nothing(behind, spare, stream, text):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (_, user):
        server.text = by_prompt(text, HELLO)
        assert (await user.ask(stream=stream)).text == text
        server.error = by_prompt((500, "your template is odd"), None)
        assert (await user.ask(stream=stream)).status == 500
        await asyncio.sleep(120)
        assert spare.requests == []


@pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.STOPPED])
async def test_a_closed_port_needs_no_probe(behind, unit, spare, phase):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (_, user):
        await server.stop()
        unit.phase = phase
        for _ in range(2):
            answer = await user.ask()
            assert (answer.text, answer.took_s) == (SPARE, 0)
            await asyncio.sleep(5)


async def test_it_answers_what_only_looks_something_up(spare):
    async def status(method, path):
        async with aiohttp.request(method, user.url + path) as answer:
            return answer.status

    async with proxy_alone(f"http://127.0.0.1:{free_port()}", fallback=spare.url) as user:
        asked = [("GET", "/v1/models"), ("GET", "/health"), ("POST", "/api/pull")]
        assert [await status(*each) for each in asked] == [200, 502, 502]
        assert (await user.ask(conversation="c1")).status == 502
        assert spare.paths == ["/v1/models"]


@pytest.mark.parametrize("model", [speaks, starts_anew])
async def test_a_cut_stream_goes_on_where_the_check_passes(behind, unit, spare, model):
    async with FakeLlama(text=speaks) as server, behind(server, fallback=spare.url) as (_, user):
        server.drip_s, spare.text = TOKEN_S, model
        answer, _ = await asyncio.gather(user.ask(stream=True), crash(server, unit, down_s=30))
        assert (answer.text, answer.error) == (STORY, None)
        at_spare = model is speaks
        assert (answer.took_s < 1, len(about_the_harbour(spare))) == (at_spare, at_spare)


async def test_a_stream_that_is_cut_at_the_spare_goes_on_at_the_server(behind, unit, spare):
    async with FakeLlama(text=speaks) as server, behind(server, fallback=spare.url) as (_, user):
        spare.text, spare.drip_s, spare.reset_after = speaks, TOKEN_S, 10
        crashing = asyncio.create_task(crash(server, unit, after_tokens=0, down_s=8))
        await asyncio.sleep(1)
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error) == (STORY, None)
        await crashing


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        {"text": GARBAGE},
        {"text": ["."] * 5000, "drip_s": 0.001},
        {"error": (404, "no such model")},
        {"error": (400, "no such model")},
        {"loading": True},
        {"frozen": True},
        {"reset_after": 0},
        {"api_key": "another"},
    ],
    ids=lambda fault: str(fault)[:24],
)
async def test_a_spare_that_fails_leaves_the_request_to_wait(behind, unit, spare, fault, stream):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (_, user):
        for name, value in fault.items():
            setattr(spare, name, value)
        server.text, unit.restart_s = GARBAGE, 5
        answer = await user.ask(stream=stream)
        assert (answer.status, answer.text, answer.error) == (200, HELLO, None)
        assert len(sent_by_users(spare)) == 1


async def test_a_dead_spare_is_told_of_and_left_to_rest(behind, unit, spare):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (daemon, user):
        await spare.stop()
        server.text, unit.restart_s = GARBAGE, 5
        assert (await user.ask()).text == HELLO
        await daemon.shows(lambda status: "cannot be reached" in status.proxy.spare_problem)


async def test_another_model_does_not_stand_in(behind, unit, spare):
    choices = [{"message": {"content": SPARE}, "finish_reason": "stop"}]
    spare.routes["/api/chat"] = lambda _: Response({"model": answered, "choices": choices})
    async with FakeOllama() as server, behind(server, fallback=spare.url) as (_, user):
        server.text, unit.restart_s = GARBAGE, 20
        answered = user.model
        assert (await user.ask()).text == SPARE
        answered = "other.gguf"
        assert (await user.ask()).text == HELLO


async def test_two_boxes_that_name_each_other_bounce_nothing():
    nowhere, began = f"http://127.0.0.1:{free_port()}", time.monotonic()
    async with (
        proxy_alone(nowhere, fallback=nowhere) as one,
        proxy_alone(nowhere, fallback=one.url) as two,
    ):
        connect = one.proxy.network.connect = Mock(wraps=one.proxy.network.connect)
        assert (await two.ask()).status == 502
        assert (connect.call_count, time.monotonic() - began) == (1, pytest.approx(0, abs=1))


async def test_a_proxy_that_is_asked_as_a_spare_keeps_nobody_waiting(behind, unit, spare):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (daemon, user):
        server.text, unit.restart_s = GARBAGE, 60
        daemon.core.probe("chat")
        await daemon.reaches("restarting")
        await asyncio.sleep(2)
        async with proxy_alone(f"http://127.0.0.1:{free_port()}", fallback=user.url) as other:
            answer = await other.ask()
        assert (answer.status, answer.took_s, spare.requests) == (502, 0, [])


async def test_a_user_who_leaves_is_no_crash(behind, spare):
    async def ends_in_good_order(reader, writer):
        """As Go's servers do when the client hangs up."""
        frame = b'data: {"choices": [{"delta": {"content": "Once upon"}}]}\n\n'
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        writer.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        await reader.read()
        writer.write(b"0\r\n\r\n")
        writer.close()

    async with (
        await asyncio.start_server(ends_in_good_order, "127.0.0.1", port := free_port()),
        FakeLlama() as server,
        behind(server, fallback=f"http://127.0.0.1:{port}") as (daemon, user),
    ):
        await server.stop()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(user.ask(stream=True), 2)
        await asyncio.sleep(2)
        assert not daemon.status().proxy.spare_problem


async def test_those_who_wait_turn_to_the_spare_when_its_rest_ends(behind, unit, spare):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (_, user):
        server.text, unit.restart_s, spare.text = GARBAGE, 100, GARBAGE
        first = asyncio.create_task(user.ask())
        await asyncio.sleep(5)
        spare.text = SPARE
        answer = await user.ask()
        assert (answer.text, (await first).text) == (SPARE, HELLO) and answer.took_s < 10


@pytest.mark.parametrize("fault", [{"stall_after": 0}, {"frozen": True}])
async def test_a_hung_spare_is_left_once_the_server_is_back(behind, unit, spare, fault):
    async with FakeLlama(text=speaks) as server, behind(server, fallback=spare.url) as (_, user):
        server.drip_s = TOKEN_S
        for name, value in fault.items():
            setattr(spare, name, value)
        crashing = asyncio.create_task(crash(server, unit))
        cut = asyncio.create_task(user.ask(stream=True))
        await asyncio.sleep(1)
        for answer in await asyncio.gather(cut, user.ask(stream=True)):
            assert (answer.text, answer.error) == (STORY, None) and answer.took_s < 40
        await crashing


async def test_the_server_s_garbage_says_nothing_of_the_spare_s_text(behind, unit, spare):
    async with FakeLlama() as server, behind(server, fallback=spare.url) as (_, user):
        spare.text, spare.drip_s, spare.reset_after = speaks, TOKEN_S, 10
        server.text, unit.restart_s = GARBAGE, 5
        unit.on_restart = lambda: setattr(server, "text", speaks)
        assert (await user.ask(stream=True)).text == STORY
