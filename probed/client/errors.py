"""What an exception from a chat function means, whichever package raised it. No I/O."""

import socket
import ssl
from collections.abc import Iterator

from probed.model import Cause

ERROR_MAX_CHARS = 2000
CHAIN_MAX = 16

# These mean that the call itself is wrong, and say nothing about the server.
CALLERS_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, ImportError)

_STATUSES = {
    401: Cause.AUTH,
    403: Cause.AUTH,
    404: Cause.NOT_FOUND,
    424: Cause.SERVER_ERROR,
    429: Cause.OVERLOADED,
    503: Cause.OVERLOADED,
}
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


def error_cause(error: Exception) -> Cause:
    return _status_cause(error) or _network_cause(error) or Cause.SERVER_ERROR


def describe(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}: {error}"[:ERROR_MAX_CHARS]
    return _network_cause(error) or f"{type(error).__name__}: {error}"[:ERROR_MAX_CHARS]


def _status(error: Exception) -> int | None:
    holders = (error, getattr(error, "response", None))
    codes = (getattr(holder, key, None) for holder in holders for key in ("status_code", "status"))
    return next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)


def _status_cause(error: Exception) -> Cause | None:
    if (status := _status(error)) is None:
        return None
    return _STATUSES.get(status, Cause.BAD_REQUEST if status < 500 else Cause.SERVER_ERROR)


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
