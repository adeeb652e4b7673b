"""Judges `probed report` at the end of a run, by what the servers really answered.

probed sees a server only now and then, so the truth gives bounds, and not one figure. They are
on the monotonic clock, and so hold whatever the wall clock did.
"""

import time
from collections import Counter
from dataclasses import dataclass
from math import inf

from probed.store.store import read_past
from tests.simulation.referee import Violation

ROUNDING_S = 1
STEADY_FAULTS = {"garbage", "errors"}  # every greeting gets a wrong answer


@dataclass
class Streak:
    """Greetings that went the same way, with nothing else happening between them."""

    circumstances: tuple
    first: float
    last: float


class ReportReferee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world = service, service.world
        self._streaks = {}  # the latest, by target
        self.sure_s = Counter()  # by target, and "up" or "down"

    def greeted(self, target, outcome):
        service, world, now = self._service, self._world, time.monotonic()
        settings, fault, truth = service.settings, service.fault, None
        if outcome == "ok" and service.calm and not (service.card and service.card.on_cpu):
            truth = "up"
        elif outcome in STEADY_FAULTS and fault and fault.kind in STEADY_FAULTS:
            truth = "down"
        circumstances = (
            *(truth, fault and fault.since, service.invocation, service.disturbed_at),
            *(world.probed.started, world.clock.wall_offset),
        )
        streak = self._streaks.get(target)
        in_time = streak and now - streak.last <= settings.interval + settings.timeout / 2
        if not (truth and in_time and streak.circumstances == circumstances):
            self._streaks[target] = Streak(circumstances, now, now)
            return
        # Its beginning is left out: probed needs some probes to be sure, and a crash loses one.
        probes = 2 if truth == "up" else settings.failure_threshold + 1
        sure_from = streak.first + probes * (settings.interval + settings.timeout)
        self.sure_s[target, truth] += max(now - max(streak.last, sure_from), 0)
        streak.last = now

    def audit(self, report):
        ran_s = self._world.probed.ran_s
        for target in dict.fromkeys(each.name.rstrip("x") for each in self._service.targets):
            # Each rename adds an x.
            records = [each for name, each in report.targets.items() if name.rstrip("x") == target]
            watched_s = sum(each.watched_s for each in records)
            down_s = sum(each.down_s for each in records)
            misconfigured_s = sum(each.misconfigured_s for each in records)
            looked_s = sum(stretch.amount for each in records for stretch in each.watched)
            up_s = 0 if self._world.scenario.mistake else self.sure_s[target, "up"]
            bounds = {
                "watched for longer than probed ran": (looked_s, ran_s),
                "down for longer than it was watched": (down_s, watched_s),
                "up for less time than it was": (up_s, watched_s - down_s),
                "down for less time than it was": (
                    self.sure_s[target, "down"],
                    down_s + misconfigured_s,
                ),
            }
            for claim, (less_s, more_s) in bounds.items():
                if less_s > more_s + ROUNDING_S:
                    detail = f"it says that {target} was {claim}, by {less_s - more_s:.0f}s"
                    raise Violation("report", detail)


def audit_report(world):
    """Returns the report, as an operator reads it once probed has stopped. Raises Violation."""
    report = read_past(world.probed.settings.state_dir, None, 0, inf)
    for service in world.services.values():
        service.report_referee.audit(report)
    return report
