"""What recovery remembers about a unit and the targets that share it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Self

from probed.model.gpus import GpuFacts, GpuFault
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
from probed.recovery.evidence import Condition, ModelEvidence

CRASH_LOOP_CRASHES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A target, as its unit sees it."""

    policy: Policy
    run: Run
    models: Mapping[str, ModelEvidence]  # SERVER is the only key while no model is known
    # Against models that failed and were then unloaded, kept for their return.
    unloaded: Mapping[str, ModelEvidence] = field(default_factory=dict)
    paused_until: float | None = None
    answered: bool = True  # its URL has, at some time, answered as a model server
    port: PortFacts = field(default_factory=PortFacts)
    internal_errors: int = 0  # rounds in a row that gave no verdict, through probed's own fault
    internal_error: str = ""  # the last of them
    leak: str = ""  # why it is to be restarted for its memory, as of its latest round
    gpus: GpuFacts = field(default_factory=GpuFacts)  # as of its latest round
    drill: bool = False  # an operator wants one, and it has not begun

    @property
    def cannot_probe(self) -> bool:
        return self.internal_errors >= self.policy.failure_threshold

    @property
    def unprobed(self) -> bool:
        return all(model.condition is Condition.NEW for model in self.models.values())

    @property
    def representative(self) -> Mapping[str, ModelEvidence]:
        """The models that tell how the server is: an unproven one only if no other is awake."""
        others = {n: m for n, m in self.models.items() if m.condition is not Condition.UNPROVEN}
        awake = any(model.condition is not Condition.ASLEEP for model in others.values())
        return others if awake else self.models

    @property
    def sound(self) -> bool:
        return all(model.sound for model in self.representative.values())


@dataclass(frozen=True, slots=True)
class Held:
    """One reason not to restart now."""

    hold: Hold
    reason: str
    until: float | None = None
    # The last try at a restart found it, and only another try can show that it has ended.
    from_last_try: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Unit:
    """The thing that is restarted: a systemd unit, a container or a `restart_command`."""

    key: str
    name: str | None  # None: there is nothing to restart, and probed only watches
    members: Mapping[str, Member] = field(default_factory=dict)
    grace_s: float = 0  # the longest of its members'

    # Its process, as the service manager shows it.
    status: UnitStatus = field(default_factory=lambda: UnitStatus(phase=Phase.UNKNOWN))
    # Goes up whenever the process may have changed, or a model was unloaded. The result of a probe
    # that began in an earlier epoch is dropped.
    epoch: int = 0
    crashes: int = 0  # since the last good reply
    stopping_since: float | None = None
    was_stopped: bool = False  # and has not been seen running since
    stopped_run: str = ""  # the id of a run that was seen stopped on purpose

    # probed's own attempts to cure it.
    attempts: tuple[Attempt, ...] = ()  # oldest first
    ledger_lost_at: float | None = None  # attempts before this may be missing
    sound_since: float | None = None  # after the latest cure, while it has yet to hold
    acting: bool = False  # the latest attempt is being carried out
    denied: Held | None = None  # the latest attempt was refused
    waiting: Held | None = None  # the next attempt waits for a user's turn, or for another unit
    turn_since: float | None = None  # when it began to wait for a turn

    @property
    def pending(self) -> Attempt | None:
        """The attempt that awaits a good reply."""
        if self.attempts and self.attempts[-1].outcome is Outcome.PENDING:
            return self.attempts[-1]
        return None

    @property
    def uncured_attempts(self) -> int:
        """How many attempts in a row did not help, or were followed by a relapse."""
        return sum(1 for _ in self._uncured())

    @property
    def last_uncured(self) -> Attempt | None:
        return next(self._uncured(), None) if self.attempts else None

    def tried(self, method: Method) -> bool:
        """Whether one of the uncured attempts was of this kind."""
        return any(attempt.method is method for attempt in self._uncured())

    def _uncured(self) -> Iterator[Attempt]:
        """Latest first. A drill that is over may lie between a cure and its relapse."""
        attempts = (a for a in reversed(self.attempts) if not (a.drill and a.settled))
        return takewhile(lambda attempt: not attempt.settled, attempts)

    @property
    def gpu_fault(self) -> GpuFault | None:
        """A fault of its GPU that, by the driver's word, no restart of the unit can cure."""
        return next((m.gpus.incurable for m in self.members.values() if m.gpus.incurable), None)

    @property
    def crash_looping(self) -> bool:
        return self.crashes + (self.status.phase is Phase.CRASHED) >= CRASH_LOOP_CRASHES

    def stopped_for(self, target: str) -> bool:
        """Targets that share a `restart_command` may be stopped one by one."""
        return self.status.phase is Phase.STOPPED and target not in self.status.running_targets

    def policy(self, target: str) -> Policy:
        """The target's policy, with the unit's grace."""
        policy = self.members[target].policy
        return policy if policy.grace_s >= self.grace_s else replace(policy, grace_s=self.grace_s)

    def with_member(self, target: str, **changes: Any) -> Self:
        member = replace(self.members[target], **changes)
        return replace(self, members={**self.members, target: member})
