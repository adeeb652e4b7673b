import pytest

from probed.activity.proxy_protocol import ProxiedReply
from probed.activity.runaways import Runaways
from probed.model.causes import Cause

RUNAWAY = ProxiedReply(model="m", judged=True, cause=Cause.LOOP, runaway=True)


@pytest.mark.parametrize(("apart_s", "told"), [(600, True), (1000, False)])
def test_only_those_of_the_last_hour_count(apart_s, told):
    runaways = Runaways()
    for now in range(0, 5 * apart_s, apart_s):
        runaways.add(RUNAWAY, now)
        runaways.follow_server(now, now)
    assert bool(runaways.warning) is told
    runaways.follow_server(now + 3600, now + 3600)
    assert not runaways.warning


def test_a_probe_that_is_put_off_does_not_put_off_the_warning():
    runaways = Runaways()
    for _ in range(5):
        runaways.add(RUNAWAY, 100)
    runaways.follow_server(0, 129)
    assert not runaways.warning
    runaways.follow_server(0, 130)
    assert "5 runaway replies" in runaways.warning
