"""What the state machine is told, and what it asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from probed.model.causes import Cause
from probed.model.probes import ProbeResult
from probed.model.units import Attempt, Outcome, Policy, PortFacts, UnitStatus


@dataclass(frozen=True, slots=True)
class Joined:
    """A target uses this unit, or its settings changed."""

    target: str
    policy: Policy
    passed_in: str | None = None  # as an earlier probed stored it


@dataclass(frozen=True, slots=True)
class Left:
    target: str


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


@dataclass(frozen=True, slots=True)
class UnitSeen:
    status: UnitStatus


@dataclass(frozen=True, slots=True)
class RoundEnded:
    """A reading for each of the unit's models that the target's server holds now."""

    target: str
    epoch: int  # the unit's, when the probe began
    readings: Mapping[str, ProbeResult]
    on_demand: bool = False  # a model that is gone may be loaded again
    answered: bool = True  # the URL has, ever, as a model server
    port: PortFacts = field(default_factory=PortFacts)
    recycle: str = ""  # why the unit is to be restarted now, sound as its replies are


Probed = RoundEnded  # its name in 0.1.0, for callers of `step`


@dataclass(frozen=True, slots=True)
class RoundFailed:
    """A round gave no verdict, through probed's own fault."""

    target: str
    problem: str


@dataclass(frozen=True, slots=True)
class Inherited:
    """Attempts that the ledger holds under another name of this unit."""

    attempts: tuple[Attempt, ...]


@dataclass(frozen=True, slots=True)
class Checked:
    """The answer to `Check`."""

    target: str
    epoch: int
    attempt_id: str | None = None  # None: the supervisor is not ready to act on this check
    turn: str | None = None  # why a user's turn seems to be running
    queue: str | None = None  # why others must restart first
    indistinct: bool = False  # that turn cannot be told from those that began later
    due_at: float = inf  # as in the check


@dataclass(frozen=True, slots=True)
class Acted:
    """The answer to `Recover`. PENDING means that it was done, and awaits a good reply."""

    outcome: Outcome = Outcome.PENDING
    detail: str = ""


Event = (
    Joined
    | Left
    | Paused
    | Resumed
    | DrillWanted
    | UnitSeen
    | RoundEnded
    | RoundFailed
    | Inherited
    | Checked
    | Acted
)


@dataclass(frozen=True, slots=True)
class Check:
    """A restart is due. Take a place in the queue, look for a user's turn, and answer `Checked`."""

    target: str
    epoch: int
    mind_turns: bool
    trust_indirect: bool  # bytes and CPU time have not yet used up their credit
    due_at: float = inf  # only turns that were under way then hold it


@dataclass(frozen=True, slots=True)
class Recover:
    """Write the attempt to the ledger, then carry it out, then answer `Acted`."""

    attempt: Attempt
    cause: Cause | None
    reason: str
    budget: str  # how much of it this attempt has used, in plain words
    proofs: Mapping[str, str] = field(default_factory=dict)  # how each is known
    escalator: str | None = None  # the target whose `escalate_unit` is to be started


@dataclass(frozen=True, slots=True)
class Record:
    """Update the ledger. With a `detail`, the attempt has just ended."""

    attempt: Attempt
    detail: str = ""


Action = Check | Recover | Record
