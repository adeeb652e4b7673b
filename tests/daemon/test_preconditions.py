"""No restart without the four proofs. The daemon runs at its default timings."""

import asyncio
import time

import pytest

from probed.config.loader import load
from probed.model.units import Phase, PortFacts
from tests.support.daemon import Restarter, probed, write_config
from tests.support.fake_servers import (
    FakeLlama,
    FakeMinimal,
    FakeOllama,
    FakeVllm,
    HttpServer,
    Response,
)
from tests.support.ports import free_port

pytestmark = pytest.mark.virtual_time

MINUTE = 60
GARBAGE = "G" * 30
LEAK = "Hello!<|im_end|>\nuser\nAnd now?<|im_end|>\nassistant\nHi again.<|im_end|>\nuser\nMore"
PROXY_PAGE = "<html><body>No server is available to handle this request.</body></html>"


async def after(minutes, daemon):
    await asyncio.sleep(minutes * MINUTE)
    return daemon.status()


# The right server.


async def test_a_url_that_never_answered_is_misconfigured(tmp_path, systemd, unit):
    systemd.port = PortFacts(unit_ports=(8080, 8081))
    chat = {"url": f"http://127.0.0.1:{free_port()}", "unit": unit.name}
    async with probed(tmp_path, {"defaults": {}}, chat=chat) as daemon:
        status = await after(1, daemon)
        assert (status.state, "listens on ports 8080, 8081" in status.reason) == (
            "misconfigured",
            True,
        )
        await after(60, daemon)
        assert unit.restarts == 0
        unit.phase = Phase.CRASHED
        await after(1, daemon)
        [incident] = await daemon.incidents()
    assert "itself had crashed" in incident.evidence["proofs"]["right_server"]


async def test_another_service_that_fails_is_no_model_server(watch, unit):
    async with HttpServer({"*": Response("oops", 500)}) as server, watch(server) as daemon:
        assert ((await after(60, daemon)).state, unit.restarts) == ("misconfigured", 0)


async def test_that_a_url_has_answered_outlives_probed(watch, systemd, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
    async with watch(server) as daemon:
        await after(11, daemon)
    assert unit.restarts == 1


async def test_a_unit_that_has_nothing_to_do_with_the_port_is_never_restarted(watch, systemd, unit):
    systemd.port = PortFacts(holder="other.service", foreign=True)
    async with FakeVllm() as server, watch(server) as daemon:
        assert "belongs to other.service" in (await daemon.reaches("misconfigured")).reason
        server.text = GARBAGE
        await after(30, daemon)
    systemd.port = PortFacts()  # the other server has died
    async with watch(server) as daemon:
        assert ((await after(30, daemon)).state, unit.restarts) == ("misconfigured", 0)


@pytest.mark.parametrize(("timed_out", "state"), [(True, "misconfigured"), (False, "healthy")])
async def test_only_a_finished_lookup_clears_the_wrong_unit(watch, systemd, timed_out, state):
    systemd.port = PortFacts(holder="other.service", foreign=True)
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.reaches("misconfigured")
        systemd.port = PortFacts(timed_out=timed_out)
        assert (await after(2, daemon)).state == state


@pytest.mark.parametrize(("model_server", "restarts"), [(False, 1), (True, 0)])
async def test_an_unknown_proxy_is_told_by_the_unit_doing_the_work(
    watch, systemd, unit, model_server, restarts
):
    systemd.port = PortFacts(holder="mine.service", foreign=True, model_server=model_server)
    async with FakeVllm() as server:
        unit.cpu_s, unit.on_restart = lambda: len(server.chats), server.heal
        async with watch(server) as daemon:
            await daemon.probes(1)
            server.text = GARBAGE
            await after(30, daemon)
    assert unit.restarts == restarts


async def test_a_unit_that_computes_all_the_time_is_not_taken_for_the_server(watch, systemd, unit):
    systemd.port, unit.cpu_s = PortFacts(holder="mine.service", foreign=True), time.monotonic
    async with FakeVllm(drip_s=0.1) as server, watch(server) as daemon:
        assert (await after(2, daemon)).state == "misconfigured"


# Nobody is being served.


async def test_a_proxys_503_while_others_are_connected_proves_nothing(watch, systemd, unit):
    async with FakeMinimal() as server, watch(server, retry_interval=30) as daemon:
        await daemon.probes(1)
        systemd.flows = lambda: {1: (0, 100)}
        server.routes[server.chat_path] = Response(PROXY_PAGE, 503)
        status = await after(20, daemon)
    assert (status.state, list(status.warnings), unit.restarts) == ("busy", ["starved"], 0)


async def test_others_connected_and_no_signal_is_told_early_and_restarted_late(
    watch, systemd, unit
):
    async with FakeOllama() as server, watch(server, max_verdict_age=30) as daemon:
        await daemon.probes(1)
        server.hang, systemd.flows = True, lambda: {1: (int(time.monotonic()), 100)}
        assert (await after(2, daemon)).state == "busy"
        systemd.flows = lambda: {2: (0, 100)}  # the next user does not stream
        status = await after(2, daemon)
        assert (status.state, list(status.warnings)) == ("busy", [])
        status = await after(3, daemon)
        assert (status.state, list(status.warnings)) == ("busy", ["starved"])
        await after(22, daemon)
        assert unit.restarts == 0
        await after(6, daemon)
        [incident] = await daemon.incidents()
    assert incident.evidence["proofs"]["nobody_served"].startswith("It is not known")


async def test_a_silence_where_nothing_can_be_read_is_held_for_proof(watch, systemd, unit):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang, systemd.flows = True, lambda: None
        status = await after(10, daemon)
        assert (status.state, status.hold, unit.restarts) == ("unhealthy", "proof", 0)
        await after(23, daemon)
    assert unit.restarts == 1


async def test_an_empty_port_on_a_proxy_does_not_show_that_nobody_is_served(watch, systemd, unit):
    systemd.port = PortFacts(holder="nginx.service", forwards=True)
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang = True
        assert ((await after(20, daemon)).hold, unit.restarts) == ("proof", 0)


async def test_a_silence_with_nobody_else_connected_is_restarted(watch, unit):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.hang = True
        await after(9, daemon)
        [incident] = await daemon.incidents()
    assert incident.evidence["proofs"]["nobody_served"].endswith("nobody else was connected.")
    assert all(incident.evidence["proofs"].values()) and len(incident.evidence["proofs"]) == 4


@pytest.mark.parametrize("status", [502, 503, 504])
async def test_a_proxy_that_gives_up_on_an_engine_at_work_is_busy(watch, unit, status):
    async with FakeVllm() as server, watch(server, retry_interval=30) as daemon:
        await daemon.probes(1)
        server.busy, server.routes[server.chat_path] = "moving", Response(PROXY_PAGE, status)
        assert ((await after(15, daemon)).state, unit.restarts) == ("busy", 0)
        server.busy, unit.on_restart = "still", lambda: (server.heal(), server.routes.clear())
        await after(13, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize("error", [None, (429, "slow down")])
@pytest.mark.parametrize(("cpu_cores", "excused"), [(1, True), (None, True), (0, False)])
async def test_a_long_batch_of_llama_cpp_is_excused_for_turn_wait(
    watch, unit, cpu_cores, excused, error
):
    async with FakeLlama() as server:
        if cpu_cores is not None:
            unit.cpu_s = lambda: server.model.steps + cpu_cores * time.monotonic()
        async with watch(server) as daemon:
            await daemon.probes(1)
            server.busy, server.error = "still", error
            status = await after(5, daemon)
            assert (status.state == "busy", unit.restarts) == (excused, not excused)
            await after(4, daemon)
    assert unit.restarts == 1


async def test_a_server_that_wants_the_cpu_and_does_not_get_it_is_busy(watch, unit):
    async with FakeLlama() as server:
        unit.cpu_s = lambda: server.model.steps
        async with watch(server) as daemon:
            await daemon.probes(1)
            server.busy, unit.cpu_wait_s = "still", time.monotonic
            assert ((await after(25, daemon)).state, unit.restarts) == ("busy", 0)


# Loading.


@pytest.mark.parametrize("status", [None, 502, 503], ids=["refused", "502", "503"])
async def test_a_server_restarted_inside_what_is_said_to_run_gets_grace(tmp_path, status):
    async with FakeVllm() as server, Restarter() as restarter:
        chat = {"url": server.url, "status_command": ["true"], **restarter.config}
        async with probed(tmp_path, {"defaults": {"retry_interval": 30}}, chat=chat) as daemon:
            await daemon.probes(1)
            server.routes["*"] = Response(PROXY_PAGE, status)
            if status is None:
                await server.stop()
            assert ((await after(9, daemon)).state, restarter.count) == ("starting", 0)
            await after(4, daemon)
    assert restarter.count == 1


async def test_a_unit_that_held_its_port_gets_grace_only_if_it_is_seen_to_load(
    watch, systemd, unit
):
    systemd.port = PortFacts(holder=unit.name, ours=True)
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        await server.stop()
        unit.cpu_s = time.monotonic
        assert (await after(5, daemon)).state == "starting"
        await server.start()
        await daemon.reaches("healthy")
        await server.stop()
        unit.cpu_s = lambda: 0
        await after(1, daemon)
    assert unit.restarts == 1


async def test_unexplained_503s_that_keep_coming_back_are_flakiness(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await after(6, daemon)
        for _ in range(5):
            server.routes[server.chat_path] = Response(PROXY_PAGE, 503)
            await after(0.55, daemon)
            server.routes.clear()
            await after(0.2, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize("order", [1, -1])
async def test_targets_that_share_a_unit_share_its_longest_grace(tmp_path, unit, order):
    unit.started = time.monotonic()
    async with FakeLlama(loading=True) as server:
        chat = {"url": server.url, "unit": unit.name}
        targets = dict([("short", chat | {"grace": 60}), ("long", chat | {"grace": 900})][::order])
        async with probed(tmp_path, {"defaults": {}}, **targets) as daemon:
            await after(14, daemon)
            assert (daemon.status("short").state, unit.restarts) == ("starting", 0)
            await after(2, daemon)
    assert unit.restarts == 1


# Not probed's own doing.


@pytest.mark.parametrize("death", ["reset", "500 from then on", "hang"])
async def test_an_engine_that_dies_on_logprobs_dies_once(watch, unit, death):
    deaths = []

    def chat(request):
        if request.json.get("logprobs"):
            deaths.append(request)
            if death == "reset":
                server.reset_after, unit.phase = 0, Phase.CRASHED
            else:
                server.hang, server.error = death == "hang", death != "hang" and (500, "dead")
        return server.handle(request)

    async with FakeVllm() as server:
        server.routes[server.chat_path], unit.on_restart = chat, server.heal
        async with watch(server) as daemon:
            assert "without logprobs" in (await after(10, daemon)).last_probe.advice
        unit.started = time.monotonic()  # by somebody else
        async with watch(server) as daemon:
            status = await after(10, daemon)
    assert (status.state, status.asking, len(deaths)) == ("healthy", {"smol": "plain"}, 1)


async def test_errors_that_a_plain_request_does_not_share_restart_nothing(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await after(3, daemon)
        server.error = lambda request: request.json.get("logprobs") and (500, "oops")
        status = await after(30, daemon)
    assert (status.state, list(status.warnings), unit.restarts) == ("healthy", ["sampling_loop"], 0)


async def test_a_template_that_leaks_from_the_first_probe_is_a_warning(watch, unit):
    async with FakeLlama(text=LEAK) as server:
        for _ in range(2):
            async with watch(server) as daemon:
                status = await after(15, daemon)
            assert (status.state, list(status.warnings)) == ("healthy", ["template"])
        assert unit.restarts == 0
        async with watch(server) as daemon:
            server.text = GARBAGE + LEAK
            await after(1, daemon)
    assert unit.restarts == 1


async def test_a_leak_from_a_model_that_used_to_be_clean_counts(watch, unit):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.text = LEAK
        await after(1, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize(("needs", "state"), [(700, "healthy"), (10_000, "misconfigured")])
async def test_a_model_that_needs_many_hidden_tokens(watch, unit, needs, state):
    async with FakeLlama() as server:

        def text(request):
            enough = request.json["max_tokens"] > needs
            server.finish_reason = "stop" if enough else "length"
            return "Hello!" if enough else [""] * 5

        server.text = text
        async with watch(server) as daemon:
            status = await after(30, daemon)
    assert (status.state, unit.restarts) == (state, 0)
    assert ("raise max_tokens" in status.last_probe.advice) == (state == "misconfigured")


# Not on purpose.


async def test_a_stop_that_was_seen_outlives_probed(watch, unit):
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        unit.phase = Phase.STOPPED
        await server.stop()
        await after(1, daemon)
    unit.phase = Phase.CRASHED  # as a stop that failed looks to one who did not see it
    async with watch(server) as daemon:
        assert ((await after(30, daemon)).state, unit.restarts) == ("stopped", 0)
        unit.started = time.monotonic()  # started again, and crashed
        await after(1, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize("by", ["its own socket", "a proxy's socket"])
async def test_an_idle_server_behind_a_socket_is_not_woken(watch, systemd, unit, by):
    unit.phase, unit.status = Phase.STOPPED, {"on_demand": by == "its own socket"}
    systemd.port = PortFacts(holder="x.socket", socket=True, dormant=by != "its own socket")
    async with FakeVllm() as server, watch(server) as daemon:
        status = await after(10, daemon)
    assert (status.state, status.state.takes_traffic, server.requests) == ("asleep", True, [])


async def test_a_server_with_an_idle_exit_is_asked_only_when_it_is_used(watch, systemd):
    systemd.port = PortFacts(holder="proxy.service", forwards=True, socket=True, idle_exit=True)
    async with FakeVllm() as server, watch(server) as daemon:
        await after(1, daemon)
        asked = len(server.requests)
        assert ((await after(10, daemon)).state, len(server.requests)) == ("healthy", asked)
        systemd.flows = lambda: {1: (0, 100)}
        await after(1, daemon)
    assert len(server.requests) > asked


@pytest.mark.parametrize("when", ["by a reload", "while probed is down"])
async def test_a_pause_follows_a_target_that_is_renamed(tmp_path, unit, when):
    async with FakeVllm() as server:
        target = {"url": server.url, "unit": unit.name}
        async with probed(tmp_path, old=target) as daemon:
            await daemon.core.pause("old", 3600)
            if when == "by a reload":
                await daemon.core.configure(load(write_config(tmp_path, {"new": target})))
                assert daemon.status("new").paused_until
        server.text = GARBAGE
        async with probed(tmp_path, new=target) as daemon:
            await daemon.reaches("unhealthy", hold="paused")
            await daemon.core.resume("new")
        async with probed(tmp_path, new=target) as daemon:
            assert daemon.status().paused_until is None
