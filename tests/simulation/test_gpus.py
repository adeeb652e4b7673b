"""probed keeps the rules about GPUs, and the referee notices when it does not."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from probed.daemon.gpu_use import ServerGpus
from probed.daemon.gpu_watch import GpuWatch
from probed.daemon.report import status
from probed.model.gpus import GpuFault, GpuFaultKind
from probed.model.status import State
from probed.notify.notifier import Notifier
from probed.probe import placement
from probed.probe.fallback import FallbackTracker
from probed.recovery import holds, ledger
from probed.recovery.state import Unit
from tests.simulation.referee import Violation
from tests.simulation.scenario import HOUR, MINUTE
from tests.simulation.test_guards import CALM, nothing
from tests.simulation.world import simulate

SEED, HOURS = 0, 1


def with_gpu(fault, **changes):
    faults = {"gpu_faults": (fault,), "gpu_faults_at_s": (10 * MINUTE,)}
    usual = {"gpu_share": 1, "escalating_share": 0, "gpu_faults_last_s": (HOUR,)}
    return replace(CALM, **faults | usual | changes)


GARBAGE = {"faults": ("garbage",), "faults_at_s": (30 * MINUTE,)}
IN_USE = {"long_replies_at_s": (9 * MINUTE,)}
BRIEF = {"gpu_faults_last_s": (20 * MINUTE,)}
# Each world, its alerts `gpu`, and all that probed does to the server in it.
WORLDS = {
    "lost": (with_gpu("lost"), 1, []),
    "reset": (with_gpu("needs a reset", escalating_share=1), 1, ["escalation"]),
    "mismatch": (with_gpu("mismatch", escalating_share=1), 1, []),
    "Xid": (with_gpu("Xid"), 1, []),
    "endless reading": (with_gpu("endless reading", **GARBAGE), 0, ["restart of garbage"]),
    "fallback": (with_gpu("fallback", controls=("container",)), 0, ["restart for its GPU"]),
    "in use": (with_gpu("fallback", **IN_USE), 0, ["restart for its GPU"]),
    "lasting fallback": (with_gpu("lasting fallback"), 0, ["restart for its GPU"]),
    "gone": (with_gpu("gone"), 1, []),
    "taken": (with_gpu("taken"), 0, []),
    "given back": (with_gpu("taken", **BRIEF), 0, ["restart for its GPU"]),
}


def steps(world):
    return [what for what in world.seen.elements() if what.startswith(("restart ", "escalation"))]


@pytest.mark.parametrize("name", WORLDS)
def test_probed_tells_of_a_gpu_and_takes_only_the_step_that_can_help(name):
    scenario, alerts, expected = WORLDS[name]
    world = simulate(scenario, SEED, HOURS)
    assert world.seen[f"GPU {scenario.gpu_faults[0]}"] == 1
    assert (world.seen["alert gpu"], steps(world)) == (alerts, expected)


def test_a_wedged_driver_changes_nothing_for_the_server_by_even_a_moment():
    wedged = with_gpu("wedged", **GARBAGE)
    worlds = [simulate(each, SEED, HOURS) for each in (wedged, replace(wedged, gpu_faults_at_s=()))]
    assert [world.seen["alert gpu"] for world in worlds] == [1, 0]
    assert steps(worlds[0]) == ["restart of garbage"]
    first, second = ([e for e in world.history if "gpu" not in e.lower()] for world in worlds)
    assert first == second
    assert worlds[0].services["s0"].greetings == worlds[1].services["s0"].greetings


def test_ollama_gets_one_restart_however_many_models_fall_back():
    late = {"gpu_faults_at_s": (45 * MINUTE,), "chat_every_s": 2 * MINUTE}
    world = simulate(with_gpu("lasting fallback", servers=("ollama",), **late), seed=1, hours=1.2)
    assert steps(world) == ["restart for its GPU"]


def seeing_faults(watch, reading, began, real=GpuWatch._take):
    real(watch, replace(reading, faults=(GpuFault(kind=GpuFaultKind.KERNEL, detail="?"),)), began)


def restarting_for_any_fault(gpus, key, real=ServerGpus.facts):
    return replace(real(gpus, key), restart_for="smol" if gpus.view().faults else None)


async def waiting_for_the_driver(gpus, *args, real=ServerGpus.find_owners):
    await gpus._watch._reader.read()
    await real(gpus, *args)


def never_giving_up(*args, real=status.describe):
    view = real(*args)
    return replace(view, state=State.UNHEALTHY) if view.state is State.GAVE_UP else view


def in_any_turn(*args, real=holds._cpu_fallback):
    return (due := real(*args)) and replace(due, needs_gap=False)


def no_obstacle(*_, **__):
    return ""


def in_one_run(tracker, history, seen, real=FallbackTracker.follow):
    return real(tracker, history, replace(seen, run=""))


# The guard, what takes its place, the world, and the rule that is then broken.
GUARDS = {
    "the alert": (Notifier, "about_gpus", nothing, "Xid", "GPU untold"),
    "a fault to alert of": (GpuWatch, "_take", seeing_faults, "taken", "sound GPU"),
    "sparing a sound server": (ServerGpus, "facts", restarting_for_any_fault, "Xid", "healthy"),
    "the driver's advice": (Unit, "gpu_fault", None, "lost", "futile"),
    "escalating": (ledger, "escalator", nothing, "reset", "next step"),
    "giving up": (status, "describe", never_giving_up, "lost", "next step"),
    "letting go": (GpuWatch, "released", nullcontext, "reset", "GPU held"),
    "reading aside": (
        ServerGpus,
        "find_owners",
        waiting_for_the_driver,
        "endless reading",
        "delay",
    ),
    "one restart": (FallbackTracker, "follow", in_one_run, "lasting fallback", "one restart"),
    "a gap": (holds, "_cpu_fallback", in_any_turn, "in use", "turn"),
    "a free GPU": (placement, "obstacle", no_obstacle, "taken", "no GPU to return to"),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulation_fails_without(guard, monkeypatch):
    where, name, without, world, rule = GUARDS[guard]
    monkeypatch.setattr(where, name, without)
    with pytest.raises(Violation) as caught:
        simulate(WORLDS[world][0], SEED, HOURS)
    assert caught.value.rule == rule
