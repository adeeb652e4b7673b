"""An excuse needs a witness and a deadline. The daemon runs at its default timings."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager

import pytest

from probed.model.units import Phase
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama, FakeOllama, FakeVllm, Response
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

GARBAGE = "G" * 30


@pytest.fixture
def watch(tmp_path, unit, hook):
    top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
    return lambda server, **settings: probed(
        tmp_path, top, chat={"url": server.url, "unit": unit.name, **settings}
    )


def alerts(hook):
    return [request.json["kind"] for request in hook.requests]


async def after(seconds, daemon):
    await asyncio.sleep(seconds)
    return daemon.status()


def greetings(server):
    return [chat.at for chat in server.chats if "hello" in chat.prompt]


@asynccontextmanager
async def every(seconds, do):
    async def repeat():
        while True:
            await asyncio.sleep(seconds)
            do()

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()


# `busy` must get through.


@pytest.mark.parametrize(("use_s", "gap_s"), [(1, 30), (65, 300)])
@pytest.mark.parametrize("idle_s", [600, None], ids=["expiring", "pinned"])
async def test_an_ollama_in_use_is_probed_after_ten_uses_or_five_minutes(
    watch, use_s, gap_s, idle_s
):
    async with FakeOllama(idle_s=idle_s) as server, every(use_s, server.use), watch(server):
        await asyncio.sleep(8 * gap_s)
    gaps = [later - earlier for earlier, later in itertools.pairwise(greetings(server))]
    assert min(gaps) >= (30 if idle_s else 28) and max(gaps) <= gap_s + 5
    assert sum(gap > 0.9 * gap_s for gap in gaps) >= 5


async def test_requests_that_overlap_are_uses_although_ollama_shows_none(watch, systemd, unit):
    async with FakeOllama(idle_s=600) as server, watch(server) as daemon:
        await daemon.probes(1)
        systemd.flows = lambda: {int(time.monotonic()) + n: (0, 100) for n in range(3)}
        server.text = GARBAGE
        await after(75, daemon)
    assert unit.restarts == 1


async def test_counting_uses_does_not_hurry_a_retry(watch):
    async with (
        FakeOllama() as server,
        every(1, server.use),
        watch(server, retry_interval=20) as daemon,
    ):
        await daemon.probes(1)
        server.text = GARBAGE
        await after(75, daemon)
    first, second, third = greetings(server)[1:4]
    assert min(second - first, third - second) > 19


async def test_a_probe_keeps_its_place_while_others_are_served(watch, unit):
    async with FakeLlama() as server, watch(server, busy_limit="10m") as daemon:
        await after(200, daemon)
        server.busy, asked = "moving", len(server.chats)
        assert ((await after(500, daemon)).state, len(server.chats)) == ("busy", asked + 1)
        status = await after(200, daemon)
        assert (list(status.warnings), len(server.chats)) == (["starved"], asked + 2)
        server.text, server.busy = GARBAGE, None
        assert (await after(1, daemon)).last_probe.cause == "char_run"
        assert len(server.chats) == asked + 2


async def test_a_probe_leaves_the_queue_when_probed_stops(watch):
    async with FakeLlama(busy="moving") as server:
        async with watch(server) as daemon:
            await after(100, daemon)
        await until(lambda: server.in_flight == 0)


async def test_a_restart_waits_only_for_declared_turns_that_were_under_way(watch, unit):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.probes(1)
        first, server.text = daemon.core.begin_turn("chat", 600), GARBAGE
        assert (await after(100, daemon)).hold == "turn"
        daemon.core.begin_turn("chat", 600)
        daemon.core.end_turn("chat", first)
        await after(5, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize(
    ("flows", "held_s"),
    [
        pytest.param(lambda now: {int(now // 3): (0, 100)}, (0, 15), id="short and overlapping"),
        pytest.param(lambda now: {1: (int(now * 9), 100)}, (290, 320), id="one endless stream"),
        pytest.param(lambda now: None, (25, 45), id="cannot be told apart"),
    ],
)
async def test_a_restart_waits_only_for_seen_turns_that_were_under_way(
    watch, systemd, unit, flows, held_s
):
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.routes["/metrics"] = lambda _: Response(
            f"vllm:generation_tokens_total {time.monotonic()}\nvllm:num_requests_running 1\n"
        )
        server.text, systemd.flows = GARBAGE, lambda: flows(time.monotonic())
        await until(lambda: daemon.status().state == "unhealthy", timeout=60)
        await after(held_s[0], daemon)
        assert unit.restarts == 0
        await after(held_s[1] - held_s[0], daemon)
    assert unit.restarts == 1


async def test_users_who_come_only_after_a_restart_fell_due_do_not_hold_it(watch, unit):
    async with FakeOllama() as server, watch(server) as daemon:
        unit.cpu_s, server.text = time.monotonic, GARBAGE
        await daemon.reaches("unhealthy")
        await after(3, daemon)
    assert unit.restarts == 1


async def test_work_that_ends_while_probed_looks_is_no_turn(watch, unit):
    """As a probe's own does, just after probed has hung up on it."""

    def metrics(_request):
        since_s = time.monotonic() - server.chats[-1].at if server.chats else 1
        steps, running = len(server.chats) * 2 + (since_s > 0.2), int(since_s < 0.2)
        return Response(
            f"llamacpp:n_decode_total {steps}\nllamacpp:requests_processing {running}\n"
        )

    async with FakeLlama(text=GARBAGE) as server, watch(server) as daemon:
        server.routes["/metrics"] = metrics
        assert ((await after(20, daemon)).tally.holds.get("turn"), unit.restarts) == (None, 1)


async def test_errors_with_429s_between_them_are_restarted(watch, unit):
    errors = itertools.cycle([(500, "oops"), (500, "oops"), (429, "slow down")])
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.error = lambda _: next(errors)
        await after(90, daemon)
    assert unit.restarts == 1


async def test_inconclusive_has_a_bound(watch, unit):
    def chat(request):
        server.hang = request.json["max_tokens"] > 32
        return server.handle(request)

    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.text, server.finish_reason, server.logprob = [""] * 32, "length", -0.5
        server.routes[server.chat_path] = chat
        await after(240, daemon)
        [incident] = await daemon.incidents()
    assert incident.cause == "empty"


# Grace holds restarts, not the truth.


async def test_garbage_within_grace_is_restarted_at_once(watch, unit):
    unit.started = time.monotonic()
    async with FakeLlama(text=GARBAGE) as server, watch(server) as daemon:
        await after(20, daemon)
    assert unit.restarts == 1


async def test_an_error_within_grace_is_told_at_once(watch, unit, hook):
    unit.started = time.monotonic()
    async with FakeLlama(error=(500, "oops")) as server, watch(server) as daemon:
        status = await after(20, daemon)
        assert (status.state, status.hold, alerts(hook)) == ("unhealthy", "grace", ["unhealthy"])
        assert not (await daemon.core.snapshot()).ok
        await after(570, daemon)
        assert unit.restarts == 0
        await after(20, daemon)
    assert unit.restarts == 1


async def test_two_broken_models_that_swap_for_ever_are_restarted(watch, unit):
    def swap():
        for model in server.models.values():
            model.state = "unloaded" if model.state == "loaded" else "loaded"

    async with FakeOllama("a:latest", "b:latest", text=GARBAGE) as server:
        server.model.state = "unloaded"
        async with every(6, swap), watch(server) as daemon:
            await after(90, daemon)
    assert unit.restarts == 1


@pytest.mark.parametrize("control", ["unit", "command"])
async def test_a_grace_that_a_good_reply_ended_stays_ended(tmp_path, unit, control):
    unit.started = time.monotonic()
    async with FakeLlama() as server, Restarter() as restarter:
        chat = {"url": server.url} | (
            {"unit": unit.name} if control == "unit" else restarter.config
        )
        async with probed(tmp_path, {"defaults": {}}, chat=chat) as daemon:
            assert (daemon.status().state, daemon.status().takes_traffic) == ("starting", False)
            await after(420, daemon)
        server.text, server.frozen = GARBAGE, True
        async with probed(tmp_path, {"defaults": {}}, chat=chat) as daemon:
            assert (daemon.status().state, daemon.status().takes_traffic) == ("starting", True)
            server.frozen = False
            await after(20, daemon)
    assert unit.restarts + restarter.count == 1


async def test_a_start_that_shows_no_work_blocks_no_other_unit(tmp_path, systemd, unit):
    async with FakeVllm() as stuck, FakeVllm() as server:
        other = systemd.add("other.service", server.heal)
        targets = {
            "a": {"url": stuck.url, "unit": unit.name},
            "b": {"url": server.url, "unit": other.name},
        }
        async with probed(tmp_path, {"defaults": {}}, **targets) as daemon:
            await after(10, daemon)
            await stuck.stop()
            unit.phase, server.text = Phase.CRASHED, GARBAGE
            await after(150, daemon)
            assert (unit.restarts, other.restarts) == (1, 1)
            await after(600, daemon)
    assert unit.restarts == 2


# `stopped` and `asleep` need a witness.


@pytest.mark.parametrize(
    ("status", "told", "restarts"),
    [
        ({}, [], 0),
        ({"unasked": True}, ["stopped"], 0),
        ({"unasked": True, "exited": True}, ["unhealthy", "restarted"], 1),
    ],
)
async def test_a_stop_that_nobody_asked_for(watch, unit, hook, status, told, restarts):
    async with FakeVllm() as server, watch(server) as daemon:
        await daemon.probes(1)
        unit.phase, unit.status = Phase.STOPPED, status
        await server.stop()
        assert (await after(500, daemon)).ok == (not told)
    assert (alerts(hook), unit.restarts) == (told, restarts)


async def test_a_status_command_that_starts_to_fail_is_told(tmp_path, hook):
    (running := tmp_path / "running").touch()
    top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}
    async with FakeVllm() as server, Restarter() as never:
        chat = {"url": server.url, "status_command": ["test", "-e", str(running)], **never.config}
        async with probed(tmp_path, top, chat=chat) as daemon:
            await daemon.probes(1)
            running.unlink()
            await server.stop()
            assert (await after(40, daemon)).state == "stopped"
    assert (alerts(hook), never.count) == (["stopped"], 0)


async def test_a_crash_that_systemd_healed_is_told_and_counted(watch, unit, hook):
    async with FakeVllm() as server, watch(server) as daemon:
        for crashes in range(4):
            unit.started, unit.status = time.monotonic(), {"auto_restarts": crashes}
            status = await after(60, daemon)
    assert (status.state, status.tally.crashes, alerts(hook)) == ("healthy", 3, ["crashed"])


async def test_a_load_that_fails_confirms_no_cure(watch, unit, hook):
    def restart():
        server.model.state = "unloaded"
        server.routes[server.chat_path] = Response({"error": "unable to load model"}, 500)

    async with FakeOllama() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.text, unit.on_restart = GARBAGE, restart
        assert (await after(120, daemon)).state == "unhealthy"
        assert ((await after(600, daemon)).state, unit.restarts) == ("unhealthy", 2)
        server.routes.clear()
        server.heal()
        assert (await after(30, daemon)).state == "healthy"
    assert "cleared" not in alerts(hook)


# Speed.


async def test_a_probe_that_is_surely_garbage_is_not_read_to_its_end(watch):
    async with FakeLlama() as server, watch(server) as daemon:
        await daemon.probes(1)
        server.text, server.drip_s = ["GG"] * 32, 0.5
        probe = (await after(36, daemon)).last_probe
    assert (probe.cause, probe.text) == ("char_run", "G" * 12)


@pytest.mark.parametrize("question", ["garbage", "hangs"])
async def test_learning_does_not_delay_a_verdict(watch, question):
    def chat(request):
        server.hang = question == "hangs" and "hello" not in request.prompt
        if "hello" not in request.prompt and not broke:
            broke.append(time.monotonic())
            server.text = GARBAGE
        return server.handle(request)

    broke = []
    async with FakeLlama() as server:
        server.routes[server.chat_path] = chat
        async with watch(server, interval=2) as daemon:
            await until(lambda: daemon.status().state == "suspect")
    assert time.monotonic() - broke[0] < (2.5 if question == "hangs" else 0.5)
