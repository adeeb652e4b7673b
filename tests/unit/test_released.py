"""Whatever a release offered is still offered: see docs/compatibility.md.

released/0.1.0.json records commit c6a4727, and released/0.2.0.json commit 6f3cebd.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.offered import breaks
from tests.support.offered.declared import describe

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).with_name("released").glob("*.json"))
# Each is in the changelog.
CHANGED_DEFAULTS = {
    "config > fleet > when_unreachable has changed: default was 'hold', and is 'auto'",
    "config > targets > recall_tokens has changed: default was 0, and is None",
}


def test_everything_released_is_still_offered():
    collect = [sys.executable, "-m", "tests.support.offered"]
    done = subprocess.run(collect, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    now = json.loads(done.stdout)
    assert RELEASES
    broken = [
        f"since {release.stem}: {sentence}"
        for release in RELEASES
        for sentence in breaks(json.loads(release.read_text()), now)
        if sentence not in CHANGED_DEFAULTS
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("later", "told"),
    [
        (lambda a, b=1: None, None),
        (lambda a=0, b=1, c=2, *, d=3: None, None),
        (lambda a: None, "f > b is gone"),
        (lambda a, c=1: None, "f > b is gone"),
        (lambda a, b: None, "f > b is now required"),
        (lambda a, b=2: None, "f > b has changed: default was 1, and is 2"),
        (lambda a, c=0, b=1: None, "f > b has changed: position was 1, and is 2"),
        (lambda a, *, b=1: None, "f > b has lost its position, which was 1"),
        (lambda a, /, b=1: None, "f > a has lost its keyword, which was True"),
        (lambda a, b=1, *, c: None, "f > c is new and required"),
    ],
)
def test_arguments_may_only_be_added(later, told):
    found = list(breaks(dict(describe("f", lambda a, b=1: None)), dict(describe("f", later))))
    assert found[:1] == ([told] if told else [])


@pytest.mark.parametrize(
    ("bounds", "kept"),
    [
        ({"least": 0, "most": 30}, True),
        ({}, True),
        ({"least": 2, "most": 20}, False),
        ({"least": 1, "most": 19}, False),
        ({"above": 1}, False),
    ],
)
def test_bounds_may_only_widen(bounds, kept):
    assert (not list(breaks({"key": {"least": 1, "most": 20}}, {"key": bounds}))) is kept


def test_a_removal_is_told_once_and_a_new_thing_may_require_what_it_likes():
    released = {"old": {}, "old > flag": {}}
    now = {"new": {}, "new > flag": {"required": True}}
    assert list(breaks(released, now)) == ["old is gone"]
