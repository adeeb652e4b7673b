"""From a unit's properties to its phase: above all, did it crash, or did someone stop it?

`failed` does not answer that. A stop also ends there if the server ignores SIGTERM or exits
non-zero on it. The best evidence is the unit's last job. Where nobody saw that, the order of
events remains: on a stop the unit leaves `active` before its process exits, on a crash after.
"""

import os
import signal
from typing import NamedTuple

from probed.model import Json
from probed.model.units import Phase

STOP_JOBS = frozenset({"stop", "restart", "try-restart"})
INFINITY = 2**64 - 1  # also how systemd says "unknown"

# systemd gave up on the unit by itself.
_FAULTS = frozenset({"start-limit-hit", "watchdog", "oom-kill", "resources", "protocol"})
# The program never ran: the shell's two statuses for that, and systemd's range.
_CANNOT_EXECUTE = frozenset({126, 127, *range(200, 246)})
# How far from its time a time-out can be seen to fire.
_EARLY_US, _LATE_US = 50_000, 2_000_000
_START_COMMANDS = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost")


class _Process(NamedTuple):
    exited: int  # monotonic microseconds, like every time here
    started: int
    code: int  # CLD_EXITED, CLD_KILLED or CLD_DUMPED
    status: int  # the exit status, or the signal


def phase_of(unit: Json, job_type: str = "") -> Phase | None:
    """By its properties alone. `job_type` is of the queued job.

    None: only its last job can tell a failed start from a stop.
    """
    state = unit["ActiveState"]
    down = state in {"inactive", "failed"}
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
    """By `systemctl freeze`, of the unit or of its slice."""
    up = unit["ActiveState"] not in {"inactive", "failed"}
    return up and unit.get("FreezerState", "").startswith(("frozen", "freezing"))


def _crashed(unit: Json) -> bool | None:
    if unit.get("Result") in _FAULTS:
        return True
    began = _began(unit)
    processes = _processes(unit)
    if not processes:
        return None
    if max(processes).exited < began:
        return True  # it woke for an automatic restart, which the start limit refused
    if unit["ActiveEnterTimestampMonotonic"] < began:
        return _start_failed(unit, processes)
    succeeded = (unit["ExecMainCode"], unit["ExecMainStatus"]) == (os.CLD_EXITED, 0)
    if unit.get("RemainAfterExit") and (succeeded or unit["Type"] == "oneshot"):
        return False  # it outlived its process, so only a stop can have ended it
    main_exited: int = unit["ExecMainExitTimestampMonotonic"]
    return 0 < main_exited <= int(unit["ActiveExitTimestampMonotonic"])


def _start_failed(unit: Json, processes: list[_Process]) -> bool | None:
    """The unit never became active, so there is no order of events to go by."""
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
    """Those that the last start ran and that have exited."""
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
    """When this invocation began, on the monotonic clock."""
    began = _began(unit)
    if phase is Phase.CRASHED and not _restarts_directly(unit):
        # Waiting for an automatic restart also counts as leaving `inactive`.
        began = min(began, unit["ConditionTimestampMonotonic"] or began)
    return began / 1e6 if began else None


def _began(unit: Json) -> int:
    left_inactive: int = unit["InactiveExitTimestampMonotonic"]
    if not _restarts_directly(unit):
        return left_inactive
    # It never passes through `inactive`, but each start clears the times of its commands.
    starts = [
        started for kind in _START_COMMANDS for *_, started, _, _, _, _, _ in unit.get(kind, ())
    ]
    starts.append(unit.get("ExecMainStartTimestampMonotonic", 0))
    return max(left_inactive, min(filter(None, starts), default=0))


def _restarts_directly(unit: Json) -> bool:
    return unit.get("RestartMode") == "direct"
