"""The whole daemon, watching a server in real Podman."""

import asyncio
import signal

import pytest

from tests.support.podman import Podman
from tests.support.process import Process, eventually
from tests.support.rig import http


@pytest.fixture(scope="module")
def shared_podman():
    with Podman() as podman:
        yield podman


@pytest.fixture
def podman(shared_podman):
    yield shared_podman
    shared_podman.clear()


def watching(folder, podman, url, **settings):
    target = {"url": url, "container": "llm", "container_socket": podman.socket}
    return Process(folder, chat=target | {"interval": 0.2, "retry_interval": 0.1} | settings)


async def cured(daemon):
    """The one incident."""
    await eventually(daemon.outcomes, lambda outcomes: outcomes == ["cured"])
    (incident,) = (await daemon.get("/incidents"))["incidents"]
    return await daemon.get(f"/incidents/{incident['id']}")


async def test_garbage_is_cured_and_the_incident_has_the_log(tmp_path, podman):
    url = podman.server("llm")
    async with watching(tmp_path, podman, url) as daemon:
        await daemon.reaches("healthy")
        http(f"{url}/break", {})
        evidence = (await cured(daemon))["evidence"]
    assert "loading the model" in evidence["journal"][0]


async def test_a_crash_is_restarted(tmp_path, podman):
    async with watching(tmp_path, podman, podman.server("llm")) as daemon:
        await daemon.reaches("healthy")
        podman.crash("llm")
        await cured(daemon)
        await daemon.reaches("healthy")


@pytest.mark.parametrize(
    ("verb", "state", "undo"), [("stop", "exited", "start"), ("pause", "paused", "unpause")]
)
async def test_a_stop_or_pause_is_left_alone(tmp_path, podman, verb, state, undo):
    async with watching(tmp_path, podman, podman.server("llm"), timeout=2) as daemon:
        await daemon.reaches("healthy")
        podman(verb, "llm")
        await daemon.reaches("stopped")
        await asyncio.sleep(2)  # many times what a restart would wait for
        assert podman.inspect("llm", "State.Status") == state
        podman(undo, "llm")
        await daemon.reaches("healthy")
        assert await daemon.outcomes() == []


async def test_a_restart_between_two_probes_gets_grace(tmp_path, podman):
    url = podman.server("llm", delay_s=3)
    async with watching(tmp_path, podman, url) as daemon:
        await daemon.reaches("healthy")
        daemon.signal(signal.SIGSTOP)  # so that it sees nothing of the restart itself
        podman("restart", "llm")
        daemon.signal(signal.SIGCONT)
        await daemon.reaches("starting")
        await daemon.reaches("healthy")
        assert await daemon.outcomes() == []
