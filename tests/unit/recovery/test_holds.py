"""What holds a restart that is due, and how an attempt ends."""

from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.model.probes import Signs
from probed.model.units import Outcome, Phase
from probed.recovery import holds, ledger
from probed.recovery.events import Acted, Check, Checked, Joined, Left, Paused, Prepare, Resumed
from probed.recovery.planning import next_probe_s
from tests.support.machine import ASLEEP, ERROR, GARBAGE, OK, POLICY, REFUSED, Machine, silence

BROKEN = [GARBAGE] * 3


def hold(view):
    return view.state, view.held.hold


def restart_times(machine):
    first = machine.recoveries[0].attempt.began
    return [recovery.attempt.began - first for recovery in machine.recoveries]


def test_a_restart_is_a_success_only_after_an_ok():
    machine = Machine()
    assert machine.probe(*BROKEN, REFUSED, GARBAGE).state == "restarting"
    assert machine.outcomes == ["pending"]
    assert machine.probe(OK).state == "healthy"
    assert machine.outcomes == ["cured"]


def test_the_cooldown_doubles_then_probed_gives_up_and_tries_once_a_window():
    machine = Machine(grace_s=0)
    view = machine.probe(*[GARBAGE] * 800, after=10)
    assert restart_times(machine) == [0, 120, 360, 3960, 7560]
    assert view.state == "gave_up"
    assert machine.probe(OK).state == "healthy"
    assert machine.unit.uncured_attempts == 0


def test_resume_clears_gave_up_but_refills_no_budget():
    machine = Machine(grace_s=0, cooldown_s=0)
    assert machine.probe(*BROKEN * 4).state == "gave_up"
    machine.apply(Resumed("chat"))
    assert hold(machine.probe(GARBAGE)) == ("unhealthy", "budget")


def test_a_new_probed_goes_on_from_the_ledger():
    old = Machine(grace_s=0, cooldown_s=0)
    old.probe(*BROKEN * 4)
    new = Machine(attempts=tuple(old.ledger.values()))
    assert new.view().state == "gave_up"
    new.probe(*BROKEN)
    assert new.restarts == 0


def test_an_attempt_that_probed_died_before_making_is_no_success():
    old = Machine()
    old.probe(*BROKEN)
    new = Machine(attempts=(old.recoveries[0].attempt,))
    assert new.outcomes == ["failed"]
    assert hold(new.probe(*BROKEN)) == ("unhealthy", "cooldown")


def test_a_lost_ledger_costs_one_cooldown():
    machine = Machine()
    machine.unit = replace(machine.unit, ledger_lost_at=machine.now)
    assert hold(machine.probe(*BROKEN)) == ("unhealthy", "cooldown")
    assert machine.probe(GARBAGE, after=120).state == "restarting"


def test_dry_run_only_says_what_it_would_do():
    view = Machine(dry_run=True).probe(*BROKEN)
    assert hold(view) == ("unhealthy", "dry_run")
    assert "would restart llm.service" in view.held.reason


def in_grace(**policy):
    machine = Machine(**policy)
    machine.start()
    return machine


def all_holds(machine):
    return [held.hold for held in holds.decide(machine.unit, "chat", machine.now).holds]


def test_grace_is_shown_when_a_restart_follows_at_its_end():
    machine = in_grace()
    held = machine.probe(*[ERROR] * 3).held
    assert (held.hold, held.until) == ("grace", machine.now + POLICY.grace_s)
    assert machine.probe(ERROR, after=POLICY.grace_s).state == "restarting"


@pytest.mark.parametrize(
    ("policy", "shown"), [({"dry_run": True}, "dry_run"), ({"max_restarts": 0}, "budget")]
)
def test_a_hold_without_end_is_shown_before_grace(policy, shown):
    machine = in_grace(**policy)
    held = machine.probe(*[ERROR] * 3).held
    assert (held.hold, held.until) == (shown, None)
    assert all_holds(machine) == [shown, "grace"]


def test_a_unit_out_of_reach_is_shown_before_grace():
    machine = in_grace()
    machine.see(phase=Phase.UNKNOWN, detail="the bus is down")
    assert hold(machine.probe(*[ERROR] * 3)) == ("unhealthy", "denied")


@pytest.mark.parametrize(
    ("pause_s", "order"), [(60, ["grace", "paused"]), (6000, ["paused", "grace"])]
)
def test_of_a_pause_and_grace_the_one_that_ends_last_is_shown(pause_s, order):
    machine = in_grace()
    machine.apply(Paused("chat", machine.now + pause_s))
    machine.probe(*[ERROR] * 3)
    assert all_holds(machine) == order


def test_a_drill_of_a_stopped_unit_is_refused_with_a_reason():
    machine = Machine()
    machine.probe(OK)
    assert holds.drill_refusal(machine.unit, "chat", machine.now) == ""
    machine.see(phase=Phase.STOPPED)
    assert holds.drill_refusal(machine.unit, "chat", machine.now) == "llm.service is stopped"


def test_a_sibling_instance_holds_the_restart_for_as_long_as_it_is_in_the_way():
    machine = Machine()
    machine.see(phase=Phase.CRASHED, sibling="llm@b.service is starting")
    assert hold(machine.probe(*[REFUSED] * 3)) == ("unhealthy", "proof")
    machine.see(sibling="")
    assert machine.probe(REFUSED).state == "restarting"


def test_a_stopped_unit_stays_stopped_and_gets_grace_when_started():
    machine = Machine()
    machine.probe(GARBAGE, GARBAGE)
    machine.see(phase=Phase.STOPPED, invocation="")
    assert machine.probe(*[REFUSED] * 30, after=600).state == "stopped"
    machine.start()
    assert machine.probe(*[REFUSED] * 3).state == "starting"
    assert machine.restarts == 0


def test_a_stopped_unit_whose_server_answers_is_the_wrong_unit():
    machine = Machine()
    machine.see(phase=Phase.STOPPED)
    assert machine.probe(OK).state == "misconfigured"


@pytest.mark.parametrize(("phase", "held"), [(Phase.MISSING, "no_unit"), (Phase.UNKNOWN, "denied")])
def test_a_unit_out_of_reach_says_what_to_do(phase, held):
    machine = Machine()
    machine.see(phase=phase, detail="do this")
    view = machine.probe(*BROKEN)
    assert hold(view) == ("unhealthy", held)
    assert view.held.reason == "do this"


def test_a_refusal_costs_no_budget_and_is_tried_again():
    machine = Machine()
    machine.acted = Acted(Outcome.DENIED, "polkit says no")
    view = machine.probe(*BROKEN * 3)
    assert (hold(view), machine.restarts) == (("unhealthy", "denied"), 1)
    assert ledger.spent(machine.unit, machine.now) == []
    machine.acted = Acted()
    assert machine.probe(GARBAGE, after=120).state == "restarting"


def test_a_turn_holds_a_restart_until_turn_wait_even_if_it_holds_the_only_slot():
    machine = Machine()
    machine.turn = True
    assert hold(machine.probe(*BROKEN)) == ("unhealthy", "turn")
    assert hold(machine.probe(silence(Signs.COUNTERS), after=299)) == ("unhealthy", "turn")
    assert machine.probe(silence(Signs.COUNTERS), after=1).state == "restarting"


def test_each_failure_waits_for_turns_anew():
    machine = Machine()
    machine.turn = True
    machine.probe(*BROKEN, OK)
    assert hold(machine.probe(*BROKEN, after=1000)) == ("unhealthy", "turn")


def test_pausing_one_target_holds_the_unit_that_it_shares():
    machine = Machine(targets=("chat", "code"))
    machine.apply(Paused("code", machine.now + 60))
    assert hold(machine.probe(*BROKEN)) == ("unhealthy", "paused")
    assert machine.probe(GARBAGE, after=60).state == "restarting"


def test_targets_that_share_a_unit_share_its_strictest_budget():
    machine = Machine(cooldown_s=0)
    machine.apply(Joined("code", replace(POLICY, max_restarts=1, cooldown_s=0)))
    assert hold(machine.probe(*BROKEN, OK, *BROKEN)) == ("gave_up", "budget")


def test_only_the_target_that_failed_confirms_the_cure_unless_it_is_gone():
    machine = Machine(targets=("chat", "code"))
    machine.probe(*BROKEN)
    machine.probe(OK, target="code")
    assert machine.outcomes == ["pending"]
    machine.apply(Left("chat"))
    machine.probe(OK, target="code")
    assert machine.outcomes == ["cured"]


def test_a_model_that_is_not_loaded_again_ends_recovery_as_asleep():
    machine = Machine()
    assert machine.probe(*BROKEN, {"": ASLEEP}, on_demand=True).state == "asleep"
    assert machine.outcomes == ["asleep"]


def test_one_broken_model_is_unloaded_first_and_its_unit_restarted_second():
    machine = Machine(cooldown_s=0)
    one_broken = {"a": replace(GARBAGE, can_unload=True), "b": OK}
    machine.probe(*[one_broken] * 3, {"b": OK}, {"b": OK}, *[one_broken] * 3, on_demand=True)
    assert [recovery.attempt.method for recovery in machine.recoveries] == ["unload", "restart"]
    assert len(ledger.spent(machine.unit, machine.now)) == 2


def test_the_box_is_free_once_the_model_answers_and_the_fleet_once_it_is_cured():
    machine = Machine(grace_s=0)

    def needs():
        return holds.is_loading(machine.unit, machine.now), holds.needs_fleet_slot(
            machine.unit, machine.now
        )

    machine.probe(*BROKEN, REFUSED)
    assert needs() == (True, True)
    assert hold(machine.probe(GARBAGE, GARBAGE)) == ("unhealthy", "cooldown")
    assert needs() == (False, True)
    machine.probe(OK)
    assert needs() == (False, False)


def test_a_failure_is_confirmed_at_the_retry_interval():
    machine = Machine(dry_run=True)
    waits = [
        next_probe_s(machine.unit, "chat", machine.now)
        for _ in map(machine.probe, [OK, *BROKEN, replace(REFUSED, cause=Cause.AUTH)])
    ]
    assert waits == [30, 5, 5, 30, 30]


@pytest.mark.parametrize(("failure", "wait_s"), [(GARBAGE, 3), (silence(Signs.STILL), 5)])
def test_retries_run_from_start_to_start_except_after_a_timeout(failure, wait_s):
    machine = Machine()
    machine.probe(failure)
    assert next_probe_s(machine.unit, "chat", machine.now, took_s=2) == wait_s


def test_a_check_that_outlasts_turn_wait_begins_nothing_that_nobody_would_carry_out():
    machine = Machine()
    machine.turn = True
    machine.probe(*BROKEN)
    machine.now += 301
    check = Check("chat", machine.unit.epoch, machine.unit.turn_since, True, True)
    assert machine.apply(Checked(check, None, machine.usage)) == [Prepare(check)]
    assert not machine.unit.acting
    assert machine.probe(GARBAGE).state == "restarting"


def test_a_turn_gets_its_whole_wait_after_a_pause():
    machine = Machine()
    machine.turn = True
    machine.probe(*BROKEN)
    machine.apply(Paused("chat", machine.now + 1000))
    assert hold(machine.probe(GARBAGE, GARBAGE, after=600)) == ("unhealthy", "turn")


def test_a_flaky_target_shows_no_hold_once_no_restart_is_due():
    machine = Machine()
    machine.turn = True
    assert hold(machine.probe(*[OK, GARBAGE] * 5)) == ("unhealthy", "turn")
    assert machine.probe(OK).held is None


def test_restarts_of_a_server_that_held_no_model_do_not_add_up_to_giving_up():
    machine = Machine()
    for _ in range(4):
        machine.probe(*[{"": REFUSED}] * 3, {"": ASLEEP}, after=3600, on_demand=True)
    assert (machine.restarts, machine.unit.uncured_attempts) == (4, 0)


def test_a_wrong_unit_or_key_drains_no_pool():
    machine = Machine()
    assert machine.probe(*BROKEN, replace(REFUSED, cause=Cause.AUTH)).state == "misconfigured"
    machine.see(phase=Phase.STOPPED)
    assert machine.probe(ASLEEP).state == "misconfigured"
