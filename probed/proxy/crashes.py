"""Which requests were in flight when the server crashed. It keeps their hashes, and no text.

A request that crashes a server does so at every retry, until the restart budget is spent.
"""

from dataclasses import dataclass

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model.causes import Cause

REQUESTS_MAX = 4096  # in each table; the oldest is dropped first
CONFIRM_S = 30.0  # within which the daemon must see the crash that a failed request points to

_DOWN = {Cause.REFUSED, Cause.RESET, Cause.CRASH_LOOP, Cause.LOADING}


@dataclass(frozen=True, slots=True)
class _Failure:
    at: float
    sent_at: float
    model: str
    sent_under: AdmissionUpdate


class Crashes:
    def __init__(self) -> None:
        self._counts: dict[bytes, tuple[int, float]] = {}  # and the time of the latest
        self._unconfirmed: dict[bytes, _Failure] = {}

    def __bool__(self) -> bool:
        return bool(self._counts or self._unconfirmed)

    def count(self, request: bytes) -> int:
        return self._counts.get(request, (0, 0))[0]

    def crashed(self, request: bytes, sent_at: float, now: float) -> None:
        """The server has crashed while it had this request."""
        if request in self._counts and sent_at < self._counts[request][1]:
            return  # an equal request was in flight at the same crash
        self._counts[request] = self._counts.pop(request, (0, 0))[0] + 1, now
        if len(self._counts) > REQUESTS_MAX:
            del self._counts[next(iter(self._counts))]

    def failed(
        self, request: bytes, model: str, sent_under: AdmissionUpdate, sent_at: float, now: float
    ) -> None:
        """It was cut off or got a server error, which is a crash only if the daemon sees one."""
        self._unconfirmed.setdefault(request, _Failure(now, sent_at, model, sent_under))
        if len(self._unconfirmed) > REQUESTS_MAX:
            del self._unconfirmed[next(iter(self._unconfirmed))]

    def served(self, request: bytes) -> None:
        self._counts.pop(request, None)
        self._unconfirmed.pop(request, None)

    def receive(self, update: AdmissionUpdate, now: float, keep_s: float) -> None:
        """Settle the failures that the daemon's latest update explains, and forget old crashes."""
        for request, failure in list(self._unconfirmed.items()):
            before = failure.sent_under
            on_purpose = update.stopped_at != before.stopped_at
            if on_purpose or not update.shield or now > failure.at + CONFIRM_S:
                del self._unconfirmed[request]
            elif update.epoch != before.epoch or update.admission(failure.model).cause in _DOWN:
                del self._unconfirmed[request]
                self.crashed(request, failure.sent_at, now)
        while self._counts and now > self._counts[oldest := next(iter(self._counts))][1] + keep_s:
            del self._counts[oldest]
