"""What a unit's state means for users' requests, where they come through the proxy.

The words reach whoever asks the proxy, so they hold no reply, unit name or other detail.
"""

import math
from dataclasses import replace

from probed.model.causes import SILENCE, Cause, Verdict
from probed.model.probes import SERVER
from probed.model.status import State
from probed.model.traffic import Admission, Admit
from probed.model.units import Hold, Method, Phase
from probed.recovery import evidence, proof
from probed.recovery.state import Condition, Held, ModelEvidence, Unit
from probed.recovery.view import View

POLL_S = 1.0  # between probes, while users wait for a start or for an error to be confirmed

_RESTARTING = Admission(Admit.WAIT, "the server is restarting")
_ENDS_SOON = {Hold.TURN, Hold.FLEET}
_ENDS_ON_TIME = {Hold.COOLDOWN, Hold.BUDGET, Hold.GRACE}


def admissions(unit: Unit, target: str, view: View, now: float) -> dict[str, Admission]:
    """By model. SERVER stands for all of the unit's, and what is left out passes."""
    attempt = unit.attempts[-1] if unit.acting else None
    tracks = unit.members[target].tracks
    cause = next((track.failure.cause for track in tracks.values() if track.failure), None)
    if attempt and attempt.method is not Method.UNLOAD:
        return {SERVER: replace(_RESTARTING, cause=cause)}
    if view.state is State.STOPPED:
        going_down = unit.status.phase is Phase.STOPPING and not view.unexplained
        stopped = Admission(Admit.TRY, "the server is stopped")
        return {SERVER: Admission(Admit.WAIT, "the server is stopping") if going_down else stopped}
    found = {model: _of_track(unit, target, track, view, now) for model, track in tracks.items()}
    if attempt and attempt.target == target:
        found[attempt.model] = Admission(Admit.WAIT, "the model is being unloaded", cause)
    if all(track.latest.down for track in tracks.values()):
        found[SERVER] = next(iter(found.values()))
    return {model: each for model, each in found.items() if each.admit is not Admit.PASS}


def _of_track(unit: Unit, target: str, track: ModelEvidence, view: View, now: float) -> Admission:
    restarted = unit.pending and unit.pending.method is not Method.UNLOAD
    if restarted and track.condition in {Condition.NEW, Condition.LOADING}:
        return _RESTARTING
    if _is_starting(track, now):
        return Admission(Admit.WAIT, "the server is starting", track.latest.cause)
    cause = track.failure.cause if track.failure and track.failing else None
    if cause is None:
        return Admission()  # what `restart_on` holds against it still leaves its replies sound
    if not evidence.sustained(track, unit.members[target].policy):
        unsure = track.condition is Condition.FAILING and cause not in SILENCE
        # A silence after a wrong answer does not clear the server.
        unsure |= track.wrong > 0 and track.condition in {Condition.FAILING, Condition.SILENT}
        return Admission(Admit.CHECK, "a probe has failed", cause) if unsure else Admission()
    if proof.missing(unit, target, track, now) or _serves_again(track):
        return Admission()
    if track.failure and track.failure.only_deep and view.held and view.held.hold not in _ENDS_SOON:
        return Admission()  # refusing everybody would be the greater outage
    return _broken(cause, view.held, now)


def _broken(cause: Cause, held: Held | None, now: float) -> Admission:
    what = f"the server fails its probes ({cause})"
    if held is None or held.hold in _ENDS_SOON:
        return Admission(Admit.WAIT, f"{what}, and is being restarted", cause)
    due_s = 0 if held.until is None else max(math.ceil(held.until - now), 0)
    admit = Admit.WAIT if held.hold in _ENDS_ON_TIME and held.until else Admit.REFUSE
    return Admission(admit, f"{what}, and its restart is held ({held.hold})", cause, due_s)


def _is_starting(track: ModelEvidence, now: float) -> bool:
    return evidence.in_grace(track, now) and (
        track.latest.down or track.latest.cause is Cause.LOADING
    )


def _serves_again(track: ModelEvidence) -> bool:
    return bool(track.failure and track.failure.unanswered) and track.condition is Condition.BUSY


def recheck_interval_s(unit: Unit, target: str, now: float) -> float:
    """From the start of one probe to the next, while users wait for the verdict.

    Only wrong answers are confirmed sooner. A server that is down may be back in a moment.
    """
    member, waits = unit.members[target], [math.inf]
    for track in member.tracks.values():
        cause = track.latest.cause
        unsure = track.condition is Condition.FAILING and not evidence.sustained(
            track, member.policy
        )
        if _is_starting(track, now) or (unit.waiting and not track.latest.unanswered):
            waits.append(POLL_S)
        elif cause and unsure and not track.latest.unanswered:
            waits.append(0 if cause.verdict is Verdict.DEGENERATE else POLL_S)
    return min(waits)
