"""Turns each transition of a unit into log lines, alerts, counts and history."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from probed.daemon.proxy_watch import ProxyWatch
from probed.daemon.report import log as lines
from probed.daemon.report.history import History
from probed.daemon.report.server_errors import ServerErrors, as_evidence
from probed.daemon.report.since import Since
from probed.daemon.report.status import counted, plus, status_of
from probed.daemon.supervisor import Transition
from probed.daemon.target import TargetLoop
from probed.model.probes import Warn
from probed.model.status import Sample, Tally, TargetStatus
from probed.model.units import Outcome
from probed.notify import Notifier
from probed.recovery.events import (
    Acted,
    Joined,
    Left,
    Record,
    Recover,
    RoundEnded,
    RoundFailed,
    UnitSeen,
)
from probed.store import Store

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Reported:
    status: TargetStatus | None = None  # as the log and the alerts last got it
    warnings: frozenset[Warn] = frozenset()  # logged, and not yet known to be over
    tally: Tally = field(default_factory=Tally)


class Reporter:
    def __init__(self, loops: Mapping[str, TargetLoop], notifier: Notifier, store: Store) -> None:
        self._loops, self._notifier, self._store = loops, notifier, store
        self._reported: WeakKeyDictionary[TargetLoop, _Reported] = WeakKeyDictionary()
        self.history = History(store)
        self.proxy = ProxyWatch(loops, self.last_reported, self._proxy_changed, store)
        self.errors = ServerErrors(self.refresh)
        self.since = Since(store)
        self.problem = ""

    def status(self, loop: TargetLoop) -> TargetStatus:
        status = status_of(loop, self._of(loop).tally, self.proxy)
        error = self.errors.of(loop, status.last_probe)
        return replace(status, server_error=error) if error else status

    def last_reported(self, loop: TargetLoop) -> TargetStatus | None:
        return self._of(loop).status

    def transition(self, step: Transition) -> None:
        """Report one step. A part that fails does not stop the others."""
        for part in (
            self._count,
            self._follow_errors,
            self._log,
            self._refresh_targets,
            self._alert_on_restart,
            self._explain_incident,
            self._report_crashes,
            self._keep_history,
        ):
            try:
                part(step)
            except Exception as error:
                self._blame_probed(error)

    def refresh(self, loop: TargetLoop) -> None:
        """Log and alert on what has changed about a target."""
        reported = self._of(loop)
        before, status = reported.status, self.status(loop)
        if status.hold and status.hold != (before and before.hold):
            reported.tally = replace(reported.tally, holds=plus(reported.tally.holds, status.hold))
        reported.status = status
        self.since.note(status)
        try:
            lines.status_changed(before, status)
            reported.warnings = lines.warnings_cleared(reported.warnings, status)
        finally:
            if not self.errors.alerts_wait(loop):
                self._notifier.observe(status)

    def _proxy_changed(self, loop: TargetLoop, silent_s: float) -> None:
        try:
            self.refresh(loop)
            if status := self.last_reported(loop):
                self.history.follow_proxy(loop, status, silent_s)
        except Exception as error:
            self._blame_probed(error)

    def _count(self, step: Transition) -> None:
        if isinstance(step.event, RoundEnded) and (loop := self._loops.get(step.event.target)):
            reported = self._of(loop)
            for result in step.event.results.values():
                if not result.skip:
                    reported.tally = counted(reported.tally, result)
        elif loop := self._restarted(step):
            reported = self._of(loop)
            attempts = plus(reported.tally.attempts, step.before.attempts[-1].method)
            reported.tally = replace(reported.tally, attempts=attempts)

    def _follow_errors(self, step: Transition) -> None:
        if isinstance(step.event, RoundEnded | UnitSeen):
            for loop in self._affected(step):
                self.errors.follow(loop, step)

    def _explain_incident(self, step: Transition) -> None:
        def explain(loop: TargetLoop, incident_id: str) -> None:
            for unit in loop.units:
                if unit.incident and unit.incident.id == incident_id:
                    unit.add_evidence(as_evidence(self.status(loop), unit.incident))

        for action in step.actions:
            if isinstance(action, Recover) and (loop := self._loops.get(action.attempt.target)):
                self.errors.after_read(loop, partial(explain, loop, action.attempt.id))

    def _log(self, step: Transition) -> None:
        if isinstance(step.event, UnitSeen):
            lines.reach_changed(step.control, step.before.status, step.event.status)
        for action in step.actions:
            if isinstance(action, Recover) and (loop := self._loops.get(action.attempt.target)):
                lines.attempt_began(self.status(loop), step.control, action)
            elif isinstance(action, Record) and action.detail:
                took_s = step.at - action.attempt.began
                lines.attempt_ended(action.attempt, step.control, action.detail, took_s)

    def _affected(self, step: Transition) -> list[TargetLoop]:
        """The targets for which something may have changed, once all their units have been seen."""
        event = step.event
        names = [] if isinstance(event, Left) else list(step.after.members)
        if isinstance(event, RoundEnded | Joined) and step.after.attempts is step.before.attempts:
            names = [event.target]
        loops = filter(None, map(self._loops.get, names))
        failed = isinstance(event, RoundFailed)
        return [loop for loop in loops if failed or all(unit.observed for unit in loop.units)]

    def _keep_history(self, step: Transition) -> None:
        for loop in self._affected(step):
            if status := self.last_reported(loop):
                self.history.follow(loop, status, step)

    def _refresh_targets(self, step: Transition) -> None:
        event = step.event
        for loop in self._affected(step):
            self.refresh(loop)
        if isinstance(event, RoundEnded) and any(not r.skip for r in event.results.values()):
            self._add_sample(event.target)

    def _add_sample(self, name: str) -> None:
        loop = self._loops.get(name)
        if loop and (status := self.last_reported(loop)) and (probe := status.last_probe):
            sample = Sample(
                at=time.time(),
                state=status.state,
                cause=probe.cause,
                first_token_s=probe.first_token_s,
                tokens_per_s=probe.tokens_per_s,
            )
            self._store.add_sample(name, sample)

    def _alert_on_restart(self, step: Transition) -> None:
        acted = step.event
        if isinstance(acted, Acted) and step.incident and (loop := self._restarted(step)):
            incident = replace(step.incident, outcome=acted.outcome, outcome_detail=acted.detail)
            status = self.status(loop)
            if self.errors.alerts_wait(loop):  # or this alert would overtake the outage's first
                self._notifier.observe(status)
            self._notifier.restarted(status, incident)

    def _report_crashes(self, step: Transition) -> None:
        """Report crashes that the service manager healed, perhaps between two probes."""
        before, after = step.before.status, step.after.status
        if not before.invocation or (count := after.auto_restarts - before.auto_restarts) <= 0:
            return
        for loop in filter(None, map(self._loops.get, step.after.members)):
            reported = self._of(loop)
            reported.tally = replace(reported.tally, crashes=reported.tally.crashes + count)
            self.errors.after_read(loop, partial(self._report_crash, loop, step))

    def _report_crash(self, loop: TargetLoop, step: Transition) -> None:
        status = self.status(loop)
        # The next run may already have answered well, which takes the error off the status.
        status = replace(status, server_error=self.errors.last_crash(loop))
        lines.crashed(status, step.control)
        self._notifier.crashed(status)

    def _restarted(self, step: Transition) -> TargetLoop | None:
        """The target for which this step touched the server, unless a reload has removed it."""
        acted = step.event
        if isinstance(acted, Acted) and acted.outcome in {Outcome.PENDING, Outcome.FAILED}:
            return self._loops.get(step.before.attempts[-1].target)
        return None

    def _blame_probed(self, error: Exception) -> None:
        problem = f"a bug in probed spoiled a log line or an alert: {type(error).__name__}"
        if problem != self.problem:
            log.error("%s", problem, exc_info=error)
        self.problem = problem

    def _of(self, loop: TargetLoop) -> _Reported:
        return self._reported.get(loop) or self._reported.setdefault(loop, _Reported())
