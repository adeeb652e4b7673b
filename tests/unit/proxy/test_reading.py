"""What the proxy makes of a reply's bytes."""

import http.client
import io
import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.client.replies import CallOutput
from probed.config import Target
from probed.detect import Thresholds
from probed.model.traffic import Suspicion
from probed.proxy.inspection import Openings
from probed.proxy.watch import ReplyWatch
from probed.reply.reader import DOCUMENT_MAX_BYTES, FRAME_MAX_BYTES
from tests.corpus import rows as corpus

seeded = settings(derandomize=True, deadline=None, database=None)
WIRE = Path(__file__).parents[2] / "wire"
BODIES = corpus.load("bodies")
DONE = b"data: [DONE]\n\n"


def sse(*frames):
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames)


def delta(text=None, finish=None, **rest):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish, **rest}]}


def fed(*chunks, streamed=True, **target):
    watch = ReplyWatch(Target(name="chat", url="", **target), streamed=streamed)
    for chunk in chunks:
        watch.feed(chunk)
    return watch


def finished(*chunks, **options):
    watch = fed(*chunks, **options)
    watch.finish()
    return watch


def outcome(watch):
    return watch.judged, watch.cause, bool(watch.suspicion)


def state(watch):
    return *outcome(watch), watch.outputs, watch.between_frames, watch.findings, watch.model


@pytest.mark.parametrize(
    ("name", "cause", "recheck"),
    [
        ("llama-chat", None, False),
        ("llama-chat-logprobs", None, False),
        ("llama-chat-stream", None, False),
        ("llama-corrupt-invert-stream", "salad", True),
        ("llama-corrupt-loop", "loop", True),
        ("llama-corrupt-nan", "nan", True),
        ("llama-corrupt-zero", "char_run", True),
        ("ollama-chat", None, False),
        ("ollama-chat-stream", None, False),
        ("ollama-v1-chat-stream", None, False),
        ("ollama-corrupt-nan-v1", "char_run", True),
        ("ollama-corrupt-salad", None, True),
        ("ollama-corrupt-zero-long", "char_run", True),
        ("vllm-0.14.1/chat", None, False),
        ("vllm-0.14.1/engine-died", "server_error", True),
    ],
)
def test_a_recorded_reply_gets_its_outcome(name, cause, recheck):
    raw = io.BytesIO((WIRE / f"{name}.response").read_bytes())
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: raw))
    response.begin()
    streamed = "application/json" not in response.getheader("Content-Type")
    watch = finished(response.read(), streamed=streamed)
    assert outcome(watch) == (True, cause, recheck)
    assert watch.model.startswith("smollm2")
    assert not any(finding.detail for finding in watch.findings)


@pytest.mark.parametrize("row", BODIES, ids=lambda row: "-".join(map(str, [*row.values()][:4])))
def test_every_api_is_judged_by_its_last_frame_as_the_client_judges_it(row):
    watch = (fed if row["stream"] else finished)(row["body"].encode(), streamed=row["stream"])
    output = CallOutput(None, streamed=row["stream"])
    for line in row["body"].splitlines():
        if (line := line.removeprefix("data: ")).startswith("{"):
            output.add(json.loads(line))
    cause = output.result(None).cause
    assert outcome(watch) == (True, cause, row["fault"] != "none")
    assert watch.outputs == (16 if row["stream"] else 1)
    assert "smol" in watch.model
    before = state(watch)
    watch.finish()
    assert state(watch) == before


@seeded
@given(st.sampled_from(BODIES), st.lists(st.floats(0, 1), min_size=1), st.booleans())
def test_any_split_gives_the_same_outcome(row, cuts, crlf):
    body = row["body"].replace("\n", "\r\n" if crlf else "\n").encode()
    ends = sorted(int(cut * len(body)) for cut in cuts)
    chunks = [body[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    options = {"streamed": row["stream"]}
    assert state(fed(*chunks[:-1], **options)) == state(fed(body[: ends[-1]], **options))
    assert state(finished(*chunks, **options)) == state(finished(body, **options))


WORDS = """choices delta message content text response type object output index logprobs logprob
token token_logprobs usage completion_tokens error code done done_reason finish_reason status model
thinking summary reasoning content_block_delta message_start response.completed length""".split()  # noqa: SIM905
words = st.sampled_from(WORDS)
values = st.recursive(
    words | st.sampled_from([None, True, 0, -1, 10**400, 0.5, float("nan"), "\ud800", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=5),
)


@seeded
@given(st.lists(values, max_size=4), st.binary(max_size=20))
def test_no_body_raises(frames, junk):
    watch = finished(sse(*frames), junk)
    assert watch.judged or outcome(watch) == (False, None, False)
    watch.model.encode()


@pytest.mark.parametrize(
    ("frame", "within"),
    [
        (delta("G"), 16),
        (delta("."), 16),
        (delta("<pad>"), 8),
        (delta("and again "), 16),
        (delta("", logprobs={"content": [{"token": "", "logprob": None}]}), 16),
        ({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "G"}}, 16),
    ],
)
def test_endless_garbage_shows_while_it_streams(frame, within):
    watch = fed(sse(*[frame] * within))
    assert watch.suspicion
    assert watch.cause == watch.findings[0].cause


def test_reasoning_that_stutters_is_rechecked_soon_and_a_loop_only_if_it_goes_on():
    frame = {"type": "response.reasoning_text.delta", "delta": "and again "}
    stutter, endless = fed(sse(*[frame] * 16)), fed(sse(*[frame] * 110))
    assert (bool(stutter.suspicion), stutter.cause, endless.cause) == (True, None, "loop")


def test_garbage_that_starts_late_shows_too():
    start = [delta(f"Item {number} is {number * 7919}. ") for number in range(500)]
    watch = fed(sse(*start))
    assert not watch.suspicion
    watch.feed(sse(*[delta(".")] * 400))
    assert watch.suspicion


def test_the_whole_text_has_the_last_word_on_the_cause():
    body = sse(*[delta("1")] * 16, delta(" is 65535 in binary.", "stop"))
    assert fed(body, DONE).cause is None


def test_only_output_is_progress():
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    watch = fed(b": ping\n\n", b'event: ping\ndata: {"type": "ping"}\n\n', sse(role))
    assert watch.outputs == 0
    watch.feed(sse({"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}) + DONE)
    assert (watch.outputs, *outcome(watch)) == (1, True, None, False)


@pytest.mark.parametrize("frame", [b"event: x\n" + sse(delta("Hi")), b'{"response": "Hi"}\n'])
def test_an_error_frame_fits_only_between_frames(frame):
    fits = [end for end in range(len(frame) + 1) if fed(frame[:end]).between_frames]
    assert fits == [0, len(frame)]
    assert not fed(streamed=False).between_frames


@pytest.mark.parametrize(
    ("frame", "cause", "recheck"),
    [
        ({"error": "model runner has unexpectedly stopped"}, "server_error", True),
        ({"error": {"code": 400, "message": "no"}}, "bad_request", False),
        ({"type": "error", "error": {"type": "overloaded_error"}}, "overloaded", False),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "no"}, "overloaded", False),
        ({"type": "error", "code": "invalid_prompt", "message": "no"}, "bad_request", False),
        ({"type": "response.failed", "response": {"error": {"code": "x"}}}, "server_error", True),
    ],
)
def test_only_the_servers_own_error_asks_for_a_recheck(frame, cause, recheck):
    assert outcome(finished(sse(frame))) == (True, cause, recheck)


def test_an_end_that_is_not_the_models_is_a_fault():
    assert outcome(finished(sse(delta("Hello")))) == (True, "bad_body", True)
    assert outcome(finished(sse(delta("Hello", "stop")))) == (True, None, True)
    assert outcome(fed(sse(delta("Hello", "abort")), DONE)) == (True, "server_error", True)


@pytest.mark.parametrize(
    ("text", "cause"), [("", None), ("Once upon", None), ("G" * 20, "char_run")]
)
def test_a_reply_that_was_hung_up_on_is_judged_only_for_what_is_sure(text, cause):
    watch = fed(sse(delta(text)), b'data: {"cho')
    watch.abandon()
    watch.finish()
    assert outcome(watch) == (True, cause, bool(cause))


@pytest.mark.parametrize(
    ("text", "tokens", "cause"), [("", 0, None), (" ", 1, None), ("5", 1, None), ("", 16, "empty")]
)
def test_a_reply_that_was_allowed_few_tokens_may_say_nothing(text, tokens, cause):
    usage = {"choices": [], "usage": {"completion_tokens": tokens}}
    assert outcome(fed(sse(delta(text, "length"), usage), DONE)) == (True, cause, bool(cause))


@pytest.mark.parametrize(
    ("frame", "suspicion"),
    [
        (delta("4", "stop"), None),
        (delta("1111", "stop"), None),
        (delta('{"ok": true}', "stop"), None),
        ({"choices": [{"delta": {"content": "!?", "tool_calls": [{}]}}]}, None),
        ({"object": "text_completion", "choices": [{"text": "", "finish_reason": "stop"}]}, None),
        (delta("?!", "stop"), Suspicion.ODD),
        ({"error": {"code": 500, "message": "image input is not supported"}}, Suspicion.ODD),
        (delta("", "stop"), Suspicion.FAILED),
        (delta("00000000", "stop"), Suspicion.FAILED),
        (delta("GGGG", "stop"), Suspicion.FAILED),
        (delta("and so on " * 30, "stop"), Suspicion.FAILED),
        (delta("Here they are: " + "." * 99, "length"), Suspicion.FAILED),
        (delta("6" * 16, "length"), Suspicion.CERTAIN),
        (delta("<pad> " * 16, "length"), Suspicion.CERTAIN),
        ({"error": "json: unsupported value: NaN"}, Suspicion.CERTAIN),
        ({"error": "model runner has unexpectedly stopped"}, Suspicion.DOWN),
        ({"error": {"code": 500, "message": "CUDA error: launch failure"}}, Suspicion.DOWN),
        ({"error": {"code": 503, "message": "Loading model"}}, Suspicion.DOWN),
    ],
)
def test_how_much_a_reply_says_against_the_server(frame, suspicion):
    assert finished(sse(frame), DONE).suspicion is suspicion


def test_each_choice_is_judged_by_itself():
    sane = [delta(word, index=index) for word in ("It is ", "Paris. ") for index in range(16)]
    assert outcome(fed(sse(*sane), DONE)) == (True, None, False)
    assert fed(sse(*sane, delta("again " * 9, index=15)), DONE).cause == "loop"


def test_the_targets_profile_and_thresholds_apply():
    body = json.dumps({"response": "Start here\n" + "go on\n" * 4 + "and end.", "done": True})
    targets = [{}, {"profile": "code"}, {"thresholds": Thresholds(line_run=5)}]
    causes = [finished(body.encode(), streamed=False, **each).cause for each in targets]
    assert causes == ["loop", None, None]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        b"\x1f\x8b\x08\xff",
        b"[" * 100_000,
        b'{"data": [1]}\n',
        b'{"response": "", "done": true, "done_reason": "load"}\n',
        b'{"message": {"content": ""}, "done": true, "done_reason": "unload"}\n',
        b'{"object": "response", "status": "queued", "output": []}\n',
    ],
    ids=lambda body: repr(body[:50]),
)
def test_what_is_not_generated_output_is_not_judged(body, streamed):
    assert outcome(finished(body, streamed=streamed)) == (False, None, False)


def test_too_long_a_frame_or_document_is_not_judged():
    stream = sse(delta("G" * 20), delta("G" * 2 * FRAME_MAX_BYTES)) + DONE
    assert outcome(finished(stream)) == (False, None, False)
    document = json.dumps({"response": "G" * DOCUMENT_MAX_BYTES}).encode()
    assert outcome(finished(document, streamed=False)) == (False, None, False)


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "piece",
    [b"x" * 9000, b"data: " + b"x" * 9000 + b"\n", sse(delta("G" * 1500)), b":" * 9000 + b"\n"],
    ids=["line", "event", "text", "comments"],
)
def test_memory_is_bounded(piece, streamed):
    tracemalloc.start()
    try:
        fed(*[piece] * 1200, streamed=streamed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * (FRAME_MAX_BYTES if streamed else DOCUMENT_MAX_BYTES)


@pytest.mark.parametrize(
    ("earlier", "was_odd", "text", "odd", "suspicion"),
    [
        (1, False, "The quick brown fox runs", False, None),
        (1, False, "The quick brown fox66666", True, Suspicion.FAILED),
        (9, True, "The quick brown fox66666", True, None),
        (4, False, "The user.", False, Suspicion.ODD),
        (5, False, "The user.", False, Suspicion.FAILED),
        (1, True, "66666", True, Suspicion.FAILED),
    ],
)
def test_what_a_change_in_a_repeated_requests_reply_says(earlier, was_odd, text, odd, suspicion):
    openings = Openings()
    for _ in range(earlier):
        assert openings.compare(1, "The quick brown fox jumps", odd=was_odd) is None
    assert openings.compare(1, text, odd=odd) is suspicion
