"""Which turn holds a restart, and how long each sign of work excuses a silence."""

from math import inf

import pytest

from probed.activity.deadlines import Patience, deadlines
from probed.activity.proxy_protocol import ModelTraffic
from probed.activity.samples import WorkSample
from probed.activity.signs import COUNTERS_MOVED, Activity, Signal
from probed.activity.usage import (
    Leases,
    Usage,
    UsageState,
    began_earlier,
    open_turn,
    reported_usage,
)
from probed.model.probes import Signs

DUE_AT = 100
COMPUTES = Activity(Signs.INDIRECT, (Signal.CPU,))


@pytest.mark.parametrize("kind", ["leased_at", "streaming_at", "waiting_at"])
def test_only_a_turn_that_began_before_the_restart_fell_due_holds_it(kind):
    assert open_turn({"chat": Usage(**{kind: DUE_AT - 1})}, DUE_AT)
    assert not open_turn({"chat": Usage(**{kind: DUE_AT + 1})}, DUE_AT)


def test_a_turn_of_known_age_is_preferred_on_any_target():
    usage = {"chat": Usage(activity=COUNTERS_MOVED, began_earlier=None)}
    assert open_turn(usage, DUE_AT).age_unknown
    usage["code"] = Usage(activity=COUNTERS_MOVED, began_earlier=True)
    assert not open_turn(usage, DUE_AT).age_unknown


@pytest.mark.parametrize("trusted", [True, False])
def test_cpu_time_is_a_turn_only_while_it_is_trusted(trusted):
    usage = {"chat": Usage(activity=COMPUTES, began_earlier=True)}
    assert bool(open_turn(usage, DUE_AT, trust_indirect=trusted)) is trusted


@pytest.mark.parametrize("answers", [True, False])
def test_a_proxied_request_without_output_counts_only_if_the_engine_answers(answers):
    usage = reported_usage(Leases(), [ModelTraffic(unseen_s=5)], DUE_AT, engine_answers=answers)
    assert bool(open_turn({"chat": usage}, DUE_AT)) is answers


def test_a_lease_counts_until_it_expires():
    leases = Leases()
    leases.begin("first", 10, now=1)
    leases.begin("second", 30, now=2)
    assert [leases.oldest(now) for now in (5, 20, 40)] == [1, 2, None]


@pytest.mark.parametrize(
    ("later", "earlier"),
    [({1: (900, 200)}, True), ({1: (900, 400)}, False), ({2: (50, 200)}, False), (None, None)],
    ids=["the same reply", "a new request", "a new connection", "unreadable"],
)
def test_connections_tell_an_earlier_turn_from_a_later_one(later, earlier):
    state = UsageState(DUE_AT, {1: (500, 200)})
    samples = [WorkSample(at=DUE_AT + 5, flows=later)]
    assert began_earlier(state, samples, Signs.INDIRECT, DUE_AT)[1] is earlier


@pytest.mark.parametrize("signs", Signs)
def test_only_the_engines_own_counters_excuse_a_silence_for_ever(signs):
    limit = deadlines(signs, Patience(turn_wait_s=300, busy_limit_s=1800))
    assert (limit.fail == inf) is (signs is Signs.COUNTERS)
    assert max(limit.leave_queue, limit.warn, limit.restart, limit.queue_stuck) <= 1800
