"""Units around tests/support/small_server.py, for tests to which a real model adds nothing."""

import shutil

from tests.support.box import SYSTEM_PYTHON
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import require, wait_for

# Isolated, or the modules beside it would shadow Python's own.
PROGRAM = f"{SYSTEM_PYTHON} -I /opt/checkout/tests/support/small_server.py"


def url(port):
    return f"http://127.0.0.1:{port}"


def wait_answering(port):
    wait_for(lambda: http(f"{url(port)}/v1/models")[0] == 200, what=f"an answer on {port}")


def serve(box, name, unit="", program=PROGRAM):
    """Start NAME.service, with `unit` in its [Unit] section. Returns its port, as all here do."""
    port = free_port()
    box.add_unit(f"{name}.service", f"[Unit]\n{unit}\n[Service]\nExecStart={program} {port}")
    wait_answering(port)
    return port


def listen(box, name, user=None):
    port = free_port()
    box.add_unit(f"{name}.socket", f"[Socket]\nListenStream=127.0.0.1:{port}", user=user)
    return port


def on_demand(box, name, user=None):
    box.add_unit(f"{name}.service", f"[Service]\nExecStart={PROGRAM}", start=False, user=user)
    return listen(box, name, user)


def behind_proxyd(box, name, idle="3s"):
    """NAME.service, which NAME-proxy.socket starts, and which stops when the proxy idles out."""
    port = free_port()
    ready = f"until (: </dev/tcp/127.0.0.1/{port}) 2>/dev/null; do sleep 0.05; done"
    server = f"""
        [Unit]
        StopWhenUnneeded=yes
        [Service]
        ExecStart={PROGRAM} {port}
        ExecStartPost=bash -c '{ready}'
    """
    proxy = f"""
        [Unit]
        Requires={name}.service
        After={name}.service
        [Service]
        ExecStart=/usr/lib/systemd/systemd-socket-proxyd --exit-idle-time={idle} 127.0.0.1:{port}
    """
    box.add_unit(f"{name}.service", server, start=False)
    box.add_unit(f"{name}-proxy.service", proxy, start=False)
    return listen(box, f"{name}-proxy")


def haproxy(box, name, backend_port):
    program = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    require(program, "needs haproxy")
    port = free_port()
    config = f"""
        listen models
            mode http
            timeout connect 1s
            timeout client 60s
            timeout server 60s
            retries 0
            bind 127.0.0.1:{port}
            server only 127.0.0.1:{backend_port}
    """
    box.write(f"/etc/{name}.cfg", config.rstrip() + "\n")
    box.add_unit(f"{name}.service", f"[Service]\nExecStart={program} -db -f /etc/{name}.cfg")
    wait_answering(port)
    return port
