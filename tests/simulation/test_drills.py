"""Drills keep the referee's rules, and the referee notices a drill that does not."""

from dataclasses import replace

import pytest

from probed.daemon.drill import Drill
from probed.model.units import Attempt
from tests.simulation.referee import Violation
from tests.simulation.scenario import MINUTE
from tests.simulation.test_guards import CALM
from tests.simulation.world import simulate

SEED, HOURS = 0, 2
IDLE = replace(CALM, drill_every_s=10 * MINUTE, called_off_share=0)
WORLDS = {
    "idle": IDLE,
    "in use": replace(IDLE, visit_every_s=MINUTE, called_off_share=0.5),
    "faults": replace(IDLE, faults=("garbage",), fault_every_s=40 * MINUTE),
}


@pytest.mark.parametrize("world", WORLDS)
def test_drills_pass_and_do_no_harm(world):
    assert simulate(WORLDS[world], SEED, HOURS).seen["drill passed"] > 0


async def at_once(_):
    return ""


@pytest.mark.parametrize(
    ("where", "name", "broken", "world", "rule"),
    [
        (Drill, "call_off", lambda _: None, "in use", "drill"),
        (Drill, "_reply", at_once, "idle", "drill"),
        (Drill, "_want", lambda *_: None, "idle", "drill"),
        (Attempt, "counts", True, "faults", "cure"),
    ],
    ids=["cannot be called off", "passes unconfirmed", "never restarts", "spends the budget"],
)
def test_the_simulation_fails_with_a_drill_that(where, name, broken, world, rule, monkeypatch):
    monkeypatch.setattr(where, name, broken)
    with pytest.raises(Violation) as caught:
        simulate(WORLDS[world], SEED, HOURS)
    assert caught.value.rule == rule
