"""A stand-in for the probed that the client talks to, with the real judge."""

import json
from collections import Counter
from itertools import count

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


@pytest.fixture
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(params=["up", "down"])
def probed(request, daemon):
    """Results are the same with and without probed."""
    url = daemon.url if request.param == "up" else f"http://127.0.0.1:{free_port()}"
    return daemon.client(url=url)
