"""The accuracy that probed promises. `python -m tests.bench.accuracy --misses` shows the rows."""

import pytest

from probed.detect import LoopWatcher, judge_text
from tests.corpus import rows as corpus

RECALL = {"real": 0.92, "written": 0.9, "heldout-real": 0.9, "heldout-written": 0.9}


def share(rows, check):
    return sum(map(bool, map(check, rows))) / len(rows)


@pytest.mark.parametrize(("name", "recall"), RECALL.items())
def test_garbage_is_flagged_and_health_is_not(name, recall):
    rows = corpus.load(name)

    def flagged(row):
        return corpus.judge(row).degenerate

    assert share(corpus.labelled(rows, "degenerate"), flagged) >= recall
    assert share(corpus.labelled(rows, "ok"), flagged) <= 0.01


@pytest.mark.parametrize("name", RECALL)
def test_the_general_rules_leave_health_alone_too(name):
    healthy = corpus.labelled(corpus.load(name), "ok")
    assert share(healthy, lambda row: judge_text(row["text"]).degenerate) <= 0.01
    assert share(healthy, lambda row: LoopWatcher().feed(row["text"])) == 0


def test_logprobs_add_no_false_alarm():
    for row in corpus.labelled(corpus.load("real"), "ok"):
        assert corpus.judge(row, tokens=corpus.tokens(row)) == corpus.judge(row)


@pytest.mark.parametrize(("label", "least"), [("degenerate", 0.99), ("drift", 0.8)])
def test_a_baseline_notices_what_text_cannot(label, least):
    rows = corpus.load("real")
    baselines = corpus.baselines(rows)
    asked = corpus.labelled(corpus.comparable(rows), label)
    assert share(asked, lambda row: corpus.noticed(row, baselines)) >= least
