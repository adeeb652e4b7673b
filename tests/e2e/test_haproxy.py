"""The example's HAProxy config, in front of two replicas that a real daemon each watches."""

import asyncio
import shutil
import socket
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import pytest

from tests.support.daemon import QUICK, Restarter, Running, probed
from tests.support.fake_servers import FakeLlama
from tests.support.ports import free_port
from tests.support.waiting import require

EXAMPLE = Path(__file__).parents[2] / "docs/examples/haproxy.cfg"
DEADLINE_S = 60


@dataclass
class Replica:
    server: FakeLlama
    daemon: Running
    restarter: Restarter
    running: AsyncExitStack  # closing it stops the daemon


@dataclass
class Pool:
    url: str
    session: aiohttp.ClientSession
    replicas: list[Replica]

    async def answers(self):
        """How many of ten requests each replica took, by the name of its model."""
        taken = Counter()
        for _ in range(10):
            async with self.session.get(f"{self.url}/v1/models") as response:
                response.raise_for_status()
                taken[(await response.json())["data"][0]["id"]] += 1
        return taken

    async def settles_on(self, *names):
        async with asyncio.timeout(DEADLINE_S):
            while True:
                try:
                    if set(await self.answers()) == set(names):
                        return
                except aiohttp.ClientError:  # HAProxy is starting
                    pass
                await asyncio.sleep(0.05)


@contextmanager
def haproxy(folder, port, replicas, edits):
    edits = {"bind :8000": f"bind 127.0.0.1:{port}", "inter 2s": "inter 50ms", **edits}
    verdicts = free_port()
    edits |= {"port 9740": f"port {verdicts}", ":9740": f":{verdicts}"}
    for number, replica in enumerate(replicas, 1):
        server, daemon = urlsplit(replica.server.url), urlsplit(replica.daemon.url)
        edits[f"192.0.2.{number}:8080"] = server.netloc
        edits[f"192.0.2.{number}:9741"] = f"127.0.0.1:{daemon.port}"
    config = EXAMPLE.read_text()
    for old, new in edits.items():
        assert old in config
        config = config.replace(old, new)
    (folder / "haproxy.cfg").write_text(config)
    program = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    require(program, "needs haproxy")
    subprocess.run([program, "-c", "-f", folder / "haproxy.cfg"], check=True)
    with subprocess.Popen([program, "-db", "-f", folder / "haproxy.cfg"]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
async def pool(tmp_path, request):
    async with AsyncExitStack() as stack:
        enter, replicas = stack.enter_async_context, []
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            server = await enter(FakeLlama(name))
            restarter = await enter(Restarter(server.heal))
            top = {"listen": "0.0.0.0:0", "defaults": QUICK | {"timeout": 1}}
            chat = {"url": server.url, **restarter.config}
            running = await enter(AsyncExitStack())
            daemon = await running.enter_async_context(probed(tmp_path / name, top, chat=chat))
            await daemon.reaches("healthy")
            replicas.append(Replica(server, daemon, restarter, running))
        port = free_port()
        stack.enter_context(haproxy(tmp_path, port, replicas, getattr(request, "param", {})))
        pool = Pool(f"http://127.0.0.1:{port}", await enter(aiohttp.ClientSession()), replicas)
        await pool.settles_on("one", "two")
        yield pool


@pytest.mark.parametrize(
    "pool", [{}, {"GET /health": "OPTIONS /health"}], ids=["GET", "OPTIONS"], indirect=True
)
async def test_a_replica_that_emits_garbage_leaves_and_returns_once_cured(pool):
    bad = pool.replicas[0]
    await bad.daemon.core.pause("chat", 3600)  # so that the fault lasts until it has been seen
    bad.server.text = "G" * 32
    await bad.daemon.reaches("unhealthy")
    await pool.settles_on("two")
    await bad.daemon.core.resume("chat")
    await pool.settles_on("one", "two")
    assert bad.restarter.count == 1
    assert bad.daemon.status().last_probe.cause is None


@pytest.mark.parametrize("state", ["busy", "asleep"])
async def test_a_busy_or_sleeping_replica_stays(pool, state):
    """The other replica breaks later, so once it is out HAProxy has had time to drop this one."""
    quiet, bad = pool.replicas
    if state == "busy":
        quiet.server.busy = "moving"
    else:
        quiet.server.model.state = "sleeping"
        quiet.server.touch = lambda model: None  # a probe already under way must not wake it
    await quiet.daemon.reaches(state)
    await bad.daemon.core.pause("chat", 3600)
    bad.server.text = "G" * 32
    await pool.settles_on("one")
    assert await pool.answers() == {"one": 10}
    assert (quiet.daemon.status().state, quiet.restarter.count) == (state, 0)


@pytest.mark.parametrize("silent", [False, True], ids=["gone", "silent"])
@pytest.mark.parametrize("pool", [{"timeout server 3s": "timeout server 1s"}], indirect=True)
async def test_a_replica_without_probed_returns_and_stays_while_a_broken_one_leaves(pool, silent):
    alone, bad = pool.replicas
    for replica in pool.replicas:
        await replica.daemon.core.pause("chat", 3600)
    alone.server.text = "G" * 32
    await pool.settles_on("two")
    await alone.running.aclose()
    with socket.create_server(("127.0.0.1", urlsplit(alone.daemon.url).port * silent)):
        await pool.settles_on("one", "two")
        bad.server.text = "G" * 32
        await pool.settles_on("one")
        assert await pool.answers() == {"one": 10}


async def test_with_no_probed_at_all_only_a_dead_server_leaves(pool):
    for replica in pool.replicas:
        await replica.running.aclose()
    await pool.replicas[0].server.stop()
    await pool.settles_on("two")
    assert await pool.answers() == {"two": 10}
