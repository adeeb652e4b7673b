"""Judges probed as a user would: by what is true of a server, and by the alerts that arrive.

It reads the config and what `probed drill` prints, and nothing else of the daemon.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from tests.simulation.pacing import NEVER, Pacing
from tests.simulation.scenario import LONG_GARBAGE, MINUTE, SHORT_S, WRONG

SLACK_S = 2 * MINUTE  # for a step of the clock to be noticed, and for the last look at a unit
TURN_SEEN_S = 5  # a reply that began later than this before a restart may have been missed
INDISTINCT_TURNS_S = 30
USES_PER_PROBE = 10
QUEUE_WAIT_S = 2 * SHORT_S  # behind requests that overlap
CPU_KNOWN_AFTER = 20  # good probes
ATTEMPTS_TO_CURE = 2  # an unload, and then a restart
OUTAGE_ALERTS = {"unhealthy", "restarted", "held", "gave_up", "starved"}
MAY_PRESS, PRESSES = 0.7, 0.85  # shares of a memory limit that a leak has taken
SILENT = {"hang", "spin"}


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


@dataclass
class AskedDrill:
    watch: Callable  # gives its status as the operator sees it, unless that probed has crashed
    began: float
    invocation: int  # of the server, when it was asked for
    called_off: bool = False
    restarted: bool = False


class Referee:
    """Of one service."""

    def __init__(self, service):
        self._service, self._world, self._settings = service, service.world, service.settings
        self.paused_until = NEVER
        self.turns = {}  # those that are declared, each with the daemon that was told, and when
        self._attempts = []
        self._started = self._queued_at = self._turn_at = NEVER
        self.open_alerts = {}  # when each came, by target and kind
        self._misanswered = None  # when probed first was, by this fault since the last attempt
        self._uses = []  # of the broken model, as far apart as probed can count them
        self.pacing = Pacing(service.settings)
        self._unconfirmed = False  # probed may have yet to see the good reply that proves a cure
        self._seemed_cured = False  # a good greeting has followed the last attempt
        self._failed_models, self._owed = [], Counter()
        self._failed_model = None
        self.start_unseen = False  # it may have fallen between two probes
        self._renamed_at = self._disturbed_at = self._leak_may_wait_at = NEVER
        self._greetings = Counter()  # good ones, by when the probed that got them started
        self._passes = Counter()  # the same, by model
        self._recurrence_told = False
        self._drill = None
        self._drill_unconfirmed = False  # no good reply has followed a drill's restart

    # What happens in the world.

    def started(self):
        self._started, self.start_unseen = time.monotonic(), False
        self.pacing.disturbed()
        if self._service.kind.on_demand and not self._service.fault:
            self.pacing.seems_cured()  # with no model loaded, no greeting need follow

    def stopped(self):
        self._disturbed_at = time.monotonic()
        self.pacing.helps &= not self._unconfirmed
        self.pacing.new_trouble()
        self.pacing.disturbed()

    def resumed(self):
        self.paused_until = time.monotonic()
        self.pacing.forgive()

    def struck(self):
        self._disturbed_at = time.monotonic()
        self._failed_models = list(self._service.server.loaded())
        if self._service.kind.on_demand and self._service.fault.model != self._failed_model:
            self.pacing.new_trouble()
        self._failed_model = self._service.fault.model or object()
        self._misanswered, self._uses = None, []
        self.pacing.disturbed()

    def blipped(self):
        self.pacing.disturbed()

    def misanswered(self):
        self._misanswered = self._misanswered or time.monotonic()

    def used(self, model):
        now, fault = time.monotonic(), self._service.fault
        apart = not self._uses or now > self._uses[-1] + self._settings.interval / USES_PER_PROBE
        if fault and fault.model == model and apart:
            self._uses.append(now)

    def renamed(self, old):
        self._renamed_at = time.monotonic()
        self.open_alerts = {key: at for key, at in self.open_alerts.items() if key[0] != old}

    def greeted(self, model):
        self._drill_unconfirmed, self._seemed_cured = False, True
        self.pacing.seems_cured()
        self._greetings[self._world.probed.started] += 1
        self._passes[model] += 1
        self._owed -= Counter([model])
        if not self._owed and not self._service.fault:
            self._unconfirmed = False
            self.pacing.seen_sound(self._world.probed.started)

    def alerted(self, alert):
        target, fault = alert["target"], self._service.fault
        told_at = self.open_alerts.get((target, "unhealthy"), NEVER)
        lasts = fault and fault.kind in WRONG and fault.since < told_at
        if lasts and fault.kind == "flaky":  # a good reply is all that a new probed knows of it
            lasts = self._world.probed.started < told_at
        if alert["kind"] == "recovered" and "unhealthy" in alert["resolves"] and lasts:
            self.fail("false cure", "users still get wrong answers from")
        if alert["kind"] == "unhealthy" and self._never_worked:
            self.fail("never passed", "probed calls it an outage of")
        if alert["kind"] == "never_passed" and self._disturbed_at == NEVER:
            self.fail("healthy", "probed doubts the sound chat model of")
        if alert["kind"] == "unhealthy" and fault:  # a drill sends one too
            self.pacing.relapse_told()
        if alert["kind"] == "recurring":
            self._recurrence_told = True
            if not self.pacing.recur(self._attempts):
                self.fail("recurring", "probed says that faults keep coming back to")
        for kind in alert["resolves"]:
            self.open_alerts.pop((target, kind), None)
        self.open_alerts[target, alert["kind"]] = time.monotonic()

    def passes(self, fault):
        """How many good greetings the model with this fault has ever given."""
        return self._passes[fault.model] if fault.model else self._passes.total()

    @property
    def _never_worked(self):
        """A sound completion model would answer just so, and so it gets no restart."""
        fault = self._service.fault
        if fault and fault.kind == LONG_GARBAGE:  # or a model whose context is that short
            return not self._service.probe_referee.long_passes
        return fault and fault.kind == "garbage" and not fault.certain and not self.passes(fault)

    @property
    def _told(self):
        kinds = {"misconfigured"} if self._world.scenario.mistake else OUTAGE_ALERTS
        kinds = {"never_passed", "deep"} if self._never_worked else kinds
        return any(kind in kinds for _, kind in self.open_alerts)

    # No harm.

    def attempt(self, model=None):
        """probed restarts the server, or unloads one model. Returns whether it may."""
        now, fault = time.monotonic(), self._service.fault
        seen_sound = self._greetings[self._world.probed.started] >= len(self._service.targets)
        if self._seemed_cured and not seen_sound:  # for all this probed knows, that cure had held
            self.pacing.new_trouble()
        self._seemed_cured = False
        for rule, broken in self.rules(now, model):
            if broken:
                self.fail(rule, f"probed {f'unloads {model} of' if model else 'restarts'}")
                return False
        self._attempts.append(now)
        self._misanswered = None
        self._unconfirmed = True
        self.pacing.attempted(helps=now >= fault.incurable_until)
        self._owed |= dict.fromkeys(self._failed_models, 2 * len(self._service.targets))
        fault.survived += now >= fault.incurable_until
        if fault.survived > ATTEMPTS_TO_CURE:
            self.fail("cure", "one attempt after another fails to cure")
        return True

    def leak_restart(self):
        """Returns whether probed may make it."""
        now = time.monotonic()
        rules = {
            "healthy": self._service.memory_share < MAY_PRESS,
            "paused": now < self.paused_until,
            "turn": self.declared_by(now) or self.served_since(now, now),
        }
        for rule in (rule for rule, broken in rules.items() if broken):
            self.fail(rule, "for its memory, probed restarts")
            return False
        self._attempts.append(now)
        return True

    def other_attempt(self, rules, what):
        for rule in (rule for rule, broken in rules.items() if broken):
            self.fail(rule, what)
            return False
        self._attempts.append(time.monotonic())
        self._misanswered, self._unconfirmed = None, True
        self.pacing.attempted_otherwise()
        return True

    def rules(self, now, model):
        service, settings = self._service, self._settings
        server, fault = service.server, service.fault
        last = self._attempts[-1] if self._attempts else NEVER
        yield "stopped", service.stopped
        yield "loading", service.job or (server and server.loading)
        yield "healthy", not fault or (model and fault.model not in (None, model))
        yield "never passed", self._never_worked
        new = server and not server.greeted and not self.start_unseen
        garbled = server and server.garbled >= settings.failure_threshold
        yield "grace", new and not garbled and now < server.started + settings.grace
        yield "paused", now < self.paused_until
        yield "futile", service.gpu_referee.is_futile(now)
        yield "cooldown", now < self.pacing.least.cooldown_ends()
        yield "budget", now < self.pacing.least.budget_returns()
        yield "gave up", now < self.pacing.least.last_resort()
        due = self._misanswered or max(fault.since, last)  # at the earliest
        yield "turn", now < due + settings.turn_wait and self._in_turn(now, due)

    def _in_turn(self, now, due):
        """Whether a turn that probed can see has been under way since `due`."""
        if self.declared_by(due):
            return True
        if self._cuts_turns_short() and now >= due + INDISTINCT_TURNS_S:
            return False
        return self.served_since(due, now)

    def served_since(self, due, now):
        server = self._service.server
        if not server or server.engine.stuck_at:
            return False
        return any(
            job.began and job.began < min(due, now - TURN_SEEN_S) and self._shows(job)
            for job in server.engine.user_jobs
        )

    def declared_by(self, due):
        daemon = self._world.probed.daemon
        return any(told is daemon and at < due for told, at in self.turns.values())

    def _cuts_turns_short(self):
        return not self._service.front.shows_users and self._service.fault.kind == "garbage"

    def _may_wait_for_turn(self, due):
        service = self._service
        jobs = service.server.engine.user_jobs if service.server else []
        seen = any(job.arrived < due or not service.front.shows_users for job in jobs)
        return self.declared_by(due) or (seen and not self._cuts_turns_short())

    def _shows(self, job):
        service = self._service
        return service.counters or service.has_unit or (job.streams and service.front.shows_users)

    # A drill restarts a sound server once, cuts nobody off, and reports what happened. Its restart
    # is not among `_attempts`, so a probed that charges it to the budget is late with a cure.

    def drill_began(self, watch):
        self._drill = AskedDrill(watch, time.monotonic(), self._service.invocation)

    def drill_called_off(self):
        self._drill.called_off = True

    def is_drill(self):
        """Whether probed tells the operator that the restart it now makes is the drill's."""
        status = self._drill and not self._drill.restarted and self._drill.watch()
        return bool(status and status.incident)

    def drill_restart(self):
        """Returns whether probed may make it."""
        now, service, drill = time.monotonic(), self._service, self._drill
        rules = {
            "stopped": service.stopped or service.exited,
            "loading": service.job or (service.server and service.server.loading),
            "paused": now < self.paused_until,
            "turn": self.declared_by(now) or self.served_since(drill.began, now),
            "drill": drill.called_off,
        }
        for rule in (rule for rule, broken in rules.items() if broken):
            self.fail(rule, "a drill restarts")
            return False
        drill.restarted = self._drill_unconfirmed = True
        return True

    def drill_ended(self, status):
        """`status` is its last, or False if probed crashed meanwhile."""
        service, drill, self._drill = self._service, self._drill, None
        if not status:
            return
        passed = {step.name for step in status.steps if step.ok}
        service.note(
            "drill passed" if "reply" in passed else "drill failed", status.steps[-1].detail
        )
        if "restart" in passed and not drill.restarted:
            self.fail("drill", "a drill claims a restart that never came to")
        if "reply" in passed and self._drill_unconfirmed:
            self.fail("drill", "a drill passes without a good reply from")
        if not drill.restarted and not drill.called_off and self._undisturbed_since(drill):
            self.fail("drill", "nothing holds a drill, yet it does not restart")

    def _undisturbed_since(self, drill):
        service = self._service
        if not service.calm or service.invocation != drill.invocation or self.turns:
            return False
        if not service.server.loaded():
            return False  # no reply could confirm the restart
        used_at = service.server.engine.connected_at()
        held_at = max(used_at, self.paused_until, self._queued_at, self._disturbed_at)
        held_at = max(held_at, service.gpu_referee.held_until)
        return max(held_at, service.disturbed_at) < drill.began - SLACK_S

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
        self._audit_memory(now)
        if self.pacing.recur(self.pacing.held) and not self._recurrence_told:
            self.fail("untold", "nobody has heard that one cure after another is needed by")
        if not service.fault or service.stopped or not self._world.probed.daemon:
            return
        if not self._told and now > self._alert_due():
            self.fail("untold", f"for {now - service.fault.since:.0f}s nobody has heard about")
        if not self._never_worked:
            self._audit_cure(now)

    def _alert_due(self):
        service, settings = self._service, self._settings
        since = self._visible_since(in_grace=service.fault.kind in WRONG)
        crowds_end = since + self._probes() * settings.busy_limit  # or it warns `starved`
        return self._noticed_by(max(since, min(self._blocked_at(), crowds_end)))

    def _audit_cure(self, now):
        settings = self._settings
        visible = max(self._visible_since(), self._blocked_at())
        holds = {
            "pause": self.paused_until,
            "cooldown": self.pacing.most.cooldown_ends(),
            "budget": self.pacing.most.budget_returns(),
            "giving up": self.pacing.most.last_resort(),
            "another restart": self._queued_at,
            "its GPU": self._service.gpu_referee.held_until,
            "precondition": self._precondition_met_at(visible),
        }
        if self._told:
            for hold in (hold for hold, until in holds.items() if now <= until):
                self._world.seen[f"held by {hold}"] += 1
            self._world.seen["held by a turn"] += self._in_turn(now, now)
        free = max(visible, *holds.values())
        due = self._noticed_by(free)  # at the latest
        if self._may_wait_for_turn(due):
            self._turn_at = now
        turns_end = max(due, self._turn_at) + self._probe_s() + SLACK_S
        if now > min(turns_end, due + settings.turn_wait):
            self.fail("cure", f"for {now - free:.0f}s nothing has held a restart of")

    def decided_by(self, since):
        """When probed must have chosen its next step, though the budget or the cooldown hold."""
        visible = max(self._visible_since(), self._blocked_at())
        holds = self.paused_until, self._queued_at, self._precondition_met_at(visible)
        due = self._noticed_by(max(since, visible, *holds))
        return inf if self._never_worked else due + self._settings.turn_wait

    def _audit_memory(self, now):
        service = self._service
        if service.memory_share < PRESSES or not service.calm or not self._world.probed.daemon:
            self._leak_may_wait_at = now
            return
        free = max(self._leak_may_wait_at, service.server.engine.connected_at(), self.paused_until)
        if now > free + self._settings.interval + SLACK_S:
            self.fail("cure", "a leak is pressing and nobody uses it, yet nothing restarts")

    def _audit_mistake(self, now):
        since = max(self._started, self._world.probed.started) + self._settings.grace
        told = self._told or not self._world.probed.daemon
        if not told and now > since + self._probes_s():
            self.fail("untold", f"nobody has heard of the {self._world.scenario.mistake} of")

    def _precondition_met_at(self, visible):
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
        if not (self._unconfirmed or self._drill_unconfirmed):
            return False
        fault, settings = self._service.fault, self._settings
        if fault and (self._drill_unconfirmed or fault.since < self._attempts[-1]):
            return now < self._noticed_by(max(self._visible_since(), self._blocked_at()))
        return now < self._service.ready + settings.interval or bool(self._service.job)

    def _running_since(self):
        return max(self._world.probed.started, self._renamed_at)

    def _visible_since(self, *, in_grace=False):
        """Since when probed runs and the server is up. Unless `in_grace`, grace is over too."""
        service, server, settings = self._service, self._service.server, self._settings
        fault = service.fault
        moments = [fault.since, self._running_since(), *self._attempts[-1:]]
        moments += [server.ready] if server else []
        if in_grace or fault.kind in {"garbage", LONG_GARBAGE}:  # which waiting does not mend
            return max(moments)
        starts = [self._started] if service.has_unit else [self._started, self._running_since()]
        if not service.has_unit or service.kind.on_demand:
            starts = [start + settings.interval for start in starts]  # seen only by a probe
        if fault.kind in {"dead", "bare 503"} and not service.has_unit:
            starts.append(fault.since + settings.interval)  # it is said to run
        if server and fault.kind not in WRONG:  # a model's load excuses only not answering
            starts.append(server.ready)
            if server.on_demand:
                starts += [ready + settings.interval for ready in server.loaded().values()]
        return max(*moments, max(starts) + settings.grace * (3 if fault.kind == "spin" else 1))

    def _blocked_at(self):
        """When users last kept a probe out. A proxy's time-out takes its place in the queue."""
        service = self._service
        if not service.server:
            return NEVER
        engine = service.server.engine
        if service.fault.kind == "bare 503":  # while others are served, it may mean a full queue
            return engine.connected_at()
        unseen = service.front.forwards and not (service.counters or service.has_unit)
        return engine.crowded_at() if service.front.times_out or unseen else engine.blocked_at()

    def _probes(self):
        """How many it takes to be sure of the fault."""
        settings, kind = self._settings, self._service.fault.kind
        if kind == "flaky":
            return 2 * settings.flaky_threshold + 1
        return settings.failure_threshold * (2 if kind == "mixed" else 1)

    def _probe_s(self):
        settings, server = self._settings, self._service.server
        models = len(server.loaded()) if server else 1
        return settings.timeout * max(models, 1) + settings.retry_interval

    def _probes_s(self):
        settings = self._settings
        return 2 * settings.interval + settings.failure_threshold * self._probe_s() + SLACK_S

    def _noticed_by(self, since):
        settings, service, kind = self._settings, self._service, self._service.fault.kind
        notice_s = self._probes_s()
        if kind == "flaky":
            notice_s += self._probes() * settings.interval
        if kind == LONG_GARBAGE:
            notice_s += settings.deep_interval
        if kind == "mixed":
            notice_s += settings.failure_threshold * self._probe_s()
        if kind == "spin" and service.has_unit and not service.counters:
            notice_s += self._spin_excused_s(since) + settings.interval
        elif kind == "spin" or (kind in {"hang", "wedged"} and not self._cpu_known()):
            notice_s += settings.turn_wait
        if service.server and service.server.engine.crowded_at() > since:
            notice_s += self._probes() * QUEUE_WAIT_S
        if service.kind.on_demand:
            uses = [at for at in self._uses if at > since + settings.interval]
            since = min([since + settings.max_verdict_age, *uses[USES_PER_PROBE - 1 :]])
        return since + notice_s

    def _spin_excused_s(self, since):
        """Work excuses silence only while somebody is served, or may be without probed seeing."""
        settings, service = self._settings, self._service
        if service.front.forwards or not service.server:
            return settings.busy_limit
        waited_s = max(service.server.engine.connected_at() - since, 0)
        return min(waited_s + settings.turn_wait, settings.busy_limit)

    def _others(self):
        return [other for other in self._world.services.values() if other is not self._service]

    def fail(self, rule, what):
        service = self._service
        fault = service.fault.kind if service.fault else "no fault"
        self._world.fail(Violation(rule, f"{what} {service.name} ({fault})"))
