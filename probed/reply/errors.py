"""What an error means: the one table for statuses, servers' messages and socket errors."""

import errno
import re
from collections.abc import Iterator
from typing import Any

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.reply.fields import mapping, parse_json, string
from probed.reply.frames import is_html
from probed.text import quote, redact, scrub

MESSAGE_MAX_CHARS = 4096  # searched for known wording
DETAIL_MAX_CHARS = 200

# The patterns are strings, in lower case, so that they compile only when first needed.
CANNOT_CHAT = r"logits computation|does not support (chat|generate)"
CANNOT_EMBED = r"does not support embedding"
# Ollama's words when the process that runs a model dies. It starts another for the next request.
RUNNER_CRASHED = r"runner has unexpectedly stopped|error was encountered while running the model"
_BROKEN = rf"{RUNNER_CRASHED}|(cuda|hip|rocm|nccl) error|engine ?(core|dead)|device.?lost"
# Words that name a fault. They outrank words about load, as in "out of memory ... total capacity".
_FAULT = (
    rf"{_BROKEN}|out of memory|outofmemory|\boom\b|(failed|unable) to allocate|has faulted"
    r"|illegal (memory|instruction)|device-side assert|cublas_status|segmentation fault"
)
# Words that blame requests which the server holds, unlike a quota or a limit of capacity.
_HOLDS_REQUESTS = r"server (is )?(currently )?busy|queue is full|pending requests|no slot"
# What Envoy, Traefik and HAProxy say when they have no server to pass a request to.
_NO_BACKEND = r"upstream|no available server|no server is available"
_PROXY_PAGE = "with a web page, as from a proxy"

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

CHAIN_MAX = 16  # exceptions followed from a wrapper to the socket's own error

# This machine ran out of something, or its firewall said no.
_LOCAL_ERRNOS = frozenset(
    {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EPERM, errno.EACCES}
)
# No local port or address. Local too, unless they only mean that this machine has no IPv6.
_ADDRESS_ERRNOS = frozenset({errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAFNOSUPPORT})
_NO_ROUTE_ERRNOS = frozenset(
    {errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH, errno.EHOSTDOWN}
)
# Parts of exception class names, since no network library is imported here. The first match wins,
# so the standard library's precise errors come before the wrappers of httpx, aiohttp and openai.
_EXCEPTION_NAMES = (
    (Cause.DNS, r"gaierror|DNSError"),
    (Cause.TLS, r"SSLCertVerificationError"),
    (Cause.REFUSED, r"ConnectionRefusedError"),
    (Cause.TIMEOUT, r"Timeout"),
    (Cause.RESET, r"ConnectionReset|ConnectionAborted|BrokenPipe"),
    (Cause.RESET, r"RemoteProtocol|ReadError|Disconnected"),
    (Cause.TLS, r"SSL\w*Error"),
    (Cause.REFUSED, r"Connect"),
)


def status_fault(status: int, body: bytes) -> Fault:
    """The fault in a response whose status is not 200."""
    if 300 <= status < 400:
        detail = f"HTTP {status}, a redirect; set `url` to where it leads"
        return Fault(Cause.NOT_A_MODEL_SERVER, detail, status=status)
    if is_html(body):
        if classify_error("", status) in {Cause.NOT_FOUND, Cause.BAD_REQUEST}:
            return web_page_fault(status)
        return _fault("", status, f"HTTP {status} {_PROXY_PAGE}")
    try:
        message = error_message(parse_json(body))
    except Fault:
        message = ""
    return _fault(message or body.decode(errors="replace").strip(), status, f"HTTP {status}")


def inner_fault(error: Any) -> Fault:
    """The fault in an error that arrived under status 200."""
    return _fault(error_message(error), _inner_status(error), "an error inside the reply")


def web_page_fault(status: int) -> Fault:
    detail = f"HTTP {status} with a web page, not a model's API; check `url`"
    return Fault(Cause.NOT_A_MODEL_SERVER, detail, _GATEWAY_STATUSES.get(status), status)


def _fault(message: str, status: int, detail: str) -> Fault:
    if message := string(message):
        # Redact before cutting, so that no half of a key is left.
        safe = scrub(redact(message)[:MESSAGE_MAX_CHARS])
        detail += f": {quote(safe, DETAIL_MAX_CHARS)}"
    cause = _worded_cause(message, status)
    gateway_status = None if cause else _GATEWAY_STATUSES.get(status)
    cause = cause or _status_cause(status)
    return Fault(cause, detail, gateway_status, status, message[:MESSAGE_MAX_CHARS])


def server_is_down(fault: Fault) -> bool:
    """Whether an error tells of the server as a whole. Any other may be one request's doing."""
    gone = fault.cause is Cause.LOADING or fault.gateway_status in {502, 503}
    return gone or bool(re.search(_BROKEN, fault.message.lower()))


def claims_work(fault: Fault) -> bool:
    """Whether the server turns a request away because of others that it holds."""
    return fault.status != 429 and bool(re.search(_HOLDS_REQUESTS, fault.message.lower()))


def from_proxy(fault: Fault) -> bool:
    """Whether an error is in the words of a reverse proxy, and not of the server."""
    return _PROXY_PAGE in fault.detail or bool(re.search(_NO_BACKEND, fault.message.lower()))


def cause_of(error: Exception) -> Cause | None:
    """What a failed request says about the server, whichever socket or package raised the error.

    None means that the fault is this machine's own, and must not be counted against the server.
    """
    # What the server sent is `body` to openai and anthropic, and `error` to ollama.
    body = getattr(error, "body", None) or getattr(error, "error", None)
    status = _http_status(error)
    if body:
        return classify_error(error_message(body), status or _inner_status(body))
    if status:
        return classify_error(str(error), status)
    if local_errno(error):
        return None
    names = " ".join(type(link).__name__ for link in _chain(error))
    for cause, pattern in _EXCEPTION_NAMES:
        if re.search(pattern, names):
            return cause
    if _errnos(error) & {errno.ECONNREFUSED, *_NO_ROUTE_ERRNOS}:
        return Cause.REFUSED
    return classify_error(f"{type(error).__name__}: {error}")


def local_errno(error: Exception) -> int | None:
    """The errno that shows the fault to be this machine's, if there is one."""
    messages = " ".join(map(str, _chain(error)))
    tried_ipv4 = re.search(r"Connect call failed \('\d+\.", messages)
    local = _LOCAL_ERRNOS if tried_ipv4 else _LOCAL_ERRNOS | _ADDRESS_ERRNOS
    return min(_errnos(error) & local, default=None)


def lacks_resources(error: Exception) -> bool:
    """Whether the fault is this machine's, whichever addresses were tried."""
    return cause_of(error) is None and not _errnos(error).isdisjoint(_LOCAL_ERRNOS)


def _errnos(error: Exception) -> set[int]:
    codes: set[int] = set()
    for link in _chain(error):
        if re.search(r"SSL|gaierror", type(link).__name__):
            return set()  # their codes are not errnos, and wrappers copy them
        if isinstance(link, OSError):
            # Where several addresses failed in different ways, only the message has the codes.
            codes |= {link.errno or 0, *map(int, re.findall(r"\[Errno (\d+)\]", str(link)))}
    return codes


def _http_status(error: Exception) -> int | None:
    holders = (error, getattr(error, "response", None))
    codes = (getattr(holder, key, None) for holder in holders for key in ("status_code", "status"))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that it wraps. Some packages wrap the socket's error `from None`."""
    for _ in range(CHAIN_MAX):
        if error is None:
            return
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)


def classify_error(message: str, status: int | None = None) -> Cause:
    """The cause of an error from a server, or of one that an application passes on."""
    words = message[:MESSAGE_MAX_CHARS].lower()
    if status is None and (found := re.search(r"(?:code|status|http)\W{1,3}([45]\d\d)\b", words)):
        status = int(found[1])
    return _worded_cause(message, status) or _status_cause(status or 500)


def _worded_cause(message: str, status: int | None) -> Cause | None:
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
    cause = next((cause for cause, pattern in rules if re.search(pattern, words)), None)
    excuses = cause in {Cause.OVERLOADED, Cause.LOADING} or (cause is None and status == 503)
    if excuses and (status or 500) >= 500 and re.search(_FAULT, words):
        return Cause.SERVER_ERROR
    return cause


def _status_cause(status: int) -> Cause:
    if 300 <= status < 400:
        return Cause.NOT_A_MODEL_SERVER
    return _STATUSES.get(status, Cause.BAD_REQUEST if 400 <= status < 500 else Cause.SERVER_ERROR)


def _inner_status(body: Any) -> int:
    """The status that an error under status 200 stands for."""
    error = _members(_members(body).get("error")) or _members(body)
    for code in (error.get("code"), error.get("status"), _members(body).get("status")):
        if isinstance(code, int | float | str) and re.fullmatch(r"[45]\d\d(\.0)?", str(code)):
            return int(float(code))
    names = (error.get(key) for key in ("code", "type", "error_type"))
    words = " ".join(name[:MESSAGE_MAX_CHARS] for name in names if isinstance(name, str)).lower()
    return next((status for status, pattern in _NAMES if re.search(pattern, words)), 500)


def error_message(body: Any) -> str:
    """The words of an error, wherever its API puts them."""
    outer = _members(body)
    error = outer.get("error")
    inner = _members(error).get("message")
    places = (inner, outer.get("message"), error, outer.get("detail"), body)
    return next((place for place in places if isinstance(place, str) and place), "")


def _members(value: Any) -> Json:
    """An error is a dict, or in one of openai's events an object."""
    return mapping(getattr(value, "__dict__", value))
