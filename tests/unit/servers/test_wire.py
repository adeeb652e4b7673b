"""Real servers' answers, replayed byte for byte."""

import math
from pathlib import Path

import pytest

from probed.model.causes import Cause, Fault
from probed.model.servers import Model, Residence
from probed.servers.base import Ask
from tests.support.fake_servers import HttpServer

WIRE = Path(__file__).parents[2] / "wire"
ASK = Ask(prompt="Say hello in one word", max_tokens=16, may_load=True)
LLAMA = "Hello, welcome to our chat about the world of technology."
OLLAMA = "Hello, welcome to our little corner of the world. I'm your friendly guide"
CHATS = {
    "llama-chat": (None, LLAMA),
    "llama-chat-logprobs": (None, LLAMA),
    "llama-chat-stream": (None, LLAMA),
    "llama-bad-grammar": (None, LLAMA),
    "llama-unknown-model": (None, LLAMA),
    "llama-good-grammar": (None, "yes"),
    "llama-think-template": (None, ""),
    "llama-think-template-off": (None, "\nWhat is"),
    "llama-bad-schema": (Cause.GRAMMAR, ""),
    "llama-context-exceeded": (Cause.BAD_REQUEST, ""),
    "llama-loading-chat": (Cause.LOADING, ""),
    "llama-wrong-key": (Cause.AUTH, ""),
    "llama-corrupt-drift": (None, "Hello"),
    "llama-corrupt-invert": (Cause.SALAD, ""),
    "llama-corrupt-invert-stream": (Cause.SALAD, "MetaInfoemeteries Citiz"),
    "llama-corrupt-loop": (None, "ppo" * 16),
    "llama-corrupt-nan": (None, "." * 16),
    "llama-corrupt-salad": (None, "arthritis strom"),
    "llama-corrupt-zero": (None, "6" * 16),
    "ollama-chat": (None, OLLAMA),
    "ollama-chat-logprobs": (None, OLLAMA),
    "ollama-chat-stream": (None, OLLAMA),
    "ollama-v1-chat": (None, OLLAMA),
    "ollama-v1-chat-stream": (None, OLLAMA),
    "ollama-bad-format": (Cause.GRAMMAR, ""),
    "ollama-think-unsupported": (Cause.BAD_REQUEST, ""),
    "ollama-unknown-model": (Cause.NOT_FOUND, ""),
    "ollama-v1-unknown-model": (Cause.NOT_FOUND, ""),
    "ollama-corrupt-drift": (None, "Hello, welcome to my"),
    "ollama-corrupt-invert": (None, "MetaInfo Citiz"),
    "ollama-corrupt-loop": (None, " affili strugg"),
    "ollama-corrupt-nan": (None, "." * 16),
    "ollama-corrupt-nan-logprobs": (Cause.NAN, ""),
    "ollama-corrupt-nan-v1": (None, "." * 16),
    "ollama-corrupt-nan-v1-logprobs": (Cause.NAN, ""),
    "ollama-corrupt-salad": (None, " act Arag"),
    "ollama-corrupt-zero": (None, "6" * 16),
    "ollama-corrupt-zero-long": (Cause.BAD_BODY, "6" * 31),
}


def path_of(name):
    return (WIRE / f"{name}.request").read_text().split()[1]


def replay(*names):
    return HttpServer({path_of(name): (WIRE / f"{name}.response").read_bytes() for name in names})


async def chat(reach, name):
    kind = "ollama" if path_of(name) == "/api/chat" else "llamacpp"
    async with replay(name) as fake:
        return await (await reach(fake, server=kind)).chat(Model(name="smollm2"), ASK, 30)


def test_every_recorded_chat_is_replayed():
    posts = {p.stem for p in WIRE.glob("*.request") if p.read_bytes().startswith(b"POST")}
    assert posts == set(CHATS)


@pytest.mark.parametrize("name", CHATS)
async def test_recorded_chat(reach, name):
    cause, start = CHATS[name]
    reply = await chat(reach, name)
    assert (reply.fault and reply.fault.cause) == cause
    assert reply.text.startswith(start) if start else not reply.text


async def test_llama_figures(reach):
    reply = await chat(reach, "llama-chat-stream")
    assert (reply.prompt_tokens, reply.completion_tokens, reply.finish_reason) == (35, 13, "stop")
    assert reply.tokens_per_s == pytest.approx(42.104, abs=0.001)
    assert (reply.tokens[0].text, reply.tokens[0].logprob) == ("Hello", -1.457558512687683)
    assert (await chat(reach, "llama-think-template")).reasoning == "\n<think>"
    tokens = (await chat(reach, "llama-corrupt-nan")).tokens
    assert [math.isnan(token.logprob) for token in tokens] == [True] * 16


async def test_ollama_figures(reach):
    reply = await chat(reach, "ollama-chat-stream")
    assert (reply.prompt_tokens, reply.completion_tokens, reply.load_s) == (14, 16, 0.043841469)
    assert reply.tokens_per_s == pytest.approx(76.877, abs=0.001)
    first = (await chat(reach, "ollama-chat-logprobs")).tokens[0]
    assert [text for text, _ in first.top] == ["Hello", '"', "I"]


@pytest.mark.parametrize("routes", [("llama-props", "llama-models"), ("llama-models",)])
async def test_llama_survey(reach, routes):
    async with replay(*routes) as fake:
        server = await reach(fake)
        survey = await server.survey(30)
    assert server.kind == "llamacpp"
    assert [(m.name, m.residence) for m in survey.models] == [("smollm2", Residence.READY)]
    assert survey.version == ("b1-3c585b3" if "llama-props" in routes else "")


async def test_llama_still_loading(reach):
    async with replay("llama-loading-models") as fake:
        with pytest.raises(Fault) as raised:
            await reach(fake)
    assert raised.value.cause is Cause.LOADING


@pytest.mark.parametrize(
    ("routes", "counter", "value", "running"),
    [
        (["llama-metrics-busy"], "llamacpp:n_decode_total", 133, 1),
        (["llama-metrics-disabled", "llama-slots-busy"], "slot0.decoded", 64, 1),
        (["llama-metrics-disabled", "llama-slots-idle"], "tasks", 0, 0),
        (["llama-metrics-disabled", "llama-slots-fresh"], "slot0.decoded", 0, 0),
    ],
)
async def test_llama_progress_remembers_its_source(reach, routes, counter, value, running):
    async with replay(*routes) as fake:
        server = await reach(fake, server="llamacpp")
        await server.progress(Model(name="smollm2"), 30)
        progress = await server.progress(Model(name="smollm2"), 30)
    assert (progress.counters[counter], progress.running) == (value, running)
    assert len(fake.requests) == len(routes) + 1


async def test_ollama_survey(reach):
    async with replay("ollama-v1-models", "ollama-version", "ollama-ps-loaded") as fake:
        survey = await (await reach(fake)).survey(30)
    [model] = survey.models
    assert (survey.version, model.name, model.digest[:6]) == ("0.24.0", "smollm2:latest", "665b38")
    assert (model.context_length, model.vram_share) == (4096, 0)
    assert (model.expires, model.in_use) == (True, False)
    assert model.use_mark == "2026-12-25T08:22:18.886380981Z"


async def test_ollama_with_nothing_loaded(reach):
    async with replay("ollama-version", "ollama-ps-empty", "ollama-tags") as fake:
        [model] = (await (await reach(fake, model="smollm2-360")).survey(30)).models
    assert (model.name, model.residence) == ("smollm2-360:latest", Residence.ASLEEP)
