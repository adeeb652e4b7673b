"""Judges the proxy by each request's bytes and times, on both sides of it.

It reads the config, and nothing of the proxy or the daemon.
"""

import json
import re
import time
from collections import Counter

from tests.simulation.referee import Violation
from tests.simulation.trips import QUESTION, frames_of, is_last, text_of

SENDS_MAX = 2
SLACK_S = 2  # for the proxy to hear from the daemon
SOUND_TIMES = 1.05  # as long as the server took
LOOP_HELD_S = 10
AT_ONCE_S = 0.01

_OWN_FRAMING = rb"(?m)^(?:[0-9a-f]+\r\n|\r\n|: probed is waiting.*\n\n)"


class ProxyReferee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world, self._settings = service, service.world, service.settings
        self.loads = []  # when each began and ended
        self._crashes = Counter()  # by the request that caused them
        self._checks = []  # the proxy's own requests; one user's serve the others too
        self._looping = []  # the requests that asked for garbage

    def arrived(self, trip, send):
        if send.known:
            self._checks.append(send)
        elif trip.prompts in {"loop", "runaway"}:
            self._looping.append(send)

    def crashed_by(self, trip):
        self._crashes[trip.request] += 1

    def judge(self, trip):
        """A request has ended, or its user has given up."""
        now = time.monotonic()
        at_server_s = sum((send.ended or now) - send.began for send in trip.sends)
        at_server_s += self._checking_s(trip)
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
        own = [send for send in sends if not send.spare]
        spared = [send for send in sends if send.spare]
        yield "sent too often", sum(not send.so_far for send in own) > SENDS_MAX or len(spared) > 1
        yield "continued twice", _is_continued_twice(trip)
        yield "crashed too often", self._crashes[trip.request] > SENDS_MAX
        yield "request changed", not all(_asks_the_same(trip, send) for send in sends)
        sound, guarded = self._was_sound(trip), self._was_guarded(trip)
        yield "spare used", sound and any(send.spare for send in sends + trip.asides)
        ran_away = [send for send in sends if send.ran_away_at]
        ran_s = [(send.ended or time.monotonic()) - send.ran_away_at for send in ran_away]
        yield "runaway went on", self._was_watched(trip) and max(ran_s, default=0) > SLACK_S
        if self._service.spare == "sound" and self._could_be_spared(trip):
            # For a probe's verdict, at most.
            yield "waited beside a spare", held_s > self._settings.timeout + SLACK_S
        text = text_of(trip.received)
        if guarded and held_s < wait_s - SLACK_S:
            yield "flood passed", trip.job.streams and text.startswith("G")
            yield "garbage passed", not trip.job.streams and text.startswith("G")
        if trip.gave_up:
            return
        broke_off = bool(sends) and sends[-1].outcome == "reset" and sends[-1].reply
        yield "unanswered", not trip.received and not broke_off
        as_sent = any(_is_same(trip.received, send.reply) for send in own[-1:] + spared)
        if trip.continuations:
            yield from _continuation_rules(trip, text)
        else:
            cut = trip.refused and (not text or _written(sends, text))
            yield "reply changed", not (as_sent or cut)
        if sound:
            intact = trip.refused if ran_away else as_sent
            yield "sound server", not intact or len(sends) != 1 or bool(trip.asides)
            # Only whoever asked for a loop may wait for the probe that clears it.
            looped = trip.prompts == "loop" or (trip.prompts == "runaway" and "!" in text)
            may_wait_s = (SOUND_TIMES - 1) * at_server_s + LOOP_HELD_S * looped
            yield "sound server slowed", held_s > may_wait_s
            if trip.job.streams and trip.opened_at and not looped:
                late_s = trip.opened_at - sends[0].opened_at
                yield "opening held", late_s > (SLACK_S if self._in_doubt(trip) else AT_ONCE_S)

    def _checking_s(self, trip):
        """For how long a stream that was cut waited for the server to answer the proxy's checks."""
        now, spent_s = time.monotonic(), 0
        opened = (send for send in trip.sends if send.opened_at and trip.opened_at)
        at = max((send.ended or now for send in opened if not send.so_far), default=now)
        until = trip.continuations[-1].began if trip.continuations else now
        for send in sorted(self._checks + trip.asides, key=lambda send: send.began):
            began, ended = max(send.began, at), min(send.ended or now, until)
            if ended > began:
                spent_s, at = spent_s + ended - began, ended
        return spent_s

    def _in_doubt(self, trip):
        """Whether another user had just got garbage, so that a probe's verdict could be near."""
        since = trip.job.arrived - self._settings.timeout
        return any((send.ended or trip.opened_at) > since for send in self._looping)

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

    def _was_watched(self, trip):
        """Whether the daemon ran throughout, unpaused."""
        probed = self._world.probed
        since = max(probed.started, self._service.referee.paused_until)
        return bool(probed.daemon) and since + SLACK_S < trip.job.arrived

    def _was_guarded(self, trip):
        """The same, and users did not keep its probes out."""
        server, ended = self._service.server, trip.sends and trip.sends[-1].ended
        crowded = server and server.engine.crowded_at() > (ended or trip.job.arrived)
        return self._was_watched(trip) and not crowded

    def _could_be_spared(self, trip):
        """Not if the spare loops for it too, or its garbage awaits a probe that users keep out."""
        server, sends = self._service.server, trip.sends
        loops = trip.prompts in {"loop", "runaway"} and any(send.spare for send in sends)
        own = [send for send in sends if not send.spare and send.reply]
        crowded = own and server and server.engine.crowded_at() > own[0].began
        return self._was_watched(trip) and not (loops or crowded)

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
            "proxy: flood withheld": any(
                send.opened_at and b'"G' in send.reply[:300] for send in sends
            )
            and trip.outcome == "ok",
            "proxy: continued": trip.continuations and trip.outcome == "ok",
            "proxy: continued raw": any(send.body.get("raw") for send in sends),
            "proxy: check failed": trip.asides and trip.refused and not trip.continuations,
            "proxy: runaway ended": trip.refused and any(send.ran_away_at for send in sends),
            "proxy: spared": sends and sends[-1].spare and trip.outcome == "ok",
        }
        seen.update(what for what, so in happened.items() if so)


def _continuation_rules(trip, text):
    frames, uncut, last = frames_of(trip.received), "".join(trip.uncut), trip.continuations[-1]
    yield "two ids", len({frame["id"] for frame in frames if "id" in frame}) > 1
    failed = bool(frames) and "error" in frames[-1]
    whole = [is_last(frame) for frame in frames[::-1]] == [True] + [False] * (len(frames) - 1)
    yield "no end", not (failed or whole) or not trip.received.endswith(b"\r\n0\r\n\r\n")
    rest = text_of(last.reply, raw=True)
    if "G" in rest:  # a second fault, which has hit the continuation as it may any stream
        reads_right = uncut.startswith(last.so_far) and (last.so_far + rest).startswith(text)
    else:
        reads_right = uncut.startswith(text) if failed else text == uncut
    yield "continued wrongly", not reads_right


def _is_continued_twice(trip):
    """The spare and the server may each be asked, but only to go on from the same place."""
    asked = trip.continuations
    return len({send.so_far for send in asked}) > 1 or sum(not send.spare for send in asked) > 1


def _asks_the_same(trip, send):
    """Byte for byte, but for the spare's address, and for the text that is to be continued."""
    if not (send.spare or send.so_far):
        return send.request == trip.request
    body = trip.request.partition(b"\r\n\r\n")[2]
    if not send.so_far:
        return send.request.endswith(body)
    kept = all(send.body.get(key) == json.loads(body)[key] for key in ("model", "stream"))
    return kept and send.question == QUESTION and text_of(trip.received).startswith(send.so_far)


def _written(sends, text):
    return any(text_of(send.reply).startswith(text) for send in sends)


def _is_same(received, reply):
    """Byte for byte, unless the stream had to wait, and so has the proxy's head and comments."""
    if b": probed is waiting" not in received:
        return received == reply
    got, sent = (re.sub(_OWN_FRAMING, b"", x.partition(b"\r\n\r\n")[2]) for x in (received, reply))
    return got == sent
