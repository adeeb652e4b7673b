"""What one probe has found, as it grows and as it is handed on."""

from dataclasses import dataclass, field, replace

from probed.model import Cause, ProbeResult, Warn
from probed.probe.judge import Reading
from probed.text import clip, redact

TEXT_MAX = 2000  # characters of the reply, and of its reasoning
DETAIL_MAX = 1000


@dataclass(slots=True)
class Conclusion:
    reading: Reading
    drift: float | None = None
    warnings: dict[Warn, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.reading.cause is None

    def fail(self, cause: Cause, detail: str) -> None:
        self.reading = replace(self.reading, cause=cause, detail=detail)

    def withhold(self, detail: str) -> None:
        """Neither a pass nor a failure: `overloaded` never counts, and confirms no cure."""
        self.fail(Cause.OVERLOADED, f"inconclusive: {detail}")

    def result(self, model: str, at: float) -> ProbeResult:
        reading, reply = self.reading, self.reading.reply
        return ProbeResult(
            at=at,
            model=model,
            cause=reading.cause,
            detail=_safe(reading.detail),
            text=_safe(reply.text, TEXT_MAX),
            reasoning=_safe(reply.reasoning, TEXT_MAX),
            finish_reason=reply.finish_reason,
            findings=tuple(replace(each, detail=_safe(each.detail)) for each in reading.findings),
            request=reply.request,
            first_token_s=reply.first_token_s,
            total_s=reply.total_s,
            tokens_per_s=reply.tokens_per_s,
            drift=self.drift,
            warnings={warning: _safe(words) for warning, words in self.warnings.items()},
            advice=_safe("; ".join(filter(None, self.advice))),
        )


def _safe(text: str, limit: int = DETAIL_MAX) -> str:
    return clip(redact(text), limit) if text else ""
