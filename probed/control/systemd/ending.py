"""How a unit's last run ended, by its journal or by its properties. No I/O.

systemd unloads an inactive unit that nothing refers to, and then shows it as if it had never run.
"""

import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from probed.control.systemd.phase import STOP_JOBS
from probed.model import Json

_CLEAN_SIGNALS = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE})


class Ending(Enum):
    STOP = auto()  # a stop job, or `reset-failed`
    EXITED = auto()  # with success, and no job
    KILLED = auto()  # by a signal that systemd counts as success, and no job
    FAILED = auto()  # by itself, or in its start
    NOT_STARTED = auto()  # a start left it down: a dependency failed, or a condition was unmet
    UNKNOWN = auto()


# From systemd's catalog.
_BY_MESSAGE_ID = {
    "7ad2d189f7e94e70a38c781354912448": Ending.EXITED,
    "d9b373ed55a64feb8242e02dbe79a49c": Ending.FAILED,
    "0e4284a0caca4bfc81c0bb6786972673": Ending.NOT_STARTED,
}


@dataclass(frozen=True, slots=True)
class LastRun:
    ending: Ending
    invocation: str = ""  # empty if it is not known to have run
    began: int = 0  # monotonic microseconds
    left: int = 0  # when it began to go down; 0 for a stop that found it down


def of_properties(ending: Ending, unit: Json) -> LastRun:
    began = unit.get("InactiveExitTimestampMonotonic", 0)
    left = unit.get("ActiveExitTimestampMonotonic", 0)
    if left < began:
        left = unit.get("InactiveEnterTimestampMonotonic", 0)
    if ending is Ending.EXITED and unit.get("ExecMainCode") == os.CLD_KILLED:
        ending = Ending.KILLED
    return LastRun(ending, unit.get("InvocationID", b"").hex(), began, left)


def by_order(unit: Json) -> LastRun:
    """Of an inactive unit. On a stop it leaves `active` before its process exits."""
    run = of_properties(Ending.STOP, unit)
    checked = unit["ConditionTimestampMonotonic"]
    if checked > unit["InactiveEnterTimestampMonotonic"] and not unit["ConditionResult"]:
        return replace(run, ending=Ending.NOT_STARTED)
    exited = unit.get("ExecMainExitTimestampMonotonic", 0)
    # A stop during the wait for `Restart=` has the exit before `began`.
    first = run.began < exited <= unit["ActiveExitTimestampMonotonic"]
    if first and not unit["RemainAfterExit"]:
        if unit["ExecMainCode"] == os.CLD_EXITED and unit["ExecMainStatus"] == 0:
            return replace(run, ending=Ending.EXITED)
        if unit["ExecMainCode"] == os.CLD_KILLED and unit["ExecMainStatus"] in _CLEAN_SIGNALS:
            return replace(run, ending=Ending.KILLED)
    return run


def by_journal(entries: Iterable[Json]) -> LastRun:
    """From the manager's entries about one unit, oldest first."""
    run, signalled = LastRun(Ending.UNKNOWN), False
    for entry in entries:
        at = int(entry["__MONOTONIC_TIMESTAMP"])
        invocation = entry.get("INVOCATION_ID") or entry.get("USER_INVOCATION_ID")
        if invocation and invocation != run.invocation:
            run, signalled = LastRun(Ending.UNKNOWN, str(invocation), at), False
        signalled |= "Sent signal SIGTERM" in str(entry.get("MESSAGE"))  # `systemctl kill`
        if ending := _ending_after(entry, run.ending):
            run = replace(run, ending=ending, left=run.left or at)
    return replace(run, ending=Ending.KILLED) if signalled and run.ending is Ending.EXITED else run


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
