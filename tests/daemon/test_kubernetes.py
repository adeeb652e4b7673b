"""The manifest in docs/fleets.md, under the kubelet's rules for startup and liveness probes."""

import asyncio
import re
import time
from contextlib import asynccontextmanager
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
        url, failures = self.urls[probe["httpGet"]["port"]] + probe["httpGet"]["path"], 0
        timeout = aiohttp.ClientTimeout(probe.get("timeoutSeconds", 1))
        await asyncio.sleep(probe.get("initialDelaySeconds", 0))
        while True:
            began = time.monotonic()
            try:
                async with aiohttp.request("GET", url, timeout=timeout) as response:
                    passed = 200 <= response.status < 400
            except (aiohttp.ClientError, TimeoutError):
                passed = False
            failures = 0 if passed else failures + 1
            if (passed and once) or failures >= probe.get("failureThreshold", 3):
                return passed
            await asyncio.sleep(began + probe.get("periodSeconds", 10) - time.monotonic())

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
    startup = MODEL["startupProbe"] | {"httpGet": MODEL["livenessProbe"]["httpGet"]}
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
