"""What is shown of each target, in `/status`, the metrics and alerts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from probed.model.causes import Cause
from probed.model.commands import Commands
from probed.model.gpus import GpuFault, GpuProcess, GpuReading, GpuUse
from probed.model.probes import Asking, ProbeResult, Warn
from probed.model.server_errors import ServerError
from probed.model.traffic import Cost, Traffic
from probed.model.units import Hold, Method


class State(StrEnum):
    STARTING = auto()
    HEALTHY = auto()
    SUSPECT = auto()
    UNHEALTHY = auto()
    RESTARTING = auto()
    GAVE_UP = auto()
    BUSY = auto()
    ASLEEP = auto()
    STOPPED = auto()
    MISCONFIGURED = auto()

    @property
    def ok(self) -> bool:
        """Whether nobody needs to look."""
        return self not in {State.UNHEALTHY, State.RESTARTING, State.GAVE_UP, State.MISCONFIGURED}

    @property
    def takes_traffic(self) -> bool:
        """`misconfigured` does, so that a mistake in probed's config drains no pool."""
        return self is State.MISCONFIGURED or (
            self.ok and self not in {State.STARTING, State.STOPPED}
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One probe in a target's history."""

    at: float
    state: State
    cause: Cause | None
    first_token_s: float | None
    tokens_per_s: float | None


LATENCY_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, float("inf"))


@dataclass(frozen=True, slots=True)
class Histogram:
    counts: tuple[int, ...] = (0,) * len(LATENCY_BUCKETS_S)  # per bucket, not cumulative
    sum_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    """A target's counters, from probed's start."""

    probes: Mapping[Cause | None, int] = field(default_factory=dict)
    attempts: Mapping[Method, int] = field(default_factory=dict)
    holds: Mapping[Hold, int] = field(default_factory=dict)  # times that each began
    crashes: int = 0  # that systemd or the container's engine healed by itself
    first_token: Histogram = Histogram()
    total: Histogram = Histogram()


class SpareState(StrEnum):
    IDLE = auto()
    STANDING_IN = auto()  # it has answered since the server was last sound
    FAILED = auto()  # its latest request, however long ago


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyStatus:
    address: str
    connected: bool
    waiting: int = 0  # requests and replies that it holds
    continued: int = 0  # cut streams that it finished
    spare: SpareState | None = None  # None without `fallback`
    spared: int = 0  # requests that the spare answered
    spare_problem: str = ""
    cost: Cost = field(default_factory=Cost)  # since probed started


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetStatus:
    name: str
    state: State
    since: float | None = None  # when it entered that state, or its outage began
    reason: str = ""  # for the state, in plain words
    server_error: ServerError | None = None  # why it died or fails, until it answers well again
    unexplained: bool = False  # it is `stopped`, and nobody was seen to ask for that
    passed_before: bool = False  # this run has, so it is `starting` only because probed is
    hold: Hold | None = None
    other_holds: frozenset[Hold] = frozenset()  # that stand behind it
    hold_reason: str = ""
    hold_until: float | None = None  # when the last of them ends; None if one has no end
    resume: tuple[str, ...] = ()  # the arguments with which `probed resume` ends them all, if any
    commands: Commands = field(default_factory=Commands)
    warnings: Mapping[Warn, str] = field(default_factory=dict)
    paused_until: float | None = None
    turns: int = 0  # open leases, and requests in flight through the proxy
    unit: str | None = None
    model: str | None = None
    models: Mapping[str, ProbeResult | None] = field(default_factory=dict)  # None: not yet probed
    asking: Mapping[str, Asking] = field(default_factory=dict)  # by model
    server: str | None = None
    server_version: str | None = None
    restarts: int = 0  # within restart_window
    last_probe: ProbeResult | None = None  # the worst of `models`, else the latest
    last_probe_age_s: float | None = None
    baseline_first_token_s: float | None = None
    baseline_tokens_per_s: float | None = None
    traffic: Traffic = field(default_factory=Traffic)
    tally: Tally = Tally()
    proxy: ProxyStatus | None = None
    gpus: tuple[GpuUse, ...] = ()  # on which it holds memory now
    gpu_faults: tuple[GpuFault, ...] = ()  # of the GPUs that it uses, or last used
    gpu_rivals: tuple[GpuProcess, ...] = ()  # others that hold much of those, or else of any GPU
    muted: bool = False  # its pause holds back alerts too
    drill: bool = False  # it is `restarting` for one
    for_gpu: bool = False  # it was sound, and is `restarting` to get its GPU back

    @property
    def full_reason(self) -> str:
        held = f"; restart held: {self.hold_reason}" if self.hold_reason else ""
        return self.reason + held

    @property
    def server_ok(self) -> bool:
        return self.state.ok and not self.unexplained

    @property
    def proxy_unresponsive(self) -> bool:
        """Whether its proxy keeps clients from it, however sound the server is."""
        return Warn.PROXY_UNRESPONSIVE in self.warnings

    @property
    def ok(self) -> bool:
        return self.server_ok and not self.proxy_unresponsive

    @property
    def takes_traffic(self) -> bool:
        return (self.state.takes_traffic or self.passed_before) and not self.proxy_unresponsive


@dataclass(frozen=True, slots=True)
class DrillStep:
    name: str
    ok: bool
    took_s: float
    detail: str


@dataclass(frozen=True, slots=True, kw_only=True)
class DrillStatus:
    unit: str = ""  # what it restarts, in words
    running: bool = False
    steps: tuple[DrillStep, ...] = ()  # those that are over
    waiting: str = ""  # what the next step is waiting for
    hold: Hold | None = None  # the kind of that wait, if it is a hold
    incident: str | None = None  # once the restart has begun

    @property
    def passed(self) -> bool:
        return bool(self.steps) and not self.running and all(step.ok for step in self.steps)


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """Everything that the routes, the metrics and the page show."""

    at: float
    targets: Mapping[str, TargetStatus]
    host: str = ""
    instance: str = ""  # new at each start, so that two addresses of one probed can be told
    probing: bool = True  # probes are being made on time
    peers: int = 0  # how many the config lists
    dry_run: bool = False
    problems: tuple[str, ...] = ()  # probed's own, such as a full disk or a refused reload
    gpus: GpuReading = field(default_factory=GpuReading)
    escalated_at: float | None = None  # the last time; it ends the faults logged before then
    outdated: bool = False  # probed was installed anew since this one started
    reloaded_at: float | None = None
    start_settings: str | None = None  # a digest of those that a reload cannot change

    @property
    def ok(self) -> bool:
        return all(target.ok for target in self.targets.values())
