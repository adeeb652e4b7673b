"""`init` for a server on a container's published port."""

from pathlib import Path

import pytest

from probed.config.loader import load
from probed.setup.discover import examine, starter
from probed.setup.discover.candidates import with_containers
from tests.support.fake_docker import ID, FakeDocker
from tests.support.fake_servers import FakeLlama


async def discovered(image, process, labels=()):
    async with FakeLlama() as server, FakeDocker() as docker:
        number = int(server.url.rpartition(":")[2])
        ports = [{"IP": "0.0.0.0", "PublicPort": number, "PrivatePort": 8080, "Type": "tcp"}]
        entry = {"Id": ID, "Names": ["/llm"], "State": "running", "Image": image, "Ports": ports}
        docker.listed, docker.processes = [entry | {"Labels": dict(labels)}], [process]
        ports, _ = await with_containers([], [Path(docker.socket)])
        return await examine(ports), server.url, docker.socket


def written(tmp_path, discovery):
    (tmp_path / "config.yaml").write_text(starter.config_text(discovery.found))
    (target,) = load(tmp_path / "config.yaml").targets.values()
    return target


@pytest.mark.parametrize(
    ("image", "process"), [("mine", "/app/llama-server --port 8080"), ("ggml/llama.cpp", "serve")]
)
async def test_it_is_found_by_its_process_or_image(tmp_path, image, process):
    discovery, url, socket = await discovered(image, process)
    target = written(tmp_path, discovery)
    assert (target.name, target.url, target.unit) == ("llm", url, None)
    assert (target.container, target.container_socket) == ("llm", socket)


async def test_a_quadlet_gets_its_unit_and_no_socket(tmp_path):
    discovery, *_ = await discovered("x", "llama-server", {"PODMAN_SYSTEMD_UNIT": "quad.service"})
    target = written(tmp_path, discovery)
    assert (target.unit, target.container, target.container_socket) == ("quad.service", None, None)


async def test_another_container_is_not_contacted():
    discovery, url, _ = await discovered("postgres", "postgres")
    assert (discovery.found, discovery.not_contacted) == ((), (int(url.rpartition(":")[2]),))


async def test_an_engine_that_cannot_be_asked_is_reported(tmp_path):
    _, (unread,) = await with_containers([], [tmp_path / "none"])
    assert "there is no socket" in unread.why
