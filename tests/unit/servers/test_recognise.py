import subprocess
import sys

import pytest

from probed.model.causes import Cause, Fault
from probed.servers.base import Ask
from tests.support.fake_servers import (
    HANG,
    FakeLlama,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeMinimal,
    FakeOllama,
    FakeOpenAI,
    FakeVllm,
    HttpServer,
    Response,
)

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Response({"error": "Loading model"}, 503), Cause.LOADING),
        (Response({"error": "Unauthorized"}, 401), Cause.AUTH),
        (Response("", 429), Cause.OVERLOADED),
        (Response("<html>Bad Gateway</html>", 502), Cause.SERVER_ERROR),
        (Response("<html>Back soon</html>"), Cause.NOT_A_MODEL_SERVER),
        (Response("", 302, {"Location": "/login"}), Cause.NOT_A_MODEL_SERVER),
        (HANG, Cause.TIMEOUT),
    ],
)
@pytest.mark.virtual_time
async def test_an_unclear_answer_is_never_taken_for_a_plain_server(reach, answer, cause):
    async with HttpServer({"*": answer}) as fake:
        with pytest.raises(Fault) as raised:
            await reach(fake, timeout_s=0.2 if answer is HANG else 30)
    assert raised.value.cause is cause


async def test_nor_is_a_server_that_goes_down_halfway(reach):
    def go_down(_):
        fake.routes["*"] = Response("", 502)
        return fake.routes["*"]

    async with FakeOllama() as fake:
        fake.routes["/api/version"] = go_down
        with pytest.raises(Fault):
            await reach(fake)


@pytest.mark.parametrize("model", ["auto", "mine"])
@pytest.mark.parametrize("status", [404, 405, 501])
async def test_a_server_with_nothing_but_chat_works(reach, status, model):
    async with FakeMinimal(get_status=status) as fake:
        server = await reach(fake, model=model)
        [found] = (await server.survey(30)).models
        assert (await server.chat(found, HELLO, 30)).text == "Hello there!"
        assert await server.progress(found, 30) is None


@pytest.mark.parametrize(
    "other",
    [
        Response("", 403),
        Response("", 500),
        Response("<html>A web UI</html>"),
        Response({"version": "1.0"}),
        Response({"status": "ok"}),
    ],
)
async def test_a_plain_server_may_say_anything_on_other_routes(reach, other):
    async with FakeOpenAI() as fake:
        fake.routes = {"/v1/models": fake.handle, "*": other}
        assert (await reach(fake)).kind == "openai"


async def test_llama_swap_is_asked_nothing_that_it_would_pass_on(reach):
    async with FakeLlamaSwap() as fake:
        await reach(fake)
    assert fake.paths == ["/running"]


async def test_llama_is_known_behind_a_proxy_that_hides_its_header_and_routes(reach):
    async with FakeLlama() as fake:
        fake.headers.clear()
        fake.routes = dict.fromkeys(["/props", "/slots", "/metrics"], Response("", 404))
        server = await reach(fake)
        [model] = (await server.survey(30)).models
        assert (server.kind, model.name) == ("llamacpp", "smol")
        assert [await server.progress(model, 30) for _ in range(3)] == [None] * 3
    assert fake.paths.count("/slots") == fake.paths.count("/metrics") == 1


@pytest.mark.virtual_time
async def test_ollama_is_known_while_a_load_blocks_its_list(reach):
    async with FakeOllama(loading=True) as fake:
        assert (await reach(fake, timeout_s=2)).kind == "ollama"


async def test_older_lm_studio_is_known_and_cannot_unload(reach):
    async with FakeLmStudio(has_v1=False) as fake:
        fake.install("idle")
        server = await reach(fake)
        [model] = (await server.survey(30)).models
    assert (server.kind, server.can_unload) == ("lmstudio", False)
    assert (model.name, model.expires) == ("smol", True)


async def test_a_missing_key_says_what_to_set(reach, monkeypatch):
    monkeypatch.delenv("PROBED_TEST_KEY", raising=False)
    async with FakeVllm(api_key="a-long-key") as fake:
        with pytest.raises(Fault, match="set `api_key_env` or `api_key_file`"):
            await reach(fake)
        with pytest.raises(Fault, match="PROBED_TEST_KEY is not set") as raised:
            await reach(fake, api_key_env="PROBED_TEST_KEY")
    assert raised.value.cause is Cause.AUTH


def test_importing_loads_nothing_heavy():
    heavy = "{'prometheus_client', 'pydantic', 'yaml', 'aiohttp.web'}"
    code = f"import sys, probed.servers; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
