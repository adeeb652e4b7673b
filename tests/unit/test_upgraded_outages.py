"""0.1.0 stored a sample only when a probe ended, so a gap is not always an absence of probed."""

import pytest

from probed.history.outages import Healer, Outage
from probed.history.upgrade import days_from_samples, outages_from_samples
from probed.model.causes import Cause
from probed.model.status import Sample, State

RESTARTED = Outage(target="chat", began=90, until=300, cause="nan", healer=Healer.PROBED)


def sample(at, cause=None):
    state = State.UNHEALTHY if cause else State.HEALTHY
    return Sample(at=at, state=state, cause=cause, first_token_s=None, tokens_per_s=None)


@pytest.mark.parametrize(
    ("failures", "known", "down_s", "watched_s"),
    [
        ([(90, Cause.TIMEOUT), (215, Cause.TIMEOUT), (290, Cause.TIMEOUT)], [], [210], 300),
        ([(90, Cause.NAN), (100, Cause.NAN)], [RESTARTED], [210], 300),
        ([(90, Cause.NAN), (100, Cause.NAN)], [], [10], 100),
    ],
    ids=["a long time-out", "a slow restart", "probed was stopped"],
)
def test_a_gap_in_an_outage(failures, known, down_s, watched_s):
    samples = [*map(sample, (0, 30, 60)), *(sample(*each) for each in failures), sample(300)]
    assert [each.down_s for each in outages_from_samples("chat", samples, known)] == down_s
    assert sum(day.watched_s for day in days_from_samples(samples, known)) == watched_s
