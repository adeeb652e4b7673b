"""`init`, `install` and `doctor` with real Podman."""

import asyncio
import json
from pathlib import Path

import pytest

from probed.setup.discover import examine, starter
from probed.setup.discover.candidates import open_ports, with_containers
from tests.support.box import QUICK, Probed
from tests.support.own_network import lone_box, own_network
from tests.support.podman import Podman, answering
from tests.support.rig import http

SOCKET = "/share/engine/api.sock"
DROP_IN = "/etc/systemd/system/probed.service.d/10-install.conf"


@pytest.fixture
def box():
    with lone_box() as box:
        yield box


@pytest.fixture
def podman(box):
    """With the permissions of /run/podman/podman.sock."""
    (box.share / "engine").mkdir(mode=0o700)
    with Podman(box.share / "engine/api.sock") as podman:
        Path(podman.socket).chmod(0o660)
        yield podman


def install(box, **target):
    config = {"defaults": QUICK, "targets": {"chat": target}}
    box.write("/etc/probed/config.yaml", json.dumps(config))
    return box.run("probed", "install").stdout


def doctor(box):
    return box.run("probed", "doctor", check=False).stdout


def test_init_finds_a_server_on_the_hosts_network():
    with own_network(), Podman() as podman:
        podman(*podman.server_args("llm", 8000, ["--detach"]))
        url = answering(8000)
        ports, _ = asyncio.run(with_containers(open_ports(), [Path(podman.socket)]))
        (target,) = starter.targets(asyncio.run(examine(ports)).found).values()
    assert (target.url, target.unit, target.container) == (url, None, "llm")
    assert target.container_socket == podman.socket


def test_the_sandboxed_service_may_restart_a_container(box, podman):
    url = podman.server("llm")
    assert "equals root" in install(box, url=url, container="llm", container_socket=SOCKET)
    assert "container llm is running" in doctor(box)
    outside_the_service = box.run("probed", "doctor", user="probed", check=False).stdout
    assert f"no permission to use {SOCKET}" in outside_the_service

    probed = Probed(box)
    probed.url = "http://127.0.0.1:9741"
    probed.wait_state("chat", "healthy")
    started = podman.inspect("llm", "State.StartedAt")
    http(f"{url}/break", {})
    probed.wait_state("chat", "restarting")
    probed.wait_state("chat", "healthy")
    assert podman.inspect("llm", "State.StartedAt") != started


def test_a_unit_that_wraps_a_container_gets_the_socket_only_on_request(box, podman):
    podman("create", *podman.server_args("llm", 8000)[1:])
    box.add_unit("llm.service", f"[Service]\nExecStart=podman --url unix://{SOCKET} start -a llm\n")
    target = {"url": answering(8000), "unit": "llm"}

    for said in (install(box, **target), doctor(box)):
        assert "llm.service wraps a container" in said
        assert "set `container` or `container_socket`" in " ".join(said.split())
    assert SOCKET not in box.path(DROP_IN).read_text()

    install(box, **target, container_socket=SOCKET)
    assert "llm.service wraps container llm" in doctor(box)
