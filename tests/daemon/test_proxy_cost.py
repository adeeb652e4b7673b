"""What users met in the proxy is counted once for each request, and when it happens."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest

from probed.model.traffic import Cost
from probed.model.units import Phase
from probed.proxy.link import DaemonOverHttp, NoDaemon
from probed.proxy.run import running
from probed.proxy.tcp import TcpNetwork
from probed.transport import Transport
from probed.web import metrics
from tests.daemon.test_proxy_continuing import TOKEN_S, crash
from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.proxy import User, by_prompt, proxy_alone, sent_by_users
from tests.support.speaker import HELLO, STORY, TOKENS, speaks

pytestmark = pytest.mark.virtual_time

GARBAGE, LOOP = ["."] * 16, [" and so it goes"] * 30
both_ways = pytest.mark.parametrize("stream", [False, True])


async def counted(daemon):
    await asyncio.sleep(1.5)
    return daemon.status().proxy.cost


@both_ways
async def test_a_sound_server_costs_nothing(behind, server, stream):
    async with behind(server) as (daemon, user), Transport() as own:
        texts = [TOKENS, ["I", " am"], list("10000000000"), [*TOKENS, *["0"] * 8, *TOKENS]]
        for tokens, server.drip_s in zip(texts, [0.02, 0.9, 0.04, 0.02], strict=True):
            server.text = by_prompt(tokens, HELLO)
            assert (await user.ask(stream=stream)).text == "".join(tokens)
        server.text, server.drip_s = by_prompt(TOKENS, HELLO), 0.1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(user.ask(stream=stream), 1)
        server.error = by_prompt((400, "your request is wrong"), None)
        assert (await user.ask(stream=stream)).status == 400

        for path in ("/health", "/v1/models"):
            async with aiohttp.request("GET", user.url + path) as answer:
                assert answer.status == 200
        greeting = {"messages": [{"role": "user", "content": "Say hello"}]}
        answer = await own.fetch("POST", user.url + user.path, timeout_s=10, json=greeting)
        assert answer.status == 200
        assert await counted(daemon) == Cost(requests=6)


@both_ways
async def test_garbage_that_is_kept_back_is_a_wait(behind, server, unit, stream):
    async with behind(server) as (daemon, user):
        server.text, server.drip_s, unit.restart_s = GARBAGE, 0.02, 20
        asking = asyncio.create_task(user.ask(stream=stream))
        await asyncio.sleep(5)
        assert (await counted(daemon), asking.done()) == (Cost(requests=1, waited=1), False)
        assert ((await asking).text, len(sent_by_users(server))) == (HELLO, 2)
        assert await counted(daemon) == Cost(requests=1, waited=1)


@both_ways
async def test_garbage_and_errors_that_pass_during_a_pause(behind, server, stream):
    async with behind(server) as (daemon, user):
        await daemon.core.pause("chat", 600)
        await asyncio.sleep(2)
        server.text = GARBAGE
        assert (await user.ask(stream=stream)).text == "".join(GARBAGE)
        assert await counted(daemon) == Cost(requests=1, garbage=1)
        server.error = (500, "boom")
        assert (await user.ask(stream=stream)).status == 500
        assert await counted(daemon) == Cost(requests=2, garbage=1, refused=1)


async def test_a_loop_that_has_flowed_is_garbage_and_ends_in_an_error(behind, server):
    async with behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt([*TOKENS, *LOOP], LOOP), 0.02
        answer = await user.ask(stream=True)
        assert answer.error and "".join(LOOP[:8]) in answer.text
        cost = await counted(daemon)
        assert (cost.requests, cost.garbage, cost.refused) == (1, 1, 1)


async def test_a_run_that_is_stopped_is_no_garbage(behind, server, unit):
    async with behind(server) as (daemon, user):
        server.text, server.drip_s = by_prompt([*TOKENS[:10], *["!"] * 2000], GARBAGE), 0.02
        unit.on_restart = lambda: setattr(server, "text", speaks)
        assert (await user.ask(stream=True)).text.count("!") == 3
        assert await counted(daemon) == Cost(requests=1, waited=1)


async def test_a_stream_that_is_held_for_a_slow_verdict_has_waited(behind, server):
    async with behind(server) as (daemon, user):
        tokens = [*TOKENS, *["0"] * 12, *TOKENS]
        server.text, server.drip_s = by_prompt(tokens, HELLO), 0.5
        assert (await user.ask(stream=True)).text == "".join(tokens)
        assert await counted(daemon) == Cost(requests=1, waited=1)


async def test_a_continued_stream_is_one_request(behind, unit):
    async with FakeLlama(text=speaks) as server, behind(server) as (daemon, user):
        server.drip_s = TOKEN_S
        answer, _ = await asyncio.gather(user.ask(stream=True), crash(server, unit))
        assert answer.text == STORY
        assert await counted(daemon) == Cost(requests=1, waited=1)


async def test_a_client_that_gives_up_has_waited(behind, server, unit):
    async with behind(server) as (daemon, user):
        server.text, unit.restart_s = GARBAGE, 60
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(user.ask(), 10)
        assert await counted(daemon) == Cost(requests=1, waited=1)


async def test_a_stopped_server_s_users_are_refused(behind, server, unit):
    async with behind(server) as (daemon, user):
        await server.stop()
        unit.phase = Phase.STOPPED
        daemon.core.probe("chat")
        await daemon.reaches("stopped")
        await asyncio.sleep(2)
        assert [(await user.ask(stream=each)).status for each in (False, True)] == [503, 503]
        assert await counted(daemon) == Cost(requests=2, refused=2)
        shown = b"".join(metrics.render(await daemon.core.snapshot())).decode()
        assert 'probed_proxy_requests_total{target="chat"} 2' in shown
        for effect, count in {"garbage": 0, "waited": 0, "spared": 0, "refused": 2}.items():
            assert f'affected_requests_total{{effect="{effect}",target="chat"}} {count}' in shown


async def test_the_spare_counts_at_once_and_its_checks_are_no_users(behind, unit):
    async with (
        FakeLlama(text=speaks) as server,
        FakeLlama(text=speaks) as spare,
        proxy_alone(spare.url) as other_box,
        behind(server, fallback=other_box.url) as (daemon, user),
    ):
        server.drip_s, spare.drip_s = TOKEN_S, 0.3
        asking = asyncio.create_task(user.ask(stream=True))
        await crash(server, unit, down_s=6)
        assert (await counted(daemon), asking.done()) == (Cost(requests=1, spared=1), False)
        assert (await asking).text == STORY and len(spare.chats) == 3
        assert await counted(daemon) == Cost(requests=1, spared=1)
        assert other_box.proxy.guards["chat"].costs.total == Cost(requests=1)


class Box:
    """A daemon and proxies that start and stop apart, and a link that can lose answers."""

    def __init__(self, folder, server):
        self._folder, self._found = folder, []
        self._chat = {"url": server.url, "proxy": free_port()}
        self.loses_answers = False

    @asynccontextmanager
    async def daemon(self):
        async with probed(self._folder, {"defaults": {}}, chat=self._chat) as daemon:
            self._found = [(daemon.url, (self._folder / "state/proxy-token").read_text().strip())]
            self._targets = daemon.core.settings.targets.values()
            yield daemon

    @asynccontextmanager
    async def proxy(self):
        async def ask(message):
            answer = await link.ask(message)
            if self.loses_answers:
                raise NoDaemon("the answer was lost")
            return answer

        async with Transport() as transport:
            link = DaemonOverHttp(transport, lambda: self._found)
            async with running(self._targets, TcpNetwork(), ask) as proxy:
                yield User(self._chat["proxy"], proxy)


async def test_a_repeated_update_counts_once(tmp_path, server):
    box = Box(tmp_path, server)
    async with box.daemon() as daemon, box.proxy() as user:
        box.loses_answers = True
        await user.ask()
        await asyncio.sleep(5)
        box.loses_answers = False
        assert await counted(daemon) == Cost(requests=1)


async def test_an_old_proxy_counts_beside_the_new_one_and_until_its_exit(tmp_path, server):
    box = Box(tmp_path, server)
    async with box.daemon() as daemon:
        server.text, server.drip_s = by_prompt(TOKENS, HELLO), 0.2
        async with box.proxy() as old:
            asking = asyncio.create_task(old.ask(stream=True))
            await asyncio.sleep(1)
            await old.proxy.stop_accepting()
            async with box.proxy() as new:
                await asyncio.gather(asking, new.ask())
                assert await counted(daemon) == Cost(requests=2)
                server.drip_s = 0
                await new.ask()
        assert await counted(daemon) == Cost(requests=3)


async def test_the_next_daemon_counts_only_what_the_last_did_not(tmp_path, server):
    box = Box(tmp_path, server)
    async with AsyncExitStack() as stack:
        async with box.daemon() as daemon:
            user = await stack.enter_async_context(box.proxy())
            await user.ask()
            assert await counted(daemon) == Cost(requests=1)
        await asyncio.gather(user.ask(), user.ask())
        async with box.daemon() as daemon:
            assert await counted(daemon) == Cost(requests=2)
