from dataclasses import replace

import pytest

from probed.history import upgrade
from probed.history.stretches import Stretch
from probed.history.summary import Day, summarise
from probed.model.causes import Cause
from probed.model.status import Sample, State
from probed.web import timeline as view_of
from probed.web.timeline import SLOTS


def timeline(samples, start, end, watched=None):
    """With the report that the samples show, for a probed that watched all the time."""
    stretches = tuple(Stretch(a, b, b - a) for a, b in watched or [(0, end)]) if samples else ()
    held = [*sorted(samples, key=lambda s: s.at), *(replace(s, at=end) for s in samples[-1:])]
    outages = upgrade.outages_from_samples("chat", held, [])
    record = summarise(outages, [Day(first=0, last=end, watched=stretches)], start, end)
    return view_of.timeline(samples, start, end, record)


def probes(times, state=State.HEALTHY, cause=None, speed=10.0):
    return [
        Sample(at=at, state=state, cause=cause, first_token_s=0.1, tokens_per_s=speed)
        for at in times
    ]


def test_no_probes_is_unknown_rather_than_available():
    view = timeline([], 0, 900)
    assert (view["availability"], view["slots"]) == (None, [None] * SLOTS)


def test_availability_weighs_time_so_quick_retries_do_not_inflate_an_outage():
    outage = probes(range(810, 900, 5), State.UNHEALTHY, Cause.LOOP)
    assert timeline(probes(range(0, 810, 30)) + outage, 0, 900)["availability"] == 0.9


@pytest.mark.parametrize(
    ("state", "cause", "availability"),
    [
        (State.BUSY, Cause.TIMEOUT, 1),
        (State.MISCONFIGURED, Cause.AUTH, 1),
        (State.STOPPED, Cause.REFUSED, 1),
        (State.STARTING, Cause.LOADING, 1),
        (State.STARTING, Cause.CHAR_RUN, 0.5),
    ],
)
def test_what_counts_as_down(state, cause, availability):
    samples = probes(range(0, 450, 30)) + probes(range(450, 900, 30), state, cause)
    assert timeline(samples, 0, 900)["availability"] == availability


def test_garbage_within_grace_is_not_hidden_by_a_later_refusal():
    garbage = probes([1], State.STARTING, Cause.CHAR_RUN)
    samples = garbage + probes([2], State.STARTING, Cause.REFUSED)
    assert timeline(samples, 0, 900)["slots"][0]["cause"] is Cause.CHAR_RUN


def test_a_slot_shows_the_fault_and_measures_only_good_replies():
    samples = [
        *probes([1]),
        *probes([2], State.UNHEALTHY, Cause.NAN, speed=999),
        *probes([3], State.RESTARTING, Cause.REFUSED),
        *probes([4]),
    ]
    slot = timeline(samples, 0, 900)["slots"][0]
    assert (slot["cause"], slot["probes"], slot["tokens_per_s"]) == ("nan", 4, 10)


def test_a_probe_covers_its_interval_but_not_the_time_that_probed_was_down():
    slots = timeline(probes([0, 30, 60, 90, 840, 870]), 0, 900)["slots"]
    assert all(slots[:18])
    assert not any(slots[19:84])
    assert all(slots[84:])


def test_nothing_is_drawn_where_probed_did_not_watch():
    slots = timeline(probes([0, 30, 70, 100]), 0, 180, watched=[(0, 31), (70, 180)])["slots"]
    assert all(slots[:16]) and not any(slots[16:35]) and all(slots[35:80])


def test_a_clock_that_stepped_back_breaks_nothing():
    view = timeline(probes([100, 5000, 50, 900]), 0, 900)
    assert (view["probes"], view["availability"]) == (3, 1)


def test_a_probe_from_before_the_span_covers_its_start():
    view = timeline(probes([0, 600, 1200]), 1300, 1600)
    assert (view["probes"], view["availability"]) == (0, 1)
    assert all(view["slots"])
