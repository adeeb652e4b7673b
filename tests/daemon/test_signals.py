"""SIGHUP reloads and keeps what is known; SIGTERM exits 0, whatever is going on."""

import asyncio
import signal

import pytest

from tests.support.daemon import Restarter, write_config
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process, eventually, probed_again
from tests.support.waiting import until


class SlowRestarter(Restarter):
    """Its command heals the server, but not before `go` is set."""

    def __init__(self, server):
        super().__init__(self._heal)
        self.go, self._heals = asyncio.Event(), server

    async def _heal(self):
        await self.go.wait()
        self._heals.heal()


@pytest.fixture
async def server():
    async with FakeVllm() as server:
        yield server


@pytest.fixture
async def other():
    async with FakeVllm() as server:
        yield server


@pytest.fixture
async def restarter(server):
    async with SlowRestarter(server) as restarter:
        yield restarter
        restarter.go.set()


@pytest.fixture
def chat(server, restarter):
    return {"url": server.url, "max_restarts": 1, **restarter.config}


@pytest.fixture
async def restarting(tmp_path, server, restarter, chat):
    """A daemon whose restart command has begun, and has not ended."""
    async with Process(tmp_path, chat=chat) as daemon:
        await daemon.reaches("healthy")
        server.text = "GGGGGGGG"
        await until(lambda: restarter.count)
        yield daemon


async def budget_stays_spent(daemon, server, restarter, name="chat"):
    server.text = "GGGGGGGG"
    await daemon.shows(lambda status: status["hold"] == "budget", name)
    await probed_again(server)
    assert restarter.count == 1


async def test_a_reload_keeps_state(restarting, server, other, restarter, chat):
    daemon = restarting
    restarter.go.set()
    await daemon.reaches("healthy", restarts=1)
    await daemon.call("POST", "/targets/chat/pause", {"for": "1h"})
    await daemon.call("POST", "/targets/chat/replies", {"text": "Paris."})
    _, turn = await daemon.call("POST", "/targets/chat/turns", {"ttl": 600})

    await daemon.reload(chat=chat | {"prompt": "Say hi"}, new={"url": other.url})
    await until(lambda: server.chats[-1].prompt == "Say hi")
    await daemon.reaches("healthy", "new", verdict="ok")
    status = await daemon.status()
    assert (status["restarts"], status["turns"], status["traffic"]["ok"]) == (1, 1, 1)
    assert status["paused_until"]
    assert (await daemon.call("DELETE", f"/targets/chat/turns/{turn['id']}"))[0] < 300
    await daemon.call("POST", "/targets/chat/resume")
    await budget_stays_spent(daemon, server, restarter)


async def test_reloads_forget_no_failure(tmp_path, server, restarter, chat):
    """Or a tool that reloads often would keep a broken server from ever being restarted."""
    async with Process(tmp_path, chat=chat | {"interval": "1h", "retry_interval": "1h"}) as daemon:
        await daemon.reaches("healthy", verdict="ok")
        server.text = "GGGGGGGG"
        for failures in (1, 2):
            await daemon.call("POST", "/targets/chat/probe")
            await daemon.shows(
                lambda status, n=failures: f"failed {'once' if n == 1 else n}" in status["reason"]
            )
            await daemon.reload()
        await daemon.call("POST", "/targets/chat/probe")
        await until(lambda: restarter.count)


@pytest.mark.parametrize("text", ["targets: {chat: {urll: x}}", "targets: [", "", None])
async def test_a_bad_reload_keeps_the_old_config(tmp_path, server, restarter, chat, text):
    restarter.go.set()
    async with Process(tmp_path, chat=chat) as daemon:
        await daemon.reaches("healthy")
        daemon.config.unlink()
        if text is not None:
            daemon.config.write_text(text)
        await daemon.reload()
        assert "old config" in await daemon.problems()
        server.text = "GGGGGGGG"
        await daemon.reaches("healthy", restarts=1)
        await daemon.reload(chat=chat)
        assert await daemon.problems() == ""


async def test_a_reload_cannot_move_the_store(tmp_path, server, chat):
    async with Process(tmp_path, chat=chat) as daemon:
        await daemon.reload({"state_dir": str(tmp_path / "new")}, chat=chat)
        assert await daemon.problems() == "restart probed to apply state_dir"
        await probed_again(server)
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("change", [{}, {"interval": 0.07}, {"model": "smol"}], ids=str)
async def test_a_target_changed_mid_restart(restarting, server, restarter, chat, change):
    await restarting.reload(chat=chat | change)
    assert (await restarting.status())["state"] == "restarting"
    restarter.go.set()
    await restarting.reaches("healthy", restarts=1)
    await eventually(restarting.outcomes, lambda outcomes: outcomes == ["cured"])
    await budget_stays_spent(restarting, server, restarter)


async def test_a_new_command_is_not_run_beside_the_old(restarting, server, other, restarter, chat):
    async with Restarter() as new:
        await restarting.reload(chat=chat | new.config | {"grace": 0}, other={"url": other.url})
        await probed_again(other, 20)
        assert new.count == 0
        restarter.go.set()
        await restarting.reaches("healthy", verdict="ok")
        await probed_again(server)
        assert (restarter.count, new.count) == (1, 0)


@pytest.mark.parametrize("name", ["chat", "renamed"])
@pytest.mark.parametrize("when", ["during the command", "after it"])
async def test_a_target_removed_mid_restart_and_added_again(
    restarting, server, other, restarter, chat, name, when
):
    await restarting.reload(other={"url": other.url})
    if when == "after it":
        restarter.go.set()
        await until(lambda: server.model.text != "GGGGGGGG")
    await probed_again(other)
    await restarting.reload(**{name: chat})
    restarter.go.set()
    await restarting.reaches("healthy", name, verdict="ok", restarts=1)
    await budget_stays_spent(restarting, server, restarter, name)
    await eventually(restarting.outcomes, lambda outcomes: outcomes == ["cured"])


async def test_a_target_removed_mid_restart_holds_up_no_other(restarting, server, other, restarter):
    async with Restarter(other.heal) as second:
        await restarting.reload(other={"url": other.url, **second.config})
        await restarting.reaches("healthy", "other")
        asked = len(server.requests)
        other.text = "GGGGGGGG"
        await restarting.reaches("unhealthy", "other", hold="fleet")
        restarter.go.set()
        await restarting.reaches("healthy", "other", restarts=1)
        assert len(server.requests) == asked


async def test_a_storm_of_reloads_ends_on_the_last_config(tmp_path, server, other, chat):
    async with Process(tmp_path, chat=chat) as daemon:
        (drafts := tmp_path / "drafts").mkdir()
        for number in range(30):
            targets = {f"t{number}": {"url": other.url}, "chat": chat | {"max_tokens": 32 + number}}
            write_config(drafts, targets, state_dir=str(daemon.state)).replace(daemon.config)
            daemon.signal(signal.SIGHUP)
            await asyncio.sleep(0.01)
        await eventually(lambda: daemon.get("/status"), lambda status: "t29" in status["targets"])
        await daemon.reaches("healthy", "t29", verdict="ok")
        await until(lambda: server.chats[-1].json["max_tokens"] == 61)
        assert await daemon.problems() == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
async def test_a_stop_while_probes_hang(tmp_path, server, other, number):
    server.hang = other.frozen = True
    targets = {"chat": {"url": server.url}, "frozen": {"url": other.url}}
    async with Process(
        tmp_path, {"defaults": {"timeout": "1h", "interval": 1}}, **targets
    ) as daemon:
        await until(lambda: server.chats and other.requests)
        assert await daemon.stop(number) == 0
        assert daemon.log.endswith("stopped\n")


async def test_a_stop_while_a_name_server_hangs(tmp_path):
    prelude = """
import socket, sys, time
socket.getaddrinfo = lambda *_, **__: (print("resolving", file=sys.stderr), time.sleep(3600))"""
    async with Process(tmp_path, prelude=prelude, chat={"url": "http://llm.invalid"}) as daemon:
        await daemon.says("resolving")
        assert await daemon.stop() == 0


async def test_a_stop_lets_a_restart_command_finish(restarting, server, restarter):
    restarting.signal(signal.SIGTERM)
    await until(lambda: not restarting.listens())
    restarter.go.set()
    assert await restarting.exit_code() == 0
    await restarting.start()
    await restarting.reaches("healthy", restarts=1)
    await eventually(restarting.outcomes, lambda outcomes: outcomes == ["cured"])
    await budget_stays_spent(restarting, server, restarter)


async def test_a_stop_does_not_wait_for_ever_on_a_restart_command(
    tmp_path, server, restarter, chat
):
    prelude = "import probed.daemon.units; probed.daemon.units.CLOSE_WAIT_S = 0.1"
    server.text = "GGGGGGGG"
    async with Process(tmp_path, prelude=prelude, chat=chat | {"grace": 0}) as daemon:
        await until(lambda: restarter.count)
        assert await daemon.stop() == 0
        await daemon.start()
        await budget_stays_spent(daemon, server, restarter)


def signal_on(number, event, argument):
    """A prelude that sends the signal at an audit event of the interpreter."""
    return f"""
import os, sys
sys.addaudithook(
    lambda event, args: event == {event!r} and {argument!r} in str(args)
    and os.kill(os.getpid(), {int(number)})
)"""


MOMENTS = {
    "imports": ("import", "aiohttp.client_reqrep"),
    "reading the config": ("open", "config.yaml"),
    "opening the store": ("sqlite3.connect", "probed.db"),
    "binding the port": ("socket.bind", ""),
}


@pytest.mark.parametrize("moment", MOMENTS)
async def test_a_stop_during_start_up(tmp_path, chat, moment):
    daemon = Process(tmp_path, prelude=signal_on(signal.SIGTERM, *MOMENTS[moment]), chat=chat)
    assert await daemon.launch().exit_code() == 0
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize("moment", ["imports", "opening the store"])
async def test_a_reload_during_start_up(tmp_path, server, chat, moment):
    async with Process(tmp_path, prelude=signal_on(signal.SIGHUP, *MOMENTS[moment]), chat=chat):
        await probed_again(server)


async def test_a_stop_while_start_up_waits_for_a_unit(tmp_path, chat, restarter):
    prelude = "import probed.control.kinds; probed.control.kinds.STATUS_COMMAND_S = 3600"
    chat["status_command"] = chat["restart_command"]
    daemon = Process(tmp_path, prelude=prelude, chat=chat).launch()
    await until(lambda: restarter.count)
    assert await daemon.stop() == 0
    assert "Traceback" not in daemon.log
