from dataclasses import replace

import pytest

from probed.model import Warn
from probed.probe.verdict import HELLO
from probed.recovery.state import Run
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


async def test_a_restart_that_leaves_the_server_slow_shows_at_once():
    watch = await Watch().settle()
    await slow_at(watch, 5, 5)
    watch.run = Run("second", ours=True)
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
