"""Restart one invocation of a unit, and never override a stop."""

import asyncio
import time
from contextlib import suppress

from probed.control.errors import RecoveryError
from probed.control.systemd import errors
from probed.control.systemd.bus import SERVICE
from probed.control.systemd.errors import BusError, BusRefused, Unanswered
from probed.control.systemd.units import UnitReader, UnitReading
from probed.model.units import Outcome, Phase
from probed.text import duration

JOB_MARGIN_S = 30.0  # beyond the unit's own time-outs, for its other commands and dependencies
JOB_WAIT_MAX_S = 3600.0  # those time-outs can be infinite
SIGNAL_CHECK_S = 0.02
START_WAIT_S = 2.0  # for a start that fails at once; a longer one is a matter for grace
POLL_S = 1.0  # a restart of the bus loses the job's signal


async def restart(units: UnitReader, unit: str, invocation: str) -> None:
    try:
        wait_s = await _job_wait_s(units, unit)
        before = await units.read(unit)
        _check(unit, invocation, before)
        if not before.down:
            # Our restarts count towards the start limit, past which the unit would stay down.
            await _reset_failed(units, unit)
    except BusError as error:
        raise RecoveryError(Outcome.DENIED, str(error)) from error

    result, after = await _run_job(units, unit, before, wait_s)
    invocation = before.status.invocation
    hit_start_limit = result == "failed" and after.status.invocation in {invocation, ""}
    # The reset comes second for a failed unit, as it leaves it `inactive`, which reads as stopped.
    # It would make a transient unit vanish.
    if hit_start_limit and after.status.phase is Phase.CRASHED and not after.transient:
        with suppress(BusError):
            await _reset_failed(units, unit)
        result, after = await _run_job(units, unit, after, wait_s)
    _judge(units, unit, invocation, result, after)


def _check(unit: str, invocation: str, now: UnitReading) -> None:
    """Raise unless the unit is still the one that was found at fault, and nobody else is at it."""
    if now.status.phase is Phase.MISSING:
        raise RecoveryError(Outcome.DENIED, now.status.detail)
    if (now.status.phase is Phase.STOPPED and not now.status.unasked) or now.job_type == "stop":
        raise _stopped(unit, now.status.detail)
    starting = now.status.phase is Phase.RUNNING and now.job_type == "start"
    if (now.job and not starting) or now.status.phase is Phase.STOPPING:
        raise RecoveryError(Outcome.DENIED, f"systemd is already starting or stopping {unit}")
    if now.status.invocation != invocation and (invocation or not now.status.unasked):
        raise RecoveryError(Outcome.DENIED, f"{unit} has started anew since it was found at fault")


def _judge(
    units: UnitReader, unit: str, invocation: str, result: str | None, after: UnitReading
) -> None:
    """Raise unless the job started the unit. `result` is None if its end was not seen."""
    if after.status.unasked:
        raise RecoveryError(Outcome.FAILED, after.status.detail)
    phase = after.status.phase
    started = after.status.invocation not in {invocation, ""}
    if started and (result == "done" or (result is None and phase is Phase.RUNNING)):
        return
    if result in {"canceled", "done", None} and phase in {Phase.STOPPED, Phase.STOPPING}:
        raise _stopped(unit)
    raise RecoveryError(
        Outcome.FAILED,
        f"{unit} did not start (the job's result: {result or 'unknown'}); "
        f"`{errors.systemctl(units.scope)} status {unit}` says why",
    )


def _stopped(unit: str, why: str = "") -> RecoveryError:
    why = why or f"{unit} was stopped on purpose, so it stays stopped"
    return RecoveryError(Outcome.STOPPED, why)


async def _job_wait_s(units: UnitReader, unit: str) -> float:
    try:
        path = await units.path(unit)
        stop_us = await units.bus.get(path, SERVICE, "TimeoutStopUSec")
        start_us = await units.bus.get(path, SERVICE, "TimeoutStartUSec")
    except BusRefused:  # not a service
        return JOB_WAIT_MAX_S
    # The stop's time-out runs once after SIGTERM and once more after SIGKILL.
    return min(float(2 * stop_us + start_us) / 1e6 + JOB_MARGIN_S, JOB_WAIT_MAX_S)


async def _reset_failed(units: UnitReader, unit: str) -> None:
    with suppress(BusRefused):  # the restart may be allowed even so, and else explains the refusal
        await units.rights.call("ResetFailedUnit", unit)


async def _run_job(
    units: UnitReader, unit: str, before: UnitReading, wait_s: float
) -> tuple[str | None, UnitReading]:
    """The job's result, where its signal came, and the unit once it ended or is under way."""
    job = await _queue_job(units, unit, before)
    deadline = time.monotonic() + wait_s
    starting_since = None
    while time.monotonic() < deadline:
        poll_at = time.monotonic() + POLL_S
        while time.monotonic() < poll_at and not before.watch.result_of(job):
            await asyncio.sleep(SIGNAL_CHECK_S)
        try:
            after = await units.read(unit)
        except BusError:
            await asyncio.sleep(POLL_S)
            continue
        if not after.job or (job and after.job != job):
            return before.watch.result_of(job), after
        anew = after.status.invocation != before.status.invocation
        if anew and after.status.phase is Phase.RUNNING:
            starting_since = starting_since or time.monotonic()
            if time.monotonic() - starting_since >= START_WAIT_S:
                return None, after
    raise RecoveryError(
        Outcome.FAILED,
        f"the restart of {unit} was not seen to finish in {duration(wait_s)}; "
        f"see `{errors.systemctl(units.scope)} list-jobs`",
    )


async def _queue_job(units: UnitReader, unit: str, before: UnitReading) -> str:
    """The job's path, or "" where the answer was lost."""
    # TryRestartUnit does nothing to a unit that has stopped since it was read, but nothing to
    # one that was down. Mode `fail` refuses to displace a queued stop.
    method = "RestartUnit" if before.down else "TryRestartUnit"
    try:
        return await units.rights.call(method, unit, "fail")
    except Unanswered:
        return ""
    except BusRefused as error:
        if error.name == errors.CONFLICTING_JOB:
            raise _stopped(unit) from error
        raise RecoveryError(Outcome.DENIED, errors.refused("restart", unit, error)) from error
    except BusError as error:
        raise RecoveryError(Outcome.DENIED, str(error)) from error
