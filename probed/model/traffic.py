"""Users' requests: what is counted of them, and whether the proxy lets them pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto

from probed.detect import Finding
from probed.model import Json
from probed.model.causes import Cause, Verdict

_PROMPT_KEYS = ("system", "messages", "prompt", "input", "tools")


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestShape:
    """The size of a user's request, for a deep probe to copy. 0 is unknown."""

    prompt_tokens: int = 0
    reply_tokens: int = 0
    parallel: int = 0  # requests in flight, with this one


def prompt_tokens(request: Mapping[str, object]) -> int:
    """The fewest tokens that a request's prompt can have: one for each word or image."""
    return sum(len(str(request.get(key, "")).split()) for key in _PROMPT_KEYS)


class Suspicion(IntEnum):
    """How much a user's reply says against the server. Listed from mildest to gravest."""

    ODD = auto()  # unusual text, or an error that the request may have caused
    FAILED = auto()  # it failed a rule, such as a loop, which a user can also ask for
    CERTAIN = auto()  # garbage from any model
    DOWN = auto()  # the server has crashed, cannot be reached or is loading


class Admit(StrEnum):
    """What the proxy does with a new request. Listed from mildest to strictest."""

    PASS = auto()
    TRY = auto()  # the server is thought to be down, so a failed connection needs no probe
    DRILL = auto()  # wait, so that the turns under way end and leave a gap for the restart
    CHECK = auto()  # wait for the verdict, then pass unless it is bad
    WAIT = auto()  # until a restart or an unload has cured it
    REFUSE = auto()


@dataclass(frozen=True, slots=True)
class Admission:
    admit: Admit = Admit.PASS
    why: str = ""  # for the user
    cause: Cause | None = None
    due_s: int = 0  # until a restart that is held may begin
    loading: bool = False  # the server says so, or is seen to read and compute as it starts


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What an application says about one real reply."""

    text: str | None = None
    arguments: tuple[str, ...] = ()  # of each tool call
    error: str | None = None
    finish_reason: str | None = None
    model: str | None = None
    params: Json = field(default_factory=dict)
    profile: str | None = None
    prompt_tokens: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Traffic:
    """Counts of the replies that users got."""

    ok: int = 0  # this and `causes` count from probed's start
    causes: Mapping[Cause, int] = field(default_factory=dict)  # of `unavailable` replies
    window: int = 0  # the latest reports, kept across restarts
    window_degenerate: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Cost:
    """Users' requests to a model through the proxy. Each counts at most once in each field."""

    requests: int = 0
    garbage: int = 0  # it reached the user
    waited: int = 0  # the proxy held the request or its reply, for a verdict or a cure
    spared: int = 0  # it was sent to the spare
    refused: int = 0  # it ended in an error, and not for a mistake of the user's

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            requests=self.requests + other.requests,
            garbage=self.garbage + other.garbage,
            waited=self.waited + other.waited,
            spared=self.spared + other.spared,
            refused=self.refused + other.refused,
        )


EXCERPT_CHARS = 200

GENERATION_PARAMS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "repetition_penalty",
    "max_tokens",
    "max_completion_tokens",
    "num_predict",
)
_LOAD_OPTIONS = (
    "num_ctx",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "use_mmap",
    "num_thread",
    "draft_num_predict",
    "shift",  # the only one that stands outside `options`
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Judged:
    """A judged reply, fit to log and count. It holds users' words only with `keep_report_text`."""

    cause: Cause | None
    findings: tuple[Finding, ...] = ()
    excerpt: str = ""
    model: str = ""
    params: Mapping[str, float] = field(default_factory=dict)

    @property
    def degenerate(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE


def generation_params(params: Json) -> dict[str, float]:
    """A request's sampling settings. Nothing else is kept, since it can hold a user's messages."""
    options = params.get("options")  # where Ollama keeps them
    merged = {**params, **options} if isinstance(options, dict) else params
    return {name: merged[name] for name in GENERATION_PARAMS if _is_number(merged.get(name))}


def load_options(request: Json) -> Json:
    """The settings of a request to Ollama's own API in which any difference reloads the model."""
    options = request.get("options")
    given = {**(options if isinstance(options, dict) else {}), "shift": request.get("shift")}
    numbers = ((name, given.get(name)) for name in _LOAD_OPTIONS)
    return {name: n for name, n in numbers if isinstance(n, int | float) and abs(n) < 2**31}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63
