"""What a restart costs, by whether its cure holds."""

from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Signs, Skip, Warn
from probed.recovery import holds, ledger
from probed.recovery.events import DrillWanted, Resumed
from tests.support.machine import ASLEEP, GARBAGE, OK, Machine, silence

BROKEN = [GARBAGE] * 3
IN_USE = ProbeResult(skip=Skip.IN_USE)


def cure(machine, sound_s=0, meanwhile=OK):
    """One fault, its restart, and a time without a fault."""
    restarts = machine.restarts
    machine.probe(*BROKEN, OK, after=5)
    assert machine.restarts == restarts + 1
    machine.probe(*[meanwhile] * (sound_s // 30), after=30)


def relapse_for(machine, seconds):
    """Each restart gives one good reply, and then garbage again."""
    for _ in range(seconds // 5):
        machine.probe(OK if machine.unit.pending else GARBAGE, after=5)


def spent(machine):
    return len(ledger.spent(machine.unit, machine.now))


@pytest.mark.parametrize("meanwhile", [OK, IN_USE, ASLEEP, silence(Signs.COUNTERS)])
def test_a_cure_that_holds_costs_no_budget_and_no_cooldown(meanwhile):
    machine = Machine(cooldown_s=3000)
    for _ in range(8):
        cure(machine, 450, meanwhile)
        assert spent(machine) == 0


@pytest.mark.parametrize(
    ("sound_s", "meanwhile"), [(420, OK), (900, silence(Signs.CONNECTED))], ids=["short", "unseen"]
)
def test_a_cure_that_is_not_seen_to_hold_costs_both(sound_s, meanwhile):
    machine = Machine(cooldown_s=3000)
    cure(machine, sound_s, meanwhile)
    assert (machine.probe(*BROKEN).held.hold, spent(machine)) == ("cooldown", 1)


def test_one_failed_probe_is_no_relapse_but_the_cure_must_hold_anew():
    machine = Machine()
    cure(machine, 300)
    machine.probe(GARBAGE, *[OK] * 14, after=30)
    assert (machine.unit.uncured_attempts, spent(machine)) == (0, 1)
    machine.probe(OK, after=30)
    assert spent(machine) == 0


def test_a_server_that_relapses_at_once_is_paced_and_given_up():
    machine = Machine()
    relapse_for(machine, 8000)
    first = machine.recoveries[0].attempt.began
    assert [each.attempt.began - first for each in machine.recoveries] == [0, 120, 360, 3960, 7560]
    view = machine.view()
    assert (view.state, view.reason.split(";")[0]) == (
        "gave_up",
        "5 restarts in a row helped only briefly",
    )


@pytest.mark.parametrize(("model", "uncured"), [("model", 1), ("another", 0)])
def test_another_target_can_see_the_same_model_relapse(model, uncured):
    machine = Machine(targets=("chat", "twin"))
    cure(machine)
    machine.probe(*[{model: GARBAGE}] * 3, target="twin")
    assert machine.unit.uncured_attempts == uncured


def test_a_drill_hides_no_relapse():
    machine = Machine(max_restarts=1)
    cure(machine)
    machine.apply(DrillWanted("chat"))
    machine.probe(OK, OK)
    assert [each.attempt.drill for each in machine.recoveries] == [False, True]
    assert machine.probe(*BROKEN).state == "gave_up"


def test_giving_up_on_relapses_outlives_probed_and_ends_with_resume():
    old = Machine()
    relapse_for(old, 600)
    new = Machine(attempts=tuple(old.ledger.values()))
    new.now = old.now
    assert (new.probe(*BROKEN).state, new.restarts) == ("gave_up", 0)
    new.apply(Resumed("chat"))
    view = new.probe(*BROKEN)
    assert (view.state, view.held.hold) == ("unhealthy", "budget")


def test_a_cure_that_held_is_remembered():
    old = Machine(max_restarts=1)
    cure(old, 450)
    new = Machine(attempts=tuple(old.ledger.values()), max_restarts=1)
    new.now = old.now
    assert new.probe(*BROKEN).state == "restarting"


def test_a_relapse_is_not_added_to_cures_that_held():
    machine = Machine()
    for _ in range(3):
        cure(machine, 450)
    cure(machine)
    assert machine.probe(*BROKEN).held.hold == "cooldown"
    assert machine.unit.uncured_attempts == 1


def test_nor_to_old_cures_of_which_the_ledger_does_not_say_whether_they_held():
    machine = Machine()
    for _ in range(3):
        cure(machine, 450)
    unknown = tuple(replace(each, held=False) for each in machine.unit.attempts)
    machine.unit, machine.now = replace(machine.unit, attempts=unknown), machine.now + 86400
    cure(machine)
    assert machine.probe(*BROKEN).held.hold == "cooldown"
    assert machine.unit.uncured_attempts == 1


def test_many_cures_are_told_of_until_they_are_long_past():
    machine = Machine()
    for _ in range(3):
        cure(machine, 3000)
    assert ledger.recurring(machine.unit, machine.now) == ""
    cure(machine, 450)
    assert "cured llm.service 4 times in 6h" in ledger.recurring(machine.unit, machine.now)
    assert ledger.recurring(machine.unit, machine.now + 4 * 3600) == ""


@pytest.mark.parametrize(("asked_for", "restarts"), [(False, 0), (True, 1)])
def test_a_restart_for_a_leak_waits_for_a_gap_unless_it_was_asked_for(asked_for, restarts):
    machine = Machine(restart_leaking=asked_for)
    machine.turn = True
    while machine.now < 103_000 and not machine.restarts:
        machine.probe(OK, after=30, leak="it grows")
    assert machine.restarts == restarts
    machine.turn = False
    machine.probe(OK, leak="it grows")
    assert machine.restarts == 1


@pytest.mark.parametrize(
    ("results", "nobody"),
    [
        (BROKEN, True),
        ([{"a": GARBAGE, "b": ASLEEP}] * 3, True),
        ([{"a": GARBAGE, "b": OK}] * 3, False),
        ([GARBAGE, OK] * 4 + [GARBAGE], False),
        ([ProbeResult(fatal_warning=Warn.DRIFT)] * 3, False),
        ([ProbeResult(cause=Cause.WRONG_ANSWER, only_deep=True)] * 3, False),
    ],
)
def test_who_serves_nobody(results, nobody):
    machine = Machine(dry_run=True)
    machine.probe(*results)
    assert holds.serves_nobody(machine.unit) is nobody
