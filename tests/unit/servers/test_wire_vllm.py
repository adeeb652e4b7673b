"""The answers of vLLM 0.14.1 on CPU, serving SmolLM2-135M-Instruct, replayed byte for byte."""

import json
from pathlib import Path

import pytest

from probed.activity.signs import WorkSample, counters_rose
from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.servers.base import Ask
from tests.support.fake_servers import HttpServer

WIRE = Path(__file__).parents[2] / "wire" / "vllm-0.14.1"
MODEL = Model(name="smollm2")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.3}


def path_of(name):
    return (WIRE / f"{name}.request").read_text().split()[1]


def replay(*names):
    return HttpServer({path_of(name): (WIRE / f"{name}.response").read_bytes() for name in names})


async def chat(reach, name, **fields):
    ask = Ask(**{"prompt": "Say hello in one word", "max_tokens": 4, **fields})
    async with replay(name) as fake:
        return await (await reach(fake, server="vllm")).chat(MODEL, ask, 30)


async def test_recognised_and_surveyed(reach):
    async with replay("running", "models", "is-sleeping", "metrics-prefill-1", "version") as fake:
        server = await reach(fake)
        survey = await server.survey(30)
    [model] = survey.models
    assert (server.kind, survey.version) == ("vllm", "0.14.1+cpu")
    assert (model.name, model.residence, model.context_length) == ("smollm2", Residence.READY, 4096)


async def test_wrong_key(reach):
    async with replay("running", "wrong-key") as fake:
        with pytest.raises(Fault) as raised:
            await reach(fake)
    assert raised.value.cause is Cause.AUTH


@pytest.mark.parametrize(
    ("name", "fields", "text"),
    [
        ("chat", {}, "Hello, welcome to"),
        ("penalties", {"logprobs": False, "block_ngrams": True, **PENALTIES}, "Hello! I'm"),
        ("schema", {"logprobs": False, "max_tokens": 16, "schema": SCHEMA}, '{ "ok": \ntrue\n}'),
    ],
)
async def test_sends_what_vllm_accepted_and_reads_its_reply(reach, name, fields, text):
    reply = await chat(reach, name, **fields)
    accepted = (WIRE / f"{name}.request").read_bytes().partition(b"\r\n\r\n")[2]
    assert reply.request == json.loads(accepted)
    assert (reply.fault, reply.text) == (None, text)


async def test_figures_and_logprobs(reach):
    reply = await chat(reach, "chat")
    assert (reply.prompt_tokens, reply.completion_tokens, reply.finish_reason) == (35, 4, "length")
    assert reply.tokens[0].logprob == pytest.approx(-1.2654, abs=0.0001)
    assert [text for text, _ in reply.tokens[0].top] == ["Hello", '"', "I", "The", "Sure"]


@pytest.mark.parametrize(
    ("name", "cause", "text"),
    [
        ("bad-schema", Cause.GRAMMAR, ""),
        ("too-long", Cause.BAD_REQUEST, ""),
        ("unknown-model", Cause.NOT_FOUND, ""),
        ("engine-died", Cause.SERVER_ERROR, "Once upon a time"),  # under status 200, with [DONE]
    ],
)
async def test_failures(reach, name, cause, text):
    reply = await chat(reach, name)
    assert (reply.fault.cause, reply.text) == (cause, text)


async def test_only_the_cache_shows_that_a_long_prefill_moves(reach):
    async def progress(name):
        async with replay(name) as fake:
            return await (await reach(fake, server="vllm")).progress(MODEL, 30)

    first, second = await progress("metrics-prefill-1"), await progress("metrics-prefill-2")
    moved = [name for name, value in second.counters.items() if value != first.counters[name]]
    assert (moved, second.running) == (["vllm:kv_cache_usage_perc"], 1)
    assert counters_rose(WorkSample(at=0, progress=first), WorkSample(at=1, progress=second))
