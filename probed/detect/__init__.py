"""Text or logprobs in, findings out. No I/O, and nothing outside the standard library."""

from probed.detect.judge import judge_probe, judge_text
from probed.detect.types import Finding, Judgement, Thresholds, Token

__all__ = ["Finding", "Judgement", "Thresholds", "Token", "judge_probe", "judge_text"]
