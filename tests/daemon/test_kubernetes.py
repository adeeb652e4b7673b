"""The manifest in docs/fleets.md, under the kubelet's rules for startup and liveness probes."""

import asyncio
import re
import socket
import subprocess
import time
from contextlib import asynccontextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama

pytestmark = pytest.mark.virtual_time

PAGE = (Path(__file__).parents[2] / "docs/fleets.md").read_text().partition("## Kubernetes")[2]
CONFIG, POD = map(yaml.safe_load, re.findall(r"(?s)```yaml\n(.*?)```", PAGE))
MODEL = POD["containers"][0]
LOAD_S = 480


@cache
def command_passes(command, status):
    """Run a probe's command for real, once for each status, as virtual time cannot wait for it."""

    class Answer(BaseHTTPRequestHandler):
        def do_GET(self):
            if status:
                self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Answer) as server:
        server.timeout = 30
        words = [word.replace(":9741", f":{server.server_port}") for word in command]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
            server.handle_request()
    return process.returncode == 0


class Kubelet:
    """Liveness waits for one success of the startup probe. Either kills at its threshold."""

    def __init__(self, server, daemon, container, listens):
        self.kills, self.server, self.container, self.listens = 0, server, container, listens
        self.urls = {
            int(CONFIG["listen"].rpartition(":")[2]): daemon.url,
            int(CONFIG["targets"]["chat"]["url"].rpartition(":")[2]): server.url,
        }
        self.loading = None

    async def run(self):
        while True:
            if await self.probe(self.container["startupProbe"], once=True):
                await self.probe(self.container["livenessProbe"], once=False)
            self.kills += 1
            await self.restart()

    async def probe(self, probe, *, once):
        failures = 0
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        while True:
            began = time.monotonic()
            passed = await self.passes(probe)
            failures = 0 if passed else failures + 1
            if (passed and once) or failures >= probe.get("failureThreshold", 3):
                return passed
            await asyncio.sleep(began + probe.get("periodSeconds", 10) - time.monotonic())

    async def passes(self, probe):
        if get := probe.get("httpGet"):
            return (
                200
                <= await self.ask(get["port"], get["path"], probe.get("timeoutSeconds", 1))
                < 400
            )
        command = tuple(probe["exec"]["command"])
        wait_s, port, path = re.search(r"-m (\d+).*:(\d+)(/[\w/]+)", command[-1]).groups()
        assert int(wait_s) < probe.get("timeoutSeconds", 1)
        return command_passes(command, await self.ask(int(port), path, int(wait_s)))

    async def ask(self, port, path, wait_s):
        """The status, or 0 for no answer."""
        timeout = aiohttp.ClientTimeout(wait_s)
        try:
            async with aiohttp.request("GET", self.urls[port] + path, timeout=timeout) as response:
                return response.status
        except (aiohttp.ClientError, TimeoutError):
            return 0

    async def restart(self):
        await self.server.stop()
        self.server.heal()
        self.server.loading = True
        self.stop_loading()
        self.loading = asyncio.create_task(self.load())

    async def load(self):
        if not self.listens:  # as vLLM; llama-server answers 503 meanwhile
            await asyncio.sleep(LOAD_S)
        await self.server.start()
        await asyncio.sleep(LOAD_S * self.listens)
        self.server.loading = False

    def stop_loading(self):
        if self.loading:
            self.loading.cancel()

    async def watch(self, seconds):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self.run(), seconds)


@asynccontextmanager
async def pod(folder, container=MODEL, listens=True):
    async with (
        FakeLlama() as server,
        probed(folder, {"defaults": {}}, chat={"url": server.url}) as daemon,
    ):
        await daemon.reaches("healthy")
        kubelet = Kubelet(server, daemon, container, listens)
        try:
            yield kubelet, daemon
        finally:
            kubelet.stop_loading()


@pytest.mark.parametrize("listens", [True, False])
async def test_a_long_load_after_a_crash_is_not_killed(tmp_path, listens):
    async with pod(tmp_path, listens=listens) as (kubelet, daemon):
        for _ in range(3):
            await kubelet.restart()
            await kubelet.watch(LOAD_S + 200)
            assert (kubelet.kills, daemon.status().state) == (0, "healthy")


async def test_a_startup_probe_that_asks_probed_would_kill_it(tmp_path):
    startup = MODEL["startupProbe"] | {"httpGet": {"port": 9741, "path": "/health/chat"}}
    async with pod(tmp_path, MODEL | {"startupProbe": startup}) as (kubelet, _):
        await kubelet.restart()
        await kubelet.watch(LOAD_S)
        assert kubelet.kills == 1


@pytest.mark.parametrize(("fault", "value"), [("text", "G" * 64), ("hang", True), ("frozen", True)])
async def test_garbage_and_a_hang_are_killed_once(tmp_path, fault, value):
    async with pod(tmp_path) as (kubelet, daemon):
        asyncio.get_running_loop().call_later(15, setattr, kubelet.server, fault, value)
        await kubelet.watch(LOAD_S + 800)
        assert (kubelet.kills, daemon.status().state) == (1, "healthy")


@pytest.mark.parametrize("silent", [False, True], ids=["gone", "silent"])
async def test_without_probed_a_sound_model_stays_ready_and_alive(tmp_path, silent):
    async with pod(tmp_path) as (kubelet, _):
        with socket.socket() as absent:
            absent.bind(("127.0.0.1", 0))
            if silent:
                absent.listen()
            kubelet.urls[9741] = f"http://127.0.0.1:{absent.getsockname()[1]}"
            await kubelet.watch(300)
            assert await kubelet.passes(MODEL["readinessProbe"])
        assert kubelet.kills == 0


async def test_a_broken_model_is_unready(tmp_path):
    async with pod(tmp_path) as (kubelet, _):
        assert await kubelet.passes(MODEL["readinessProbe"])
        kubelet.server.text = "G" * 64
        await asyncio.sleep(60)
        assert not await kubelet.passes(MODEL["readinessProbe"])


def test_probeds_container_outlives_probed_and_ends_when_told(tmp_path):
    """A container that has ended, or that fails a probe, makes its pod unready."""
    sidecar = POD["containers"][1]
    assert not [key for key in sidecar if key.endswith("Probe")]
    for name, script in {"probed": "echo ran; exit 1", "sleep": "exec /bin/sleep 0.01"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/bin:/usr/bin"}
    with subprocess.Popen(sidecar["command"], env=env, stdout=subprocess.PIPE) as container:
        runs = [container.stdout.readline() for _ in range(3)]
        container.terminate()
        container.wait(30)
    assert runs == [b"ran\n"] * 3
