"""What is particular to one kind of server."""

from dataclasses import replace

import pytest

from probed.model.causes import Cause, Fault
from probed.model.servers import Residence
from probed.servers.base import Ask
from probed.servers.llamaswap import direct_url
from probed.servers.metrics import Gauges
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeOllama,
    FakeOpenAI,
    FakeVllm,
    Response,
)

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)


async def only_model(server):
    [model] = (await server.survey(30)).models
    return model


async def test_a_plain_server_with_several_models_is_not_made_to_load_them(reach):
    async with FakeOpenAI("a", "b") as fake:
        with pytest.raises(Fault, match='set `model` to one of "a", "b"') as raised:
            await (await reach(fake)).survey(30)
    assert (raised.value.cause, fake.chats) == (Cause.BAD_REQUEST, [])


async def test_the_busy_check_does_not_wake_a_sleeping_llama(reach):
    async with FakeLlama() as fake:
        fake.model.state = "sleeping"
        server = await reach(fake)
        model = await only_model(server)
        assert model.residence is Residence.ASLEEP
        assert await server.progress(model, 30) is None
    assert fake.effects == []


async def test_llama_is_asked_without_its_prompt_cache(reach):
    async with FakeLlama() as fake:
        server = await reach(fake)
        await server.chat(await only_model(server), HELLO, 30)
    assert fake.chats[0].json["cache_prompt"] is False


async def test_a_router_shows_each_models_state_and_timer(reach):
    async with FakeLlamaRouter("ready", idle_s=600) as fake:
        for state in ("loading", "sleeping", "unloaded"):
            fake.install(state, state)
        server = await reach(fake)
        models = (await server.survey(30)).models
        fake.model.state = "unloaded"
        assert await server.progress(models[0], 30) is None
    assert [(m.name, m.residence, m.expires, m.idle_s) for m in models] == [
        ("ready", Residence.READY, True, 600),
        ("loading", Residence.LOADING, False, None),
        ("sleeping", Residence.ASLEEP, False, None),
    ]
    assert fake.effects == []


async def test_a_routers_chat_model_may_have_the_embeddings_flag(reach):
    entry = {"id": "smol", "status": {"value": "loaded", "args": ["--embeddings"]}}
    async with FakeLlamaRouter() as fake:
        fake.routes["/v1/models"] = Response({"data": [entry]})
        assert not (await only_model(await reach(fake))).embedding


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.virtual_time
async def test_a_server_that_is_still_loading_says_so(reach, kind):
    async with kind() as fake:
        server = await reach(fake)
        fake.loading = True
        with pytest.raises(Fault) as raised:
            await server.survey(2)
    assert raised.value.cause is Cause.LOADING
    assert "/health" not in fake.paths


async def test_a_frozen_ollama_is_not_taken_for_loading(reach):
    async with FakeOllama(frozen=True) as fake:
        with pytest.raises(Fault) as raised:
            await (await reach(fake, server="ollama")).survey(0.2)
    assert raised.value.cause is Cause.TIMEOUT


async def test_an_ollama_probe_forces_no_reload_and_keeps_keep_alive(reach):
    async with FakeOllama(idle_s=600) as fake:
        fake.model.context_length = 32768
        fake.use(num_batch=64)
        server = await reach(fake, model="Smol")
        model = await only_model(server)
        ask = replace(HELLO, extra_body={"options": {"num_batch": 64, "temperature": 0.1}})
        reply = await server.chat(model, ask, 30)
        await server.embed(model, ask, 30)
        assert (await only_model(server)).use_mark != model.use_mark
    options = {"num_ctx": 32768, "num_predict": 32, "num_batch": 64, "temperature": 0.1}
    assert reply.request["options"] == options
    assert fake.effects == [("timer", "smol:latest")] * 2


@pytest.mark.parametrize("idle_s", [None, 600])
async def test_ollama_reloads_a_model_as_it_was(reach, idle_s):
    async with FakeOllama(idle_s=idle_s) as fake:
        fake.model.context_length = 8192
        server = await reach(fake)
        before = await only_model(server)
        await server.unload(before, 30)
        await server.chat(before, replace(HELLO, may_load=True), 30)
        after = await only_model(server)
    assert before.expires == after.expires == bool(idle_s)
    assert after.context_length == 8192


async def test_ollama_shows_a_request_in_flight_and_the_share_on_the_gpu(reach):
    async with FakeOllama(idle_s=1, busy="moving") as fake:
        fake.model.used_at -= 60
        fake.model.vram_share = 0.25
        model = await only_model(await reach(fake))
    assert (model.in_use, model.vram_share) == (True, 0.25)


async def test_ollamas_cloud_models_are_left_alone(reach):
    cloud = Response({"models": [{"name": "big:cloud", "remote_host": "https://cloud.invalid"}]})
    async with FakeOllama() as fake:
        fake.routes = {"/api/ps": cloud, "/api/tags": cloud}
        assert (await (await reach(fake)).survey(30)).models == ()
        with pytest.raises(Fault, match="cloud model"):
            await (await reach(fake, model="big:cloud")).survey(30)


async def test_done_reason_load_is_never_degenerate(reach):
    async with FakeOllama() as fake:
        server = await reach(fake)
        ask = replace(HELLO, extra_body={"messages": []})
        reply = await server.chat(await only_model(server), ask, 30)
    assert reply.fault.cause is Cause.BAD_REQUEST


async def test_a_new_version_and_new_weights_are_noticed(reach, monkeypatch):
    monkeypatch.setattr("probed.servers.adapter.VERSION_S", 0)
    async with FakeOllama() as fake:
        server = await reach(fake)
        await server.survey(30)
        fake.version, fake.model.digest, fake.model.embedding = "2.0", "other", True
        survey = await server.survey(30)
    [model] = survey.models
    assert (survey.version, model.digest, model.embedding) == ("2.0", "other", True)


@pytest.mark.parametrize("dev_mode", [False, True])
async def test_a_sleeping_vllm_is_asleep(reach, dev_mode):
    async with FakeVllm(dev_mode=dev_mode) as fake:
        server = await reach(fake)
        assert (await only_model(server)).residence is Residence.READY
        fake.model.state = "sleeping"
        assert (await only_model(server)).residence is Residence.ASLEEP


async def test_vllms_long_prefill_shows_as_a_rise(reach):
    async with FakeVllm(busy="prefill") as fake:
        server = await reach(fake)
        model = await only_model(server)
        before, after = await server.progress(model, 30), await server.progress(model, 30)
    risen = [name for name, was in before.counters.items() if after.counters[name] > was]
    assert risen == ["vllm:kv_cache_usage_perc"]


def test_metrics_are_summed_over_labels_and_bad_lines_skipped():
    gauges = Gauges(steps="steps_total", running="running", waiting="waiting")
    text = b'steps_total{a="} 9"} 1\nsteps_total{a="\xff"} 2e1 123\nsteps_total_created 99\n'
    text += b"steps_total{ 5\nsteps_total x\nrunning NaN\nrunning +Inf\nwaiting 3.0\r\n"
    progress = gauges.read(text)
    assert (progress.counters, progress.running, progress.waiting) == ({"steps_total": 21}, None, 3)
    assert gauges.read(b"running 1\n") is None


async def test_llama_swaps_model_is_asked_directly_and_without_the_key(reach, monkeypatch):
    monkeypatch.setenv("PROBED_TEST_KEY", "swap-key")
    async with (
        FakeLlama("inner.gguf") as upstream,
        FakeLlamaSwap(idle_s=600, api_key="swap-key", upstreams={"smol": upstream.url}) as fake,
    ):
        server = await reach(fake, api_key_env="PROBED_TEST_KEY")
        model = await only_model(server)
        assert (model.name, model.upstream, model.expires) == ("smol", upstream.url, False)
        assert (await server.chat(model, HELLO, 30)).text == "Hello there!"
        assert (await server.progress(model, 30)).running == 0
        upstream.model.state = "sleeping"
        assert (await only_model(server)).residence is Residence.ASLEEP
    assert (fake.effects, len(upstream.chats)) == ([], 1)
    assert not any("authorization" in request.headers for request in upstream.requests)


@pytest.mark.parametrize("obstacle", ["down", "key", "loads on demand"])
async def test_an_upstream_out_of_reach_is_asked_through_llama_swap(reach, obstacle):
    kind = FakeOllama if obstacle == "loads on demand" else FakeLlama
    async with (
        kind(api_key="inner-key" if obstacle == "key" else None) as upstream,
        FakeLlamaSwap(idle_s=600, upstreams={"smol": upstream.url}) as fake,
    ):
        if obstacle == "down":
            await upstream.stop()
        server = await reach(fake)
        model = await only_model(server)
        assert (model.upstream, model.expires, model.idle_s) == (None, True, 600)
        assert (await server.chat(model, HELLO, 30)).fault is None
    assert (len(fake.chats), upstream.chats) == (1, [])


async def test_an_upstream_that_wants_the_key_only_for_chat_is_no_mistake(reach):
    async with (
        FakeLlama(error=(401, "Invalid API Key")) as upstream,
        FakeLlamaSwap(idle_s=600, upstreams={"smol": upstream.url}) as fake,
    ):
        server = await reach(fake)
        assert (await server.chat(await only_model(server), HELLO, 30)).fault is None
        assert (await only_model(server)).expires


@pytest.mark.parametrize(("state", "cause"), [("unloaded", "loading"), ("loaded", "refused")])
async def test_a_swap_under_a_direct_probe_is_no_failure(reach, state, cause):
    async with FakeLlama() as upstream, FakeLlamaSwap(upstreams={"smol": upstream.url}) as fake:
        server = await reach(fake)
        model = await only_model(server)
        await upstream.stop()
        fake.model.state = state
        assert (await server.chat(model, HELLO, 30)).fault.cause == cause


@pytest.mark.parametrize(
    ("own", "proxy", "direct"),
    [
        ("http://127.0.0.1:8080", "http://localhost:5800", "http://localhost:5800"),
        ("http://localhost:8080", "http://[::1]:5800/", "http://[::1]:5800"),
        ("http://gpu.test:8080", "http://gpu.test:5800", "http://gpu.test:5800"),
        ("http://gpu.test:8080", "http://localhost:5800", None),
        ("http://127.0.0.1:8080", "http://other.test:5800", None),
        ("http://127.0.0.1:8080", "http://127.0.0.1:1@other.test:5800", None),
        ("http://127.0.0.1:8080", "http://127.0.0.1:8080/upstream/x", None),
        ("http://127.0.0.1:8080", "file://127.0.0.1:1", None),
        ("http://127.0.0.1:8080", "http://127.0.0.1:${PORT}", None),
    ],
)
def test_a_proxy_url_cannot_lead_to_another_host(own, proxy, direct):
    assert direct_url(own, proxy) == direct


async def test_a_name_cannot_turn_an_unload_into_another_route(reach):
    async with FakeLlamaSwap("..") as fake:
        server = await reach(fake)
        with pytest.raises(Fault):
            await server.unload(await only_model(server), 30)
    assert set(fake.paths) == {"/running"}
