"""The kernel's view of this test's own sockets. Units are in tests/e2e/test_ports.py."""

import os
import socket
import subprocess
import sys
from ipaddress import ip_address

import pytest

from probed.control import port_owner
from probed.host import sockets
from probed.host.cgroups import CgroupOwner, owner_of
from probed.host.processes import command_line
from probed.host.programs import why_not_restartable
from probed.host.scanner import port_command_lines
from tests.support.ports import free_port
from tests.support.waiting import require, wait_for


@pytest.fixture(autouse=True)
def no_bus(monkeypatch, tmp_path):
    """The machine's own systemd is none of these tests' business."""
    for name in ("DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS"):
        monkeypatch.setenv(name, f"unix:path={tmp_path}/none")


def listen(host, dual_stack=False):
    if ":" not in host:
        return socket.create_server((host, 0))
    require(any(address.version == 6 for address in sockets.local_addresses()), "no IPv6")
    return socket.create_server((host, 0), family=socket.AF_INET6, dualstack_ipv6=dual_stack)


@pytest.mark.parametrize(
    ("bound", "dual_stack", "asked", "found"),
    [
        ("127.0.0.1", False, "127.0.0.1", True),
        ("127.0.0.1", False, "localhost", True),
        ("127.0.0.1", False, "0.0.0.0", True),
        ("127.0.0.1", False, "127.0.0.2", False),
        ("0.0.0.0", False, "127.0.0.2", True),
        ("0.0.0.0", False, "[::1]", False),
        ("::1", False, "[::1]", True),
        ("::", True, "127.0.0.1", True),
        ("::", False, "127.0.0.1", False),
    ],
)
def test_owner_is_the_socket_that_a_connection_would_reach(bound, dual_stack, asked, found):
    with listen(bound, dual_stack) as server:
        port = server.getsockname()[1]
        owner = port_owner.owner(f"http://{asked}:{port}/prefix")
    assert (owner and (owner.host, owner.port)) == ((bound, port) if found else None)


def test_the_processes_of_a_port_are_those_that_hold_it():
    with listen("127.0.0.1") as server, subprocess.Popen(["sleep", "60"]) as bystander:
        listener = port_owner.owner(f"http://127.0.0.1:{server.getsockname()[1]}")
        found = port_owner.processes_of(listener)
        bystander.kill()
    assert found == (port_owner.PortProcess(command_line(os.getpid()), command_line(os.getppid())),)


def test_another_machines_port_is_not_ours(monkeypatch):
    """A documentation address, which is only compared with a table: nothing is sent."""
    with listen("0.0.0.0") as server:
        url = f"http://192.0.2.1:{server.getsockname()[1]}"
        assert (port_owner.owner(url), sockets.flows(url), port_command_lines(url)) == (
            None,
            None,
            [],
        )
        monkeypatch.setattr(sockets, "local_addresses", lambda: {ip_address("192.0.2.1")})
        assert sockets.flows(url) == {}


@pytest.mark.parametrize(
    "url", [f"http://127.0.0.1:{free_port()}", "http://127.0.0.1:99999"], ids=["closed", "bad"]
)
def test_nothing_listens(url):
    assert (port_owner.owner(url), sockets.flows(url)) == (None, None)


@pytest.mark.parametrize(("bound", "dual_stack"), [("127.0.0.1", False), ("::", True)])
def test_flows_count_other_processes_only(bound, dual_stack):
    with listen(bound, dual_stack) as server:
        port = server.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        client = (
            f"import socket; s = socket.create_connection(('127.0.0.1', {port})); "
            "s.send(b'hello'); s.makefile().read()"
        )
        with socket.create_connection(("127.0.0.1", port)), server.accept()[0]:
            assert sockets.flows(url) == {}
            with subprocess.Popen([sys.executable, "-c", client]), server.accept()[0] as other:
                [cookie] = sockets.flows(url)
                # Bytes that came after the reply would count as an unanswered request.
                assert other.recv(5) == b"hello"
                other.sendall(b"x" * 300)
                wait_for(lambda: sockets.flows(url) == {cookie: sockets.Flow(sent=300, received=5)})
        assert len(port_command_lines(url)) == 1


@pytest.mark.parametrize(
    ("cgroup", "place"),
    [
        ("/system.slice/llama.service", CgroupOwner("llama.service")),
        ("/system.slice/system-llm.slice/llm@a.service/worker", CgroupOwner("llm@a.service")),
        ("/system.slice/_cpu.service", CgroupOwner("cpu.service")),
        (
            "/system.slice/docker-1a.scope/system.slice/ollama.service",
            CgroupOwner("docker-1a.scope"),
        ),
        ("/user.slice/user-7.slice/session-2.scope", CgroupOwner("session-2.scope")),
        (
            "/user.slice/user-7.slice/user@7.service/app.slice/a.service",
            CgroupOwner("a.service", "user", 7),
        ),
        ("/user.slice/user-7.slice/user@7.service/init.scope", CgroupOwner("user@7.service")),
        ("/lxc.payload.box/system.slice/ollama.service", CgroupOwner()),
        ("/", CgroupOwner()),
        ("", CgroupOwner()),
    ],
)
def test_owner_of(cgroup, place):
    assert owner_of(cgroup) == place


@pytest.mark.parametrize(
    ("unit", "command_line", "restartable"),
    [
        ("ollama.service", "/usr/local/bin/ollama serve", True),
        (
            "vllm.service",
            "/opt/v/bin/python3 /opt/v/bin/vllm serve --served-model-name nginx",
            True,
        ),
        ("llama-swap.service", "llama-swap --config /srv/docker", True),
        (None, "llama-server", False),
        ("user@1000.service", "", False),
        ("docker-1a.scope", "llama-server", False),
        ("containerd.service", "", False),
        ("llm.service", "/usr/bin/conmon --api-version 1", False),
        ("llm.service", "/usr/bin/ssh -N -L 8080:localhost:8080 gpu", False),
        ("web.service", '"nginx: master process /usr/sbin/nginx"', False),
        ("apps.service", "/usr/bin/python3 /usr/bin/supervisord -n", False),
        ("work.service", "tmux new-session -d llama-server", False),
        ("cron.service", "llama-server", False),
    ],
)
def test_only_a_servers_own_unit_is_restartable(unit, command_line, restartable):
    assert (why_not_restartable(unit, [command_line]) == "") is restartable
