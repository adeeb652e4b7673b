"""What recovery remembers about a unit, the targets that share it, and their models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile

from probed.model.probes import ProbeResult
from probed.model.units import (
    Attempt,
    Hold,
    Method,
    Outcome,
    Phase,
    Policy,
    PortFacts,
    Run,
    UnitStatus,
)

CRASH_LOOP_CRASHES = 3


class Condition(Enum):
    """What a model's latest reading came to."""

    NEW = auto()
    OK = auto()
    LOADING = auto()
    FAILING = auto()
    SILENT = auto()  # and nothing tells whether it is busy or hung
    BUSY = auto()
    ASLEEP = auto()
    MISTAKE = auto()


@dataclass(frozen=True, slots=True)
class Grace:
    began: float
    until: float
    load: bool = False  # of a model only: it excuses not answering yet, and holds no restart


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelEvidence:
    """The evidence about one model."""

    condition: Condition = Condition.NEW
    latest: ProbeResult = field(default_factory=ProbeResult)
    # Kept after it runs out, so that a server that never gets going cannot earn another.
    grace: Grace | None = None
    failure: ProbeResult | None = None  # the last of the current streak
    streak: int = 0
    wrong: int = 0  # of that streak, the wrong answers
    last_wrong: ProbeResult | None = None
    unanswered_loads: int = 0  # times in a row that it loaded, and left again without an answer
    recent: tuple[bool, ...] = ()  # True for a failure
    silent_since: float | None = None
    busy_since: float | None = None

    @property
    def sound(self) -> bool:
        up = self.condition in {Condition.OK, Condition.BUSY, Condition.ASLEEP}
        return up and not self.failing

    @property
    def failing(self) -> bool:
        return self.streak > 0 and self.condition not in {Condition.ASLEEP, Condition.MISTAKE}


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A target, as its unit sees it."""

    policy: Policy
    tracks: Mapping[str, ModelEvidence]
    paused_until: float | None = None
    unloaded: Mapping[str, ModelEvidence] = field(
        default_factory=dict
    )  # models that failed, and left
    passed_in: str | None = None  # the invocation in which it has given a good reply
    answered: bool = True  # its URL has, ever, as a model server
    port: PortFacts = field(default_factory=PortFacts)
    down_at: float | None = None  # when its server was last known to end a run
    spoiled: int = 0  # rounds in a row that gave no verdict, through probed's own fault
    problem: str = ""  # what spoiled the last
    recycle: str = ""  # as in its latest round
    drill: bool = False  # an operator wants one, and it has not begun

    @property
    def blind(self) -> bool:
        return self.spoiled >= self.policy.failure_threshold


@dataclass(frozen=True, slots=True)
class Held:
    hold: Hold
    reason: str
    until: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Unit:
    key: str
    name: str | None  # None: there is nothing to restart, and probed only watches
    members: Mapping[str, Member] = field(default_factory=dict)
    status: UnitStatus = field(default_factory=lambda: UnitStatus(phase=Phase.UNKNOWN))
    # Moves on whenever the process may have changed. A probe from an earlier epoch says nothing.
    epoch: int = 0
    crashes: int = 0  # since the last `ok`
    was_stopped: bool = False  # and has not been seen running since
    attempts: tuple[Attempt, ...] = ()  # oldest first
    acting: bool = False
    denied: Held | None = None
    waiting: Held | None = None  # for a turn, or for others to restart first
    turn_since: float | None = None
    ledger_lost_at: float | None = None  # restarts before this may be missing from the ledger
    grace_s: float = 0  # the longest of its members'
    stopping_since: float | None = None
    stopped_invocation: str = ""  # seen stopped on purpose, however it looks later

    @property
    def pending(self) -> Attempt | None:
        if self.attempts and self.attempts[-1].outcome is Outcome.PENDING:
            return self.attempts[-1]
        return None

    @property
    def futile(self) -> int:
        """Attempts in a row that no `ok` has followed."""
        return sum(1 for _ in takewhile(lambda a: not a.settled, reversed(self.attempts)))

    @property
    def sound(self) -> bool:
        return all(t.sound for member in self.members.values() for t in member.tracks.values())

    def tried(self, method: Method) -> bool:
        """Whether one of those attempts was of this kind."""
        return any(a.method is method for a in self.attempts[len(self.attempts) - self.futile :])

    @property
    def crash_looping(self) -> bool:
        return self.crashes + (self.status.phase is Phase.CRASHED) >= CRASH_LOOP_CRASHES

    def policy(self, target: str) -> Policy:
        policy = self.members[target].policy
        return policy if policy.grace_s >= self.grace_s else replace(policy, grace_s=self.grace_s)

    def run(self, target: str) -> Run:
        """Without systemd's word, runs are told apart by the moments when the server was down."""
        if id := self.status.invocation:
            ours = any(attempt.successor == id for attempt in self.attempts)
        else:
            down_at = self.members[target].down_at
            id, ours = "" if down_at is None else f"after {down_at}", self.futile > 0
        return Run(id, ours, self.epoch, self.crash_looping)

    def stopped_for(self, target: str) -> bool:
        """Targets that share a restart command may be stopped one by one."""
        return self.status.phase is Phase.STOPPED and target not in self.status.running_targets
