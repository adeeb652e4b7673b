"""Every API's replies and streams, as dicts and as the real packages' objects."""

import json

import ollama
import openai
import pytest

from probed.reply.shapes import CHOICES_MAX, read_chunk
from tests.corpus import rows as corpus
from tests.support.receiver import Listener

BODIES = corpus.load("bodies")
LOOP = "and then she said it again\n" * 30


def dicts(row):
    lines = (line.removeprefix("data: ") for line in row["body"].splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def judged(probed, pieces, streamed):
    if not streamed:
        return probed.report(*pieces)
    with probed.stream(iter, pieces) as stream:
        list(stream)
    return stream.result


def objects(row):
    """What the real package makes of a recorded body."""
    headers = {"Content-Type": "text/event-stream" if row["stream"] else "application/json"}
    with Listener(lambda _: (200, headers, row["body"].encode())) as server:
        if row["path"] == "/api/generate":
            call = ollama.Client(server.url, trust_env=False, verify=False).generate
        else:
            direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
            client = openai.OpenAI(base_url=server.url, api_key="-", http_client=direct)
            call = (client.responses if "responses" in row["path"] else client.completions).create
        asked = {"input": "Hi"} if "responses" in row["path"] else {"prompt": "Hi"}
        reply = call(model="smol", stream=row["stream"], **asked)
        return list(reply) if row["stream"] else [reply]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # openai's, for completions
@pytest.mark.parametrize("row", BODIES, ids=lambda row: "-".join(map(str, [*row.values()][:4])))
def test_a_recorded_reply_is_read_once_and_judged(row, daemon):
    result = judged(daemon.client(), dicts(row), row["stream"])
    if row["fault"] == "none":
        assert result.ok
        assert 8 <= len(result.text.split()) <= 16  # it was allowed 16 tokens
    else:
        assert result.cause == ("nan" if row["path"] == "/v1/completions" else "char_run")
    if row["path"] != "/v1/messages":
        same = judged(daemon.client(), objects(row), row["stream"])
        assert (same.cause, same.text) == (result.cause, result.text)


def response(*output, **rest):
    return {"object": "response", "status": "completed", "output": list(output), **rest}


def message(*content, **rest):
    return {"type": "message", "content": list(content), **rest}


def chat(*messages, finish="stop", **rest):
    return {"choices": [{"message": each, "finish_reason": finish} for each in messages], **rest}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (chat({"content": None, "audio": {"data": "AAAA"}}), None),
        (chat({"content": [{"type": "image_url", "image_url": {}}]}), None),
        (chat({"content": None, "refusal": "I cannot."}), None),
        (chat({"content": ""}, finish="content_filter"), None),
        (chat({"content": " "}, finish="length", usage={"completion_tokens": 1}), None),
        (chat({"content": " "}, finish="length", usage={"completion_tokens": 16}), "empty"),
        (chat({"content": "Fine."}, {"content": LOOP}), "loop"),
        (chat({"content": "Fine."}, {"content": ""}), "empty"),
        (chat(*[{"content": "Paris is the capital.\n"}] * 16), None),
        (chat(), "empty"),
        (message({"type": "tool_use", "name": "weather", "input": {}}), None),
        (message({"type": "thinking", "thinking": "Let me see."}), None),
        (message({"type": "thinking", "thinking": LOOP}), "loop"),
        (message(), "empty"),
        (response({"type": "function_call", "name": "weather"}), None),
        (
            response({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}),
            None,
        ),
        (response(message({"type": "refusal", "refusal": "I cannot."})), None),
        (response(message({"type": "output_text", "text": ""})), "empty"),
        (response(error={"code": "server_error", "message": "It broke."}), "server_error"),
        ({"type": "error", "error": {"type": "api_error", "message": "It broke."}}, "server_error"),
        (ollama.GenerateResponse(image="AAAA", done=True), None),
        (ollama.GenerateResponse(response="", thinking="Let me see.", done=True), None),
    ],
)
def test_a_whole_reply_gets_its_cause(probed, reply, cause):
    assert probed.report(reply).cause == cause


@pytest.mark.parametrize(
    "reply",
    [
        chat({"content": "Hi"}, finish="length"),
        message(stop_reason="max_tokens"),
        response(status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        {"response": "Hi", "done": True, "done_reason": "length"},
    ],
)
def test_the_token_limit_has_one_name(reply):
    assert read_chunk(reply).choices[0].finish == "length"


def test_interleaved_choices_are_kept_apart(probed):
    words = ["Paris ", "is ", "the ", "capital."]
    chunks = [
        {"choices": [{"index": index, "delta": {"content": word}}]}
        for word in words
        for index in range(CHOICES_MAX + 4)
    ]
    assert judged(probed, chunks, streamed=True).cause == "bad_body"
    chunks.append({"choices": [], "usage": {"completion_tokens": 80}})
    result = judged(probed, chunks, streamed=True)
    assert (result.cause, result.text) == (None, "".join(words))


def test_a_long_stream_comes_back_whole_and_a_new_kind_of_event_is_skipped(daemon):
    words = [f"Item {number} is {number * 7919}. " for number in range(4000)]
    result = judged(daemon.client(), [*words, {"type": "novelty"}], streamed=True)
    assert result.text == "".join(words)
