"""A real leak under a real cgroup limit, in Podman."""

from pathlib import Path

import pytest

from tests.support.podman import Podman
from tests.support.ports import free_port
from tests.support.process import Process, eventually
from tests.support.small_units import url, wait_answering

SERVER = Path(__file__).resolve().parents[1] / "support/small_server.py"


@pytest.fixture
def podman():
    with Podman() as podman:
        yield podman


def watching(folder, podman, fault):
    port, shared = free_port(), [p for p in ("/usr", "/lib", "/lib64") if Path(p).exists()]
    options = [f"--volume={path}:{path}:ro" for path in (*shared, SERVER)]
    options += ["--memory=200m", "--memory-swap=200m", f"--env={fault}=3000000"]
    podman.run("llm", "/usr/bin/python3", "-I", SERVER, port, options=options)
    wait_answering(port)
    target = {"url": url(port), "container": "llm", "container_socket": podman.socket}
    return Process(folder, chat=target | {"interval": 0.3})


async def test_a_leak_is_recycled_before_the_kernel_kills_it(tmp_path, podman):
    async with watching(tmp_path, podman, "LEAK_BYTES") as daemon:
        await eventually(daemon.outcomes, lambda outcomes: "cured" in outcomes)
        first = (await daemon.get("/incidents"))["incidents"][-1]
        incident = await daemon.get(f"/incidents/{first['id']}")
    assert incident["reason"].startswith("its memory has grown steadily")
    state = incident["evidence"]["unit"]
    assert (state["Status"], state.get("OOMKilled", False)) == ("running", False)


async def test_a_file_cache_that_fills_the_limit_is_no_leak(tmp_path, podman):
    def written():
        return int(podman("exec", "llm", "/usr/bin/stat", "--format=%s", "/cache"))

    async with watching(tmp_path, podman, "CACHE_BYTES") as daemon:
        await daemon.reaches("healthy")

        async def look():
            return (await daemon.get("/status/chat"))["warnings"], written()

        warnings, _ = await eventually(look, lambda seen: seen[0] or seen[1] > 2e8)
        assert (warnings, await daemon.outcomes()) == ([], [])
