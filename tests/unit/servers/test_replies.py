"""Replies that are late, cut short, or hostile."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.model.causes import Cause, Fault
from probed.model.servers import Model
from probed.reply.fields import NAME_MAX_CHARS
from probed.reply.shapes import Dialect
from probed.servers.base import Ask
from probed.servers.reader import TEXT_MAX_CHARS, ProbeReader
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeOllama,
    FakeOpenAI,
    FakeSglang,
    FakeTgi,
    FakeVllm,
    HttpServer,
    Request,
    Response,
)

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
JSON = {"Content-Type": "application/json"}
RECAP = {
    "object": "chat.completion.chunk",
    "choices": [{"delta": {}, "message": {"content": "Hi"}, "finish_reason": "stop"}],
}
ODD_VALUES = [None, True, -1, 10**400, float("nan"), "", "\ud800", "x" * 5000, [], [[]], {"a": {}}]


def event(content=None, **choice):
    return f"data: {json.dumps({'choices': [{'delta': {'content': content}, **choice}]})}\n\n"


async def hello(reach, fake, timeout_s=30):
    server = await reach(fake)
    return await server.chat((await server.survey(30)).models[0], HELLO, timeout_s)


async def answer(reach, response, timeout_s=30):
    async with HttpServer({"*": response}) as fake:
        server = await reach(fake, server="openai")
        return await server.chat(Model(name="m"), HELLO, timeout_s)


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize(
    ("behaviour", "cause", "text"),
    [
        pytest.param({"hang": True}, Cause.TIMEOUT, "", id="silent hang"),
        pytest.param({"stall_after": 0}, Cause.TIMEOUT, "", id="200 and then nothing"),
        pytest.param({"stall_after": 2}, Cause.STALLED, "Hello there", id="stream stalls midway"),
        pytest.param({"cut_after": 2}, Cause.BAD_BODY, "Hello there", id="no last frame"),
        pytest.param({"reset_after": 2}, Cause.RESET, "Hello there", id="connection drops"),
        pytest.param({"error": (500, "device lost")}, Cause.SERVER_ERROR, "", id="device lost"),
        pytest.param({"error": (429, "slow down")}, Cause.OVERLOADED, "", id="rate limited"),
        pytest.param(
            {"stream_error": (500, "token repeat limit reached")},
            Cause.LOOP,
            "Hello there!",
            id="repeat guard inside a 200 stream",
        ),
    ],
)
@pytest.mark.virtual_time
async def test_a_failed_reply_keeps_its_text(reach, kind, behaviour, cause, text):
    async with kind(**behaviour) as fake:
        reply = await hello(reach, fake, 1 if cause in {Cause.TIMEOUT, Cause.STALLED} else 30)
    assert (reply.fault.cause, reply.text) == (cause, text)


@pytest.mark.parametrize(
    ("times", "cause"),
    [([1], Cause.STALLED), ([1, 2, 3], Cause.STALLED), ([5, 12, 20], "timeout"), ([29], "timeout")],
)
def test_tokens_that_still_flow_at_the_deadline_are_no_stall(times, cause):
    reader = ProbeReader(Dialect.OPENAI)
    for now in times:
        reader.feed_at(event("a").encode(), now)
    assert reader.probe_reply({}, 30, Fault(Cause.TIMEOUT, "")).fault.cause == cause


@pytest.mark.parametrize(("times", "speed"), [([1, 1.5, 2], 2), ([1, 1, 1], None), ([1], None)])
def test_speed_is_measured_only_between_tokens_that_came_apart(times, speed):
    reader = ProbeReader(Dialect.OPENAI)
    for now in times:
        reader.feed_at(event("a").encode(), now)
    assert reader.probe_reply({}, 3).tokens_per_s == speed


@pytest.mark.virtual_time
async def test_pings_and_empty_frames_are_not_progress(reach):
    async def pings():
        while True:
            yield ": ping\n\n" + event() + event("") + "data:\n\n"
            await asyncio.sleep(0.01)

    reply = await answer(reach, lambda _: Response(pings()), 0.3)
    assert (reply.fault.cause, reply.first_token_s) == (Cause.TIMEOUT, None)


@pytest.mark.parametrize(("last", "timeout_s"), [("data: [DONE]\n\n", 600), ("", 1)])
@pytest.mark.virtual_time
async def test_a_finished_reply_is_good_though_the_connection_stays_open(reach, last, timeout_s):
    async def lingering():
        yield event("Hi", finish_reason="stop") + last
        await asyncio.Event().wait()

    reply = await answer(reach, lambda _: Response(lingering()), timeout_s)
    assert (reply.fault, reply.text) == (None, "Hi")


@pytest.mark.parametrize("chunk", [event("ab" * 500), ": ping\n" * 5000, "x" * 50_000])
async def test_an_endless_reply_is_cut_off(reach, chunk):
    async def endless():
        while True:
            yield chunk

    reply = await answer(reach, lambda _: Response(endless()))
    assert reply.fault.cause is Cause.BAD_BODY
    assert len(reply.text) <= TEXT_MAX_CHARS


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (json.dumps({"choices": [{"message": {"content": "Hi"}}]}, indent=2), "Hi"),
        ({"choices": [{"message": {"content": [{"type": "text", "text": "Hi"}]}}]}, "Hi"),
        ({"choices": [{"message": {"content": None}}], "error": None}, ""),
        (event("Hi") + "data: [DONE]", "Hi"),
        (event("H", index=1) + event("i", index=2, finish_reason="stop"), "Hi"),
        (event("Hi") + f"data: {json.dumps(RECAP)}\n\n", "Hi"),
        (event("\ud83d") + event("\udc4b", finish_reason="stop"), "👋"),
        (event("a\ud800", finish_reason="stop"), "a\ufffd"),
        (b'{"choices": [{"message": {"content": "a\xff"}}]}', "a\ufffd"),
    ],
)
async def test_unusual_but_readable_replies(reach, body, text):
    reply = await answer(reach, Response(body))
    assert (reply.fault, reply.text) == (None, text)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response("<!doctype html><p>Hello"), Cause.NOT_A_MODEL_SERVER),
        (Response("<html>Not Found</html>", 404), Cause.NOT_A_MODEL_SERVER),
        (Response("", 307, {"Location": "/login"}), Cause.NOT_A_MODEL_SERVER),
        (Response({"status": "ok"}), Cause.NOT_A_MODEL_SERVER),
        (Response({"text": "ok"}), Cause.NOT_A_MODEL_SERVER),
        (Response({"message": {"content": "ok"}, "done": True}), Cause.NOT_A_MODEL_SERVER),
        (Response("It works!"), Cause.NOT_A_MODEL_SERVER),
        (Response("<html>Bad Gateway</html>", 502), Cause.SERVER_ERROR),
        (Response("<html>Gateway Time-out</html>", 504), Cause.SERVER_ERROR),
        (Response("<html>Sign in</html>", 401), Cause.AUTH),
        (Response({"error": "Compute error."}), Cause.SERVER_ERROR),
        (Response('error: {"code": 400, "message": "no"}\n\n'), Cause.BAD_REQUEST),
        (Response('data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n'), Cause.SERVER_ERROR),
        (Response(event("", finish_reason="abort")), Cause.SERVER_ERROR),
        (Response(""), Cause.BAD_BODY),
        (Response("not JSON", 200, JSON), Cause.BAD_BODY),
        (Response('{"choices": [', 200, JSON), Cause.BAD_BODY),
        (Response({"choices": []}), Cause.BAD_BODY),
        (Response({"choices": [{"message": {"content": 7}}]}), Cause.BAD_BODY),
        (Response("[" * 200_000), Cause.BAD_BODY),
        (Response("data: " + '{"a":' * 100_000 + "\n\n"), Cause.BAD_BODY),
        (Response("[" * 200_000, 500), Cause.SERVER_ERROR),
    ],
)
async def test_a_wrong_reply_has_a_cause(reach, response, cause):
    assert (await answer(reach, response)).fault.cause is cause


async def test_nonsense_from_a_known_server_counts(reach):
    async with FakeLlama() as fake:
        fake.routes["/v1/chat/completions"] = Response({"status": "ok"})
        assert (await hello(reach, fake)).fault.cause is Cause.BAD_BODY


def spoilt(value):
    """Every copy of a JSON value in which one place holds something odd."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ({**value, key: odd} for odd in spoilt(inner))
    elif isinstance(value, list | tuple) and value:
        yield from ([odd, *value[1:]] for odd in spoilt(value[0]))


LOGPROBS = [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "a", "logprob": -1}]}]
FRAMES = [
    {
        "choices": [
            {
                "delta": {"content": "a", "reasoning": "b"},
                "logprobs": {"content": LOGPROBS},
                "finish_reason": "stop",
            }
        ],
        "usage": {"prompt_tokens": 1, "completion_tokens": 2},
        "timings": {"predicted_per_second": 1},
    },
    {
        "message": {"content": "a", "thinking": "b"},
        "logprobs": LOGPROBS,
        "done": True,
        "done_reason": "stop",
        "eval_count": 2,
        "eval_duration": 1,
        "load_duration": 1,
    },
    {"error": {"code": 500, "type": "server_error", "message": "a"}},
]


def read(dialect, chunks):
    reader = ProbeReader(dialect)
    try:
        for chunk in chunks:
            reader.feed_at(chunk, 1)
        reader.require_whole()
    except Fault as fault:
        return reader.probe_reply({}, 1, fault)
    return reader.probe_reply({}, 1)


@pytest.mark.parametrize("dialect", [Dialect.OPENAI, Dialect.OLLAMA])
def test_a_wrong_type_anywhere_in_a_frame_gives_a_clean_reply(dialect):
    for frame in (odd for good in FRAMES for odd in spoilt(good)):
        reply = read(dialect, [f"data: {json.dumps(frame)}\n\n".encode()])
        words = [reply.text, reply.reasoning, *(token.text for token in reply.tokens)]
        assert "\ud800" not in "".join(words) + str(reply.fault) + str(reply.finish_reason)
        assert reply.tokens_per_s is None or 0 < reply.tokens_per_s < float("inf")


@settings(derandomize=True, deadline=None)
@given(tokens=st.lists(st.text(max_size=4), max_size=8), size=st.integers(1, 64))
def test_any_text_survives_any_split(tokens, size):
    sse = [json.dumps({"choices": [{"delta": {"content": t}}]}, ensure_ascii=False) for t in tokens]
    lines = [json.dumps({"message": {"content": t}}, ensure_ascii=False) for t in tokens]
    for dialect, text in [
        (Dialect.OPENAI, "".join(f"data: {frame}\r\n\r\n" for frame in [*sse, "[DONE]"])),
        (Dialect.OLLAMA, "\n".join([*lines, '{"done": true}'])),
    ]:
        body = text.encode()
        reply = read(dialect, [body[at : at + size] for at in range(0, len(body), size)])
        assert (reply.fault, reply.text) == (None, "".join(tokens))


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (FakeLlama, "/props"),
        (FakeLlama, "/slots"),
        (FakeLlamaRouter, "/v1/models"),
        (FakeOllama, "/api/ps"),
        (FakeOllama, "/api/version"),
        (FakeVllm, "/v1/models"),
        (FakeSglang, "/model_info"),
        (FakeTgi, "/info"),
        (FakeLlamaSwap, "/running"),
        (FakeLmStudio, "/api/v1/models"),
        (FakeOpenAI, "/v1/models"),
    ],
)
async def test_a_wrong_type_anywhere_in_a_listing_gives_a_survey_or_a_fault(reach, kind, path):
    async with kind(idle_s=600) as fake:
        fake.metrics = False
        server = await reach(fake)
        for body in spoilt(await fake.route(path, Request("GET", path, {}, {}, None))):
            fake.routes[path] = Response(json.dumps(body))
            try:
                survey = await (await reach(fake, server=server.kind)).survey(30)
            except Fault:
                continue
            for model in survey.models:
                assert 0 < len(model.name) <= NAME_MAX_CHARS
                assert "\ud800" not in model.name + model.digest + survey.version
                await server.progress(model, 30)
