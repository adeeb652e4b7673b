"""At default settings, a server in use is cured every time, and as fast as the first time."""

from dataclasses import fields, replace

import pytest

from tests.simulation.scenario import MINUTE, Scenario
from tests.simulation.world import simulate

FAULTS = 5
DEFAULT_INTERVAL_S = 30
NO_MISHAPS = {field.name: None for field in fields(Scenario) if field.name.endswith("_every_s")}
TEN_MINUTES_APART = Scenario(
    controls=("unit",),
    fronts=(None,),
    quirks=(None,),
    server_counts=(1,),
    target_counts=(1,),
    slots=(1,),
    loads=(0.02,),
    faults=("garbage",),
    faults_at_s=tuple((5 + 10 * n) * MINUTE for n in range(FAULTS)),
    steady_user=True,
    incurable_share=0,
    relapse_share=0,
    endless_share=0,
    looping_share=0,
    odd_share=0,
    crash_in_restart_share=0,
    default_settings=True,
    **NO_MISHAPS,
)


@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxied"])
@pytest.mark.parametrize("server", ["llamacpp", "ollama"])
def test_five_faults_ten_minutes_apart_are_each_cured_as_fast_as_the_first(server, proxied):
    scenario = replace(TEN_MINUTES_APART, servers=(server,), proxied=proxied)
    world = simulate(scenario, seed=0, hours=55 / 60)
    cures_s = world.services["s0"].cures_s
    assert world.seen["fault garbage"] == world.seen["fault over"] == len(cures_s) == FAULTS
    # Without the proxy, a fault may come just before a probe or just after one.
    assert max(cures_s) - min(cures_s) <= (1 if proxied else DEFAULT_INTERVAL_S)
    assert world.seen["alert held"] == 0
    assert (world.seen["steady user: garbage"] == 0) == proxied
