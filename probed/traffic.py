"""Applications' reports about real replies: each one judged, and counted without its text."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from probed.causes import classify_error
from probed.config import Target
from probed.detect import Finding, judge_text
from probed.model import Cause, Json, Report, Traffic, Verdict
from probed.shape import CHARS_PER_TOKEN, RequestShape, prompt_tokens
from probed.store import Store
from probed.text import clip

JUDGED_CHARS = 64_000  # a reply that goes bad stays bad to its end, and probes must not wait
EXCERPT_CHARS = 200
MODEL_CHARS = 200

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
_TOOL_CALLS = frozenset({"tool_calls", "function_call"})
_CAUSES = {cause.value: cause for cause in Cause}


@dataclass(frozen=True, slots=True, kw_only=True)
class Judged:
    """What may be said about a report. It holds users' words only with `keep_report_text`."""

    cause: Cause | None
    findings: tuple[Finding, ...] = ()
    excerpt: str = ""
    model: str = ""
    params: Mapping[str, float] = field(default_factory=dict)

    @property
    def degenerate(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE


def judge_report(report: Report, target: Target) -> Judged:
    """The text is judged first, since a stream of garbage often ends in an error too."""
    cause, findings = _judge_text(report, target)
    if report.error and cause in {None, Cause.EMPTY}:
        cause, findings = _cause_of(report.error), ()
    if cause is None:
        return Judged(cause=None)
    keep = target.keep_report_text
    return Judged(
        cause=cause,
        findings=findings if keep else tuple(replace(f, detail="") for f in findings),
        excerpt=clip(report.text or report.error or "", EXCERPT_CHARS) if keep else "",
        model=clip(report.model or "", MODEL_CHARS),
        params=generation_params(report.params),
    )


def generation_params(params: Json) -> dict[str, float]:
    """Only known numbers: the rest of a request can hold a user's messages."""
    options = params.get("options")  # where Ollama keeps them
    merged = {**params, **options} if isinstance(options, dict) else params
    return {name: merged[name] for name in GENERATION_PARAMS if _is_number(merged.get(name))}


def shape_of(report: Report, turns: int) -> RequestShape:
    return RequestShape(
        prompt_tokens=report.prompt_tokens or prompt_tokens(report.params),
        reply_tokens=len(report.text or "") // CHARS_PER_TOKEN,
        parallel=turns,
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63


def _judge_text(report: Report, target: Target) -> tuple[Cause | None, tuple[Finding, ...]]:
    judgement = judge_text(
        (report.text or "")[-JUDGED_CHARS:],
        finish_reason=report.finish_reason,
        profile=report.profile or target.profile,
        thresholds=target.thresholds,
    )
    called_a_tool = judgement.cause == Cause.EMPTY and report.finish_reason in _TOOL_CALLS
    if judgement.cause is None or called_a_tool:
        return None, ()
    return Cause(judgement.cause), tuple(judgement.findings)


def _cause_of(error: str) -> Cause:
    """An application that knows the cause, as when it cuts a loop short, may just name it."""
    return _CAUSES.get(error) or classify_error(error)


class TrafficLog:
    """One target's counts, and the window of its latest reports."""

    def __init__(self, target: Target, store: Store) -> None:
        self._store = store
        self._ok = 0
        self._causes: Counter[Cause] = Counter()
        # One character a report, oldest first; "1" is degenerate.
        self._window = str((store.get("traffic", target.name) or {}).get("window", ""))
        self.configure(target)

    def configure(self, target: Target) -> None:
        self._target = target
        self._window = self._window[-target.spike_window :]

    def add(self, judged: Judged) -> None:
        if judged.cause:
            self._causes[judged.cause] += 1
        else:
            self._ok += 1
        window = (self._window + "01"[judged.degenerate])[-self._target.spike_window :]
        if window != self._window:
            self._window = window
            self._store.put("traffic", self._target.name, {"window": window})

    def summary(self) -> Traffic:
        return Traffic(
            ok=self._ok,
            causes=dict(self._causes),
            window=len(self._window),
            window_degenerate=self._window.count("1"),
        )

    @property
    def spike(self) -> str | None:
        """The `spike` warning, while too many of the latest reports are degenerate."""
        total, bad, limit = len(self._window), self._window.count("1"), self._target.spike_share
        if not bad or total < self._target.spike_min_reports or bad / total <= limit:
            return None
        return (
            f"{bad} of the last {total} reported replies were degenerate "
            f"({bad / total:.1%}; the limit is {limit * 100:g}%)"
        )
