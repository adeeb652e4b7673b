"""What a server's error means."""

import re
from typing import Any

from probed.model import Cause, Fault
from probed.servers.fields import count, mapping, string
from probed.servers.frames import is_html
from probed.text import quote, redact, scrub
from probed.transport import Response

MESSAGE_MAX_CHARS = 4096  # searched for known wording
DETAIL_MAX_CHARS = 200

# The patterns are strings, in lower case, so that they compile only when first needed.
CANNOT_CHAT = r"logits computation|does not support (chat|generate)"
CANNOT_EMBED = r"does not support embedding"

# Wording that outranks the status. The first match wins.
_WORDING = (
    (Cause.NOT_FOUND, r"^model .{0,200}not found|no models? (are |is )?(currently )?loaded"),
    (Cause.NAN, r"unsupported value: [-+]?(nan|inf)|out of range float|tensor contains .{0,20}nan"),
    (Cause.LOOP, r"token repeat limit"),
    (Cause.BAD_REQUEST, rf"{CANNOT_CHAT}|{CANNOT_EMBED}|input validation error(?!.*grammar)"),
    (Cause.BAD_REQUEST, r"exceeds the available context|maximum context length|input is too large"),
    (Cause.GRAMMAR, r"grammar|json.schema|^invalid format|does not match the expected"),
    (Cause.OVERLOADED, r"server (is )?busy|overloaded|queue is full|context size has been exceed"),
    (Cause.LOADING, r"^model is not loaded"),
)
_WORDING_5XX = (
    (Cause.NAN, r"\bnans?\b"),
    (Cause.SALAD, r"(invalid|incomplete) utf-?8"),
)
_WORDING_503 = (
    (Cause.OVERLOADED, r"\bbusy\b(?! or unavailable)|backlog|no slot|too many|capacity"),
    (Cause.SERVER_ERROR, r"(error|failed) (while )?(loading|starting)|(failed|unable) to load"),
    (Cause.LOADING, r"\b(loading|starting|not ready|warming)"),
)
# What client libraries say when there is no status to give.
_WORDING_NO_STATUS = (
    (Cause.AUTH, r"api.key|unauthori[sz]ed|forbidden"),
    (Cause.OVERLOADED, r"rate.?limit"),
    (Cause.TLS, r"certificate|\bssl"),
    (Cause.DNS, r"name or service not known|name resolution|getaddrinfo"),
    (Cause.REFUSED, r"refused|(cannot|failed to) connect|connection error"),
    (Cause.RESET, r"connection (reset|closed|aborted)|disconnected|closed connection"),
    (Cause.TIMEOUT, r"timed out|timeout"),
)
_STATUSES = {
    404: Cause.NOT_FOUND,
    405: Cause.NOT_FOUND,
    424: Cause.SERVER_ERROR,  # TGI's failed generation
    429: Cause.OVERLOADED,
    501: Cause.NOT_FOUND,  # the route is switched off
}
# What a proxy may send for a server that is down, busy or slow. 520 to 524 are Cloudflare's.
_GATEWAY_STATUSES = {
    **dict.fromkeys((502, 520, 521, 522, 523), 502),
    503: 503,
    **dict.fromkeys((504, 408, 524), 504),
}
# For errors inside a stream that carry no code. TGI's `http_status_code` is always 422.
_TYPES = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "authentication_error": 401,
    "not_found_error": 404,
    "validation": 422,
    "overloaded": 429,
    "rate_limit_error": 429,
    "unavailable_error": 503,
}


def classify_error(message: str, status: int | None = None) -> Cause:
    """The cause of an error from a server, or of one that an application passes on."""
    words = message[:MESSAGE_MAX_CHARS].lower()
    if status is None and (found := re.search(r"(?:code|status|http)\W{1,3}([45]\d\d)\b", words)):
        status = int(found[1])
    return _known_cause(message, status) or _status_cause(status or 500)


def _known_cause(message: str, status: int | None) -> Cause | None:
    words = message[:MESSAGE_MAX_CHARS].lower()
    if status in {401, 403, 407}:
        return Cause.AUTH
    if "failed to parse input at pos" in words:
        # The rest is the model's own text, in which no wording means anything.
        return Cause.SALAD if "\ufffd" in message else Cause.SERVER_ERROR
    rules: list[tuple[Cause, str]] = [] if status == 429 else [*_WORDING]
    if status is None or status >= 500:
        rules += _WORDING_5XX
    if status in {None, 503}:
        rules += _WORDING_503
    if status is None:
        rules += _WORDING_NO_STATUS
    for cause, pattern in rules:
        if re.search(pattern, words):
            return cause
    return None


def _status_cause(status: int) -> Cause:
    if 300 <= status < 400:
        return Cause.NOT_A_MODEL_SERVER
    return _STATUSES.get(status, Cause.BAD_REQUEST if 400 <= status < 500 else Cause.SERVER_ERROR)


def _fault(message: str, status: int, detail: str) -> Fault:
    if cause := _known_cause(message, status):
        return Fault(cause, detail, status=status)
    return Fault(_status_cause(status), detail, _GATEWAY_STATUSES.get(status), status)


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
        message = _message(response.json())
    except Fault:
        message = ""
    message = message or response.text.strip()
    return _fault(message, status, f"HTTP {status}{_said(message)}")


def inner_fault(body: Any) -> Fault:
    """For an error that arrived under status 200."""
    outer = mapping(body)
    error = mapping(outer.get("error")) or outer
    code = count(error.get("code")) or count(error.get("status")) or 0
    kind = string(error.get("type") or error.get("error_type"))
    status = code if 400 <= code < 600 else _TYPES.get(kind, 500)
    message = _message(body)
    return _fault(message, status, f"an error inside the reply{_said(message)}")


def web_page_fault(status: int) -> Fault:
    detail = f"HTTP {status} with a web page, not a model's API; check `url`"
    return Fault(Cause.NOT_A_MODEL_SERVER, detail, _GATEWAY_STATUSES.get(status), status)


def is_loading_model(fault: Fault) -> bool:
    """Any web service may say that it is starting, but only a model server speaks of a model."""
    return fault.cause is Cause.LOADING and "model" in fault.detail.lower()


def _message(body: Any) -> str:
    outer = mapping(body)
    error = outer.get("error")
    places = (mapping(error).get("message"), outer.get("message"), error, outer.get("detail"), body)
    return next(filter(None, map(string, places)), "")


def _said(message: str) -> str:
    # Redact before cutting, so that no half of a key is left.
    safe = scrub(redact(message)[:MESSAGE_MAX_CHARS])
    return f": {quote(safe, DETAIL_MAX_CHARS)}" if message else ""
