import math

import pytest

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.servers import Model
from probed.model.units import Run
from probed.probe.followups.questions import JSON_EVERY_S
from probed.servers.base import ProbeReply
from tests.support.pretend import Watch, fails, on_follow_ups, says

VECTOR = (0.5, -0.25, 0.75, 0.1)


async def embeds(watch, vector):
    watch.model = Model(name="embedder", embedding=True)
    watch.send.quirk = lambda ask: ProbeReply(request={}, total_s=0.1, vector=vector)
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


@pytest.mark.parametrize(
    ("scores", "first", "later"),
    [
        ((-11.2, 8.5), None, None),
        ((0.3, math.nan), Cause.NAN, Cause.NAN),
        ((0.0, 0.0), Cause.BAD_REQUEST, Cause.WRONG_ANSWER),
        ((0.9, 0.1), Cause.BAD_REQUEST, Cause.WRONG_ANSWER),
    ],
)
async def test_a_wrong_ranking_counts_from_a_model_that_has_ranked_rightly(scores, first, later):
    async def ranks(vector):
        watch.send.quirk = lambda ask: ProbeReply(request={}, total_s=0.1, vector=vector)
        return (await watch.probe()).cause

    watch = Watch()
    watch.model = Model(name="reranker", reranks=True)
    assert [await ranks(each) for each in (scores, (0.1, 0.9), scores)] == [first, None, later]

    # In a new run, llama-server tells what the model is only by refusing a chat.
    watch.restart_probed()
    reranker, watch.model = watch.model, Model(name="reranker")
    watch.send.quirk = lambda ask: fails(Cause.BAD_REQUEST)
    await watch.probe()
    watch.model = reranker
    assert await ranks(scores) == later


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
