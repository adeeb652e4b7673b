"""The whole world, one day for each seed. SIMULATED_DAYS=100 runs that many seeds."""

import os
from collections import Counter

import pytest

from tests.simulation.scenario import FAULTS, HOUR, PROXIED, Scenario
from tests.simulation.world import simulate

pytestmark = pytest.mark.timeout(1800)  # in CI it gets only the CPU that other tests leave

DAYS = int(os.environ.get("SIMULATED_DAYS", 3))
# A probe every 30 s makes a day dear, so that box is small and one seed in ten has it.
AT_DEFAULTS = Scenario(default_settings=True, server_counts=(1,), target_counts=(1,))
WITH_GPUS = Scenario(drill_every_s=6 * HOUR, gpu_share=1, gpu_fault_every_s=HOUR)


def scenario_of(seed):
    if seed % 5 == 2:
        return WITH_GPUS
    return AT_DEFAULTS if seed % 10 == 1 else Scenario(drill_every_s=6 * HOUR)


@pytest.mark.parametrize("seed", range(DAYS), ids="seed{}".format)
def test_no_harm_is_done_and_every_outage_is_told_and_cured_in_time(seed):
    world = simulate(scenario_of(seed), seed, hours=24)
    assert all(service.greetings for service in world.services.values())


@pytest.mark.parametrize("seed", range(DAYS // 10 or 1), ids="seed{}".format)
def test_the_same_holds_for_an_hour_behind_the_proxy(seed):
    simulate(PROXIED, seed, hours=1)


EVENTFUL = Scenario(
    server_counts=(2,),
    incurable_share=0.06,
    endless_share=0.8,
    fault_every_s=HOUR / 3,
    visit_every_s=HOUR / 3,
    stop_every_s=6 * HOUR,
    restart_every_s=6 * HOUR,
    pause_every_s=6 * HOUR,
    drill_every_s=3 * HOUR,
    reload_every_s=2 * HOUR,
    crash_every_s=3 * HOUR,
    clock_step_every_s=2 * HOUR,
)
EXPECTED = {
    *EVENTFUL.servers,
    *EVENTFUL.controls,
    *(f"fault {kind}" for kind in FAULTS),
    *(f"restart of {kind}" for kind in FAULTS if kind != "blip"),
    *(f"held by {hold}" for hold in ("pause", "cooldown", "budget", "giving up", "a turn")),
    *(f"user: {outcome}" for outcome in ("ok", "gave up", "full", "garbage", "errors", "reset")),
    *(f"alert {kind}" for kind in ("unhealthy", "restarted", "held", "gave_up", "recovered")),
    *("held by another restart", "2 on one server", "incurable", "endless reply", "slow load"),
    *("swap", "idle unload", "unload by probed", "declared turn", "report"),
    *("stop", "pause", "resume", "reload", "crash", "crash in a restart", "clock step"),
    *(
        "freeze",
        "failed stop",
        "restart by hand",
        "starved",
        "killed by a probe",
        "held by precondition",
    ),
    *("overlapping requests", "relapse", "long probe", "alert crashed"),
    *("restart for a drill", "drill passed", "drill failed", "drill refused"),
    *(f"proxy {status}" for status in (502, 503, 504)),
}


def test_each_kind_of_fault_hold_and_mishap_occurs():
    seen = Counter()
    for seed in range(30):
        seen += simulate(EVENTFUL, seed, hours=6).seen
        if seen.keys() >= EXPECTED:
            break
    assert EXPECTED - seen.keys() == set()


def test_a_seed_gives_the_same_history_again():
    first, again, other = (simulate(EVENTFUL, seed, hours=2).history for seed in (0, 0, 1))
    assert any("restart of" in line for line in first)
    assert first == again
    assert first != other
