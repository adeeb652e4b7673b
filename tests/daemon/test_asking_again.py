"""At default settings: garbage on long prompts is cured, and a reason not to ask expires."""

import asyncio
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from probed.model.probes import Warn
from probed.model.status import State
from probed.model.traffic import Report
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama
from tests.support.proxy import proxied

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
    async with FakeLlama() as server, watch(server) as daemon:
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
    async with kind(**options) as server, watch(server):
        await asyncio.sleep(600)
        assert bool(long_prompts(server)) is sent


async def test_no_long_prompt_evicts_a_conversation(watch):
    async with FakeOllama() as server, watch(server):
        for _ in range(9):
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


@pytest.fixture
def reloading(watch, monkeypatch):
    """An Ollama whose model a probe has just reloaded. `later` skips time, and has it used."""
    clock = SimpleNamespace(ahead_s=0, time=lambda: time.time() + clock.ahead_s)
    monkeypatch.setattr("probed.probe.followups.sequence.time", clock)

    @asynccontextmanager
    async def reloading():
        server = FakeOllama(idle_s=HOUR, slow_loads=True, drip_s=0.01)
        async with server, watch(server, max_verdict_age=30) as daemon:

            async def later(skipped_s, **load_options):
                clock.ahead_s += skipped_s
                server.requests.clear()
                server.use(**load_options)
                await asyncio.sleep(65)
                return len(server.chats)

            await asyncio.sleep(35)
            await later(0, num_thread=2)
            assert Warn.PROBE_RELOADS in daemon.status().warnings
            yield server, daemon, later

    return reloading


async def test_a_model_that_a_probe_reloaded_is_asked_again_ever_more_seldom(reloading):
    async with reloading() as (_, daemon, later):
        probes = [await later(hours * HOUR, num_thread=2) for hours in (0.9, 0.1, 3.9, 0.1)]
        assert probes == [0, 1, 0, 1]
        assert Warn.PROBE_RELOADS in daemon.status().warnings


async def test_the_warning_ends_once_a_probe_reloads_nothing(reloading):
    async with reloading() as (_, daemon, later):
        await later(HOUR)
        assert (daemon.status().state, daemon.status().warnings) == (State.HEALTHY, {})


async def test_a_users_garbage_brings_that_probe_forward_but_not_at_will(reloading):
    async with reloading() as (_, daemon, later):
        for minutes, probes in ((0, 0), (5, 1), (15, 0), (5, 1)):
            daemon.core.report("chat", Report(text=GARBAGE))
            assert await later(minutes * 60, num_thread=2) == probes


async def test_lasting_garbage_behind_a_reload_is_found(reloading):
    async with reloading() as (server, daemon, later):
        server.text = GARBAGE
        await later(HOUR, num_thread=2)
        assert await outcomes(daemon)
