"""What becomes of the part of a stream that the client has not had, as a table."""

from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.proxy.decide import Wait
from probed.proxy.flow import Gate, StreamState, flow
from tests.unit.proxy.test_decide import (
    BROKEN,
    CERTAIN,
    COOLING,
    DOWN,
    FAILED,
    ODD,
    SUSPECT,
    target,
)

PASS, STOP, HOLD = Gate.PASS, Gate.STOP, "hold"
DOUBTFUL = {"could_be_garbage": True, "varied": False}
FLOOD = {**DOUBTFUL, "in_run": True, "suspicion": CERTAIN, "flowing_s": 1}
RUN = {"opened": True, "in_run": True}
LAST = {"opened": True, "ended": True}


@pytest.mark.parametrize(
    ("view", "stream", "expected"),
    [
        # The start, on a server that is thought sound.
        (target(), {}, PASS),
        (target(), {"has_output": False}, HOLD),
        (target(), {"has_output": False, "held_s": 1}, PASS),
        (target(), {"has_output": False, "head_sent": True}, PASS),
        (target(), DOUBTFUL, HOLD),
        (target(), {**DOUBTFUL, "flowing_s": 0.24}, PASS),
        (target(), {**DOUBTFUL, "ended": True}, PASS),
        (target(), {"suspicion": FAILED, "suspect_s": 9}, PASS),
        (target(), FLOOD, HOLD),
        (target(), {**FLOOD, "suspect_s": 0.5}, STOP),
        (target(), {**FLOOD, "suspect_s": 0.5, "repeatable": False}, HOLD),
        (target(), {**FLOOD, "cleared": True}, PASS),
        (target(muted=(CERTAIN,)), FLOOD, PASS),
        (target(shield=False), {**FLOOD, "runaway": True}, PASS),
        # After another user's bad reply.
        (target(suspicion=ODD), {"varied": False}, PASS),
        (target(suspicion=FAILED), {"varied": False}, HOLD),
        (target(suspicion=CERTAIN), {}, PASS),
        (target(suspicion=CERTAIN), {"varied": False, "held_s": 5}, PASS),
        (target(suspicion=FAILED), {"queued_s": 2, "flowing_s": 0.5}, HOLD),
        (target(suspicion=FAILED), {"queued_s": 2, "flowing_s": 1}, PASS),
        (target(suspicion=FAILED), {"queued_s": 0.05, "flowing_s": 0.05}, PASS),
        # After a failed probe.
        (target(SUSPECT), {}, HOLD),
        (target(SUSPECT), {"held_s": 5}, PASS),
        (target(SUSPECT), {"suspicion": FAILED}, STOP),
        (target(BROKEN), {}, STOP),
        (target(BROKEN), {"repeatable": False}, PASS),
        (target(COOLING), {}, PASS),
        (target(replace(BROKEN, cause=Cause.TIMEOUT)), {"varied": False}, PASS),
        # Later.
        (target(), RUN, HOLD),
        (target(), {**RUN, "quiet_s": 1}, PASS),
        (target(), {**RUN, "suspicion": FAILED, "suspect_s": 9}, HOLD),
        (target(), {**RUN, "suspicion": FAILED, "held_s": 20}, PASS),
        (target(), {**RUN, "suspicion": FAILED, "cleared": True}, PASS),
        (target(muted=(FAILED,)), RUN, PASS),
        (target(muted=(FAILED,)), {**RUN, "runaway": True}, STOP),
        (target(SUSPECT), {**RUN, "suspicion": FAILED}, STOP),
        (target(SUSPECT), {"opened": True, "suspicion": FAILED}, PASS),
        (target(BROKEN), {"opened": True, "suspicion": ODD}, STOP),
        (target(BROKEN), {"opened": True}, PASS),
        # The last frame.
        (target(), LAST, PASS),
        (target(), {**LAST, "suspicion": ODD}, PASS),
        (target(SUSPECT), {**LAST, "suspicion": ODD}, HOLD),
        (target(), {**LAST, "suspicion": FAILED}, HOLD),
        (target(), {**LAST, "suspicion": DOWN}, HOLD),
        (target(), {**LAST, "suspicion": FAILED, "cleared": True}, PASS),
    ],
)
def test_a_stream_passes_waits_or_stops(view, stream, expected):
    step = flow(view, StreamState(**stream))
    assert (HOLD if isinstance(step, Wait) else step) == expected
