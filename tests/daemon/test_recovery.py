"""From a fault to a confirmed cure, or to a restart held with its reason."""

import asyncio
import logging

import pytest

from probed.model.traffic import Report
from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama, FakeVllm, Response
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

GARBAGE = "G" * 30


@pytest.fixture
async def server():
    async with FakeLlama() as server:
        yield server


@pytest.fixture
async def restarter(server):
    async with Restarter(server.heal) as restarter:
        yield restarter


@pytest.fixture
def watch(tmp_path, server, restarter):
    return lambda top=None, **settings: probed(
        tmp_path, top, chat={"url": server.url, **restarter.config, **settings}
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param({"text": GARBAGE}, "char_run", id="garbage"),
        pytest.param({"text": ""}, "empty", id="empty"),
        pytest.param({"logprob": None}, "nan", id="nan"),
        pytest.param({"error": (500, "CUDA error: device lost")}, "server_error", id="device lost"),
        pytest.param(
            {"stream_error": (500, "Compute error.")}, "server_error", id="error in a 200"
        ),
        pytest.param({"hang": True}, "timeout", id="idle slot and no answer"),
        pytest.param({"busy": "still"}, "timeout", id="silent hang"),
        pytest.param({"stall_after": 0}, "timeout", id="200 and then nothing"),
        pytest.param({"stall_after": 1}, "stalled", id="stream stalls midway"),
        pytest.param({"busy": "still", "error": (429, "queue full")}, "stalled", id="wedged queue"),
    ],
)
async def test_a_fault_ends_in_one_restart_and_a_cure(watch, server, restarter, fault, cause):
    async with watch(timeout=1, turn_wait=2) as daemon:
        await daemon.reaches("healthy")
        for name, value in fault.items():
            setattr(server, name, value)
        await daemon.reaches("healthy", restarts=1)
        await daemon.probes(3)
        [incident] = await daemon.incidents()
    assert restarter.count == 1
    assert (incident.cause, incident.outcome) == (cause, "cured")
    assert incident.evidence["probes"][-1]["cause"] == cause


async def test_the_log_tells_the_story_and_nothing_else(watch, server, caplog):
    caplog.set_level(logging.INFO, "probed.daemon.report.log")
    async with watch() as daemon:
        await daemon.probes(10)
        server.text = GARBAGE
        await daemon.reaches("healthy", restarts=1)
        await daemon.probes(10)
    told = [(record.levelname, record.getMessage()) for record in caplog.records]
    expected = [
        ("INFO", "chat: healthy"),
        ("WARNING", "chat: suspect: one character over and over: "),
        ("ERROR", "chat: unhealthy: one character over and over, 3 probes in a row"),
        ("WARNING", "chat: restarting the server (1 of 3 allowed in 1h"),
        ("INFO", "chat: ok again"),
        ("INFO", "chat: healthy"),
    ]
    assert [
        (level, message[: len(start)])
        for (level, message), (_, start) in zip(told, expected, strict=True)
    ] == expected


async def test_a_servers_own_health_checks_do_not_excuse_it(tmp_path):
    async with FakeVllm(busy="still") as server, Restarter(server.heal) as restarter:
        server.routes["/health_generate"] = Response("")
        target = {"url": server.url, "grace": 0, "timeout": 1, "turn_wait": 1, **restarter.config}
        async with probed(tmp_path, chat=target) as daemon:
            await daemon.reaches("healthy", restarts=1)
    assert [path for path in server.paths if "health" in path] == []


async def test_a_hung_server_has_one_probe_in_flight(watch, server):
    server.hang = True
    async with watch(timeout=600) as daemon:
        await until(lambda: server.chats)
        daemon.core.probe("chat")
        await until(lambda: "/metrics" in server.paths)  # twenty intervals later
        assert len(server.chats) == 1


async def test_an_intermittent_fault_is_restarted(watch, server):
    async with watch() as daemon:
        await daemon.probes(10)
        server.text = lambda _: GARBAGE if len(server.chats) % 3 == 0 else "Hello there!"
        await daemon.reaches("healthy", restarts=1)
        [incident] = await daemon.incidents()
    assert "5 of the last" in incident.reason


async def test_restarts_that_do_not_help_end_in_gave_up_which_outlives_probed(
    watch, server, restarter
):
    restarter.effect = lambda: None
    server.text = GARBAGE
    async with watch(grace=0) as daemon:
        await daemon.reaches("gave_up", restarts=3)
    async with watch(grace=0) as daemon:
        assert (await daemon.probes(5)).state == "gave_up"
        server.heal()
        await daemon.reaches("healthy", restarts=3)
    assert restarter.count == 3


async def test_dry_run_restarts_nothing(watch, server, restarter):
    server.text = GARBAGE
    async with watch({"dry_run": True}, grace=0) as daemon:
        await daemon.reaches("unhealthy", hold="dry_run")
        await daemon.probes(3)
    assert restarter.count == 0


async def test_without_a_unit_probed_only_watches(tmp_path):
    async with (
        FakeMinimal(text=GARBAGE) as server,
        probed(tmp_path, chat={"url": server.url, "grace": 0}) as daemon,
    ):
        await daemon.reaches("unhealthy", hold="no_unit")
        server.heal()
        assert (await daemon.reaches("healthy")).restarts == 0


async def test_a_failing_status_command_means_stopped_on_purpose(
    watch, server, restarter, tmp_path
):
    (running := tmp_path / "running").touch()
    async with watch(status_command=["test", "-e", str(running)]) as daemon:
        await daemon.reaches("healthy")
        running.unlink()
        await server.stop()
        await daemon.reaches("stopped")
        await daemon.probes(10)
        running.touch()
        await daemon.reaches("starting")
    assert restarter.count == 0


@pytest.mark.parametrize(
    ("command", "state", "hold", "restarts"),
    [(["/no/such/program"], "unhealthy", "denied", 0), (["false"], "gave_up", "budget", 3)],
)
async def test_a_restart_command_that_does_not_work(watch, server, command, state, hold, restarts):
    server.text = GARBAGE
    async with watch(restart_command=command, grace=0) as daemon:
        await daemon.reaches(state, hold=hold, restarts=restarts)
        await daemon.probes(5)
        assert len(await daemon.incidents()) == max(restarts, 1)


async def test_a_pause_outlives_probed_and_resume_ends_it(watch, server, restarter):
    async with watch() as daemon:
        await daemon.core.pause("chat", 600)
    server.text = GARBAGE
    async with watch(grace=0) as daemon:
        await daemon.reaches("unhealthy", hold="paused")
        assert restarter.count == 0
        await daemon.core.resume("chat")
        await daemon.reaches("healthy", restarts=1, paused_until=None)


async def test_an_open_turn_holds_a_restart_which_follows_when_it_ends(watch, server, restarter):
    server.text = GARBAGE
    async with watch(interval=600, retry_interval=600, failure_threshold=1, grace=0) as daemon:
        turn = daemon.core.begin_turn("chat", 600)
        await daemon.reaches("unhealthy", hold="turn")
        assert restarter.count == 0
        assert daemon.core.end_turn("chat", turn)
        await daemon.reaches("healthy", restarts=1)


@pytest.mark.parametrize(("ttl_s", "turn_wait_s"), [(1, 600), (600, 1)])
async def test_a_turn_that_never_ends_does_not_hold_for_ever(watch, server, ttl_s, turn_wait_s):
    server.text = GARBAGE
    async with watch(turn_wait=turn_wait_s, grace=0) as daemon:
        daemon.core.begin_turn("chat", ttl_s)
        assert (await daemon.reaches("healthy", restarts=1)).tally.holds == {"turn": 1}


async def test_work_that_starts_after_the_last_probe_holds_the_restart(watch, server, restarter):
    def garbage_and_then_a_user(_request):
        server.busy = "moving"
        return GARBAGE

    async with watch(failure_threshold=1, timeout=1) as daemon:
        await daemon.probes(10)
        server.text = garbage_and_then_a_user
        await daemon.reaches("unhealthy", hold="turn")
        await daemon.probes(2)
        assert restarter.count == 0
        server.text, server.busy = GARBAGE, None
        await daemon.reaches("healthy", restarts=1)


async def test_a_bad_report_brings_a_probe_forward_and_restarts_nothing(watch, restarter):
    async with watch(interval=600) as daemon:
        await daemon.reaches("healthy")
        for _ in range(100):
            assert daemon.core.report("chat", Report(text="again " * 100)) == "loop"
        status = await daemon.probes(1)
    assert (status.state, list(status.warnings), restarter.count) == ("healthy", ["spike"], 0)
    assert status.tally.probes == {None: 2}


async def test_targets_that_share_a_unit_share_one_restart(tmp_path, server, restarter):
    target = {"url": server.url, **restarter.config}
    async with probed(tmp_path, chat=target, code=target) as daemon:
        await daemon.reaches("healthy", "code")
        server.text = GARBAGE
        await daemon.reaches("healthy", "chat", restarts=1)
        await daemon.reaches("healthy", "code", restarts=1)
        await daemon.probes(5)
    assert restarter.count == 1


async def test_one_unit_on_a_box_restarts_at_a_time(tmp_path):
    def load(server):
        server.heal()
        server.loading = True

    async with (
        FakeLlama() as one,
        FakeVllm() as two,
        Restarter(lambda: load(one)) as first,
        Restarter(two.heal) as second,
        probed(
            tmp_path, one={"url": one.url, **first.config}, two={"url": two.url, **second.config}
        ) as daemon,
    ):
        await daemon.reaches("healthy", "two")
        one.text = GARBAGE
        await until(lambda: first.count)
        two.text = GARBAGE
        await daemon.reaches("unhealthy", "two", hold="fleet")
        await daemon.probes(5, "two")
        assert second.count == 0
        one.loading = False
        await daemon.reaches("healthy", "two", restarts=1)


async def test_one_broken_model_is_unloaded_and_the_others_are_spared(tmp_path):
    async with (
        FakeOllama("a:latest", "b:latest") as server,
        Restarter() as restarter,
        probed(tmp_path, chat={"url": server.url, **restarter.config}) as daemon,
    ):
        await daemon.probes(2)
        server.models["a:latest"].text = GARBAGE
        status = await daemon.reaches("healthy", restarts=1)
    assert (server.loaded, list(status.models), restarter.count) == (["b:latest"], ["b:latest"], 0)


async def test_the_failed_model_is_loaded_once_as_it_was_to_confirm_the_cure(tmp_path, caplog):
    caplog.set_level(logging.INFO, "probed.daemon.report.log")

    def restart():
        server.heal()
        server.model.state = "unloaded"

    async with FakeOllama() as server, Restarter(restart) as restarter:
        server.model.context_length = 12345
        async with probed(tmp_path, chat={"url": server.url, **restarter.config}) as daemon:
            await daemon.reaches("healthy")
            server.text = GARBAGE
            await daemon.reaches("healthy", restarts=1)
            await daemon.probes(2)
    assert "busy" not in caplog.text  # its own load is no user's
    assert [effect for effect, _ in server.effects].count("load") == 1
    assert (server.model.context_length, server.model.idle_s) == (12345, None)


async def test_a_load_that_confirms_a_cure_may_outlast_the_timeout(tmp_path):
    def restart():
        server.heal()
        server.model.state, server.hang = "unloaded", True
        asyncio.get_running_loop().call_later(2, server.heal)

    async with FakeOllama() as server, Restarter(restart) as restarter:
        target = {"url": server.url, "timeout": 1, **restarter.config}
        async with probed(tmp_path, chat=target) as daemon:
            await daemon.reaches("healthy")
            server.text = GARBAGE
            status = await daemon.reaches("healthy", restarts=1)
    assert set(status.tally.probes) == {None, "char_run"}


async def test_slow_evidence_does_not_block_the_restart_and_is_added_later(
    watch, server, monkeypatch
):
    answer = asyncio.Event()

    async def kernel(_):
        await answer.wait()
        return ["fallen off the bus"]

    monkeypatch.setattr("probed.control.system.LocalSystem.gpu_faults", kernel)
    server.text = GARBAGE
    async with watch(grace=0, extra_body={"api_key": "hunter2"}) as daemon:
        await daemon.reaches("healthy", restarts=1)
        answer.set()
        await daemon.probes(2)
        [incident] = await daemon.incidents()
    assert (incident.outcome, incident.evidence["kernel"]) == ("cured", ["fallen off the bus"])
    assert "hunter2" not in str(incident)


async def test_garbage_that_streams_for_ever_is_restarted_after_turn_wait(watch, server):
    def garbage_and_then_a_user(_request):
        server.busy = "moving"
        return GARBAGE

    async with watch(failure_threshold=1, timeout=0.5, turn_wait=1) as daemon:
        await daemon.probes(10)
        server.text = garbage_and_then_a_user
        assert (await daemon.reaches("healthy", restarts=1)).tally.holds["turn"] == 1


async def test_a_reply_that_outlasts_the_retry_interval_is_confirmed_at_once(watch, server):
    server.text, server.drip_s = GARBAGE, 0.02
    async with watch(interval=600, grace=0) as daemon:
        await daemon.reaches("healthy", restarts=1)
