"""The requests that continue a cut reply, and the frames that the client then gets."""

import json

import pytest

from probed.model.causes import Fault
from probed.reply import continuation
from probed.reply.continuation import CHECKS, ApiRequest, Way, is_plain, ways, with_tokens_left
from probed.reply.reader import Reader
from probed.reply.sampling import loosened
from probed.reply.shapes import Dialect
from probed.reply.splice import Delivered, Splice

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "a secret"}]
FIRST = {"id": "first", "created": 1, "model": "smol"}
# As Ollama 0.24 answers a raw request.
RAW = b"""{"model":"smol:latest","response":" fox","done":false}
{"model":"smol:latest","response":"","done":true,"done_reason":"length","total_duration":9,\
"prompt_eval_count":27,"eval_count":1,"eval_duration":5}
"""


def chat(path=CHAT, **more):
    return ApiRequest(path, {"model": "m", "messages": MESSAGES, **more})


@pytest.mark.parametrize(
    ("ask", "plain"),
    [
        (chat(), True),
        (chat(tools=[], n=1, logprobs=False, response_format={"type": "text"}), True),
        (chat("/api/chat", format=None), True),
        (ApiRequest("/openai/v1/completions?x=1", {"prompt": "a"}), True),
        (chat("/api/chat", format="json"), False),
        (chat(grammar="root ::= x"), False),
        (chat(messages=[*MESSAGES, {"role": "assistant", "content": "So"}]), False),
        (chat("/v1/messages"), False),
        (ApiRequest(COMPLETIONS, {"prompt": "a", "logprobs": 0}), False),
        (ApiRequest(COMPLETIONS, {"prompt": ["a", "b"]}), False),
        (ApiRequest(COMPLETIONS, {"prompt": "a", "echo": True}), False),
        (ApiRequest("/api/generate", {"prompt": "a", "suffix": "b"}), False),
        (ApiRequest("/api/generate", {"prompt": "a", "context": [1]}), False),
    ],
)
def test_only_one_plain_text_is_continued(ask, plain):
    assert is_plain(ask) == plain


def test_a_rendered_prompt_would_lose_the_images():
    seeing = chat("/api/chat", messages=[MESSAGES[0] | {"images": ["AAAA"]}])
    assert ways(seeing, ollama=True) == (Way.APPEND,)
    assert ways(chat("/api/chat"), ollama=True) == (Way.RENDER, Way.APPEND)


@pytest.mark.parametrize(
    ("limits", "left"),
    [
        ({"max_tokens": 9}, {"max_tokens": 5}),
        ({"max_completion_tokens": 9}, {"max_completion_tokens": 5}),
        ({"options": {"num_predict": 9, "top_k": 9}}, {"options": {"num_predict": 5, "top_k": 9}}),
        ({"options": {"num_predict": -1}}, {"options": {"num_predict": -1}}),
        ({"max_tokens": 4}, None),
    ],
)
def test_both_parts_share_the_limit(limits, left):
    assert with_tokens_left(chat(**limits), 4) == (left and chat(**left))


def test_a_check_keeps_the_load_options_and_none_of_the_user_s_words():
    options = {"num_ctx": 8192, "stop": ["secret"], "repeat_penalty": 2}
    ask = chat("/api/chat", options=options, keep_alive=-1, think=False)
    body = continuation.checking(ask, CHECKS[0]).body
    assert "secret" not in json.dumps(body) and (body["keep_alive"], body["think"]) == (-1, False)
    assert body["options"] == {"num_ctx": 8192, "temperature": 0, "num_predict": 4}


def test_an_openai_request_keeps_its_settings_as_a_raw_one():
    ask = continuation.raw(chat(max_tokens=5, stop="END", seed=3, temperature=0), "P")
    options = {"temperature": 0, "top_p": 1.0, "seed": 3, "stop": ["END"], "num_predict": 5}
    assert ask == ApiRequest(
        "/api/generate", {"model": "m", "prompt": "P", "options": options, "raw": True}
    )


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/api/chat", "/api/generate"])
def test_a_raw_stream_goes_on_in_the_client_s_api_with_true_usage(path):
    ask = chat(path, stream_options={"include_usage": True})
    splice = Splice(ask, Delivered(first_frame=FIRST, text="The quick brown", tokens=3))
    sent = b"".join(splice.feed(RAW[at : at + 7]) for at in range(0, len(RAW), 7))
    reader = Reader(streamed=True)
    reader.feed(sent)
    [choice] = reader.reply().choices
    assert (choice.text, choice.finish, reader.closed) == (" fox", "length", True)
    assert (reader.model, reader.completion_tokens) == ("smol", 4)
    assert (b'"prompt_eval_count":24' if "api" in path else b'"prompt_tokens":24') in sent
    assert (b'"content"' in sent) == ("chat" in path)


def events(*deltas):
    frames = ({"id": "second", "choices": [{"delta": delta}]} for delta in deltas)
    return "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames).encode()


def test_the_second_stream_has_the_first_one_s_id_and_no_role():
    splice = Splice(chat(), Delivered(first_frame=FIRST, text="The quick brown", tokens=3))
    assert splice.feed(events({"role": "assistant"}, {"content": " The"})) == b""
    sent = splice.feed(events({"content": " end"}))
    assert (sent.count(b'"id":"first"'), b"second" in sent, b"role" in sent) == (3, False, False)


@pytest.mark.parametrize(
    "delta", [{"content": "The quick brown fox"}, {"reasoning": "Hm"}, {"tool_calls": [{}]}]
)
def test_what_is_not_the_rest_of_the_text_is_refused(delta):
    splice = Splice(chat(), Delivered(first_frame=FIRST, text="The quick brown", tokens=3))
    with pytest.raises(Fault):
        splice.feed(events(delta))


@pytest.mark.parametrize(
    ("dialect", "added"),
    [
        (Dialect.OPENAI, {"temperature": 1.2, "frequency_penalty": 0.4, "presence_penalty": 0.3}),
        (Dialect.RESPONSES, {"temperature": 1.2}),
        (Dialect.ANTHROPIC, {"temperature": 1.0}),
    ],
)
def test_a_retry_sets_only_what_its_api_has(dialect, added):
    assert loosened({"temperature": 0.9}, dialect) == added
