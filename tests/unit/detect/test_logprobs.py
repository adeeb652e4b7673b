import math

import pytest

from probed.detect import (
    PenaltyAdvice,
    Token,
    judge_probe,
    judge_text,
    logprob_distance,
    penalty_advice,
)

BASELINE = (("Hello", -1.0), ("Hi", -2.0), ("I", -3.0))


@pytest.mark.parametrize("judge", [judge_probe, judge_text])
@pytest.mark.parametrize(
    ("logprobs", "cause"),
    [
        ([math.nan], "nan"),
        ([-1, -1, math.nan, math.nan], "nan"),
        ([-10.8] * 8, "nan"),
        ([math.nan, -1, -1, -1], None),
        ([-9999] * 8, None),
        ([-12, -0.1, -0.2, -0.1], None),
    ],
)
def test_broken_logprobs(judge, logprobs, cause):
    assert judge("Hello", tokens=[Token("x", logprob) for logprob in logprobs]).cause == cause


def test_nan_explains_a_run_better_than_the_run_does():
    assert judge_probe("." * 32, tokens=[Token(".", math.nan)] * 32).cause == "nan"


@pytest.mark.parametrize(
    ("top", "distance"),
    [
        (BASELINE, 0),
        ((("Hi", -1.25), ("Hello", -1.5), ("I", -3.0)), 0.75),
        ((("Hi", -2.0), ("I", -3.0), ("Yo", -4.5)), 3.5),
        ((("Hello", math.nan), ("Hi", -2.0)), math.inf),
        ((), math.inf),
    ],
)
def test_distance(top, distance):
    assert logprob_distance(BASELINE, top) == distance


def test_distance_reads_five_tokens_and_survives_odd_ones():
    five = [(name, -float(rank)) for rank, name in enumerate("abcde")]
    assert logprob_distance([*five, ("f", -6.0)], [*five, ("f", -9.0)]) == 0
    odd = [("", -1.0), ("", -3.0), ("x", -math.inf)]
    assert logprob_distance(odd, odd) == 0
    assert logprob_distance((), BASELINE) == 0


def test_advice_is_just_enough():
    """The ninth copy leads by 2 with 8 before it: above 2/8 by frequency, above 2 by presence."""
    tokens = [Token("ppo", -0.5, (("ppo", -0.5), ("x", -2.5)))] * 9
    assert penalty_advice(tokens) == PenaltyAdvice("ppo", 0.26, 2.01)


def test_advice_knows_that_a_rival_is_penalised_too():
    loop = Token("a", -0.5, (("a", -0.5), ("b", -0.8), ("c", -4.5)))
    assert penalty_advice([Token("b", -1), *[loop] * 5]) == PenaltyAdvice("a", 0.11, 4.01)


def test_no_advice_without_a_loop_or_rivals():
    assert penalty_advice([]) is None
    assert penalty_advice([Token(text, -1, (("x", -2),)) for text in "hello"]) is None
    assert penalty_advice([Token("a", -1)] * 9) is None
    assert penalty_advice([Token("a", math.nan, (("b", math.nan),))] * 9) is None
