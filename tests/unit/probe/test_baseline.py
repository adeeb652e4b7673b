import math
from dataclasses import replace

import pytest

from probed.detect import Token
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.units import Run
from probed.probe.learned import KIND, RECORDS_MAX
from probed.probe.models import LoadedModels, Uses
from tests.support.pretend import GREETING, Watch, says


async def shifted(watch, *shifts):
    results = []
    for watch.send.shift in shifts:
        results.append(await watch.probe())
    return results


async def test_three_good_probes_make_a_baseline_that_outlives_probed():
    watch = Watch()
    await watch.probes(2)
    assert watch.baseline is None
    await watch.probe()
    learned = watch.baseline
    assert (learned.fingerprint.text, learned.tokens_per_s) == (GREETING, 30)
    assert learned.first_token_s == 0.1
    watch.restart_probed()
    assert watch.baseline == learned


async def test_a_healthy_probe_is_one_request_and_no_write():
    watch = await Watch().settle()
    writes = watch.memory.writes
    for number in range(100):
        if number == 50:
            watch.restart_probed()
        result = await watch.probe()
        assert (result.cause, result.warnings, result.drift, len(watch.asks)) == (None, {}, 0, 1)
    assert (watch.memory.writes, watch.idle_checks) == (writes, 0)


async def test_a_baseline_is_learned_without_a_store():
    watch = Watch()
    watch.models = LoadedModels(watch.target, None, Uses())
    assert Warn.DRIFT in (await shifted(watch, 0, 0, 0, 2))[-1].warnings


async def test_replies_that_disagree_are_not_learned():
    watch = Watch()
    assert "no baseline yet" in (await shifted(watch, 0, 2, 0, 0))[-1].advice
    assert watch.baseline is None
    assert (await shifted(watch, 0, 0))[-1].drift == 0


async def test_rambling_that_the_detector_passes_is_not_learned():
    watch = Watch()
    watch.send.quirk = lambda ask: says("It was the best of times and", finish_reason="length")
    assert [result.cause for result in await watch.probes(5)] == [None] * 5
    assert watch.baseline is None


async def test_drift_alone_is_a_warning_with_figures():
    watch = await Watch().settle()
    calm, moved = await shifted(watch, 0.49, 0.6)
    assert calm.warnings == {}
    assert (moved.cause, moved.drift) == (None, pytest.approx(0.6))
    assert "moved by 0.60 from the baseline" in moved.warnings[Warn.DRIFT]


async def test_the_baseline_does_not_slide():
    watch = await Watch().settle()
    results = await shifted(watch, *(step / 100 for step in range(100)))
    assert all(Warn.DRIFT in result.warnings for result in results[51:])


async def test_noise_while_learning_raises_the_threshold():
    results = await shifted(Watch(), 0.4, 0, 0, 0.7, 0.9)
    assert [bool(result.warnings) for result in results] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("greetings", "settings", "drifts"),
    [
        (["Hello", "Hello", "Hello"], {}, True),
        (["Hello", "Hi", "Hello"], {}, False),
        (["Hello", "Hello", "Hello"], {"extra_body": {"options": {"temperature": 1}}}, False),
    ],
)
async def test_without_logprobs_a_reply_that_never_varied_drifts_when_it_changes(
    greetings, settings, drifts
):
    watch = Watch(**settings)
    watch.send.logprobs = False
    for watch.send.greeting in [*greetings, "Good day"]:
        result = await watch.probe()
    assert (Warn.DRIFT in result.warnings) == drifts


async def test_a_probability_of_zero_can_be_stored():
    watch = Watch()
    token = Token("Hello", 0.0, (("Hello", 0.0), ("Hi", -math.inf)))
    watch.send.quirk = lambda ask: says("Hello", tokens=(token,))
    await watch.probes(3)
    watch.restart_probed()
    assert (await watch.probe()).drift == 0


def reconfigure(**settings):
    def change(watch):
        watch.target = replace(watch.target, **settings)
        watch.restart_probed()

    return change


@pytest.mark.parametrize(
    "change",
    [
        lambda watch: setattr(watch, "version", "2"),
        lambda watch: setattr(watch, "model", Model(name="smol", digest="new")),
        lambda watch: setattr(watch, "model", Model(name="other")),
        lambda watch: watch.models.rebaseline(),
        reconfigure(prompt="Greet me"),
        reconfigure(max_tokens=64),
        reconfigure(extra_body={"seed": 1}),
        reconfigure(url="http://other.invalid"),
    ],
)
async def test_a_new_subject_begins_a_new_baseline(change):
    watch = Watch()
    watch.model = Model(name="smol", digest="old")
    await watch.settle()
    change(watch)
    watch.send.shift, watch.send.speed = 2, 5
    assert not any(result.warnings for result in await watch.probes(6))
    assert watch.baseline.tokens_per_s == 5


@pytest.mark.parametrize(
    "change",
    [
        lambda watch: setattr(watch, "version", ""),
        lambda watch: setattr(watch, "model", Model(name="smol", digest="now known")),
        lambda watch: setattr(watch, "run", Run()),
        lambda watch: setattr(watch, "run", Run("second", by_probed=True)),
        reconfigure(interval=5),
    ],
)
async def test_the_baseline_stands_through(change):
    watch = await Watch().settle()
    change(watch)
    assert all(Warn.DRIFT in result.warnings for result in await shifted(watch, 2, 2, 2, 2))


async def test_its_own_restart_is_remembered_as_such():
    watch = await Watch().settle()
    watch.run = Run("second", by_probed=True)
    await watch.probe()
    watch.restart_probed()
    watch.run = Run("second")
    assert Warn.DRIFT in (await shifted(watch, 2))[0].warnings


async def test_a_foreign_start_renews_the_reply_but_not_the_speed():
    watch = await Watch().settle()
    watch.run, watch.send.speed = Run("second"), 5
    results = await shifted(watch, 2, 2, 2, 2)
    assert not any(Warn.DRIFT in result.warnings for result in results)
    assert (results[-1].drift, watch.baseline.tokens_per_s) == (0, 30)
    assert Warn.SLOW in results[-1].warnings


async def test_a_server_that_comes_back_different_and_worse_is_not_learned():
    watch = await Watch().settle()
    old = watch.baseline
    watch.run, watch.send.knows = Run("second"), set()
    results = await shifted(watch, *[2] * 6)
    assert all(result.cause is None for result in results)
    assert all("used to pass" in result.warnings[Warn.DRIFT] for result in results[2:])
    assert (watch.baseline, len(watch.asks)) == (old, 1)


async def test_questions_still_count_after_a_foreign_start_that_changed_nothing():
    watch = await Watch().settle()
    watch.run = Run("second")
    await watch.probes(3)
    watch.send.knows = set()
    assert (await shifted(watch, 2))[0].cause is Cause.WRONG_ANSWER


async def test_a_rebaseline_during_a_probe_is_not_undone():
    watch = Watch()
    await watch.probes(2)
    watch.send.quirk = lambda ask: watch.models.rebaseline()
    await watch.probe()
    assert watch.baseline is None
    assert {kind for kind, _ in watch.memory.pages} == {"passed_models"}


async def test_a_rebaseline_spares_other_targets():
    watch = await Watch(name="chat/b").settle()
    Watch(name="chat", memory=watch.memory).models.rebaseline()
    watch.restart_probed()
    assert watch.baseline


async def test_the_stored_baselines_are_bounded_and_spare_the_models_in_use():
    watch = await Watch().settle()
    for number in range(RECORDS_MAX + 10):
        for watch.model in (Model(name=f"guest-{number}"), Model(name="smol")):
            await watch.probe()
    passed = [watch.memory.get("passed_models", key) for key in watch.memory.keys("passed_models")]
    assert list(map(len, passed)) == [RECORDS_MAX] * 2
    assert len(watch.memory.pages) == RECORDS_MAX + 2
    watch.restart_probed()
    assert watch.baseline


async def test_an_unreadable_baseline_is_learned_anew():
    watch = await Watch().settle()
    stored = watch.memory.get(KIND, "chat/smol")
    stored["record"]["baseline"] = {"fingerprint": 3}
    watch.memory.put(KIND, "chat/smol", stored)
    watch.restart_probed()
    assert watch.baseline is None
    assert (await watch.settle()).baseline
