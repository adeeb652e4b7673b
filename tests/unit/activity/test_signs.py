"""Busy or hung, from a series of looks."""

from dataclasses import replace

import pytest

from probed.activity.samples import WorkSample
from probed.activity.signs import Signal, judge_silence
from probed.activity.usage import serves_others
from probed.model.probes import Signs
from probed.model.servers import Progress

STILL, RISING = [5] * 5, [1, 2, 3, 4, 5]


def looks(steps=None, cpu=None, flows=None, running=1, took_s=0.0):
    """One look a second. Each series that is left out cannot be read."""
    count = len(steps or cpu or flows)
    return [
        WorkSample(
            at=at,
            progress=Progress({"steps": steps[at]}, running) if steps and steps[at] else None,
            progress_took_s=took_s,
            cpu_s=cpu and cpu[at],
            flows=flows and {7: flows[at]},
        )
        for at in range(count)
    ]


STREAM = [(sent, 100) for sent in RISING]
SCRAPER = [(sent, sent) for sent in RISING]
PROVEN = {Signal.CPU, Signal.BYTES}


@pytest.mark.parametrize(
    ("during", "proven", "signs"),
    [
        pytest.param(looks(RISING), (), Signs.COUNTERS, id="counters move"),
        pytest.param(looks([1, 2, 2, 2, 2]), (), Signs.COUNTERS, id="counters move in lumps"),
        pytest.param(looks(STILL), (), Signs.STILL, id="counters stand still"),
        pytest.param(looks([5, 4, 3, 2, 1]), (), Signs.STILL, id="a gauge only falls"),
        pytest.param(looks(STILL, RISING), PROVEN, Signs.STILL, id="counters overrule a spin"),
        pytest.param(looks([1, 2, 2, 2, 2], running=0), (), Signs.STILL, id="nothing runs"),
        pytest.param(looks([1, 2, 3, 3, 3], running=None), (), Signs.COUNTERS, id="no gauge"),
        pytest.param(looks([5, 0, 0, 5, 0], RISING), (), Signs.INDIRECT, id="prefill blocks them"),
        pytest.param(looks(STILL, RISING, took_s=1), (), Signs.INDIRECT, id="prefill delays them"),
        pytest.param(looks(cpu=RISING), (), Signs.INDIRECT, id="CPU time moves"),
        pytest.param(looks(cpu=[1, 2, 2, 2, 2]), PROVEN, Signs.STILL, id="only for our own prompt"),
        pytest.param(
            looks(cpu=[1, 1.01, 1.02, 1.03, 1.04]), PROVEN, Signs.STILL, id="scrapes' CPU"
        ),
        pytest.param(looks(cpu=STILL), (), Signs.NONE, id="a container's wrapper"),
        pytest.param(looks(flows=STREAM), (), Signs.INDIRECT, id="a reply streams"),
        pytest.param(looks(flows=SCRAPER), PROVEN, Signs.CONNECTED, id="a scraper keeps alive"),
        pytest.param(looks(flows=[(1, 1)] * 4 + [(9, 1)]), PROVEN, Signs.CONNECTED, id="one burst"),
        pytest.param(looks(cpu=STILL, flows=SCRAPER), PROVEN, Signs.STILL, id="frozen under users"),
        pytest.param([], PROVEN, Signs.NONE, id="no look was had"),
    ],
)
def test_silence(during, proven, signs):
    assert judge_silence([], during, proven).signs is signs


def test_counters_that_moved_between_two_probes_are_work():
    assert judge_silence(looks([4, 5]), looks(STILL), ()).signs is Signs.COUNTERS


def test_counters_that_moved_as_the_probe_arrived_are_not():
    assert judge_silence(looks([4, 4]), looks(STILL), ()).signs is Signs.STILL


@pytest.mark.parametrize(
    ("seen", "engine_answers", "signs"),
    [
        pytest.param(looks([1, 2, 3]), False, Signs.COUNTERS, id="work began after the probes"),
        pytest.param(looks([5, 5, 5]), True, Signs.COUNTERS, id="a prefill in a live engine"),
        pytest.param(looks([5, 5, 5], [1, 2, 3]), False, Signs.STILL, id="a wedged request"),
        pytest.param(looks([5], running=0), True, Signs.STILL, id="idle"),
        pytest.param(looks(cpu=[1, 2, 3]), True, Signs.INDIRECT, id="CPU time"),
        pytest.param(looks(cpu=[1, 2, 2]), True, Signs.NONE, id="threads wind down"),
        pytest.param(looks(flows=STREAM[:3]), True, Signs.INDIRECT, id="a reply streams"),
    ],
)
def test_turn(seen, engine_answers, signs):
    assert serves_others(seen, engine_answers=engine_answers).signs is signs


@pytest.mark.parametrize(
    ("name", "signs"),
    [
        ("tokens_total", Signs.NONE),
        ("smol/vllm:kv_cache_usage_perc", Signs.COUNTERS),
        ("smol/slot0.decoded", Signs.COUNTERS),
    ],
)
def test_only_a_total_that_rises_and_falls_is_distrusted(name, signs):
    during = [WorkSample(at=at, progress=Progress({name: at % 2}, 1)) for at in range(5)]
    assert judge_silence([], during, ()).signs is signs


@pytest.mark.parametrize(
    ("steps", "waiting", "flows", "signs"),
    [
        (RISING, [0] * 5, None, Signs.STILL),
        (RISING, [0, 0, 1, 0, 0], None, Signs.STILL),
        (RISING, [0] * 5, SCRAPER, Signs.STILL),
        (RISING, [1] * 5, None, Signs.COUNTERS),
        (RISING, [0] * 5, STREAM, Signs.COUNTERS),
        (STILL, [0] * 5, None, Signs.BATCH),
    ],
)
def test_a_schedulers_counters_excuse_only_with_a_queue_or_output(steps, waiting, flows, signs):
    during = [
        replace(each, progress=replace(each.progress, waiting=queued, before_output=True))
        for each, queued in zip(looks(steps, flows=flows), waiting, strict=True)
    ]
    assert judge_silence([], during, ()).signs is signs


@pytest.mark.parametrize(("cores", "signs"), [(0.2, Signs.INDIRECT), (1, Signs.SPINS)])
def test_a_server_that_waits_more_than_it_computes_does_not_spin(cores, signs):
    during = [
        replace(each, flows={}, cpu_wait_s=0.8 * each.at)
        for each in looks(cpu=[cores * at for at in RISING])
    ]
    assert judge_silence([], during, ()).signs is signs


@pytest.mark.parametrize(("waiting", "signs"), [(0, Signs.BATCH), (3, Signs.COUNTERS)])
def test_a_queue_of_requests_that_take_one_step_each_is_work(waiting, signs):
    during = [
        WorkSample(at=at, progress=Progress({"steps": steps}, 0, waiting, between_steps=True))
        for at, steps in enumerate([1, 2, 2, 2, 2])
    ]
    assert judge_silence([], during, ()).signs is signs
