"""The files in units/, under real systemd, with the real daemon."""

import re
import socket
from contextlib import ExitStack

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


@pytest.mark.parametrize("user", [None, "alice"], ids=["system", "user"])
def test_the_proxy_restarts_beside_an_open_reply_and_is_killed_when_frozen(box, user):
    port, unit = free_port(), "probed-proxy.service"
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"

    def begin_reply():
        """Both ends of a request whose reply lacks its body."""
        client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        client.sendall(b"GET /slow HTTP/1.1\r\nHost: h\r\n\r\n")
        serving = stack.enter_context(server.accept()[0])
        serving.sendall(head)
        assert client.recv(100) == head
        return client, serving

    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        server.settimeout(30)
        chat = {"url": f"http://127.0.0.1:{server.getsockname()[1]}", "proxy": port}
        box.probed({"targets": {"chat": chat}}, user=user and box.add_user(user), start=False)
        listener = (UNITS / "probed-proxy.socket").read_text().replace("8080", str(port))
        box.add_unit("probed-proxy.socket", listener, start=False, user=user)
        shipped = UNITS / ("probed-proxy-user.service" if user else unit)
        box.add_unit(unit, shipped.read_text(), user=user)

        client, serving = begin_reply()
        box.add_unit(f"{unit}.d/t.conf", "[Service]\nWatchdogSec=3", start=False, user=user)
        box.systemctl("restart", "probed-proxy.socket", unit, user=user)
        begin_reply()
        box.run("kill", "-STOP", box.show(unit, "MainPID", user))
        begin_reply()
        assert box.show(unit, "NRestarts", user) == "1"
        assert "code=killed, status=9/KILL" in box.log()
        serving.sendall(b"ok")
        assert client.recv(100) == b"ok"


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
