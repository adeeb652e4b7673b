"""Garbage never starts, never ends as if it were whole, and never runs on."""

import asyncio
import json

import pytest

from probed.model.probes import Warn
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama, Response
from tests.support.proxy import PROMPT, by_prompt, sent_by_users
from tests.support.speaker import HELLO, TOKENS

pytestmark = pytest.mark.virtual_time

LOOP = [" and so it goes"] * 30
TOKEN_S = 0.02


def one_slot(server, garbage):
    """Probes are answered only while no user's request is open."""
    respond, slot = server.respond, asyncio.Lock()

    async def held(body):
        async with slot:
            async for piece in body:
                yield piece

    async def in_turn(request):
        response = await respond(request)
        if request.path == server.chat_path and hasattr(response.body, "asend"):
            response.body = held(response.body)
        return response

    server.respond, server.text, server.drip_s = in_turn, garbage, TOKEN_S


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize(
    "garbage",
    [["."] * 16, ["6"] * 2000, ["#"] * 40, ["\n"] * 40, ["<unused7>"] * 20, list("%14-$$)&#")],
    ids=["dots", "endless", "hashes", "blank", "special", "noise"],
)
async def test_nothing_of_a_garbage_stream_is_sent(behind, unit, kind, garbage):
    async with kind() as server, behind(server) as (_, user):
        server.text, server.drip_s = by_prompt(garbage, ["."] * 16), TOKEN_S
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error, unit.restarts) == (HELLO, None, 1)
        assert len(sent_by_users(server)) == 2


async def test_the_proxy_hangs_up_on_garbage_that_keeps_the_probe_out(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        one_slot(server, by_prompt(["."] * 5000, ["."] * 16))
        answer = await user.ask(stream=True)
        assert (answer.text, unit.restarts) == (HELLO, 1) and answer.took_s < 8


@pytest.mark.parametrize("slots", [1, 2])
async def test_a_user_who_asks_for_a_flood_gets_it_whole(behind, unit, slots):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s = by_prompt(["A"] * 200, HELLO), TOKEN_S
        if slots == 1:
            one_slot(server, server.model.text)
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error, unit.restarts) == ("A" * 200, None, 0)
        assert len(sent_by_users(server)) == (2 if slots == 1 else 1)


@pytest.mark.parametrize(
    ("opening", "token_s", "late_s"),
    [
        (["The", " end"], 0.1, 0),
        (["I", " am"], 0.1, 0.1),
        (["I", " am"], 0.9, 0.25),
        (["1", "1", " men"], 0.2, 0.25),
        (list("10000000000"), 0.04, 0.25),
        (["----"] * 20, 0.02, 0),
        (["```", "python"], 0.1, 0),
        (["你", "好"], 0.1, 0),
        (["<think>", "Well"], 0.1, 0.1),
    ],
)
async def test_a_sound_start_is_kept_only_while_it_could_be_garbage(
    behind, opening, token_s, late_s
):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s = by_prompt([*opening, *TOKENS], HELLO), token_s
        answer = await user.ask(stream=True)
        assert answer.first_frame_s <= token_s + late_s + 0.001
        assert answer.took_s == pytest.approx(token_s * (len(opening) + len(TOKENS)), abs=0.01)


async def test_garbage_after_a_slow_prompt_follows_the_head_that_has_gone(behind, unit):
    def slow_to_begin(request):
        server.drip_s = 3 if request.prompt == PROMPT else 0
        asyncio.get_running_loop().call_later(1, setattr, server, "drip_s", TOKEN_S)
        return ["."] * 16

    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = slow_to_begin
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error, unit.restarts) == (HELLO, None, 1)
        assert answer.first_frame_s == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize("broken", [True, False])
async def test_a_stream_that_fails_later_ends_only_after_the_verdict(behind, unit, kind, broken):
    async with kind() as server, behind(server) as (_, user):
        server.text = by_prompt([*TOKENS, *LOOP], LOOP if broken else HELLO)
        answer = await user.ask(stream=True)
        ends = any(f.get("done") or "stop" in json.dumps(f.get("choices")) for f in answer.frames)
        assert (ends, answer.error is not None) == (not broken, broken)


@pytest.mark.parametrize("unit_text", ["!", "<pad>", "\n"])
@pytest.mark.parametrize("field", ["text", "reasoning"])
async def test_an_endless_run_is_ended(behind, unit, field, unit_text):
    async with FakeLlama() as server, behind(server) as (_, user):
        sound = HELLO if field == "text" else ""
        setattr(server, field, by_prompt([*TOKENS, *[unit_text] * 9000], sound))
        server.drip_s = TOKEN_S
        answer = await user.ask(stream=True)
        assert "512 times" in answer.error and answer.took_s < 600 * TOKEN_S
        await asyncio.sleep(0.1)
        assert (server.in_flight, unit.restarts, len(sent_by_users(server))) == (0, 0, 1)


async def test_a_long_run_that_ends_is_delivered(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        tokens = [*TOKENS, *["0"] * 500, *TOKENS]
        server.text, server.drip_s = by_prompt(tokens, HELLO), TOKEN_S
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error) == ("".join(tokens), None)


def call(arguments):
    return [{"index": 0, "function": {"name": "f", "arguments": arguments}}]


@pytest.mark.parametrize(
    "fault",
    [{"text": "Well " + "!" * 600}, {"tool_calls": call('{"q": "' + "\\n" * 600)}],
    ids=["answer", "arguments"],
)
async def test_an_unstreamed_runaway_is_asked_once_more_and_then_refused(behind, unit, fault):
    async with FakeLlama() as server, behind(server) as (daemon, user):
        [(field, value)] = fault.items()
        setattr(server, field, by_prompt(value, HELLO if field == "text" else None))
        server.finish_reason = "length"
        for asked in range(1, 6):
            answer = await user.ask()
            assert (answer.status, answer.headers["X-Should-Retry"]) == (502, "false")
            assert "512 times" in answer.error and len(sent_by_users(server)) == 2 * asked
        assert sent_by_users(server)[0].json == sent_by_users(server)[1].json
        await daemon.shows(lambda status: Warn.SPIKE in status.warnings)
        assert unit.restarts == 0


async def test_a_run_that_the_model_ended_itself_is_delivered(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt("A" * 600, HELLO)
        assert (await user.ask()).text == "A" * 600


@pytest.mark.parametrize("end_loops", [True, False])
async def test_a_streamed_loop_is_ended_only_with_end_loops(behind, end_loops):
    async with FakeMinimal() as server, behind(server, end_loops=end_loops) as (_, user):
        server.text, server.drip_s = by_prompt(LOOP * 10, HELLO), TOKEN_S
        answer = await user.ask(stream=True)
        assert ("fell into a loop" in (answer.error or "")) == end_loops
        assert (len(answer.text) < 400) == end_loops


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_an_unstreamed_loop_is_asked_again_more_loosely(behind, kind):
    def settings(request):
        return request.json.get("options", request.json)

    async with kind() as server, behind(server, end_loops=True) as (_, user):
        server.text = lambda r: (
            HELLO if "Say" in r.prompt or "frequency_penalty" in settings(r) else LOOP
        )
        cold = {"temperature": 0}
        assert (await user.ask(**({"options": cold} if kind is FakeOllama else cold))).text == HELLO
        assert settings(sent_by_users(server)[-1])["temperature"] == 0.3


async def test_a_sound_call_switches_the_tool_probe_on(behind):
    def asks_for_tools():
        return any(request.json.get("tools") for request in server.chats)

    async with FakeLlama() as server, behind(server) as (_, user):
        await user.ask()
        await asyncio.sleep(400)
        assert not asks_for_tools()
        server.tool_calls = by_prompt(call('{"city": "Oslo"}'), None)
        await user.ask()
        await asyncio.sleep(400)
        assert asks_for_tools()


async def test_no_stream_is_hung_up_on_that_could_not_be_sent_again(behind):
    async def rule_after_a_long_prompt():
        yield 'data: {"type": "message_start", "message": {}}\n\n'
        await asyncio.sleep(2)
        for _ in range(60):
            await asyncio.sleep(TOKEN_S)
            delta = {"type": "text_delta", "text": "-"}
            yield f"data: {json.dumps({'type': 'content_block_delta', 'delta': delta})}\n\n"
        yield 'data: {"type": "message_stop"}\n\n'

    async with FakeLlama() as server, behind(server) as (_, user):
        user.path, server.drip_s = "/v1/messages", 1
        sse = {"Content-Type": "text/event-stream"}
        server.routes[user.path] = lambda _: Response(rule_after_a_long_prompt(), 200, sse)
        answer = await user.ask(stream=True)
        assert (len(answer.frames), answer.error) == (62, None)


async def test_a_run_that_was_cleared_does_not_vouch_for_what_follows(behind):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text = by_prompt([*TOKENS, *["0"] * 20, *TOKENS, *LOOP], HELLO)
        server.drip_s = 0.5
        asyncio.get_running_loop().call_later(50, setattr, server, "text", "".join(LOOP[:9]))
        assert (await user.ask(stream=True)).error
