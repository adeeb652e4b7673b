"""Past its capacity the proxy judges fewer streams, so that judging never slows a user."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path

from probed.proxy.inspection import Inspection

REVIEW_BYTES = 64 << 10  # are judged between two looks at the load; about 250 tokens
REVIEW_MIN_S = 0.1  # and at least this long, since a short burst is no overload
BUSY_SHARE_MAX = 0.9
BUSY_FOR_S = 1.0  # after a review that found it busy, unless the next finds otherwise
JUDGED_MIN = 4  # streams are judged in full however busy the proxy is


class Capacity:
    """The streams of one target that are judged in full."""

    def __init__(self) -> None:
        self._judged: dict[Inspection, None] = {}  # oldest first
        self._bytes = 0
        self._busy_until = -inf
        self._reviewed_at, self._busy_s = time.monotonic(), busy_s()

    @contextmanager
    def judging(self, stream: Inspection) -> Iterator[None]:
        if len(self._judged) >= JUDGED_MIN and time.monotonic() < self._busy_until:
            stream.skim()
        else:
            self._judged[stream] = None
        try:
            yield
        finally:
            self._judged.pop(stream, None)

    def count(self, size: int) -> None:
        """Call with each piece of a stream that is judged."""
        self._bytes += size
        if self._bytes >= REVIEW_BYTES and time.monotonic() >= self._reviewed_at + REVIEW_MIN_S:
            self._bytes = 0
            self._review()

    def _review(self) -> None:
        """If the proxy has hardly rested since the last review, skim the newer half."""
        now, busy = time.monotonic(), busy_s()
        self._busy_until = -inf
        if busy - self._busy_s > BUSY_SHARE_MAX * (now - self._reviewed_at):
            self._busy_until = now + BUSY_FOR_S
            for stream in list(self._judged)[max(len(self._judged) // 2, JUDGED_MIN) :]:
                stream.skim()
                del self._judged[stream]
        self._reviewed_at, self._busy_s = now, busy


def busy_s() -> float:
    """How long this thread has run, or has had work to do and waited for a CPU."""
    waited_ns = 0
    with suppress(OSError, IndexError):
        waited_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.thread_time() + waited_ns / 1e9
