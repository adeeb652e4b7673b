"""The report is true through crashes of probed, pauses and clock steps. If not, that shows."""

from dataclasses import replace

import pytest

from probed.daemon.report import history
from probed.history import outages
from tests.simulation.referee import Violation
from tests.simulation.scenario import HOUR, MINUTE
from tests.simulation.test_guards import CALM, SETTINGS
from tests.simulation.world import simulate

SEED, HOURS = 0, 3
TROUBLED = replace(
    CALM,
    faults=("garbage",),
    faults_at_s=(HOUR,),
    incurable_share=1,
    crash_every_s=20 * MINUTE,
    pause_every_s=HOUR,
    clock_step_every_s=HOUR,
    settings=SETTINGS | {"interval": 30, "retry_interval": 10},
)


def test_the_report_is_close_to_the_truth():
    world = simulate(TROUBLED, SEED, HOURS)
    assert all(world.seen[what] for what in ("crash", "pause", "clock step"))
    record, sure_s = world.report.targets["s0-0"], world.services["s0"].report_referee.sure_s
    assert min(sure_s["s0-0", "up"], sure_s["s0-0", "down"]) > 10 * MINUTE
    assert record.watched_s == pytest.approx(world.probed.ran_s, rel=0.1)
    assert record.watched_s - record.down_s <= HOUR + MINUTE  # the fault came then, and stayed


def test_each_fault_began_between_the_last_good_probe_and_the_first_failed_one():
    moments_s = (1000, 4000, 7000)
    world = simulate(replace(CALM, faults=("garbage",), faults_at_s=moments_s), SEED, 2.2)
    began = world.clock.wall_offset + world.probed.started
    for outage, at_s in zip(world.report.outages[:3], reversed(moments_s), strict=True):
        assert outage.last_good <= began + at_s <= outage.began
        assert outage.began - outage.last_good <= SETTINGS["interval"] + 1


def count_absences_as_down(monkeypatch):
    resume = history.History._resume

    def bridging(self, watch, name, seen):
        if watch.outage and 0 < (gap_s := watch.wall - watch.outage.until) < outages.BREAK_S:
            self._count(watch, name, gap_s)
        resume(self, watch, name, seen)

    monkeypatch.setattr(history.History, "_resume", bridging)


def miss_outages(monkeypatch):
    monkeypatch.setattr(outages, "lasted", lambda outage, _: outage)


def never_end_outages(monkeypatch):
    monkeypatch.setattr(history, "is_up", lambda _: False)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (count_absences_as_down, "longer than probed ran"),
        (miss_outages, "down for less"),
        (never_end_outages, "up for less"),
    ],
)
def test_a_false_report_is_caught(monkeypatch, spoil, words):
    spoil(monkeypatch)
    with pytest.raises(Violation, match=f"report: .*{words}"):
        simulate(TROUBLED, SEED, HOURS)
