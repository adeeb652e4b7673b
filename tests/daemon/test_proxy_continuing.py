"""A stream that a crash, a restart or garbage cuts is finished in the same response."""

import asyncio
import time

import pytest

from tests.daemon.test_proxy_streams import longest_gap_s, raw_stream
from tests.support.fake_servers import FakeLlama, FakeOllama, Response
from tests.support.proxy import PROMPT
from tests.support.speaker import STORY, TOKENS, about_the_harbour, speaks, starts_anew

pytestmark = pytest.mark.virtual_time

TOKEN_S = 0.05


async def crash(server, unit, *, after_tokens=10, down_s=3):
    """systemd starts it again."""
    await asyncio.sleep((after_tokens + 0.5) * TOKEN_S)
    await server.stop()
    unit.started = time.monotonic()
    await asyncio.sleep(down_s)
    await server.start()


async def cut_and_asked(server, unit, user, **more):
    server.drip_s = TOKEN_S
    answer, _ = await asyncio.gather(user.ask(stream=True, **more), crash(server, unit))
    return answer


async def test_a_crash_is_a_pause(behind, unit):
    async with FakeLlama(text=speaks) as server, behind(server) as (daemon, user):
        answer = await cut_and_asked(server, unit, user, max_tokens=100)
        assert (answer.text, answer.error) == (STORY, None)
        assert answer.frames[-1]["usage"] == {"prompt_tokens": 25, "completion_tokens": len(TOKENS)}
        _, rest = about_the_harbour(server)
        assert (rest.prompt, rest.json["max_tokens"]) == ("".join(TOKENS[:10]), 90)
        await daemon.shows(lambda status: status.proxy.continued == 1)


@pytest.mark.parametrize("down_s", [0.2, 1, 2.5, 4, 7])
async def test_nothing_is_spent_on_a_server_whose_port_opens_before_its_load(behind, unit, down_s):
    async def crash_and_load():
        await crash(server, unit, down_s=down_s)
        server.loading, unit.started = True, time.monotonic()
        await asyncio.sleep(30)
        server.loading = False

    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        server.drip_s = TOKEN_S
        asking = user.ask(stream=True), user.ask(seed=1)
        streamed, whole, _ = await asyncio.gather(*asking, crash_and_load())
        assert (streamed.text, streamed.error, whole.text) == (STORY, None, STORY)


async def test_a_long_pause_has_comments(behind, unit):
    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        server.drip_s = TOKEN_S
        (times, got), _ = await asyncio.gather(raw_stream(user), crash(server, unit, down_s=40))
        assert longest_gap_s(times) <= 10 and got.count(b"HTTP/1.1") == 1
        assert got.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")


async def test_many_streams_share_one_check(behind, unit):
    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        server.drip_s = TOKEN_S
        asking = [user.ask(stream=True, user=str(n), seed=n) for n in range(5)]
        *answers, _ = await asyncio.gather(*asking, crash(server, unit))
        assert [answer.text for answer in answers] == [STORY] * 5
        assert sum(request.prompt == "The quick brown" for request in server.chats) == 1


async def test_a_sound_server_is_never_checked(behind):
    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        assert (await user.ask(stream=True)).text == STORY
        await asyncio.sleep(120)
        assert all(len(request.json["messages"]) == 1 for request in server.chats)


async def test_a_model_that_fails_the_check_is_not_continued(behind, unit):
    async with FakeLlama(text=starts_anew) as server, behind(server) as (_, user):
        answer = await cut_and_asked(server, unit, user)
        assert answer.text == "".join(TOKENS[:10]) and "could not continue" in answer.error
        assert len(about_the_harbour(server)) == 1


async def test_nor_is_one_that_passes_it_and_then_begins_anew(behind, unit):
    def only_checks(request):
        return (starts_anew if request.json["messages"][0]["content"] == PROMPT else speaks)(
            request
        )

    async with FakeLlama(text=only_checks) as server, behind(server) as (_, user):
        answer = await cut_and_asked(server, unit, user)
        assert answer.text == "".join(TOKENS[:10]) and "from its start again" in answer.error


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"logprobs": True},
        {"max_tokens": 10},
    ],
    ids=str,
)
async def test_what_is_no_plain_text_ends_with_an_error_at_once(behind, unit, more):
    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        answer = await cut_and_asked(server, unit, user, **more)
        assert "the server failed" in answer.error and answer.took_s < 1
        assert len(about_the_harbour(server)) == 1


async def test_nor_is_a_reply_with_reasoning_continued(behind, unit):
    async with (
        FakeLlama(text=speaks, reasoning="Let me see.") as server,
        behind(server) as (_, user),
    ):
        assert "the server failed" in (await cut_and_asked(server, unit, user)).error


async def test_a_stream_is_continued_only_once(behind, unit):
    async with FakeLlama(text=speaks) as server, behind(server) as (_, user):
        asking = asyncio.create_task(cut_and_asked(server, unit, user))
        while len(about_the_harbour(server)) < 2:
            await asyncio.sleep(0.01)
        await crash(server, unit)
        answer = await asking
        assert STORY.startswith(answer.text) and answer.error
        assert len(about_the_harbour(server)) == 2


async def test_an_error_frame_that_tells_of_a_crash_is_not_passed_on(behind):
    def dies_once(request):
        first = request.prompt == PROMPT
        server.stream_error = (500, "CUDA error: unspecified launch failure") if first else None
        return TOKENS[:10] if first else speaks(request)

    async with FakeLlama(text=dies_once) as server, behind(server) as (_, user):
        server.drip_s = TOKEN_S
        answer = await user.ask(stream=True)
        assert (answer.text, answer.error) == (STORY, None)


@pytest.mark.parametrize("garbage", [["."] * 30, ["."] * 5000])
async def test_a_run_of_garbage_is_cut_out_but_for_its_start(behind, unit, garbage):
    def breaks(request):
        if request.prompt == PROMPT:
            server.text = ["."] * 16
            return [*TOKENS[:10], *garbage]
        return speaks(request)

    async with FakeLlama(text=breaks) as server, behind(server) as (_, user):
        server.drip_s, unit.on_restart = TOKEN_S, lambda: setattr(server, "text", speaks)
        answer = await user.ask(stream=True)
        assert answer.text == "".join([*TOKENS[:10], "...", *TOKENS[10:]])
        assert (answer.error, unit.restarts) == (None, 1)


async def test_a_sound_run_that_a_crash_cuts_loses_nothing(behind, unit):
    def number(request):
        if request.json["messages"][0]["content"] != PROMPT:
            return speaks(request)
        whole, said = "It is 1" + "0" * 30 + " in all.", request.prompt.removeprefix(PROMPT)
        return list(whole.removeprefix(said))

    async with FakeLlama(text=number) as server, behind(server) as (_, user):
        server.drip_s = TOKEN_S
        asking = user.ask(stream=True)
        answer, _ = await asyncio.gather(asking, crash(server, unit, after_tokens=15))
        assert answer.text == "It is 1" + "0" * 30 + " in all."


async def test_text_from_a_server_that_writes_garbage_is_not_built_on(behind, unit):
    """No rule need see the garbage in a stream that the restart then cuts."""
    async with FakeLlama(text=speaks) as server, behind(server, turn_wait=5) as (daemon, user):
        server.drip_s, unit.on_restart = 1, lambda: setattr(server, "text", speaks)
        asking = asyncio.create_task(user.ask(stream=True))
        await asyncio.sleep(2.5)
        server.text, unit.restart_s = ["G" * 32], 5
        daemon.core.probe("chat")
        await daemon.reaches("restarting")
        await asyncio.sleep(0.5)
        await crash(server, unit, after_tokens=0)
        assert (await asking).error and len(about_the_harbour(server)) == 1


async def test_an_ollama_whose_runner_dies_does_not_end_a_stream_as_if_whole(behind):
    frame = 'data: {"choices": [{"delta": {"content": "Once upon"}, "finish_reason": null}]}\n\n'

    async def in_good_order():
        yield frame
        await asyncio.sleep(1)

    async with FakeOllama() as server, behind(server) as (_, user):
        user.path = "/v1/chat/completions"
        sse = {"Content-Type": "text/event-stream"}
        server.routes[user.path] = lambda _: Response(in_good_order(), 200, sse)
        answer = await user.ask(stream=True, tools=[{"type": "function"}])
        assert (answer.text, "the server failed" in answer.error) == ("Once upon", True)


async def test_garbage_that_got_out_is_not_put_before_a_schema_s_reply(behind, unit):
    async with FakeLlama() as server, behind(server) as (_, user):
        server.text, server.drip_s = ["G"] * 16, 0.15
        answer = await user.ask(stream=True, response_format={"type": "json_object"})
        assert set(answer.text) == {"G"} and answer.error
