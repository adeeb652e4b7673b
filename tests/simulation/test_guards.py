"""Without any one of its guards, probed breaks a rule, in a world made to need that guard."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from probed.activity import signs, skipping
from probed.daemon import stored, supervisor
from probed.daemon.target import TargetLoop
from probed.model.probes import ProbeResult, Signs
from probed.model.units import Phase
from probed.notify import rules
from probed.notify.channels import Channel
from probed.probe import request
from probed.probe.assess import ProbeAssessment
from probed.probe.followups import greeting
from probed.probe.followups.deep import DeepProbes
from probed.probe.followups.long_prompt import LongPrompt
from probed.probe.progress import ProgressMonitor
from probed.recovery import evidence, holds, leaks, ledger, machine, preconditions, runs, state
from probed.recovery.evidence import ModelEvidence
from probed.servers import llamacpp
from probed.store.ledger import Ledger
from tests.simulation.referee import Violation
from tests.simulation.scenario import DAY, HOUR, LONG_GARBAGE, MINUTE, Scenario
from tests.simulation.world import simulate

SEED, HOURS = 0, 3
SETTINGS = {
    "interval": 2 * MINUTE,
    "timeout": 30,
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
    fronts=(None,),
    quirks=(None,),
    server_counts=(1,),
    target_counts=(1,),
    slots=(2,),
    loads=(0.05,),
    incurable_share=0,
    relapse_share=0,
    endless_share=0,
    starved_share=0,
    overlapping_share=0,
    stops=("stop",),
    restart_every_s=None,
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


def garbage_at(*minutes):
    settings = SETTINGS | {"interval": MINUTE, "restart_window": HOURS * HOUR}
    moments = tuple(minute * MINUTE for minute in minutes)
    return replace(CALM, faults=("garbage",), faults_at_s=moments, settings=settings)


INCURABLE = broken_by("garbage", incurable_share=1, settings=SETTINGS | {"cooldown": 10 * MINUTE})
CROWDED = replace(CALM, slots=(1,), visit_every_s=MINUTE)
# Neither counters nor a unit, and no bytes until a reply is whole.
UNSTREAMED = replace(CROWDED, servers=("openai",), controls=("command",), streamed_share=0)
# The first load needs no grace, since the URL has yet to answer.
LOADS = replace(CALM, loads=(0.6,), restart_every_s=10 * MINUTE)
PLAIN = replace(CALM, servers=("openai",))
STARVED = replace(CROWDED, starved_share=1)
STOPS = replace(CALM, stop_every_s=10 * MINUTE)
OVERLAPS = broken_by("garbage", slots=(1,), visit_every_s=1, overlapping_share=1, overlapping_s=DAY)
LONG_GRACE = replace(
    INCURABLE, settings=SETTINGS | {"grace": HOUR / 2}, loads=(0.001,), fault_every_s=1
)
LEAK = replace(CALM, controls=("container",), memory="leak")
WORLDS = {
    "loads": LOADS,
    "slow loads": replace(LOADS, loads=(2.5,)),
    "blips": broken_by("blip"),
    "crowds": replace(CALM, slots=(1,), visit_every_s=MINUTE, settings=SETTINGS | {"turn_wait": 0}),
    "relapses": broken_by("garbage", relapse_share=1),
    "cures that hold": garbage_at(20, 50, 80, 110, 140),
    "relapses and a cure": garbage_at(20, 30, 40, 70, 80),
    "incurable": INCURABLE,
    "incurable, short window": replace(
        INCURABLE, settings=INCURABLE.settings | {"restart_window": 45 * MINUTE}
    ),
    "crashes of probed": replace(INCURABLE, crash_in_restart_share=1),
    "stops": STOPS,
    "pauses": broken_by("garbage", pause_every_s=MINUTE),
    "endless replies": broken_by("garbage", endless_share=1),
    "flaky": broken_by("flaky"),
    "crash loops": broken_by("crash_loop"),
    "wrong port": replace(CALM, mistake="wrong port"),
    "wrong unit": broken_by("garbage", mistake="wrong unit"),
    "unstreamed": UNSTREAMED,
    "unstreamed, behind a proxy": replace(
        UNSTREAMED, fronts=("side proxy",), settings=SETTINGS | {"turn_wait": MINUTE}
    ),
    "crowds behind a proxy": replace(CROWDED, fronts=("proxy",)),
    "minds hang-ups": replace(CROWDED, quirks=("minds hang-ups",)),
    "spins": broken_by("spin", servers=("openai",)),
    "long jobs": replace(UNSTREAMED, controls=("unit",), settings=SETTINGS | {"turn_wait": MINUTE}),
    "bare 503s": broken_by("bare 503", settings=SETTINGS | {"grace": HOUR / 2}, loads=(0.01,)),
    "long prompts": replace(garbage_at(60), faults=(LONG_GARBAGE,)),
    "short context": replace(garbage_at(1), faults=(LONG_GARBAGE,), incurable_share=1),
    "batches": replace(CROWDED, quirks=("batches",)),
    "broken metrics": replace(CROWDED, quirks=("broken metrics",)),
    "slow metrics": replace(CROWDED, quirks=("slow metrics",)),
    "starved": STARVED,
    "restarts by hand": replace(
        PLAIN, controls=("command",), loads=(0.6,), restart_every_s=10 * MINUTE
    ),
    "two graces": replace(LOADS, target_counts=(2,), second_graces=(0.1,)),
    "dies on logprobs": replace(PLAIN, quirks=("dies on logprobs",)),
    "leaks": replace(PLAIN, quirks=("leaks",)),
    "thinks": replace(PLAIN, quirks=("thinks",)),
    "freezes": replace(STOPS, stops=("freeze",)),
    "failed stops": replace(STOPS, stops=("failed stop",)),
    "socket": replace(CALM, fronts=("socket",), visit_every_s=HOUR / 2),
    "socket proxy": replace(CALM, fronts=("socket proxy",), visit_every_s=HOUR / 2),
    "renames": broken_by("garbage", pause_every_s=MINUTE, renamed_share=1),
    "container": broken_by("dead", controls=("container",), stop_every_s=HOUR),
    "long grace": LONG_GRACE,
    "errors in grace": replace(LONG_GRACE, faults=("errors",)),
    "leak": LEAK,
    "leak, in use": replace(LEAK, slots=(4,), chat_every_s=20),
    "cache": replace(LEAK, memory="cache"),
    "never passed": replace(INCURABLE, fault_every_s=1, loops_before_passing=True),
    "floods from the start": replace(INCURABLE, fault_every_s=1),
    "500s and 429s": broken_by("mixed"),
    "exits": broken_by("exit"),
    "exits of a container": broken_by("exit", controls=("container",)),
    "overlaps": replace(OVERLAPS, settings=SETTINGS | {"turn_wait": HOUR}),
    "Ollama in use": replace(
        OVERLAPS, servers=("ollama",), settings=SETTINGS | {"max_verdict_age": DAY}
    ),
}


def blind_to_stops(unit, status, now, real=runs.unit_seen):
    stopped = status.phase is Phase.STOPPED
    return real(unit, replace(status, phase=Phase.CRASHED) if stopped else status, now)


def waiting_for_turns(wait_s, real=ledger.limits):
    return lambda unit: replace(real(unit), turn_wait_s=wait_s)


def busy_is_a_failure(model, *_):
    return evidence._failed(model, model.latest)


def erasing_failures(model, policy, now, real=evidence._busy):
    return real(replace(model, failure=None, streak=0, recent=()), policy, now)


def excusing_errors(model, result, real=evidence._failed):
    return model if model.in_grace(time.monotonic()) else real(model, result)


def forgetting_garbage(model, result, real=evidence._failed):
    return replace(real(model, result), garbage=0)


def all_garbage(model, result, real=evidence._failed):
    return replace(real(model, result), garbage=model.streak + 1)


def ignoring_exits(unit, status, real=runs._stop_or_crash):
    return real(unit, replace(status, exited=False))


def as_if_asked(unit, status):
    return replace(status, unasked=False)


def waiting_for_a_lull(use, *args, real=skipping.skip_reason, **options):
    return real(replace(use, count=0), *args, **options)


def leaving_the_queue(*args, real=request.deadlines):
    return real(*args)._replace(leave_queue=0)


def any_miss(probes, trial, state, miss):
    return miss is not None


def always(*_):
    return True


def nothing(*_, **__):
    return None


def never_guessing(*args, real=evidence.add_result, **_):
    return real(*args)


def forgetting_stops(*, stopped_run, **fields):
    return state.Unit(**fields)


async def send_nothing(*_):
    pass


STILL_IF_CONNECTED = SimpleNamespace(**Signs.__members__ | {"CONNECTED": Signs.STILL})
NEVER_PASSED = property(lambda result: result.never_passed and result.verdict == "degenerate")
PER_TOKEN = replace(llamacpp._GAUGES, per_batch=False)

# Where the guard is, what takes its place, the world, and the rule that is then broken.
GUARDS = {
    "grace": (ModelEvidence, "in_grace", nothing, "loads", "loading"),
    "visible loading": (evidence, "_stretch_grace", lambda t, *_: t, "slow loads", "loading"),
    "confirmation": (ModelEvidence, "sustained", lambda t, _: t.streak > 0, "blips", "healthy"),
    "busy": (evidence, "_busy", busy_is_a_failure, "crowds", "healthy"),
    "cooldown": (holds, "_cooldown", nothing, "incurable", "cooldown"),
    "doubling": (holds, "DOUBLINGS_MAX", 0, "incurable", "cooldown"),
    "budget": (holds, "_budget", nothing, "relapses and a cure", "budget"),
    "giving up": (holds, "_gave_up", nothing, "incurable, short window", "gave up"),
    "ledger": (Ledger, "merge", lambda *_: {}, "crashes of probed", "cooldown"),
    "operator's stop": (runs, "unit_seen", blind_to_stops, "stops", "stopped"),
    "pause": (holds, "_pause", nothing, "pauses", "paused"),
    "turn": (ledger, "limits", waiting_for_turns(0), "endless replies", "turn"),
    "bound on turns": (ledger, "limits", waiting_for_turns(DAY), "endless replies", "cure"),
    "flakiness": (evidence, "FLAKY_WINDOW", 1, "flaky", "untold"),
    "crash loop": (state, "CRASH_LOOP_CRASHES", float("inf"), "crash loops", "untold"),
    "alerts": (Channel, "send", send_nothing, "incurable", "untold"),
    "wrong unit": (preconditions, "wrong_unit", nothing, "wrong unit", "wrong unit"),
    "never answered": (preconditions, "never_answered", nothing, "wrong port", "healthy"),
    "may be serving": (
        preconditions,
        "may_be_serving",
        nothing,
        "unstreamed, behind a proxy",
        "healthy",
    ),
    "connections": (signs, "Signs", STILL_IF_CONNECTED, "unstreamed", "healthy"),
    "gateway": (ProbeAssessment, "gateway_status", None, "crowds behind a proxy", "healthy"),
    "batch": (llamacpp, "_GAUGES", PER_TOKEN, "batches", "healthy"),
    "wait for a processor": (signs, "starved_of_cpu", nothing, "starved", "healthy"),
    "guessed grace": (machine, "add_result", never_guessing, "restarts by hand", "loading"),
    "longest grace": (runs, "with_longest_grace", lambda unit: unit, "two graces", "loading"),
    "plain request": (greeting, "_kept_plain", lambda record: record, "dies on logprobs", "trace"),
    "template": (greeting, "before_leak", nothing, "leaks", "healthy"),
    "freeze": (runs, "unit_seen", blind_to_stops, "freezes", "stopped"),
    "stored stop": (supervisor, "Unit", forgetting_stops, "failed stops", "stopped"),
    "idle socket": (TargetLoop, "_skip_idle_socket", send_nothing, "socket", "trace"),
    "renamed pause": (stored, "follow_renames", nothing, "renames", "paused"),
    "truth in grace": (evidence, "_failed", excusing_errors, "errors in grace", "untold"),
    "garbage ends grace": (evidence, "_failed", forgetting_garbage, "long grace", "cure"),
    "errors keep grace": (evidence, "_failed", all_garbage, "errors in grace", "grace"),
    "a cure that held": (ledger, "HOLD_INTERVALS", 1000, "cures that hold", "cure"),
    "trial of a cure": (ledger, "HOLD_INTERVALS", 0, "relapses", "cooldown"),
    "relapse": (ledger, "_relapse", lambda unit, _: (unit, []), "relapses", "gave up"),
    "many cures": (ledger, "RECURRING_WINDOWS", 0, "cures that hold", "untold"),
    "pressing leak": (leaks, "PRESSING_SHARE", 0, "leak", "cure"),
    "leak with room left": (leaks, "PRESSING_SHARE", 1, "leak", "healthy"),
    "evidence past a 429": (evidence, "_busy", erasing_failures, "500s and 429s", "untold"),
    "witness of a stop": (runs, "_stop_or_crash", as_if_asked, "exits", "untold"),
    "restart on exit": (runs, "_stop_or_crash", ignoring_exits, "exits", "untold"),
    "place in the queue": (request, "deadlines", leaving_the_queue, "overlaps", "untold"),
    "no hang-up": (request, "deadlines", leaving_the_queue, "minds hang-ups", "hang-up"),
    "a spin for nobody": (signs, "nobody_connected", nothing, "spins", "untold"),
    "a waiting client": (signs, "nobody_connected", always, "long jobs", "healthy"),
    "long probe": (LongPrompt, "due_size", nothing, "long prompts", "untold"),
    "a size that passed": (DeepProbes, "_is_failure", any_miss, "short context", "never passed"),
    "later turns": (ProgressMonitor, "began_earlier", always, "overlaps", "cure"),
    "ten uses": (skipping, "skip_reason", waiting_for_a_lull, "Ollama in use", "untold"),
    "an earlier pass": (ProbeResult, "unproven", False, "never passed", "never passed"),
    "certain garbage": (ProbeResult, "unproven", NEVER_PASSED, "floods from the start", "untold"),
    "proven cure": (rules, "_cured", always, "incurable", "false cure"),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulation_fails_without(guard, monkeypatch):
    where, name, without, world, rule = GUARDS[guard]
    monkeypatch.setattr(where, name, without)
    with pytest.raises(Violation) as caught:
        simulate(WORLDS[world], SEED, HOURS)
    assert caught.value.rule == rule
    assert f"seed={SEED}, hours={HOURS})" in caught.value.__notes__[-1]


# What must have happened, in worlds where `unhealthy` is not the measure.
SIGNS = {
    "unstreamed, behind a proxy": "proxy 504",
    "dies on logprobs": "restart of dead",
    "leaks": "alert template",
    "short context": "alert deep",
    "long prompts": "restart of garbage on long prompts",
    "never passed": "alert never_passed",
    "exits": "restart of exit",
    "exits of a container": "restart of exit",
    "cures that hold": "alert recurring",
    "relapses": "alert gave_up",
    "relapses and a cure": "held by budget",
    "long grace": "alert gave_up",
    "leak": "restart for its memory",
    "leak, in use": "restart for its memory",
    "socket": "idle exit",
    "socket proxy": "idle exit",
}


@pytest.mark.parametrize("world", WORLDS)
def test_with_its_guards_probed_restarts_only_what_is_broken(world):
    scenario = WORLDS[world]
    seen = simulate(scenario, SEED, HOURS).seen
    if scenario.mistake:
        assert seen["alert misconfigured"] > 0
    elif world in SIGNS:
        assert seen[SIGNS[world]] > 0
    elif (scenario.fault_every_s or scenario.faults_at_s) and scenario.faults != ("blip",):
        assert seen["alert unhealthy"] > 0
    else:
        assert seen["alert unhealthy"] == 0


def test_a_probe_reloads_a_model_with_load_options_only_rarely():
    scenario = replace(CROWDED, servers=("ollama",), quirks=("load options",))
    assert simulate(scenario, SEED, HOURS).seen["alert probe_reloads"] > 0


@pytest.mark.parametrize(("control", "front"), [("container", None), ("command", "proxy")])
def test_a_starved_server_is_left_alone_in_a_container_or_behind_a_proxy(control, front):
    scenario = replace(STARVED, controls=(control,), fronts=(front,))
    assert simulate(scenario, SEED, HOURS).seen["starved"] > 0


def test_hidden_reasoning_still_passes_after_somebody_else_starts_the_server():
    scenario = replace(WORLDS["thinks"], restart_every_s=10 * MINUTE)
    assert simulate(scenario, SEED, HOURS).seen["restart by hand"] > 0


def test_a_load_that_outlasts_grace_behind_a_closed_port_survives_a_crash_of_probed():
    scenario = replace(
        WORLDS["slow loads"],
        restart_every_s=None,
        servers=("openai",),
        stop_every_s=5 * MINUTE,
        crash_every_s=10 * MINUTE,
    )
    assert simulate(scenario, SEED, 2 * HOURS).seen["alert restarted"] == 0
