"""A server that `restart_command` started, under the shipped units."""

import json

import pytest

from tests.support.box import QUICK, Probed
from tests.support.ports import free_port
from tests.support.small_units import PROGRAM, url, wait_answering
from tests.support.waiting import wait_for

# The server ends as soon as it cannot write to its output, or misses one of its files.
SCRIPT = """\
    #!/bin/sh
    touch /tmp/kept /dev/shm/kept
    {program} {port} &
    (trap "kill $!" EXIT PIPE; while ls /tmp/kept /dev/shm/kept; do sleep 0.1; done) &
"""


def pid_of(box, port):
    return box.run("pgrep", "-f", f"small_server.py {port}", check=False).stdout.split()


def started_by_probed(box, user):
    port = free_port()
    box.add_unit("first.service", f"[Service]\nExecStart={PROGRAM} {port}")
    wait_answering(port)
    box.write("/usr/local/bin/serve", SCRIPT.format(program=PROGRAM, port=port), 0o755)
    chat = {"url": url(port), "restart_command": "/usr/local/bin/serve", **QUICK}
    if user:
        probed = box.probed({"targets": {"chat": chat}}, user=box.add_user(user))
    else:
        probed = Probed(box)
        config = {"listen": f"127.0.0.1:{probed.port}", "targets": {"chat": chat}}
        box.install_command()
        box.write("/etc/probed/config.yaml", json.dumps(config))
        box.run("probed", "install")
    probed.wait_state("chat", "healthy")
    box.systemctl("stop", "first.service")
    probed.wait_state("chat", "healthy", restarts=1)
    return probed, port


@pytest.mark.parametrize("user", [None, "alice"])
def test_it_outlives_a_restart_a_crash_and_a_stop_of_probed(box, user):
    probed, port = started_by_probed(box, user)
    [pid] = pid_of(box, port)
    if user:
        assert "probed.service" not in box.run("cat", f"/proc/{pid}/cgroup").stdout.split()[-1]
    probed.systemctl("restart")
    box.run("kill", "-KILL", probed.show("MainPID"))
    wait_for(lambda: probed.show("NRestarts") == "1", what="systemd to restart probed")
    probed.systemctl("stop")
    probed.systemctl("start")
    probed.wait_probes("chat", 2)
    assert (probed.status("chat")["state"], pid_of(box, port)) == ("healthy", [pid])
