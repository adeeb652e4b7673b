"""Decide from a systemd unit's properties whether it runs, crashed or was stopped. No I/O.

The state `failed` does not tell a crash from a stop: a stop also ends there if the server ignores
SIGTERM or exits non-zero on it. The evidence, best first:

1. The unit's last job, if probed received its signals.
2. The manager's entries in the journal.
3. The order of events. On a stop the unit leaves `active` before its process exits, and on a crash
   after. This is often lost, since systemd unloads an inactive unit that nothing refers to and then
   shows it as if it had never run.

A unit that is down without proof of either is STOPPED and `unasked`: probed alerts, and leaves it.
If its process ended cleanly and nobody asked the manager for that, it has also `exited`. Recovery
takes that for a crash, unless it remembers a stop that came afterwards.
All times here are monotonic microseconds.
"""

import os
import re
import shlex
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from probed.control.errors import systemctl
from probed.model import Json
from probed.model.units import Phase, Scope, UnitStatus

STOP_JOBS = frozenset({"stop", "restart", "try-restart"})
DOWN_STATES = frozenset({"inactive", "failed"})
INFINITY = 2**64 - 1  # also how systemd says "unknown"
LINKED_UNITS_MAX = 64

# With these results, systemd itself ended the unit.
_CRASH_RESULTS = frozenset({"start-limit-hit", "watchdog", "oom-kill", "resources", "protocol"})
# Exit statuses of a program that could not be started: the shell's two, and systemd's range.
_CANNOT_EXECUTE = frozenset({126, 127, *range(200, 246)})
# A time-out may appear to fire this much early or late.
_EARLY_US, _LATE_US = 50_000, 2_000_000
_START_COMMANDS = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost")
_CLEAN_SIGNALS = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE})
# `systemctl kill` leaves no trace but this line, and explains only an exit that follows in time.
_ASKED_TO_END = re.compile(r"signal SIG(TERM|INT) to .* on client request")
_ASKED_TO_END_US = 600_000_000
_STOP_WITH = ("PartOf", "BindsTo", "Requires", "Requisite", "StopPropagatedFrom")
_CONFLICTS = ("Conflicts", "ConflictedBy")


class Ending(Enum):
    """How a unit's last run ended."""

    STOP = auto()  # a stop job, `systemctl kill` or `reset-failed`
    EXITED = auto()  # cleanly, and nobody asked for it
    KILLED = auto()  # by a signal that systemd counts as success; only the journal shows whose
    FAILED = auto()  # by itself, or in its start
    NOT_STARTED = auto()  # a start left it down: a dependency failed, or a condition was unmet
    NO_TRACE = auto()  # systemd may have forgotten a run, and the journal cannot be read
    UNKNOWN = auto()


WITHOUT_JOB = frozenset({Ending.EXITED, Ending.KILLED, Ending.FAILED, Ending.UNKNOWN})

# The journal's message ids, from systemd's catalog.
_BY_MESSAGE_ID = {
    "7ad2d189f7e94e70a38c781354912448": Ending.EXITED,
    "d9b373ed55a64feb8242e02dbe79a49c": Ending.FAILED,
    "0e4284a0caca4bfc81c0bb6786972673": Ending.NOT_STARTED,
}


_ENDING_TEXT = {
    Ending.EXITED: "exited, and nobody stopped it",
    Ending.KILLED: "was ended by a signal, and no journal shows whether `systemctl kill` sent it",
    Ending.NO_TRACE: "is not running, and no journal shows whether it was stopped",
    Ending.NOT_STARTED: "did not start: a dependency failed, or a condition was unmet",
    Ending.UNKNOWN: "went down unseen by probed, and a stop can look the same",
}
_STOPPED = UnitStatus(phase=Phase.STOPPED)
_CRASHED = UnitStatus(phase=Phase.CRASHED)


@dataclass(frozen=True, slots=True)
class LastRun:
    ending: Ending
    invocation: str = ""  # empty if it is not known to have run
    began: int = 0
    left: int = 0  # when it began to go down; 0 if it was stopped when already down
    signalled: int = 0  # when `systemctl kill` last asked it to end


class _Process(NamedTuple):
    exited: int
    started: int
    code: int  # CLD_EXITED, CLD_KILLED or CLD_DUMPED
    status: int  # the exit status, or the signal


# The phase, from the properties alone.


def phase_of(unit: Json, job_type: str = "") -> Phase | None:
    """The unit's phase, given the type of its queued job.

    None if the properties cannot tell a failed start from a stop.
    """
    state = unit["ActiveState"]
    down = state in DOWN_STATES
    # A unit that is masked or deleted while it runs cannot be restarted either.
    if unit["LoadState"] != "loaded":
        return Phase.MISSING
    if state == "deactivating" or job_type in STOP_JOBS or (down and job_type):
        return Phase.STOPPING
    if unit["SubState"].endswith(("auto-restart", "auto-restart-queued")):
        return Phase.CRASHED
    if not down:
        return Phase.STOPPED if frozen(unit) else Phase.RUNNING
    if state == "inactive":
        return Phase.STOPPED
    crashed = _crashed(unit)
    return None if crashed is None else Phase.CRASHED if crashed else Phase.STOPPED


def frozen(unit: Json) -> bool:
    """Whether `systemctl freeze` has frozen the unit or its slice."""
    up = unit["ActiveState"] not in DOWN_STATES
    return up and unit.get("FreezerState", "").startswith(("frozen", "freezing"))


def _crashed(unit: Json) -> bool | None:
    """Whether a `failed` unit crashed and was not stopped. None if that cannot be told."""
    if unit.get("Result") in _CRASH_RESULTS:
        return True
    began = _began(unit)
    processes = _processes(unit)
    if not processes:
        return None
    if max(processes).exited < began:
        return True  # the start limit refused an automatic restart
    if unit["ActiveEnterTimestampMonotonic"] < began:
        return _start_failed(unit, processes)
    succeeded = (unit["ExecMainCode"], unit["ExecMainStatus"]) == (os.CLD_EXITED, 0)
    if unit.get("RemainAfterExit") and (succeeded or unit["Type"] == "oneshot"):
        return False  # it stays active without a process, so only a stop can have ended it
    main_exited: int = unit["ExecMainExitTimestampMonotonic"]
    return 0 < main_exited <= int(unit["ActiveExitTimestampMonotonic"])


def _start_failed(unit: Json, processes: list[_Process]) -> bool | None:
    """`_crashed` for a unit that never became active, and so has no order of events."""
    last = max(processes)
    killed = last.code == os.CLD_KILLED and last.status == signal.SIGKILL
    if unit["Result"] == "timeout":
        # Either the start timed out, or a stop did. It was the start if SIGTERM came on time.
        due = max(process.started for process in processes) + unit["TimeoutStartUSec"]
        sigterm_at = last.exited - (unit["TimeoutStopUSec"] if killed else 0)
        return True if -_EARLY_US <= sigterm_at - due <= _LATE_US else None
    if killed and unit["KillSignal"] != signal.SIGKILL:
        return True
    return True if last.code == os.CLD_EXITED and last.status in _CANNOT_EXECUTE else None


def _processes(unit: Json) -> list[_Process]:
    """The processes of the last start that have exited."""
    main = _Process(
        unit.get("ExecMainExitTimestampMonotonic", 0),
        unit.get("ExecMainStartTimestampMonotonic", 0),
        unit.get("ExecMainCode", 0),
        unit.get("ExecMainStatus", 0),
    )
    commands = [
        _Process(exited, started, code, status)
        for kind in _START_COMMANDS
        for *_, started, _, exited, _, code, status in unit.get(kind, ())
    ]
    return [process for process in (main, *commands) if process.exited]


def started_at(unit: Json, phase: Phase) -> float | None:
    """When this invocation began, in seconds on the monotonic clock."""
    began = _began(unit)
    if phase is Phase.CRASHED and not _restarts_directly(unit):
        # Waiting for an automatic restart also counts as leaving `inactive`.
        began = min(began, unit["ConditionTimestampMonotonic"] or began)
    return began / 1e6 if began else None


def _began(unit: Json) -> int:
    left_inactive: int = unit["InactiveExitTimestampMonotonic"]
    if not _restarts_directly(unit):
        return left_inactive
    # RestartMode=direct skips `inactive`, but each start resets the times of its commands.
    starts = [
        started for kind in _START_COMMANDS for *_, started, _, _, _, _, _ in unit.get(kind, ())
    ]
    starts.append(unit.get("ExecMainStartTimestampMonotonic", 0))
    return max(left_inactive, min(filter(None, starts), default=0))


def _restarts_directly(unit: Json) -> bool:
    return unit.get("RestartMode") == "direct"


# How the last run ended.


def run_from_properties(ending: Ending, unit: Json) -> LastRun:
    """Add the invocation and the times to an ending that is already known."""
    began = unit.get("InactiveExitTimestampMonotonic", 0)
    left = unit.get("ActiveExitTimestampMonotonic", 0)
    if left < began:
        left = unit.get("InactiveEnterTimestampMonotonic", 0)
    if ending is Ending.EXITED and unit.get("ExecMainCode") == os.CLD_KILLED:
        ending = Ending.KILLED
    return LastRun(ending, unit.get("InvocationID", b"").hex(), began, left)


def run_from_order(unit: Json) -> LastRun:
    """Work out how an inactive unit's run ended from the order of events."""
    run = run_from_properties(Ending.STOP, unit)
    checked = unit["ConditionTimestampMonotonic"]
    if checked > unit["InactiveEnterTimestampMonotonic"] and not unit["ConditionResult"]:
        return replace(run, ending=Ending.NOT_STARTED)
    if not run.invocation:
        return replace(run, ending=Ending.NO_TRACE)
    exited = unit.get("ExecMainExitTimestampMonotonic", 0)
    # If it was stopped while it waited for `Restart=`, the exit is older than `began`.
    exited_first = run.began < exited <= unit["ActiveExitTimestampMonotonic"]
    if exited_first and not unit["RemainAfterExit"]:
        if unit["ExecMainCode"] == os.CLD_EXITED and unit["ExecMainStatus"] == 0:
            return replace(run, ending=Ending.EXITED)
        if unit["ExecMainCode"] == os.CLD_KILLED and unit["ExecMainStatus"] in _CLEAN_SIGNALS:
            return replace(run, ending=Ending.KILLED)
    return run if _order_shows_stop(unit) else replace(run, ending=Ending.UNKNOWN)


def _order_shows_stop(unit: Json) -> bool:
    """Whether only a stop can have made the unit leave `active` before its main process exited."""
    exited = unit.get("ExecMainExitTimestampMonotonic", 0)
    if "Type" not in unit or unit["RemainAfterExit"] or 0 < exited < _began(unit):
        return True  # no process of its own was left to end it
    # A server can also leave first, by saying STOPPING=1 or by giving up its bus name.
    return bool(exited) and unit["NotifyAccess"] == "none" and unit["Type"] != "dbus"


def with_journal(run: LastRun, logged: LastRun | None) -> LastRun:
    """Add what only the journal shows: whether an end without a job was `systemctl kill`."""
    if not logged or logged.invocation != run.invocation or run.ending not in WITHOUT_JOB:
        return run
    if logged.signalled and run.left - logged.signalled <= _ASKED_TO_END_US:
        return replace(run, ending=Ending.STOP)
    return replace(run, ending=Ending.EXITED) if run.ending is Ending.KILLED else run


def run_from_journal(entries: Iterable[Json]) -> LastRun:
    """Work out how the last run ended from the manager's entries about a unit, oldest first."""
    run = LastRun(Ending.UNKNOWN)
    for entry in entries:
        at = int(entry["__MONOTONIC_TIMESTAMP"])
        invocation = entry.get("INVOCATION_ID") or entry.get("USER_INVOCATION_ID")
        if invocation and invocation != run.invocation:
            run = LastRun(Ending.UNKNOWN, str(invocation), at)
        if _ASKED_TO_END.search(str(entry.get("MESSAGE"))):
            run = replace(run, signalled=at)
        if ending := _ending_after(entry, run.ending):
            run = replace(run, ending=ending, left=run.left or at)
    return run


def _ending_after(entry: Json, before: Ending) -> Ending | None:
    job_type, result = str(entry.get("JOB_TYPE")), entry.get("JOB_RESULT")
    if job_type in STOP_JOBS:
        return Ending.STOP
    if job_type != "start":
        return (
            _BY_MESSAGE_ID.get(str(entry.get("MESSAGE_ID"))) if before is Ending.UNKNOWN else None
        )
    if result in (None, "canceled") or (result == "done" and before is Ending.UNKNOWN):
        return None
    return Ending.FAILED if result == "failed" else Ending.NOT_STARTED


# The status of a unit that does not run.


def missing_status(unit: Json, scope: Scope) -> UnitStatus:
    name, typed, command = unit["Id"], shlex.quote(unit["Id"]), systemctl(scope)
    if unit["LoadState"] == "not-found":
        detail = f"{name} does not exist"
        fix = f"set `unit` and `scope` to a unit that `{command} list-unit-files` shows"
    elif unit["LoadState"] == "masked":
        detail, fix = f"{name} is masked", f"`{command} unmask {typed}` lets it run again"
    else:
        detail, fix = f"{name} has an invalid unit file", f"`{command} status {typed}` says why"
    return UnitStatus(phase=Phase.MISSING, detail=detail, fix=fix)


def unasked_status(unit: Json, scope: Scope, what: str, *, exited: bool = False) -> UnitStatus:
    """For a unit that is down, where nothing shows that it crashed or that someone stopped it."""
    name, typed, command = unit["Id"], shlex.quote(unit["Id"]), systemctl(scope)
    fix = (
        f"see `{command} status {typed}`, then `{command} start {typed}` if it should run, "
        f"or `{command} stop {typed}` if not"
    )
    detail = f"{name} {what}"
    return UnitStatus(phase=Phase.STOPPED, detail=detail, fix=fix, unasked=True, exited=exited)


def inactive_status(unit: Json, scope: Scope, run: LastRun) -> UnitStatus:
    # A unit that failed and is now inactive has had `reset-failed`, which counts as a stop.
    if run.ending not in _ENDING_TEXT:
        return _STOPPED
    if run.ending is Ending.UNKNOWN and not run.invocation:
        return _STOPPED  # the journal shows that nobody has started it in this boot
    if unit.get("Type") == "oneshot" and run.ending is Ending.EXITED:
        return unasked_status(unit, scope, "has finished, as a oneshot unit does")
    exited = run.ending is Ending.EXITED
    if exited and any(trigger.endswith(".socket") for trigger in unit["TriggeredBy"]):
        return _STOPPED  # a socket-activated server that exited when idle
    return unasked_status(unit, scope, _ENDING_TEXT[run.ending], exited=exited)


def failed_status(unit: Json, scope: Scope, run: LastRun) -> UnitStatus:
    if run.ending is Ending.STOP:
        return _STOPPED
    by_properties = phase_of(unit)
    if by_properties is Phase.CRASHED:
        return _CRASHED
    if run.ending is Ending.NOT_STARTED:
        return unasked_status(unit, scope, _ENDING_TEXT[run.ending])
    if _hit_runtime_limit(unit):
        return unasked_status(unit, scope, "reached its `RuntimeMaxSec=`")
    if run.ending is Ending.FAILED:
        return _CRASHED
    if by_properties is None:
        seen = "failed while starting, unseen by probed, and a stop can look the same"
        return unasked_status(unit, scope, seen)
    if not _order_shows_stop(unit):
        return unasked_status(unit, scope, _ENDING_TEXT[Ending.UNKNOWN])
    return _STOPPED


def _hit_runtime_limit(unit: Json) -> bool:
    ran = unit["ActiveExitTimestampMonotonic"] - unit["ActiveEnterTimestampMonotonic"]
    return bool(unit.get("Result") == "timeout" and ran >= unit.get("RuntimeMaxUSec", INFINITY))


# systemd drops a stop that reaches a `failed` unit through a dependency. Only the other unit then
# shows that an operator wanted this one down.


def linked_units(unit: Json) -> list[str]:
    """The units whose stop, or start, would stop this unit if it ran."""
    names = dict.fromkeys(
        name for kind in (*_CONFLICTS, *_STOP_WITH) for name in unit.get(kind, ())
    )
    return list(names)[:LINKED_UNITS_MAX]


def conflicts(unit: Json, other: str) -> bool:
    return any(other in unit.get(kind, ()) for kind in _CONFLICTS)


def why_stopped(unit: Json, other: Json, job_type: str, crashed_at: int) -> str:
    """How `other`, whose queued job is `job_type`, has stopped `unit` since its crash, or ""."""
    name = other["Id"]
    if conflicts(unit, name):
        # If it is up, starting this unit would stop it, no matter when it was started.
        up = other["ActiveState"] not in DOWN_STATES or job_type == "start"
        if up or other["InactiveExitTimestampMonotonic"] > crashed_at:
            return f"{name}, which conflicts with it, was started"
        return ""
    # The crash itself makes systemd stop such units, so their stop proves nothing.
    if other.get("StopWhenUnneeded") or unit["Id"] in other.get("BindsTo", ()):
        return ""
    left = other["ActiveExitTimestampMonotonic"] > crashed_at
    if job_type == "stop" or (
        left and phase_of(other, job_type) is Phase.STOPPED and not frozen(other)
    ):
        return f"{name}, which it depends on, was stopped"
    return ""
