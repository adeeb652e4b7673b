"""Judges the proxy by each request's bytes and times, on both sides of it.

It reads the config, and nothing of the proxy or the daemon.
"""

import re
import time
from collections import Counter

from tests.simulation.referee import Violation

SENDS_MAX = 2
SLACK_S = 2  # for the proxy to hear from the daemon
SOUND_TIMES = 1.05  # as long as the server took
LOOP_HELD_S = 10

_OWN_FRAMING = rb"(?m)^(?:[0-9a-f]+\r\n|\r\n|: probed is waiting.*\n\n)"


class ProxyReferee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world, self._settings = service, service.world, service.settings
        self.loads = []  # when each began and ended
        self._crashes = Counter()  # by the request that caused them

    def crashed_by(self, trip):
        self._crashes[trip.request] += 1

    def judge(self, trip):
        """A request has ended, or its user has given up."""
        now = time.monotonic()
        at_server_s = sum((send.ended or now) - send.began for send in trip.sends)
        held_s = now - trip.job.arrived - at_server_s
        for rule, broken in self._rules(trip, at_server_s, held_s):
            if broken:
                sends = [send.outcome for send in trip.sends]
                detail = f"held {held_s:.0f}s, sends {sends}, received {trip.received[-300:]}"
                self._world.fail(Violation(rule, f"a request to {self._service.name}: {detail}"))
        self._count(trip, held_s)

    def _rules(self, trip, at_server_s, held_s):
        wait_s, sends = self._settings.proxy_wait, trip.sends
        yield "held too long", held_s > wait_s + self._loading_s(trip) + SLACK_S
        yield "sent too often", len(sends) > SENDS_MAX
        yield "crashed too often", self._crashes[trip.request] > SENDS_MAX
        yield "request changed", any(send.request != trip.request for send in sends)
        if trip.gave_up:
            return
        broke_off = bool(sends) and sends[-1].outcome == "reset" and sends[-1].reply
        yield "unanswered", not trip.received and not broke_off
        as_sent = bool(sends) and _is_same(trip.received, sends[-1].reply)
        yield "reply changed", not (as_sent or trip.refused)
        if self._was_sound(trip):
            yield "sound server", not as_sent or len(sends) != 1
            # Only whoever asked for a loop may wait for the probe that clears it.
            may_wait_s = (SOUND_TIMES - 1) * at_server_s + LOOP_HELD_S * (trip.prompts == "loop")
            yield "sound server slowed", held_s > may_wait_s
        if sends and self._was_guarded(trip) and held_s < wait_s - SLACK_S:
            yield "garbage passed", trip.outcome == "garbage" and not trip.job.streams

    def _loading_s(self, trip):
        """For how long the server was loading while the request was open, as probes could tell."""
        now, lag_s = time.monotonic(), self._settings.retry_interval
        spans = (
            min(ready + lag_s, now) - max(began, trip.job.arrived) for began, ready in self.loads
        )
        return sum(max(span, 0) for span in spans)

    def _was_sound(self, trip):
        """Whether the server was sound throughout, and probed had had the time to see that."""
        settings = self._settings
        seen_by = self._service.disturbed_at + 2 * (settings.interval + settings.timeout)
        return self._service.calm and trip.job.arrived > seen_by

    def _was_guarded(self, trip):
        """Whether the daemon ran throughout, unpaused, and users did not keep its probes out."""
        probed, server, arrived = self._world.probed, self._service.server, trip.job.arrived
        crowded = server and server.engine.crowded_at() > (trip.sends[-1].ended or arrived)
        since = max(probed.started, self._service.referee.paused_until)
        return probed.daemon and since + SLACK_S < arrived and not crowded

    def _count(self, trip, held_s):
        seen, sends = self._world.seen, trip.sends
        wrote_garbage = any(send.outcome == "garbage" for send in sends)
        happened = {
            "proxy: sound server": self._was_sound(trip) and not trip.gave_up,
            "proxy: garbage withheld": wrote_garbage and trip.outcome in {"ok", "refused"},
            "proxy: resent after a crash": sends[1:] and sends[0].outcome == "reset",
            "proxy: loop released": trip.prompts == "loop" and trip.outcome == "ok",
            "proxy: stream cut": trip.refused and trip.received.startswith(b"HTTP/1.1 200"),
            "proxy: waited": trip.outcome == "ok" and held_s > 10,
            "proxy: comments": b": probed is waiting" in trip.received and trip.outcome == "ok",
            "proxy: crashing request refused": b"crashed twice" in trip.received,
            "proxy: refused": trip.refused and not sends,
        }
        seen.update(what for what, so in happened.items() if so)


def _is_same(received, reply):
    """Byte for byte, unless the stream had to wait, and so has the proxy's head and comments."""
    if b": probed is waiting" not in received:
        return received == reply
    got, sent = (re.sub(_OWN_FRAMING, b"", x.partition(b"\r\n\r\n")[2]) for x in (received, reply))
    return got == sent
