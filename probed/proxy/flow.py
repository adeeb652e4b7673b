"""What happens to the part of a stream that the client has not had yet. No I/O and no clock.

What has been sent cannot be taken back, so three parts may be kept back: a start that could be
garbage, a long run of one character, and the last frame of a reply that has failed a rule.
"""

from dataclasses import dataclass
from enum import Enum, auto

from probed.model.traffic import Admit, Suspicion
from probed.proxy.decide import TargetView, Wait, confirmed_fault, withholds

HEAD_HOLD_S = 1.0  # of the head and frames without output, so that they can go with the first token
OPENING_HOLD_S = 0.22  # of a first token that could be garbage
BRIEF_HOLD_S = 1.5  # longer than those two together; a stream that is held beyond it has waited
SUSPECT_HOLD_S = 5.0  # of any first tokens, after another user's bad reply
VERDICT_LAG_S = 1.0  # from the end of a probe until the proxy has its verdict
RUN_HOLD_S = 20.0  # of a run, or of a last frame whose body does not end
RUN_QUIET_S = 1.0  # a run that stands still for this long is not running away
MAKE_WAY_S = 0.5  # a probe that takes longer is queued behind this very garbage
POLL_S = 0.1  # how often a held stream is decided on, while the server sends nothing


class Gate(Enum):
    PASS = auto()
    STOP = auto()  # hang up on the server, and send none of what is held


@dataclass(frozen=True, slots=True, kw_only=True)
class StreamState:
    opened: bool = False  # the client has had output
    head_sent: bool = False
    has_output: bool = True
    repeatable: bool = True  # its request may be sent again

    could_be_garbage: bool = False  # all of its output so far
    varied: bool = True
    in_run: bool = False  # its latest pieces are one character or special token
    ended: bool = False  # the finish reason or the last frame has come
    runaway: bool = False
    suspicion: Suspicion | None = None
    cleared: bool = False  # a probe has passed since it became suspect

    held_s: float = 0.0  # since the first of what is held came
    queued_s: float = 0.0  # from the request to the first token
    flowing_s: float = 0.0  # since then
    quiet_s: float = 0.0  # since the latest piece
    suspect_s: float = 0.0  # since it asked for a probe


def flow(target: TargetView, stream: StreamState) -> Gate | Wait:
    """`Wait`: keep it back, and decide again after its next piece or that long."""
    if not target.update.shield:
        return Gate.PASS
    if _must_stop(target, stream):
        return Gate.STOP
    left_s = _hold_s(target, stream)
    return Wait(min(left_s, POLL_S)) if left_s > 0 else Gate.PASS


def _must_stop(target: TargetView, stream: StreamState) -> bool:
    if stream.ended:
        return False  # the rest of its body is about to come
    if stream.runaway or (stream.suspicion and confirmed_fault(target)):
        return True
    garbage = stream.suspicion in {Suspicion.FAILED, Suspicion.CERTAIN}
    if stream.opened or not stream.repeatable:
        return garbage and stream.in_run and target.fails_with_garbage
    if target.fails_with_garbage:
        admission = target.admission
        return garbage or (admission.admit is Admit.WAIT and not admission.due_s)
    waits = stream.could_be_garbage and _awaits_verdict(target, stream)
    return waits and stream.suspect_s >= MAKE_WAY_S


def _hold_s(target: TargetView, stream: StreamState) -> float:
    """For how much longer it is kept back, unless something changes."""
    unsent_garbage = stream.in_run or (stream.could_be_garbage and not stream.opened)
    if (stream.ended or unsent_garbage) and _awaits_verdict(target, stream):
        return RUN_HOLD_S - stream.held_s
    if stream.ended:
        return 0
    to_come = Suspicion.FAILED if stream.opened else Suspicion.CERTAIN  # if the run goes on
    if stream.in_run and withholds(target, to_come) and not stream.cleared:
        return min(RUN_HOLD_S - stream.held_s, RUN_QUIET_S - stream.quiet_s)
    if stream.opened or (stream.head_sent and not stream.has_output):
        return 0
    return max(_opening_hold_s(stream), _suspect_hold_s(target, stream))


def _awaits_verdict(target: TargetView, stream: StreamState) -> bool:
    graver = stream.ended or stream.suspicion is not Suspicion.ODD
    return graver and withholds(target, stream.suspicion) and not stream.cleared


def _opening_hold_s(stream: StreamState) -> float:
    if not stream.has_output:
        return HEAD_HOLD_S - stream.held_s
    return OPENING_HOLD_S - stream.flowing_s if stream.could_be_garbage else 0


def _suspect_hold_s(target: TargetView, stream: StreamState) -> float:
    """After a bad reply, a start is kept until it is varied and no verdict is near."""
    if not (target.fails_with_garbage or target.suspicion in {Suspicion.FAILED, Suspicion.CERTAIN}):
        return 0
    # A stream that was slow to begin may have queued behind the probe, which has then just ended.
    just_probed = stream.flowing_s < min(stream.queued_s, VERDICT_LAG_S)
    verdict_is_near = target.admission.admit is Admit.CHECK or just_probed
    return SUSPECT_HOLD_S - stream.held_s if verdict_is_near or not stream.varied else 0
