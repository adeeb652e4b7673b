import math

import pytest

from probed.model import Cause, Warn
from probed.probe.followups.extras import JSON_EVERY_S, RECALL_EVERY_S
from probed.recovery.state import Run
from probed.servers.base import Model, Reply
from tests.support.pretend import Watch, fails, on_follow_ups, says

VECTOR = (0.5, -0.25, 0.75, 0.1)


async def embeds(watch, vector):
    watch.model = Model(name="embedder", embedding=True)
    watch.send.quirk = lambda ask: Reply(request={}, total_s=0.1, vector=vector)
    return await watch.probe()


@pytest.mark.parametrize(
    ("vector", "cause"),
    [
        (VECTOR, None),
        ((math.nan,) * 4, Cause.NAN),
        ((0.5, math.inf), Cause.NAN),
        ((0.0,) * 4, Cause.EMPTY),
        ((), Cause.EMPTY),
    ],
)
async def test_an_embedding_must_be_finite_and_not_zero(vector, cause):
    watch = Watch()
    assert ((await embeds(watch, vector)).cause, len(watch.asks)) == (cause, 1)


@pytest.mark.parametrize(
    ("vector", "drifts"),
    [((0.501, -0.25, 0.749, 0.1), False), ((0.5, 0.25, 0.75, 0.1), True), (VECTOR[:3], True)],
)
async def test_an_embedding_that_moves_is_drift(vector, drifts):
    watch = Watch()
    for _ in range(3):
        await embeds(watch, VECTOR)
    watch.restart_probed()
    result = await embeds(watch, vector)
    assert (result.cause, Warn.DRIFT in result.warnings) == (None, drifts)


def long_prompts(watch):
    return [ask.prompt for ask in watch.asks if len(ask.prompt) > 10_000]


async def test_garbage_on_long_prompts_only_is_seen_by_the_recall_probe():
    watch = await Watch(recall_tokens=8000).settle()
    watch.send.quirk = lambda ask: says("!" * 32) if len(ask.prompt) > 10_000 else None
    assert (await watch.probe()).cause is None
    for after in (RECALL_EVERY_S, 1):
        assert (await watch.probe(after)).cause is Cause.WRONG_ANSWER
        first, second = long_prompts(watch)
        assert first[:12] != second[:12]

    watch.run = Run("second", ours=True)
    watch.send.quirk = on_follow_ups(fails(Cause.TIMEOUT))
    assert (await watch.probe()).cause is Cause.OVERLOADED
    watch.send.quirk = lambda ask: None
    assert (await watch.probe()).cause is None


@pytest.mark.parametrize("passes", [0, 2])
async def test_recall_counts_only_once_the_model_has_passed_it_reliably(passes):
    watch = Watch(recall_tokens=8000)
    await watch.probes(passes)
    watch.send.knows.remove("recall")
    for after in (1, 1, RECALL_EVERY_S):
        result = await watch.probe(after)
        assert result.cause is None
        assert "does not recall" in result.advice


async def test_recall_must_be_passed_anew_after_a_foreign_start():
    watch = await Watch(recall_tokens=8000).settle()
    watch.run, watch.send.knows = Run("second"), set()
    assert (await watch.probe()).cause is None


async def test_an_unanswered_long_prompt_is_no_failure_and_is_not_repeated():
    watch = await Watch(recall_tokens=8000).settle()
    watch.send.quirk = on_follow_ups(fails(Cause.TIMEOUT))
    assert (await watch.probe(RECALL_EVERY_S)).cause is None
    await watch.probe()
    assert not long_prompts(watch)


async def test_a_prompt_longer_than_the_context_is_not_sent():
    watch = Watch(recall_tokens=8000)
    watch.model = Model(name="smol", context_length=4096)
    assert "lower recall_tokens" in (await watch.probe()).advice
    assert not long_prompts(watch)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, None),
        (fails(Cause.GRAMMAR), Cause.GRAMMAR),
        (fails(Cause.SERVER_ERROR), Cause.GRAMMAR),
        (fails(Cause.RESET), Cause.GRAMMAR),
        (says("Hello!"), Cause.GRAMMAR),
        (says('{"greeting": 1}'), Cause.GRAMMAR),
        (says("[" * 100_000), Cause.GRAMMAR),
        (fails(Cause.TIMEOUT), None),
        (says("", reasoning="I need to write JSON, so", finish_reason="length"), None),
    ],
)
async def test_whatever_fails_only_under_a_schema_is_a_grammar_error(reply, cause):
    watch = Watch(json_probe=True)
    watch.send.quirk = lambda ask: reply if ask.schema else None
    assert (await watch.probe()).cause is cause
    assert watch.asks[-1].schema


async def test_a_schema_that_crashes_the_server_is_not_sent_at_every_start():
    watch = Watch(json_probe=True)
    watch.send.quirk = on_follow_ups(fails(Cause.RESET))
    await watch.probe()
    watch.run, watch.send.quirk = Run("second"), lambda ask: None
    assert ((await watch.probe()).cause, len(watch.asks)) == (Cause.GRAMMAR, 1)
    assert (await watch.probe(JSON_EVERY_S)).cause is None


async def test_a_broken_model_is_sent_no_schema():
    """NaN weights and a grammar abort llama-server."""
    watch = Watch(json_probe=True)
    watch.send.quirk = lambda ask: fails(Cause.NAN)
    assert (await watch.probe()).cause is Cause.NAN
    assert not any(ask.schema for ask in watch.asks)
