"""The daemon among other boxes, at its default timings."""

import asyncio
import socket
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import pairwise

import aiohttp
import pytest

from probed.model.status import State
from probed.peers import asking
from tests.support.boxes import status_of
from tests.support.daemon import probed, write_config
from tests.support.fake_servers import HttpServer, Response
from tests.support.fake_servers.http import HANG
from tests.support.ports import free_port
from tests.unit.web.fake_backend import broken, healthy

pytestmark = pytest.mark.virtual_time


def answers(*targets, **options):
    return lambda _: Response(status_of(*targets or [healthy("chat")], **options))


@pytest.fixture
def among(tmp_path, server):
    """The daemon, with a peer for each name. A peer's `/status` is the route that is given."""

    @asynccontextmanager
    async def among(top=None, **routes):
        async with AsyncExitStack() as stack:
            others = HttpServer({f"/{name}/status": route for name, route in routes.items()})
            await stack.enter_async_context(others)
            config = {"defaults": {}, "peers": [f"{others.url}/{name}" for name in routes]}
            running = probed(tmp_path, config | (top or {}), chat={"url": server.url})
            daemon = await stack.enter_async_context(running)
            await daemon.reaches("healthy")
            yield daemon, others

    return among


async def get(daemon, path, **headers):
    url = daemon.url + path
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
        return await response.json()


async def states(daemon, path="/peers"):
    rows = (await get(daemon, path))["rows"]
    return {row["url"] and row["url"].rpartition("/")[2]: row["state"] for row in rows}


async def test_peers_are_asked_only_while_somebody_looks_and_once_for_all(among):
    async with among(a=answers(broken("chat")), b=HANG) as (daemon, others):
        await asyncio.sleep(300)
        status = await get(daemon, "/status")
        assert (status["host"], status["peers"], others.requests) == (socket.gethostname(), 2, [])
        quick = await asyncio.gather(*(states(daemon, "/peers?wait=0") for _ in range(9)))
        assert quick == [{"a": "unhealthy", "b": "asking", None: "healthy"}] * 9
        assert len(others.requests) == 2
        assert list((await states(daemon)).values()) == ["unhealthy", "no_answer", "healthy"]
        assert (await get(daemon, "/status"))["ok"]
        assert (await get(daemon, "/health"))["ok"]
        await asyncio.sleep(300)
        assert len(others.requests) == 2


async def test_an_old_good_answer_is_not_shown(among):
    async with among(a=answers()) as (daemon, others):
        assert (await get(daemon, "/peers"))["ok"]
        others.routes["/a/status"] = HANG
        await asyncio.sleep(60)
        assert (await states(daemon, "/peers?wait=0"))["a"] == "asking"


async def test_no_credential_is_sent_and_no_redirect_followed(among, tmp_path, hook, monkeypatch):
    monkeypatch.setenv("http_proxy", hook.url)
    moved = Response("", 302, {"Location": hook.url, "Set-Cookie": "a=b"})
    private = answers(broken("chat", "PRIVATE"), trusted=True)
    async with among(moved=moved, private=private) as (daemon, others):
        token = (tmp_path / "state/token").read_text().strip()
        for _ in range(2):
            shown = str(await get(daemon, "/peers", Authorization=f"Bearer {token}", Cookie="c=d"))
            await asyncio.sleep(5)
    assert "follows no redirect" in shown
    assert "PRIVATE" not in shown
    assert not hook.requests
    sent = {name for request in others.requests for name in request.headers}
    assert sent <= {"host", "user-agent", "accept", "accept-encoding", "connection"}


async def test_what_is_no_status_is_a_row_that_says_so(among):
    bodies = {"html": "<html>", "huge": " " * (3 << 20), "deep": "[" * 100_000, "list": [1]}
    async with among(**{name: Response(body) for name, body in bodies.items()}) as (daemon, _):
        assert await states(daemon) == dict.fromkeys(bodies, "unreadable") | {None: "healthy"}


@pytest.mark.parametrize(("health", "state"), [(200, "healthy"), (503, "stalled")])
async def test_an_older_release_goes_by_its_address_and_its_health(among, health, state):
    def first_release(_):
        kept = {key: status_of()[key] for key in ("schema", "ok", "time", "problems")}
        return Response(kept | {"version": "0.1.0", "targets": {"chat": {"state": "healthy"}}})

    async with among(old=first_release) as (daemon, others):
        others.routes["/old/health"] = Response({}, health)
        row = next(row for row in (await get(daemon, "/peers"))["rows"] if row["url"])
        assert (row["host"], row["state"]) == (f"127.0.0.1:{others.port}/old", state)


async def test_a_box_in_its_own_list_shows_once(among, monkeypatch):
    port, resolve = free_port(), socket.getaddrinfo
    monkeypatch.setattr("socket.gethostname", lambda: "gpu1")
    monkeypatch.setattr(  # as Debian's /etc/hosts does
        "socket.getaddrinfo",
        lambda host, *more, **options: resolve(
            "127.0.1.1" if host.startswith("gpu") else host, *more, **options
        ),
    )
    own = [f"{host}:{port}" for host in ("127.0.0.1", "gpu1", "gpu1.example.org", "gpu2")]
    async with among({"listen": port, "peers": own}) as (daemon, _):
        rows = (await get(daemon, "/peers"))["rows"]
    assert [row["host"] for row in rows] == [f"gpu2:{port}", "gpu1"]


async def test_a_reload_changes_the_peers(among, tmp_path, server):
    async with among(a=answers()) as (daemon, others):
        assert "a" in await states(daemon)
        write_config(tmp_path, {"chat": {"url": server.url}}, peers=[f"{others.url}/b"])
        await daemon.core.reload()
        assert await states(daemon) == {"b": "no_answer", None: "healthy"}


async def test_fifty_peers_of_which_ten_hang_leave_probes_on_time(among):
    routes = {f"p{n}": HANG if n < 10 else answers(host=f"gpu{n}") for n in range(50)}
    async with among(**routes) as (daemon, others):
        probes, until = set(), time.monotonic() + 100
        while time.monotonic() < until:
            shown = await states(daemon, "/peers?wait=0")
            assert list(shown.values()).count("healthy") == 41
            assert others.in_flight <= 10
            probes.add(daemon.status().last_probe.at)
            await asyncio.sleep(8)
    assert list(shown.values()).count("no_answer") == 10
    gaps = [after - before for before, after in pairwise(sorted(probes))]
    assert gaps == pytest.approx([30, 30, 30], abs=0.01)


async def test_large_answers_take_turns_and_leave_the_loop_time(monkeypatch):
    parsed_at, cpu = [], iter(range(100))
    monkeypatch.setattr("time.thread_time", lambda: next(cpu))  # each takes a second
    monkeypatch.setattr(asking, "_parse", lambda *_: parsed_at.append(time.monotonic()))
    peers, large = asking.Peers(), b" " * (asking.LARGE_BYTES + 1)
    await asyncio.gather(*map(peers.read, [large, large, large, b"small"]))
    assert [round(at - parsed_at[0]) for at in parsed_at] == [0, 0, 3, 6]


@pytest.mark.virtual_time(False)
async def test_a_silent_name_server_takes_none_of_the_probes_threads(monkeypatch):
    answered, begun = threading.Event(), []

    def look_up(host, *_, **__):
        begun.append(threading.current_thread().name)
        answered.wait(30)
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr("socket.getaddrinfo", look_up)
    peers = asking.Peers()
    peers.configure(f"http://gpu{n}.invalid:9741" for n in range(50))
    try:
        await peers.boxes(wait=False)
        assert await asyncio.to_thread(lambda: set(begun)) == {"look-up"}
    finally:
        answered.set()
        await peers.close()


async def test_one_outage_has_one_since_through_restarts_of_both(watch, server, unit):
    async with watch(server) as daemon:
        daemon.patience_s = 7200
        well = (await daemon.reaches("healthy")).since
        await asyncio.sleep(100)
        assert daemon.status().since == pytest.approx(well, abs=0.1)
        unit.on_restart = lambda: None
        server.text = "@" * 32
        began = (await daemon.reaches("suspect")).since
        assert began > well + 99
        await daemon.shows(lambda status: status.restarts == 2)
        assert (await daemon.reaches("unhealthy")).since == pytest.approx(began, abs=0.1)
    async with watch(server) as daemon:
        daemon.patience_s = 7200
        status = await daemon.shows(lambda status: status.state is not State.STARTING)
        assert status.since == pytest.approx(began, abs=0.1)
    await asyncio.sleep(3600)  # too long to say that it went on
    async with watch(server) as daemon:
        daemon.patience_s = 7200
        status = await daemon.shows(lambda status: status.state is not State.STARTING)
        assert status.since > began + 3600
        server.heal()
        assert (await daemon.reaches("healthy")).since > status.since
