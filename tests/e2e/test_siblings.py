"""Instances of one template, which take turns on a port or serve side by side."""

import json

import pytest

from tests.support.box import QUICK, Probed
from tests.support.ports import free_port
from tests.support.small_units import PROGRAM, url, wait_answering
from tests.support.waiting import wait_for

# An instance loads until /share/NAME.port names its port.
TEMPLATE = f"""
    [Service]
    ExecStart=sh -c 'echo >>/share/%i.starts; until test -s /share/%i.port; do sleep 0.1; done; \
        exec {PROGRAM} $$(cat /share/%i.port)'
"""


def serve(box, name, port):
    (box.share / f"{name}.port").write_text(str(port))
    box.systemctl("start", f"llm@{name}")
    wait_answering(port)


def kill(box, name):
    box.run("kill", box.show(f"llm@{name}", "MainPID"))


def starts(box):
    return {file.stem: len(file.read_text()) for file in box.share.glob("*.starts")}


def held(probed):
    wait_for(lambda: "llm@b" in str(probed.status("chat")["hold_reason"]), what="a hold")


@pytest.fixture
def port(box):
    box.add_unit("llm@.service", TEMPLATE, start=False)
    serve(box, "a", port := free_port())
    return port


def installed(box, port, **settings):
    """With the rights that `install` gives."""
    probed = Probed(box)
    chat = {"url": url(port), "unit": "llm@a", **QUICK, **settings}
    config = {"listen": f"127.0.0.1:{probed.port}", "targets": {"chat": chat}}
    box.install_command()
    box.write("/etc/probed/config.yaml", json.dumps(config))
    box.run("probed", "install")
    probed.wait_state("chat", "healthy")
    return probed


@pytest.mark.parametrize("unit", ["llm@a", "auto"])
def test_the_instance_that_takes_the_port_is_awaited_followed_and_cured(box, port, unit):
    probed = installed(box, port, unit=unit)
    box.systemctl("start", "llm@b")
    kill(box, "a")
    held(probed)
    serve(box, "b", port)
    probed.wait_state("chat", "healthy", restarts=0)

    probed.systemctl("stop")
    kill(box, "b")
    probed.systemctl("start")
    probed.wait_state("chat", "healthy", restarts=1)
    assert starts(box) == {"a": 1, "b": 2}


def test_an_instance_on_another_port_is_neither_awaited_nor_followed(box, port):
    probed = installed(box, port)
    serve(box, "b", free_port())
    kill(box, "a")
    probed.wait_state("chat", "healthy", restarts=1, timeout=30)
    assert starts(box) == {"a": 2, "b": 1}


def test_an_instance_that_never_listens_is_awaited_only_for_grace(box, port):
    box.add_unit(
        "llm@b.service.d/x.conf", "[Service]\nRuntimeMaxSec=3\nRestart=always", start=False
    )
    probed = installed(box, port, grace="6s")
    box.systemctl("start", "llm@b")
    kill(box, "a")
    held(probed)
    probed.wait_state("chat", "healthy", restarts=1, timeout=30)
    assert starts(box)["a"] == 2
