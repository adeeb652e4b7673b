"""The tool probe, through the daemon at its defaults."""

import asyncio

import pytest

from probed.activity.proxy_protocol import ModelTraffic, ProxiedReply, TrafficUpdate, model_key
from probed.config import Target
from probed.model.probes import Warn
from probed.model.status import State
from probed.probe.once import check_once
from probed.transport import Transport
from tests.support.fake_servers import FakeLlama, FakeOllama

pytestmark = pytest.mark.virtual_time

HOUR = 3600
KINDS = [FakeLlama, FakeOllama]


def calling(kind, city="Paris"):
    """For a fake server's `tool_calls`. Ollama's arguments are an object."""
    arguments = {"city": city} if kind is FakeOllama else f'{{"city": "{city}"}}'
    call = {"index": 0, "function": {"name": "get_weather", "arguments": arguments}}
    return lambda request: [call] if request.json.get("tools") else None


def asked(server):
    return [request for request in server.chats if "tools" in request.json]


def user(daemon, server, *, name=None, turns=0, tool_call=True):
    """The proxy tells of a user's reply."""
    key = model_key(name or server.model.name)
    reply = ProxiedReply(model=key, sound=True, tool_call=tool_call)
    models = {key: ModelTraffic(turns=turns)}
    update = TrafficUpdate(instance="one", url=server.url, replies=(reply,), models=models)
    server.use()
    daemon.core.proxy_update("chat", update)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_users_call_switches_it_on_for_good(watch, unit, kind):
    async with kind(tool_calls=calling(kind)) as server:
        async with watch(server) as daemon:
            await daemon.reaches("healthy")
            user(daemon, server, tool_call=False)
            await asyncio.sleep(600)
            assert not asked(server)
            user(daemon, server)
        async with watch(server) as daemon:
            await asyncio.sleep(600)
            assert (len(asked(server)), daemon.status().warnings) == (3, {})
            server.tool_calls = None
            await asyncio.sleep(HOUR)
            assert (daemon.status().state, *daemon.status().warnings) == (State.HEALTHY, Warn.TOOLS)
            server.tool_calls = calling(kind)
            await asyncio.sleep(400)
            assert (daemon.status().warnings, unit.restarts, server.effects) == ({}, 0, [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{}, {"restart_on": ["tools"]}])
async def test_garbage_or_restart_on_leads_to_one_restart(watch, unit, kind, settings):
    async with kind(tool_calls=calling(kind)) as server:
        unit.on_restart = lambda: setattr(server, "tool_calls", calling(kind))
        async with watch(server, tool_probe=True, **settings) as daemon:
            await asyncio.sleep(600)
            server.tool_calls = None if settings else calling(kind, "!" * 100)
            await asyncio.sleep(HOUR + 600)
            status = daemon.status()
            assert (status.state, status.warnings, unit.restarts) == (State.HEALTHY, {}, 1)


async def test_a_model_that_the_call_loaded_is_asked_and_still_unloads(watch):
    async with FakeOllama(idle_s=300, tool_calls=calling(FakeOllama)) as server:
        server.model.state = "unloaded"
        async with watch(server) as daemon:
            await asyncio.sleep(60)
            user(daemon, server)
            await asyncio.sleep(400)
            assert (len(asked(server)), server.loaded) == (1, [])
            await asyncio.sleep(2 * HOUR)
            assert {effect for effect, _ in server.effects} == {"timer"}


async def test_a_call_from_another_model_switches_nothing_on(watch):
    async with FakeOllama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        user(daemon, server, name="other")
        await asyncio.sleep(600)
        assert not asked(server)


@pytest.mark.parametrize("turns", [1, 2])
async def test_on_ollama_it_waits_while_other_slots_may_hold_users_prompts(watch, turns):
    async with FakeOllama() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        for _ in range(20):
            user(daemon, server, turns=turns)
            user(daemon, server)
            await asyncio.sleep(60)
        assert bool(asked(server)) is (turns == 1)
        await asyncio.sleep(600)
        assert asked(server)


@pytest.mark.parametrize("tool_probe", [None, True])
async def test_a_check_asks_only_if_the_config_says_so(tool_probe):
    refusal = 400, "smol does not support tools"
    async with FakeOllama() as server, Transport() as transport:
        server.error = lambda request: refusal if "tools" in request.json else None
        target = Target(name="chat", url=server.url, tool_probe=tool_probe)
        [result] = (await check_once(target, transport))[1].values()
        assert (result.cause, result.warnings) == (None, {})
        assert ("does not support tools" in result.advice) is bool(tool_probe)
