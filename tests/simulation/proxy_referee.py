"""Judges the proxy by each request's bytes and times, on both sides of it.

It reads the config, and nothing of the proxy or the daemon.
"""

import time

from tests.simulation.referee import Violation

SENDS_MAX = 2
SLACK_S = 2  # for the proxy to hear from the daemon


class ProxyReferee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world, self._settings = service, service.world, service.settings

    def judge(self, trip):
        """A request has ended, or its user has given up."""
        now = time.monotonic()
        at_server_s = sum((send.ended or now) - send.began for send in trip.sends)
        held_s = now - trip.job.arrived - at_server_s
        for rule, broken in self._rules(trip, held_s):
            if broken:
                sends = [send.outcome for send in trip.sends]
                detail = f"held {held_s:.0f}s, sends {sends}, received {trip.received[-300:]}"
                self._world.fail(Violation(rule, f"a request to {self._service.name}: {detail}"))
        self._count(trip, held_s)

    def _rules(self, trip, held_s):
        wait_s, sends = self._settings.proxy_wait, trip.sends
        yield "held too long", held_s > wait_s + SLACK_S
        yield "sent too often", len(sends) > SENDS_MAX
        yield "request changed", any(send.request != trip.request for send in sends)
        if trip.gave_up:
            return
        broke_off = bool(sends) and sends[-1].outcome == "reset" and sends[-1].reply
        yield "unanswered", not trip.received and not broke_off
        as_sent = bool(sends) and trip.received == sends[-1].reply
        yield "reply changed", not (as_sent or trip.refused)
        if self._was_sound(trip):
            yield "sound server", not as_sent or len(sends) != 1
        if sends and self._was_guarded(trip) and held_s < wait_s - SLACK_S:
            yield "garbage passed", trip.outcome == "garbage" and not trip.job.streams

    def _was_sound(self, trip):
        """Whether the server was sound throughout, and probed had had the time to see that."""
        settings = self._settings
        seen_by = self._service.disturbed_at + 2 * (settings.interval + settings.timeout)
        return self._service.calm and trip.job.arrived > seen_by

    def _was_guarded(self, trip):
        """Whether the daemon ran throughout, and users did not keep its probes out."""
        probed, server, arrived = self._world.probed, self._service.server, trip.job.arrived
        crowded = server and server.engine.crowded_at() > (trip.sends[-1].ended or arrived)
        return probed.daemon and probed.started + SLACK_S < arrived and not crowded

    def _count(self, trip, held_s):
        seen, sends = self._world.seen, trip.sends
        wrote_garbage = any(send.outcome == "garbage" for send in sends)
        happened = {
            "proxy: sound server": self._was_sound(trip) and not trip.gave_up,
            "proxy: garbage withheld": wrote_garbage and trip.outcome in {"ok", "refused"},
            "proxy: resent after a crash": sends[1:] and sends[0].outcome == "reset",
            "proxy: loop released": trip.loops and trip.outcome == "ok" and not trip.job.streams,
            "proxy: stream cut": trip.refused and trip.received.startswith(b"HTTP/1.1 200"),
            "proxy: waited": trip.outcome == "ok" and held_s > 10,
            "proxy: refused": trip.refused and not sends,
        }
        seen.update(what for what, so in happened.items() if so)
