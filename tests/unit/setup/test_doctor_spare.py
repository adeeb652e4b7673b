"""What `probed doctor` says of a target's spare."""

import pytest

from probed.config import Address, Target
from probed.control import port_owner
from probed.setup.doctor.checks import Grade
from probed.setup.doctor.spare import check_spare
from probed.transport import Transport
from tests.support.fake_servers import (
    FakeLlama,
    FakeLlamaRouter,
    FakeOllama,
    FakeOpenAI,
    FakeVllm,
    HttpServer,
    Response,
)
from tests.support.ports import free_port


async def examine(own, spare, *, ask=True, **keys):
    """Each diagnosis that is not ok."""
    keys = {"url": own.url, "fallback": spare.url, "proxy": Address(port=free_port())} | keys
    async with Transport() as transport:
        results = await check_spare(Target(name="chat", **keys), None, {}, transport, ask=ask)
    assert results
    assert all(each.fix for each in results if each.grade)
    return [each for each in results if each.grade]


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama, FakeVllm, FakeLlamaRouter])
async def test_a_sound_spare_is_greeted_and_told_not_to_pass_requests_on(kind):
    async with kind() as own, kind() as spare:
        assert await examine(own, spare) == []
    assert spare.chats
    assert all(each.headers["x-probed-fallback"] == "1" for each in spare.requests)
    assert not any("x-probed-fallback" in each.headers for each in own.requests)


@pytest.mark.parametrize(
    ("fault", "grade", "says"),
    [
        ({"text": "G" * 40}, Grade.FAIL, "GGGG"),
        ({"error": (500, "boom")}, Grade.FAIL, "boom"),
        ({"api_key": "other"}, Grade.FAIL, "wants a key"),
        ({"loading": True}, Grade.WARN, "oading"),
    ],
)
async def test_a_spare_that_could_not_stand_in(fault, grade, says):
    async with FakeLlama() as own, FakeLlama(**fault) as spare:
        [found] = await examine(own, spare)
    assert (found.grade, says in found.detail) == (grade, True), found


async def test_a_spare_that_is_down_or_a_web_site():
    async with FakeLlama() as own, HttpServer({"*": Response("<html>hi</html>")}) as spare:
        [site] = await examine(own, spare)
        await spare.stop()
        [down] = await examine(own, spare)
    assert site.grade is down.grade is Grade.FAIL
    assert "at a model server" in site.fix
    assert "start it" in down.fix


async def test_it_must_take_this_server_s_key(monkeypatch):
    async with FakeLlama(api_key="ours") as own, FakeLlama(api_key="ours") as spare:
        [unread] = await examine(own, spare, api_key_env="SPARE_TEST_KEY")
        assert unread.grade is Grade.WARN
        monkeypatch.setenv("SPARE_TEST_KEY", "ours")
        assert await examine(own, spare, api_key_env="SPARE_TEST_KEY") == []
        spare.api_key = "theirs"
        [refused] = await examine(own, spare, api_key_env="SPARE_TEST_KEY")
    assert (refused.grade, "refuses this server's key" in refused.detail) == (Grade.FAIL, True)


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "grades"),
    [
        (FakeLlama, ["/a/m.gguf"], ["/b/m.gguf"], []),
        (FakeLlama, ["m.gguf"], ["other"], [Grade.WARN]),
        (FakeVllm, ["m"], ["other"], [Grade.FAIL]),
        (FakeOllama, ["a:latest", "b:latest"], ["a:latest"], [Grade.FAIL]),
        (FakeOllama, ["a:latest"], ["b:latest"], [Grade.FAIL]),
        (FakeOllama, ["a:latest"], ["b:latest", "a:latest"], []),
    ],
)
async def test_it_must_have_every_model(kind, ours, theirs, grades):
    async with kind(*ours) as own, kind(*theirs) as spare:
        assert [each.grade for each in await examine(own, spare)] == grades


async def test_nothing_is_loaded_reloaded_or_needlessly_asked_there():
    async with FakeOllama("a:latest") as own, FakeOllama("a:latest", "theirs:latest") as spare:
        own.install("cold:latest")
        [missing] = await examine(own, spare)
        assert "cold:latest" in missing.detail
        spare.install("cold:latest")
        body = {"keep_alive": 0, "options": {"num_ctx": 99}}
        assert await examine(own, spare, extra_body=body) == []
        assert await examine(own, spare, model="cold", keep_loaded=True) == []
    assert {each.json["model"] for each in spare.chats} == {"a:latest"}
    assert spare.effects == []


async def test_an_unknown_kind_with_several_models_is_only_listed():
    async with FakeOpenAI("a", "b") as own, FakeOpenAI("a", "b") as spare:
        assert await examine(own, spare, model="a") == []
    assert not spare.chats


async def test_ollama_s_own_routes_need_an_ollama():
    async with FakeOllama("smol:latest") as own, FakeLlama("smol") as spare:
        [found] = await examine(own, spare)
    assert (found.grade, "/api/chat" in found.detail) == (Grade.WARN, True)


async def test_a_server_that_a_connection_would_start_is_not_asked():
    async with FakeLlama() as own, FakeLlama() as spare:
        assert await examine(own, spare, ask=False) == []
    assert spare.chats
    assert not own.requests


async def test_a_spare_that_leads_back_here():
    async with FakeLlama() as own, Transport() as transport:
        target = Target(name="chat", url=own.url, fallback=own.url, proxy=Address(port=free_port()))
        [found] = await check_spare(target, port_owner.owner(own.url), {}, transport, ask=True)
    assert (found.grade, "own server" in found.detail) == (Grade.FAIL, True)
