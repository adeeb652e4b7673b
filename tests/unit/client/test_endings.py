"""How a reply ends, as the real packages pass it on, with probed up and down."""

import json

import pytest

from probed.reply.errors import inner_fault
from tests.support.receiver import Listener
from tests.unit.client.test_guards import LOOP, Package

OPENAI, OLLAMA = ["openai", "async openai"], ["ollama", "async ollama"]
HALF = "The capital of France is"


@pytest.fixture
def guarded(probed):
    """Serves the frames, and gives the result of a guarded call or stream."""

    async def result(name, *frames, stream=True):
        line = "data: {}\n\n" if stream and name in OPENAI else "{}\n"
        body = "".join(line.format(json.dumps(frame)) for frame in frames).encode()
        kind = "text/event-stream" if stream else "application/json"
        with Listener(lambda _: (200, {"Content-Type": kind}, body)) as server:
            package = Package(name, server.url)
            if stream:
                return (await package.stream(probed))[0].result
            return await package.call(probed)

    return result


def chunk(text, finish=None, index=0, key="delta"):
    return {"choices": [{"index": index, key: {"content": text}, "finish_reason": finish}]}


def native(text, finish=None):
    message = {"role": "assistant", "content": text}
    return {"message": message, "done": bool(finish), "done_reason": finish}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", OPENAI + OLLAMA)
@pytest.mark.parametrize(
    ("finish", "cause"), [("abort", "server_error"), ("error", "server_error"), ("length", None)]
)
async def test_a_reply_that_was_broken_off_is_unavailable(guarded, name, stream, finish, cause):
    key = "delta" if stream else "message"
    frame = native(HALF, finish) if name in OLLAMA else chunk(HALF, finish, key=key)
    result = await guarded(name, frame, stream=stream)
    assert (result.cause, result.text) == (cause, "" if cause else HALF)


@pytest.mark.parametrize("name", OPENAI + OLLAMA)
async def test_a_stream_without_its_last_frame_is_unavailable(guarded, name):
    result = await guarded(name, (native if name in OLLAMA else chunk)(HALF))
    assert (result.cause, result.text) == ("bad_body", "")


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (chunk("", "stop", 15), None),
        (chunk(LOOP["content"], "length", 15), "loop"),
        (chunk("", "abort", 15), "server_error"),
        (chunk("", None, 15), "bad_body"),
    ],
)
async def test_sixteen_choices_are_each_judged_by_themselves(guarded, last, cause):
    words = ["Paris ", "is ", "the ", "capital.\n"]
    frames = [chunk(word, None, index) for word in words for index in range(16)]
    ends = [chunk("", "stop", index) for index in range(15)]
    result = await guarded("openai", *frames, *ends, last)
    assert (result.cause, result.text) == (cause, "" if cause else "".join(words))


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("openai", {"code": 400, "message": "no"}, "bad_request"),
        ("async openai", {"code": 429, "message": "no"}, "overloaded"),
        ("openai", {"code": "429", "message": "no"}, "overloaded"),
        ("openai", {"code": "rate_limit_exceeded", "message": "no"}, "overloaded"),
        ("openai", {"type": "invalid_request_error", "message": "no"}, "bad_request"),
        ("openai", {"code": 400, "message": "Failed to parse grammar"}, "grammar"),
        ("openai", {"code": 500, "message": "Compute error."}, "server_error"),
        ("ollama", "server busy, please try again", "overloaded"),
        ("async ollama", "prompt is over the maximum context length", "bad_request"),
        ("ollama", "model runner has unexpectedly stopped: timeout", "server_error"),
    ],
)
async def test_an_error_in_a_stream_has_the_daemons_cause(guarded, name, error, cause):
    result = await guarded(name, (native if name in OLLAMA else chunk)(HALF), {"error": error})
    assert result.cause == inner_fault({"error": error}).cause == cause


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"type": "response.output_text.done", "text": HALF}, "bad_body"),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "no"}, "overloaded"),
        (
            {
                "type": "response.failed",
                "response": {"error": {"code": "invalid_prompt", "message": "no"}},
            },
            "bad_request",
        ),
        ({"type": "response.completed", "response": {"status": "completed"}}, None),
    ],
)
def test_a_stream_of_responses_is_judged_by_its_last_event(daemon, last, cause):
    events = [{"type": "response.output_text.delta", "delta": HALF}, last]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    with Listener(lambda _: (200, {"Content-Type": "text/event-stream"}, body)) as server:
        create = Package("openai", server.url).client.responses.create
        with daemon.client().stream(create, model="smol", input="Hi", stream=True) as stream:
            list(stream)
    assert (stream.result.cause, stream.result.text) == (cause, "" if cause else HALF)
    assert daemon.causes == {cause: 1}
