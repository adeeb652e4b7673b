"""A target as the notifier sees it."""

from probed.config import Target
from probed.detect import Finding
from probed.model.causes import Cause
from probed.model.probes import ProbeResult
from probed.model.status import State, TargetStatus
from probed.model.units import Incident, Method

TARGETS = {"chat": Target(name="chat", url="http://127.0.0.1:1")}
GOOD = ProbeResult(at=0, model="smol-Q8_0", text="Hello!")
BAD = ProbeResult(
    at=0,
    model="smol-Q8_0",
    cause=Cause.LOOP,
    text="again " * 100,
    detail='"again" repeated 100 times',
    findings=(Finding("repetition_ratio", "loop", 0.9898, 0.5, "99% of 3-grams repeat"),),
    request={"temperature": 0, "top_p": 0.9, "messages": ["Say hello"]},
)


def status(state, **fields):
    usual = {
        "name": "chat",
        "unit": "llama@smol.service",
        "server": "llamacpp",
        "server_version": "b1234",
        "last_probe": GOOD if state == "healthy" else BAD,
    }
    return TargetStatus(state=State(state), **usual | fields)


def incident(id="4f2a", **fields):
    usual = {
        "at": 0,
        "target": "chat",
        "unit": "llama@smol.service",
        "model": "smol-Q8_0",
        "server": "llamacpp",
        "server_version": "b1234",
        "method": Method.RESTART,
        "cause": Cause.LOOP,
        "reason": "degenerate, 3 probes in a row",
    }
    return Incident(id=id, **usual | fields)
