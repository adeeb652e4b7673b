"""The facts on which a restart's proofs rest: whose error it is, and whose URL."""

import pytest

from probed.model.causes import Cause, Fault
from probed.model.servers import Model
from probed.servers.base import Ask
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaSwap,
    FakeMinimal,
    FakeOpenAI,
    FakeVllm,
    HttpServer,
    Response,
)
from tests.unit.servers.test_every_kind import KINDS, only_model

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
GATEWAY = {502: 502, 503: 503, 504: 504, 520: 502, 523: 502, 524: 504, 408: 504, 500: None}


@pytest.mark.parametrize("body", ["", "<html>Sorry</html>", {"error": "no healthy upstream"}])
@pytest.mark.parametrize("status", GATEWAY)
async def test_a_status_in_no_known_words_may_be_a_gateways(reach, status, body):
    async with HttpServer({"*": Response(body, status)}) as fake:
        server = await reach(fake, server="openai")
        with pytest.raises(Fault) as raised:
            await server.survey(30)
        chat = await server.chat(Model(name="m"), HELLO, 30)
        embed = await server.embed(Model(name="m"), HELLO, 30)
    assert {f.gateway_status for f in (raised.value, chat.fault, embed.fault)} == {GATEWAY[status]}


@pytest.mark.parametrize(
    ("behaviour", "status"),
    [
        ({"error": (503, "Loading model")}, None),
        ({"error": (503, "Server is busy")}, None),
        ({"error": (503, "failed to load the model")}, None),
        ({"error": (502, "tensor contains NaN")}, None),
        ({"stream_error": (503, "Unavailable"), "text": ""}, 503),
        ({"stream_error": (503, "Unavailable")}, None),
    ],
)
async def test_known_words_or_a_token_show_the_server_itself(reach, behaviour, status):
    async with FakeOpenAI(**behaviour) as fake:
        server = await reach(fake)
        reply = await server.chat(await only_model(server), HELLO, 30)
    assert reply.fault.gateway_status == status


@pytest.mark.parametrize("metrics", [True, False])
async def test_only_llamas_counters_are_per_batch(reach, metrics):
    async with (
        FakeLlama(metrics=metrics) as llama,
        FakeLlamaSwap(upstreams={"smol": llama.url}) as swap,
        FakeVllm() as vllm,
    ):
        for fake in (llama, swap, vllm):
            server = await reach(fake)
            progress = await server.progress(await only_model(server), 30)
            assert progress.per_batch == (fake is not vllm)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("kind", KINDS)
async def test_a_model_server_is_identified_by_its_answers(reach, kind, named):
    async with kind() as fake:
        server = await reach(fake, server=KINDS[kind] if named else "auto")
        assert not (named and server.identified)
        model = await only_model(server)
        assert server.identified == (kind is not FakeMinimal)
        await server.chat(model, HELLO, 30)
    assert server.identified


@pytest.mark.parametrize(
    "answer",
    [
        Response("", 404),
        Response({"error": "oops"}, 500),
        Response("Service is starting", 503),
        Response({"message": "hello", "data": []}),
    ],
)
@pytest.mark.parametrize("kind", sorted(set(KINDS.values())))
async def test_another_web_service_is_never_identified(reach, kind, answer):
    async with HttpServer({"*": answer}) as fake:
        server = await reach(fake, server=kind, model="m")
        for _ in range(2):
            try:
                await server.survey(30)
            except Fault:
                continue
            assert (await server.chat(Model(name="m"), HELLO, 30)).fault
    assert not server.identified


async def test_a_version_route_and_500s_do_not_make_an_ollama(reach):
    routes = {"/api/version": Response({"version": "3"}), "/v1/models": Response("", 404)}
    async with HttpServer(routes | {"*": Response("", 500)}) as fake:
        assert not (await reach(fake)).identified


async def test_a_loading_model_identifies_its_server(reach):
    async with FakeVllm(loading=True) as fake:
        server = await reach(fake, server="vllm")
        with pytest.raises(Fault) as raised:
            await server.survey(30)
    assert (raised.value.cause, server.identified) == (Cause.LOADING, True)


async def test_a_plain_server_whose_chat_never_worked_is_identified_by_its_list(reach):
    async with FakeOpenAI(error=(500, "Compute error")) as fake:
        server = await reach(fake, server="openai", model="smol")
        await server.chat(await only_model(server), HELLO, 30)
        await server.survey(30)
    assert server.identified
