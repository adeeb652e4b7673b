"""The one table of what a socket's error says about the server."""

import errno
import os
import socket
import ssl

import pytest

from probed.model.causes import Cause
from probed.reply.errors import cause_of


def os_error(code):
    return OSError(code, os.strerror(code))


def wrapped(error):
    wrapper = type("APIConnectionError", (Exception,), {})("Connection error.")
    wrapper.__cause__ = error
    return wrapper


def several(*failures):
    """As asyncio words it when a name has several addresses."""
    return OSError("Multiple exceptions: " + ", ".join(failures))


REFUSED_V4 = f"[Errno {errno.ECONNREFUSED}] Connect call failed ('127.0.0.1', 80)"
NO_IPV6 = f"[Errno {errno.EADDRNOTAVAIL}] Cannot assign requested address"


@pytest.mark.parametrize("wrap", [lambda error: error, wrapped], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (os_error(errno.EMFILE), None),
        (os_error(errno.ENFILE), None),
        (os_error(errno.ENOBUFS), None),
        (os_error(errno.ENOMEM), None),
        (os_error(errno.EADDRNOTAVAIL), None),
        (several(REFUSED_V4, f"[Errno {errno.EMFILE}] Too many open files"), None),
        (several(NO_IPV6, REFUSED_V4), Cause.REFUSED),
        (os_error(errno.ECONNREFUSED), Cause.REFUSED),
        (os_error(errno.EHOSTUNREACH), Cause.REFUSED),
        (os_error(errno.ECONNRESET), Cause.RESET),
        (os_error(errno.EPIPE), Cause.RESET),
        (TimeoutError(), Cause.TIMEOUT),
        (socket.gaierror(socket.EAI_NONAME, "unknown"), Cause.DNS),
        (ssl.SSLError(errno.EPERM, "wrong version number"), Cause.TLS),
        (ssl.SSLCertVerificationError(1, "self-signed"), Cause.TLS),
    ],
    ids=repr,
)
def test_a_socket_error_is_the_servers_or_this_machines(error, cause, wrap):
    assert cause_of(wrap(error)) is cause
