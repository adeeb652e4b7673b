"""What becomes of follow-up requests that give way to a user."""

import pytest

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.traffic import RequestShape
from probed.model.units import Run
from probed.probe.followups.deep import GAVE_WAY_S, SHAPED_GAP_S, shaped_trials
from probed.probe.followups.options import PUT_OFF_MAX_S, GaveWay
from probed.probe.followups.questions import JSON_EVERY_S, JSON_PROMPT
from tests.support.pretend import Watch, fails, says
from tests.unit.probe.test_deep import HOUR, SETTINGS, SLASHES, Faulty, deep, follow


@pytest.mark.parametrize("settings", SETTINGS)
async def test_a_deep_probe_that_gave_way_counts_for_nothing_and_is_tried_again(settings):
    watch = await Watch(**settings).settle()
    Faulty(watch).bad, watch.send.in_use = SLASHES, True
    result = await watch.probe(HOUR)
    assert (result.cause, result.warnings, result.advice) == (None, {}, "")
    watch.send.in_use = False
    await watch.probe(GAVE_WAY_S / 2)
    assert not deep(watch)
    assert (await watch.probe(GAVE_WAY_S / 2)).cause is Cause.WRONG_ANSWER


async def test_a_deep_probe_that_keeps_meeting_users_is_tried_less_and_less_often():
    watch = await Watch(recall_tokens=8000).settle()
    watch.send.in_use, watch.now = True, watch.now + HOUR
    await watch.probes(120)
    assert watch.idle_checks == 3 + 6  # three to settle, then after 0, 1, 3, 7, 15 and 31 minutes


async def test_a_deep_failure_is_confirmed_among_users_and_then_leaves_them_alone():
    watch = await Watch(recall_tokens=8000).settle()
    fault = Faulty(watch)
    fault.bad = SLASHES
    assert (await watch.probe(HOUR)).cause is Cause.WRONG_ANSWER
    watch.send.in_use = True
    for sent in (True, True, False, False):
        assert (await watch.probe()).cause is Cause.WRONG_ANSWER
        assert bool(deep(watch)) == sent
    assert (await watch.probe(HOUR)).cause is Cause.WRONG_ANSWER
    watch.run, fault.bad = Run("second", by_probed=True), None
    assert (await watch.probe()).cause is None
    assert deep(watch)


async def test_the_cure_by_an_unload_is_confirmed_among_users():
    watch = await Watch(recall_tokens=8000).settle()
    fault = Faulty(watch)
    fault.bad = SLASHES
    await watch.probe(HOUR)
    watch.send.in_use = True
    await watch.probes(3)
    fault.bad = None
    watch.models.deep("smol").confirm_anew()
    assert (await watch.probe()).cause is None


async def test_an_error_is_not_risked_again_because_its_second_try_gave_way():
    def error_then_user(ask):
        watch.send.in_use = ask.deep
        return fails(Cause.SERVER_ERROR) if ask.deep else None

    watch = await Watch(recall_tokens=8000).settle()
    watch.send.quirk = error_then_user
    assert (await watch.probe(HOUR)).cause is None
    watch.send.in_use = False
    await watch.probe(HOUR / 2)
    assert not deep(watch)


async def test_a_model_that_is_never_idle_still_learns_its_questions_but_seldom():
    watch, probes_with_questions = Watch(), 0
    watch.send.in_use = True
    for _ in range(240):
        assert (await watch.probe()).cause is None
        probes_with_questions += len(watch.asks) > 1
    assert 0 < probes_with_questions <= 240 * 30 / PUT_OFF_MAX_S
    watch.send.shift, watch.send.knows = 2, set()
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


async def test_a_schema_is_checked_once_among_users_and_later_in_a_gap():
    def checked():
        return JSON_PROMPT in [ask.prompt for ask in watch.asks]

    watch = Watch(json_probe=True)
    watch.send.in_use = True
    await watch.probe()
    assert checked()
    await watch.probe(JSON_EVERY_S)
    assert not checked()
    watch.send.in_use = False
    await watch.probe(1)
    assert checked()


async def test_a_timing_that_gave_way_is_still_due():
    watch = Watch(min_tokens_per_s=50)
    watch.send.in_use = True
    assert (await watch.probe()).warnings == {}
    watch.send.in_use = False
    assert Warn.SLOW in (await watch.probe()).warnings


async def test_a_greeting_that_passed_stands_whichever_follow_up_gives_way():
    def user_arrives(ask):
        if ask.optional:
            raise GaveWay
        return says("Hello!", tokens_per_s=3.0, total_s=5.0) if watch.baseline else says("Hello!")

    watch = Watch(parallel_probes=2)
    watch.send.quirk = user_arrives
    assert {result.cause for result in await watch.probes(10)} == {None}


@pytest.mark.parametrize("size", [*range(20), 63, 65, 257, 319, 1025, 2049, 4097, 16_385])
def test_a_shaped_probe_is_never_larger_than_its_request(size):
    shape = RequestShape(prompt_tokens=size, reply_tokens=size, parallel=size)
    assert all(trial.size <= size for trial in shaped_trials(shape, None))


async def test_shaped_probes_that_keep_passing_come_less_and_less_often():
    watch, sent_at = await Watch().settle(), []
    for step in range(16):
        follow(watch, prompt_tokens=3000)
        await watch.probe(SHAPED_GAP_S)
        sent_at += [step] * len(deep(watch))
    assert sent_at == [0, 1, 3, 7, 15]
