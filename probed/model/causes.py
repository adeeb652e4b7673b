"""The verdicts of a request, and the causes of a failed one."""

from dataclasses import dataclass, field
from enum import StrEnum, auto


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
    Cause.NAN: "NaN output (corrupt weights or a GPU fault)",
    Cause.WRONG_ANSWER: "wrong answers",
    Cause.SERVER_ERROR: "an error from the server",
    Cause.BAD_BODY: "a malformed response",
    Cause.AUTH: "a rejected API key",
    Cause.NOT_FOUND: "an unknown model or route",
    Cause.BAD_REQUEST: "a rejected request",
    Cause.GRAMMAR: "broken structured output",
    Cause.NOT_A_MODEL_SERVER: "no model server at this URL",
    Cause.OVERLOADED: "an overloaded server",
    Cause.LOADING: "a model that is still loading",
    Cause.REFUSED: "no connection",
    Cause.RESET: "a broken connection",
    Cause.CRASH_LOOP: "a crash loop",
    Cause.TIMEOUT: "no reply",
    Cause.STALLED: "a reply that stalls",
    Cause.DNS: "an unknown host name",
    Cause.TLS: "a TLS failure",
}

# The server accepted the request and sent nothing more. Only signs of progress tell busy from hung.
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


def cause_named(name: object) -> Cause | None:
    """The cause with this name in JSON, or None for anything else."""
    return next((cause for cause in Cause if cause == name), None)


@dataclass(eq=False)
class Fault(Exception):
    """A request that failed for a reason on the other side. Any other exception is probed's bug."""

    cause: Cause
    detail: str  # for people, and safe to show
    gateway_status: int | None = None  # a 502, 503 or 504 in no known words, as a proxy sends
    status: int | None = None  # the HTTP status, or the code of an error inside a stream
    # The server's own words, for code to search. They may hold a secret, so they are never shown.
    message: str = field(default="", repr=False)
    setting: str = ""  # the target's config key that would cure it, where one is known

    def __post_init__(self) -> None:
        super().__init__(self.detail)
