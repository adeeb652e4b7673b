"""Every decision about a request, as a table."""

from dataclasses import replace

import pytest

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.model.causes import Cause
from probed.model.traffic import Admission, Admit, Suspicion
from probed.proxy.decide import (
    CRASHED_TWICE,
    NO_RESTART,
    SIDE_EFFECTS,
    WAITING_MAX,
    ConnectFailed,
    Dropped,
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
    wants_probe,
    withholds,
)

EPOCH, NUMBER = 7, 3
ODD, FAILED, CERTAIN, DOWN = Suspicion
DRILL = Admission(Admit.DRILL, "drill")
LOADING = Admission(Admit.WAIT, "starting", loading=True)
STOPPED = Admission(Admit.TRY, "stopped")
SUSPECT = Admission(Admit.CHECK, "a probe has failed", Cause.LOOP)
STARTING = Admission(Admit.WAIT, "starting")
BROKEN = Admission(Admit.WAIT, "broken", Cause.LOOP)
COOLING = replace(BROKEN, due_s=60)
HOPELESS = Admission(Admit.REFUSE, "broken", Cause.LOOP)


def target(server=None, *, suspicion=None, sound_after=0, next_retry_at=0, waiting=0, **update):
    update = {"shield": True, "epoch": EPOCH, "server": server or Admission(), **update}
    return TargetView(
        update=AdmissionUpdate(**update),
        model="m",
        suspicion=suspicion,
        sound_after=sound_after,
        next_retry_at=next_retry_at,
        waiting=waiting,
        proxy_wait_s=120,
        probe_timeout_s=30,
    )


def request(stage, **more):
    return RequestState(**{"stage": stage, "since": 0, "wait_left_s": 120, **more})


def queued(**more):
    return request(Queued(), **more)


def withheld(*, epoch=EPOCH, suspicion=CERTAIN, sends=1, **more):
    return request(Withheld(Recheck(NUMBER, epoch, suspicion)), sends=sends, **more)


def unreachable(failed_connects=1, **more):
    stage = ConnectFailed(Cause.REFUSED, Recheck(NUMBER, EPOCH))
    return request(stage, failed_connects=failed_connects, **more)


def turned_away(why, due_s=0, final=False):
    return Refuse(503, f"broken; {why}", due_s, recheck=True, final=final)


def not_resent(fault, why, final=False):
    return Refuse(503, f"{fault}; the request was not retried, because {why}", final=final)


FULL = turned_away("256 requests are waiting already")
CRASHES = Refuse(422, CRASHED_TWICE, servers_fault=False, final=True)
TOO_LATE = "it did not come back in time for this request"
NOT_DUE = "it will not be restarted for another 1m"
BAD_GATEWAY = Refuse(502, "the server cannot be reached (no connection)", report=Cause.REFUSED)
HEALTH_CHECK = request(ConnectFailed(Cause.REFUSED, None))

# The target, the request, the time, and the decision.
QUEUED = {
    "sound": (target(), queued(), 0, Forward()),
    "no daemon": (target(shield=False), queued(), 0, Forward()),
    "stopped": (target(STOPPED), queued(), 0, Forward()),
    "exempt": (target(HOPELESS), request(Queued(exempt=True)), 0, Forward()),
    "another model is broken": (target(models={"other": BROKEN}), queued(), 0, Forward()),
    "its model is broken": (target(models={"m": BROKEN}), queued(), 0, Wait(120)),
    "no probe has failed yet": (target(suspicion=CERTAIN), queued(), 0, Forward()),
    "a drill": (target(DRILL), queued(), 20, Wait(100, counts=False)),
    "a drill that finds no gap": (target(DRILL), queued(), 120, Forward()),
    "a visible load": (target(LOADING), queued(), 500, Wait(120, counts=False)),
    "one crash": (target(), queued(crashes=1), 0, Forward()),
    "one crash, and another such runs": (target(next_retry_at=3), queued(crashes=1), 1, Wait(2)),
    "no crash, and such a one runs": (target(next_retry_at=3), queued(), 1, Forward()),
    "two crashes": (target(), queued(crashes=2), 0, CRASHES),
    "two crashes, paused": (target(shield=False), queued(crashes=2), 0, Forward()),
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
    "restart due too late": (target(COOLING), queued(wait_left_s=60), 0, turned_away(NOT_DUE, 60)),
    "no restart": (target(HOPELESS), queued(), 0, turned_away(NO_RESTART, final=True)),
}
WITHHELD = {
    "no verdict yet": (target(checked=NUMBER - 1), withheld(), 50, Wait(120)),
    "little time left": (target(), withheld(wait_left_s=2), 118, Wait(2)),
    "the probe passed": (target(checked=NUMBER), withheld(), 0, Release()),
    "one probe failed": (target(SUSPECT, checked=NUMBER), withheld(), 0, Wait(120)),
    "the daemon left": (target(shield=False, epoch=0), withheld(), 0, Release()),
    "no verdict in time": (target(), withheld(wait_left_s=0), 120, Release()),
    "still suspect in the end": (target(SUSPECT), withheld(wait_left_s=0), 120, Resend()),
    "a sound reply followed": (target(sound_after=NUMBER), withheld(), 0, Release()),
    "a sound reply came before": (target(sound_after=NUMBER - 1), withheld(), 0, Wait(120)),
    "a sound reply after a crash": (
        target(sound_after=NUMBER),
        withheld(suspicion=DOWN),
        0,
        Wait(120),
    ),
    "a failed rule": (target(), withheld(suspicion=FAILED), 4, Wait(6)),
    "a failed rule, after 10 s": (target(), withheld(suspicion=FAILED), 10, Release()),
    "a failed rule and a failed probe": (
        target(SUSPECT),
        withheld(suspicion=FAILED),
        10,
        Wait(120),
    ),
    "the second crash": (target(STARTING), withheld(crashes=2, sends=2), 0, CRASHES),
    "a new process": (target(unprobed=True), queued(), 0, Forward()),
    "a new process, and a last send": (target(unprobed=True), queued(sends=1), 0, Wait(120)),
    "dropped": (target(SUSPECT), request(Dropped(), sends=1), 0, Resend()),
    "side effects": (
        target(BROKEN),
        withheld(why_not_again=SIDE_EFFECTS),
        0,
        not_resent("broken", SIDE_EFFECTS, final=True),
    ),
    "broken": (target(BROKEN), withheld(), 0, Resend()),
    "restarted meanwhile": (target(epoch=EPOCH + 1, checked=NUMBER), withheld(), 0, Resend()),
    "restarted, and not yet probed": (target(epoch=EPOCH + 1), withheld(), 0, Wait(120)),
    "its epoch is unknown": (
        target(epoch=EPOCH + 1, checked=NUMBER),
        withheld(epoch=None),
        0,
        Release(),
    ),
    "too large": (
        target(BROKEN),
        withheld(why_not_again="it is too large"),
        0,
        not_resent("broken", "it is too large"),
    ),
    "sent twice": (
        target(epoch=EPOCH + 1, checked=NUMBER),
        withheld(sends=2),
        0,
        not_resent(
            "the server failed while handling this request", "it has been sent twice already"
        ),
    ),
}
NOT_CONNECTED = {
    "no verdict yet": (target(), unreachable(), 0, Wait(120)),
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
    ("view", "suspicion", "probes", "holds"),
    [
        (target(), None, False, False),
        (target(BROKEN), None, False, False),
        (target(), ODD, True, False),
        (target(muted=(ODD,)), ODD, False, False),
        (target(SUSPECT, muted=(ODD,)), ODD, True, True),
        (target(muted=(ODD,)), FAILED, True, True),
        (target(muted=(FAILED,)), FAILED, False, False),
        (target(muted=(ODD, FAILED)), CERTAIN, True, True),
        (target(shield=False), CERTAIN, True, False),
    ],
)
def test_which_replies_bring_a_probe_and_wait_for_it(view, suspicion, probes, holds):
    assert (wants_probe(view, suspicion), withholds(view, suspicion)) == (probes, holds)


@pytest.mark.parametrize("admission", [Admission(), SUSPECT, STARTING, BROKEN, COOLING, HOPELESS])
def test_only_a_confirmed_fault_ends_a_stream(admission):
    confirmed = admission in (BROKEN, COOLING, HOPELESS)
    assert confirmed_fault(target(admission)) == (admission if confirmed else None)
