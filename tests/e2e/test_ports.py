"""Port to unit on real systemd, asked from inside the shipped unit's sandbox."""

import json
import re
import socket

import pytest

from tests.support import small_units
from tests.support.box import UNITS
from tests.support.ports import free_port
from tests.support.waiting import wait_for

SERVER = """
    import socket, sys
    host, port = sys.argv[1], int(sys.argv[2])
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    server = socket.create_server((host, port), family=family)
    while True:
        client, _ = server.accept()
        while data := client.recv(1000):
            client.sendall(data * 2)
"""
LOOK_UP = """
    import dataclasses, json, sys
    from probed.control import port_owner
    from probed.host import scanner, sockets
    url = sys.argv[1]
    owner = port_owner.owner(url)
    print(json.dumps({
        **dataclasses.asdict(owner),
        "restartable": owner.restartable,
        "listed": owner in port_owner.listeners(),
        "command_lines": scanner.port_command_lines(url),
        "flows": list(sockets.flows(url).values()),
    }))
"""


@pytest.fixture(scope="module")
def box(shared_box):
    shared_box.write("/opt/server.py", SERVER)
    shared_box.write("/opt/look_up.py", LOOK_UP)
    shared_box.allow_restarts()
    shared_box.add_user("alice")
    return shared_box


def listening(port, host="127.0.0.1"):
    try:
        socket.create_connection((host, port)).close()
    except OSError:
        return False
    return True


def serve(box, unit, host="127.0.0.1", program="/usr/bin/python3", user=None):
    port = free_port()
    box.add_unit(unit, f"[Service]\nExecStart={program} /opt/server.py {host} {port}", user=user)
    wait_for(lambda: listening(port, host))
    return port


def look_up(box, port, host="127.0.0.1"):
    """As the user `probed`, under every restriction of the shipped unit."""
    sandbox = (UNITS / "probed.service").read_text().partition("User=probed")[2]
    settings = [f"--property={line}" for line in re.findall(r"(?m)^[A-Z]\w+=.*", sandbox)[:-1]]
    assert "--property=ProtectProc=invisible" in settings
    command = [box.python, "/opt/look_up.py", f"http://{host}:{port}"]
    done = box.run("systemd-run", "--quiet", "--pipe", "--uid=probed", *settings, *command)
    return json.loads(done.stdout)


def look_up_as(box, user, port):
    done = box.run(box.python, "/opt/look_up.py", f"http://127.0.0.1:{port}", user=user)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("unit", "host", "asked"),
    [("v4.service", "127.0.0.1", "localhost"), (r"v6@a\x2db.service", "::1", "[::1]")],
)
def test_a_system_unit(box, unit, host, asked):
    port = serve(box, unit, host)
    found = look_up(box, port, asked)
    assert (found["unit"], found["scope"], found["host"]) == (unit, "system", host)
    assert found["restartable"]
    assert found["listed"]
    assert found["command_lines"] == []  # the sandbox hides other users' processes


def test_a_user_unit(box):
    port = serve(box, "hers.service", user="alice")
    for asker in ("alice", None):
        found = look_up_as(box, asker, port)
        assert (found["unit"], found["scope"], found["uid"]) == ("hers.service", "user", 4242)
        assert found["restartable"]
        assert found["command_lines"] == [f"/usr/bin/python3 /opt/server.py 127.0.0.1 {port}"]

    found = look_up(box, port)
    assert (found["unit"], found["restartable"]) == ("hers.service", False)


@pytest.mark.parametrize(
    ("program", "restartable"), [("sleep", True), ("/usr/lib/systemd/systemd-socket-proxyd", False)]
)
def test_a_socket_maps_to_its_service_without_starting_it(box, program, restartable):
    port = free_port()
    service = f"behind-{port}.service"
    box.add_unit(service, f"[Service]\nExecStart={program} 1000", start=False)
    box.add_unit(
        f"front-{port}.socket", f"[Socket]\nListenStream=127.0.0.1:{port}\nService={service}"
    )
    found = look_up(box, port)
    assert (found["unit"], found["restartable"]) == (service, restartable)
    assert box.show(service, "ActiveState") == "inactive"


def test_a_users_socket_maps_to_its_service_for_that_user_only(box):
    port = small_units.on_demand(box, "lazy", "alice")
    found = look_up_as(box, "alice", port)
    assert (found["unit"], found["scope"], found["restartable"]) == ("lazy.service", "user", True)
    assert not look_up(box, port)["restartable"]
    assert box.show("lazy.service", "ActiveState", "alice") == "inactive"


def test_a_socket_with_a_service_for_each_connection_has_no_one_unit(box):
    port = free_port()
    box.add_unit("each@.service", "[Service]\nExecStart=true", start=False)
    box.add_unit("each.socket", f"[Socket]\nListenStream=127.0.0.1:{port}\nAccept=yes")
    found = look_up(box, port)
    assert (found["unit"], found["restartable"]) == ("each.socket", False)


@pytest.mark.parametrize(
    ("unit", "program", "why"),
    [
        ("docker.service", "python3", "containers"),
        ("llm-tunnel.service", "ssh", "tunnel"),
        ("llm-front.service", "nginx", "reverse proxy"),
        ("llm-pod.service", "rootlessport", "containers"),
    ],
)
def test_a_host_is_named_but_not_restartable(box, unit, program, why):
    box.run("ln", "-s", "/usr/bin/python3", f"/opt/{program}")
    found = look_up(box, serve(box, unit, program=f"/opt/{program}"))
    assert (found["unit"], found["restartable"]) == (unit, False)
    assert why in found["not_restartable"]


def test_a_server_in_a_login_session_is_not_restartable(box):
    port = free_port()
    server = f"python3 /opt/server.py 127.0.0.1 {port} >/dev/null 2>&1 &"
    box.run("systemd-run", "--scope", "--unit=session-7", "sh", "-c", server)
    wait_for(lambda: listening(port))
    found = look_up(box, port)
    assert (found["unit"], found["restartable"]) == ("session-7.scope", False)


def test_other_clients_traffic_shows_inside_the_sandbox(box):
    port = serve(box, "talker.service")
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"x" * 100)
        assert len(client.recv(200, socket.MSG_WAITALL)) == 200
        wait_for(lambda: [flow[:2] for flow in look_up(box, port)["flows"]] == [[200, 100]])
