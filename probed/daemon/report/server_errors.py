"""Reads the log of a server that fails, in the background, and keeps the line that says why."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf
from weakref import WeakKeyDictionary

from probed.activity.server_log import LogSpan, decisive_error, kind_of, with_container_exit
from probed.control.kinds import ContainerControl, Control
from probed.daemon.supervisor import Supervisor, Transition
from probed.daemon.target import TargetLoop
from probed.model import Json
from probed.model.causes import SILENCE, Cause
from probed.model.probes import ProbeResult
from probed.model.server_errors import ErrorKind, ServerError
from probed.model.status import TargetStatus
from probed.model.units import Incident, Phase, UnitStatus
from probed.notify.error_wording import error_advice
from probed.recovery.events import RoundEnded
from probed.tasks import Tasks
from probed.text import scrub

READ_GAP_S = 5.0  # between two reads of one target's log, however fast it crashes
READ_AGAIN_S = 60.0  # while nothing has changed
READS_AT_ONCE = 4
ALERT_WAIT_S = 2.0  # how long an alert waits for the first read
FAILED_LOAD_S = 300.0  # how long before probed hears of it a user's load may have failed

_ERRORS = {Cause.SERVER_ERROR, Cause.RESET}
_NOT_UP = {Cause.LOADING, Cause.CRASH_LOOP}
_IN_REPLIES = {
    ErrorKind.GPU_MEMORY,
    ErrorKind.HOST_MEMORY,
    ErrorKind.GPU_ERROR,
    ErrorKind.NCCL_ERROR,
}


@dataclass(frozen=True, slots=True)
class _Symptom:
    """What a read is to explain."""

    run: str
    died: bool
    silent: bool = False  # it only gives no answer, which not just any error in its log explains
    load: bool = False  # probes pass, and a user's model does not load


@dataclass(slots=True)
class _LogWatch:
    """One target on one unit."""

    good_at: float = -inf  # its last good probe, on the wall clock
    failure: _Symptom | None = None
    error: ServerError | None = None
    last_crash: ServerError | None = None  # outlasts the failure, for the alert `crashed`
    wanted: tuple[_Symptom, LogSpan] | None = None  # a read that has not begun
    read_at: float = -inf
    task: asyncio.Task[None] | None = None
    alerts_wait: bool = False
    after_read: list[Callable[[], None]] = field(default_factory=list)

    @property
    def died(self) -> bool:
        return self.failure is not None and self.failure.died


class ServerErrors:
    def __init__(self, changed: Callable[[TargetLoop], None]) -> None:
        self._changed = changed
        self._watches: WeakKeyDictionary[TargetLoop, dict[Supervisor, _LogWatch]] = (
            WeakKeyDictionary()
        )
        self._reads = asyncio.Semaphore(READS_AT_ONCE)
        self._tasks = Tasks()

    def of(self, loop: TargetLoop, probe: ProbeResult | None) -> ServerError | None:
        """The target's error: from its log, or else from the server's reply to `probe`."""
        logged = None
        for supervisor, watch in self._watches.get(loop, {}).items():
            if supervisor not in loop.units:
                continue
            port = supervisor.unit.members[loop.name].port
            # llama-server often exits on a taken port before it has written any of its log.
            taken = ServerError(ErrorKind.PORT_IN_USE) if watch.died and port.foreign else None
            if error := watch.error or taken:
                other = not (port.ours or port.forwards or port.socket)
                logged = replace(error, port_holder=port.holder if other else "")
        unclear = logged is None or logged.kind is ErrorKind.OTHER
        replied = unclear and probe and probe.cause is Cause.SERVER_ERROR and kind_of(probe.detail)
        return ServerError(replied) if replied and replied in _IN_REPLIES else logged

    def last_crash(self, loop: TargetLoop) -> ServerError | None:
        watches = self._watches.get(loop, {}).values()
        return next((watch.last_crash for watch in watches if watch.last_crash), None)

    def alerts_wait(self, loop: TargetLoop) -> bool:
        """Whether the first read of an outage is about to tell its kind."""
        return any(watch.alerts_wait for watch in self._watches.get(loop, {}).values())

    def after_read(self, loop: TargetLoop, then: Callable[[], None]) -> None:
        """Call `then` now, or once the read that is due has ended or taken too long."""
        due = [watch for watch in self._watches.get(loop, {}).values() if watch.task]
        if due:
            due[0].after_read.append(then)
        else:
            then()

    def follow(self, loop: TargetLoop, step: Transition) -> None:
        supervisor = next((each for each in loop.units if each.unit.key == step.after.key), None)
        if supervisor is None or (member := step.after.members.get(loop.name)) is None:
            return
        watches = self._watches.setdefault(loop, {})
        for gone in watches.keys() - loop.units.keys():
            del watches[gone]
        watch = watches.get(supervisor) or watches.setdefault(supervisor, _LogWatch())
        before, now, event = step.before.status, step.after.status, step.event

        if now.phase is Phase.CRASHED or now.unasked:
            span = LogSpan(True, max(watch.good_at, _began(now)))
            self._explain(loop, supervisor, _Symptom(now.invocation, died=True), span)
        elif before.invocation and now.auto_restarts > before.auto_restarts:
            span = LogSpan(True, max(watch.good_at, _began(before)), _began(now, unknown=inf))
            self._explain(loop, supervisor, _Symptom(before.invocation, died=True), span)
        elif now.phase is Phase.STOPPED:
            watch.failure = watch.error = None
        elif watch.died and member.port.foreign:
            return  # a good reply comes from whoever has taken its port
        elif isinstance(event, RoundEnded) and event.target == loop.name:
            self._after_round(loop, supervisor, step, event)

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    def _after_round(
        self, loop: TargetLoop, supervisor: Supervisor, step: Transition, ended: RoundEnded
    ) -> None:
        watch, status = self._watches[loop][supervisor], step.after.status
        results = ended.results.values()
        causes = {result.cause for result in results if result.cause}
        if watch.died and any(r.down or r.cause in _NOT_UP for r in results):
            return  # the next run has yet to get further
        span = LogSpan(False, max(watch.good_at, _began(status)))
        counted = any(model.streak for model in step.after.members[loop.name].models.values())
        if causes & _ERRORS or (counted and causes & {*SILENCE, Cause.REFUSED}):
            failure = _Symptom(status.invocation, died=False, silent=not causes & _ERRORS)
            self._explain(loop, supervisor, failure, span)
        elif loop.prober.proxied.load_failures():
            span = LogSpan(False, max(time.time() - FAILED_LOAD_S, _began(status)))
            failure = _Symptom(status.invocation, died=False, load=True)
            self._explain(loop, supervisor, failure, span)
        elif not causes & {Cause.REFUSED, Cause.LOADING}:
            watch.failure = watch.error = None
        if not causes and not all(result.skip for result in results):
            watch.good_at = time.time() - ended.took_s

    def _explain(
        self, loop: TargetLoop, supervisor: Supervisor, failure: _Symptom, span: LogSpan
    ) -> None:
        watch = self._watches[loop][supervisor]
        settled = watch.error and (failure.died or failure.load)
        if failure == watch.failure and (
            settled or time.monotonic() < watch.read_at + READ_AGAIN_S
        ):
            return
        if watch.task is None:
            watch.alerts_wait = watch.failure is None and _gap_s(watch) <= 0
            watch.task = self._tasks.start(self._read(loop, supervisor, watch))
        elif failure == watch.failure:
            return
        watch.failure, watch.wanted = failure, (failure, span)

    async def _read(self, loop: TargetLoop, supervisor: Supervisor, watch: _LogWatch) -> None:
        def release() -> None:
            watch.alerts_wait, waiting, watch.after_read = False, watch.after_read, []
            if supervisor in loop.units and loop.name in supervisor.unit.members:
                self._changed(loop)
                for then in waiting:
                    then()

        try:
            while watch.wanted:
                if (gap_s := _gap_s(watch)) > 0:
                    await asyncio.sleep(gap_s)
                too_long = asyncio.get_running_loop().call_later(ALERT_WAIT_S, release)
                try:
                    await self._read_once(supervisor, watch)
                finally:
                    too_long.cancel()
                release()
        finally:
            watch.task, watch.alerts_wait = None, False

    async def _read_once(self, supervisor: Supervisor, watch: _LogWatch) -> None:
        async with self._reads:
            if watch.wanted is None:
                return
            (failure, span), watch.wanted = watch.wanted, None
            watch.read_at = time.monotonic()
            error = await read_error(supervisor.control, span)
        if failure.died:
            watch.last_crash = error
        if watch.failure:  # or it has answered well meanwhile
            unrelated = error and error.kind is ErrorKind.OTHER and failure.silent
            watch.error = None if unrelated else error


def as_evidence(status: TargetStatus, incident: Incident) -> Json:
    """The target's error for its incident. The line is kept only if the journal lacks it."""
    if (error := status.server_error) is None:
        return {}
    journal, line = incident.evidence.get("journal", []), scrub(error.logged)
    where = {"journal_index": journal.index(line)} if line in journal else {"line": line}
    return {"server_error": {"kind": error.kind, "advice": error_advice(status), **where}}


async def read_error(control: Control, span: LogSpan) -> ServerError | None:
    found = (decisive_error(log, span) for log in await control.long_logs())
    error = next(filter(None, found), None)
    # The engine forgets how a container ended once it runs again.
    if isinstance(control, ContainerControl) and span.died and span.until == inf:
        return with_container_exit(error, await control.describe())
    return error


def _gap_s(watch: _LogWatch) -> float:
    return watch.read_at + READ_GAP_S - time.monotonic()


def _began(status: UnitStatus, unknown: float = -inf) -> float:
    """When the run began, on the wall clock."""
    return unknown if status.started is None else time.time() - time.monotonic() + status.started
