"""The whole daemon, watching a server in real Podman."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from probed.control.engine import Engine
from tests.support.box import QUICK
from tests.support.podman import Podman, answering
from tests.support.ports import free_port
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


async def test_a_unit_that_wraps_a_container_gets_its_cpu_time(box):
    port, socket = free_port(), "/share/api.sock"
    with Podman(box.share / "api.sock") as podman:
        Path(podman.socket).chmod(0o660)
        podman("create", *podman.server_args("llm", port)[1:])
        client = f"podman --url unix://{socket}"
        service = f"[Service]\nExecStart={client} start -a llm\nExecStop={client} stop llm\n"
        box.add_unit("llm.service", service)
        target = {"url": answering(port), "unit": "llm.service", "container_socket": socket}
        # The stand-in computes too little to prove the signal, so its silence counts at turn_wait.
        defaults = QUICK | {"timeout": "2s", "turn_wait": "4s"}
        config = {"defaults": defaults, "targets": {"chat": target}}
        probed = box.probed(config, service="SupplementaryGroups=root")
        probed.wait_state("chat", "healthy")
        invocation = box.show("llm.service", "InvocationID")

        os.kill(int(podman("top", "llm", "hpid").split()[-1]), signal.SIGSTOP)
        probed.wait_state("chat", "suspect")
        engine = Engine(podman.socket)
        frozen_at_s = await engine.cpu_s("llm")
        await engine.close()
        probed.wait_state("chat", "healthy")

        (incident,) = probed.get("/incidents")[1]["incidents"]
        token = box.path(f"{probed.state_dir}/token").read_text().strip()
        url = f"{probed.url}/incidents/{incident['id']}"
        evidence = http(url, headers={"Authorization": f"Bearer {token}"})[1]["evidence"]

        os.kill(int(podman("top", "llm", "hpid").split()[-1]), signal.SIGKILL)
        probed.wait_state("chat", "healthy", restarts=2)
        podman("stop", "--time=1", "llm")
        probed.wait_state("chat", "stopped")
        probed.wait_probes("chat", 10)
        assert (probed.status("chat")["state"], probed.status("chat")["restarts"]) == ("stopped", 2)
        probed.systemctl("stop")  # or it would answer the removal of the container
    assert evidence["signals"]["looks"][-1]["cpu_s"] == round(frozen_at_s, 4)
    assert evidence["unit"]["Container"]["Name"] == "llm"
    assert box.show("llm.service", "InvocationID") != invocation
