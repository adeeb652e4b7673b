"""Drives the recovery state machine event by event, on a clock that the test moves."""

from dataclasses import replace

from probed.activity.usage import Usage
from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Signs, Skip
from probed.model.units import Outcome, Phase, Policy, UnitStatus
from probed.recovery.events import (
    Acted,
    Check,
    Checked,
    Joined,
    Prepare,
    Prepared,
    Record,
    Recover,
    RoundEnded,
    UnitSeen,
)
from probed.recovery.machine import step
from probed.recovery.state import Unit
from probed.recovery.view import describe

POLICY = Policy(
    interval_s=30,
    retry_interval_s=5,
    failure_threshold=3,
    flaky_threshold=5,
    grace_s=600,
    cooldown_s=120,
    max_restarts=3,
    restart_window_s=3600,
    turn_wait_s=300,
    busy_limit_s=1800,
)
OK = ProbeResult()
GARBAGE = ProbeResult(cause=Cause.LOOP, detail="a loop")
ERROR = ProbeResult(cause=Cause.SERVER_ERROR, detail="HTTP 500")
REFUSED = ProbeResult(cause=Cause.REFUSED)
LOADING = ProbeResult(cause=Cause.LOADING)
ASLEEP = ProbeResult(skip=Skip.ASLEEP)


def silence(signs: Signs):
    return ProbeResult(cause=Cause.TIMEOUT, signs=signs)


class Machine:
    """A unit that has been up for long. Restarts that it asks for succeed at once."""

    def __init__(self, targets=("chat",), attempts=(), **policy):
        self.now = 100_000.0
        self.unit = Unit(key="key", name="llm.service", attempts=attempts)
        self.turn, self.queue = False, None
        self.acted = Acted()
        self.recoveries, self.ledger = [], {}
        self._starts = 0
        for target in targets:
            self.apply(Joined(target, replace(POLICY, **policy)))
        self.start(started=0)

    def apply(self, event):
        self.unit, actions = step(self.unit, event, self.now)
        for action in actions:
            if isinstance(action, Record | Recover):
                self.ledger[action.attempt.id] = action.attempt
        return actions

    def see(self, **changes):
        self.apply(UnitSeen(replace(self.unit.status, **changes)))

    def start(self, started=None, **status):
        self._starts += 1
        started = self.now if started is None else started
        new = UnitStatus(phase=Phase.RUNNING, invocation=str(self._starts), started=started)
        self.apply(UnitSeen(replace(new, **status)))

    def probe(self, *results, target="chat", after=0, **round):
        """Each of `results` is one probe: a ProbeResult, or a ProbeResult for each model."""
        for result in results:
            self.now += after
            by_model = result if isinstance(result, dict) else {"model": result}
            for action in self.apply(RoundEnded(target, self.unit.epoch, by_model, **round)):
                if isinstance(action, Check):
                    self._check(action)
        return self.view(target)

    def view(self, target="chat"):
        return describe(self.unit, target, self.now)

    @property
    def restarts(self):
        return len(self.recoveries)

    @property
    def outcomes(self):
        return [attempt.outcome for attempt in self.ledger.values()]

    @property
    def usage(self):
        return {"chat": Usage(leased_at=0)} if self.turn else {}

    def _check(self, check):
        if self.apply(Checked(check, self.queue, self.usage)) != [Prepare(check)]:
            return
        for action in self.apply(Prepared(check, self.queue, self.usage, str(len(self.ledger)))):
            self.recoveries.append(action)
            if self.acted.outcome is Outcome.PENDING and action.attempt.method == "restart":
                self.start()
            self.apply(self.acted)
