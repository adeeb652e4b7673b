"""Whether the proxy keeps ending runaway replies of a server in which probes find no fault.

One conversation can cause them all, and be too small a share of the traffic for a spike.
"""

from collections import Counter, deque
from math import inf

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause

WINDOW, WINDOW_S = 200, 3600.0  # the latest replies that are counted, and their greatest age
RUNAWAYS_MIN = 5  # one request makes at most two
PROBE_WAIT_S = 30.0  # for a probe to show that the server is to blame, which has its own alert


class Runaways:
    """Those among one target's latest replies."""

    def __init__(self) -> None:
        self._replies = 0
        self._recent: deque[tuple[int, float, Cause]] = deque(maxlen=WINDOW)  # number, time, cause
        self._since = inf  # from when there have been too many
        self._server_is_sound = False  # since then

    def add(self, reply: ProxiedReply, now: float) -> None:
        self._replies += reply.judged or reply.runaway
        if reply.runaway:
            self._recent.append((self._replies, now, reply.cause or Cause.LOOP))
        self._review(now)

    def follow_server(self, sound_at: float | None, now: float) -> None:
        """`sound_at` is when probed last found no fault, or None while the server is at fault."""
        if sound_at is None:
            self._recent.clear()
        elif max(sound_at, now - PROBE_WAIT_S) >= self._since:
            self._server_is_sound = True
        self._review(now)

    @property
    def warning(self) -> str:
        """The text of the warning `spike`, or ""."""
        if not self._server_is_sound:
            return ""
        [(cause, _)] = Counter(cause for _, _, cause in self._recent).most_common(1)
        return (
            f"the proxy ended or withheld {len(self._recent)} runaway replies within an hour "
            f"({cause.in_words}), though probes find no fault"
        )

    def _review(self, now: float) -> None:
        while self._recent:
            number, at, _ = self._recent[0]
            if self._replies - number < WINDOW and now - at <= WINDOW_S:
                break
            self._recent.popleft()
        if len(self._recent) >= RUNAWAYS_MIN:
            self._since = min(self._since, now)
        else:
            self._since, self._server_is_sound = inf, False
