"""Where one run of a server ends, and who began the next."""

from dataclasses import replace

from probed.model.units import Phase, UnitStatus
from probed.recovery.events import Joined, Left, Resumed, UnitSeen
from probed.recovery.runs import current_run
from probed.recovery.state import Unit
from tests.support.machine import GARBAGE, OK, POLICY, REFUSED, Machine


def run_of(machine):
    return current_run(machine.unit, "chat")


def under_a_command():
    """No service manager names its runs."""
    machine = Machine()
    machine.unit, machine.start = Unit(key="key", name="the command"), lambda: None
    machine.apply(Joined("chat", replace(POLICY, grace_s=0)))
    machine.apply(UnitSeen(UnitStatus(phase=Phase.RUNNING, assumed=True)))
    return machine


def test_a_run_is_probeds_only_if_its_restart_began_it():
    machine = Machine()
    machine.probe(OK, *[GARBAGE] * 3)
    assert (run_of(machine).by_probed, run_of(machine).passed) == (True, False)
    machine.probe(OK)
    assert (run_of(machine).by_probed, run_of(machine).passed) == (True, True)
    machine.start()
    assert (run_of(machine).by_probed, run_of(machine).passed) == (False, False)


def test_a_later_probed_knows_that_the_run_was_its_own_and_has_passed():
    machine = Machine()
    machine.probe(*[GARBAGE] * 3, OK)
    run = run_of(machine)
    machine.apply(Left("chat"))
    machine.apply(Joined("chat", POLICY, passed_run=run.id))
    assert run_of(machine) == run


def test_without_a_service_manager_a_run_ends_when_the_server_is_down():
    machine = under_a_command()
    machine.probe(OK)
    first = run_of(machine)
    machine.probe(GARBAGE, after=1)
    assert run_of(machine) == first
    machine.probe(REFUSED, after=1)
    assert (run_of(machine).id != first.id, run_of(machine).passed) == (True, False)


def test_without_a_service_manager_resume_makes_the_run_the_operators():
    machine = under_a_command()
    machine.probe(*[GARBAGE] * 3, *[REFUSED] * 3, after=1)
    assert (machine.outcomes, run_of(machine).by_probed) == (["not_cured"], True)
    machine.apply(Resumed("chat"))
    assert not run_of(machine).by_probed


def test_an_end_without_evidence_is_not_blamed_on_a_restart_that_started_the_server():
    machine = Machine()
    machine.probe(OK, *[GARBAGE] * 3)
    machine.see(phase=Phase.STOPPED, name="llama.service", unasked=True)
    assert machine.unit.status.phase is Phase.STOPPED
    machine.see(phase=Phase.STOPPED, name="llama.service", unasked=True, exited=True)
    assert machine.unit.status.phase is Phase.CRASHED


def test_a_stop_is_forgotten_once_a_later_run_has_exited_by_itself():
    machine = Machine()
    machine.apply(UnitSeen(UnitStatus(phase=Phase.STOPPED, invocation="first")))
    assert machine.unit.stopped_run == "first"
    exited = UnitStatus(phase=Phase.STOPPED, invocation="second", unasked=True, exited=True)
    machine.apply(UnitSeen(exited))
    assert (machine.unit.status.phase, machine.unit.stopped_run) == (Phase.CRASHED, "")
