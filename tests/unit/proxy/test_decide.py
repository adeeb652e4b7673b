"""Every decision about a request, as a table."""

from dataclasses import replace

import pytest

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model.causes import Cause
from probed.model.traffic import Admission, Admit
from probed.proxy.decide import (
    WAITING_MAX,
    ConnectFailed,
    Forward,
    LocalFailure,
    Queued,
    Recheck,
    Refuse,
    Release,
    RequestState,
    Resend,
    TargetView,
    Wait,
    Withheld,
    confirmed_fault,
    decide,
    withholds_stream,
)

EPOCH, NUMBER = 7, 3
STOPPED = Admission(Admit.TRY, "stopped")
SUSPECT = Admission(Admit.CHECK, "a probe has failed", Cause.LOOP)
STARTING = Admission(Admit.WAIT, "starting")
BROKEN = Admission(Admit.WAIT, "broken", Cause.LOOP)
COOLING = replace(BROKEN, due_s=60)
HOPELESS = Admission(Admit.REFUSE, "broken", Cause.LOOP)


def target(server=None, *, bad_text=False, waiting=0, **update):
    update = {"shield": True, "epoch": EPOCH, "server": server or Admission(), **update}
    return TargetView(
        update=AdmissionUpdate(**update),
        model="m",
        bad_text=bad_text,
        waiting=waiting,
        proxy_wait_s=120,
        probe_timeout_s=30,
    )


def request(stage, **more):
    return RequestState(**{"stage": stage, "since": 0, "wait_left_s": 120, **more})


def queued(**more):
    return request(Queued(), **more)


def withheld(*, epoch=EPOCH, bad_text=False, sends=1, **more):
    return request(Withheld(Recheck(NUMBER, epoch, bad_text)), sends=sends, **more)


def unreachable(failed_connects=1, **more):
    stage = ConnectFailed(Cause.REFUSED, Recheck(NUMBER, EPOCH))
    return request(stage, failed_connects=failed_connects, **more)


def turned_away(why, due_s=0):
    return Refuse(503, f"broken; {why}", due_s, recheck=True)


def not_resent(fault, why):
    return Refuse(503, f"{fault}; the request is not resent: {why}")


FULL = turned_away("256 requests are waiting already")
TOO_LATE = "it will not be back within 2m"
BAD_GATEWAY = Refuse(502, "the server cannot be reached (refused)", report=Cause.REFUSED)
HEALTH_CHECK = request(ConnectFailed(Cause.REFUSED, None))

# The target, the request, the time, and the decision.
QUEUED = {
    "sound": (target(), queued(), 0, Forward()),
    "no daemon": (target(shield=False, bad_text=True), queued(), 0, Forward()),
    "stopped": (target(STOPPED, bad_text=True), queued(), 0, Forward()),
    "exempt": (target(HOPELESS), request(Queued(exempt=True)), 0, Forward()),
    "another model is broken": (target(models={"other": BROKEN}), queued(), 0, Forward()),
    "its model is broken": (target(models={"m": BROKEN}), queued(), 0, Wait(120)),
    "after bad text": (target(bad_text=True), queued(), 0, Wait(30)),
    "the recheck is deferred": (target(bad_text=True, deferred=True), queued(), 0, Forward()),
    "suspect": (target(SUSPECT), queued(), 10, Wait(20)),
    "suspect, little time left": (target(SUSPECT), queued(wait_left_s=4), 10, Wait(4)),
    "suspect for a whole timeout": (target(SUSPECT), queued(), 30, Forward()),
    "suspect, no time left": (target(SUSPECT), queued(wait_left_s=0), 0, Forward()),
    "suspect, full": (target(SUSPECT, waiting=WAITING_MAX), queued(), 0, Forward()),
    "starting": (target(STARTING), queued(wait_left_s=70), 50, Wait(70)),
    "broken, nearly full": (target(BROKEN, waiting=WAITING_MAX - 1), queued(), 0, Wait(120)),
    "broken, full": (target(BROKEN, waiting=WAITING_MAX), queued(), 0, FULL),
    "broken, no time left": (target(BROKEN), queued(wait_left_s=0), 120, turned_away(TOO_LATE)),
    "restart due in time": (target(COOLING), queued(wait_left_s=61), 0, Wait(61)),
    "restart due too late": (target(COOLING), queued(wait_left_s=60), 0, turned_away(TOO_LATE, 60)),
    "no restart": (target(HOPELESS), queued(), 0, turned_away("no restart is coming")),
}
WITHHELD = {
    "no verdict yet": (target(checked=NUMBER - 1), withheld(), 50, Wait(5)),
    "little time left": (target(), withheld(wait_left_s=2), 118, Wait(2)),
    "the probe passed": (target(checked=NUMBER), withheld(), 0, Release()),
    "one probe failed": (target(SUSPECT, checked=NUMBER), withheld(), 0, Wait(5)),
    "the daemon left": (target(shield=False, epoch=0), withheld(), 0, Release()),
    "no verdict in time": (target(), withheld(wait_left_s=0), 120, Release()),
    "still suspect in the end": (target(SUSPECT), withheld(wait_left_s=0), 120, Resend()),
    "a sound reply, early": (target(), withheld(bad_text=True), 4, Wait(5)),
    "a sound reply, later": (target(), withheld(bad_text=True), 5, Release()),
    "no sound reply": (target(bad_text=True), withheld(bad_text=True), 5, Wait(5)),
    "broken": (target(BROKEN), withheld(), 0, Resend()),
    "restarted meanwhile": (target(epoch=EPOCH + 1, checked=NUMBER), withheld(), 0, Resend()),
    "its epoch is unknown": (
        target(epoch=EPOCH + 1, checked=NUMBER),
        withheld(epoch=None),
        0,
        Release(),
    ),
    "too large": (
        target(BROKEN),
        withheld(repeatable=False),
        0,
        not_resent("broken", "it is too large"),
    ),
    "sent twice": (
        target(epoch=EPOCH + 1),
        withheld(sends=2),
        0,
        not_resent("the server failed while it had this request", "it failed again after the cure"),
    ),
}
NOT_CONNECTED = {
    "no verdict yet": (target(), unreachable(), 0, Wait(5)),
    "broken": (target(BROKEN), unreachable(2), 0, Resend()),
    "the probe passed": (target(checked=NUMBER), unreachable(), 0, Resend(may_wait=False)),
    "for the third time": (target(BROKEN), unreachable(3), 0, BAD_GATEWAY),
    "no daemon": (target(shield=False), unreachable(), 0, BAD_GATEWAY),
    "the daemon left": (target(shield=False), unreachable(waited=True), 1, Resend(may_wait=False)),
    "stopped": (target(STOPPED), unreachable(), 0, Refuse(503, "stopped")),
    "a health check": (target(STARTING), HEALTH_CHECK, 0, BAD_GATEWAY),
    "this machine's fault": (
        target(BROKEN),
        request(LocalFailure("no fds")),
        0,
        Refuse(
            503, "the proxy cannot open a connection to the server (no fds)", servers_fault=False
        ),
    ),
}
TABLES = {"queued": QUEUED, "withheld": WITHHELD, "not connected": NOT_CONNECTED}
CASES = {f"{stage}: {name}": row for stage, rows in TABLES.items() for name, row in rows.items()}


@pytest.mark.parametrize(("view", "state", "now", "decision"), CASES.values(), ids=CASES)
def test_the_decision(view, state, now, decision):
    assert decide(view, state, now) == decision


@pytest.mark.parametrize(
    ("admission", "confirmed", "withholds"),
    [
        (Admission(), False, False),
        (SUSPECT, False, False),
        (STARTING, False, False),
        (BROKEN, True, True),
        (replace(BROKEN, cause=Cause.TIMEOUT), True, False),
        (COOLING, True, False),
        (HOPELESS, True, False),
    ],
)
def test_what_becomes_of_a_stream(admission, confirmed, withholds):
    assert confirmed_fault(target(admission)) == (admission if confirmed else None)
    assert withholds_stream(target(admission), repeatable=True) == withholds
    assert not withholds_stream(target(admission), repeatable=False)
