"""The four things that must be known before a restart, each with how it is known.

A signal that cannot be read proves nothing. Where a proof is missing, the restart is held and a
person is told what is missing.
"""

from probed.model.causes import SILENCE, Verdict
from probed.model.probes import Signs, Warn
from probed.model.units import Hold, Phase, PortFacts
from probed.recovery.state import Held, ModelEvidence, Unit
from probed.text import duration

# What a silence with these signs leaves open, until `busy_limit`.
_DOUBTS = {
    Signs.NONE: "no sign of work can be read, nor who is connected",
    Signs.CONNECTED: "others are connected, and no sign of work can be read",
    Signs.INDIRECT: "it shows signs of work",
}


def wrong_unit(unit: Unit, target: str) -> str | None:
    """What shows that the port is another server's."""
    port = unit.members[target].port
    if not port.foreign:
        return None
    return f"the port belongs to {port.holder}, not to {unit.name}; correct `unit` or `url`"


def never_answered(unit: Unit, target: str) -> str | None:
    """Why nothing shows that a failure at this URL is the unit's."""
    member = unit.members[target]
    if member.answered or unit.name is None or unit.status.phase is not Phase.RUNNING:
        return None
    if unit.crash_looping:
        return None
    return f"`url` has never answered as a model server{_ports(unit, member.port)}"


def doubt(unit: Unit, target: str, track: ModelEvidence, now: float) -> Held | None:
    """Why somebody may yet be being served by a model that is silent to probed."""
    if unit.status.phase is Phase.CRASHED or track.silent_since is None:
        return None
    if track.failure is None or not track.failure.unanswered:
        return None
    policy, signs = unit.members[target].policy, track.latest.signs
    if signs is Signs.BATCH and now < (until := track.silent_since + policy.turn_wait_s):
        return Held(Hold.PROOF, "a request is running, and its batch may yet end", until)
    if signs in _DOUBTS and now < (until := track.silent_since + policy.busy_limit_s):
        return Held(Hold.PROOF, f"somebody may be being served: {_DOUBTS[signs]}", until)
    return None


def missing(unit: Unit, target: str, track: ModelEvidence, now: float) -> bool:
    """Not on purpose is the unit's phase, and not probed's own doing is the cause itself."""
    wrong_server = wrong_unit(unit, target) or never_answered(unit, target)
    return bool(wrong_server or doubt(unit, target, track, now))


def known(unit: Unit, target: str, track: ModelEvidence, turn: str | None) -> dict[str, str]:
    """For the incident. `turn` is one that has outlasted its wait."""
    return {
        "right_server": _right_server(unit, target),
        "nobody_served": _nobody_served(unit, target, track, turn),
        "not_our_doing": (track.failure and track.failure.request_ruled_out)
        or "no request was served",
        "not_on_purpose": _not_on_purpose(unit),
    }


def _ports(unit: Unit, port: PortFacts) -> str:
    if not port.unit_ports:
        return ""
    ports = ", ".join(map(str, port.unit_ports))
    return f", and {unit.name} listens on port{'s' * (len(port.unit_ports) > 1)} {ports}"


def _right_server(unit: Unit, target: str) -> str:
    member = unit.members[target]
    if not member.answered:
        return f"{unit.name} itself has crashed"
    if member.port.ours:
        return f"the URL has answered as a model server, and {unit.name} held its port"
    return "the URL has answered as a model server, and nothing shows its port to be another's"


def _nobody_served(unit: Unit, target: str, track: ModelEvidence, turn: str | None) -> str:
    policy, failure = unit.members[target].policy, track.failure
    if unit.status.phase is Phase.CRASHED:
        return f"{unit.name} is down"
    if failure and (failure.cause in SILENCE or track.silent_since is not None):
        return {
            Signs.STILL: "its signs of work stood still",
            Signs.ALONE: "nobody else was connected",
            Signs.BATCH: f"its signs of work stood still for {duration(policy.turn_wait_s)}",
        }.get(
            failure.signs, f"unknown, but no probe was served for {duration(policy.busy_limit_s)}"
        )
    if turn and failure and failure.fatal_warning is Warn.MEMORY:
        return f"its memory is running out, and {turn}"
    if turn:
        degenerate = failure and failure.cause and failure.cause.verdict is Verdict.DEGENERATE
        return f"its replies are {'garbage' if degenerate else 'failing'}, and {turn}"
    return "no user's turn was open, and none was seen just before"


def _not_on_purpose(unit: Unit) -> str:
    if unit.status.assumed:
        return "no target is paused; without a `status_command`, a stop cannot be seen"
    return f"no target is paused, and just before, {unit.name} was {unit.status.phase}"
