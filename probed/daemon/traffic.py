"""Applications' reports about real replies: each one judged, and counted without its text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from probed.config import Target
from probed.model.causes import Cause, Fault, cause_named
from probed.model.traffic import (
    EXCERPT_CHARS,
    Judged,
    Report,
    RequestShape,
    Traffic,
    generation_params,
    prompt_tokens,
)
from probed.reply.assess import Rules, assess
from probed.reply.errors import classify_error
from probed.reply.reader import CALLS_MAX, TEXT_MAX_CHARS, Call, Choice, Reply
from probed.reply.shapes import finish_reason
from probed.store import Store
from probed.text import clip


def judge_report(report: Report, target: Target) -> Judged:
    """Judge a report, and keep of it only what may be logged and stored."""
    calls = _latest_calls(report.arguments)
    choice = Choice(
        text=(report.text or "")[-TEXT_MAX_CHARS:],
        calls=calls,
        non_text=bool(calls),
        finish=finish_reason(report.finish_reason),
    )
    fault = None
    if report.error:
        # An application that knows the cause, as when it cuts a loop short, may just name it.
        fault = Fault(cause_named(report.error) or classify_error(report.error), "")
    rules = Rules(profile=report.profile or target.profile, thresholds=target.thresholds)
    assessment = assess(Reply([choice], fault), rules)
    cause, findings = assessment.cause, assessment.findings
    if cause is None:
        return Judged(cause=None)
    keep = target.keep_report_text
    return Judged(
        cause=cause,
        findings=findings if keep else tuple(replace(f, detail="") for f in findings),
        excerpt=clip(report.text or choice.arguments or report.error or "", EXCERPT_CHARS)
        if keep
        else "",
        params=generation_params(report.params),
    )


def _latest_calls(arguments: Sequence[str]) -> list[Call]:
    """As much of a report's tool calls as the reader would have kept."""
    calls, room = [], TEXT_MAX_CHARS
    for each in reversed(arguments[-CALLS_MAX:]):
        if room > 0:
            calls.append(Call("", each[-room:]))
            room -= len(each)
    return calls[::-1]


def shape_of(report: Report, turns: int) -> RequestShape:
    return RequestShape(
        prompt_tokens=report.prompt_tokens or prompt_tokens(report.params),
        reply_tokens=len((report.text or "").split()),  # never more than its tokens
        parallel=turns,
    )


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
        return f"{bad} of the last {total} reported replies were broken ({bad / total:.0%})"
