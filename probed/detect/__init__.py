"""Detect garbage in a model's output: text or logprobs in, findings out.

No I/O, and nothing outside the standard library.

A rule is a function that returns a `Finding` or None. To add one:
1. Write it in `loops` (repetition), `garbage` (character runs, special tokens, token salad),
   `decay` (a sound start that falls apart) or `logprobs`. Its limit is a field of `Thresholds`,
   which makes it a config key too.
2. Call it from `judge_probe` or `judge_text`, in `judge`.
3. List it in docs/detectors.md, and check `python -m tests.bench.accuracy` for false alarms.

Keep patterns as strings: `re` compiles and caches them on first use, so importing stays cheap.
A pattern must take time linear in the text, or be given a bounded part of it.
"""

from probed.detect.judge import LoopWatcher, judge_probe, judge_text
from probed.detect.logprobs import PenaltyAdvice, logprob_distance, penalty_advice
from probed.detect.loops import detect_repeat_token, longest_repeat_run, repetition_ratio
from probed.detect.markup import visible_text
from probed.detect.types import Finding, Judgement, Thresholds, Token

__all__ = [
    "Finding",
    "Judgement",
    "LoopWatcher",
    "PenaltyAdvice",
    "Thresholds",
    "Token",
    "detect_repeat_token",
    "judge_probe",
    "judge_text",
    "logprob_distance",
    "longest_repeat_run",
    "penalty_advice",
    "repetition_ratio",
    "visible_text",
]
