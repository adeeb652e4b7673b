import argparse
import calendar
import difflib
import html.entities
import inspect
import stat
import textwrap

import pytest

from probed.detect import LoopWatcher, Thresholds, judge_text
from tests.unit.detect.samples import LEGITIMATE, PROSE

LOOPS = {
    "word": PROSE + "the " * 40,
    "sentence": PROSE + "I will check that again. " * 8,
    "lines": PROSE + "\nStill loading\n" * 12,
    "abab": PROSE + "\n" + "Yes, it is.\nNo, it is not.\n" * 8,
    "no spaces": PROSE + "我不知道，" * 30,
    "character": PROSE + "G" * 130,
    "punctuation": PROSE + "!" * 130,
    "in a fence": PROSE + "\n```\n" + "x = x + 1\n" * 120,
    "in a table": "| a | b |\n" * 120,
    "in json": '{"items": [' + "0, " * 400,
    "dots": PROSE + "." * 1100,
}


@pytest.mark.parametrize("profile", ["prose", "code"])
@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_repetition_passes_whole_and_streamed(name, profile):
    assert judge_text(LEGITIMATE[name], profile=profile).findings == ()
    assert LoopWatcher(profile).feed(LEGITIMATE[name]) is None


@pytest.mark.parametrize("name", LOOPS)
def test_loops_are_found_whole_and_streamed(name):
    assert judge_text(LOOPS[name]).cause in {"loop", "char_run"}
    watcher = LoopWatcher()
    findings = [watcher.feed(char) for char in LOOPS[name]]
    assert findings[len(PROSE)] is None
    assert findings[-1].cause in {"loop", "char_run"}
    assert watcher.feed(PROSE) == findings[-1]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("The answer is: hello hello hello hello hello", "loop"),
        ("The answer is: hello, hello, hello, hello, hello.", "loop"),
        (PROSE + "\nGo on" * 4 + "\nThat ends the list of things to say here.", "line_run"),
        (
            "we go up and we go up so we go up and we go up so we go up and we go up",
            "repetition_ratio",
        ),
        (PROSE + "ab" * 40 + " and at last the reply comes to its end.", "repeat_token"),
        ("It is " + "so " * 12 + "slow. " + PROSE, "word_run"),
        ("GGGG", "char_run"),
        ("Hi th" + "G" * 16, "char_run"),
        (PROSE + "\n" * 20, "blank_run"),
        (PROSE + "".join(f"<unused{n}>" for n in range(6)), "special_run"),
        (PROSE + "melБерг港 tisضد ardo책", "script_pairs"),
        ("a\ufffdb c\ufffdd e\ufffdf", "replaced"),
        (" \n", "empty"),
    ],
)
def test_each_rule_fires(text, rule):
    assert rule in [finding.rule for finding in judge_text(text).findings]


def test_three_equal_lines_pass_and_the_threshold_can_move():
    text = PROSE + "\nGo on" * 3
    assert not judge_text(text).degenerate
    assert judge_text(text, thresholds=Thresholds(line_run=3)).degenerate


def test_code_is_more_lenient_but_not_blind():
    assert judge_text("x += 1\n" * 6).degenerate
    assert not judge_text("x += 1\n" * 6, profile="code").degenerate
    assert judge_text("x += 1\n" * 12, profile="code").degenerate


@pytest.mark.parametrize("text", ["Sure " + "#" * 31, "name\n" + "##\n" * 15, "It is " + "1 " * 16])
def test_layout_that_took_most_of_the_tokens_is_a_fault(text):
    assert not judge_text(text, finish_reason="stop").degenerate
    assert judge_text(text, finish_reason="length").degenerate


def test_truncation_alone_is_a_remark():
    judgement = judge_text(PROSE + "And so", finish_reason="length")
    assert [finding.rule for finding in judgement.findings] == ["truncated"]
    assert (judgement.degenerate, judgement.cause) == (False, None)


def test_an_answer_may_repeat_its_draft():
    assert not judge_text(f"<think>{PROSE}Again: {PROSE}</think>{PROSE}").degenerate


def test_strict():
    assert judge_text("Hello!!!!", strict=True).cause == "char_run"


def test_a_stream_is_prose_again_after_its_fence_closes():
    watcher = LoopWatcher()
    assert watcher.feed("```\n" + "step()\n" * 30 + "```\n") is None
    assert watcher.feed("and again " * 20).cause == "loop"


def test_an_unknown_profile_is_named():
    with pytest.raises(ValueError, match="not 'poem'"):
        judge_text("Hello", profile="poem")
    with pytest.raises(ValueError, match="not 'poem'"):
        LoopWatcher("poem")


@pytest.mark.parametrize("module", [argparse, calendar, difflib, html.entities, stat, textwrap])
def test_real_source_code_passes_in_reply_sized_pieces(module):
    lines = inspect.getsource(module).splitlines(keepends=True)
    for start in range(0, len(lines) - 50, 50):
        assert judge_text("".join(lines[start : start + 50])).findings == ()
