"""At default settings: garbage on long prompts is cured, and a reason not to ask expires."""

import asyncio

import pytest

from probed.model.probes import Warn
from probed.model.status import State
from probed.model.traffic import Report
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama
from tests.support.proxy import proxied
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE, HOUR = "Hello there!", "G" * 64, 3600
LONG = "Tell me more about that. " * 300


def garbles_long_prompts(request):
    return GARBAGE if len(request.prompt) > 3000 else HELLO


def long_prompts(server):
    return [request for request in server.chats if "dragon" in request.prompt]


async def outcomes(daemon):
    return [incident.outcome for incident in await daemon.core.incidents(None, 5)]


@pytest.mark.parametrize("used_to_pass", [True, False])
async def test_garbage_only_on_long_prompts(watch, unit, used_to_pass):
    async with FakeLlama() as server, watch(server, interval=30) as daemon:
        unit.on_restart = server.heal
        await asyncio.sleep(600 * used_to_pass)
        server.text = garbles_long_prompts
        await asyncio.sleep(HOUR + 100)
        assert await outcomes(daemon) == ["cured"] * used_to_pass
        status = daemon.status()
        assert (status.state, Warn.DEEP in status.warnings) == (State.HEALTHY, not used_to_pass)


@pytest.mark.parametrize(
    ("kind", "options", "sent"),
    [(FakeOllama, {}, True), (FakeOllama, {"idle_s": 3000}, False), (FakeMinimal, {}, False)],
)
async def test_no_long_prompt_where_it_would_keep_a_model_or_a_user(watch, kind, options, sent):
    async with kind(**options) as server, watch(server, interval=30):
        await asyncio.sleep(600)
        assert bool(long_prompts(server)) is sent


async def test_no_long_prompt_evicts_a_conversation(watch):
    async with FakeOllama() as server, watch(server, interval=30):
        for _ in range(15):
            server.use()
            await asyncio.sleep(60)
        assert not long_prompts(server)


@pytest.mark.parametrize("used_to_pass", [True, False])
async def test_sound_reports_show_that_a_size_used_to_pass(watch, unit, used_to_pass):
    async with FakeLlama() as server, watch(server) as daemon:
        unit.on_restart = server.heal
        await daemon.reaches("healthy")
        daemon.core.report("chat", Report(text=HELLO, prompt_tokens=1500 if used_to_pass else 9))
        server.text = garbles_long_prompts
        daemon.core.report("chat", Report(text=GARBAGE, prompt_tokens=1500))
        await asyncio.sleep(100)
        assert await outcomes(daemon) == ["cured"] * used_to_pass


@pytest.mark.parametrize("used_to_pass", [True, False])
async def test_so_do_sound_replies_through_the_proxy(tmp_path, used_to_pass):
    async with FakeLlama() as server, proxied(tmp_path, chat={"url": server.url}) as (daemon, user):
        await daemon.reaches("healthy")
        await user.ask(LONG if used_to_pass else "Hi")
        server.text = garbles_long_prompts
        await user.ask(LONG)
        await asyncio.sleep(60)
        assert daemon.status().state is (State.UNHEALTHY if used_to_pass else State.HEALTHY)


async def reloaded_once(server, daemon):
    server.drip_s = 0.01  # a request that takes no time leaves no mark of use
    await asyncio.sleep(35)
    server.use(num_thread=2)
    daemon.core.probe("chat")
    await daemon.shows(lambda status: Warn.PROBE_RELOADS in status.warnings)
    server.chats.clear()


async def test_a_model_that_a_probe_reloaded_is_asked_again_ever_more_seldom(watch):
    async with FakeOllama(slow_loads=True) as server, watch(server, interval=30) as daemon:
        await reloaded_once(server, daemon)
        for hours, probes in ((0.9, 0), (0.3, 1), (3.5, 1), (0.7, 2)):
            for _ in range(round(hours * 10)):
                server.use(num_thread=2)
                await asyncio.sleep(HOUR / 10)
            assert len(server.chats) == probes
        assert Warn.PROBE_RELOADS in daemon.status().warnings


async def test_the_warning_ends_once_a_probe_reloads_nothing(watch):
    async with FakeOllama(slow_loads=True) as server, watch(server, interval=30) as daemon:
        await reloaded_once(server, daemon)
        server.use()
        await asyncio.sleep(HOUR + 100)
        assert (daemon.status().state, daemon.status().warnings) == (State.HEALTHY, {})


async def test_a_users_garbage_brings_that_probe_forward_but_not_at_will(watch):
    async with FakeOllama(slow_loads=True) as server, watch(server, interval=30) as daemon:
        await reloaded_once(server, daemon)
        for minutes, probes in ((4, 0), (3, 1), (15, 1)):
            for _ in range(minutes):
                server.use(num_thread=2)
                daemon.core.report("chat", Report(text=GARBAGE))
                await asyncio.sleep(60)
            assert len(server.chats) == probes


async def test_lasting_garbage_behind_a_reload_is_found(watch):
    async with FakeOllama(slow_loads=True) as server, watch(server, interval=30) as daemon:
        await reloaded_once(server, daemon)
        server.text = GARBAGE
        await until(lambda: not daemon.status().ok, timeout=HOUR + 400)
