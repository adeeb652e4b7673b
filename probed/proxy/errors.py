"""The proxy's own errors, in the shape that the server's clients expect. No I/O."""

import json
from http import HTTPStatus

from probed.model import Json
from probed.model.traffic import Admission, Admit
from probed.proxy.routes import Dialect

RETRY_AFTER_S, RETRY_AFTER_MAX_S = 10, 3600
FAILED = Admission(Admit.REFUSE, "the server failed while it had this request")


class Refusal(Exception):
    """The proxy answers in the server's place, and closes the connection."""

    def __init__(self, status: int, message: str, retry_after_s: int = RETRY_AFTER_S) -> None:
        super().__init__(f"probed: {message}")
        self.status, self.retry_after_s = status, retry_after_s


def unavailable(admission: Admission, more: str = "") -> Refusal:
    retry_after_s = min(max(admission.due_s, RETRY_AFTER_S), RETRY_AFTER_MAX_S)
    return Refusal(503, "; ".join(filter(None, (admission.why, more))), retry_after_s)


def response(refusal: Refusal, dialect: Dialect, kind: str, *, head_only: bool = False) -> bytes:
    """`kind` is that of the server, where known."""
    status = refusal.status
    body = json.dumps(_shaped(refusal, dialect, kind)).encode()
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        *([f"Retry-After: {refusal.retry_after_s}"] if status in {502, 503} else []),
        "Connection: close",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + (b"" if head_only else body)


def last_frame(refusal: Refusal, dialect: Dialect, *, sse: bool, chunked: bool) -> bytes:
    """Ends a stream, with all that HTTP needs after it."""
    error = _shaped(refusal, dialect, "")
    if dialect is Dialect.RESPONSES:  # its own form, beside the one on which clients raise
        error |= {"type": "error", "code": "server_error", "message": str(refusal), "param": None}
    event = "event: error\n" if dialect in {Dialect.ANTHROPIC, Dialect.RESPONSES} else ""
    frame = (f"{event}data: {json.dumps(error)}\n\n" if sse else f"{json.dumps(error)}\n").encode()
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(frame), frame) if chunked else frame


def _shaped(refusal: Refusal, dialect: Dialect, kind: str) -> Json:
    message, ours = str(refusal), refusal.status >= 500
    if dialect is Dialect.OLLAMA:
        return {"error": message}
    if dialect is Dialect.ANTHROPIC:
        error = {"type": "api_error" if ours else "invalid_request_error", "message": message}
        return {"type": "error", "error": error}
    name = "unavailable_error" if ours else "invalid_request_error"
    if kind == "tgi":
        return {"error": message, "error_type": name}
    fields = {"message": message, "type": name, "param": None, "code": refusal.status}
    return {"object": "error", **fields} if kind == "sglang" else {"error": fields}
