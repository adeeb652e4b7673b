"""Models that are not probed, and kinds of probe that a server cannot serve."""

import asyncio

import h11
import pytest

from probed.activity.samples import HostSignals
from probed.config import Target
from probed.model.probes import RoundPlan
from probed.probe.once import check_once
from probed.probe.round import Prober
from probed.proxy.inspection import Inspection
from probed.proxy.request import RequestFacts, Route
from probed.reply.shapes import Dialect
from probed.transport import Transport
from tests.support import fake_servers as fakes
from tests.support.daemon import probed

pytestmark = pytest.mark.virtual_time

FLOOD = "G" * 40


@pytest.fixture
def watch(tmp_path, unit):
    return lambda server, **more: probed(
        tmp_path, {"defaults": {}}, chat={"url": server.url, "unit": unit.name, **more}
    )


def asked(server):
    return [request.json["model"] for request in server.chats]


class SpeechRouter(fakes.FakeLlamaRouter):
    def entry(self, model):
        outputs = ["audio" if model.name == "tts" else "text"]
        return super().entry(model) | {"architecture": {"output_modalities": outputs}}


@pytest.mark.parametrize("kind", [fakes.FakeLlamaSwap, fakes.FakeLlamaRouter, fakes.FakeOllama])
async def test_a_skipped_model_is_never_asked_and_is_spared_by_an_unload(watch, unit, kind):
    async with kind("chat:1b", "tidy:1b") as server:
        chat = server.models["chat:1b"]
        server.models["tidy:1b"].text, chat.heals_on_unload = FLOOD, True
        async with watch(server, skip_models=["TIDY*"]) as daemon:
            assert list((await daemon.reaches("healthy")).models) == ["chat:1b"]
            chat.text = FLOOD
            server.use("chat:1b")
            await asyncio.sleep(400)
        assert ("unload", "chat:1b") in server.effects
        assert (unit.restarts, set(asked(server))) == (0, {"chat:1b"})


@pytest.mark.parametrize(
    ("kind", "state"), [(fakes.FakeLlamaSwap, "asleep"), (fakes.FakeLlama, "misconfigured")]
)
async def test_no_health_is_claimed_where_everything_is_skipped(watch, unit, kind, state):
    async with kind("tidy") as server, watch(server, skip_models=["tidy"]) as daemon:
        await asyncio.sleep(120)
        status = daemon.status()
        assert (status.state, unit.restarts, asked(server)) == (state, 0, [])
        assert "`skip_models`" in status.reason and '"tidy"' in status.reason


@pytest.mark.parametrize("kind", [fakes.FakeLlamaSwap, fakes.FakeOpenAI])
async def test_a_single_check_skips_too(kind):
    async with kind("chat", "tidy") as server:
        target, transport = Target(name="t", url=server.url, skip_models=("t*",)), Transport()
        _, results = await check_once(target, transport)
        await transport.close()
    assert {name: result.cause for name, result in results.items()} == {"chat": None}


async def test_a_routers_speech_model_is_skipped_unless_it_is_named(watch):
    async with SpeechRouter("chat", "tts") as server:
        async with watch(server) as daemon:
            assert list((await daemon.reaches("healthy")).models) == ["chat"]
        async with watch(server, model="tts") as daemon:
            assert "no probe fits" in (await daemon.reaches("misconfigured")).reason
        assert "tts" not in asked(server)


class MixedSwap(fakes.FakeLlamaSwap):
    """Another program runs the model `speech`."""

    def own_route(self, path, request):
        answer = super().own_route(path, request)
        for entry in answer["running"] if path == "/running" else ():
            entry["cmd"] = "whisper-server" if entry["model"] == "speech" else entry["cmd"]
        return answer


NO_ROUTE = (404, "File Not Found (/v1/chat/completions)")


@pytest.mark.parametrize(
    ("kind", "error"), [(MixedSwap, NO_ROUTE), (fakes.FakeLlamaRouter, (501, "no text output"))]
)
async def test_a_model_with_no_chat_route_is_asked_once_an_hour(watch, unit, kind, error):
    async with kind("chat", "speech") as server:
        server.models["speech"].error = error
        async with watch(server) as daemon:
            await asyncio.sleep(600)
            status = daemon.status()
            assert (status.state, list(status.models)) == ("healthy", ["chat"])
            assert (unit.restarts, asked(server).count("speech")) == (0, 1)
            server.models["speech"].error = None
            await asyncio.sleep(3100)
            assert "speech" in daemon.status().models


@pytest.mark.parametrize(
    ("name", "passed", "error", "state"),
    [
        ("speech", True, NO_ROUTE, "misconfigured"),
        ("llama", False, NO_ROUTE, "misconfigured"),
        ("speech", False, (404, "The model `speech` does not exist."), "misconfigured"),
        ("speech", False, (500, "oops"), "unhealthy"),
    ],
)
async def test_a_broken_chat_model_is_not_skipped(watch, name, passed, error, state):
    async with MixedSwap("chat", name) as server:
        server.models[name].error = None if passed else error
        async with watch(server, unit=None, grace=0) as daemon:
            await asyncio.sleep(60)
            server.models[name].error = error
            await asyncio.sleep(120)
            assert daemon.status().state == state


EXACT = (
    fakes.FakeLlama,
    fakes.FakeLlamaRouter,
    fakes.FakeLlamaSwap,
    fakes.FakeTei,
    fakes.FakeLemonade,
)


@pytest.mark.parametrize(
    ("kind", "settings", "probe"),
    [
        *((kind, {"reranks": True}, "embeddings") for kind in EXACT),
        *((kind, {"embedding": True}, "rerank") for kind in EXACT),
        *(
            (kind, {"embedding": True}, "chat")
            for kind in (*EXACT, fakes.FakeVllm, fakes.FakeOllama)
        ),
        *((kind, {}, "rerank") for kind in (fakes.FakeLlama, fakes.FakeVllm, fakes.FakeOllama)),
        (fakes.FakeOpenAI, {"error": (424, "Model is not an embedding model")}, "embeddings"),
        (fakes.FakeOpenAI, {"error": (500, "must be created with embedding=True")}, "embeddings"),
    ],
)
async def test_a_probe_that_the_server_cannot_serve_is_a_mistake(
    watch, unit, kind, settings, probe
):
    async with kind(**settings) as server, watch(server, probe=probe) as daemon:
        await asyncio.sleep(120)
        status = daemon.status()
        assert (status.state, unit.restarts) == ("misconfigured", 0)
        assert "set `probe` to" in status.reason
        if settings.get("reranks"):
            assert not [r for r in server.requests if r.path.endswith("/embeddings")]


@pytest.mark.parametrize(
    "fault",
    [{"vector": (None, 1)}, {"error": (500, "CUDA error: operation not supported")}],
    ids=str,
)
async def test_the_right_probe_still_cures(watch, unit, fault):
    async with (
        fakes.FakeLlama(embedding=True) as server,
        watch(server, probe="embeddings") as daemon,
    ):
        await daemon.reaches("healthy")
        unit.on_restart = server.heal
        for name, value in fault.items():
            setattr(server, name, value)
        await asyncio.sleep(120)
        assert (daemon.status().state, unit.restarts) == ("healthy", 1)


@pytest.mark.parametrize("busy", ["moving", None])
async def test_a_skipped_models_user_counts_as_being_served(busy):
    async with fakes.FakeLlamaRouter("chat", "tidy") as server:
        target, transport = Target(name="t", url=server.url, skip_models=("tidy",)), Transport()
        prober = Prober(target, transport, HostSignals())
        await prober.round(lambda _: RoundPlan())
        server.models["tidy"].busy = busy
        activity = await prober.serves_others(["chat"])
        await transport.close()
    assert activity.serving == bool(busy)


@pytest.mark.parametrize(("model", "judged"), [("tidy", False), ("chat", True)])
def test_the_proxy_does_not_judge_a_skipped_model(model, judged):
    target = Target(name="t", url="http://127.0.0.1:8080", skip_models=("tidy",))
    head = h11.Response(status_code=200, headers=[("content-type", "application/json")])
    route = Route(Dialect.OPENAI, work=True, judged=True)
    reply = Inspection(target, route, head, RequestFacts(model))
    assert reply.can_be_held == judged
