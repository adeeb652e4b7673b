"""Commands find the system service for a user who can read neither its config nor its state."""

import json

from tests.e2e.test_setup import CONFIG
from tests.support import small_units
from tests.support.box import SYSTEM_PYTHON
from tests.support.own_network import lone_box, sudo
from tests.support.rig import http
from tests.support.waiting import wait_for

# Writes down the requests that it gets.
LISTENER = """
    import socket
    server = socket.create_server(("127.0.0.1", 9802))
    while True:
        with server.accept()[0] as client, open("/home/alice/heard", "ab") as file:
            file.write(client.recv(65536))
"""


def test_with_a_secret_in_the_config_and_a_listen_and_state_dir_of_its_own():
    with lone_box() as box:
        alice = box.add_user()
        config = {
            "listen": "127.0.0.1:9801",
            "targets": {"chat": {"url": small_units.url(small_units.serve(box, "chat"))}},
            "notify": [{"type": "webhook", "url": "http://127.0.0.1:9803/secret"}],
        }

        def probed(*arguments):
            return box.run("probed", *arguments, user=alice, check=False)

        def assert_found():
            status = probed("status", "--json")
            assert (status.returncode, status.stderr) == (0, "")
            assert list(json.loads(status.stdout)["targets"]) == ["chat"]

        box.write("/root/probed.yaml", json.dumps(config))
        sudo(box, alice, "probed", "install", "-c", "/root/probed.yaml")
        assert box.run("stat", "-c", "%U:%G %a", CONFIG).stdout == "root:probed 640\n"
        assert_found()
        assert [probed(command).returncode for command in ("report", "incidents")] == [0, 0]

        moved = {"listen": "0.0.0.0:9802", "state_dir": "/srv/probed"}
        box.path(CONFIG).write_text(json.dumps(config | moved))
        assert_found()
        sudo(box, alice, "probed", "install")
        assert http("http://127.0.0.1:9802/status")[0] == 200
        assert_found()
        assert "run `sudo probed pause chat`" in probed("pause", "chat").stderr
        sudo(box, alice, "probed", "pause", "chat")

        box.systemctl("stop", "probed")
        stopped = probed("status")
        assert stopped.returncode == 2 and "probed.service is inactive" in stopped.stderr

        box.write("/srv/listener.py", LISTENER)
        unit = f"[Service]\nUser={alice}\nExecStart={SYSTEM_PYTHON} /srv/listener.py"
        box.add_unit("listener.service", unit)
        heard = box.path("/home/alice/heard")

        def asked():
            sudo(box, alice, "probed", "status", check=False)
            return heard.exists()

        wait_for(asked, what="a request to the listener")
        assert "GET /status" in heard.read_text() and "Authorization" not in heard.read_text()
