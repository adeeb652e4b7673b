"""Runs of one character or special token."""

import pytest

from probed.detect.runs import could_be_garbage, final_copies


@pytest.mark.parametrize(
    ("text", "copies"),
    [
        ("", 0),
        ("Well" + "!" * 600, 600),
        ("So " + "<pad>" * 600 + "<pa", 600),
        ("So" + " <|im_end|>" * 600, 600),
        ("<pad>" * 600 + " and on", 1),
        ("<pad><unk>" * 600, 1),
        ("0, " * 600, 1),
        ("<td></td>" * 600, 1),
    ],
)
def test_only_one_character_or_token_makes_a_run(text, copies):
    assert final_copies(text) == copies


@pytest.mark.parametrize(
    "text", ["", "\n", "...", "GGG", "█", "<unused3> <unus", '"00"(*#', "+<a_b>"]
)
def test_a_start_that_could_be_garbage(text):
    assert could_be_garbage(text)


@pytest.mark.parametrize("text", ["The", "I'm", "你", "1. ", '{"', "**S", "<think>\nWell", "# A"])
def test_a_start_that_cannot(text):
    assert not could_be_garbage(text)
