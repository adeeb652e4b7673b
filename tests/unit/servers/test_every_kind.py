"""What holds for every kind of server."""

import math

import pytest

from probed.model.causes import Cause, Fault
from probed.model.servers import Residence
from probed.servers.base import Ask
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeMinimal,
    FakeOllama,
    FakeOpenAI,
    FakeSglang,
    FakeTgi,
    FakeVllm,
)

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
KINDS = {
    FakeLlama: "llamacpp",
    FakeLlamaRouter: "llamacpp",
    FakeOllama: "ollama",
    FakeVllm: "vllm",
    FakeSglang: "sglang",
    FakeTgi: "tgi",
    FakeLlamaSwap: "llama-swap",
    FakeLmStudio: "lmstudio",
    FakeOpenAI: "openai",
    FakeMinimal: "openai",
}
ON_DEMAND = [FakeLlamaRouter, FakeOllama, FakeLlamaSwap, FakeLmStudio]
COUNTING = [FakeLlama, FakeLlamaRouter, FakeVllm, FakeSglang, FakeTgi]


async def only_model(server):
    [model] = (await server.survey(30)).models
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("prefix", ["", "/llm/one"])
async def test_is_recognised_by_harmless_gets_and_says_hello(reach, kind, prefix):
    async with kind(idle_s=600, prefix=prefix) as fake:
        server = await reach(fake, url=fake.url + prefix)
        assert server.kind == KINDS[kind]
        assert {request.method for request in fake.requests} == {"GET"}
        model = await only_model(server)
        assert fake.effects == []
        assert server.on_demand == server.can_unload == (kind in ON_DEMAND)

        ticks = []
        reply = await server.chat(model, HELLO, 30, lambda: ticks.append(1))
    assert (reply.fault, reply.text, reply.finish_reason) == (None, "Hello there!", "stop")
    assert [token.text for token in reply.tokens] == ["Hello", " there", "!"]
    assert reply.tokens[0].top[:2] == (("Hello", -0.5), ("Hi", -1.5))
    assert len(ticks) == reply.completion_tokens == 3
    assert 0 < reply.first_token_s <= reply.total_s
    assert reply.request == fake.chats[0].json


@pytest.mark.parametrize("kind", KINDS)
async def test_a_named_kind_is_not_asked_what_it_is(reach, kind):
    async with kind() as fake:
        server = await reach(fake, server=KINDS[kind])
        assert fake.requests == []
        assert (await server.chat(await only_model(server), HELLO, 30)).fault is None


@pytest.mark.parametrize("kind", KINDS)
async def test_a_later_survey_is_one_request(reach, kind):
    async with kind() as fake:
        server = await reach(fake)
        await server.survey(30)
        fake.requests.clear()
        await server.survey(30)
    assert len(fake.requests) == (2 if kind in {FakeVllm, FakeSglang} else 1)  # asked if paused


@pytest.mark.parametrize("kind", KINDS)
async def test_a_wrong_key_is_auth_and_a_rotated_one_is_picked_up(reach, kind, tmp_path):
    async def hello():
        server = await reach(fake, api_key_file=str(key))
        return await server.chat(await only_model(server), HELLO, 30)

    key = tmp_path / "key"
    key.write_text("the-old-key\n")
    async with kind(api_key="the-new-key") as fake:
        try:
            fault = (await hello()).fault
        except Fault as raised:
            fault = raised
        assert fault.cause is Cause.AUTH
        assert "check the API key" in fault.detail
        assert "the-old-key" not in fault.detail  # which the server echoes
        key.write_text("the-new-key\n")
        assert (await hello()).fault is None


@pytest.mark.parametrize("kind", ON_DEMAND)
async def test_a_model_that_is_not_loaded_stays_so(reach, kind):
    async with kind("a:latest") as fake:
        fake.install("b:latest")
        survey = await (await reach(fake, model="b:latest")).survey(30)
        assert [(m.name, m.residence) for m in survey.models] == [("b:latest", Residence.ASLEEP)]
        assert survey.others == 1
        assert (await only_model(await reach(fake))).name == "a:latest"
        fake.model.state = "unloaded"
        assert (await (await reach(fake)).survey(30)).models == ()
    assert fake.effects == []


@pytest.mark.parametrize("kind", ON_DEMAND)
async def test_a_model_that_left_since_the_survey_is_not_loaded_again(reach, kind, monkeypatch):
    monkeypatch.setattr("probed.servers.adapter.FRESH_S", 0)
    async with kind() as fake:
        server = await reach(fake)
        model = await only_model(server)
        fake.model.state = "unloaded"
        assert (await server.chat(model, HELLO, 30)).fault.cause is Cause.LOADING
        assert (await server.embed(model, HELLO, 30)).fault.cause is Cause.LOADING
    assert fake.effects == []


@pytest.mark.parametrize("kind", ON_DEMAND)
async def test_one_broken_model_is_unloaded_and_loaded_once_to_confirm(reach, kind):
    async with kind("a:latest", "b:latest") as fake:
        fake.model.error, fake.model.heals_on_unload = (500, "Compute error."), True
        server = await reach(fake)
        a, b = (await server.survey(30)).models
        assert (await server.chat(a, HELLO, 30)).fault.cause is Cause.SERVER_ERROR
        assert (await server.chat(b, HELLO, 30)).fault is None
        await server.unload(a, 30)
        assert fake.loaded == ["b:latest"]
        reply = await server.chat(a, Ask(prompt="Hi", max_tokens=8, may_load=True), 30)
    assert reply.fault is None
    assert fake.effects.count(("load", "a:latest")) == 1


@pytest.mark.parametrize("kind", ON_DEMAND)
async def test_an_unload_that_never_happens_times_out(reach, kind):
    async with kind() as fake:
        fake.unload = lambda model: None
        server = await reach(fake)
        with pytest.raises(Fault) as raised:
            await server.unload(await only_model(server), 0.5)
    assert raised.value.cause is Cause.TIMEOUT


@pytest.mark.parametrize("kind", [*ON_DEMAND, FakeVllm])
async def test_an_unknown_model_is_not_found_and_the_known_are_named(reach, kind):
    async with kind("real:latest") as fake:
        with pytest.raises(Fault, match=r'no model "typo"; it has "real:latest"') as raised:
            await (await reach(fake, model="typo")).survey(30)
    assert raised.value.cause is Cause.NOT_FOUND


@pytest.mark.parametrize("kind", [FakeLlama, FakeSglang, FakeTgi, FakeMinimal])
async def test_a_server_that_ignores_names_takes_any(reach, kind):
    async with kind() as fake:
        server = await reach(fake, model="mine")
        model = await only_model(server)
        assert (model.name, model.residence) == ("mine", Residence.READY)
        assert (await server.chat(model, HELLO, 30)).fault is None


@pytest.mark.parametrize("kind", COUNTING)
@pytest.mark.parametrize(("busy", "rises"), [("moving", True), ("still", False)])
async def test_counters_tell_a_saturated_queue_from_a_silent_hang(reach, kind, busy, rises):
    async with kind(busy=busy) as fake:
        server = await reach(fake)
        model = await only_model(server)
        before, after = await server.progress(model, 30), await server.progress(model, 30)
        assert any(after.counters[name] > was for name, was in before.counters.items()) == rises
        assert after.running == 1
        fake.frozen = True
        assert await server.progress(model, 0.05) is None


@pytest.mark.parametrize("kind", [FakeLlamaRouter, FakeOllama, FakeSglang, FakeLmStudio])
async def test_a_listed_embedding_model_is_known_without_a_chat(reach, kind):
    async with kind(embedding=True) as fake:
        assert (await only_model(await reach(fake))).embedding
    assert fake.chats == []


@pytest.mark.parametrize("kind", [FakeLlama, FakeVllm, FakeOpenAI, FakeLlamaSwap])
async def test_chat_on_an_embedding_model_never_counts_and_is_learnt(reach, kind):
    async with kind(embedding=True) as fake:
        server = await reach(fake)
        reply = await server.chat(await only_model(server), HELLO, 30)
        assert reply.fault.cause is Cause.BAD_REQUEST
        assert (await only_model(server)).embedding


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_null_embeddings_are_nan(reach, kind):
    async with kind(embedding=True) as fake:
        server = await reach(fake)
        model = await only_model(server)
        assert (await server.embed(model, HELLO, 30)).vector == (0.6, 0.8)
        fake.vector = [None, 1]
        vector = (await server.embed(model, HELLO, 30)).vector
        assert math.isnan(vector[0])
        assert vector[1] == 1
        fake.vector = ["0.6"]
        assert (await server.embed(model, HELLO, 30)).fault.cause is Cause.BAD_BODY


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (FakeLlama, {"presence_penalty": 0.25, "repeat_penalty": 1.1, "dry_multiplier": 0.8}),
        (FakeOllama, {"presence_penalty": 0.25, "repeat_penalty": 1.1}),
        (FakeLmStudio, {"presence_penalty": 0.25, "repeat_penalty": 1.1}),
        (FakeVllm, {"presence_penalty": 0.25, "repetition_penalty": 1.1}),
        (FakeSglang, {"presence_penalty": 0.25, "repetition_penalty": 1.1}),
        (FakeTgi, {"presence_penalty": -0.9}),
        (FakeOpenAI, {"presence_penalty": 0.25}),
    ],
)
async def test_penalties_go_under_each_servers_names_and_only_when_set(reach, kind, expected):
    async def sent(ask):
        body = (await server.chat(model, ask, 30)).request
        fields = body.get("options", body)
        return {name: fields[name] for name in fields if "penalty" in name or "dry" in name}

    firm = Ask(
        prompt="Hi",
        max_tokens=8,
        frequency_penalty=0.5,
        presence_penalty=0.25,
        repetition_penalty=1.1,
        block_ngrams=True,
    )
    async with kind() as fake:
        server = await reach(fake)
        model = await only_model(server)
        assert await sent(HELLO) == {}
        assert await sent(firm) == {"frequency_penalty": 0.5, **expected}


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        (FakeLlama, lambda body: body["response_format"]["json_schema"]["schema"]),
        (FakeTgi, lambda body: body["response_format"]["value"]),
        (FakeOllama, lambda body: body["format"]),
    ],
)
async def test_a_schema_goes_where_each_server_wants_it(reach, kind, place):
    ask = Ask(prompt="Hi", max_tokens=8, schema={"type": "object"})
    async with kind() as fake:
        server = await reach(fake)
        await server.chat(await only_model(server), ask, 30)
    assert place(fake.chats[0].json) == {"type": "object"}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_plain_request_has_none_of_probeds_options(reach, kind):
    ask = Ask(prompt="Hi", max_tokens=8, logprobs=False, thinking_off=False)
    async with kind(reasoning="Let me see.") as fake:
        server = await reach(fake)
        reply = await server.chat(await only_model(server), ask, 30)
    assert not {"logprobs", "top_logprobs", "think", "chat_template_kwargs"} & set(reply.request)
    assert (reply.reasoning, reply.text, reply.tokens) == ("Let me see.", "Hello there!", ())
