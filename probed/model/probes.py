"""The plan for a round of probes, and each model's result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from probed.detect import Finding
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Verdict
from probed.model.units import Attempt, Run

SERVER = ""  # in place of a model's name: the server as a whole

_NO_ANSWER = SILENCE | {Cause.REFUSED, Cause.RESET, Cause.CRASH_LOOP, Cause.LOADING}


class Skip(Enum):
    """Why a model was not probed."""

    ASLEEP = auto()
    IDLE = auto()  # a probe would keep it from its idle unload
    IN_USE = auto()  # a probe would disturb a conversation or a load
    RELOADS = auto()  # a probe would make the server load it anew


class Signs(Enum):
    """What showed of the server's work while it did not answer."""

    NONE = auto()  # there was no signal to read
    ALONE = auto()  # no signal to read, and nobody else was connected
    CONNECTED = auto()  # no signal to read, and others were connected
    STILL = auto()  # a signal that would show work stood still
    IDLE = auto()  # it said that it is overloaded, but has no work at all
    BATCH = auto()  # a request runs, and the counters will not move until its batch ends
    INDIRECT = auto()  # bytes or CPU time moved, as they also do when a hung server spins
    SPINS = auto()  # CPU time moved, and nobody else was connected
    COUNTERS = auto()  # the engine's own counters moved


AT_WORK = frozenset({Signs.COUNTERS, Signs.INDIRECT})
COMPUTING = frozenset({Signs.INDIRECT, Signs.SPINS})  # as a load also does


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
    PROXY_UNRESPONSIVE = auto()
    PROXY_FAILING = auto()
    MEMORY = auto()
    DEEP = auto()
    TOOLS = auto()
    CANNOT_RESTART = auto()
    NEVER_PASSED = auto()
    RECURRING = auto()
    CORRUPTED_REQUESTS = auto()
    GPU = auto()


class Asking(StrEnum):
    """What a model can be asked without harm."""

    FULL = auto()
    PLAIN = auto()  # none of probed's request options
    NONE = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundTiming:
    """Where a result's round stands to the plain schedule, on the monotonic clock."""

    extra: bool = False  # it was brought forward, as after a user's error, or follows one that was
    began: float = 0.0
    retry_at: float = 0.0  # the soonest that the plain schedule would follow it up


@dataclass(frozen=True, slots=True, kw_only=True)
class ProbeResult:
    """One model's part in one round. With no `skip`, `cause` or `fatal_warning`, it passed."""

    at: float = 0.0
    model: str = ""
    skip: Skip | None = None  # the model was not asked
    cause: Cause | None = None
    detail: str = ""  # what happened, in plain words
    warnings: Mapping[Warn, str] = field(default_factory=dict)  # each with its figures
    fatal_warning: Warn | None = None  # one that `restart_on` makes a failure
    advice: str = ""

    # The request and its reply.
    request: Json = field(default_factory=dict)  # the body as sent
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    findings: tuple[Finding, ...] = ()
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens_per_s: float | None = None
    drift: float | None = None  # distance from the baseline's logprobs; may be infinite

    # What recovery needs to know beside the cause.
    signs: Signs = Signs.NONE
    down: bool = False  # no model server took the request, as while one starts
    request_ruled_out: str = ""  # how probed knows that its own request is not to blame
    certain: bool = False  # its reply is garbage from any model, as NaN is
    never_passed: bool = False  # no probe of this model is known to have passed, in any run
    just_loaded: bool = False
    can_unload: bool = False  # unloading this model would spare others a restart
    only_deep: bool = False  # it failed a deep probe, and answers short requests well
    timing: RoundTiming = RoundTiming()

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict if self.cause else Verdict.OK

    @property
    def reason(self) -> str:
        """Why it passed, failed or was skipped."""
        fatal = self.fatal_warning and self.warnings.get(self.fatal_warning)
        return fatal or self.detail

    @property
    def unproven(self) -> bool:
        """Whether it failed a rule that this model may always fail, as a completion model does."""
        return self.never_passed and self.verdict is Verdict.DEGENERATE and not self.certain

    @property
    def unanswered(self) -> bool:
        """Whether it failed for want of an answer, and not by a wrong one."""
        cut_short = self.cause is Cause.RESET and self.first_token_s is not None
        return self.down or (self.cause in _NO_ANSWER and not cut_short)


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundPlan:
    """What recovery asks of one round. A model that it names is probed even if that disturbs it."""

    run: Run = field(default_factory=Run)
    epoch: int = 0  # the unit's
    urgent: bool = False  # probe every model
    confirming: Collection[str] = ()  # models whose failure or cure is to be confirmed
    rechecks: Collection[str] = ()  # models that the proxy wants probed, in its own spelling
    curing: Attempt | None = None  # its model may be loaded, to confirm the cure
    paused: bool = False  # load no model for `keep_loaded`
    in_use: bool = False  # an application has a turn open
    keep_place: bool = True  # a probe may stay in the server's queue until the next round

    @property
    def routine(self) -> bool:
        return not (self.urgent or self.confirming or self.rechecks or self.curing)
