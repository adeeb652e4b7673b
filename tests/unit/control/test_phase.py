"""Endings that the test box cannot produce. tests/e2e/test_manager.py has the rest, for real."""

import os
import signal

import pytest

from probed.control.systemd.phase import Ending, LastRun, failed_status, phase_of, started_at
from probed.model.units import Phase

S = 1_000_000
# Started at 10 s, told to stop at 100 s, killed at 190 s.
KILLED_AFTER_SIGTERM = {
    "LoadState": "loaded",
    "ActiveState": "failed",
    "SubState": "failed",
    "Result": "timeout",
    "InactiveExitTimestampMonotonic": 10 * S,
    "ExecMainStartTimestampMonotonic": 10 * S,
    "ActiveEnterTimestampMonotonic": 10 * S,
    "ActiveExitTimestampMonotonic": 100 * S,
    "ExecMainExitTimestampMonotonic": 190 * S,
    "ExecMainCode": os.CLD_KILLED,
    "ExecMainStatus": signal.SIGKILL,
    "KillSignal": signal.SIGTERM,
    "TimeoutStartUSec": 30 * S,
    "TimeoutStopUSec": 90 * S,
}
NEVER_ACTIVE = {"ActiveEnterTimestampMonotonic": 0, "ActiveExitTimestampMonotonic": 0}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, Phase.STOPPED),
        # A child was killed for memory, and systemd then stopped the main process.
        ({"Result": "oom-kill"}, Phase.CRASHED),
        # Sub-states of systemd 254 and later.
        ({"ActiveState": "activating", "SubState": "auto-restart-queued"}, Phase.CRASHED),
        ({"SubState": "failed-before-auto-restart"}, Phase.CRASHED),
        ({"ActiveState": "refreshing", "SubState": "mounting"}, Phase.RUNNING),
        # The server had extended its start's time-out, so this SIGTERM may be anyone's.
        (NEVER_ACTIVE, None),
        ({**NEVER_ACTIVE, "TimeoutStartUSec": 90 * S}, Phase.CRASHED),
        # A process in a GPU driver that outlives SIGKILL.
        ({"ExecMainExitTimestampMonotonic": 0}, None),
    ],
)
def test_phase_of(changes, expected):
    assert phase_of({**KILLED_AFTER_SIGTERM, **changes}) is expected


def test_the_last_job_outweighs_the_order_of_events():
    assert (
        failed_status(KILLED_AFTER_SIGTERM, "system", LastRun(Ending.FAILED)).phase is Phase.CRASHED
    )
    out_of_memory = {**KILLED_AFTER_SIGTERM, "Result": "oom-kill"}
    assert failed_status(out_of_memory, "system", LastRun(Ending.STOP)).phase is Phase.STOPPED


def ran(started, exited):
    return [("/bin/x", ["/bin/x"], False, 0, started, 0, exited, 7, os.CLD_EXITED, 0)]


# First started at 10 s. It crashed at 100 s, and systemd 254 started it again at 105 s.
RESTARTED_DIRECTLY = {
    **KILLED_AFTER_SIGTERM,
    "RestartMode": "direct",
    "ActiveState": "active",
    "SubState": "running",
    "ConditionTimestampMonotonic": 10 * S,
    "ExecStartPre": ran(105 * S, 107 * S),
    "ExecMainStartTimestampMonotonic": 107 * S,
    "ExecMainExitTimestampMonotonic": 0,
}


@pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.CRASHED])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 105),
        ({"ExecStartPre": ran(105 * S, 0), "ExecMainStartTimestampMonotonic": 0}, 105),
        ({"ExecStartPre": []}, 107),
        ({"RestartMode": "normal"}, 10),
    ],
)
def test_a_direct_restart_is_a_new_start(phase, changes, expected):
    assert started_at({**RESTARTED_DIRECTLY, **changes}, phase) == expected


def test_a_direct_restart_that_fails_to_start_is_a_crash():
    killed = {
        "ActiveState": "failed",
        "Result": "signal",
        "ExecMainExitTimestampMonotonic": 109 * S,
    }
    assert phase_of({**RESTARTED_DIRECTLY, **killed}) is Phase.CRASHED


@pytest.mark.parametrize("state", ["freezing", "frozen", "frozen-by-parent"])
def test_frozen_is_stopped(state):
    assert phase_of({**RESTARTED_DIRECTLY, "FreezerState": state}) is Phase.STOPPED
