import json

import pytest

from probed.notify.alert import UNREADABLE, Alert, Kind

FIRST_RELEASE = {
    "id": "a1",
    "kind": "recovered",
    "at": 1700000060.5,
    "host": "box",
    "target": "chat\ud800",
    "title": "chat on box recovered",
    "details": [["status", "a probe passed"], ["model", "qwen"]],
    "resolves": {"unhealthy": 1700000000, "restarted": 1700000030.0},
}


@pytest.mark.parametrize("stored", [FIRST_RELEASE, FIRST_RELEASE | {"drill": True}])
def test_an_alert_keeps_the_shape_that_earlier_releases_stored(stored):
    alert = Alert.from_json(stored)
    assert alert.kind is Kind.RECOVERED
    assert [kind.severity for kind in alert.resolves] == ["critical", "warning"]
    assert json.loads(json.dumps(alert.to_json())) == {"drill": False} | stored


@pytest.mark.parametrize(
    "damaged", [{}, [], FIRST_RELEASE | {"kind": "?"}, FIRST_RELEASE | {"resolves": []}]
)
def test_a_damaged_alert_is_unreadable(damaged):
    with pytest.raises(UNREADABLE):
        Alert.from_json(damaged)
