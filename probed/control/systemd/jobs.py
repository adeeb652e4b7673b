"""The systemd calls that need permission: restart a unit, start one, and ask whether probed may.

A restart replaces one given invocation, and never overrides an operator's stop.
"""

import asyncio
import re
import shlex
import time
from contextlib import closing, suppress
from pathlib import Path

from probed.control import errors
from probed.control.errors import BusError, BusRefused, BusUnanswered, RecoveryError
from probed.control.systemd.bus import CALL_TIMEOUT_S, CALLS_MAX, MANAGER, ROOT, SERVICE, UNIT
from probed.control.systemd.units import UnitReader, UnitReading
from probed.model.units import Outcome, Phase
from probed.text import duration, quote

JOB_MARGIN_S = 30.0  # beyond the unit's own time-outs, for its other commands and dependencies
JOB_WAIT_MAX_S = 3600.0  # those time-outs can be infinite
SIGNAL_CHECK_S = 0.02
START_WAIT_S = 2.0  # to catch a start that fails at once; `grace` covers a longer one
POLL_S = 1.0  # the job's signal is lost if the bus restarts
ONESHOT_WAIT_S = 600.0  # a oneshot unit has no time-out of its own
ONESHOT_POLL_S = 0.5
HELPER_SOCKET = Path("/run/probed-restart.socket")

# How to test a permission without doing anything: for each polkit verb, a method and a job mode
# that is invalid for it. An ordinary user may not ask polkit about a unit, but systemd asks polkit
# first and only then rejects the mode. A start must not use `isolate`, which systemd would carry
# out for a unit such as reboot.target.
TEST_CALLS = {
    "try-restart": ("TryRestartUnit", "isolate"),
    "restart": ("RestartUnit", "isolate"),
    "start": ("StartUnit", "triggering"),
}
RESTART_VERBS = ("try-restart", "restart")  # of a running unit, and of a failed one


class Jobs:
    """Queues jobs for the units of one manager, and waits for them."""

    def __init__(self, units: UnitReader) -> None:
        self._units, self._bus = units, units.bus
        self._systemctl = errors.systemctl(units.scope)
        self._helper_slots = asyncio.Semaphore(CALLS_MAX)  # each call starts a process

    async def restart(self, unit: str, invocation: str) -> None:
        """See `Manager.restart`."""
        try:
            wait_s = await self._job_wait_s(unit)
            before = await self._units.read(unit)
            _check_restartable(unit, invocation, before)
            if not before.down:
                # Our restarts count towards the start limit, past which the unit would stay down.
                await self._reset_failed(unit)
        except BusError as error:
            raise RecoveryError(Outcome.DENIED, str(error)) from error

        result, after = await self._run_job(unit, before, wait_s)
        invocation = before.status.invocation
        hit_start_limit = result == "failed" and after.status.invocation in {invocation, ""}
        # Reset a failed unit only if need be: that leaves it `inactive`, which reads as stopped.
        # Never reset a transient unit, which would vanish.
        if hit_start_limit and after.status.phase is Phase.CRASHED and not after.transient:
            with suppress(BusError):
                await self._reset_failed(unit)
            result, after = await self._run_job(unit, after, wait_s)
        self._check_started(unit, invocation, result, after)

    async def start(self, unit: str) -> None:
        """Start an `escalate_unit` and wait for its job. It has one try, so any error is FAILED."""
        try:
            before = await self._units.read(unit)
            if before.status.phase is Phase.MISSING:
                raise RecoveryError(Outcome.FAILED, before.status.explanation)
            if before.status.phase is Phase.RUNNING and not before.job:
                detail = (
                    f"{unit} is active already, so a start does nothing; drop its RemainAfterExit"
                )
                raise RecoveryError(Outcome.FAILED, detail)
            job = await self._call("StartUnit", unit, "fail")
            deadline = time.monotonic() + ONESHOT_WAIT_S
            while (after := await self._units.read(unit)).job == job:
                if time.monotonic() > deadline:
                    raise RecoveryError(
                        Outcome.FAILED, f"{unit} has not ended in {duration(ONESHOT_WAIT_S)}"
                    )
                await asyncio.sleep(ONESHOT_POLL_S)
        except BusError as error:
            detail = f"{unit} was not started ({error}); `sudo probed doctor` checks the permission"
            raise RecoveryError(Outcome.FAILED, detail) from error
        if before.watch.result_of(job) not in {None, "done"} or after.status.phase is Phase.CRASHED:
            detail = f"{unit} failed; `{self._systemctl} status {shlex.quote(unit)}` says why"
            raise RecoveryError(Outcome.FAILED, detail)

    async def refusal(self, unit: str, verbs: tuple[str, ...]) -> BusRefused | None:
        """The error that these verbs would be refused with, if any. Raises BusError."""
        for verb in verbs:
            method, mode = TEST_CALLS[verb]
            try:
                await self._call(method, unit, mode)
            except BusRefused as error:
                if error.name in errors.NOT_PERMITTED or error.name == errors.NOT_BY_HAND:
                    return error
        return None

    def _check_started(
        self, unit: str, invocation: str, result: str | None, after: UnitReading
    ) -> None:
        """Raise unless the job started the unit. `result` is None if its end was not seen."""
        if after.status.unasked:
            raise RecoveryError(Outcome.FAILED, after.status.explanation)
        phase = after.status.phase
        started = after.status.invocation not in {invocation, ""}
        if started and (result == "done" or (result is None and phase is Phase.RUNNING)):
            return
        if result in {"canceled", "done", None} and phase in {Phase.STOPPED, Phase.STOPPING}:
            raise _stopped(unit)
        raise RecoveryError(
            Outcome.FAILED,
            f"{unit} did not start (the job's result: {result or 'unknown'}); "
            f"`{self._systemctl} status {shlex.quote(unit)}` says why",
        )

    async def _job_wait_s(self, unit: str) -> float:
        try:
            path = await self._units.path(unit)
            stop_us = await self._bus.get(path, SERVICE, "TimeoutStopUSec")
            start_us = await self._bus.get(path, SERVICE, "TimeoutStartUSec")
        except BusRefused:  # not a service
            return JOB_WAIT_MAX_S
        # The stop's time-out runs once after SIGTERM and once more after SIGKILL.
        return min(float(2 * stop_us + start_us) / 1e6 + JOB_MARGIN_S, JOB_WAIT_MAX_S)

    async def _reset_failed(self, unit: str) -> None:
        # If this is refused, the restart may still be allowed, or will report its own refusal.
        with suppress(BusRefused):
            await self._call("ResetFailedUnit", unit)

    async def _run_job(
        self, unit: str, before: UnitReading, wait_s: float
    ) -> tuple[str | None, UnitReading]:
        """Queue a restart, and wait until it has ended or the new run is under way.

        Returns the job's result, or None if its signal has not come, and a new reading.
        """
        job = await self._queue_job(unit, before)
        deadline = time.monotonic() + wait_s
        starting_since = None
        while time.monotonic() < deadline:
            poll_at = time.monotonic() + POLL_S
            while time.monotonic() < poll_at and not before.watch.result_of(job):
                await asyncio.sleep(SIGNAL_CHECK_S)
            try:
                after = await self._units.read(unit)
            except BusError:
                await asyncio.sleep(POLL_S)
                continue
            if not after.job or (job and after.job != job):
                return before.watch.result_of(job), after
            new_run = after.status.invocation != before.status.invocation
            if new_run and after.status.phase is Phase.RUNNING:
                starting_since = starting_since or time.monotonic()
                if time.monotonic() - starting_since >= START_WAIT_S:
                    return None, after
        raise RecoveryError(
            Outcome.FAILED,
            f"the restart of {unit} was not seen to finish in {duration(wait_s)}; "
            f"see `{self._systemctl} list-jobs`",
        )

    async def _queue_job(self, unit: str, before: UnitReading) -> str:
        """Returns the job's path, or "" if the answer was lost."""
        # TryRestartUnit spares a unit that was stopped since it was read, but cannot start one
        # that was down. Mode `fail` refuses to displace a queued stop.
        method = "RestartUnit" if before.down else "TryRestartUnit"
        try:
            return await self._call(method, unit, "fail")
        except BusUnanswered:
            return ""
        except BusRefused as error:
            if error.name == errors.CONFLICTING_JOB:
                raise _stopped(unit) from error
            raise RecoveryError(Outcome.DENIED, refusal_text("restart", unit, error)) from error
        except BusError as error:
            raise RecoveryError(Outcome.DENIED, str(error)) from error

    async def _call(self, method: str, unit: str, mode: str = "") -> str:
        """Call systemd, or the helper if polkit refuses. Returns the job's path, if any."""
        try:
            answer = await self._bus.call(ROOT, MANAGER, method, unit, *filter(None, [mode]))
        except BusRefused as error:
            if self._units.scope != "system" or error.name not in errors.NOT_PERMITTED:
                raise
            # Like the polkit rule, the helper knows no aliases.
            [path] = await self._bus.call(ROOT, MANAGER, "LoadUnit", unit)
            name = await self._bus.get(path, UNIT, "Id")
            async with self._helper_slots:
                job = await call_helper(method, name, mode)
            if job is None:
                raise
            return job
        return str(answer[0]) if answer else ""


def _check_restartable(unit: str, invocation: str, now: UnitReading) -> None:
    """Raise unless the invocation that failed is still current, and no other job is queued."""
    if now.status.phase is Phase.MISSING:
        raise RecoveryError(Outcome.DENIED, now.status.explanation)
    # Where nothing is left of its last run, a stop cannot be ruled out.
    fell = now.status.exited or (now.status.unasked and now.status.invocation)
    if (now.status.phase is Phase.STOPPED and not fell) or now.job_type == "stop":
        raise _stopped(unit, now.status.explanation)
    starting = now.status.phase is Phase.RUNNING and now.job_type == "start"
    if (now.job and not starting) or now.status.phase is Phase.STOPPING:
        raise RecoveryError(Outcome.DENIED, f"systemd is already starting or stopping {unit}")
    if now.status.invocation != invocation and (invocation or not now.status.unasked):
        raise RecoveryError(Outcome.DENIED, f"{unit} has started anew since it was found at fault")


def _stopped(unit: str, why: str = "") -> RecoveryError:
    why = why or f"{unit} was stopped on purpose, so it stays stopped"
    return RecoveryError(Outcome.STOPPED, why)


def refusal_text(verb: str, unit: str, error: BusRefused) -> str:
    """Why systemd would not restart, or start, a unit that is known to exist."""
    if error.name == errors.POLKIT_SAYS_NO:
        return f"polkit does not let probed {verb} {unit}; run `sudo probed install` again"
    if error.name in errors.NOT_PERMITTED:
        return (
            f"systemd does not let probed {verb} {unit} ({error}); check that polkit is "
            "installed and running, then run `sudo probed install` again"
        )
    if error.name == errors.NOT_BY_HAND:
        return (
            f"systemd lets nobody {verb} {unit}; drop its RefuseManualStart and "
            "RefuseManualStop, or name another unit"
        )
    return f"systemd refused to {verb} {unit}: {error}"


async def call_helper(method: str, unit: str, mode: str) -> str | None:
    """Call systemd through the restart helper, which is used where polkit cannot name a unit.

    Returns the job's path, "" if there is no job, or None if this user has no helper.
    Raises BusError, as the same call on the bus would.
    """
    try:
        reader, writer = await asyncio.open_unix_connection(HELPER_SOCKET)
    except (FileNotFoundError, PermissionError, ConnectionRefusedError):
        return None
    except OSError as error:
        raise BusError(f"cannot reach {HELPER_SOCKET}: {error.strerror}") from error
    answer = b""
    # A time-out is an OSError, and a line over the reader's limit a ValueError.
    with closing(writer), suppress(OSError, ValueError):
        async with asyncio.timeout(CALL_TIMEOUT_S):
            writer.write(f"{method} {unit} {mode}".encode(errors="replace"))
            writer.write_eof()
            answer = await reader.readline()
    return _parse_helper_answer(answer.decode(errors="replace").strip())


def _parse_helper_answer(answer: str) -> str:
    if found := re.fullmatch(r"done\s*(/\S+)?", answer):
        return found[1] or ""
    if not answer:
        raise BusUnanswered(f"the restart helper gave no answer in {duration(CALL_TIMEOUT_S)}")
    if not (found := re.fullmatch(r"Error ([\w.]+): (.*)", answer)):
        raise BusError(f"the restart helper failed: {quote(answer, 200)}")
    if found[1] == errors.NO_REPLY:
        raise BusUnanswered("systemd did not answer the restart helper")
    raise BusRefused(found[1], found[2])
