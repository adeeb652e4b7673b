"""What the daemon hands to its history of the proxies' totals."""

from unittest.mock import Mock

import pytest

from probed.activity.proxy_protocol import TrafficUpdate
from probed.daemon.costs import CostLog
from probed.model.traffic import Cost


@pytest.fixture
def store():
    kept = {}
    put = Mock(side_effect=lambda kind, key, value: kept.update({(kind, key): value}))
    return Mock(get=lambda *name: kept.get(name), put=put)


def update(requests, instance="a", open_requests=0):
    cost = Cost(requests=requests)
    return TrafficUpdate(instance=instance, url="", cost=cost, open_requests=open_requests)


def test_nothing_is_known_while_no_proxy_reports(store):
    log = CostLog("chat", store)
    assert log.take(0) is None
    log.receive(update(0), 0)
    assert (log.take(1), log.take(10)) == (Cost(), None)


def test_a_late_update_changes_nothing(store):
    log = CostLog("chat", store)
    for total in (5, 3, 5, 6):
        log.receive(update(total), 0)
    assert (log.take(0), log.take(0)) == (Cost(requests=6), Cost())


@pytest.mark.parametrize("killed", [False, True])
def test_the_next_daemon_hands_on_what_was_not_taken(store, killed):
    log = CostLog("chat", store)
    log.receive(update(5), 0)
    assert not store.put.called
    log.take(0)
    log.receive(update(7), 1)
    if not killed:
        log.save()
    log = CostLog("chat", store)
    log.receive(update(8), 2)
    assert log.take(2) == Cost(requests=3)


def test_open_requests_are_those_of_the_proxies_that_live(store):
    log = CostLog("chat", store)
    log.receive(update(2, "old", open_requests=2), 0)
    log.receive(update(1, "new", open_requests=1), 2)
    assert (log.open_requests(2), log.open_requests(4)) == (3, 1)
