"""What the daemon tells of the proxy, at its default settings."""

import asyncio
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest

from probed.model.probes import Warn
from probed.proxy.link import DaemonOverHttp, NoDaemon
from probed.proxy.run import running
from probed.proxy.tcp import TcpNetwork
from probed.transport import Transport
from tests.support.daemon import probed, write_config
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.proxy import User, by_prompt, no_daemon

pytestmark = pytest.mark.virtual_time


class Setting:
    """A daemon and a proxy that are started and stopped one by one."""

    def __init__(self, folder, server, unit, hook):
        self.folder, self.hook, self.user = folder, hook, User(free_port(), None)
        self.chat = {"url": server.url, "unit": unit.name, "proxy": self.user.port}
        self.top = {"defaults": {}, "notify": [{"type": "webhook", "url": hook.url}]}

    @asynccontextmanager
    async def daemon(self):
        async with probed(self.folder, self.top, chat=self.chat) as self.running:
            yield self.running

    @asynccontextmanager
    async def proxy(self, ask=None):
        targets = self.running.core.settings.targets.values()
        async with Transport() as transport:
            ask = ask or DaemonOverHttp(transport, lambda: [(self.running.url, self.token)]).ask
            async with running(targets, TcpNetwork(), ask) as proxy:
                proxy.link.on_reload = lambda: proxy.link.reloaded("")
                yield proxy

    def frozen_proxy(self):
        """The kernel queues connections, and nothing takes them."""
        return socket.create_server(("127.0.0.1", self.user.port))

    @property
    def token(self):
        return (self.folder / "state/proxy-token").read_text().strip()

    @property
    def alerts(self):
        return [(each.json["kind"], each.json["severity"]) for each in self.hook.requests]

    async def call(self, method, path, token=None):
        token = token or (self.folder / "state/token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}"}
        async with aiohttp.request(method, self.running.url + path, headers=headers) as answer:
            return answer.status, await answer.json()


@pytest.fixture
def box(tmp_path, server, unit, hook):
    return Setting(tmp_path, server, unit, hook)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "dead"])
async def test_a_proxy_that_does_not_respond_is_told_within_15_s(box, unit, frozen):
    async with box.daemon() as daemon:
        async with box.proxy():
            await daemon.reaches("healthy")
        with box.frozen_proxy() if frozen else socket.socket():
            await asyncio.sleep(12)  # and so before the proxy's watchdog could hide it
            assert box.alerts == [("proxy_unresponsive", "critical")]
            assert (await box.call("GET", "/status"))[1]["ok"] is False
            assert (await box.call("GET", "/health/chat"))[0] == 503
            assert (await box.call("GET", "/health"))[0] == 200
            await asyncio.sleep(120)
        async with box.proxy():
            await asyncio.sleep(4)
            assert box.alerts[1:] == [("cleared", "info")]
            assert daemon.status().ok and daemon.status().takes_traffic
            await asyncio.sleep(35)
            [outage] = (await box.call("GET", "/report"))[1]["outages"]
            assert (outage["cause"], bool(outage["ended"])) == ("proxy_unresponsive", True)
            assert outage["down_s"] == pytest.approx(133, abs=4)
    assert not unit.restarts


@pytest.mark.parametrize(("down_s", "expected"), [(4, []), (16, [pytest.approx(17, abs=3)])])
@pytest.mark.parametrize("probe_meanwhile", [False, True])
async def test_a_proxy_that_fails_between_two_probes_is_an_outage(
    box, down_s, expected, probe_meanwhile
):
    async with box.daemon() as daemon:
        async with box.proxy():
            await daemon.probes(1)
            await asyncio.sleep(3)
        with box.frozen_proxy():
            await asyncio.sleep(3)
            if probe_meanwhile:  # which passes, before the proxy is missed
                daemon.core.probe("chat")
            await asyncio.sleep(down_s - 3)
        async with box.proxy():
            await asyncio.sleep(4)
            outages = (await box.call("GET", "/report"))[1]["outages"]
    assert [each["down_s"] for each in outages] == expected
    assert all(each["ended"] and each["cause"] == "proxy_unresponsive" for each in outages)


@pytest.mark.parametrize("lost", [0, 3])
async def test_a_reply_counts_once_though_the_daemons_answers_are_lost(box, server, lost):
    async def ask(message):
        nonlocal lost
        answer = await link.ask(message)
        if lost and message.targets["chat"].bad_replies:
            lost -= 1
            raise NoDaemon("the answer came too late")
        return answer

    server.text = by_prompt("G" * 64, "Hello!")
    async with box.daemon() as daemon, Transport() as transport:
        link = DaemonOverHttp(transport, lambda: [(daemon.url, box.token)])
        async with box.proxy(ask):
            await daemon.reaches("healthy")
            for _ in range(2):
                await box.user.ask()
                await asyncio.sleep(10)
            report = (await box.call("GET", "/report"))[1]["targets"]["chat"]
            assert (lost, report["bad_replies"], daemon.status().traffic.window) == (0, 2, 2)


async def test_a_slow_start_and_restarts_of_either_raise_nothing(box):
    for _ in range(2):
        async with box.daemon() as daemon:
            for _ in range(2):
                await asyncio.sleep(6)
                assert daemon.status().ok
                async with box.proxy():
                    await asyncio.sleep(20)
    assert box.alerts == []


async def test_a_restart_of_the_daemon_does_not_close_the_alert(box):
    async with box.daemon(), box.proxy():
        await asyncio.sleep(2)
    for _ in range(2):
        async with box.daemon():
            await asyncio.sleep(400)
    assert box.alerts == [("proxy_unresponsive", "critical")]


async def test_a_proxy_that_has_never_run_is_only_down(box):
    async with box.daemon():
        await asyncio.sleep(70)
        assert (await box.call("GET", "/health/chat"))[0] == 200
    assert box.alerts == [("proxy_down", "warning")]


async def test_a_silent_proxy_is_followed_to_its_new_port(box):
    async with box.daemon() as daemon:
        async with box.proxy():
            await asyncio.sleep(2)
        write_config(box.folder, {"chat": box.chat | {"proxy": free_port()}}, **box.top)
        await daemon.core.reload()
        await asyncio.sleep(12)
        assert not daemon.status().ok
        async with box.proxy(no_daemon):
            await asyncio.sleep(4)
            assert daemon.status().ok


async def test_a_draining_proxy_does_not_speak_for_a_dead_one(box):
    async with box.daemon() as daemon, box.proxy() as proxy:
        await asyncio.sleep(2)
        proxy.link.draining = True
        await proxy.close(0)
        await asyncio.sleep(12)
        assert not daemon.status().ok


async def test_a_proxy_that_serves_but_has_lost_the_daemon_drains_no_pool(box):
    async with box.daemon() as daemon, box.proxy(no_daemon):
        await asyncio.sleep(70)
        assert daemon.status().ok and daemon.status().takes_traffic
        assert box.alerts == [("proxy_down", "warning")]


async def test_a_reload_that_the_proxy_cannot_follow_fails_and_is_no_outage(box):
    async with box.daemon() as daemon, box.proxy() as proxy, FakeLlama() as other:
        await asyncio.sleep(2)
        assert (await box.call("POST", "/reload"))[1]["problems"] == []
        proxy.link.on_reload = lambda: proxy.link.reloaded("the port is in use")
        moved = box.chat | {"url": other.url, "proxy": free_port()}
        write_config(box.folder, {"chat": moved}, **box.top)
        [problem] = (await box.call("POST", "/reload"))[1]["problems"]
        assert "the port is in use" in problem
        await asyncio.sleep(120)
        status = daemon.status()
        assert (status.ok, status.warnings) == (True, {})
        assert status.proxy.address == f"127.0.0.1:{box.user.port}"

        proxy.link.on_reload = lambda: proxy.link.reloaded("")
        write_config(box.folder, {"chat": box.chat}, **box.top)
        assert (await box.call("POST", "/reload"))[1]["problems"] == []
        await asyncio.sleep(1)
        assert box.alerts == [("config", "warning"), ("cleared", "info")]


async def test_a_reload_does_not_wait_for_a_proxy_that_is_not_running(box):
    async with box.daemon() as daemon:
        await asyncio.wait_for(daemon.core.reload(), 5)
        [problem] = (await daemon.core.snapshot()).problems
        assert "has not confirmed the reload" in problem
        async with box.proxy():
            await asyncio.sleep(3)
            assert (await daemon.core.snapshot()).problems == ()


async def test_the_proxy_s_token_allows_only_its_own_route(box):
    async with box.daemon():
        assert (await box.call("POST", "/proxy", box.token))[0] == 400  # let in, with no message
        assert (await box.call("POST", "/proxy", box.token + "0"))[0] == 401
        for action in ("pause", "resume", "probe", "rebaseline", "drill"):
            assert (await box.call("POST", f"/targets/chat/{action}", box.token))[0] == 401
        assert (await box.call("POST", "/reload", box.token))[0] == 401
        assert (await box.call("GET", "/incidents", box.token))[1]["journal_hidden"]


@pytest.mark.parametrize(("status", "told"), [(404, True), (400, False), (401, False)])
async def test_requests_that_all_fail_while_probes_pass(box, server, unit, status, told):
    async with box.daemon() as daemon, box.proxy():
        await daemon.reaches("healthy")
        server.error = by_prompt((status, "no"), None)
        for _ in range(12):
            assert (await box.user.ask()).status == status
        await asyncio.sleep(45)
        assert box.alerts == [("proxy_failing", "warning")] * told
        assert all("Host" in each.json["details"]["advice"] for each in box.hook.requests)
        server.error = None
        for _ in range(3):
            await box.user.ask()
        await asyncio.sleep(2)
        assert Warn.PROXY_FAILING not in daemon.status().warnings
    assert not unit.restarts
