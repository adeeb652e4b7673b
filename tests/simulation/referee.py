"""Judges probed as a user would: by what is true of a server, and by the alerts that arrive.

It reads the config, and nothing of the daemon. docs/recovery.md states its bounds.
"""

import time
from collections import Counter

from tests.simulation.scenario import MINUTE

NEVER = float("-inf")
SLACK_S = 2 * MINUTE  # for a step of the clock to be noticed, and for the last look at a unit
TURN_SEEN_S = 5  # a reply that began later than this before a restart may have been missed
CPU_KNOWN_AFTER = 20  # good probes
ATTEMPTS_TO_CURE = 2  # an unload, and then a restart
OUTAGE_ALERTS = {"unhealthy", "restarted", "held", "gave_up", "starved"}
SILENT = {"hang", "spin"}


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class Referee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world, self._settings = service, service.world, service.settings
        self.paused_until = NEVER
        self.turns = {}  # those that are declared, each with the daemon that was told
        self._attempts = []
        self._started = self._queued_at = NEVER
        self._open_alerts = set()
        # Attempts in a row that did not help. Nobody outside can tell which good reply probed
        # takes for the cure, so restraint is judged by the least count, and delay by the most.
        self._futile_least = self._futile_most = 0
        self._failed_models, self._owed = [], Counter()
        self.start_unseen = False  # it may have fallen between two probes
        self._renamed_at = NEVER
        self._greetings = Counter()  # good ones, by when the probed that got them started
        self._harms = set()

    # What happens in the world.

    def started(self):
        self._started, self.start_unseen = time.monotonic(), False
        if self._service.kind.on_demand and not self._service.fault:
            self._futile_least = 0  # it helped, and with no model loaded no greeting need follow

    def stopped(self):
        self._futile_least = 0

    def resumed(self):
        self.paused_until, self._futile_least = time.monotonic(), 0

    def struck(self):
        self._failed_models = list(self._service.server.loaded())

    def renamed(self, old):
        self._renamed_at = time.monotonic()
        self._open_alerts = {alert for alert in self._open_alerts if alert[0] != old}

    def greeted(self, model):
        self._futile_least = 0
        self._greetings[self._world.probed.started] += 1
        self._owed -= Counter([model])
        if not self._owed and not self._service.fault:
            self._futile_most = 0

    def alerted(self, alert):
        self._open_alerts -= {(alert["target"], kind) for kind in alert["resolves"]}
        if alert["kind"] in ({"misconfigured"} if self._world.scenario.mistake else OUTAGE_ALERTS):
            self._open_alerts.add((alert["target"], alert["kind"]))

    # No harm.

    def attempt(self, model=None):
        """probed restarts the server, or unloads one model. Returns whether it may."""
        now, fault = time.monotonic(), self._service.fault
        for rule, broken in self._rules(now, model):
            if broken:
                self._fail(rule, f"probed {f'unloads {model} of' if model else 'restarts'}")
                return False
        self._attempts.append(now)
        self._futile_least += 1
        self._futile_most += 1
        self._owed |= dict.fromkeys(self._failed_models, 2 * len(self._service.targets))
        fault.survived += now >= fault.incurable_until
        if fault.survived > ATTEMPTS_TO_CURE:
            self._fail("cure", "one attempt after another fails to cure")
        return True

    def harmed(self, how, target, model):
        """By the way that a probe asks, which each target can learn only by trying once."""
        self._service.note(how, model)
        if (how, target, model) in self._harms:
            self._fail("trace", f"{model} is again {how} in")
        self._harms.add((how, target, model))

    def woken(self):
        self._fail("trace", "a probe wakes")

    def _rules(self, now, model):
        service, settings = self._service, self._settings
        server, fault = service.server, service.fault
        last = self._attempts[-1] if self._attempts else NEVER
        yield "stopped", service.stopped
        yield "loading", service.job or (server and server.loading)
        yield "healthy", not fault or (model and fault.model not in (None, model))
        new = server and not server.greeted and not self.start_unseen
        yield "grace", new and now < server.started + settings.grace
        yield "paused", now < self.paused_until
        yield "cooldown", now < self._cooldown_ends(self._futile_least)
        yield "budget", now < self._budget_returns()
        yield "gave up", now < self._last_resort(self._futile_least)
        yield "turn", self._in_turn(now) and now < max(fault.since, last) + settings.turn_wait

    def _in_turn(self, now):
        if self._world.probed.daemon in self.turns.values():
            return True
        server = self._service.server
        if not server or server.engine.stuck_at:
            return False
        return any(
            job.began and job.began < now - TURN_SEEN_S and self._shows(job)
            for job in server.engine.user_jobs
        )

    def _shows(self, job):
        service = self._service
        return service.counters or service.has_unit or (job.streams and service.front.shows_users)

    def _cooldown_ends(self, futile):
        if not self._attempts:
            return NEVER
        doubled_s = self._settings.cooldown * 2 ** min(max(futile - 1, 0), 20)
        return self._attempts[-1] + min(doubled_s, self._settings.restart_window)

    def _budget_returns(self):
        allowed = self._settings.max_restarts
        if len(self._attempts) < allowed:
            return NEVER
        return self._attempts[-allowed] + self._settings.restart_window

    def _last_resort(self, futile):
        if futile < self._settings.max_restarts:
            return NEVER
        return self._attempts[-1] + self._settings.restart_window

    # No outage lasts, and none goes untold.

    def audit(self):
        now, service = time.monotonic(), self._service
        if service.server:
            service.server.loaded()  # an idle model may have left, and its fault with it
        if any(other.referee.has_the_box(now) for other in self._others()):
            self._queued_at = now
        if self._world.scenario.mistake:
            self._audit_mistake(now)
            return
        if not service.fault or service.stopped or not self._world.probed.daemon:
            return
        visible = self._visible_since()
        if not self._open_alerts and now > visible + self._notice_s():
            self._fail("untold", f"for {now - service.fault.since:.0f}s nobody has heard about")
        holds = {
            "pause": self.paused_until,
            "cooldown": self._cooldown_ends(self._futile_most),
            "budget": self._budget_returns(),
            "giving up": self._last_resort(self._futile_most),
            "another restart": self._queued_at,
            "doubt": self._doubt_ends(visible),
        }
        if self._open_alerts:
            for hold in (hold for hold, until in holds.items() if now <= until):
                self._world.seen[f"held by {hold}"] += 1
            self._world.seen["held by a turn"] += self._in_turn(now)
        free = max(visible, *holds.values())
        if now > free + self._notice_s() + self._settings.turn_wait:
            self._fail("cure", f"for {now - free:.0f}s nothing has held a restart of")

    def _audit_mistake(self, now):
        since = max(self._started, self._world.probed.started) + self._settings.grace
        told = self._open_alerts or not self._world.probed.daemon
        if not told and now > since + self._probes_s():
            self._fail("untold", f"nobody has heard of the {self._world.scenario.mistake} of")

    def _doubt_ends(self, visible):
        """A silence that shows no signal may hide users, if any are or could be connected."""
        service = self._service
        if service.fault.kind not in SILENT or service.counters or self._cpu_known():
            return NEVER
        limit = visible + self._settings.busy_limit
        if service.server and not service.front.forwards:
            return min(limit, service.server.engine.connected_at())
        return limit

    def _cpu_known(self):
        """Whether this probed has had the chance to see the unit's CPU time move with a probe."""
        service, greetings = self._service, self._greetings[self._world.probed.started]
        return service.has_unit and greetings > CPU_KNOWN_AFTER * len(service.targets)

    def has_the_box(self, now):
        """Whether probed may still be waiting to see how its last restart turns out."""
        if not self._futile_most:
            return False
        fault, settings = self._service.fault, self._settings
        if fault and fault.since < self._attempts[-1]:
            return now < max(self._visible_since(), self._attempts[-1]) + self._notice_s()
        return now < self._service.ready + settings.interval or bool(self._service.job)

    def _visible_since(self):
        """Since when probed has been running, out of grace, and able to get a probe in."""
        service, server = self._service, self._service.server
        running_since = max(self._world.probed.started, self._renamed_at)
        starts = [self._started] if service.has_unit else [self._started, running_since]
        if not service.has_unit or service.kind.on_demand:
            starts = [start + self._settings.interval for start in starts]  # seen only by a probe
        if service.fault.kind == "dead" and not service.has_unit:
            starts.append(service.fault.since + self._settings.interval)  # it is said to run
        if server and server.on_demand:
            starts += [ready + self._settings.interval for ready in server.loaded().values()]
        grace_s = self._settings.grace * (3 if service.fault.kind == "spin" else 1)
        moments = [service.fault.since, running_since, max(starts) + grace_s, *self._attempts[-1:]]
        if server:
            moments += [server.ready + self._settings.grace, server.engine.crowded_at()]
        return max(moments)

    def _probes_s(self):
        settings, service = self._settings, self._service
        models = len(service.server.loaded()) if service.server else 1
        probe_s = settings.timeout * max(models, 1)
        confirm_s = settings.failure_threshold * (probe_s + settings.retry_interval)
        return 2 * settings.interval + confirm_s + SLACK_S

    def _notice_s(self):
        settings, service, kind = self._settings, self._service, self._service.fault.kind
        notice_s = self._probes_s()
        if kind == "flaky":
            notice_s += (2 * settings.flaky_threshold + 1) * settings.interval
        if kind == "spin" and service.has_unit and not service.counters:
            notice_s += settings.busy_limit + settings.interval
        elif kind == "spin" or (kind in {"hang", "wedged"} and not self._cpu_known()):
            notice_s += settings.turn_wait
        if service.kind.on_demand:
            notice_s += settings.turn_wait  # for a lull
        return notice_s

    def _others(self):
        return [other for other in self._world.services.values() if other is not self._service]

    def _fail(self, rule, what):
        service = self._service
        fault = service.fault.kind if service.fault else "no fault"
        self._world.fail(Violation(rule, f"{what} {service.name} ({fault})"))
