from dataclasses import replace

import pytest

from probed.model.probes import Warn
from probed.model.units import Run
from probed.probe.assess import HELLO
from tests.support.pretend import GREETING, Watch, says


async def slow_at(watch, *speeds):
    found = []
    for watch.send.speed in speeds:
        found.append(Warn.SLOW in (await watch.probe()).warnings)
    return found


@pytest.mark.parametrize("greeting", [GREETING, "Hello"])
async def test_slow_takes_two_samples_in_a_row_and_ends_with_one(greeting):
    watch = Watch()
    watch.send.greeting = greeting
    await watch.settle()
    assert await slow_at(watch, 11, 11, 5, 30, 5) == [False] * 5
    assert await slow_at(watch, 5, 5, 30) == [True, True, False]


async def test_slow_gives_its_figures_and_then_costs_nothing():
    watch = await Watch().settle()
    await slow_at(watch, 5, 5, 5, 5)
    result = await watch.probe()
    assert (
        result.warnings[Warn.SLOW] == "5.0 tokens/s on an idle server, where the baseline is 30.0"
    )
    assert (result.cause, watch.idle_checks, len(watch.asks)) == (None, 2, 1)


async def test_a_server_in_use_is_not_slow():
    watch = await Watch().settle()
    watch.idle = False
    assert not any(await slow_at(watch, *[1] * 10))


async def test_a_two_token_reply_is_not_enough_to_call_a_server_slow():
    watch = Watch()
    watch.send.greeting = "Hello"
    await watch.settle()
    watch.send.quirk = lambda ask: says("Hello", tokens_per_s=1) if ask.prompt == HELLO else None
    assert not any(await slow_at(watch, *[30] * 5))
    assert len(watch.asks) == 1


async def test_a_reply_without_a_speed_is_timed_when_it_takes_long():
    watch = Watch()
    hello = says("Hello", tokens_per_s=None)
    watch.send.quirk = lambda ask: hello if ask.prompt == HELLO else None
    await watch.settle()
    hello = replace(hello, total_s=5)
    assert await slow_at(watch, 3, 3) == [False, True]


async def test_jitter_in_a_very_quick_reply_costs_no_further_request():
    watch = Watch()
    hello = replace(says("Hello", tokens_per_s=None), total_s=0.005)
    watch.send.quirk = lambda ask: hello if ask.prompt == HELLO else None
    await watch.settle()
    hello = replace(hello, total_s=0.04)
    assert not any(await slow_at(watch, 30, 30))
    assert (watch.idle_checks, len(watch.asks)) == (0, 1)


async def test_a_restart_that_leaves_the_server_slow_shows_at_once():
    watch = await Watch().settle()
    await slow_at(watch, 5, 5)
    watch.run = Run("second", by_probed=True)
    assert await slow_at(watch, 5) == [True]


async def test_a_falling_vram_share_is_cpu_fallback_also_after_a_foreign_start():
    watch = Watch()
    watch.model = replace(watch.model, vram_share=0.8)
    await watch.settle()
    for share in (1.0, 0.78, None):
        watch.model = replace(watch.model, vram_share=share)
        assert (await watch.probe()).warnings == {}
    watch.model, watch.run = replace(watch.model, vram_share=0.0), Run("second")
    for result in await watch.probes(5):
        assert result.warnings == {Warn.CPU_FALLBACK: "0% of the model is in VRAM, down from 80%"}


async def greets_in_one_token(speed=30.0, **settings):
    watch = Watch(**settings)
    watch.send.speed = speed
    watch.send.quirk = lambda ask: says("Hi", tokens_per_s=None) if ask.prompt == HELLO else None
    return await watch.settle()


async def test_a_timed_reply_shows_the_fall_that_a_single_token_hides():
    watch = await greets_in_one_token()
    assert await slow_at(watch, 5, 5) == [False, False]
    assert Warn.SLOW in (await watch.probe(3600)).warnings
    assert await slow_at(watch, 5, *[30] * 9) == [True] * 9 + [False]


async def test_a_user_who_comes_during_the_timed_reply_is_no_slowness():
    watch = await greets_in_one_token()
    greet, watch.send.speed = watch.send.quirk, 5
    watch.send.quirk = lambda ask: greet(ask) or setattr(watch, "idle", False)
    assert (await watch.probe(3600)).warnings == {}


async def test_under_restart_on_each_slow_probe_has_its_own_timing():
    watch = await greets_in_one_token(restart_on=frozenset({Warn.SLOW}))
    watch.now += 3600
    assert await slow_at(watch, 5, 5, 30) == [True, True, False]


async def test_one_runs_timed_reply_does_not_count_against_the_next():
    watch = await greets_in_one_token()
    watch.send.speed = 5
    assert Warn.SLOW in (await watch.probe(3600)).warnings
    watch.run, watch.idle = Run("second", by_probed=True), False
    assert await slow_at(watch, 5) == [False]
    watch.idle = True
    assert await slow_at(watch, 5) == [True]


async def test_a_speed_learned_under_load_rises_to_the_true_one():
    watch = Watch()
    watch.send.speed = 6
    await watch.settle()
    await slow_at(watch, 90, 6, 30, 31)
    assert watch.baseline.tokens_per_s == 6
    assert await slow_at(watch, 32, 6, 6) == [False, False, True]
    assert watch.baseline.tokens_per_s == 30


async def test_so_does_that_of_the_timed_reply():
    watch = await greets_in_one_token(speed=6)
    watch.send.speed = 30
    await watch.probe(3600)
    watch.send.speed = 6
    assert "the baseline is 30.0" in (await watch.probe(3600)).warnings[Warn.SLOW]


@pytest.mark.parametrize("greeting", [GREETING, "Hello"])
async def test_a_minimum_speed_warns_from_the_first_probe_and_nothing_is_learned(greeting):
    watch = Watch(min_tokens_per_s=20)
    watch.send.greeting = greeting
    assert await slow_at(watch, *[8] * 5) == [True] * 5
    assert "`min_tokens_per_s` is 20" in (await watch.probe()).warnings[Warn.SLOW]
    assert watch.baseline is None
    watch.run = Run("second")
    assert await slow_at(watch, *[30] * 4) == [False] * 4
    assert watch.baseline.tokens_per_s == 30


async def test_a_server_in_use_may_be_below_the_minimum():
    watch = Watch(min_tokens_per_s=20)
    watch.idle = False
    assert not any(await slow_at(watch, 8, 8))


@pytest.mark.parametrize("share", [0.0, 0.6])
async def test_require_gpu_warns_from_the_first_probe_and_nothing_is_learned(share):
    watch = Watch(require_gpu=True)
    watch.model = replace(watch.model, vram_share=share)
    assert all(list(each.warnings) == [Warn.CPU_FALLBACK] for each in await watch.probes(5))
    assert watch.baseline is None
    watch.model = replace(watch.model, vram_share=1.0)
    assert not any(each.warnings for each in await watch.probes(3))
    assert watch.baseline.vram_share == 1
