import pytest

from probed.activity.proxy_protocol import ModelTraffic
from probed.model.traffic import Suspicion
from probed.recovery.rechecks import FORGET_S, Rechecks, mute_s

ODD, FAILED, CERTAIN, DOWN = Suspicion


@pytest.mark.parametrize(
    ("suspicion", "evicts", "mutes"),
    [
        (ODD, False, [15, 30, 60, 120, 600]),
        (ODD, True, [90, 180, 360, 720, 3600]),
        (FAILED, False, [30, 60, 120, 240, 300]),
        (CERTAIN, True, [0, 0, 10, 20, 30]),
        (DOWN, True, [0, 0, 0, 0, 0]),
    ],
)
def test_false_alarms_mute_a_suspicion_for_longer_and_longer(suspicion, evicts, mutes):
    assert [mute_s(suspicion, n, evicts_cache=evicts) for n in (1, 2, 3, 4, 10**6)] == mutes


def probe(rechecks, now, *, answered=True, passed=True):
    rechecks.receive("proxy", {"m": ModelTraffic(recheck=rechecks.checked + 1)}, now)
    rechecks.end(rechecks.take(probing_anyway=True), answered=answered, passed=passed)


def test_a_mute_ends_and_only_a_long_quiet_starts_the_count_again():
    probe(rechecks := Rechecks(), 0)
    assert (rechecks.muted(14), rechecks.muted(15)) == ((ODD,), ())
    probe(rechecks, 100)
    assert rechecks.muted(129) == (ODD,)
    probe(rechecks, 130 + FORGET_S)
    assert rechecks.muted(145 + FORGET_S) == ()


def test_a_failed_probe_ends_every_mute_and_an_unanswered_one_begins_none():
    probe(rechecks := Rechecks(), 0)
    probe(rechecks, 1, passed=False)
    probe(rechecks, 2, answered=False)
    assert rechecks.muted(2) == ()
