from dataclasses import replace

import pytest

from probed.detect import Token
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.units import Run
from probed.probe.assess import HELLO
from probed.probe.followups.greeting import OPINIONS_AGAIN_S
from tests.support.pretend import LOOP, SHRUG, Watch, fails, says

HIDDEN = says("", finish_reason="length", completion_tokens=32)
UNANSWERED = [Cause.TIMEOUT, Cause.STALLED, Cause.OVERLOADED]


def watching(quirk, **settings):
    watch = Watch(**settings)
    watch.send.quirk = quirk
    return watch


def loops_below(temperature):
    return lambda ask: says(LOOP) if ask.temperature < temperature else None


async def test_a_sampling_loop_is_a_warning_and_the_settings_that_worked_are_kept():
    watch = watching(loops_below(0.4))
    result = await watch.probe()
    assert result.cause is None
    assert "passes only at temperature 0.4" in result.warnings[Warn.SAMPLING_LOOP]
    assert result.request["temperature"] == 0.4

    await watch.settle()
    watch.restart_probed()
    assert Warn.SAMPLING_LOOP in (await watch.probe()).warnings
    [ask] = watch.asks
    assert (ask.temperature, ask.block_ngrams) == (0.4, True)
    assert min(ask.frequency_penalty, ask.presence_penalty, ask.repetition_penalty - 1) > 0


async def test_a_servers_own_repeat_limit_may_be_a_sampling_loop_too():
    watch = watching(lambda ask: None if ask.temperature else fails(Cause.LOOP))
    assert Warn.SAMPLING_LOOP in (await watch.probe()).warnings


async def test_a_loop_gets_advice_on_penalties():
    tokens = (Token(" hello", -0.5, ((" hello", -0.5), (" there", -1.5))),) * 11
    watch = watching(lambda ask: None if ask.temperature else says(LOOP, tokens=tokens))
    for result in await watch.probes(2):
        assert "frequency penalty of 0.11 or a presence penalty of 1.01" in result.advice


async def test_the_ladder_is_bounded_and_climbed_once_for_each_start():
    watch = watching(loops_below(1))
    assert (await watch.probe()).cause is Cause.LOOP
    assert [ask.temperature for ask in watch.asks] == [0, 0, 0, 0, 0.2, 0.4, 0.6, 0.8]
    assert (await watch.probe()).cause is Cause.LOOP
    assert len(watch.asks) == 1

    watch.run = Run("second", by_probed=True)
    await watch.probe()
    assert len(watch.asks) == 8
    await watch.probe(after=OPINIONS_AGAIN_S)
    assert len(watch.asks) == 8


@pytest.mark.parametrize(
    "other",
    [
        says("!" * 32),
        says(SHRUG),
        says("Of the many things that a person could say hello is", finish_reason="length"),
    ],
)
async def test_different_garbage_is_no_cure(other):
    result = await watching(lambda ask: other if ask.temperature else says(LOOP)).probe()
    assert (result.cause, result.warnings, result.text) == (Cause.LOOP, {}, LOOP)


async def test_a_cure_for_an_operators_own_prompt_must_also_greet():
    watch = watching(loops_below(0.2), prompt="Name a fruit")
    assert Warn.SAMPLING_LOOP in (await watch.probe()).warnings
    assert HELLO in [ask.prompt for ask in watch.asks]

    watch = watching(loops_below(0.2), prompt="Name a fruit")
    watch.send.greeting = SHRUG
    assert (await watch.probe()).cause is Cause.LOOP


@pytest.mark.parametrize("reply", [says(LOOP), says("!" * 32), fails(Cause.NAN)])
async def test_a_model_that_used_to_pass_is_broken_after_one_request(reply):
    watch = Watch()
    await watch.probe()
    watch.restart_probed()
    watch.send.quirk = lambda ask: reply if ask.logprobs and not ask.temperature else None
    for start in (watch.run, Run("second", by_probed=True)):
        watch.run = start
        assert (await watch.probe()).cause is not None
        assert len(watch.asks) == 1


async def test_an_error_counts_once_the_plainest_request_has_met_it_too():
    watch = await Watch().settle()
    watch.send.quirk = lambda ask: fails(Cause.SERVER_ERROR)
    assert (await watch.probe()).cause is Cause.SERVER_ERROR
    assert [(ask.logprobs, ask.thinking_off) for ask in watch.asks] == [
        (True, True),
        (False, False),
    ]
    assert ((await watch.probe()).cause, len(watch.asks)) == (Cause.SERVER_ERROR, 1)


async def test_an_engine_that_dies_and_is_loaded_anew_is_not_killed_twice():
    died = fails(Cause.SERVER_ERROR)
    watch = watching(lambda ask: died if ask.logprobs else says("Hello!", load_s=3.0))
    assert (await watch.probe()).cause is None
    assert sum(ask.logprobs for ask in watch.asks) == 1
    watch.run = Run("second")
    await watch.probe()
    assert not any(ask.logprobs for ask in watch.asks)


async def test_a_model_that_used_to_pass_gets_no_ladder_after_a_foreign_start():
    watch = await Watch().settle()
    watch.run, watch.send.quirk = Run("second"), loops_below(0.2)
    assert (await watch.probe()).cause is Cause.LOOP


async def test_a_model_that_never_passed_at_temperature_0_may_climb_further():
    watch = await watching(loops_below(0.2)).settle()
    watch.send.quirk = loops_below(0.6)
    assert (await watch.probe()).cause is None
    watch.send.quirk = loops_below(1)
    assert (await watch.probe()).cause is Cause.LOOP


async def test_a_foreign_start_tries_the_plain_request_again():
    watch = await watching(loops_below(0.2)).settle()
    watch.run, watch.send.quirk = Run("second"), lambda ask: None
    assert (await watch.probe()).warnings == {}


@pytest.mark.parametrize("cause", [Cause.TIMEOUT, Cause.AUTH, Cause.REFUSED, Cause.OVERLOADED])
async def test_a_failure_that_no_option_explains_costs_one_request(cause):
    watch = watching(lambda ask: fails(cause))
    assert (await watch.probe()).cause is cause
    assert len(watch.asks) == 1


@pytest.mark.parametrize("reply", [fails(Cause.BAD_REQUEST), fails(Cause.NAN), says("!" * 32)])
@pytest.mark.parametrize("options", [["logprobs"], ["thinking_off"], ["logprobs", "thinking_off"]])
async def test_only_the_request_options_that_cause_a_failure_are_dropped(reply, options):
    watch = watching(lambda ask: reply if any(getattr(ask, each) for each in options) else None)
    result = await watch.probe()
    assert (result.cause, list(result.warnings)) == (None, [Warn.SAMPLING_LOOP])
    await watch.probe()
    [ask] = watch.asks
    assert [each for each in ("logprobs", "thinking_off") if not getattr(ask, each)] == options


async def test_garbage_only_under_a_small_token_limit_is_a_warning():
    watch = watching(lambda ask: says("!" * 32) if ask.max_tokens < 100 else None)
    assert "with 128 tokens" in (await watch.probe()).warnings[Warn.SAMPLING_LOOP]


async def test_nan_that_logprobs_reveal_is_real_when_the_plain_reply_is_garbage_too():
    watch = watching(lambda ask: fails(Cause.NAN) if ask.logprobs else says("." * 32))
    assert [result.cause for result in await watch.probes(2)] == [Cause.NAN] * 2


async def test_a_server_that_refuses_logprobs_can_be_broken_as_well():
    watch = watching(lambda ask: fails(Cause.BAD_REQUEST) if ask.logprobs else says("." * 32))
    assert [result.cause for result in await watch.probes(3)] == [Cause.CHAR_RUN] * 3
    assert len(watch.asks) == 1


async def test_a_request_refused_in_every_form_is_a_bad_request():
    watch = watching(lambda ask: fails(Cause.BAD_REQUEST))
    assert [result.cause for result in await watch.probes(2)] == [Cause.BAD_REQUEST] * 2
    assert len(watch.asks) == 1


async def test_a_fault_that_comes_and_goes_is_not_blamed_on_an_option():
    replies = [says("!" * 32)]
    watch = watching(lambda ask: replies.pop() if replies else None)
    assert (await watch.probe()).cause is Cause.CHAR_RUN
    assert (await watch.probe()).warnings == {}
    assert watch.asks[0].logprobs


@pytest.mark.parametrize("cause", UNANSWERED)
async def test_an_unanswered_retry_changes_nothing_and_is_tried_again(cause):
    watch = watching(lambda ask: fails(cause) if ask.temperature else says(LOOP))
    assert (await watch.probe()).cause is Cause.LOOP
    assert [ask.temperature for ask in watch.asks if ask.temperature] == [0.2]
    watch.send.quirk = loops_below(0.2)
    assert (await watch.probe()).cause is None


async def test_hidden_reasoning_gets_more_tokens_from_then_on():
    watch = watching(lambda ask: HIDDEN if ask.max_tokens < 200 else None)
    result = await watch.probe()
    assert (result.cause, result.warnings, len(watch.asks)) == (None, {}, 2)
    await watch.settle()


async def test_a_reply_that_stays_empty_with_more_tokens_is_empty():
    watch = await Watch().settle()
    watch.send.quirk = lambda ask: replace(HIDDEN, completion_tokens=ask.max_tokens)
    result = await watch.probe()
    assert (result.cause, len(watch.asks)) == (Cause.EMPTY, 2)
    assert "raise max_tokens" in result.advice
    assert ((await watch.probe()).cause, len(watch.asks)) == (Cause.EMPTY, 1)


@pytest.mark.parametrize("cause", UNANSWERED)
async def test_hidden_reasoning_with_an_unanswered_retry_neither_passes_nor_counts(cause):
    watch = await Watch().settle()
    watch.send.quirk = lambda ask: HIDDEN if ask.max_tokens < 200 else fails(cause)
    for result in await watch.probes(2):
        assert result.cause is Cause.OVERLOADED
        assert result.detail.startswith("inconclusive")
