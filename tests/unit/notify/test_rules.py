from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.model.status import State
from probed.model.units import Hold
from probed.notify.alert import Kind
from probed.notify.rules import OUTAGE, AlertState, step
from tests.support.statuses import BAD, GOOD, status


def story(*statuses, every_s=10, before=None):
    """What people hear: +kind for an alert, -kind for a clearing, and `recovered`."""
    before, sent = before or AlertState(), []
    for tick, each in enumerate(statuses):
        each = status(each) if isinstance(each, str) else each
        before, changes = step(before, each, 600, tick * every_s)
        sent += ["recovered"] * bool(changes.recovered)
        sent += [f"-{kind}" for kind in sorted(changes.cleared)]
        sent += [f"+{kind}" for kind in changes.opened]
    return " ".join(sent)


def warned(warning):
    return status("healthy", warnings={warning: "with figures"})


@pytest.mark.parametrize(
    ("states", "sent"),
    [
        ("starting healthy suspect healthy busy asleep stopped starting healthy", ""),
        ("suspect restarting healthy", "+unhealthy recovered"),
        ("unhealthy restarting starting suspect busy unhealthy stopped restarting", "+unhealthy"),
        ("unhealthy healthy healthy unhealthy", "+unhealthy recovered +unhealthy"),
        ("unhealthy gave_up restarting gave_up healthy", "+unhealthy +gave_up recovered"),
        ("gave_up restarting gave_up", "+gave_up"),
        ("misconfigured suspect misconfigured healthy", "+misconfigured recovered"),
    ],
)
def test_an_outage_is_sent_once(states, sent):
    assert story(*states.split()) == sent


def test_only_a_good_probe_is_a_recovery():
    unprobed, stale = status("healthy", last_probe=None), status("healthy", last_probe=BAD)
    assert story("unhealthy", unprobed, stale, "starting", "busy", every_s=9999) == "+unhealthy"


def test_a_restart_that_will_not_come_is_sent_once():
    holds = [status("unhealthy", hold=hold) for hold in (Hold.TURN, Hold.FLEET, Hold.COOLDOWN)]
    denied = status("unhealthy", hold=Hold.DENIED)
    assert story(*holds) == "+unhealthy"
    assert story("restarting", denied, "restarting", denied) == "+unhealthy +held"


@pytest.mark.parametrize("state", ["stopped", "asleep"])
def test_a_target_that_stays_unprobed_is_cleared_but_not_recovered(state):
    assert story("unhealthy", *[state] * 30) == "+unhealthy"
    assert story("unhealthy", *[state] * 31, "healthy") == "+unhealthy -unhealthy"


@pytest.mark.parametrize("warning", sorted(set(Warn) - {Warn.GPU}))  # that is the machine's
def test_a_flapping_warning_is_sent_once(warning):
    flapping = [warned(warning), "healthy"] * 100
    assert story(*flapping) == f"+{warning}"
    assert story(*flapping, *["healthy"] * 30) == f"+{warning} -{warning}"


def test_a_warning_outlasts_a_time_without_a_verdict():
    unprobed = status("starting", last_probe=None)
    assert (
        story(unprobed, unprobed, every_s=9999, before=AlertState(open=frozenset({Kind.DRIFT})))
        == ""
    )


def test_a_new_spike_waits_for_the_cooldown():
    first = [warned(Warn.SPIKE), *["healthy"] * 31]
    assert story(*first, *[warned(Warn.SPIKE)] * 28) == "+spike -spike"
    assert story(*first, *[warned(Warn.SPIKE)] * 29) == "+spike -spike +spike"


def test_a_clock_set_back_by_days_does_not_silence_spikes():
    assert story(warned(Warn.SPIKE), before=AlertState(spike_at=86400 * 3)) == "+spike"


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(State), st.sets(st.sampled_from(Warn)), st.integers(0, 400)))
)
def test_each_alert_opens_and_ends_in_turn_and_health_ends_them_all(steps):
    before, now, sent, spikes = AlertState(), 0, set(), []
    for state, warnings, wait_s in [*steps, ("healthy", (), 0), ("healthy", (), 300)]:
        now += wait_s
        before, changes = step(
            before, status(state, warnings=dict.fromkeys(warnings, "")), 600, now
        )
        assert changes.recovered <= OUTAGE and changes.recovered | changes.cleared <= sent
        assert sent.isdisjoint(changes.opened)
        sent = sent.union(changes.opened) - changes.recovered - changes.cleared
        if Kind.SPIKE in changes.opened:
            assert not spikes or now - spikes[-1] >= 600
            spikes.append(now)
    assert not sent


def serving(state, at, **results):
    models = {name: each and replace(each, model=name, at=at) for name, each in results.items()}
    worst = max(filter(None, models.values()), key=lambda each: each.cause is not None)
    return status(state, models=models, last_probe=worst)


def test_only_the_model_that_failed_can_recover():
    broken, neighbour = serving("unhealthy", 1, a=BAD, b=GOOD), serving("healthy", 2, b=GOOD)
    assert story(broken, *[neighbour] * 30) == "+unhealthy"
    assert story(broken, *[neighbour, serving("busy", 2, b=GOOD)] * 16) == "+unhealthy -unhealthy"
    assert story(broken, serving("healthy", 2, a=None, b=GOOD)) == "+unhealthy"
    assert story(broken, neighbour, serving("healthy", 3, a=GOOD)) == "+unhealthy recovered"


def test_every_model_that_failed_must_pass():
    first, cured = serving("unhealthy", 1, a=BAD), serving("healthy", 3, b=GOOD)
    both = serving("unhealthy", 2, a=BAD, b=BAD)
    assert story(first, both, serving("healthy", 3, a=None, b=GOOD)) == "+unhealthy"
    assert story(first, serving("unhealthy", 2, a=GOOD, b=BAD), cured) == "+unhealthy recovered"


def test_the_first_good_reply_of_a_replacement_closes_the_outage():
    broken, replaced = serving("unhealthy", 1, a=BAD), serving("healthy", 2, b=GOOD)
    assert story(broken, serving("suspect", 2, b=BAD)) == "+unhealthy"
    assert story(broken, replaced) == "+unhealthy -unhealthy"
    again = serving("unhealthy", 3, b=BAD)
    assert story(broken, replaced, again) == "+unhealthy -unhealthy +unhealthy"


def test_a_misspelt_model_is_mended_by_another():
    misspelt = serving("misconfigured", 1, qwne=replace(BAD, cause=Cause.NOT_FOUND))
    assert story(misspelt, serving("healthy", 2, qwen=GOOD)) == "+misconfigured recovered"


@pytest.mark.parametrize("before", [[], [serving("unhealthy", 0, a=BAD)]])
def test_a_pass_that_the_outage_outlasted_is_no_recovery(before):
    flaky = [*before, serving("unhealthy", 1, a=GOOD), serving("healthy", 1, a=GOOD)]
    assert story(*flaky) == "+unhealthy"
    assert story(*flaky, serving("healthy", 2, a=GOOD)) == "+unhealthy recovered"


def test_an_unexplained_stop_is_sent_and_keeps_the_outage_open():
    down = status("stopped", unexplained=True, last_probe=GOOD)
    assert story("unhealthy", *[down] * 99) == "+unhealthy +stopped"
    assert story("unhealthy", *[down] * 99, "stopped") == "+unhealthy +stopped -stopped"
    assert story(down, *["asleep"] * 31) == "+stopped -stopped"
    assert story(down, "starting", "healthy") == "+stopped"
    assert story(down, serving("healthy", 1, a=GOOD)) == "+stopped recovered"
    unprobed = serving("healthy", 2, a=None, b=GOOD)
    assert story(serving("unhealthy", 1, a=BAD), down, unprobed) == "+unhealthy +stopped -stopped"
