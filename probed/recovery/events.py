"""The events that go into `step`, and the actions that come out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from probed.activity.usage import Usage
from probed.model.causes import Cause
from probed.model.gpus import GpuFacts
from probed.model.probes import ProbeResult
from probed.model.units import Attempt, Outcome, Policy, PortFacts, UnitStatus

# From the config and the store.


@dataclass(frozen=True, slots=True)
class Joined:
    """A target uses this unit, or its settings changed."""

    target: str
    policy: Policy
    passed_run: str | None = None  # the run in which an earlier probed got a good reply from it


@dataclass(frozen=True, slots=True)
class Left:
    target: str


@dataclass(frozen=True, slots=True)
class Inherited:
    """Attempts from the stored ledger, under this unit's name or an alias of it."""

    attempts: tuple[Attempt, ...]


# From operators.


@dataclass(frozen=True, slots=True)
class Paused:
    target: str
    until: float


@dataclass(frozen=True, slots=True)
class Resumed:
    target: str
    refill: bool = False


@dataclass(frozen=True, slots=True)
class DrillWanted:
    target: str
    wanted: bool = True


# From watching the server.


@dataclass(frozen=True, slots=True)
class UnitSeen:
    status: UnitStatus


@dataclass(frozen=True, slots=True)
class RoundEnded:
    """A result for each of the unit's models that the target's server holds now."""

    target: str
    epoch: int  # the unit's, when the round began
    results: Mapping[str, ProbeResult]
    on_demand: bool = False  # a model that is gone may be loaded again
    answered: bool = True  # the URL has, at some time, answered as a model server
    port: PortFacts = field(default_factory=PortFacts)
    leak: str = ""  # why the unit is to be restarted now, although its replies are sound
    gpus: GpuFacts = field(default_factory=GpuFacts)
    took_s: float = 0.0
    extra: bool = False  # it is no round of the plain schedule


@dataclass(frozen=True, slots=True)
class RoundFailed:
    """A round gave no verdict, through probed's own fault."""

    target: str
    problem: str


# The steps of a restart, in order: each action, and then the event that answers it.


@dataclass(frozen=True, slots=True)
class Check:
    """A restart is due. Take a restart slot, measure who is using the server, answer `Checked`."""

    target: str
    epoch: int
    due_at: float  # only turns that were under way then hold the restart
    wait_for_turns: bool  # False once `turn_wait` has run out
    trust_indirect: bool  # count CPU time and bytes as a turn; not if the failed probe saw those


@dataclass(frozen=True, slots=True)
class Checked:
    check: Check
    queue: str | None  # why another unit must restart first
    usage: Mapping[str, Usage]  # by target


@dataclass(frozen=True, slots=True)
class Prepare:
    """Nothing holds it. Collect evidence, read the unit's status again, and answer `Prepared`."""

    check: Check


@dataclass(frozen=True, slots=True)
class Prepared:
    """Preparing takes time, so this says once more what `Checked` did, without sampling."""

    check: Check
    queue: str | None
    usage: Mapping[str, Usage]
    attempt_id: str


@dataclass(frozen=True, slots=True)
class Recover:
    """Write the attempt to the ledger, then carry it out, then answer `Acted`."""

    attempt: Attempt
    cause: Cause | None
    reason: str
    budget: str  # how much of it is now used, in plain words; for an escalation, why it is made
    preconditions: Mapping[str, str] = field(default_factory=dict)  # how each is known to hold
    escalator: str | None = None  # the target whose `escalate_unit` is to be started


@dataclass(frozen=True, slots=True)
class Acted:
    """PENDING means that it was done, and awaits a good reply."""

    outcome: Outcome = Outcome.PENDING
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Record:
    """Update the attempt's line in the ledger. With a `detail`, the attempt has just ended."""

    attempt: Attempt
    detail: str = ""


Event = (
    Joined
    | Left
    | Inherited
    | Paused
    | Resumed
    | DrillWanted
    | UnitSeen
    | RoundEnded
    | RoundFailed
    | Checked
    | Prepared
    | Acted
)
Action = Check | Prepare | Recover | Record
