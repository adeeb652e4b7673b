"""When a sound server may be restarted for practice."""

from probed.model.probes import SERVER, ProbeResult
from probed.recovery import proof, restraint
from probed.recovery.state import Condition, Member, Unit
from probed.recovery.view import describe

READING = ProbeResult(detail="an operator asked for a drill", request_ruled_out="nothing failed")


def refusal(unit: Unit, target: str, now: float) -> str:
    """Why not; "" where it may. The budget and the cooldown are for faults, and do not hold it."""
    if held := restraint.forbidden(unit, target, now):
        return held.reason
    if wrong := proof.wrong_unit(unit, target):
        return wrong
    if unit.futile:
        return f"an earlier restart of {unit.name} has not been confirmed by a good reply"
    for name, member in unit.members.items():
        if member.blind or not all(track.sound for track in member.tracks.values()):
            return f"a drill needs a sound server, and {name} is {describe(unit, name, now).state}"
    member = unit.members[target]
    witness = model(member)
    if witness == SERVER or member.tracks[witness].condition is Condition.ASLEEP:
        return "no model is loaded, so no reply could confirm the restart; load one first"
    return ""


def model(member: Member) -> str:
    """The one whose good reply is to confirm it."""
    return min(member.tracks, key=lambda name: member.tracks[name].condition is Condition.ASLEEP)
