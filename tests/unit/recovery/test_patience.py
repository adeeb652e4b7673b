"""Extra rounds, and models that have never passed, in the evidence."""

from dataclasses import replace

from probed.model.causes import Cause
from probed.model.probes import ProbeResult, Signs
from tests.support.machine import GARBAGE, OK, Machine, silence

ERROR = ProbeResult(cause=Cause.SERVER_ERROR)
UNPROVEN = replace(GARBAGE, never_passed=True)


def test_extra_rounds_count_an_error_once_in_each_retry_interval():
    machine = Machine()
    assert machine.probe(*[ERROR] * 10, after=1, extra=True).state == "suspect"
    assert machine.probe(ERROR, after=1, extra=True).state == "restarting"


def test_a_scheduled_round_just_after_an_extra_one_adds_nothing():
    machine = Machine()
    machine.probe(ERROR)
    machine.probe(ERROR, after=5, extra=True)
    assert machine.probe(ERROR, after=0.1).state == "suspect"


def test_a_model_that_each_error_reloads_is_counted_no_faster():
    machine = Machine()
    machine.probe(*[replace(ERROR, just_loaded=True)] * 10, after=1, extra=True)
    assert machine.restarts == 0


def test_a_silence_is_counted_from_its_end():
    machine = Machine()
    machine.probe(*[silence(Signs.STILL)] * 4, after=30, took_s=30, extra=True)
    assert machine.restarts == 0
    machine.probe(silence(Signs.STILL), after=30, took_s=30, extra=True)
    assert machine.restarts == 1


def test_a_blip_that_an_extra_round_found_is_no_flakiness_even_if_a_scheduled_one_sees_it():
    machine = Machine()
    for _ in range(20):
        machine.probe(ERROR, after=30, extra=True)
        machine.probe(ERROR, OK, after=5)
    assert machine.restarts == 0


def test_extra_passes_do_not_hide_flakiness():
    machine = Machine()
    for _ in range(5):
        machine.probe(*[OK] * 10, after=3, extra=True)
        machine.probe(ERROR, after=3)
    assert machine.restarts == 1


def test_the_blips_of_a_model_that_has_never_passed_do_not_add_up():
    machine = Machine()
    machine.probe(*[ERROR, *[UNPROVEN] * 5] * 10, after=30)
    assert machine.restarts == 0


def test_nor_do_crashes_between_which_it_answers():
    machine = Machine()
    for crashes in range(1, 6):
        machine.start(auto_restarts=crashes)
        machine.probe(UNPROVEN)
    assert not machine.unit.crash_looping


def test_a_model_that_has_passed_confirms_the_cure_of_both():
    machine = Machine()
    machine.probe(*[{"base": replace(ERROR, never_passed=True), "chat": ERROR}] * 3)
    view = machine.probe({"base": UNPROVEN, "chat": OK})
    assert (view.state, machine.outcomes) == ("healthy", ["cured"])
