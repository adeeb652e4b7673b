"""Things to store."""

import time

from probed.model.causes import Cause
from probed.model.status import Sample, State
from probed.model.units import Attempt, Incident, Method
from probed.store.ledger import Clock

UNIT = "system:llama.service"


def attempt(id="a", **fields):
    usual = {"unit": UNIT, "target": "chat", "model": "m", "method": Method.RESTART, "began": 1.0}
    return Attempt(id=id, **usual | fields)


def incident(id="a", **fields):
    usual = {"at": time.time(), "target": "chat", "unit": UNIT, "model": "m", "cause": Cause.NAN}
    usual |= {"server": "llamacpp", "server_version": "1", "method": Method.RESTART, "reason": "r"}
    return Incident(id=id, **usual | fields)


def sample(at, cause=None):
    return Sample(at=at, state=State.HEALTHY, cause=cause, first_token_s=0.1, tokens_per_s=None)


def clock(boot, monotonic, wall):
    return Clock(boot, lambda: monotonic, lambda: wall)


def ids(store, unit=UNIT):
    return [attempt.id for attempt in store.attempts(unit)]
