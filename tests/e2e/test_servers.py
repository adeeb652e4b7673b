"""The adapters, on real llama-server and real Ollama."""

import asyncio
import json
import math
from dataclasses import replace

import pytest

from probed.config import Target
from probed.model.causes import Cause, Fault
from probed.model.servers import Residence
from probed.servers.base import Ask
from probed.servers.recognise import connect
from probed.transport import Transport
from tests.support.rig import MODEL, LlamaServer, http, rig
from tests.support.waiting import wait_for

HELLO = Ask(prompt="Say hello in one word", max_tokens=8)
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
WAIT_S = 120


@pytest.fixture
async def reach():
    async with Transport() as transport:
        yield lambda real, **settings: connect(
            Target(name="chat", url=real.url, **settings), transport, WAIT_S
        )


async def only_model(server):
    [model] = (await server.survey(WAIT_S)).models
    return model


async def check_replies(server, model):
    reply = await server.chat(model, HELLO, WAIT_S)
    assert reply.fault is None
    assert reply.text.strip()
    assert len(reply.tokens[0].top) == 5
    assert reply.tokens_per_s > 0
    firm = replace(HELLO, frequency_penalty=0.5, repetition_penalty=1.1, block_ngrams=True)
    assert (await server.chat(model, firm, WAIT_S)).fault is None
    shaped = await server.chat(model, replace(HELLO, schema=SCHEMA, max_tokens=48), WAIT_S)
    assert list(json.loads(shaped.text)) == ["ok"]


@pytest.mark.parametrize("flags", [(), ("--metrics",)], ids=["slots", "metrics"])
async def test_llama_answers_and_shows_progress(reach, tmp_path, flags):
    with LlamaServer(tmp_path, *flags) as real:
        server = await reach(real)
        model = await only_model(server)
        assert (server.kind, server.on_demand, model.context_length) == ("llamacpp", False, 2048)
        await check_replies(server, model)

        begun = asyncio.Event()
        long = replace(HELLO, max_tokens=1500, extra_body={"ignore_eos": True})
        user = asyncio.create_task(server.chat(model, long, WAIT_S, begun.set))
        await begun.wait()
        before = await server.progress(model, WAIT_S)
        assert (await server.chat(model, HELLO, 1)).fault.cause is Cause.TIMEOUT
        after = await server.progress(model, WAIT_S)
        user.cancel()
    assert after.running == 1
    assert any(after.counters[name] > was for name, was in before.counters.items())


async def test_llama_is_left_asleep(reach, tmp_path):
    with LlamaServer(tmp_path, "--sleep-idle-seconds", 1) as real:
        wait_for(lambda: http(f"{real.url}/props")[1]["is_sleeping"], what="sleep")
        server = await reach(real)
        model = await only_model(server)
        assert model.residence is Residence.ASLEEP
        assert await server.progress(model, WAIT_S) is None
        assert http(f"{real.url}/props")[1]["is_sleeping"]


async def test_llama_refuses_a_wrong_key(reach, tmp_path, monkeypatch):
    with LlamaServer(tmp_path, "--api-key", "the-right-key") as real:
        monkeypatch.setenv("LLAMA_KEY", "the-wrong-key")
        server = await reach(real, api_key_env="LLAMA_KEY")
        with pytest.raises(Fault) as raised:
            await server.survey(WAIT_S)
        assert raised.value.cause is Cause.AUTH
        monkeypatch.setenv("LLAMA_KEY", "the-right-key")
        assert (await server.chat(await only_model(server), HELLO, WAIT_S)).fault is None


async def test_llama_embeds(reach, tmp_path):
    with LlamaServer(tmp_path, "--embeddings", "--pooling", "mean") as real:
        server = await reach(real)
        reply = await server.embed(await only_model(server), HELLO, WAIT_S)
    assert len(reply.vector) == 576
    assert math.hypot(*reply.vector) == pytest.approx(1, abs=0.001)


async def test_a_llama_router_loads_only_to_confirm_a_cure(reach, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("a", "b"):
        (tmp_path / f"models/{name}.gguf").symlink_to(rig().gguf)
    real = LlamaServer(tmp_path, "--sleep-idle-seconds", 600)
    real.argv[1:3] = ["--models-dir", tmp_path / "models"]
    with real:
        server = await reach(real)
        model = await only_model(await reach(real, model="a"))
        assert (model.residence, model.expires, model.idle_s) == (Residence.ASLEEP, True, 600)
        assert (await server.survey(WAIT_S)).models == ()
        assert (await server.chat(model, HELLO, WAIT_S)).fault.cause is Cause.LOADING
        assert await server.progress(replace(model, residence=Residence.READY), WAIT_S) is None
        assert (await server.survey(WAIT_S)).models == ()

        assert (await server.chat(model, replace(HELLO, may_load=True), WAIT_S)).fault is None
        model = await only_model(server)
        assert (model.name, model.residence) == ("a", Residence.READY)
        assert (await server.progress(model, WAIT_S)).counters
        await server.unload(model, WAIT_S)
        assert (await server.survey(WAIT_S)).models == ()


async def test_ollama_keeps_a_model_as_its_user_loaded_it(reach, ollama_server):
    real = ollama_server
    server = await reach(real, model="smol")
    assert (server.kind, (await only_model(server)).residence) == ("ollama", Residence.ASLEEP)
    assert real.loaded() == []

    http(
        f"{real.url}/api/generate", {"model": MODEL, "keep_alive": -1, "options": {"num_ctx": 1024}}
    )
    model = await only_model(server)
    assert (model.context_length, model.expires, model.embedding) == (1024, False, False)
    await check_replies(server, model)
    assert replace(await only_model(server), use_mark=model.use_mark) == model

    await server.unload(model, WAIT_S)
    assert real.loaded() == []
    assert (await server.chat(model, replace(HELLO, may_load=True), WAIT_S)).fault is None
    assert replace(await only_model(server), use_mark=model.use_mark) == model

    real.corrupt("nan")
    reply = await server.chat(model, HELLO, WAIT_S)
    assert reply.fault.cause is Cause.NAN
