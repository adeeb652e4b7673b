"""Text or logprobs in, findings out. No I/O, and nothing outside the standard library.

Patterns in this package are strings, which `re` compiles and caches at their first use, so that
importing it costs next to nothing. Each takes time linear in the text, or sees a bounded part.
"""

from probed.detect.judge import judge_probe, judge_text
from probed.detect.logprobs import PenaltyAdvice, logprob_distance, penalty_advice
from probed.detect.markup import visible_text
from probed.detect.repeats import detect_repeat_token, longest_repeat_run, repetition_ratio
from probed.detect.stream import LoopWatcher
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
