"""Requests to probed that never raise, and never keep the caller past a deadline.

Each runs in a daemon thread, because nothing else bounds a name lookup, and because one
implementation then serves both sync and async callers.
"""

import asyncio
import contextlib
import http.client
import io
import json
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote, urlsplit

from probed.model import Json

log = logging.getLogger(__name__)

ANSWER_MAX_BYTES = 1 << 20
REST_S = 5.0  # how long callers leave probed alone after it failed to answer
RETRY_AFTER_MAX_S = 60.0

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    body: Json | None = None


class Link:
    """An answer is None where probed is down, slow or refuses."""

    def __init__(self, url: str, token: str | None, timeout_s: float) -> None:
        self._url = urlsplit(url)
        if self._url.scheme not in {"http", "https"} or not self._url.hostname:
            raise ValueError("url must look like http://127.0.0.1:9741")
        token = token and token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("token must be the one line in probed's token file")
        if not timeout_s > 0:
            raise ValueError("timeout must be above 0 seconds")
        self.timeout_s = timeout_s
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._address = (self._url.hostname, self._url.port or (443 if self._tls else 80))
        self._authorization = f"Authorization: Bearer {token}\r\n" if token else ""
        self._rest_until = 0.0
        self._limited: tuple[str, float] = ("", 0.0)  # a path that got a 429, and until when
        self._warned: set[int] = set()

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def ask(self, request: Request) -> Json | None:
        if self._must_wait(request):
            return None
        return self.wait(in_thread(lambda: self.exchange(request)))

    async def ask_async(self, request: Request) -> Json | None:
        if self._must_wait(request):
            return None
        return await self.wait_async(in_thread(lambda: self.exchange(request)))

    def wait(self, work: Future[T]) -> T | None:
        if not self.resting:
            with contextlib.suppress(TimeoutError):
                work.result(self.timeout_s)
        return self._outcome(work)

    async def wait_async(self, work: Future[T]) -> T | None:
        if not self.resting:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(work), self.timeout_s)
        return self._outcome(work)

    def exchange(self, request: Request, timeout_s: float | None = None) -> Json | None:
        """Blocks, so it is for threads."""
        try:
            raw = self._talk(self._encode(request), timeout_s or self.timeout_s)
            status, retry_after_s, answer = _parse(raw)
        except (OSError, ValueError, RecursionError, http.client.HTTPException) as error:
            self._rest(repr(error))
            return None
        self._warned.discard(0)
        if status == 200:
            return answer
        if status == 429 and retry_after_s:
            self._limited = (request.path, time.monotonic() + retry_after_s)
        # A turn that has expired is nobody's mistake.
        if request.method not in {"PUT", "DELETE"}:
            self._warn(status, f"probed answered HTTP {status}: {answer.get('error')!r:.300}")
        return None

    def _must_wait(self, request: Request) -> bool:
        path, until = self._limited
        return self.resting or (request.path == path and time.monotonic() < until)

    def _outcome(self, work: Future[T]) -> T | None:
        if work.done():
            return work.result()
        if not self.resting:
            self._rest(f"no answer in {self.timeout_s:g}s")
        return None

    def _rest(self, why: str) -> None:
        self._rest_until = time.monotonic() + REST_S
        self._warn(0, f"probed is not answering ({why:.200})")

    def _warn(self, status: int, message: str) -> None:
        if status not in self._warned:
            self._warned.add(status)
            log.warning("%s; carrying on without it", message)

    def _encode(self, request: Request) -> bytes:
        body = b"" if request.body is None else json.dumps(request.body).encode()
        path = quote(self._url.path.rstrip("/"), safe="/%") + request.path
        head = (
            f"{request.method} {path} HTTP/1.0\r\n"
            f"Host: {self._url.netloc.rpartition('@')[2]}\r\n{self._authorization}"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        return head.encode() + body

    def _talk(self, message: bytes, timeout_s: float) -> bytes:
        """http.client times each read alone, so a dripping answer could hold it for ever."""
        deadline = time.monotonic() + timeout_s
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(socket.create_connection(self._address, timeout_s))
            if self._tls:
                secured = self._tls.wrap_socket(sock, server_hostname=self._address[0])
                sock = stack.enter_context(secured)
            sock.sendall(message)
            raw = bytearray()
            while (left := deadline - time.monotonic()) > 0 and len(raw) <= ANSWER_MAX_BYTES:
                sock.settimeout(left)
                if not (chunk := sock.recv(65536)):
                    return bytes(raw)
                raw += chunk
        raise TimeoutError("the answer did not end")


def in_thread(work: Callable[[], T]) -> Future[T | None]:
    done: Future[T | None] = Future()

    def run() -> None:
        result = None
        try:
            result = work()
        finally:
            done.set_result(result)

    done.set_running_or_notify_cancel()
    try:
        threading.Thread(target=run, name="probed.client", daemon=True).start()
    except RuntimeError:  # no thread is to be had, as when the interpreter is shutting down
        done.set_result(None)
    return done


def _parse(raw: bytes) -> tuple[int, float, Json]:
    """An answer to HTTP/1.0 is never chunked, and ends with its connection."""
    stream = io.BytesIO(raw)
    _, status, *_ = stream.readline().split()
    wait = str(http.client.parse_headers(stream).get("Retry-After", ""))
    answer = json.load(stream)
    if not isinstance(answer, dict):
        raise ValueError("the answer is not a JSON object")
    return int(status), min(float(wait), RETRY_AFTER_MAX_S) if wait.isdecimal() else 0, answer
