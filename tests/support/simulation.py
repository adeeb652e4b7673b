"""A box on a simulated clock, driving the real state machine and the real ledger.

`Service` is the truth about a unit. `SimulatedDaemon` sees only what probed would, and `Referee`
judges each restart against the truth, with rules written apart from the state machine's.
"""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass
from random import Random

from probed import recovery
from probed.model import Cause, Outcome, Phase, UnitStatus
from probed.recovery import Policy, Unit, describe
from probed.recovery.events import Acted, Check, Checked, Joined, Probed, Record, Recover, UnitSeen
from probed.recovery.state import Reading, Signs
from probed.recovery.view import next_probe_s
from probed.store.ledger import Clock, Entry, Ledger

MINUTE, HOUR, DAY = 60, 3600, 86400
TIMEOUT_S = 30
STOP_MAX_S = 90
CRASH_EVERY_S = 40


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


def random_policy(rng):
    threshold = rng.choice([2, 3, 4])
    return Policy(
        interval_s=rng.choice([5, 10]) * MINUTE,
        retry_interval_s=rng.choice([20, 45]),
        failure_threshold=threshold,
        flaky_threshold=threshold + 2,
        grace_s=rng.choice([5, 10]) * MINUTE,
        cooldown_s=rng.choice([2, 15]) * MINUTE,
        max_restarts=rng.choice([2, 3]),
        restart_window_s=rng.choice([1, 3]) * HOUR,
        turn_wait_s=rng.choice([5, 10]) * MINUTE,
        busy_limit_s=30 * MINUTE,
    )


@dataclass
class Service:
    """Faults: garbage, flaky (every other reply), hang, spin, dead, crash_loop."""

    counters: bool  # whether its engine has any
    invocation: int = 1
    started: float = 0
    ready: float = 0
    auto_restarts: int = 0
    stopped: bool = False
    fault: str | None = None
    fault_since: float = 0
    incurable_until: float = 0
    turn_until: float = 0
    turn_blocks: bool = False  # it holds the only slot
    blip: bool = False  # the next probe fails, once

    def start(self, now, load_s):
        self.invocation += 1
        self.started, self.ready, self.stopped, self.turn_until = now, now + load_s, False, 0
        self.auto_restarts = 0
        if now >= self.incurable_until:
            self.fault = None

    def status(self):
        phase = Phase.CRASHED if self.fault == "dead" else Phase.RUNNING
        return UnitStatus(
            phase=Phase.STOPPED if self.stopped else phase,
            invocation=str(self.invocation),
            started=self.started,
            auto_restarts=self.auto_restarts,
        )

    def answer(self, now, probe_number):
        if self.stopped or self.fault in {"dead", "crash_loop"}:
            return Reading(cause=Cause.REFUSED)
        if now < self.ready:
            return Reading(cause=Cause.LOADING, signs=Signs.INDIRECT)
        if self.fault in {"hang", "spin"}:
            spins = self.fault == "spin" and not self.counters
            return Reading(cause=Cause.TIMEOUT, signs=Signs.INDIRECT if spins else Signs.STILL)
        if now < self.turn_until and self.turn_blocks:
            signs = Signs.COUNTERS if self.counters else Signs.INDIRECT
            return Reading(cause=Cause.TIMEOUT, signs=signs)
        if self.fault == "garbage" or (self.fault == "flaky" and probe_number % 2):
            return Reading(cause=Cause.LOOP)
        blip, self.blip = self.blip, False
        return Reading(cause=Cause.RESET) if blip else Reading()


class Referee:
    def __init__(self, policy, service):
        self.policy, self.service = policy, service
        self.restarts = []
        self.futile = 0
        self.culprit = None
        self.answered = set()  # the targets that have had an `ok` from this process
        self.waiting_since = 0  # when probed could last begin to work on the fault

    def restart(self, now, target):
        policy, service = self.policy, self.service
        gap = now - self.restarts[-1] if self.restarts else float("inf")
        loading = target not in self.answered and service.fault not in {"dead", "crash_loop"}
        rules = {
            "stopped": service.stopped,
            "grace": loading and now < service.started + policy.grace_s,
            "healthy": service.fault is None,
            "cooldown": gap < self._cooldown_s(),
            "budget": len(self._spent(now)) >= policy.max_restarts,
            "gave up": self.futile >= policy.max_restarts and gap < policy.restart_window_s,
            "turn": now < service.turn_until and now < service.fault_since + policy.turn_wait_s,
        }
        for rule, broken in rules.items():
            if broken:
                raise Violation(rule, f"restart at {now:.0f} after {self.restarts[-3:]}: {service}")
        self.restarts.append(now)
        self.futile += 1
        self.culprit = target

    def good_reply(self, target):
        self.answered.add(target)
        if target == self.culprit:
            self.futile = 0

    def check_progress(self, now):
        service = self.service
        if service.fault and not service.stopped and now > self.deadline():
            raise Violation(
                "cure", f"no restart by {now:.0f} after {self.restarts[-3:]}: {service}"
            )

    def deadline(self):
        """The stated time: once nothing holds a restart, to detect and to wait for a turn."""
        policy, service = self.policy, self.service
        free = [self.waiting_since, service.fault_since, service.ready + policy.grace_s]
        if service.turn_blocks:
            free.append(service.turn_until)  # no probe is served before that
        if self.restarts:
            free.append(self.restarts[-1] + self._cooldown_s())
            if self.futile >= policy.max_restarts:
                free.append(self.restarts[-1] + policy.restart_window_s)
        if len(self.restarts) >= policy.max_restarts:
            free.append(self.restarts[-policy.max_restarts] + policy.restart_window_s)
        detect_s = policy.interval_s + policy.failure_threshold * (
            TIMEOUT_S + policy.retry_interval_s
        )
        if service.fault == "flaky":
            detect_s = 2 * (policy.flaky_threshold + 1) * policy.interval_s
        if service.fault == "spin" and not service.counters:
            detect_s += policy.busy_limit_s + policy.interval_s + TIMEOUT_S
        return max(free) + detect_s + policy.turn_wait_s + policy.interval_s

    def _cooldown_s(self):
        doubled = self.policy.cooldown_s * 2 ** min(max(self.futile - 1, 0), 20)
        return min(doubled, self.policy.restart_window_s)

    def _spent(self, now):
        return [at for at in self.restarts[-10:] if now - at < self.policy.restart_window_s]


class SimulatedDaemon:
    """One life of probed. Its processes are generators that yield the seconds to sleep."""

    def __init__(self, box):
        self.box = box
        self.alive = True
        self.working = False
        self.ledger = Ledger(Clock("boot", lambda: box.now, lambda: box.now + box.wall_offset))
        self.ledger.merge(map(Entry.from_text, box.disk.values()))
        self.unit = Unit(key="unit", name="unit", attempts=tuple(self.ledger.attempts("unit")))
        for target in box.targets:
            self.apply(Joined(target, box.policy))
        self.observe()
        for target in box.targets:
            box.spawn(self.watch(target), self)

    def apply(self, event):
        self.unit, actions = recovery.step(self.unit, event, self.box.now)
        for action in actions:
            if isinstance(action, Record | Recover):
                for id, entry in self.ledger.record(action.attempt).items():
                    self.box.disk[id] = entry.to_text()
            if isinstance(action, Record) and action.detail:
                self.box.seen[f"attempt {action.attempt.outcome}"] += 1
                self.box.referee.futile -= action.attempt.outcome is Outcome.STOPPED
        return [action for action in actions if not isinstance(action, Record)]

    def observe(self):
        if (status := self.box.service.status()) != self.unit.status:
            self.apply(UnitSeen(status))

    def watch(self, target):
        box, service = self.box, self.box.service
        for number in itertools.count():
            while self.working:
                yield 5
            self.observe()
            epoch, invocation = self.unit.epoch, service.invocation
            reading = service.answer(box.now, number)
            yield TIMEOUT_S if reading.cause is Cause.TIMEOUT else 1
            if service.invocation != invocation:
                reading = Reading(cause=Cause.RESET)
            self.observe()
            if reading.cause is None and epoch == self.unit.epoch and not self.unit.acting:
                box.referee.good_reply(target)
            for check in self.apply(Probed(target, epoch, {"model": reading})):
                if not self.working:
                    yield from self.pursue(check)
            view = describe(self.unit, target, box.now)
            box.seen[view.state] += 1
            box.seen[view.held and view.held.hold] += 1
            yield next_probe_s(self.unit, target, view, box.now)

    def pursue(self, check: Check):
        box, service = self.box, self.box.service
        self.working = True
        yield 2
        self.observe()
        turn = "turn" if box.now < service.turn_until else None
        if self.apply(Checked(check.target, check.epoch, str(next(box.ids)), turn)):
            box.referee.restart(box.now, check.target)
            box.seen[f"restart of {service.fault}"] += 1
            stop_s = box.rng.uniform(1, STOP_MAX_S)
            box.spawn(box.restart_job(stop_s))
            if box.rng.random() < 0.1:
                box.spawn(box.crash_daemon(box.rng.uniform(0, 2 * stop_s)))
            yield stop_s + 0.1
            self.observe()
            self.apply(Acted(Outcome.STOPPED if service.stopped else Outcome.PENDING, "stopped"))
        self.working = False


class SimulatedBox:
    def __init__(self, seed):
        self.rng = rng = Random(seed)
        self.now = self.wall_offset = 0.0
        self.policy = random_policy(rng)
        self.targets = ["a", "b"][: rng.choice([1, 1, 2])]
        self.service = Service(counters=rng.random() < 0.5)
        self.referee = Referee(self.policy, self.service)
        self.disk = {}
        self.seen = Counter()
        self.ids = itertools.count()
        self._agenda = []
        self._restarting = False
        self.daemon = SimulatedDaemon(self)
        for process in (self._faults, self._users, self._operator, self._mishaps, self._audit):
            self.spawn(process())

    def run(self, days):
        while self._agenda[0][0] < days * DAY:
            self.now, _, process, owner = heapq.heappop(self._agenda)
            if (owner is None or owner.alive) and (sleep_s := next(process, None)) is not None:
                self.spawn(process, owner, sleep_s)
        return self.seen

    def spawn(self, process, owner=None, delay_s=0):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self.ids), process, owner))

    def restart_job(self, stop_s):
        self._restarting = True
        yield stop_s
        self._restarting = False
        if not self.service.stopped:
            self._start()

    def crash_daemon(self, after_s):
        yield after_s
        if self.daemon.alive:
            self.daemon.alive = False
            self.seen["daemon crash"] += 1
            yield STOP_MAX_S
            self.referee.waiting_since = self.now
            self.daemon = SimulatedDaemon(self)

    def _start(self):
        # A slow load outlasts grace, but shows progress.
        load_s = self.policy.grace_s * self.rng.choice([0.05, 0.2, 0.9, 2.5])
        self.service.start(self.now, load_s)
        self.referee.answered.clear()

    def _faults(self):
        service = self.service
        kinds = ["garbage", "garbage", "flaky", "hang", "spin", "dead", "crash_loop", "blip"]
        while True:
            yield self.rng.expovariate(1 / self.rng.choice([20 * MINUTE, 10 * HOUR]))
            if service.fault or service.stopped or self.now < service.ready:
                continue
            fault = self.rng.choice(kinds)
            if fault == "blip":
                service.blip = True
                yield 21 * (self.policy.interval_s + TIMEOUT_S)  # or it would be flaky indeed
                continue
            service.fault, service.fault_since = fault, self.now
            if fault != "flaky" and self.rng.random() < 0.2:
                service.incurable_until = self.now + self.rng.uniform(1, 8) * HOUR
            if fault in {"garbage", "flaky"} and self.rng.random() < 0.3:
                self._begin_turn(2 * HOUR, blocks=False)  # it streams garbage without end
            if fault in {"dead", "crash_loop", "hang", "spin"}:
                service.turn_until = 0
            if fault == "crash_loop":
                self.spawn(self._crashes())

    def _crashes(self):
        while self.service.fault == "crash_loop":
            if not (self.service.stopped or self._restarting):
                self.service.invocation += 1
                self.service.auto_restarts += 1
                self.service.started = self.now
            yield CRASH_EVERY_S

    def _users(self):
        while True:
            yield self.rng.expovariate(1 / (2 * HOUR))
            # Without counters, nothing tells a turn beyond busy_limit from a wedge that spins.
            longest_s = 2 * HOUR if self.service.counters else 0.8 * self.policy.busy_limit_s
            if self.service.fault is None and self.now > self.service.ready:
                self._begin_turn(self.rng.uniform(10, longest_s), blocks=self.rng.random() < 0.6)
                yield longest_s + 2 * self.policy.interval_s

    def _begin_turn(self, for_s, *, blocks):
        self.service.turn_until, self.service.turn_blocks = self.now + for_s, blocks

    def _operator(self):
        while True:
            yield self.rng.expovariate(1 / DAY)
            self.service.stopped = True
            yield self.rng.choice([STOP_MAX_S + 1, 3 * HOUR])
            self._start()

    def _mishaps(self):
        while True:
            yield self.rng.expovariate(1 / (8 * HOUR))
            self.wall_offset += self.rng.choice([-1, 1]) * self.rng.choice([HOUR, 30 * DAY])
            self.seen["clock step"] += 1
            if self.rng.random() < 0.5:
                yield from self.crash_daemon(0)

    def _audit(self):
        while True:
            yield 5 * MINUTE
            self.referee.check_progress(self.now)
