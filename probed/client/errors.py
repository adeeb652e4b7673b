"""What an exception from a chat function means, whichever package raised it. No I/O."""

import socket
import ssl
from collections.abc import Iterator
from typing import Any

from probed.model.causes import Cause
from probed.reply.errors import classify_error, error_message, inner_status

CHAIN_MAX = 16

# These mean that the call itself is wrong, and say nothing about the server.
CALLERS_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, ImportError)

_NETWORK_ERRORS = {
    socket.gaierror: Cause.DNS,
    ssl.SSLCertVerificationError: Cause.TLS,
    ConnectionRefusedError: Cause.REFUSED,
    TimeoutError: Cause.TIMEOUT,
    ConnectionResetError: Cause.RESET,
    BrokenPipeError: Cause.RESET,
}
# By name, since no HTTP library is imported here.
_NETWORK_NAMES = {
    "Timeout": Cause.TIMEOUT,
    "RemoteProtocol": Cause.RESET,
    "ReadError": Cause.RESET,
    "Disconnected": Cause.RESET,
    "Connect": Cause.REFUSED,
}


class ReplyError(RuntimeError):
    """An error that came as a reply or a chunk, and that no package raised."""

    def __init__(self, body: Any) -> None:
        super().__init__(error_message(body) or str(body))
        self.body = body


def error_cause(error: Exception) -> Cause:
    # What the server sent is `body` to openai and anthropic, and `error` to ollama.
    body = getattr(error, "body", None) or getattr(error, "error", None)
    status = _status(error)
    if body:
        # An error in one of openai's events is an object.
        body = getattr(body, "__dict__", body)
        return classify_error(error_message(body), status or inner_status(body))
    if not status and (cause := _network_cause(error)):
        return cause
    return classify_error(str(error) if status else f"{type(error).__name__}: {error}", status)


def _status(error: Exception) -> int | None:
    holders = (error, getattr(error, "response", None))
    codes = (getattr(holder, key, None) for holder in holders for key in ("status_code", "status"))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _network_cause(error: Exception) -> Cause | None:
    chain = list(_chain(error))
    for kind, cause in _NETWORK_ERRORS.items():
        if any(isinstance(link, kind) for link in chain):
            return cause
    names = " ".join(type(link).__name__ for link in chain)
    return next((cause for word, cause in _NETWORK_NAMES.items() if word in names), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Packages wrap the socket's error, some of them `from None`."""
    for _ in range(CHAIN_MAX):
        if error is None:
            return
        yield error
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
