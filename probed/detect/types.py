"""What goes into a judgement, and what comes out."""

from dataclasses import dataclass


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
        return f"{self.detail} ({self.rule}: {self.measured:.3g}, threshold {self.threshold:.3g})"


@dataclass(frozen=True, slots=True)
class Judgement:
    """All findings about one reply, the most telling first."""

    findings: tuple[Finding, ...] = ()

    @property
    def cause(self) -> str | None:
        return next((finding.cause for finding in self.findings if finding.cause), None)

    @property
    def degenerate(self) -> bool:
        return self.cause is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class Thresholds:
    char_run: int = 16
    repetition_ratio: float = 0.5
    line_run: int = 4


DEFAULTS = Thresholds()
