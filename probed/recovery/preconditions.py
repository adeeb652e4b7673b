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
    Signs.NONE: "it may be busy with other clients: probed can see neither them nor its work",
    Signs.CONNECTED: "it may be busy with other clients: some are connected",
    Signs.INDIRECT: "it may be busy with other clients: it shows signs of work",
    Signs.BATCH: "it may be busy with a long request, which shows no progress until its batch ends",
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


def explain(
    unit: Unit, target: str, evidence: ModelEvidence, waited_s: float | None
) -> dict[str, str]:
    """A sentence on how each is known, for the incident. Users' turns were given `waited_s`."""
    ruled_out = (evidence.failure and evidence.failure.request_ruled_out) or "none was served"
    return {
        "right_server": _right_server(unit, target),
        "nobody_served": _nobody_served(unit, target, evidence, waited_s),
        "not_our_doing": f"The probe's own request was not to blame: {ruled_out}.",
        "not_on_purpose": _not_on_purpose(unit),
    }


def _right_server(unit: Unit, target: str) -> str:
    member = unit.members[target]
    if not member.answered:
        return f"It was the right server: {unit.name} itself had crashed."
    known = "It was the right server: the URL had answered as a model server"
    if member.port.ours:
        return f"{known}, and {unit.name} held its port."
    return f"{known}, and no other server was seen on its port."


def _nobody_served(unit: Unit, target: str, evidence: ModelEvidence, waited_s: float | None) -> str:
    policy, failure = unit.members[target].policy, evidence.failure
    if unit.status.phase is Phase.CRASHED:
        return f"Nobody was being served: {unit.name} was down."
    if failure and (failure.cause in SILENCE or evidence.silent_since is not None):
        known = {
            Signs.STILL: "the server made no progress",
            Signs.ALONE: "nobody else was connected",
            Signs.SPINS: "it used CPU time, but nobody else was connected",
            Signs.BATCH: f"the server made no progress for {duration(policy.turn_wait_s)}",
        }
        if failure.signs in known:
            return f"Nobody was being served: {known[failure.signs]}."
        return (
            "It is not known whether others were being served, but no probe had been answered "
            f"for {duration(policy.busy_limit_s)}."
        )
    if waited_s is None:
        return "No user's request was seen to be under way."
    waited = f"Users' requests under way were given {duration(waited_s)} to finish"
    if failure and failure.fatal_warning is Warn.MEMORY:
        return f"{waited}, as its memory was running out."
    if failure and failure.cause:
        garbage = failure.verdict is Verdict.DEGENERATE
        return f"{waited}, while its replies were {'garbage' if garbage else 'failing'}."
    return f"{waited}."


def _not_on_purpose(unit: Unit) -> str:
    if unit.status.assumed:
        return "Nobody had paused it. Without a `status_command`, probed cannot see a stop."
    phase = "had crashed" if unit.status.phase is Phase.CRASHED else f"was {unit.status.phase}"
    return f"Nobody had paused or stopped it: {unit.name} {phase}."
