import json
from pathlib import Path

import pytest

from probed.model.causes import Cause
from probed.reply.errors import classify_error, inner_fault, status_fault
from probed.text import keep_secret

ERRORS = Path(__file__).parents[2] / "corpus/errors.jsonl"


def test_every_recorded_error_about_bad_output_is_degenerate():
    rows = map(json.loads, ERRORS.read_bytes().splitlines())
    causes = {status_fault(r["status"], r["body"].encode()).cause for r in rows}
    assert causes == {Cause.SALAD}


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (400, "Out of range float values are not JSON compliant: nan", Cause.NAN),
        (500, "probability tensor contains either `inf`, `nan` or element < 0", Cause.NAN),
        (500, "prediction aborted, token repeat limit reached", Cause.LOOP),
        (500, "invalid UTF-8 byte at index 3", Cause.SALAD),
        (400, "invalid UTF-8 byte at index 3", Cause.BAD_REQUEST),
        (500, "Failed to parse input at pos 0: grammar \ufffd server busy", Cause.SALAD),
        (500, "Failed to parse input at pos 0: <tool_call>", Cause.SERVER_ERROR),
        (500, "vk::Queue::submit: ErrorDeviceLost", Cause.SERVER_ERROR),
        (503, "CUDA-capable device(s) is/are busy or unavailable", Cause.SERVER_ERROR),
        (500, "error loading model: out of memory", Cause.SERVER_ERROR),
        (503, "error loading model: out of memory", Cause.SERVER_ERROR),
        (500, "dial tcp 127.0.0.1:40111: connection refused", Cause.SERVER_ERROR),
        (500, "nanogpt crashed during maintenance", Cause.SERVER_ERROR),
        (424, "Request failed during generation", Cause.SERVER_ERROR),
        (503, "", Cause.SERVER_ERROR),
        (503, "CUDA out of memory. GPU 0 has a total capacity of 23.6 GiB", Cause.SERVER_ERROR),
        (503, "server busy: NCCL error", Cause.SERVER_ERROR),
        (503, "not ready: the engine has faulted", Cause.SERVER_ERROR),
        (500, "overloaded: failed to allocate a buffer", Cause.SERVER_ERROR),
        (None, "CUDA out of memory. GPU 0 has a total capacity of 23.6 GiB", Cause.SERVER_ERROR),
        (429, "out of memory for more requests", Cause.OVERLOADED),
        (503, "The server is at capacity", Cause.OVERLOADED),
        (503, "too many requests, no room", Cause.OVERLOADED),
        (503, "Loading model", Cause.LOADING),
        (503, "process is not ready", Cause.LOADING),
        (503, "server busy, please try again", Cause.OVERLOADED),
        (503, "The server is currently busy", Cause.OVERLOADED),
        (503, "backlog limit reached", Cause.OVERLOADED),
        (503, "The request queue is full.", Cause.OVERLOADED),
        (500, "Context size has been exceeded.", Cause.OVERLOADED),
        (429, "grammar", Cause.OVERLOADED),
        (400, "Failed to initialize samplers: failed to parse grammar", Cause.GRAMMAR),
        (500, "Unexpected empty grammar stack after accepting piece", Cause.GRAMMAR),
        (500, 'invalid format: "xml"', Cause.GRAMMAR),
        (422, "Input validation error: grammar is not valid", Cause.GRAMMAR),
        (500, "the current context does not logits computation. skipping", Cause.BAD_REQUEST),
        (400, "model 'x' not found", Cause.NOT_FOUND),
        (404, "model 'grammar-fixer' not found", Cause.NOT_FOUND),
        (400, "model 'grammar-fixer' not found", Cause.NOT_FOUND),
        (403, "", Cause.AUTH),
        (None, "Error code: 401 - nope", Cause.AUTH),
        (None, "model 'x' not found (status code: 404)", Cause.NOT_FOUND),
        (None, "Error code: 503 - {'error': {'message': 'Loading model'}}", Cause.LOADING),
        (None, "Request timed out.", Cause.TIMEOUT),
        (None, "Connection error.", Cause.REFUSED),
        (None, "Server disconnected without sending a response.", Cause.RESET),
        (None, "Failed to parse grammar", Cause.GRAMMAR),
        (None, "something else", Cause.SERVER_ERROR),
    ],
)
def test_cause(status, message, cause):
    assert classify_error(message, status) is cause


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"error": {"code": 500, "message": "Compute error."}}, Cause.SERVER_ERROR),
        ({"error": {"code": 400, "message": "no"}}, Cause.BAD_REQUEST),
        ({"error": {"type": "invalid_request_error", "message": "no"}}, Cause.BAD_REQUEST),
        ({"object": "error", "code": 503, "message": "The request queue is full."}, "overloaded"),
        ({"error": {"http_status_code": 422, "message": "CUDA error"}}, Cause.SERVER_ERROR),
        ({"error": {"http_status_code": 422, "message": "Input validation error"}}, "bad_request"),
        ({"error": "model runner has unexpectedly stopped: timeout"}, Cause.SERVER_ERROR),
    ],
)
def test_an_error_inside_a_200_counts_only_if_it_is_the_servers(body, cause):
    assert inner_fault(body).cause == cause


@pytest.mark.parametrize("padding", [0, 190, 4090])
def test_a_detail_is_short_printable_and_has_no_part_of_a_key(padding):
    key = keep_secret("sk-0123456789abcdef")
    body = json.dumps({"error": "x" * padding + key + "\x1b[2J\ud800" + "y" * 100_000})
    detail = status_fault(500, body.encode()).detail
    assert len(detail) < 250
    assert detail.isprintable()
    assert "sk-0" not in detail
