"""A server's error as a fault: its cause, and a detail that is safe to show."""

from typing import Any

from probed.model.causes import Cause, Fault
from probed.reply.errors import (
    MESSAGE_MAX_CHARS,
    classify_error,
    error_message,
    inner_status,
    status_cause,
    worded_cause,
)
from probed.reply.fields import string
from probed.reply.frames import is_html
from probed.text import quote, redact, scrub
from probed.transport import Response

DETAIL_MAX_CHARS = 200

# What a proxy may send for a server that is down, busy or slow. 520 to 524 are Cloudflare's.
_GATEWAY_STATUSES = {
    **dict.fromkeys((502, 520, 521, 522, 523), 502),
    503: 503,
    **dict.fromkeys((504, 408, 524), 504),
}


def _fault(message: str, status: int, detail: str) -> Fault:
    if cause := worded_cause(message, status):
        return Fault(cause, detail, status=status)
    return Fault(status_cause(status), detail, _GATEWAY_STATUSES.get(status), status)


def response_fault(response: Response) -> Fault:
    """For a status other than 200."""
    status = response.status
    if 300 <= status < 400:
        detail = f"HTTP {status}, a redirect; set `url` to where it leads"
        return Fault(Cause.NOT_A_MODEL_SERVER, detail, status=status)
    if is_html(response.body):
        cause = classify_error("", status)
        if cause in {Cause.NOT_FOUND, Cause.BAD_REQUEST}:
            return web_page_fault(status)
        return _fault("", status, f"HTTP {status} with a web page, as from a proxy")
    try:
        message = string(error_message(response.json()))
    except Fault:
        message = ""
    message = message or response.text.strip()
    return _fault(message, status, f"HTTP {status}{_said(message)}")


def inner_fault(body: Any) -> Fault:
    """For an error that arrived under status 200."""
    status = inner_status(body)
    message = string(error_message(body))
    return _fault(message, status, f"an error inside the reply{_said(message)}")


def web_page_fault(status: int) -> Fault:
    detail = f"HTTP {status} with a web page, not a model's API; check `url`"
    return Fault(Cause.NOT_A_MODEL_SERVER, detail, _GATEWAY_STATUSES.get(status), status)


def is_loading_model(fault: Fault) -> bool:
    """Any web service may say that it is starting, but only a model server speaks of a model."""
    return fault.cause is Cause.LOADING and "model" in fault.detail.lower()


def _said(message: str) -> str:
    # Redact before cutting, so that no half of a key is left.
    safe = scrub(redact(message)[:MESSAGE_MAX_CHARS])
    return f": {quote(safe, DETAIL_MAX_CHARS)}" if message else ""
