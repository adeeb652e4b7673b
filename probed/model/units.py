"""What probed restarts, the limits on that, and the record of each attempt."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal

from probed.model import Json
from probed.model.causes import Cause

Scope = Literal["system", "user"]


class Hold(StrEnum):
    """Why an unhealthy target is not being restarted."""

    COOLDOWN = auto()
    BUDGET = auto()
    TURN = auto()
    PAUSED = auto()
    DRY_RUN = auto()
    NO_UNIT = auto()
    DENIED = auto()
    FLEET = auto()
    PROOF = auto()  # probed cannot rule out that a restart would be wrong
    GRACE = auto()
    GPU = auto()  # its driver says that no restart of the server can help


class Phase(StrEnum):
    """What a unit is doing, as far as it matters to recovery."""

    RUNNING = auto()  # active, or on its way up
    STOPPING = auto()  # on its way down, or a stop or restart is queued
    STOPPED = auto()  # on purpose, also where the stop left it `failed`
    CRASHED = auto()  # failed by itself, or waiting for systemd's own restart
    MISSING = auto()  # not found, masked or invalid
    UNKNOWN = auto()  # the service manager cannot be asked


@dataclass(frozen=True, slots=True, kw_only=True)
class UnitStatus:
    phase: Phase
    name: str = ""  # the unit's real name, which differs for an alias; empty where unknown
    invocation: str = ""  # changes with every start; empty where unknown
    started: float | None = None  # when its current process began, on the monotonic clock
    auto_restarts: int = 0  # systemd's NRestarts
    on_demand: bool = False  # a connection to its port would start it
    detail: str = ""  # why it cannot be restarted
    fix: str = ""  # what the operator can do about that
    no_access: bool = False  # it is UNKNOWN because this process may not use the engine's socket
    unasked: bool = False  # it is STOPPED, and nobody was seen to ask for that
    exited: bool = False  # and it is known that nobody asked the manager, so it is a crash
    assumed: bool = False  # there is nobody to ask, so it is taken to be running
    sibling: str = ""  # how another instance of its template stands in the way of a restart
    running_targets: frozenset[str] = frozenset()  # of a shared command that is stopped for others

    @property
    def explanation(self) -> str:
        """`detail` and `fix` as one sentence."""
        return f"{self.detail}; {self.fix}" if self.fix else self.detail


@dataclass(frozen=True, slots=True, kw_only=True)
class PortFacts:
    """Who holds the port of a target's URL. The defaults mean that nothing is known."""

    holder: str = ""  # the unit that listens on it
    ours: bool = False  # the holder is the target's unit
    foreign: bool = False  # the holder is no known forwarder, and not tied to the target's unit
    model_server: bool = False  # the holder runs the program of a known model server
    forwards: bool = False  # a proxy or a container's port, so users may reach the server past it
    socket: bool = False  # systemd holds it, for a service that a connection starts
    dormant: bool = False  # and that service is not running
    idle_exit: bool = False  # and it exits when nobody has connected for a while
    unit_ports: tuple[int, ...] = ()  # on which the target's unit listens
    timed_out: bool = False  # the lookup did, so the rest may be incomplete


class Method(StrEnum):
    RESTART = auto()
    UNLOAD = auto()
    ESCALATE = auto()


class Outcome(StrEnum):
    """How an attempt at recovery ended."""

    PENDING = auto()
    CURED = auto()
    NOT_CURED = auto()
    ASLEEP = auto()  # nothing could confirm the cure: the model is unloaded, or never passed
    FAILED = auto()  # the job, command or unload failed
    STOPPED = auto()  # the operator stopped the unit meanwhile
    DENIED = auto()  # nothing was touched, so it costs no budget


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """A line of the restart ledger."""

    id: str
    unit: str  # the key of the unit, such as `system:llama.service`
    target: str
    model: str
    method: Method
    began: float  # on this boot's monotonic clock; negative for an earlier boot
    invocation: str = ""  # the one that failed
    successor: str = ""  # the one that the attempt started
    outcome: Outcome = Outcome.PENDING
    settled: bool = False  # a good reply or `probed resume` has come since, and no relapse
    held: bool = False  # it cured the server, which then stayed sound
    drill: bool = False
    for_gpu: bool = False  # the server answered well, but had fallen back to the CPU
    refunded: bool = False  # by `probed resume --refill`

    @property
    def excused(self) -> bool:
        return self.drill or self.refunded

    @property
    def counts(self) -> bool:
        """Whether it counts towards the budget and the cooldown."""
        return not (self.excused or self.held)

    @property
    def helped(self) -> bool:
        """Whether the server came right, if only for a moment."""
        return self.outcome in {Outcome.CURED, Outcome.ASLEEP}


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """An attempt at recovery, with the evidence that it would have destroyed."""

    id: str  # the attempt's
    at: float
    target: str
    unit: str
    model: str
    server: str
    server_version: str
    method: Method
    cause: Cause | None
    reason: str
    outcome: Outcome = Outcome.PENDING
    outcome_detail: str = ""
    recover_s: float | None = None  # from the attempt to the good reply
    drill: bool = False
    # Keys, each where it could be had: `probes` (a list, oldest first, of ProbeResult's fields and
    # `verdict`), `baseline`, `signals`, `unit` and `gpus` (objects), `journal`, `kernel` (lines),
    # `advice` (text). Releases up to 0.2.0 stored nvidia-smi's output as `gpu`.
    evidence: Json = field(default_factory=dict)


DOWN_ON_PURPOSE = frozenset({Phase.STOPPING, Phase.STOPPED})


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """The settings of a target that recovery needs."""

    interval_s: float
    retry_interval_s: float
    failure_threshold: int
    flaky_threshold: int
    grace_s: float
    cooldown_s: float
    max_restarts: int
    restart_window_s: float
    turn_wait_s: float
    busy_limit_s: float
    restart_starved: bool = False
    restart_leaking: bool = False  # a restart for a leak need not wait for a gap between turns
    dry_run: bool = False
    escalate_unit: str | None = None


@dataclass(frozen=True, slots=True)
class Run:
    """One life of a server's process."""

    id: str = ""  # the service manager's, else invented when the server goes down; "" until then
    by_probed: bool = False  # probed's own restart began it; `current_run` fills this in
    passed: bool = False  # it has given a good reply


GRACE_STRETCH = 3  # visible loading makes grace at most this many times as long
