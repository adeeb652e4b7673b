"""What probed sends on its own account gives way to users, and keeps none of their words."""

import asyncio
import time

import pytest

from probed.model.probes import Warn
from probed.model.status import State
from probed.model.traffic import Report
from probed.text import digest
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama, Response
from tests.support.proxy import by_prompt, proxied
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, GARBAGE = "Hello there!", "G" * 64
ESSAY = [f" word{n * 7919 % 1000}" if n % 6 else "." for n in range(1, 60)]
SLOW = {"drip_s": 0.2, "text": lambda request: ESSAY if "essay" in request.prompt else HELLO}


def asked(server, words):
    return [request for request in server.chats if words in request.prompt]


async def during_an_essay(server):
    await until(lambda: asked(server, "essay"), timeout=20)
    await asyncio.sleep(2)
    assert server.in_flight == 1


async def hangs_up(server, within_s):
    await asyncio.sleep(within_s)
    return server.in_flight == 0


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_a_deep_probe_hangs_up_for_a_user_of_the_proxy_and_comes_again(tmp_path, kind):
    async with kind(**SLOW) as server:
        chat = {"url": server.url, "long_reply_tokens": 600, "max_verdict_age": 90}
        async with proxied(tmp_path, chat=chat) as (daemon, user):
            user.path, user.model = server.chat_path, server.model.name
            await during_an_essay(server)
            assert (await user.ask()).text == HELLO
            assert await hangs_up(server, 0.1)
            status = await daemon.reaches("healthy")
            assert (status.warnings, status.last_probe.advice) == ({}, "")
            await until(lambda: len(asked(server, "essay")) > 1, timeout=150)


@pytest.mark.parametrize(("kind", "ends"), [(FakeLlama, True), (FakeMinimal, False)])
async def test_it_hangs_up_for_a_lease_where_that_does_no_harm(watch, kind, ends):
    async with kind(**SLOW) as server, watch(server, long_reply_tokens=600) as daemon:
        await during_an_essay(server)
        daemon.core.begin_turn("chat", 60)
        assert await hangs_up(server, 0.3) is ends


@pytest.mark.parametrize(
    ("flows", "ends"),
    [
        (lambda _: {1: (500, 300), 2: (0, 400)}, True),  # a new connection waits
        (lambda _: {1: (500, 700)}, True),  # a kept one does
        (lambda s: {1: (500 + int(100 * s), 300)}, True),  # a reply streams
        (lambda s: {1: (500 * (2 + int(s)), 300 * (2 + int(s)))}, False),  # scrapes
        (lambda _: {1: (500, 300), 2: (1, 1)}, False),  # idle connections
    ],
)
async def test_it_hangs_up_for_a_request_on_another_connection(watch, systemd, flows, ends):
    systemd.flows = lambda: {1: (500, 300)}
    async with FakeOllama(**SLOW) as server, watch(server, long_reply_tokens=600):
        await during_an_essay(server)
        began = time.monotonic()
        systemd.flows = lambda: flows(time.monotonic() - began)
        assert await hangs_up(server, 2.1) is ends


@pytest.mark.parametrize(("queued", "ends"), [(1, True), (0, False)])
async def test_it_hangs_up_for_the_engines_queue_but_not_for_itself(watch, queued, ends):
    page = "llamacpp:n_decode_total 1\nllamacpp:requests_processing 1\nllamacpp:requests_deferred "
    async with FakeLlama(**SLOW) as server, watch(server, long_reply_tokens=600):
        await during_an_essay(server)
        server.routes["/metrics"] = Response(f"{page}{queued}\n")
        assert await hangs_up(server, 2.1) is ends


async def test_a_deep_failure_is_cured_on_a_server_that_is_never_idle_again(watch, systemd, unit):
    async with FakeLlama() as server, watch(server, long_reply_tokens=600, deep_interval=60) as d:
        unit.on_restart = server.heal
        await asyncio.sleep(100)
        server.text = lambda request: GARBAGE if "essay" in request.prompt else HELLO
        await until(lambda: d.status().state is State.SUSPECT, timeout=120)
        systemd.flows = lambda: {1: (0, 400)}
        await asyncio.sleep(200)
        [incident] = await d.core.incidents(None, 5)
        assert (incident.outcome, d.status().state) == ("cured", State.HEALTHY)


async def test_one_that_no_restart_can_come_for_is_told_and_then_gives_way(watch, systemd):
    settings = {"long_reply_tokens": 600, "deep_interval": 600, "unit": None}
    async with FakeLlama() as server, watch(server, **settings) as daemon:
        await asyncio.sleep(100)
        server.text = lambda request: GARBAGE if "essay" in request.prompt else HELLO
        await until(lambda: daemon.status().state is State.SUSPECT, timeout=700)
        systemd.flows = lambda: {1: (0, 400)}
        await daemon.reaches("unhealthy")
        essays = len(asked(server, "essay"))
        await asyncio.sleep(300)
        assert (daemon.status().state, len(asked(server, "essay"))) == (State.UNHEALTHY, essays)


async def test_no_shaped_probe_is_sent_where_it_could_not_hang_up(watch):
    async with FakeMinimal() as server, watch(server) as daemon:
        await daemon.reaches("healthy")
        daemon.core.report("chat", Report(text=GARBAGE, prompt_tokens=1500))
        await asyncio.sleep(60)
        assert not asked(server, "dragon")


@pytest.mark.parametrize(("drip_s", "gap_s"), [(0, 30), (0.8, 80)])
async def test_short_replies_put_off_probes_that_are_dear_but_not_for_ever(tmp_path, drip_s, gap_s):
    async with (
        FakeLlama(drip_s=drip_s, text=by_prompt("4", "Hello there!")) as server,
        proxied(tmp_path, chat={"url": server.url}) as (daemon, user),
    ):
        await daemon.reaches("healthy")
        while len(asked(server, "Say hello")) < 3:
            await user.ask()
            await asyncio.sleep(10)
        *_, earlier, later = asked(server, "Say hello")
        assert later.at - earlier.at == pytest.approx(gap_s, abs=2)
        assert daemon.status().state is State.HEALTHY
        await until(lambda: len(asked(server, "Say hello")) > 3, timeout=35)


async def test_a_model_that_the_server_does_not_list_is_neither_shown_nor_stored(tmp_path, caplog):
    async with (
        FakeOllama() as server,
        proxied(tmp_path, chat={"url": server.url}) as (daemon, user),
    ):
        await daemon.reaches("healthy")
        user.path = "/api/generate"
        server.routes[user.path] = Response({"response": HELLO, "done": True})
        await user.ask(model="my first secret", options={"num_gpu": 1})
        server.routes[user.path] = Response({"error": "oops"}, 500)
        await user.ask(model="my second secret")
        await asyncio.sleep(35)
        assert "request for a model got" in daemon.status().warnings[Warn.LOAD_FAILED]
        assert "secret" not in repr(daemon.status())
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").iterdir())
    assert b"secret" not in stored and "secret" not in caplog.text.replace("secrets", "")


async def test_stored_names_are_dropped_unless_the_server_lists_them(watch):
    async with FakeOllama() as server:
        server.install("big:latest")
        listed = {"smol": {"num_gpu": 1}, "big": {"num_gpu": 2}}
        stored = {"url": digest(server.url), "models": listed | {"my secret": {}}}
        async with watch(server) as daemon:
            daemon.core._store.put("load_options", "chat", stored)
        async with watch(server) as daemon:
            await daemon.reaches("healthy")
            assert daemon.core._store.get("load_options", "chat")["models"] == listed
