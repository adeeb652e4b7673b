"""The state machine through 1,000 simulated days, and proof that each guard is needed."""

from collections import Counter
from dataclasses import replace

import pytest

from probed import recovery
from probed.model import Hold, Phase, State
from probed.recovery import evidence, machine, restraint
from probed.recovery.events import Checked, UnitSeen
from probed.store.ledger import Ledger
from tests.support.simulation import SimulatedBox, Violation

SEEDS, DAYS = range(100), 10


def simulate():
    seen = Counter()
    for seed in SEEDS:
        try:
            seen += SimulatedBox(seed).run(DAYS)
        except Violation as violation:
            violation.add_note(f"replay it with SimulatedBox({seed}).run({DAYS})")
            raise
    return seen


def test_restarts_are_restrained_and_every_curable_fault_is_cured_in_time():
    seen = simulate()
    faults = ["garbage", "flaky", "hang", "spin", "dead", "crash_loop"]
    expected = [f"restart of {fault}" for fault in faults]
    expected += [
        "attempt cured",
        "daemon crash",
        "clock step",
        Hold.COOLDOWN,
        Hold.BUDGET,
        Hold.TURN,
    ]
    expected += [State.STARTING, State.GAVE_UP, State.BUSY, State.STOPPED]
    assert {what: seen[what] for what in expected if seen[what] < 100} == {}


def step_blind_to_turns(unit, event, now):
    return machine.step(
        unit, replace(event, turn=None) if isinstance(event, Checked) else event, now
    )


def step_blind_to_stops(unit, event, now):
    if isinstance(event, UnitSeen) and event.status.phase is Phase.STOPPED:
        event = UnitSeen(replace(event.status, phase=Phase.CRASHED))
    return machine.step(unit, event, now)


def limits_with_endless_turns(unit, limits=restraint.limits):
    return replace(limits(unit), turn_wait_s=float("inf"))


def nothing(*_):
    return None


GUARDS = {
    "grace": (evidence, "in_grace", nothing, {"grace", "healthy"}),
    "visible loading": (evidence, "_stretch_grace", lambda track, *_: track, {"healthy"}),
    "confirmation": (evidence, "sustained", lambda track, _: track.streak > 0, {"healthy"}),
    "busy": (evidence, "_busy", lambda t, *_: evidence._failed(t, t.latest), {"healthy"}),
    "cooldown": (restraint, "_cooldown", nothing, {"cooldown"}),
    "doubling": (restraint, "DOUBLINGS_MAX", 0, {"cooldown"}),
    "budget": (restraint, "_budget", nothing, {"budget"}),
    "giving up": (restraint, "_last_resort", nothing, {"gave up"}),
    "ledger": (Ledger, "merge", nothing, {"budget", "cooldown", "gave up"}),
    "operator's stop": (recovery, "step", step_blind_to_stops, {"stopped"}),
    "turn": (recovery, "step", step_blind_to_turns, {"turn"}),
    "bound on turns": (restraint, "limits", limits_with_endless_turns, {"cure"}),
    "flakiness": (evidence, "FLAKY_WINDOW", 1, {"cure"}),
    "crash loop": (recovery.state, "CRASH_LOOP_CRASHES", float("inf"), {"cure"}),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulation_fails_without(guard, monkeypatch):
    where, name, without, broken_rules = GUARDS[guard]
    monkeypatch.setattr(where, name, without)
    with pytest.raises(Violation) as caught:
        simulate()
    assert caught.value.rule in broken_rules
