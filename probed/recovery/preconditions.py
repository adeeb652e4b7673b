"""The four things that must be known before any restart.

    right server     the URL belongs to the unit that would be restarted
    nobody served    a silent server is not just busy with somebody else
    not our doing    the plainest request fails too (the probe's follow-ups settle this)
    not on purpose   nobody stopped or paused it (the unit's phase settles this)

A signal that cannot be read shows nothing. While one is not known, the restart is held.
"""

from dataclasses import replace

from probed.model.causes import SILENCE, Verdict
from probed.model.probes import Signs, Warn
from probed.model.units import Hold, Phase, PortFacts
from probed.recovery.evidence import ModelEvidence
from probed.recovery.state import Held, Unit
from probed.text import duration

_MAY_BE_SERVING = {
    Signs.NONE: "somebody may be being served: no sign of work can be read, nor who is connected",
    Signs.CONNECTED: (
        "somebody may be being served: others are connected, and no sign of work can be read"
    ),
    Signs.INDIRECT: "somebody may be being served: it shows signs of work",
    Signs.BATCH: "a request may be running, and its batch may yet end",
}


def unmet(unit: Unit, target: str, evidence: ModelEvidence, now: float) -> Held | None:
    """The first precondition that is not known to hold for this model's failure."""
    if wrong_server := wrong_unit(unit, target) or never_answered(unit, target):
        return Held(Hold.PROOF, wrong_server)
    return may_be_serving(unit, target, evidence, now)


def wrong_unit(unit: Unit, target: str) -> str | None:
    """What shows that the port is another server's."""
    port = unit.members[target].port
    if not port.foreign:
        return None
    return f"the port belongs to {port.holder}, not to {unit.name}; correct `unit` or `url`"


def never_answered(unit: Unit, target: str) -> str | None:
    """Why a failure at this URL may have nothing to do with the unit."""
    member = unit.members[target]
    runs_well = unit.status.phase is Phase.RUNNING and not unit.crash_looping
    if member.answered or unit.name is None or not runs_well:
        return None
    why = "`url` has never answered as a model server"
    if ports := member.port.unit_ports:
        plural = "s" if len(ports) > 1 else ""
        why += f", and {unit.name} listens on port{plural} {', '.join(map(str, ports))}"
    return why


def may_be_serving(unit: Unit, target: str, evidence: ModelEvidence, now: float) -> Held | None:
    """Why a model that is silent to probed may still be serving somebody."""
    if unit.status.phase is Phase.CRASHED or evidence.silent_since is None:
        return None
    if evidence.failure is None or not evidence.failure.unanswered:
        return None
    until = evidence.silent_since + evidence.deadlines(unit.members[target].policy).restart
    return Held(Hold.PROOF, _MAY_BE_SERVING[evidence.latest.signs], until) if now < until else None


def next_port_facts(
    known: PortFacts, found: PortFacts, *, answering: bool, unit_works: bool
) -> PortFacts:
    """What is known of a port after a new lookup.

    `unit_works`: the unit's CPU time has been seen to move with probed's requests.
    """
    if found.timed_out and known.foreign and not found.ours:
        return known  # a slow lookup does not show that the other server has gone
    if not (found.holder or answering):  # a dead server holds no port, so keep its last holder
        found = replace(known, unit_ports=found.unit_ports, socket=False, dormant=False)
    if found.foreign and unit_works and not found.model_server:
        return replace(found, foreign=False, forwards=True)  # a proxy that probed does not know
    return found


def explain(unit: Unit, target: str, evidence: ModelEvidence, waited: str | None) -> dict[str, str]:
    """How each is known, for the incident. `waited` says how long users' turns were given."""
    request_ruled_out = evidence.failure and evidence.failure.request_ruled_out
    return {
        "right_server": _right_server(unit, target),
        "nobody_served": _nobody_served(unit, target, evidence, waited),
        "not_our_doing": request_ruled_out or "no request was served",
        "not_on_purpose": _not_on_purpose(unit),
    }


def _right_server(unit: Unit, target: str) -> str:
    member = unit.members[target]
    if not member.answered:
        return f"{unit.name} itself has crashed"
    if member.port.ours:
        return f"the URL has answered as a model server, and {unit.name} held its port"
    return "the URL has answered as a model server, and nothing shows its port to be another's"


def _nobody_served(unit: Unit, target: str, evidence: ModelEvidence, waited: str | None) -> str:
    policy, failure = unit.members[target].policy, evidence.failure
    if unit.status.phase is Phase.CRASHED:
        return f"{unit.name} is down"
    if failure and (failure.cause in SILENCE or evidence.silent_since is not None):
        known = {
            Signs.STILL: "its signs of work stood still",
            Signs.ALONE: "nobody else was connected",
            Signs.SPINS: "it used CPU time, but nobody else was connected",
            Signs.BATCH: f"its signs of work stood still for {duration(policy.turn_wait_s)}",
        }
        unknown = f"unknown, but no probe was served for {duration(policy.busy_limit_s)}"
        return known.get(failure.signs, unknown)
    if not waited:
        return "no user's turn was open, and none was seen just before"
    if failure and failure.fatal_warning is Warn.MEMORY:
        return f"its memory is running out, and {waited}"
    degenerate = failure and failure.verdict is Verdict.DEGENERATE
    return f"its replies are {'garbage' if degenerate else 'failing'}, and {waited}"


def _not_on_purpose(unit: Unit) -> str:
    if unit.status.assumed:
        return "no target is paused; without a `status_command`, a stop cannot be seen"
    return f"no target is paused, and just before, {unit.name} was {unit.status.phase}"
