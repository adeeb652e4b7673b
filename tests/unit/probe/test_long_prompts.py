"""The default long prompt, what shows that a size used to pass, and garbage that comes once."""

import asyncio
from itertools import pairwise

import pytest

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.traffic import RequestShape
from probed.model.units import Run
from probed.probe.followups.deep import HARMFUL_S, ONCE_AGAIN_S
from probed.probe.followups.long_prompt import AFTER_START_S, LIMIT_S
from probed.probe.followups.passes import PASSES, with_users_pass
from probed.probe.followups.trials import Depth, Trial
from tests.support.pretend import LOOP, SHRUG, Watch, fails, says
from tests.unit.probe.test_deep import HOUR, SLASHES, deep, follow

pytestmark = pytest.mark.virtual_time


def tokens(ask):
    return ask.prompt.count("next to") * 8


def from_size(size, reply):
    return lambda ask: reply if tokens(ask) >= size else None


def by_default(context=8192, **settings):
    watch = Watch(**settings)
    watch.undisturbing, watch.model = True, Model(name="smol", context_length=context)
    return watch


async def sizes_sent(watch, probes=30):
    sent = []
    for _ in range(probes):
        await watch.probe()
        sent += map(tokens, deep(watch))
    return sent


def sound(watch, **shape):
    watch.models.deep("smol").note_sound(RequestShape(**shape))


async def test_it_waits_after_a_start_then_grows_and_is_then_hourly():
    watch = by_default()
    assert await sizes_sent(watch, int(AFTER_START_S / 30)) == []
    assert await sizes_sent(watch) == [256, 512, 1024, 2048, 2048, 2048]
    assert await sizes_sent(watch, 120) == [2048]
    watch.run = Run("second", by_probed=True)
    assert await sizes_sent(watch, int(AFTER_START_S / 30)) == []


@pytest.mark.parametrize(("context", "most"), [(2048, 1024), (None, 1024), (1024, 512), (512, 0)])
async def test_it_fits_the_context(context, most):
    watch = by_default(context)
    assert max(await sizes_sent(watch), default=0) == most
    assert (await watch.probe()).advice == ""


@pytest.mark.parametrize("settings", [{"recall_tokens": 0}, {"deep_interval": 0}])
async def test_it_can_be_switched_off(settings):
    assert await sizes_sent(by_default(**settings)) == []


async def test_it_stays_small_on_a_slow_server():
    watch = by_default()
    watch.send.quirk = lambda ask: says(SHRUG, total_s=tokens(ask) / 100) if ask.deep else None
    assert await sizes_sent(watch) == [256, 512, 512, 512]


async def test_it_waits_for_an_idle_server_and_gives_way():
    watch = by_default()
    watch.idle = False
    assert await sizes_sent(watch) == []
    watch.idle = watch.send.in_use = True
    assert await sizes_sent(watch) == []


@pytest.mark.parametrize("knows", [True, False])
@pytest.mark.parametrize("bad", [SLASHES, says(LOOP), says("")])
async def test_garbage_at_a_size_that_was_sound_is_a_failure(knows, bad):
    watch = by_default()
    watch.send.knows -= set() if knows else {"recall"}
    await sizes_sent(watch)
    watch.send.quirk = from_size(1000, bad)
    for after in (HOUR, 1, 1):
        assert (await watch.probe(after)).cause is Cause.WRONG_ANSWER
    watch.run, watch.send.quirk = Run("second", by_probed=True), lambda ask: None
    assert ((await watch.probe()).cause, len(deep(watch))) == (None, 1)


async def test_a_size_that_never_worked_only_warns_whatever_users_get_later():
    watch = by_default()
    watch.send.quirk = from_size(1000, SLASHES)
    await sizes_sent(watch)
    for after in (1, HOUR, 1):
        sound(watch, prompt_tokens=5000)
        follow(watch, prompt_tokens=5000)
        result = await watch.probe(after)
        assert (result.cause, list(result.warnings)) == (None, [Warn.DEEP])


async def test_a_weak_model_that_has_always_looped_on_it_only_gets_advice():
    watch = by_default()
    watch.send.quirk = from_size(256, says(LOOP))
    await sizes_sent(watch)
    result = await watch.probe()
    assert (result.cause, result.warnings) == (None, {})
    assert "does not pass" in result.advice
    watch.undisturbing = False
    assert await sizes_sent(watch, 240) == []


async def test_a_model_that_forgets_the_fact_is_sound():
    watch = by_default()
    await sizes_sent(watch)
    watch.send.knows.remove("recall")
    result = await watch.probe(HOUR)
    assert (result.cause, result.warnings, result.advice, len(deep(watch))) == (None, {}, "", 1)


@pytest.mark.parametrize("cause", [Cause.RESET, Cause.SERVER_ERROR, Cause.BAD_REQUEST])
async def test_one_that_does_harm_comes_ever_more_seldom_across_all_restarts(cause):
    watch, hours = by_default(), []
    watch.send.quirk = from_size(256, fails(cause))
    for hour in range(130):
        watch.run = Run(f"run {hour}")
        watch.restart_probed()
        for after in (1, AFTER_START_S):
            assert (await watch.probe(after)).cause is None
        hours += [hour] * bool(deep(watch))
        await asyncio.sleep(HOUR)
    assert [later - earlier for earlier, later in pairwise(hours)] == [6, 24, 96]


async def test_a_hang_during_it_delays_the_next_greeting_only_briefly():
    watch = by_default()
    await sizes_sent(watch, int(AFTER_START_S / 30))

    async def hangs(ask):
        await asyncio.sleep(HOUR * ask.deep)
        return await watch.send(ask)

    async def idle():
        return True

    sequence = watch.models.state("smol").sequence
    async with asyncio.timeout(LIMIT_S + 1):
        seen = await sequence.chat(hangs, watch.model, idle, HOUR, undisturbing=True)
    assert (seen.passed, seen.again, seen.warnings) == (True, True, {})


async def test_a_size_that_did_harm_is_followed_again_after_a_day():
    watch = await Watch().settle()
    watch.send.quirk = from_size(1000, fails(Cause.RESET))
    for after, sent in ((1, True), (HOUR, False), (HARMFUL_S, True)):
        await watch.probe(after)
        follow(watch, prompt_tokens=3000)
        await watch.probe()
        assert bool(deep(watch)) == sent


@pytest.mark.parametrize(
    ("was_sound", "broken_from", "fails_now"),
    [
        (3000, 1000, True),
        (1500, 1000, True),  # the smaller size, which used to pass, is tried too
        (1500, 2000, False),
        (0, 1000, False),
        (3000, 10**6, False),  # only that user's prompt gets garbage
    ],
)
async def test_users_sound_replies_show_that_a_size_used_to_pass(was_sound, broken_from, fails_now):
    watch = await Watch().settle()
    sound(watch, prompt_tokens=was_sound)
    await watch.probe()
    watch.restart_probed()
    await watch.probe()
    watch.send.quirk = from_size(broken_from, SLASHES)
    follow(watch, prompt_tokens=3000)
    assert ((await watch.probes(3))[-1].cause is Cause.WRONG_ANSWER) is fails_now


async def test_users_sound_replies_justify_one_restart_and_no_more():
    watch = await Watch().settle()
    sound(watch, prompt_tokens=3000)
    watch.send.quirk = from_size(1000, SLASHES)
    follow(watch, prompt_tokens=3000)
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER
    watch.run = Run("second", by_probed=True)
    result = await watch.probe()
    assert (result.cause, list(result.warnings)) == (None, [Warn.DEEP])


@pytest.mark.parametrize("reply", [says(SHRUG), fails(Cause.SERVER_ERROR)])
async def test_they_make_no_failure_of_a_wrong_answer_or_an_error(reply):
    watch = await Watch().settle()
    for _ in range(PASSES):
        sound(watch, prompt_tokens=3000)
    watch.send.quirk = from_size(1000, reply)
    follow(watch, prompt_tokens=3000)
    assert ((await watch.probe()).cause, bool(deep(watch))) == (None, True)


def test_only_the_largest_of_users_sizes_are_kept():
    passes = {}
    for size in (*range(300, 400), 256):
        passes = with_users_pass(passes, Trial(Depth.RECALL, size))
    assert passes == {f"users:recall_tokens:{size}": 1 for size in (397, 398, 399)}


def in_turn(*replies):
    """A quirk that gives these replies to the next deep requests."""
    left = list(replies)
    return lambda ask: left.pop(0) if ask.deep and left else None


@pytest.mark.parametrize(
    ("settings", "replies"),
    [
        ({"parallel_probes": 4}, [None, None, SLASHES]),
        ({"parallel_probes": 4}, [says(SHRUG), None, SLASHES]),
        ({"recall_tokens": 8000}, [SLASHES]),
        ({"long_reply_tokens": 600}, [SLASHES]),
    ],
)
@pytest.mark.parametrize("recurs", [False, True])
async def test_one_garbled_reply_warns_and_fails_if_it_recurs(settings, replies, recurs):
    watch = await Watch(**settings).settle()
    watch.send.quirk = in_turn(*replies)
    result = await watch.probe(HOUR)
    assert result.cause is None
    assert "one reply was garbage" in result.warnings[Warn.DEEP]
    watch.send.quirk = in_turn(*replies * recurs)
    result = await watch.probe(ONCE_AGAIN_S)
    assert (result.cause, result.warnings) == (Cause.WRONG_ANSWER if recurs else None, {})


async def test_a_small_models_wrong_answer_among_others_is_only_advice():
    watch = Watch(parallel_probes=4)
    watch.send.quirk = in_turn(None, says(SHRUG))
    result = await watch.probe()
    assert (result.cause, result.warnings) == (None, {})
    assert "does not pass with 4 requests at once" in result.advice
