"""Deep probes, `keep_loaded`, leaks and the escalation, through the daemon at its defaults."""

import asyncio
import time

import pytest

from probed.config import Target
from probed.host.memory import MemoryUse
from probed.model.probes import Warn
from probed.model.status import State
from probed.model.traffic import Report
from probed.model.units import Hold, Method, Outcome, Phase
from probed.probe.once import check_once
from probed.transport import Transport
from tests.support.fake_servers import FakeLlama, FakeOllama, FakeVllm
from tests.support.proxy import proxied
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE, MB = "Hello there!", "G" * 64, 10**6
XID = "box kernel: NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus."


def bad_on_long_prompts(request):
    return GARBAGE if len(request.prompt) > 2000 else HELLO


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_a_report_brings_a_probe_of_its_shape(watch, unit, kind):
    async with kind(text=bad_on_long_prompts) as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        daemon.core.report("chat", Report(text=GARBAGE, prompt_tokens=1500))
        await asyncio.sleep(10)
        assert "a prompt of 1,024 tokens" in daemon.status().warnings[Warn.DEEP]
        await asyncio.sleep(600)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 0)


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_so_does_the_proxy_after_it_has_delivered_the_reply(tmp_path, unit, kind):
    async with (
        kind(text=bad_on_long_prompts) as server,
        proxied(tmp_path, chat={"url": server.url, "unit": unit.name}) as (daemon, user),
    ):
        user.path, user.model = server.chat_path, server.model.name
        await daemon.reaches("healthy")
        assert (await user.ask("A secret. " * 400)).text == GARBAGE
        assert not any("dragon" in each.prompt for each in server.chats)
        await asyncio.sleep(15)
        assert Warn.DEEP in daemon.status().warnings
        assert sum("secret" in each.prompt for each in server.chats) == 1


async def test_a_deep_fault_that_no_restart_can_come_for_turns_no_user_away(tmp_path, unit):
    async with FakeLlama() as server:
        chat = {"url": server.url, "unit": unit.name, "long_reply_tokens": 600}
        async with proxied(tmp_path, chat=chat) as (daemon, user):
            await asyncio.sleep(300)
            server.text = lambda request: GARBAGE if "essay" in request.prompt else HELLO
            await asyncio.sleep(4000)
            assert (daemon.status().hold, unit.restarts) == (Hold.BUDGET, 3)
            assert (await user.ask()).text == HELLO


async def test_a_long_reply_that_decays_is_confirmed_restarted_and_cured(watch, unit):
    async with FakeLlama() as server, watch(server, long_reply_tokens=600) as daemon:
        unit.on_restart = server.heal
        await asyncio.sleep(300)
        server.text = lambda request: HELLO + GARBAGE * (request.json["max_tokens"] > 300)
        await asyncio.sleep(3000)
        assert unit.restarts == 0
        await asyncio.sleep(600)
        [incident] = await daemon.core.incidents(None, 5)
        assert (incident.outcome, "a reply of 600 tokens" in incident.reason) == ("cured", True)


async def test_a_deep_probe_may_outlast_the_timeout_while_its_tokens_come(watch):
    async with FakeLlama(drip_s=1) as server, watch(server, long_reply_tokens=600) as daemon:
        essay = [f" word{n * 7919 % 1000}" if n % 6 else "." for n in range(1, 50)]
        server.text = lambda request: [*essay, 5 * GARBAGE] if "essay" in request.prompt else HELLO
        await asyncio.sleep(300)
        assert Warn.DEEP in daemon.status().warnings


async def test_deep_probes_keep_no_model_loaded(watch):
    settings = {"recall_tokens": 1000, "parallel_probes": 2, "deep_interval": 60}
    async with FakeOllama(idle_s=300) as server, watch(server, **settings) as daemon:
        await asyncio.sleep(400)
        assert (server.loaded, daemon.status().state) == ([], State.ASLEEP)


@pytest.fixture
def keep(watch):
    return lambda server: watch(server, model=server.model.name, keep_loaded=True)


@pytest.mark.parametrize("kind", [FakeOllama, FakeLlama])
async def test_keep_loaded_loads_the_model_whenever_it_is_gone(keep, unit, kind):
    async with kind() as server, keep(server) as daemon:
        for _ in range(2):
            server.model.state = server.idle_state
            await asyncio.sleep(35)
            assert (server.loaded, daemon.status().state) == ([server.model.name], State.HEALTHY)
        assert (unit.restarts, daemon.status().warnings) == (0, {})


async def test_a_single_check_loads_nothing():
    async with FakeOllama() as server, Transport() as transport:
        server.model.state = "unloaded"
        target = Target(name="chat", url=server.url, model=server.model.name, keep_loaded=True)
        await check_once(target, transport)
        assert server.loaded == []


async def test_a_pause_holds_the_load(keep):
    async with FakeOllama() as server, keep(server) as daemon:
        await daemon.reaches("healthy")
        await daemon.core.pause("chat", 300)
        server.model.state = "unloaded"
        await asyncio.sleep(200)
        assert server.loaded == []
        await asyncio.sleep(200)
        assert server.loaded


async def test_a_model_that_was_put_to_sleep_is_not_woken(keep):
    async with FakeVllm() as server:
        server.model.state = "sleeping"
        async with keep(server) as daemon:
            await asyncio.sleep(100)
            assert (server.chats, daemon.status().state) == ([], State.ASLEEP)
            assert Warn.LOAD_FAILED in daemon.status().warnings


class CannotLoad(FakeOllama):
    load_s, load_error = 0, None

    async def route(self, path, request):
        if path == self.chat_path and self.model.state != "loaded":
            await asyncio.sleep(self.load_s)
            if self.load_error:
                return self.failure(500, self.load_error)
        return await super().route(path, request)


@pytest.mark.parametrize(
    ("load_s", "error", "within_s"),
    [(0, "unable to load model", 60), (45, "unable to load model", 300), (10**6, None, 840)],
)
async def test_a_load_that_fails_or_hangs_is_restarted(keep, unit, load_s, error, within_s):
    async with CannotLoad() as server, keep(server) as daemon:
        await daemon.reaches("healthy")
        unit.on_restart = lambda: vars(server).update(load_s=0, load_error=None)
        server.load_s, server.load_error, server.model.state = load_s, error, "unloaded"
        await asyncio.sleep(within_s)
        [incident] = await daemon.core.incidents(None, 5)
        assert (incident.outcome, daemon.status().state) == (Outcome.CURED, State.HEALTHY)


async def test_a_slow_load_is_left_to_end(keep, unit):
    async with CannotLoad(load_s=400) as server:
        server.model.state = "unloaded"
        async with keep(server) as daemon:
            await asyncio.sleep(300)
            assert daemon.status().state is State.STARTING
            await asyncio.sleep(150)
            assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 0)


def leak(unit):
    """3 MB a probe, under a limit that lasts 3,000 s."""
    unit.started, unit.cpu_s = time.monotonic(), lambda: 1.0
    unit.memory = lambda: MemoryUse((100 + (time.monotonic() - unit.started) / 10) * MB, 400 * MB)


async def test_a_leak_warns_and_is_restarted_once_it_is_pressing(watch, unit):
    leak(unit)
    async with FakeLlama() as server, watch(server) as daemon:
        await asyncio.sleep(1400)
        assert daemon.status().warnings == {}
        await asyncio.sleep(900)
        assert "grown steadily" in daemon.status().warnings[Warn.MEMORY]
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 0)
        await asyncio.sleep(300)
        assert (daemon.status().state, unit.restarts) == (State.HEALTHY, 1)


@pytest.mark.parametrize(("busy_s", "restart_s"), [(0, 1600), (2000, 2000), (10**6, 2450)])
async def test_a_leak_is_recycled_at_a_quiet_moment_or_in_time(watch, unit, busy_s, restart_s):
    leak(unit)
    began = time.monotonic()
    unit.cpu_s = lambda: min(time.monotonic() - began, busy_s)
    async with FakeLlama() as server, watch(server, restart_on=["memory"]) as daemon:
        await asyncio.sleep(restart_s - 120)
        assert (unit.restarts, daemon.status().ok) == (0, True)
        await asyncio.sleep(240)
        [incident] = await daemon.core.incidents(None, 5)
        assert (incident.outcome, incident.reason[:10]) == (Outcome.CURED, "its memory")
        assert (daemon.status().state, daemon.status().warnings) == (State.HEALTHY, {})


async def test_an_engine_that_is_put_to_sleep_is_not_recycled(watch, unit):
    leak(unit)
    began = time.monotonic()
    unit.cpu_s = lambda: min(time.monotonic() - began, 1980)
    async with FakeVllm() as server, watch(server, restart_on=["memory"]) as daemon:
        await asyncio.sleep(1985)
        assert Warn.MEMORY in daemon.status().warnings
        server.model.state = "sleeping"
        await asyncio.sleep(120)
        assert unit.restarts == 0


async def test_a_pause_holds_the_recycling(watch, unit):
    leak(unit)
    async with FakeLlama() as server, watch(server, restart_on=["memory"]) as daemon:
        await daemon.core.pause("chat", 3600)
        await asyncio.sleep(2900)
        assert (unit.restarts, daemon.status().ok) == (0, True)


@pytest.fixture
def escalating(watch, systemd):
    systemd.add("gpu-reset.service")
    return lambda server: watch(server, escalate_unit="gpu-reset", grace=30, cooldown=10)


async def test_the_escalation_follows_the_last_restart_and_can_cure(escalating, systemd, unit):
    async with FakeLlama(text=GARBAGE) as server, escalating(server) as daemon:
        systemd.units["gpu-reset.service"].on_restart = server.heal
        await asyncio.sleep(600)
        incidents = await daemon.core.incidents(None, 9)
        assert [(each.method, each.outcome) for each in reversed(incidents)] == [
            *[(Method.RESTART, Outcome.NOT_CURED)] * 3,
            (Method.ESCALATE, Outcome.CURED),
        ]
        assert (daemon.status().state, daemon.status().restarts) == (State.HEALTHY, 3)


async def test_there_is_one_escalation_and_it_outlives_probed(escalating, systemd, unit):
    reset = systemd.units["gpu-reset.service"]
    async with FakeLlama(text=GARBAGE) as server:
        for _ in range(2):
            async with escalating(server) as daemon:
                await asyncio.sleep(4500)
                assert "and the escalation did not help" in daemon.status().reason
                assert (daemon.status().state, reset.restarts) == (State.GAVE_UP, 1)
        assert unit.restarts == 5


async def test_an_unload_alone_brings_no_escalation(watch, systemd):
    reset = systemd.add("gpu-reset.service")
    async with (
        FakeOllama("a", "b") as server,
        watch(server, escalate_unit="gpu-reset", max_restarts=1, grace=0) as daemon,
    ):
        server.models["a"].text = GARBAGE
        await asyncio.sleep(100)
        server.use("a")
        await asyncio.sleep(600)
        assert (daemon.status().state, reset.restarts) == (State.GAVE_UP, 0)


async def test_a_pause_holds_the_escalation(escalating, systemd, unit):
    async with FakeLlama(text=GARBAGE) as server, escalating(server) as daemon:
        await until(lambda: unit.restarts == 3, timeout=600)
        await daemon.core.pause("chat", 600)
        await asyncio.sleep(500)
        assert (daemon.status().hold, systemd.units["gpu-reset.service"].restarts) == (
            Hold.PAUSED,
            0,
        )


async def test_an_escalation_that_leaves_the_server_stopped_is_told(escalating, systemd, unit):
    async with FakeLlama(text=GARBAGE) as server, escalating(server) as daemon:
        systemd.units["gpu-reset.service"].on_restart = lambda: setattr(
            unit, "phase", Phase.STOPPED
        )
        await asyncio.sleep(600)
        assert (daemon.status().state, daemon.status().ok) == (State.STOPPED, False)


@pytest.mark.parametrize("kernel", [[], [XID]])
async def test_an_incident_keeps_the_kernels_gpu_lines(watch, systemd, kernel):
    systemd.kernel = kernel
    async with FakeLlama(text=GARBAGE) as server, watch(server, grace=30, cooldown=10) as daemon:
        await asyncio.sleep(60)
        incident = (await daemon.incidents())[0]
        assert incident.evidence.get("kernel", []) == kernel
