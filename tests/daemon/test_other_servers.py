"""Rerankers, and servers that look like others, under the whole daemon at its default timings."""

import asyncio

import pytest

from probed.control.systemd.manager import Manager
from tests.support import fake_servers as fakes
from tests.support.daemon import probed

pytestmark = pytest.mark.virtual_time

LONG_S = 700  # time enough for a restart, were one coming
GARBAGE = "G" * 40
LCP = "python3 -m llama_cpp.server --model m.gguf"


def asked(server):
    """The models that were named in a POST."""
    return {request.json.get("model") for request in server.requests if request.method == "POST"}


async def becomes(daemon, state):
    for _ in range(LONG_S):
        if daemon.status().state == state:
            return
        await asyncio.sleep(1)
    raise AssertionError(f"never {state}: {daemon.status()}")


async def stays(daemon, unit, state):
    await becomes(daemon, state)
    await asyncio.sleep(LONG_S)
    assert (daemon.status().state, unit.restarts) == (state, 0)
    return daemon.status()


async def is_cured(daemon, unit, server):
    unit.on_restart = server.heal
    await asyncio.sleep(LONG_S)
    assert unit.restarts == 1
    [incident] = await daemon.incidents()
    assert incident.outcome == "cured"
    return incident.cause


@pytest.fixture
def runs(monkeypatch, systemd):
    """`runs(line)` sets the command line of the unit, and of the port's holder."""

    def runs(line):
        async def lines(*_):
            return [line]

        monkeypatch.setattr(Manager, "command_lines", lines)
        monkeypatch.setattr("probed.host.scanner.port_command_lines", lambda *_: [line])

    return runs


# Rerankers and embedding servers.


@pytest.mark.parametrize(
    ("kind", "probe"),
    [
        *((kind, "auto") for kind in (fakes.FakeLlama, fakes.FakeLlamaRouter, fakes.FakeLlamaSwap)),
        *((kind, "auto") for kind in (fakes.FakeTei, fakes.FakeInfinity, fakes.FakeLemonade)),
        *((kind, "rerank") for kind in (fakes.FakeLlama, fakes.FakeVllm, fakes.FakeSglang)),
        (fakes.FakeOpenAI, "rerank"),
    ],
)
async def test_a_reranker_is_healthy_until_it_ranks_wrongly(watch, unit, kind, probe):
    async with kind(reranks=True) as server, watch(server, probe=probe) as daemon:
        await stays(daemon, unit, "healthy")
        server.scores = (0.9, 0.1)
        assert await is_cured(daemon, unit, server) == "wrong_answer"


@pytest.mark.parametrize(
    ("scores", "cause"), [((None, 1), "nan"), ((1,), "bad_body"), ((0, 1, 2), "bad_body")]
)
async def test_each_passage_needs_a_score(watch, unit, scores, cause):
    async with fakes.FakeLlama(reranks=True) as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.scores = scores
        assert await is_cured(daemon, unit, server) == cause


async def test_a_reranker_that_would_chat_nonsense_is_still_known(watch, unit):
    nonsense = {"choices": [{"message": {"content": GARBAGE}, "finish_reason": "length"}]}
    async with fakes.FakeLlama(reranks=True) as server:
        server.routes[server.chat_path] = fakes.Response(nonsense)
        async with watch(server) as daemon:
            await stays(daemon, unit, "healthy")


@pytest.mark.parametrize("kind", [fakes.FakeLlama, fakes.FakeLlamaRouter])
async def test_a_reranker_asked_for_embeddings_is_misconfigured(watch, unit, kind):
    async with kind(reranks=True) as server, watch(server, probe="embeddings") as daemon:
        assert "is a reranker" in (await stays(daemon, unit, "misconfigured")).reason


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (fakes.FakeLlama, {}),
        (fakes.FakeTei, {}),
        (fakes.FakeTabbyApi, {}),
        (fakes.FakeInfinity, {}),
        (fakes.FakeInfinity, {"url_prefix": "/v1"}),
    ],
)
@pytest.mark.parametrize(("vector", "cause"), [((0, 0), "empty"), ((None, 1), "nan")])
async def test_bad_embeddings_still_fail(watch, unit, kind, settings, vector, cause):
    async with kind(embedding=True, **settings) as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.vector = vector
        assert await is_cured(daemon, unit, server) == cause


@pytest.mark.parametrize("kind", [fakes.FakeTei, fakes.FakeInfinity])
async def test_a_classifier_is_not_asked(watch, unit, kind):
    async with kind() as server:
        server.model.kind = "classifier"
        async with watch(server) as daemon:
            assert "no probe fits" in (await stays(daemon, unit, "misconfigured")).reason
        assert not asked(server)


# llama-cpp-python.


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (LCP, {}),
        (LCP, {"model": "smol"}),
        (f"{LCP} --interrupt_requests false --interrupt_requests true", {}),
        (f"{LCP} --interrupt_requests false --config_file c.json", {}),
        ("something else", {}),
    ],
)
async def test_llama_cpp_python_is_not_asked_while_it_interrupts(watch, unit, runs, line, settings):
    runs(line)
    async with fakes.FakeLlamaCppPython() as server, watch(server, **settings) as daemon:
        reason = (await stays(daemon, unit, "misconfigured")).reason
        assert "--interrupt_requests false" in reason and "`server: openai`" in reason
        assert server.locked == []


async def test_llama_cpp_python_is_probed_once_it_has_the_flag(tmp_path, runs):
    runs(LCP)
    async with fakes.FakeLlamaCppPython() as server:
        async with probed(tmp_path, {"defaults": {}}, chat={"url": server.url}) as daemon:
            await becomes(daemon, "misconfigured")
            runs(f"{LCP} --interrupt_requests=False")  # it came back between two rounds
            await becomes(daemon, "healthy")
            await asyncio.sleep(120)
        assert server.paths.count("/v1/models") == 1


@pytest.mark.parametrize(
    ("kind", "state"), [("openai", "healthy"), ("llama-cpp-python", "misconfigured")]
)
async def test_llama_cpp_python_has_one_way_out(tmp_path, unit, kind, state):
    async with fakes.FakeLlamaCppPython() as server:
        target = {"url": server.url, "unit": unit.name, "server": kind}
        async with probed(tmp_path, {"defaults": {}}, chat=target) as daemon:
            await stays(daemon, unit, state)


async def test_llama_cpp_python_is_not_asked_through_llama_swap_either(watch, unit):
    async with (
        fakes.FakeLlamaCppPython() as upstream,
        fakes.FakeLlamaSwap(upstreams={"smol": upstream.url}) as server,
        watch(server) as daemon,
    ):
        await stays(daemon, unit, "misconfigured")
        assert upstream.locked == [] and not asked(server)


# Imitators of Ollama, and models of other kinds.

MIXED = [fakes.FakeLemonade, fakes.FakeLocalAi, fakes.FakeOllama, fakes.FakeTransformers]


@pytest.mark.parametrize("kind", MIXED)
async def test_only_models_of_a_known_kind_are_asked(watch, unit, kind):
    async with kind("smol:1") as server:
        server.install("speech:1", state="loaded", kind="transcription", text="")
        server.install("idle:1")
        if kind in {fakes.FakeLemonade, fakes.FakeLocalAi}:
            server.install("paid:1", state="loaded", cloud=True)
        async with watch(server) as daemon:
            await becomes(daemon, "healthy")
            await asyncio.sleep(LONG_S)
        assert {chat.json["model"] for chat in server.chats} == {"smol:1"}
        assert (unit.restarts, server.effects) == (0, [])


@pytest.mark.parametrize("kind", MIXED[:3])
async def test_naming_a_speech_model_is_a_mistake(watch, unit, kind):
    async with kind("speech:1") as server:
        server.model.kind = "transcription"
        async with watch(server, model="speech:1") as daemon:
            assert "no probe fits" in (await stays(daemon, unit, "misconfigured")).reason
        assert server.chats == []


@pytest.mark.parametrize("kind", [fakes.FakeLemonade, fakes.FakeLocalAi, fakes.FakeTransformers])
@pytest.mark.parametrize("model", ["auto", "smol"])
async def test_a_model_is_neither_pinned_nor_loaded_again(watch, unit, kind, model):
    async with kind(idle_s=300) as server, watch(server, model=model) as daemon:
        await becomes(daemon, "healthy")
        await stays(daemon, unit, "asleep")
        assert server.loaded == [] and ("load", "smol") not in server.effects
        server.use()
        await becomes(daemon, "healthy")


@pytest.mark.parametrize(
    "kind",
    [
        *(fakes.FakeLemonade, fakes.FakeLocalAi, fakes.FakeKoboldCpp, fakes.FakeImitator),
        *(fakes.FakeLmDeploy, fakes.FakeTabbyApi, fakes.FakeTransformers, fakes.FakeIkLlama),
    ],
)
async def test_garbage_is_cured(watch, unit, kind):
    async with kind(text=GARBAGE) as server, watch(server) as daemon:
        assert await is_cured(daemon, unit, server) == "char_run"
        assert "/api/chat" not in server.paths


async def test_a_localai_that_hides_kinds_needs_to_be_told(watch, unit):
    async with fakes.FakeLocalAi(tells_kinds=False) as server:
        async with watch(server) as daemon:
            assert "set `model` and `probe`" in (await daemon.reaches("misconfigured")).reason
        assert server.chats == []
        async with watch(server, model="smol", probe="chat") as daemon:
            await becomes(daemon, "healthy")


async def test_koboldcpp_as_a_router_swaps_nothing_in(watch, unit):
    async with fakes.FakeKoboldCpp() as server:
        server.install("other.kcpps")
        async with watch(server, model="other.kcpps") as daemon:
            await stays(daemon, unit, "asleep")
        assert not asked(server)


# Asleep.


def set_state(state):
    return lambda server, on: setattr(server.model, "state", state if on else "loaded")


def pause(server, on):
    server.paused = on


SLEEPERS = [
    (fakes.FakeSglang, pause),
    (lambda: fakes.FakeVllm(dev_mode=True), pause),
    (fakes.FakeLmDeploy, set_state("sleeping")),
    (fakes.FakeTabbyApi, set_state("unloaded")),
    (fakes.FakeKoboldCpp, set_state("unloaded")),
    (fakes.FakeLlamaRouter, set_state("downloading")),
]


@pytest.mark.parametrize(("kind", "sleep"), SLEEPERS)
@pytest.mark.parametrize("model", ["auto", "smol"])
async def test_a_paused_server_is_asleep(watch, unit, kind, sleep, model):
    async with kind() as server:
        sleep(server, True)
        async with watch(server, model=model) as daemon:
            await stays(daemon, unit, "asleep")
            assert server.chats == []
            sleep(server, False)
            await becomes(daemon, "healthy")
            sleep(server, True)
            await stays(daemon, unit, "asleep")


@pytest.mark.parametrize(
    ("kind", "sleep"), [*SLEEPERS, (fakes.FakeTransformers, set_state("unloaded"))]
)
@pytest.mark.parametrize("how", ["dead", "frozen"])
async def test_one_that_fails_in_its_sleep_is_not_asleep(watch, unit, kind, sleep, how):
    async with kind() as server:
        sleep(server, True)
        async with watch(server) as daemon:
            await becomes(daemon, "asleep")
            if how == "dead":
                await server.stop()
            server.frozen = True
            await asyncio.sleep(LONG_S)
            assert daemon.status().state not in {"asleep", "healthy"}


async def test_an_unhealthy_sglang_is_not_paused(watch, unit):
    async with fakes.FakeSglang() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.unhealthy, server.error = True, (500, "scheduler died")
        assert await is_cured(daemon, unit, server) == "server_error"


async def test_transformers_keeps_the_model_that_it_is_started_with(watch, unit, runs):
    runs("python3 /venv/bin/transformers serve org/smol")
    async with fakes.FakeTransformers() as server, watch(server) as daemon:
        await stays(daemon, unit, "healthy")
        assert len(server.chats) > LONG_S / 60


# Turns and names.


async def test_a_users_turn_on_ik_llama_holds_a_restart(watch, unit):
    async with fakes.FakeIkLlama() as server, watch(server) as daemon:
        await becomes(daemon, "healthy")
        server.busy, server.text = "moving", GARBAGE
        await becomes(daemon, "busy")
        await asyncio.sleep(120)
        assert unit.restarts == 0


async def test_a_llama_swap_alias_is_probed(watch, unit):
    async with fakes.FakeLlamaSwap(lists_aliases=True) as server:
        server.aliases["gpt-4"] = "smol"
        async with watch(server, model="gpt-4") as daemon:
            await stays(daemon, unit, "healthy")
            server.model.state = "unloaded"
            await stays(daemon, unit, "asleep")
        assert server.effects == []
