"""Without any one of its guards, probed breaks a rule, in a world made to need that guard."""

from dataclasses import replace

import pytest

from probed.model import Phase
from probed.notify.channels import Channel
from probed.recovery import evidence, machine, restraint, state
from probed.store.ledger import Ledger
from tests.simulation.referee import Violation
from tests.simulation.scenario import DAY, HOUR, MINUTE, Scenario
from tests.simulation.world import simulate

SEED, HOURS = 0, 3
SETTINGS = {
    "interval": 2 * MINUTE,
    "retry_interval": 20,
    "failure_threshold": 3,
    "flaky_threshold": 5,
    "grace": 5 * MINUTE,
    "cooldown": 2 * MINUTE,
    "max_restarts": 3,
    "restart_window": 2 * HOUR,
    "turn_wait": 10 * MINUTE,
}
CALM = Scenario(
    servers=("llamacpp",),
    controls=("unit",),
    server_counts=(1,),
    target_counts=(1,),
    slots=(2,),
    loads=(0.05,),
    incurable_share=0,
    endless_share=0,
    fault_every_s=None,
    visit_every_s=None,
    stop_every_s=None,
    pause_every_s=None,
    reload_every_s=None,
    crash_every_s=None,
    clock_step_every_s=None,
    crash_in_restart_share=0,
    settings=SETTINGS,
)


def broken_by(fault, **changes):
    return replace(CALM, faults=(fault,), fault_every_s=10 * MINUTE, **changes)


INCURABLE = broken_by("garbage", incurable_share=1, settings=SETTINGS | {"cooldown": 10 * MINUTE})
WORLDS = {
    "loads": replace(CALM, loads=(0.6,)),
    "slow loads": replace(CALM, loads=(2.5,)),
    "blips": broken_by("blip"),
    "crowds": replace(CALM, slots=(1,), visit_every_s=MINUTE, settings=SETTINGS | {"turn_wait": 0}),
    "relapses": broken_by("garbage"),
    "incurable": INCURABLE,
    "incurable, short window": replace(
        INCURABLE, settings=INCURABLE.settings | {"restart_window": 45 * MINUTE}
    ),
    "crashes of probed": replace(INCURABLE, crash_in_restart_share=1),
    "stops": replace(CALM, stop_every_s=10 * MINUTE),
    "pauses": broken_by("garbage", pause_every_s=MINUTE),
    "endless replies": broken_by("garbage", endless_share=1),
    "flaky": broken_by("flaky"),
    "crash loops": broken_by("crash_loop"),
}


def blind_to_stops(unit, status, now, real=machine._unit_seen):
    stopped = status.phase is Phase.STOPPED
    return real(unit, replace(status, phase=Phase.CRASHED) if stopped else status, now)


def waiting_for_turns(wait_s, real=restraint.limits):
    return lambda unit: replace(real(unit), turn_wait_s=wait_s)


def busy_is_a_failure(track, *_):
    return evidence._failed(track, track.latest)


def nothing(*_):
    return None


async def send_nothing(*_):
    pass


# Where the guard is, what takes its place, the world, and the rule that is then broken.
GUARDS = {
    "grace": (evidence, "in_grace", nothing, "loads", "loading"),
    "visible loading": (evidence, "_stretch_grace", lambda t, *_: t, "slow loads", "loading"),
    "confirmation": (evidence, "sustained", lambda t, _: t.streak > 0, "blips", "healthy"),
    "busy": (evidence, "_busy", busy_is_a_failure, "crowds", "healthy"),
    "cooldown": (restraint, "_cooldown", nothing, "incurable", "cooldown"),
    "doubling": (restraint, "DOUBLINGS_MAX", 0, "incurable", "cooldown"),
    "budget": (restraint, "_budget", nothing, "relapses", "budget"),
    "giving up": (restraint, "_last_resort", nothing, "incurable, short window", "gave up"),
    "ledger": (Ledger, "merge", lambda *_: {}, "crashes of probed", "cooldown"),
    "operator's stop": (machine, "_unit_seen", blind_to_stops, "stops", "stopped"),
    "pause": (restraint, "_pause", nothing, "pauses", "paused"),
    "turn": (restraint, "limits", waiting_for_turns(0), "endless replies", "turn"),
    "bound on turns": (restraint, "limits", waiting_for_turns(DAY), "endless replies", "cure"),
    "flakiness": (evidence, "FLAKY_WINDOW", 1, "flaky", "untold"),
    "crash loop": (state, "CRASH_LOOP_CRASHES", float("inf"), "crash loops", "untold"),
    "alerts": (Channel, "send", send_nothing, "incurable", "untold"),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulation_fails_without(guard, monkeypatch):
    where, name, without, world, rule = GUARDS[guard]
    monkeypatch.setattr(where, name, without)
    with pytest.raises(Violation) as caught:
        simulate(WORLDS[world], SEED, HOURS)
    assert caught.value.rule == rule
    assert f"seed={SEED}, hours={HOURS})" in caught.value.__notes__[-1]


@pytest.mark.parametrize("world", WORLDS)
def test_with_its_guards_probed_restarts_only_what_is_broken(world):
    scenario = WORLDS[world]
    seen = simulate(scenario, SEED, HOURS).seen
    if scenario.fault_every_s and scenario.faults != ("blip",):
        assert seen["alert unhealthy"] > 0
    else:
        assert seen["alert unhealthy"] == 0


@pytest.mark.xfail(raises=Violation, strict=True, reason="a new probed gives such a load no grace")
def test_a_load_that_outlasts_grace_behind_a_closed_port_survives_a_crash_of_probed():
    scenario = replace(
        WORLDS["slow loads"],
        servers=("openai",),
        stop_every_s=5 * MINUTE,
        crash_every_s=10 * MINUTE,
    )
    assert simulate(scenario, SEED, 2 * HOURS).seen["alert restarted"] == 0
