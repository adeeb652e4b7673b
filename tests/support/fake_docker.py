"""A stand-in for dockerd with one container, written from the Engine API's documentation."""

import json
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

ID = "db" + "0123456789" * 6 + "ab"


def stamp(ago_s):
    return datetime.fromtimestamp(time.time() - ago_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f123Z")


class FakeDocker:
    def __init__(self):
        self.state = {
            "Status": "running",
            "StartedAt": stamp(100),
            "FinishedAt": "0001-01-01T00:00:00Z",
        }
        self.events, self.requests, self.listed, self.processes = [], [], [], []
        self.answers = {}  # by the route's last word, in place of the usual one: (status, body)

    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.socket = str(Path(self._folder.name, "docker.sock"))
        self._runner = web.ServerRunner(web.Server(self._handle))
        await self._runner.setup()
        await web.UnixSite(self._runner, self.socket).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        self._folder.cleanup()

    def happened(self, *actions, ago_s=10):
        """`kill:15` is a kill with that signal."""
        for action, _, signal in (each.partition(":") for each in actions):
            at, actor = int((time.time() - ago_s) * 1e9), {"Attributes": {"signal": signal}}
            self.events.append({"Action": action, "timeNano": at, "Actor": actor})

    def exited(self, code, *actions, ago_s=10, **state):
        self.state |= {"Status": "exited", "ExitCode": code, "FinishedAt": stamp(ago_s), **state}
        self.happened(*actions, ago_s=ago_s)

    async def _handle(self, request):
        self.requests.append(f"{request.method} {request.path}")
        *_, name, last = request.path.split("/")
        if last in self.answers:
            status, body = self.answers[last]
            return web.Response(status=status, body=body)
        if last == "events":
            return web.Response(text="".join(f"{json.dumps(each)}\n" for each in self.events))
        if name == "containers":
            return web.json_response(self.listed)
        if name != "llm" and not ID.startswith(name):
            return web.json_response({"message": f"No such container: {name}"}, status=404)
        if last == "restart":
            self.state |= {"Status": "running", "StartedAt": stamp(0)}
            return web.Response(status=204)
        if last == "top":
            return web.json_response(
                {"Processes": [["root", "1", line] for line in self.processes]}
            )
        return web.json_response({"Id": ID, "Name": "/llm", "Path": "serve", "State": self.state})
