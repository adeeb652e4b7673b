"""Knowing more never shortens probed's patience. The daemon runs at its default timings."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from probed.model.traffic import Report
from tests.support.fake_servers import FakeLlama, FakeMinimal, FakeOllama
from tests.support.proxy import by_prompt, proxied
from tests.support.waiting import until

pytestmark = pytest.mark.virtual_time

HELLO, ERROR = "Hello there!", (500, "out of memory")
STORY = [f" word{n * 7919 % 1000}" if n % 6 else "." for n in range(1, 30)]


@pytest.fixture
def behind(tmp_path, unit):
    @asynccontextmanager
    async def behind(server, **settings):
        unit.on_restart = server.heal
        chat = {"url": server.url, "unit": unit.name, **settings}
        async with proxied(tmp_path, chat=chat) as (daemon, user):
            user.path, user.model = server.chat_path, server.model.name
            await daemon.reaches("healthy")
            yield daemon, user

    return behind


@asynccontextmanager
async def every(seconds, act):
    async def repeat():
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(act())
                await asyncio.sleep(seconds)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
async def test_brief_errors_that_users_meet_never_add_up(behind, unit, kind):
    async with kind() as server, behind(server) as (daemon, user):
        await asyncio.sleep(10)  # so that each falls between two scheduled probes
        for _ in range(7):
            began, server.error = time.monotonic(), ERROR
            asking = [asyncio.create_task(user.ask()) for _ in range(3)]
            await asyncio.sleep(4)
            server.error = None
            await asyncio.wait(asking)
            assert time.monotonic() < began + 7  # whoever waited is soon let go
            await asyncio.sleep(began + 30 - time.monotonic())
        assert daemon.status().tally.probes["server_error"] >= 5
        assert unit.restarts == 0


@pytest.mark.parametrize(
    ("fault", "least_s", "most_s"), [({"error": ERROR}, 9.5, 13), ({"text": "G" * 30}, 0, 3)]
)
async def test_however_often_probes_come_only_garbage_is_confirmed_sooner(
    watch, server, unit, fault, least_s, most_s
):
    async def probe():
        daemon.core.probe("chat")

    async with watch(server) as daemon:
        await daemon.reaches("healthy")
        for name, value in fault.items():
            setattr(server, name, value)
        began = time.monotonic()
        async with every(0.3, probe):
            await until(lambda: unit.restarts)
    assert least_s <= time.monotonic() - began <= most_s


async def test_a_flaky_server_is_still_found_among_extra_probes(watch, server, unit):
    async def report():
        daemon.core.report("chat", Report(error="HTTP 500"))

    async with watch(server) as daemon:
        await daemon.reaches("healthy")
        server.error = lambda _: ERROR if daemon.probe_count() % 2 else None
        async with every(7, report):
            await until(lambda: unit.restarts, timeout=600)
        assert "of the last" in (await daemon.incidents())[0].reason


@pytest.mark.parametrize("quiet", [{"hang": True}, {"stall_after": 1}], ids=["not begun", "begun"])
async def test_a_quiet_stream_gets_as_long_as_any_connected_user(behind, unit, systemd, quiet):
    systemd.flows = lambda: None
    limits = {"timeout": 10, "turn_wait": 20, "busy_limit": 120}
    async with FakeMinimal() as server, behind(server, **limits) as (daemon, user):
        for name, value in quiet.items():
            setattr(server, name, value)
        stream = asyncio.create_task(user.ask(stream=True))
        await asyncio.sleep(140)
        assert (daemon.status().state, unit.restarts) == ("busy", 0)
        await until(lambda: unit.restarts, timeout=90)
        stream.cancel()


@pytest.mark.parametrize("kind", [FakeLlama, FakeOllama])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_drill_finds_its_gap_among_overlapping_requests(behind, unit, kind, stream):
    answers = []

    async def ask():
        answers.append(await user.ask(stream=stream))

    async with kind() as server, behind(server) as (daemon, user):
        server.text, server.drip_s, unit.restart_s = by_prompt(STORY, HELLO), 0.2, 1
        unit.on_restart = lambda: None
        async with every(2, ask):
            await asyncio.sleep(10)
            status = daemon.core.begin_drill("chat", dry_run=False)
            while status.running:
                await asyncio.sleep(1)
                status = daemon.core.drill("chat", call_off=False)
            await asyncio.sleep(15)
        assert (status.passed, unit.restarts) == (True, 1)
        assert status.steps[0].took_s < 15
        assert {(each.status, each.text) for each in answers} == {(200, "".join(STORY))}
