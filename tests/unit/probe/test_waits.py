"""Options that probed has dropped are tried again, ever more seldom."""

import asyncio
import json
from itertools import pairwise

import pytest

from probed.model.causes import Cause
from probed.model.probes import Asking
from probed.model.units import Run
from probed.probe.followups.waits import FORGET_S, Harm, HarmWait, after_harm
from tests.support.pretend import LOOP, Watch, fails, says

pytestmark = pytest.mark.virtual_time

HOUR = 3600


async def after_one_dropped_connection():
    watch = Watch()
    watch.send.quirk = lambda ask: fails(Cause.RESET)
    await watch.probe()
    watch.send.quirk = lambda ask: None
    await watch.settle()
    assert watch.models.safe_asking("smol") is Asking.PLAIN
    return watch


async def asks_for_logprobs(watch, after):
    await asyncio.sleep(after)
    assert (await watch.probe(after)).cause is None
    return any(ask.logprobs for ask in watch.asks)


async def test_one_dropped_connection_switches_logprobs_off_for_an_hour():
    watch = await after_one_dropped_connection()
    assert not await asks_for_logprobs(watch, HOUR - 1)
    assert await asks_for_logprobs(watch, 1)
    await watch.settle()
    [ask] = watch.asks
    assert (ask.logprobs, ask.thinking_off, ask.max_tokens) == (True, True, 32)
    assert (watch.models.safe_asking("smol"), (await watch.probe()).advice) == (Asking.FULL, "")


@pytest.mark.parametrize("cause", [Cause.RESET, Cause.TIMEOUT, Cause.BAD_REQUEST])
async def test_options_that_do_harm_are_tried_ever_more_seldom_across_restarts(cause):
    watch, hours = await after_one_dropped_connection(), [0]
    watch.send.quirk = lambda ask: fails(cause) if ask.logprobs else None
    for hour in range(1, 430):
        watch.run = Run(f"run {hour}")
        watch.restart_probed()
        hours += [hour] * await asks_for_logprobs(watch, HOUR)
    assert [later - earlier for earlier, later in pairwise(hours)] == [1, 4, 16, 64, 168, 168]


async def test_the_try_waits_for_an_idle_moment_but_not_for_ever():
    watch = await after_one_dropped_connection()
    watch.idle = False
    assert [await asks_for_logprobs(watch, HOUR) for _ in range(2)] == [False, True]


async def test_an_option_that_a_second_opinion_dropped_comes_back_with_the_temperature_kept():
    watch = Watch()
    watch.send.quirk = lambda ask: (
        fails(Cause.BAD_REQUEST) if ask.logprobs else None if ask.temperature else says(LOOP)
    )
    await watch.settle()
    watch.send.quirk = lambda ask: None if ask.temperature else says(LOOP)
    assert await asks_for_logprobs(watch, HOUR)
    assert await asks_for_logprobs(watch, 1)
    assert watch.asks[0].temperature == 0.2


async def test_the_record_of_an_earlier_release_expires_too():
    watch = await after_one_dropped_connection()
    stored = json.loads(watch.memory.pages["baseline", "chat/smol"])
    del stored["record"]["waits"]
    watch.memory.put("baseline", "chat/smol", stored)
    for after, asks in ((1, False), (HOUR, True)):
        watch.restart_probed()
        assert await asks_for_logprobs(watch, after) is asks


def test_a_wait_grows_only_with_a_new_try_and_is_forgotten_in_time():
    last = HarmWait(0, 4 * HOUR)
    lengths = [after_harm(Harm.RELOADS, last, at).length_s for at in (60, 4 * HOUR, 2 * FORGET_S)]
    assert lengths == [4 * HOUR, 16 * HOUR, HOUR]
    assert HarmWait(10**9, HOUR).over(0)  # the clock was wrong when it began
