"""Where several holds stand, the time and the command that are shown really bring a restart."""

from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.model.units import Phase
from probed.recovery.events import Paused, Resumed
from tests.support.machine import ERROR, GARBAGE, OK, Machine

BROKEN = [GARBAGE] * 3
CASES = {  # the restarts that were spent, the paused target, and the length of its pause
    "a pause alone": (0, "chat", 600),
    "another target's pause": (0, "code", 600),
    "a short pause in a cooldown": (1, "chat", 10),
    "a short pause, and no budget": (3, "chat", 600),
    "a long pause, and no budget": (3, "code", 9000),
}


def paused(restarts, target, pause_s):
    machine = Machine(targets=("chat", "code"), grace_s=0)
    while machine.restarts < restarts:
        machine.probe(GARBAGE, after=10)
    machine.apply(Paused(target, machine.now + pause_s))
    return machine, machine.probe(*BROKEN)


@pytest.mark.parametrize("case", CASES)
def test_the_restart_comes_at_the_time_shown_and_no_sooner(case):
    machine, view = paused(*CASES[case])
    assert view.held.hold == "paused"
    before = machine.restarts
    machine.probe(GARBAGE, after=view.wait.until - machine.now - 1)
    assert machine.restarts == before
    machine.probe(GARBAGE, after=1)
    assert machine.restarts == before + 1


@pytest.mark.parametrize("case", CASES)
def test_the_command_shown_brings_the_restart(case):
    machine, view = paused(*CASES[case])
    before, refill = machine.restarts, "--refill" in view.wait.resume
    assert refill == (before > 0)
    machine.apply(Resumed(view.wait.resume[0], refill))
    machine.probe(GARBAGE)
    assert machine.restarts == before + 1


def test_both_the_pause_and_what_outlasts_it_are_named():
    reason = paused(3, "chat", 600)[1].wait.reason
    assert reason == "an operator paused chat; also, probed now tries only once every 1h"


@pytest.mark.parametrize("policy", [{"dry_run": True}, {"max_restarts": 0}])
def test_a_hold_without_end_leaves_no_time_and_no_resume(policy):
    machine = Machine(**policy)
    machine.apply(Paused("chat", machine.now + 60))
    wait = machine.probe(*BROKEN).wait
    assert (wait.until, wait.resume) == (None, ())


def test_no_resume_is_offered_in_grace_which_it_does_not_end():
    machine = Machine()
    machine.start()
    assert machine.probe(*[ERROR] * 3, after=60).wait.reason.startswith("it started 3m ago")
    machine.apply(Paused("chat", machine.now + 6000))
    assert machine.view().wait.resume == ()


@pytest.mark.parametrize(("dry_run", "then"), [(False, "restarts"), (True, "counts as unhealthy")])
def test_a_first_failure_promises_a_restart_only_if_one_would_come(dry_run, then):
    reason = Machine(dry_run=dry_run).probe(OK, GARBAGE).reason
    assert reason.endswith(f"failed once, {then} after 3 in a row")


def test_a_crash_loop_names_the_unit():
    machine = Machine(dry_run=True)
    machine.see(phase=Phase.CRASHED)
    view = machine.probe(*[replace(ERROR, cause=Cause.CRASH_LOOP)] * 3)
    assert view.reason == "llm.service exits soon after each start"


def test_each_check_before_a_restart_is_a_sentence():
    machine = Machine()
    machine.probe(*BROKEN)
    checks = machine.recoveries[0].preconditions.values()
    assert [each[0].isupper() and each.endswith(".") for each in checks] == [True] * 4
