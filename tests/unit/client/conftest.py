"""The client's other ends: a probed with the real judge, and a model server with a script."""

import json
import threading
import time
from collections import Counter
from itertools import count, cycle

import pytest

from probed.client import Probed
from probed.config import Target
from probed.daemon.traffic import judge_report
from probed.web import bodies
from tests.support.ports import free_port
from tests.support.receiver import Listener


class Daemon(Listener):
    def __init__(self):
        super().__init__(self._route)
        self.status = {"state": "healthy"}
        self.causes = Counter()
        self.turns = set()
        self._ids = count(1)

    def client(self, **options):
        return Probed("chat", **{"url": self.url, "timeout": 30} | options)

    @property
    def reports(self):
        return [heard.json for heard in self.heard if heard.path.endswith("/replies")]

    def _route(self, heard):
        last, answer = heard.path.rpartition("/")[2], {}
        if heard.method == "GET":
            answer = self.status
        elif last == "replies":
            cause = judge_report(bodies.report(heard.json), Target(name="chat", url="")).cause
            self.causes[cause] += 1
            answer = {"outcome": "unavailable" if cause else "ok", "cause": cause}
        elif last == "turns":
            answer = {"id": str(next(self._ids))}
            self.turns.add(answer["id"])
        elif last not in self.turns:
            return 404, {}, b'{"error": "the turn has expired"}'
        else:
            answer = {"id": last}
            if heard.method == "DELETE":
                self.turns.remove(last)
        return 200, {}, json.dumps(answer).encode()


class Model(Listener):
    """Speaks as llama-server under /v1 and as Ollama under /api.

    Each entry of `script` answers one request: a message, or an error's (status, text).
    A message with `endless` streams until the caller hangs up.
    """

    def __init__(self):
        super().__init__(self._reply)
        self.script = []
        self.stopped = threading.Event()

    def _reply(self, heard):
        native, message = heard.path.startswith("/api"), self.script.pop(0)
        headers = {"Content-Type": "application/json"}
        if isinstance(message, tuple):
            status, text = message
            error = text if native else {"code": status, "message": text}
            return status, headers, json.dumps({"error": error}).encode()
        if heard.json.get("stream"):
            return 200, {"Content-Type": "text/event-stream"}, self._stream(native, message)
        return 200, headers, _frame(native, "message", message, "stop")

    def _stream(self, native, message):
        wrap = (lambda frame: frame + b"\n") if native else (lambda frame: b"data: %s\n\n" % frame)
        key = "content" if "content" in message else "thinking" if native else "reasoning_content"
        words = message.get("content", message.get("thinking", "")).splitlines(keepends=True)
        for word in cycle(words) if message.get("endless") else words:
            if self.stopped.is_set():
                return
            yield wrap(_frame(native, "delta", {key: word}, None))
            time.sleep(0.001)
        if error := message.get("error"):
            yield wrap(json.dumps({"error": error if native else {"message": error}}).encode())
            return
        last = {"content": "", "tool_calls": message.get("tool_calls")}
        yield wrap(_frame(native, "delta", last, "stop"))
        if not native:
            yield wrap(b'{"choices": [], "usage": {"completion_tokens": 2}}') + wrap(b"[DONE]")


def _frame(native, key, message, finish):
    message = {"role": "assistant", **message}
    if native:
        frame = {"message": message, "done": bool(finish), "done_reason": finish}
    else:
        frame = {"choices": [{"index": 0, key: message, "finish_reason": finish}]}
    return json.dumps(frame).encode()


@pytest.fixture
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def model():
    with Model() as model:
        yield model
        model.stopped.set()


@pytest.fixture(params=["up", "down"])
def probed(request, daemon):
    """Results are the same with and without probed."""
    url = daemon.url if request.param == "up" else f"http://127.0.0.1:{free_port()}"
    return daemon.client(url=url)
