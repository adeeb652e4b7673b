import pytest

from probed.notify.alert import EVENTS, Alert, Kind
from probed.notify.channels import alertmanager_entries
from probed.text import rfc3339


def sent(kind, at, now, heard_since=0, **resolves):
    resolves = {Kind(name): began for name, began in resolves.items()}
    alert = Alert(
        id="a1", kind=kind, at=at, host="h", target="t", title="", details={}, resolves=resolves
    )
    return [
        (each["labels"].get("id"), each["endsAt"])
        for each in alertmanager_entries(alert, now, 60, heard_since)
    ]


@pytest.mark.parametrize("kind", sorted(EVENTS))
def test_an_event_outlasts_a_group_interval_however_late_it_is_sent(kind):
    assert sent(kind, at=0, now=9000) == [("a1", rfc3339(9360))]


def test_an_end_is_an_event_only_where_the_outage_may_have_gone_unheard():
    resolved, event = (None, rfc3339(1000)), ("a1", rfc3339(1360))
    assert sent(Kind.RECOVERED, 1000, 1000, unhealthy=0) == [resolved]
    assert sent(Kind.RECOVERED, 1000, 1000, unhealthy=992, restarted=993) == [resolved]
    assert sent(Kind.RECOVERED, 1000, 1000, unhealthy=992) == [resolved, event]
    assert sent(Kind.RECOVERED, 1000, 1000, heard_since=999, unhealthy=0) == [resolved, event]
