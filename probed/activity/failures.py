"""Whether nearly every proxied request fails on a server in which probes find no fault.

The proxy cannot tell users apart, so whatever may well be one user's mistake is not counted.
"""

from collections import Counter, deque
from math import inf

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause

WINDOW, WINDOW_S = 20, 1800.0  # the latest requests that are counted, and their greatest age
FAILURES_MIN, SHARE_MIN = 10, 0.9
ERRORS_LAST_S = 30.0  # a server's own errors may be a blip that fell between two probes

# What a gateway answers to a `Host` that it does not know, besides a redirect or a web page.
_TURNED_AWAY = {403, 404, 421}


class FailingRequests:
    """One target's latest requests."""

    def __init__(self) -> None:
        self._outcomes: deque[tuple[float, str]] = deque(maxlen=WINDOW)  # "": it was served
        self._since = inf  # from when nearly all have failed
        self._lasting = False  # since then, they cannot have been a blip
        self._sound_at = -inf

    def add(self, reply: ProxiedReply, now: float, *, model_known: bool) -> None:
        """`model_known` is false if the server chooses by name, and does not list this one."""
        status = reply.status
        foreign = reply.cause is Cause.NOT_A_MODEL_SERVER
        if status == 404 and not (model_known or foreign or reply.no_route):
            return  # the server's own "model not found"
        page = status == 200 and foreign
        turned_away = page or status in _TURNED_AWAY or 300 <= status < 400
        if turned_away or status >= 500 or (not status and reply.cause):
            how = "a web page" if page else f"HTTP {status}" if status else "no answer"
        elif 200 <= status < 300:
            how = ""
        else:
            return  # a bad request, a wrong key, a rate limit, or a client that left
        self._outcomes.append((now, how))
        self._review(now)
        if how and now - self._since >= (0 if turned_away else ERRORS_LAST_S):
            self._lasting = True

    def follow_server(self, sound_at: float | None, now: float) -> None:
        """`sound_at` is when probed last found no fault, or None while the server is at fault."""
        if sound_at is None:
            self._outcomes.clear()
        else:
            self._sound_at = sound_at
        self._review(now)

    @property
    def warning(self) -> str:
        """The text of the warning `proxy_failing`, or ""."""
        if not (self._lasting and self._sound_at >= self._since):
            return ""
        failures = self._failures()
        return (
            f"{failures.total()} of the last {len(self._outcomes)} requests through the proxy "
            f"failed, most with {max(failures, key=failures.__getitem__)}, "
            "though probes find no fault"
        )

    def _failures(self) -> Counter[str]:
        return Counter(how for _, how in self._outcomes if how)

    def _review(self, now: float) -> None:
        while self._outcomes and now - self._outcomes[0][0] > WINDOW_S:
            self._outcomes.popleft()
        if self._failures().total() >= max(FAILURES_MIN, SHARE_MIN * len(self._outcomes)):
            self._since = min(self._since, now)
        else:
            self._since, self._lasting = inf, False
