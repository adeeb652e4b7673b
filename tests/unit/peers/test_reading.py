"""A peer's status becomes rows, whatever it holds."""

import json
import random
import time

import pytest

from probed.model.gpus import GpuFaultKind
from probed.model.probes import Warn
from probed.model.units import Hold
from probed.peers import words
from probed.peers.reading import ROWS_MAX, read_box
from probed.peers.table import table
from probed.text import rfc3339
from tests.support.boxes import status_of
from tests.unit.web.fake_backend import broken, healthy

HOSTILE = "<img src=x>\x1b[2J\r\n\u202e\ud800" + "x" * 500


def rows(status):
    return [(row.target, row.state, row.level) for row in read_box(status, time.time()).rows]


@pytest.mark.parametrize(
    ("changes", "level"),
    [
        ({}, "well"),
        ({"state": "busy"}, "well"),
        ({"state": "stopped"}, "well"),
        ({"state": "stopped", "ok": False, "unexplained": True}, "attention"),
        ({"state": "suspect"}, "watch"),
        ({"state": "starting"}, "watch"),
        ({"warnings": ["drift"]}, "watch"),
        ({"state": "restarting", "ok": False, "drill": True}, "watch"),
        ({"state": "restarting", "ok": False}, "attention"),
        ({"state": "gave_up"}, "attention"),
        ({"state": "newly_invented"}, "watch"),
        ({"state": 3}, "attention"),
        ({"ok": "yes"}, "attention"),
    ],
)
def test_a_targets_level(changes, level):
    status = status_of(healthy("chat"))
    status["targets"]["chat"] |= changes
    assert [each for _, _, each in rows(status)] == [level]


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({"probing": False}, "stalled"),
        ({"time": "2001-01-01T00:00:00Z"}, "stale"),
        ({"gpu_faults": [{"kind": "lost", "cure": "reboot"}]}, "gpu_fault"),
        ({"problems": ["the disk is full"]}, "problem"),
        ({"ok": False}, "problem"),
        ({"schema": 2}, "unreadable"),
        ({"targets": []}, "unreadable"),
    ],
)
def test_no_false_all_clear(changes, state):
    first, *others = rows(status_of(healthy("chat")) | changes)
    assert first == (None, state, "attention")
    if state in ("stalled", "stale"):
        assert others == [("chat", "unknown", "watch")]


def test_why_comes_from_open_fields_only():
    open_to_all, whole = (status_of(broken("chat", "PRIVATE"), trusted=t) for t in (False, True))
    assert "PRIVATE" in str(whole)
    [row] = read_box(whole, time.time()).rows
    assert row.why == read_box(open_to_all, time.time()).rows[0].why
    assert "the next restart waits" in row.why


def test_everything_that_this_release_can_say_has_words():
    assert set(words._HOLDS) == set(Hold)
    assert set(words._WARNINGS) == set(Warn)
    assert set(words._GPU_FAULTS) == set(GpuFaultKind)


def test_since_does_not_depend_on_the_peers_clock():
    status = status_of(healthy("chat")) | {"time": rfc3339(9000)}
    status["targets"]["chat"]["since"] = rfc3339(8400)
    assert read_box(status, 5000).rows[0].since == 4400


def test_the_worst_targets_are_kept_and_the_rest_counted():
    many = [healthy(f"t{n}") for n in range(ROWS_MAX + 9)]
    box = read_box(status_of(*many, broken("last")), time.time())
    assert (box.rows[0].target, len(box.rows)) == ("last", ROWS_MAX + 1)
    assert "10 more targets" in box.rows[-1].why


def test_any_value_may_be_anything():
    chance = random.Random(25)
    junk = [None, True, -1, 1e999, 10**400, HOSTILE, [], [[]], [HOSTILE], {}, {"kind": []}]
    junk += ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z"]
    for _ in range(1000):
        status = status_of(broken("chat"), broken(HOSTILE))
        for part in (*status["targets"].values(), status):
            part |= {key: chance.choice(junk) for key in chance.sample(sorted(part), 5)}
        shown = table([read_box(status, time.time())], time.time())
        assert not shown["ok"]
        json.dumps(shown, allow_nan=False)
        for text in (each for row in shown["rows"] for each in row.values() if each):
            assert text.isprintable()
            assert len(text) < 500
