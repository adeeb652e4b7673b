"""Debian's real Alertmanager, as a child of a test."""

import json
import shutil
import subprocess
import urllib.request

from tests.support.ports import free_port
from tests.support.waiting import require, wait_for

PROGRAM = "prometheus-alertmanager"


class Alertmanager:
    """With `webhook`, it passes on what it would tell a person, resolutions included."""

    def __init__(self, folder, *, webhook=None, default_timings=False):
        require(shutil.which(PROGRAM), f"needs {PROGRAM}")
        folder.mkdir(parents=True)
        route = {"receiver": "out", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        if default_timings:
            route = {"receiver": "out"}
        hooks = [{"url": webhook, "send_resolved": True}] if webhook else []
        config = {"route": route, "receivers": [{"name": "out", "webhook_configs": hooks}]}
        (folder / "config.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self._process = None
        self._log = folder / "log"
        self._argv = [
            PROGRAM,
            f"--config.file={folder / 'config.yml'}",
            f"--storage.path={folder / 'data'}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._argv, stdout=log, stderr=log)
        try:
            wait_for(self._ready, what="Alertmanager to start")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._process.kill()
        self._process.wait()

    def firing(self):
        """The active alerts, by name."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/api/v2/alerts", None, 10) as page:
            return {alert["labels"]["alertname"]: alert for alert in json.load(page)}

    def _ready(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            self.firing()
        except OSError:
            return False
        return True
