"""The words that probed speaks, as frozen types.

Fields named `at` or ending in `_until` are wall-clock seconds since the epoch and are for people.
Decisions use the monotonic clock only. Durations are seconds, in names ending `_s`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from probed.detect import Finding

Json = dict[str, Any]


class Verdict(StrEnum):
    """Listed from best to worst."""

    OK = auto()
    DEGENERATE = auto()
    HTTPERROR = auto()
    UNREACHABLE = auto()


class Cause(StrEnum):
    EMPTY = auto()
    CHAR_RUN = auto()
    LOOP = auto()
    SPECIAL_TOKENS = auto()
    SALAD = auto()
    NAN = auto()
    WRONG_ANSWER = auto()

    SERVER_ERROR = auto()
    BAD_BODY = auto()
    AUTH = auto()
    NOT_FOUND = auto()
    BAD_REQUEST = auto()
    GRAMMAR = auto()
    NOT_A_MODEL_SERVER = auto()
    OVERLOADED = auto()
    LOADING = auto()

    REFUSED = auto()
    RESET = auto()
    CRASH_LOOP = auto()
    TIMEOUT = auto()
    STALLED = auto()
    DNS = auto()
    TLS = auto()

    @property
    def verdict(self) -> Verdict:
        if self in _DEGENERATE:
            return Verdict.DEGENERATE
        return Verdict.UNREACHABLE if self in _UNREACHABLE else Verdict.HTTPERROR

    @property
    def in_words(self) -> str:
        return _IN_WORDS[self]


_IN_WORDS = {
    Cause.EMPTY: "an empty reply",
    Cause.CHAR_RUN: "one character over and over",
    Cause.LOOP: "a reply that loops",
    Cause.SPECIAL_TOKENS: "special tokens in place of text",
    Cause.SALAD: "gibberish",
    Cause.NAN: "broken arithmetic in the model",
    Cause.WRONG_ANSWER: "wrong answers",
    Cause.SERVER_ERROR: "an error from the server",
    Cause.BAD_BODY: "an unreadable answer",
    Cause.AUTH: "a refused key",
    Cause.NOT_FOUND: "an unknown model or route",
    Cause.BAD_REQUEST: "a rejected request",
    Cause.GRAMMAR: "a failed grammar",
    Cause.NOT_A_MODEL_SERVER: "an answer from something else",
    Cause.OVERLOADED: "a request turned away",
    Cause.LOADING: "a model that is still loading",
    Cause.REFUSED: "no connection",
    Cause.RESET: "a broken connection",
    Cause.CRASH_LOOP: "crash after crash",
    Cause.TIMEOUT: "no reply",
    Cause.STALLED: "a reply that stalls",
    Cause.DNS: "an unknown host name",
    Cause.TLS: "a TLS failure",
}

# The server took the request and said nothing more. Only signs of progress tell busy from hung.
SILENCE = frozenset({Cause.TIMEOUT, Cause.STALLED})
# The request or its route is wrong, which no restart can cure.
MISTAKES = frozenset(
    {
        Cause.AUTH,
        Cause.NOT_FOUND,
        Cause.BAD_REQUEST,
        Cause.GRAMMAR,
        Cause.NOT_A_MODEL_SERVER,
        Cause.DNS,
        Cause.TLS,
    }
)
_DEGENERATE = frozenset(
    {
        Cause.EMPTY,
        Cause.CHAR_RUN,
        Cause.LOOP,
        Cause.SPECIAL_TOKENS,
        Cause.SALAD,
        Cause.NAN,
        Cause.WRONG_ANSWER,
    }
)
_UNREACHABLE = SILENCE | {Cause.REFUSED, Cause.RESET, Cause.CRASH_LOOP, Cause.DNS, Cause.TLS}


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


HELD = "; restart held: "  # in a reason, between the fault and the hold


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
    PROOF = auto()
    GRACE = auto()


class Warn(StrEnum):
    DRIFT = auto()
    SLOW = auto()
    CPU_FALLBACK = auto()
    SAMPLING_LOOP = auto()
    STARVED = auto()
    SPIKE = auto()
    TEMPLATE = auto()
    PROBE_RELOADS = auto()
    LOAD_FAILED = auto()
    PROXY_DOWN = auto()
    MEMORY = auto()
    DEEP = auto()
    CANNOT_RESTART = auto()


class Trigger(StrEnum):
    """What `restart_on` can list beside warnings."""

    EXIT = auto()


class Asking(StrEnum):
    """What a model can be asked without harm."""

    FULL = auto()
    PLAIN = auto()  # none of probed's request options
    NONE = auto()


class Admit(StrEnum):
    """What the proxy does with a new request. Listed from mildest to strictest."""

    PASS = auto()
    TRY = auto()  # the server is thought to be down, so a failed connection needs no probe
    CHECK = auto()  # wait for the verdict, then pass unless it is bad
    WAIT = auto()  # for the cure
    REFUSE = auto()


@dataclass(frozen=True, slots=True)
class Admission:
    admit: Admit = Admit.PASS
    why: str = ""  # for the user
    cause: Cause | None = None
    due_s: int = 0  # until a restart that is held may begin


class Fault(Exception):
    """A request that failed for a reason on the other side. Any other exception is probed's bug."""

    def __init__(
        self,
        cause: Cause,
        detail: str,
        gateway_status: int | None = None,
        status: int | None = None,
    ) -> None:
        """`gateway_status`: a 502, 503 or 504 in no known words, such as a proxy sends.

        `status`: the HTTP status, or the code of an error inside a stream.
        """
        super().__init__(detail)
        self.status = status
        self.cause = cause
        self.gateway_status = gateway_status
        self.detail = detail


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeResult:
    """One model's verdict, with its evidence."""

    at: float
    model: str = ""
    cause: Cause | None = None
    detail: str = ""  # why, in plain words
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    findings: tuple[Finding, ...] = ()
    request: Json = field(default_factory=dict)  # the body as sent
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens_per_s: float | None = None
    drift: float | None = None  # distance from the baseline's logprobs; may be infinite
    warnings: Mapping[Warn, str] = field(default_factory=dict)  # each with its figures
    advice: str = ""

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict if self.cause else Verdict.OK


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
    started: float | None = None  # on the monotonic clock
    auto_restarts: int = 0  # systemd's NRestarts
    on_demand: bool = False  # a connection to its port would start it
    detail: str = ""  # where it cannot be restarted: why not, and what to do
    unasked: bool = False  # it is STOPPED, and nobody was seen to ask for that
    exited: bool = False  # and its process ended by itself, with success
    assumed: bool = False  # there is nobody to ask, so it is taken to be running
    running_targets: frozenset[str] = frozenset()  # of a shared command that is stopped for others


@dataclass(frozen=True, slots=True, kw_only=True)
class PortFacts:
    """What this machine shows of a URL's port, beside a target's unit. By default, nothing."""

    holder: str = ""  # the unit that listens on it
    ours: bool = False  # that is the target's unit
    foreign: bool = False  # another service: no known forwarder, and not tied to the target's unit
    model_server: bool = False  # the holder runs the program of a known model server
    forwards: bool = False  # a proxy or a container's port, so users may reach the server past it
    socket: bool = False  # systemd holds it, for a service that a connection starts
    dormant: bool = False  # and that service is not running
    idle_exit: bool = False  # and it exits when nobody has connected for a while
    unit_ports: tuple[int, ...] = ()  # on which the target's unit listens


class Method(StrEnum):
    RESTART = auto()
    UNLOAD = auto()
    ESCALATE = auto()


class Outcome(StrEnum):
    """How an attempt at recovery ended."""

    PENDING = auto()
    CURED = auto()
    NOT_CURED = auto()
    ASLEEP = auto()  # the model is no longer loaded, so nothing could confirm the cure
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
    settled: bool = False  # an `ok` or `probed resume` has since ended its run of attempts
    drill: bool = False
    refunded: bool = False  # by `probed resume --refill`

    @property
    def counts(self) -> bool:
        """Towards the budget and the cooldown."""
        return not (self.drill or self.refunded)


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
    # `verdict`), `baseline`, `signals`, `unit` (objects), `journal`, `kernel` (lines), `gpu`,
    # `advice` (text).
    evidence: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One probe in a target's history."""

    at: float
    state: State
    cause: Cause | None
    first_token_s: float | None
    tokens_per_s: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What an application says about one real reply."""

    text: str | None = None
    error: str | None = None
    finish_reason: str | None = None
    model: str | None = None
    params: Json = field(default_factory=dict)
    profile: str | None = None
    prompt_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """Reports about real traffic."""

    ok: int = 0  # this and `causes` count from probed's start
    causes: Mapping[Cause, int] = field(default_factory=dict)  # of `unavailable` replies
    window: int = 0  # the latest reports, kept across restarts
    window_degenerate: int = 0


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


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyStatus:
    address: str
    connected: bool
    waiting: int = 0  # requests and replies that it holds


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetStatus:
    name: str
    state: State
    reason: str = ""  # the state and any hold, in plain words
    unexplained: bool = False  # it is `stopped`, and nobody was seen to ask for that
    vouched: bool = False  # it is `starting` only because probed is, and this run has passed before
    hold: Hold | None = None
    hold_until: float | None = None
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
    traffic: Traffic = Traffic()
    tally: Tally = Tally()
    proxy: ProxyStatus | None = None
    gpu_fault: str = ""  # the kernel's last word of one, while restarts have not helped
    muted: bool = False  # its pause holds back alerts too
    drill: bool = False  # it is `restarting` for one

    @property
    def ok(self) -> bool:
        return self.state.ok and not self.unexplained

    @property
    def takes_traffic(self) -> bool:
        return self.state.takes_traffic or self.vouched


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
    waiting: str = ""  # why the next is not
    incident: str | None = None  # once the restart has begun

    @property
    def passed(self) -> bool:
        return bool(self.steps) and not self.running and all(step.ok for step in self.steps)


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """Everything that the routes, the metrics and the page show."""

    at: float
    targets: Mapping[str, TargetStatus]
    dry_run: bool = False
    problems: tuple[str, ...] = ()  # probed's own, such as a full disk or a refused reload
    outdated: bool = False  # probed was installed anew since this one started

    @property
    def ok(self) -> bool:
        return all(target.ok for target in self.targets.values())
