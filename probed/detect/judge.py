"""Which rules apply to which kind of reply."""

from collections.abc import Sequence

from probed.detect.types import DEFAULTS, Finding, Judgement, Thresholds, Token


def judge_probe(
    text: str,
    *,
    reasoning: str = "",
    finish_reason: str | None = None,
    tokens: Sequence[Token] = (),
    strict: bool = False,
    thresholds: Thresholds = DEFAULTS,
) -> Judgement:
    return judge_text(text.strip() or reasoning, thresholds=thresholds)


def judge_text(
    text: str,
    *,
    finish_reason: str | None = None,
    profile: str = "prose",
    thresholds: Thresholds = DEFAULTS,
) -> Judgement:
    text = text.strip()
    if not text:
        return Judgement((Finding("empty", "empty", 0, 1, "the reply is empty"),))
    run = len(text) - len(text.rstrip(text[-1]))
    limit = 4 if run == len(text) else thresholds.char_run
    if run >= limit:
        return Judgement((Finding("char_run", "char_run", run, limit, "one character repeats"),))
    return Judgement()
