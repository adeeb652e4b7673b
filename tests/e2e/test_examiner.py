"""The examiner against real servers whose weights are damaged while they run."""

import asyncio
import copy
from dataclasses import replace

import pytest

from probed.detect import penalty_advice
from probed.model.causes import Verdict
from probed.model.probes import Warn
from probed.model.units import Run
from probed.probe.assess import HELLO
from probed.probe.baseline import Fingerprint
from probed.probe.followups.long_prompt import AFTER_START_S
from probed.probe.followups.passes import PASSES
from probed.probe.followups.questions import EXAMINE_EVERY_S, reliable
from probed.probe.learned import LearnedStore
from probed.servers.base import Ask
from tests.support.live import watching
from tests.support.rig import LlamaServer

GARBAGE = ("nan", "zero", "loop", "salad", "invert")


def record(watch):
    return LearnedStore(watch.target, watch.memory).load(watch.model.name)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A server, and what an examiner learned from it while it was healthy."""

    async def learn(url):
        async with watching(url) as watch:
            return (await watch.settle()).memory

    with LlamaServer(tmp_path_factory.mktemp("llama")) as server:
        yield server, asyncio.run(learn(server.url))


@pytest.fixture
async def known(taught):
    """That server, healed by a restart of probed's own, and a watch that remembers it."""
    server, memory = taught
    server.restart()
    async with watching(server.url, memory=copy.deepcopy(memory)) as watch:
        watch.run = Run("second", by_probed=True)
        result = await watch.probe()
        assert (result.cause, result.warnings, len(watch.asks)) == (None, {}, 1)
        yield server, watch


async def test_a_small_model_qualifies_for_several_kinds_of_question(known):
    _, watch = known
    assert len(reliable(record(watch).calibration)) >= 3


@pytest.mark.parametrize("mode", GARBAGE)
async def test_damage_after_a_healthy_baseline_is_degenerate_at_every_probe(known, mode):
    server, watch = known
    server.corrupt(mode)
    for _ in range(4):
        result = await watch.probe()
        assert (result.verdict, len(watch.asks)) == (Verdict.DEGENERATE, 1), result.detail


async def test_fluent_damage_is_noticed_as_drift(known):
    server, watch = known
    server.corrupt("drift")
    for result in await watch.probes(3):
        assert Warn.DRIFT in result.warnings, result.detail


async def test_fluent_damage_that_costs_the_model_its_answers_is_degenerate(known):
    server, watch = known
    for seed in range(4):  # after only one or two rounds, it may still know its answers
        server.corrupt("drift", seed)
    for result in await watch.probes(3):
        assert result.verdict is Verdict.DEGENERATE, result.detail


async def test_a_healthy_model_that_drifts_passes_its_questions(known):
    _, watch = known
    learned = record(watch)
    elsewhere = Fingerprint("Bonjour", (("Bonjour", -0.1),))
    learned = replace(learned, baseline=replace(learned.baseline, fingerprint=elsewhere))
    LearnedStore(watch.target, watch.memory).save(watch.model.name, learned, in_use=())
    watch.restart_probed()
    for _ in range(3):
        result = await watch.probe(after=EXAMINE_EVERY_S)
        assert (result.cause, list(result.warnings)) == (None, [Warn.DRIFT]), result.detail
        assert len(watch.asks) > 1


@pytest.mark.parametrize("mode", GARBAGE)
async def test_a_server_that_is_damaged_from_the_first_is_no_sampling_loop(llama_server, mode):
    llama_server.corrupt(mode)
    async with watching(llama_server.url) as watch:
        for result in await watch.probes(4):
            assert (result.verdict, result.warnings) == (Verdict.DEGENERATE, {}), result.detail
        assert (len(watch.asks), watch.baseline) == (1, None)


async def test_the_advised_penalties_change_a_real_loop_and_slightly_less_does_not(known):
    server, watch = known
    server.corrupt("loop")
    # The prompt cache moves logprobs by more than the hundredths that are tested here.
    ask = Ask(prompt=HELLO, max_tokens=32, extra_body={"cache_prompt": False})
    looping = await watch.send(ask)
    advice = penalty_advice(looping.tokens)
    for field, penalty in [
        ("frequency_penalty", advice.frequency),
        ("presence_penalty", advice.presence),
    ]:
        enough = await watch.send(replace(ask, **{field: penalty}))
        less = await watch.send(replace(ask, **{field: penalty - 0.02}))
        assert less.text == looping.text != enough.text, (field, penalty)
    assert "frequency penalty of" in (await watch.probe()).advice


async def test_a_healthy_server_passes_the_schema_and_the_long_prompt(llama_server):
    async with watching(llama_server.url, json_probe=True, recall_tokens=200) as watch:
        watch.idle = True  # a deep probe waits for that
        assert (await watch.probe()).cause is None
        assert watch.asks[-1].schema
        for result in await watch.probes(PASSES - 1):
            assert (result.cause, result.advice) == (None, "")
        assert record(watch).deep_passes == {"recall_tokens:200": PASSES}


async def test_a_healthy_server_passes_the_default_long_prompt(llama_server):
    async with watching(llama_server.url) as watch:
        watch.idle = watch.undisturbing = True
        await watch.probe()
        for _ in range(4):
            result = await watch.probe(AFTER_START_S)
            assert (result.cause, result.warnings, result.advice) == (None, {}, "")
        assert "sound:recall_tokens:256" in record(watch).deep_passes


@pytest.mark.parametrize(("mode", "cause"), [("zero", "empty"), ("nan", "nan"), ("salad", None)])
async def test_damaged_embeddings_fail_or_drift(tmp_path, mode, cause):
    with LlamaServer(tmp_path, "--embeddings", "--pooling", "mean") as server:
        async with watching(server.url) as watch:
            watch.model = watch.send.model = replace(watch.model, embedding=True)
            for result in await watch.probes(5):
                assert (result.cause, result.warnings) == (None, {})
            server.corrupt(mode)
            result = await watch.probe()
            assert (result.cause, Warn.DRIFT in result.warnings) == (cause, cause is None)


async def test_nan_on_ollama_is_degenerate_with_and_without_a_baseline(ollama_server):
    ollama_server.load()
    async with watching(ollama_server.url) as watch:
        assert (await watch.probes(4))[-1].drift < 0.5
        ollama_server.corrupt("nan")
        assert (await watch.probe()).verdict is Verdict.DEGENERATE
        watch.models.rebaseline()
        assert (await watch.probe()).verdict is Verdict.DEGENERATE
