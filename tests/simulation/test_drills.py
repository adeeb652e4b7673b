"""Drills keep the referee's rules, and the referee notices a drill that does not."""

from dataclasses import fields, replace

import pytest

from probed.daemon.drill import Drill
from probed.model.units import Attempt
from tests.simulation.referee import Violation
from tests.simulation.scenario import MINUTE, Scenario
from tests.simulation.world import simulate

SEED, HOURS = 0, 1.5
NO_MISHAPS = {field.name: None for field in fields(Scenario) if field.name.endswith("_every_s")}
IDLE = Scenario(
    servers=("llamacpp",),
    controls=("unit",),
    fronts=(None,),
    quirks=(None,),
    server_counts=(1,),
    target_counts=(1,),
    loads=(0.05,),
    incurable_share=0,
    relapse_share=0,
    endless_share=0,
    crash_in_restart_share=0,
    called_off_share=0,
    **NO_MISHAPS | {"drill_every_s": 10 * MINUTE},
)
WORLDS = {
    "idle": IDLE,
    "in use": replace(IDLE, visit_every_s=5 * MINUTE),
    "called off": replace(IDLE, called_off_share=0.5),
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
        (Drill, "call_off", lambda _: None, "called off", "drill"),
        (Drill, "_reply", at_once, "idle", "drill"),
        (Drill, "_want", lambda *_: None, "idle", "drill"),
        (Attempt, "excused", False, "faults", "cure"),
    ],
    ids=["cannot be called off", "passes unconfirmed", "never restarts", "spends the budget"],
)
def test_the_simulation_fails_with_a_drill_that(where, name, broken, world, rule, monkeypatch):
    monkeypatch.setattr(where, name, broken)
    with pytest.raises(Violation) as caught:
        simulate(WORLDS[world], SEED, HOURS)
    assert caught.value.rule == rule
