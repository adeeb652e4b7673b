"""The proxy's own errors: responses in the shape that each API's clients expect, and its bugs."""

import json
import logging
import traceback
from http import HTTPStatus

from probed.model import Json
from probed.reply.shapes import Dialect

log = logging.getLogger(__name__)

RETRY_AFTER_MIN_S, RETRY_AFTER_MAX_S = 10, 60  # Anthropic's SDK sleeps for as long as it is told
TRY_AGAIN = "Try again later; if this lasts, tell whoever runs the server."

_logged_bugs: set[str] = set()  # by line of code


class Refusal(Exception):
    """The proxy answers in the server's place, and closes the connection."""

    def __init__(
        self,
        status: int,
        message: str,
        due_s: int = 0,
        *,
        servers_fault: bool = False,
        final: bool = False,
    ) -> None:
        """`due_s` is the time until the server's restart may begin. `final`: do not retry.

        The reader uses the model, and knows nothing of probed. Where a retry is of no use,
        `message` itself says what to do.
        """
        advice = f". {TRY_AGAIN}" if status >= 500 and not final else ""
        super().__init__(f"probed: {message}{advice}")
        self.status = status
        self.servers_fault = servers_fault  # it counts among the bad replies of an outage
        self.final = final or due_s > RETRY_AFTER_MAX_S
        self.retry_after_s = min(max(due_s, RETRY_AFTER_MIN_S), RETRY_AFTER_MAX_S)


def response(refusal: Refusal, dialect: Dialect, kind: str, *, head_only: bool = False) -> bytes:
    """A whole HTTP response. `kind` is the kind of server, where known."""
    status = refusal.status
    body = json.dumps(_error_body(refusal, dialect, kind)).encode()
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        *([f"Retry-After: {refusal.retry_after_s}"] if status in {502, 503} else []),
        *(["X-Should-Retry: false"] if refusal.final else []),  # for OpenAI's and Anthropic's SDKs
        "Access-Control-Allow-Origin: *",  # it holds nothing of the server's or a user's
        "Access-Control-Expose-Headers: Retry-After, X-Should-Retry",
        "Connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + (b"" if head_only else body)


def preflight(origin: bytes, asked_headers: bytes) -> bytes:
    """Lets a browser send its request, so that it can read the refusal."""
    lines = [
        b"HTTP/1.1 204 No Content",
        b"Access-Control-Allow-Origin: " + origin,
        b"Access-Control-Allow-Headers: " + asked_headers,
        b"Connection: close",
    ]
    return b"\r\n".join([*lines, b"", b""])


def last_frame(refusal: Refusal, dialect: Dialect, *, sse: bool) -> bytes:
    """An error frame that ends a stream."""
    error = _error_body(refusal, dialect, "")
    if dialect is Dialect.RESPONSES:  # the API's own form, beside the `error` on which SDKs raise
        error |= {"type": "error", "code": "server_error", "message": str(refusal), "param": None}
    event = "event: error\n" if dialect in {Dialect.ANTHROPIC, Dialect.RESPONSES} else ""
    return (f"{event}data: {json.dumps(error)}\n\n" if sse else f"{json.dumps(error)}\n").encode()


def _error_body(refusal: Refusal, dialect: Dialect, kind: str) -> Json:
    message, server_side = str(refusal), refusal.status >= 500
    if dialect is Dialect.OLLAMA:
        return {"error": message}
    if dialect is Dialect.ANTHROPIC:
        name = "api_error" if server_side else "invalid_request_error"
        return {"type": "error", "error": {"type": name, "message": message}}
    name = "unavailable_error" if server_side else "invalid_request_error"
    if kind == "tgi":
        return {"error": message, "error_type": name}
    fields = {"message": message, "type": name, "param": None, "code": refusal.status}
    return {"object": "error", **fields} if kind == "sglang" else {"error": fields}


def log_bug(error: Exception, effect: str) -> None:
    """Log a bug once, and without the exception's message, which may quote a user's text."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
    if place not in _logged_bugs:
        _logged_bugs.add(place)
        log.error("a bug in probed %s: %s", effect, place)
