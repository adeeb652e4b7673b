"""What a server's error means: the one table, for the daemon, the proxy and the client.

It needs only the standard library.
"""

import re
from typing import Any

from probed.model import Json
from probed.model.causes import Cause

MESSAGE_MAX_CHARS = 4096  # searched for known wording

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
# For errors inside a stream that have a name and no status. TGI's `http_status_code` is always 422.
_NAMES = (
    (429, r"rate_?limit|overloaded|insufficient_quota"),
    (401, r"authentication"),
    (403, r"permission"),
    (404, r"not_?found_?error"),
    (422, r"validation"),
    (400, r"invalid|bad_?request|too_large|policy|context_(length|size)"),
    (503, r"unavailable_error"),
)


def classify_error(message: str, status: int | None = None) -> Cause:
    """The cause of an error from a server, or of one that an application passes on."""
    words = message[:MESSAGE_MAX_CHARS].lower()
    if status is None and (found := re.search(r"(?:code|status|http)\W{1,3}([45]\d\d)\b", words)):
        status = int(found[1])
    return worded_cause(message, status) or status_cause(status or 500)


def worded_cause(message: str, status: int | None) -> Cause | None:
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


def status_cause(status: int) -> Cause:
    if 300 <= status < 400:
        return Cause.NOT_A_MODEL_SERVER
    return _STATUSES.get(status, Cause.BAD_REQUEST if 400 <= status < 500 else Cause.SERVER_ERROR)


def inner_status(body: Any) -> int:
    """The status that an error under status 200 stands for."""
    error = _mapping(_mapping(body).get("error")) or _mapping(body)
    for code in (error.get("code"), error.get("status"), _mapping(body).get("status")):
        if isinstance(code, int | float | str) and re.fullmatch(r"[45]\d\d(\.0)?", str(code)):
            return int(float(code))
    names = (error.get(key) for key in ("code", "type", "error_type"))
    words = " ".join(name[:MESSAGE_MAX_CHARS] for name in names if isinstance(name, str)).lower()
    return next((status for status, pattern in _NAMES if re.search(pattern, words)), 500)


def error_message(body: Any) -> str:
    outer = _mapping(body)
    error = outer.get("error")
    inner = _mapping(error).get("message")
    places = (inner, outer.get("message"), error, outer.get("detail"), body)
    return next((place for place in places if isinstance(place, str) and place), "")


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
