"""An application's requests to probed, which never raise and never wait past a deadline.

Each runs in a daemon thread, because nothing else bounds a name lookup, and because one
implementation then serves both sync and async callers.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from probed.client.api import Api, Request
from probed.model import Json

log = logging.getLogger(__name__)

ANSWER_MAX_BYTES = 1 << 20
REST_S = 5.0  # how long callers leave probed alone after it failed to answer
RETRY_AFTER_MAX_S = 60.0
_NO_ANSWER = 0  # in place of an HTTP status

T = TypeVar("T")


class Link:
    """A connection to probed that fails softly: an answer is None if it is down, slow or refuses.

    Each kind of failure is logged once.
    """

    def __init__(self, url: str, token: str | None, timeout_s: float) -> None:
        token = token and token.strip()
        self._api = Api(url, token, ANSWER_MAX_BYTES)
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("token must be the one line in probed's token file")
        if not timeout_s > 0:
            raise ValueError("timeout must be above 0 seconds")
        self.timeout_s = timeout_s
        self._rest_until = 0.0
        self._limited: tuple[str, float] = ("", 0.0)  # a path that got a 429, and until when
        self._warned: set[int] = set()  # the statuses that have been logged

    @property
    def resting(self) -> bool:
        """Whether callers skip probed for now, because it just failed to answer."""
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
        """The result of `work`, or None if it does not come within the timeout."""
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
        """Send the request on this thread, even while backing off. Not for the caller's thread."""
        try:
            response = self._api.send(request, timeout_s or self.timeout_s)
        except OSError as error:
            self._rest(repr(error))
            return None
        self._warned.discard(_NO_ANSWER)
        status, answer = response.status, response.body
        if status == 200:
            return answer
        if status == 429 and response.retry_after_s:
            wait_s = min(response.retry_after_s, RETRY_AFTER_MAX_S)
            self._limited = (request.path, time.monotonic() + wait_s)
        # Renewing or ending a turn that has expired is nobody's mistake.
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
        self._warn(_NO_ANSWER, f"probed is not answering ({why:.200})")

    def _warn(self, status: int, message: str) -> None:
        if status not in self._warned:
            self._warned.add(status)
            log.warning("%s; carrying on without it", message)


def in_thread(work: Callable[[], T]) -> Future[T | None]:
    """Run `work` in a daemon thread. The result is None if it raises or cannot start."""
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
    except RuntimeError:  # no thread can start, as when the interpreter shuts down
        done.set_result(None)
    return done
