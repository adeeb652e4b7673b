import math
from collections import Counter
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from probed.detect import (
    LoopWatcher,
    Token,
    judge_probe,
    judge_text,
    logprob_distance,
    penalty_advice,
)
from probed.model.causes import Cause, Verdict

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
FRAGMENTS = ["<think>", "</think>", "<pad>", "\n```", "\n", " ", "|", "-", "\ud800", "\ufffd", "1"]
fragments = st.sampled_from([*FRAGMENTS, "hello ", "你好", "\x1b[2J"]) | st.text(max_size=6)
texts = st.lists(st.tuples(fragments, st.sampled_from([1, 1, 1, 5, 40])), max_size=10).map(
    lambda runs: "".join(fragment * copies for fragment, copies in runs)
)
words = st.text("bcdfg好ж", min_size=3, max_size=8)
tops = st.lists(st.tuples(st.sampled_from("abcdef"), st.floats(-20, 0)), min_size=1, max_size=5)


@seeded
@given(texts, texts, st.sampled_from([None, "stop", "length"]), st.sampled_from(["prose", "code"]))
def test_any_text_gets_a_known_cause_and_printable_evidence(text, reasoning, finish, profile):
    for judgement in (
        judge_probe(text, reasoning=reasoning, finish_reason=finish),
        judge_text(text, finish_reason=finish, profile=profile),
    ):
        assert not judgement.degenerate or Cause(judgement.cause).verdict is Verdict.DEGENERATE
        for finding in judgement.findings:
            assert str(finding).isprintable()
            assert math.isfinite(finding.measured)
            assert finding.measured >= finding.threshold or finding.rule == "empty"


@seeded
@given(texts)
def test_strict_only_adds_findings(text):
    for judge in (judge_probe, judge_text):
        assert judge(text, strict=True).degenerate >= judge(text).degenerate


@seeded
@given(texts, st.sampled_from("G!/3語"), st.integers(16, 300))
def test_a_greeting_that_ends_in_a_run_is_degenerate_whatever_came_first(text, char, run):
    assert judge_probe(text + char * run).degenerate


@seeded
@given(
    st.lists(words, min_size=1, max_size=6),
    st.sampled_from(["", " ", ", ", "\n"]),
    st.integers(0, 9),
)
def test_any_loop_is_found_wherever_it_is_cut(unit, separator, cut):
    text = "Well then. " + (separator.join(unit) + separator) * 45
    text = text[: len(text) - cut]
    assert judge_probe(text).degenerate
    assert judge_text(text).degenerate
    assert LoopWatcher().feed(text)


@seeded
@given(texts, st.lists(st.integers(0, 600), max_size=12))
def test_any_split_into_chunks_gives_the_same_finding(text, cuts):
    watcher = LoopWatcher()
    found = [watcher.feed(text[a:b]) for a, b in pairwise([0, *sorted(cuts), None])]
    assert found[-1] == LoopWatcher().feed(text)


@seeded
@given(tops, st.floats(0, 5))
def test_distance_measures_a_shift(top, shift):
    moved = [(text, logprob - shift) for text, logprob in top]
    assert math.isclose(logprob_distance(top, moved), shift, abs_tol=1e-9)


@seeded
@given(st.lists(tops.map(dict), min_size=8, max_size=16))
def test_the_advised_penalty_changes_the_token_and_a_smaller_one_does_not(steps):
    tokens = [Token(*max(top.items(), key=lambda pair: pair[1]), (*top.items(),)) for top in steps]
    advice = penalty_advice(tokens)

    def changes(penalty):
        seen = Counter()
        for token in tokens:
            scores = {text: logprob - penalty(seen[text]) for text, logprob in token.top}
            if token.text == advice.token and max(scores.values()) > scores[token.text] + 1e-7:
                return True
            seen[token.text] += 1
        return False

    if advice:
        assert changes(lambda count: advice.frequency * count)
        assert changes(lambda count: advice.presence * (count > 0))
        assert not changes(lambda count: (advice.frequency - 0.01) * count)
        assert not changes(lambda count: (advice.presence - 0.01) * (count > 0))
