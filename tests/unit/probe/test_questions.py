import math
from random import Random

import pytest

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.units import Run
from probed.probe.assess import HELLO
from probed.probe.followups.questions import (
    CALIBRATION_REQUESTS,
    EXAMINE_EVERY_S,
    KINDS,
    SPOT_CHECK_EVERY_S,
    STRIDE,
)
from tests.support.pretend import QUESTIONS, SHRUG, Watch, fails, on_follow_ups, says

THINKING = says("", reasoning="Let me see what is asked here, since", finish_reason="length")


async def damaged(knew=KINDS, knows=()):
    watch = Watch()
    watch.send.knows = set(knew)
    await watch.settle()
    watch.send.shift, watch.send.knows = 2, set(knows)
    return watch


async def test_calibration_follows_the_baseline_a_few_questions_at_a_time():
    watch, requests = Watch(), []
    for _ in range(11):
        await watch.probe()
        requests.append(len(watch.asks))
    assert requests == [1] * 3 + [1 + CALIBRATION_REQUESTS] * 6 + [1] * 2


async def test_a_slow_model_gets_one_question_a_probe():
    watch = Watch()
    watch.send.quirk = on_follow_ups(says(SHRUG, total_s=5))
    await watch.probes(4)
    assert len(watch.asks) == 2


async def test_a_drifting_model_is_not_calibrated():
    watch = Watch()
    await watch.probes(3)
    watch.send.shift, watch.send.knows = 2, set()
    for _ in range(10):
        assert ((await watch.probe()).cause, len(watch.asks)) == (None, 1)


async def test_drift_and_failed_questions_are_a_wrong_answer_at_every_probe():
    watch, prompts = await damaged(), []
    watch.restart_probed()
    for _ in range(2):
        result = await watch.probe(after=1)
        assert result.cause is Cause.WRONG_ANSWER
        assert SHRUG in result.detail
        prompts += [ask.prompt for ask in watch.asks[1:]]
    assert len(set(prompts)) == len(prompts) == 12


async def test_a_server_that_ignores_the_prompt_gives_a_wrong_answer():
    watch = await Watch().settle()
    watch.send.quirk = lambda ask: says("The weather is fine today.", shift=3)
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


async def test_replies_cut_after_a_word_fail_the_questions():
    watch = Watch()
    watch.send.logprobs = False
    await watch.settle()
    watch.send.quirk = lambda ask: says("Hello" if ask.prompt == HELLO else "It", logprobs=False)
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


async def test_a_poisoned_cache_fails_though_fresh_prompts_pass():
    watch = await Watch().settle()
    watch.send.quirk = lambda ask: says("." * 32) if ask.prompt == HELLO else None
    assert (await watch.probe()).cause is Cause.CHAR_RUN


async def test_the_old_baseline_and_questions_confirm_a_cure():
    watch = await damaged()
    await watch.probe()
    watch.run = Run("second", by_probed=True)
    assert [result.cause for result in await watch.probes(4)] == [Cause.WRONG_ANSWER] * 4
    watch.run, watch.send.shift = Run("third", by_probed=True), 0
    result = await watch.probe()
    assert (result.cause, result.warnings, len(watch.asks)) == (None, {}, 1)


async def test_a_drifting_model_that_passes_is_asked_again_only_after_a_while():
    watch = await damaged(knows=KINDS)
    for after, asked in [(1, True), (1, False), (EXAMINE_EVERY_S, True)]:
        result = await watch.probe(after)
        assert (result.cause, list(result.warnings)) == (None, [Warn.DRIFT])
        assert (len(watch.asks) > 1) == asked


@pytest.mark.parametrize(
    ("knew", "knows", "cause"),
    [
        ([], [], None),
        (["capital", "color"], ["capital", "color"], None),
        (["capital", "color", "sum"], ["capital", "color"], None),
        (["capital", "color", "sum"], ["capital"], Cause.WRONG_ANSWER),
        (["capital"], [], Cause.WRONG_ANSWER),
    ],
)
async def test_only_kinds_that_the_model_passed_count_and_two_must_fail(knew, knows, cause):
    assert (await (await damaged(knew, knows)).probe()).cause is cause


async def test_a_weak_model_that_drifts_does_not_fail_by_chance():
    """It misses one variant in five of every kind, and is examined 2,000 times."""
    longest = 0
    for seed in range(40):
        watch, rng = Watch(seed=seed), Random(seed)
        gaps = {prompt for prompt in QUESTIONS if rng.random() < 0.2}
        watch.send.quirk = lambda ask, gaps=gaps: says(SHRUG) if ask.prompt in gaps else None
        await watch.settle()
        watch.send.shift, run = 2, 0
        for _ in range(50):
            run = run + 1 if (await watch.probe(EXAMINE_EVERY_S)).cause else 0
            longest = max(longest, run)
    assert longest <= 1


async def test_failed_questions_without_drift_never_count():
    watch = await Watch().settle()
    watch.send.knows = set()
    result = await watch.probe(after=SPOT_CHECK_EVERY_S)
    assert (result.cause, result.warnings) == (None, {})
    assert len(watch.asks) == 4


@pytest.mark.parametrize("cause", [Cause.TIMEOUT, Cause.OVERLOADED, Cause.SERVER_ERROR])
async def test_an_unanswered_question_is_no_evidence_either_way(cause):
    watch = await damaged()
    silence = on_follow_ups(fails(cause))
    for quirk, expected in [
        (silence, None),
        (lambda ask: None, Cause.WRONG_ANSWER),
        (silence, Cause.OVERLOADED),
    ]:
        watch.send.quirk = quirk
        assert (await watch.probe(after=1)).cause is expected


async def test_an_unanswered_question_only_delays_calibration():
    watch = Watch()
    watch.send.quirk = on_follow_ups(fails(Cause.TIMEOUT))
    await watch.probes(5)
    assert len(watch.asks) == 1
    watch.send.quirk = lambda ask: None
    await watch.probes(20)
    watch.send.shift, watch.send.knows = 2, set()
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


async def test_a_model_that_is_still_thinking_has_not_answered_wrongly():
    watch = await damaged()
    watch.send.quirk = on_follow_ups(THINKING)
    assert (await watch.probe()).cause is None


async def test_a_model_that_always_thinks_gets_room_to_answer():
    watch = Watch()
    thought = says("", reasoning="They want me to say hello, so", finish_reason="length")
    watch.send.quirk = lambda ask: thought if ask.max_tokens < 200 else None
    await watch.settle()
    thought = says("", reasoning="They want a hello, I think", finish_reason="length")
    watch.send.knows = set()
    assert (await watch.probe()).cause is Cause.WRONG_ANSWER


@pytest.mark.parametrize("kind", KINDS)
def test_every_variant_is_drawn_before_one_comes_again(kind):
    assert math.gcd(STRIDE, len(KINDS[kind])) == 1
