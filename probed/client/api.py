"""Blocking requests to the daemon's HTTP API, for applications, the commands and set-up.

It uses only the standard library. It follows no redirect and ignores proxy variables, so the token
goes only to the URL that it was given for.
"""

import io
import json
import re
import socket
import ssl
import time
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from probed.model import Json

ANSWER_MAX_BYTES = 64 << 20


class NotProbed(OSError):
    """The answer did not come from probed's API."""

    def __init__(self) -> None:
        super().__init__("what answers there is not probed")


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str  # from `route`
    body: Json | None = None


@dataclass(frozen=True, slots=True)
class ApiResponse:
    status: int
    body: Json
    retry_after_s: float = 0.0


def route(*parts: str, **query: object) -> str:
    """Build a path and its query, with every part escaped. A parameter of None is left out."""
    path = "".join(f"/{quote(part, safe='', errors='replace')}" for part in parts)
    given = {key: value for key, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


class Api:
    """One daemon's API. Raises ValueError unless `url` is an HTTP URL."""

    def __init__(
        self, url: str, token: str | None = None, max_bytes: int = ANSWER_MAX_BYTES
    ) -> None:
        self._url = urlsplit(url)
        if self._url.scheme not in {"http", "https"} or not self._url.hostname:
            raise ValueError("url must look like http://127.0.0.1:9741")
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._address = (self._url.hostname, self._url.port or (443 if self._tls else 80))
        self._token = token
        self._max_bytes = max_bytes

    def send(self, request: Request, timeout_s: float) -> ApiResponse:
        """Return the answer whatever its status. Raises OSError unless it is a JSON object."""
        deadline = time.monotonic() + timeout_s
        try:
            with ExitStack() as stack:
                sock = stack.enter_context(socket.create_connection(self._address, timeout_s))
                if self._tls:
                    secured = self._tls.wrap_socket(sock, server_hostname=self._address[0])
                    sock = stack.enter_context(secured)
                sock.sendall(self._encode(request))
                reader: Any = _BoundedReader(sock, deadline, self._max_bytes)
                response = stack.enter_context(HTTPResponse(reader))
                response.begin()
                body = json.loads(response.read(self._max_bytes))
        except ssl.SSLError:
            raise  # a bad certificate is a ValueError too, and its own message says more
        except (HTTPException, ValueError, RecursionError):
            raise NotProbed from None
        if not isinstance(body, dict):
            raise NotProbed
        wait = response.getheader("Retry-After", "")
        return ApiResponse(response.status, body, float(wait) if wait.isdecimal() else 0.0)

    def _encode(self, request: Request) -> bytes:
        body = b"" if request.body is None else json.dumps(request.body).encode()
        path = quote(self._url.path.rstrip("/"), safe="/%") + request.path
        host = self._url.netloc.rpartition("@")[2]
        lines = [
            f"{request.method} {path} HTTP/1.1",
            f"Host: {host if host.isascii() else host.encode('idna').decode()}",
            "Connection: close",
            "Accept-Encoding: identity",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
        ]
        if token := self._token:
            # A line break in a damaged token must not start another header.
            safe = token if token.isascii() and token.isprintable() else ascii(token)[1:-1]
            lines.append(f"Authorization: Bearer {safe}")
        return "\r\n".join([*lines, "", ""]).encode() + body


class _BoundedReader(io.RawIOBase):
    """A socket for HTTPResponse, with one deadline and one size limit for the whole answer.

    A socket's own timeout applies to each read, so a dripping answer could last for ever.
    """

    def __init__(self, sock: socket.socket, deadline: float, max_bytes: int) -> None:
        self._sock = sock
        self._deadline = deadline
        self._bytes_left = max_bytes

    def makefile(self, mode: str) -> "io.BufferedReader[_BoundedReader]":
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(left_s)
        count = self._sock.recv_into(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise NotProbed
        return count


def is_status(body: Json) -> bool:
    """Whether this is an answer to GET /status, from any release."""
    return {"schema", "version", "targets"} <= body.keys()


class VersionMatch(Enum):
    """How a daemon's version compares with this code's. Each value reads "is ... this probed"."""

    SAME = "the same as"
    OLDER = "older than"
    NEWER = "newer than"
    OTHER_BUILD = "not"  # such as 0.3.0rc1 beside 0.3.0


def compare_versions(running: object, installed: str) -> VersionMatch:
    if running == installed:
        return VersionMatch.SAME
    theirs, ours = _numbers(str(running)), _numbers(installed)
    if theirs == ours:
        return VersionMatch.OTHER_BUILD
    return VersionMatch.OLDER if theirs < ours else VersionMatch.NEWER


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
