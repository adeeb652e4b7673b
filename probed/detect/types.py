"""The inputs and results of the rules."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class Token:
    """One generated token. A logprob that the server sent as null is NaN."""

    text: str
    logprob: float
    top: tuple[tuple[str, float], ...] = ()  # the likeliest candidates, with their logprobs


@dataclass(frozen=True, slots=True)
class Finding:
    """One rule that fired."""

    rule: str
    cause: str  # empty for a remark that does not make the reply degenerate
    measured: float
    threshold: float
    detail: str

    def __str__(self) -> str:
        measured = round(self.measured, 2)
        return f"{self.detail} ({self.rule}: {measured:g}, threshold {self.threshold:g})"


@dataclass(frozen=True, slots=True)
class Judgement:
    """All findings about one reply, the most specific first."""

    findings: tuple[Finding, ...] = ()

    @property
    def cause(self) -> str | None:
        return next((finding.cause for finding in self.findings if finding.cause), None)

    @property
    def degenerate(self) -> bool:
        return self.cause is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class Thresholds:
    """A count fires when it is reached, a share when it is exceeded. See docs/detectors.md."""

    # Any reply
    char_run: int = 16
    loop_copies: int = 5
    loop_chars: int = 24
    special_run: int = 6
    debris: int = 3
    script_pairs: int = 3
    blank_run: int = 48
    nan_tokens: int = 2
    surprise: float = 7.0

    # A reply to the hello prompt
    redundancy: float = 0.35
    turns: int = 3
    salad: int = 5

    # Any other reply
    repetition_ratio: float = 0.5
    line_run: int = 4
    word_run: int = 12
    code_repetition_ratio: float = 0.9
    code_line_run: int = 12
    runaway_chars: int = 256
    stale_end: float = 0.7
    cycle_lines: int = 20
    chain_chars: int = 350
    glued_chars: int = 80
    mutating_chars: int = 160

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not value > 0:
                raise ValueError(f"{field.name} must be above 0, not {value}")


DEFAULTS = Thresholds()
