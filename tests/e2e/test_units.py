"""The files in units/, under real systemd, with the real daemon."""

import re

import pytest

from tests.support.box import QUICK, UNITS
from tests.support.ports import free_port
from tests.support.waiting import wait_for


def idle_config():
    return {"targets": {"nobody": {"url": f"http://127.0.0.1:{free_port()}"}}}


def test_the_units_are_hardened(box):
    for name, most in (("probed.service", 1.7), ("probed-proxy.service", 1.4)):
        unit = f"/opt/checkout/units/{name}"
        report = box.run("systemd-analyze", "security", "--offline=true", unit).stdout
        assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= most


def test_systemd_understands_every_line(box):
    names = ["probed.service", "llama.service", "probed-proxy.socket", "probed-proxy.service"]
    for program in ("probed", "llama-server"):
        box.write(f"/usr/local/bin/{program}", "#!/bin/sh\n", mode=0o755)
    for name in names:
        box.write(f"/etc/systemd/system/{name}", (UNITS / name).read_text())
    assert box.run("systemd-analyze", "verify", "--man=no", *names).stderr == ""


@pytest.mark.parametrize("user", [None, "alice"], ids=["system", "user"])
def test_the_daemon_starts_reloads_and_stops(box, user):
    probed = box.probed(idle_config(), user=user and box.add_user(user))
    assert box.run("stat", "--format=%U", f"{probed.state_dir}/token").stdout.strip() == (
        user or "probed"
    )
    assert probed.get("/health")[0] == 200

    pid = probed.show("MainPID")
    probed.configure({"targets": {"other": idle_config()["targets"]["nobody"]}})
    probed.systemctl("reload")
    wait_for(lambda: list(probed.status()["targets"]) == ["other"])
    wait_for(lambda: probed.show("ActiveState") == "active")
    assert probed.show("MainPID") == pid

    probed.systemctl("stop")
    assert (probed.show("Result"), probed.show("ExecMainStatus")) == ("success", "0")


def test_a_killed_daemon_returns_to_its_runtime_folder(box):
    probed = box.probed(idle_config(), service="RestartSec=100ms")
    box.write("/run/probed/kept", "", user="probed")
    probed.systemctl("kill", "--signal=KILL")
    wait_for(lambda: probed.show("NRestarts") == "1" and probed.status())
    assert box.path("/run/probed/kept").exists()


def test_a_bad_config_is_not_retried(box):
    probed = box.probed({"targets": {"chat": {"urll": "x"}}}, start=False)
    probed.systemctl("start", check=False)
    assert (probed.show("SubState"), probed.show("ExecMainStatus")) == ("failed", "3")


@pytest.mark.parametrize("kind", ["llama", "ollama"])
def test_the_sandboxed_daemon_may_restart_a_real_server(box, kind):
    server = getattr(box, kind)()
    probed = box.probed({"defaults": QUICK, "targets": {"chat": server.target()}})
    probed.wait_state("chat", "healthy")
    server.corrupt("nan")
    probed.wait_state("chat", "restarting")
    probed.wait_state("chat", "healthy")
    assert server.starts == 2
