import pytest

from probed.activity.failures import WINDOW_S, FailingRequests
from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause

PAGE = (200, Cause.NOT_A_MODEL_SERVER)


def after(*outcomes, gap_s=5, known=True, probed=True):
    failing, now = FailingRequests(), 0
    failing.follow_server(now, now)
    for outcome in outcomes:
        status, cause = outcome if isinstance(outcome, tuple) else (outcome, None)
        now += gap_s
        failing.add(ProxiedReply(model="m", status=status, cause=cause), now, model_known=known)
    if probed:
        failing.follow_server(now + 1, now + 1)
    return failing


@pytest.mark.parametrize("outcome", [301, 403, 404, 421, 500, 502, PAGE, (0, Cause.RESET)])
def test_what_a_gateway_or_a_server_fails_is_told(outcome):
    assert after(200, *[outcome] * 19).warning.startswith("19 of the last 20 requests")


@pytest.mark.parametrize("outcome", [400, 401, 413, 422, 429, 0])
def test_a_client_s_own_mistake_counts_neither_way(outcome):
    assert not after(*[outcome] * 50).warning
    assert after(*[404, outcome] * 10).warning


def test_an_unknown_model_is_the_client_s_mistake():
    assert not after(*[404] * 50, known=False).warning


def test_few_failures_or_some_served_are_not_told():
    assert not after(*[404] * 9).warning
    assert not after(*[404, 404, 404, 200] * 20).warning


def test_a_blip_between_two_probes_is_not_told():
    assert not after(*[500] * 50, gap_s=0.1).warning


def test_it_waits_for_a_probe_and_leaves_an_outage_to_the_probes():
    failing = after(*[404] * 20, probed=False)
    assert not failing.warning
    failing.follow_server(None, 200)
    failing.follow_server(300, 300)
    assert not failing.warning


def test_old_failures_are_forgotten():
    failing = after(*[404] * 20)
    failing.follow_server(2 * WINDOW_S, 2 * WINDOW_S)
    assert not failing.warning


@pytest.mark.parametrize("how", [{"cause": Cause.NOT_A_MODEL_SERVER}, {"no_route": True}])
def test_a_gateway_s_404_is_told_though_no_model_is_loaded(how):
    failing = FailingRequests()
    for now in range(20):
        failing.add(ProxiedReply(model="m", status=404, **how), now, model_known=False)
    failing.follow_server(20, 20)
    assert "HTTP 404" in failing.warning
