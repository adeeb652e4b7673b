"""Judges what probes themselves do to a server and its users."""

import time

from tests.simulation.referee import SLACK_S, TURN_SEEN_S
from tests.simulation.scenario import DAY, HOUR

HASTE = 12  # how much sooner a harmful probe is worth trying again once users have got garbage


class ProbeReferee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._referee = service, service.referee
        self.long_passes = 0
        self._harms = {}  # when each was done

    def harmed(self, how, target, model):
        """By the way that a probe asks. A target can learn that only by trying, ever less often."""
        self._service.note(how, model)
        now, earlier = time.monotonic(), self._harms.setdefault((how, target, model), [])
        if earlier:
            gap_s = min(HOUR * 4 ** (len(earlier) - 1), DAY)
            gap_s /= HASTE if self._service.world.seen["report"] else 1
            if now < earlier[-1] + gap_s - SLACK_S:
                self._referee.fail("trace", f"{model} is too soon again {how} in")
        earlier.append(now)

    def clock_stepped(self):
        """Those waits outlast probed, and so go by the wall clock."""
        self._harms.clear()

    def hung_up(self, probe):
        """On a server where that costs a user their request."""
        service, now = self._service, time.monotonic()
        chose_to = service.world.probed.connected and not service.front.times_out
        early = now < probe.arrived + service.settings.turn_wait - TURN_SEEN_S
        if chose_to and early and service.calm and self._referee.served_since(probe.arrived, now):
            self._referee.fail("hang-up", "probed abandons a probe while others are served by")

    def long_probe(self, model):
        service, now = self._service, time.monotonic()
        service.note("long probe", model)
        if service.kind.on_demand and model not in service.server.loaded():
            self._referee.fail("trace", f"a long probe loads {model} in")
        if not service.fault and self._referee.served_since(now, now):
            self._referee.fail("trace", "a long probe competes with users of")

    def woken(self):
        self._referee.fail("trace", "a probe wakes")
