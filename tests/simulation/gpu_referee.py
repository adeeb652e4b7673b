"""Judges what probed says and does about GPUs, by what is true of them."""

import time
from collections import Counter

from tests.simulation.pacing import NEVER
from tests.simulation.referee import SLACK_S, Violation

READ_WITHIN_S = 50  # the longest pause between two readings, and a wedged driver's deadline
GREETINGS_TO_KNOW = 3  # of each target; by then, probed has stored which GPU the server uses
PROBED_WITHIN = 3  # intervals, of which users may have spared it one probe
ONLY_FOR_RESTARTS = {"cooldown", "budget", "gave up", "futile"}  # rules


class DriverReferee:
    """Of the machine."""

    def __init__(self, world, driver):
        self._world, self._driver = world, driver
        self._told = ""  # by every alert `gpu` since the last all-clear
        self._escalations = {}  # the jobs that are under way, each with when its probed started
        self._escalated_at = NEVER

    @property
    def read_by(self):
        """When probed has had the time to read the present trouble."""
        could = time.monotonic() if self._escalations else self._escalated_at
        return max(self._driver.trouble.since, self._world.probed.started, could) + READ_WITHIN_S

    def alerted(self, alert):
        if "gpu" in alert["resolves"]:
            self._told = ""
        if alert["kind"] != "gpu":
            return
        self._told += str(alert)
        driver, lately = self._driver, time.monotonic() - SLACK_S
        left_unsent = driver.faulty_at > NEVER and self._world.probed.started > lately
        if not (self._shown or driver.faulty_at > lately or left_unsent):
            self._fail("sound GPU", "probed raises an alarm about sound GPUs")

    def escalating(self, job):
        self._escalations[job] = self._world.probed.started
        job.add_done_callback(self._escalated)
        self.check_released()

    def check_released(self):
        """This binds the probed that began the escalation, and none that starts in its midst."""
        if self._driver.open_by in self._escalations.values():
            self._fail("GPU held", "probed has the GPUs open during its escalation")

    def audit(self):
        untold = self._shown and self._shown.detail not in self._told
        if untold and self._world.probed.daemon and time.monotonic() > self.read_by:
            self._fail("GPU untold", f"nobody has heard that {self._shown.detail}")

    @property
    def _shown(self):
        return self._driver.trouble and self._driver.trouble.shown

    def _escalated(self, job):
        del self._escalations[job]
        self._escalated_at = time.monotonic()

    def _fail(self, rule, detail):
        self._world.fail(Violation(rule, detail))


class GpuReferee:
    """Of one service, which may have no card."""

    def __init__(self, service):
        self._service, self._card, self._settings = service, service.card, service.settings
        self._world, self._driver = service.world, service.world.driver
        self._needed_more_at = self._probe_excused_at = NEVER
        self._run, self._seen_on_card = None, Counter()  # greetings in that run, by target
        self._escalated = False

    @property
    def held_until(self):
        """Till when probed may take it that no restart helps."""
        if self._card and self._card.needs_more:
            self._needed_more_at = time.monotonic()
        return self._needed_more_at + SLACK_S

    def greeted(self, target):
        self._probe_excused_at = time.monotonic()
        if self._run != self._service.invocation:  # for all probed knows, it does without a GPU
            self._run, self._seen_on_card = self._service.invocation, Counter()
        if self._world.probed.started + READ_WITHIN_S < time.monotonic():
            self._seen_on_card[target] += self._card in self._driver.listed

    def is_futile(self, now):
        """Whether probed can know that restarting the broken server will not do."""
        if not self._knowably_needs_more:
            return False
        fault = self._service.fault
        return now > self._acted_on_by(came_first=fault.since >= self._card.trouble.since)

    def escalation(self):
        """Returns whether probed may start it."""
        self._escalated = True
        now, referee = time.monotonic(), self._service.referee
        for rule, broken in referee.rules(now, None):
            if broken and rule not in ONLY_FOR_RESTARTS:
                referee.fail(rule, "probed escalates for")
                return False
        restarts_left = referee.pacing.most.in_a_row < self._settings.max_restarts
        early = restarts_left and now >= self.held_until
        return referee.other_attempt({"escalation": early}, "too early, probed escalates for")

    def fallback_restart(self):
        """Returns whether probed may make it."""
        now, card, referee = time.monotonic(), self._card, self._service.referee
        card.fallback_restarts += 1
        rules = {
            "stopped": self._service.stopped,
            "loading": not self._service.up,
            "paused": now < referee.paused_until,
            "turn": referee.declared_by(now) or referee.served_since(now, now),
            "one restart": card.fallback_restarts > 1,
            "no GPU to return to": card.unavailable and now > self._acted_on_by(came_first=False),
        }
        return referee.other_attempt(rules, "for its GPU, probed restarts")

    def audit(self):
        now, service = time.monotonic(), self._service
        if not (self._card and self._world.probed.daemon):
            return
        self._audit_probes(now)
        if self._knowably_needs_more and service.fault and not service.stopped:
            self._audit_next_step(now)

    def _audit_next_step(self, now):
        referee = self._service.referee
        if now <= referee.decided_by(self._driver.referee.read_by):
            return
        if self._settings.escalate_unit and not self._escalated:
            referee.fail("next step", "a restart cannot help, yet nothing escalates for")
        elif not any(kind == "gave_up" for _, kind in referee.open_alerts):
            referee.fail("next step", "a restart cannot help, yet probed has not given up on")

    def _audit_probes(self, now):
        """The other referee sees to it that a wedged driver delays no alert or restart."""
        service, trouble = self._service, self._card.trouble
        wedged = trouble and trouble.kind in {"wedged", "endless reading"}
        if not (wedged and service.calm) or service.kind.on_demand or service.front.on_demand:
            self._probe_excused_at = now
            return
        used_at, started = service.server.engine.connected_at(), self._world.probed.started
        since = max(self._probe_excused_at, used_at, started, service.referee.paused_until)
        if now > since + PROBED_WITHIN * self._settings.interval + SLACK_S:
            service.referee.fail("delay", "while the driver is wedged, no probe reaches")

    @property
    def _knowably_needs_more(self):
        seen = (self._seen_on_card[target.name] for target in self._service.targets)
        return self._card and self._card.needs_more and min(seen) >= GREETINGS_TO_KNOW

    def _acted_on_by(self, *, came_first):
        """A restart that was due before the trouble came may go by the round before."""
        round_s = 0 if came_first else self._settings.interval + self._settings.timeout
        return self._driver.referee.read_by + round_s
