"""Are probes on time while somebody watches fifty peers, of which ten hang?

python -m tests.bench.peers
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.swarm import MEASURED_CORE, lateness, pinned, punctuality, swarm
from tests.support.boxes import status_of
from tests.support.fake_servers.http import HANG, HttpServer, Response, in_thread
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import wait_for
from tests.unit.web.fake_backend import healthy

WATCH_S, INTERVAL_S, TARGETS = 20, 1, 10


def measure(targets_of_a_peer, looking):
    status = status_of(*(healthy(f"t{n}") for n in range(targets_of_a_peer))) | {"instance": ""}
    routes = {f"/{n}/status": HANG for n in range(10)} | {"*": Response(json.dumps(status))}
    with (
        swarm() as url,
        in_thread(HttpServer(routes)) as peers,
        tempfile.TemporaryDirectory() as folder,
    ):
        port, config = free_port(), Path(folder, "config.yaml")
        settings = {
            "listen": port,
            "state_dir": "state",
            "defaults": {"interval": INTERVAL_S},
            "targets": {f"t{n}": f"{url}/t{n}" for n in range(TARGETS)},
            "peers": [f"{peers.url}/{n}" for n in range(50)],
        }
        config.write_text(json.dumps(settings))
        with pinned(MEASURED_CORE, sys.executable, "-m", "probed", "run", "-c", config):
            wait_for(lambda: http(f"http://127.0.0.1:{port}/health")[0] == 200)
            until = time.monotonic() + WATCH_S
            while time.monotonic() < until:
                if looking:
                    assert http(f"http://127.0.0.1:{port}/peers?wait=0")[1]["rows"]
                time.sleep(2)
            return punctuality(lateness(url, INTERVAL_S))


if __name__ == "__main__":
    print("Nobody looks:", measure(3, looking=False))
    print("Peers of 3 targets:", measure(3, looking=True))
    print("Peers of 1,000 targets:", measure(1000, looking=True))
