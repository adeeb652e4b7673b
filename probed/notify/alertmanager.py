"""Alerts in Alertmanager's terms. No I/O and no clock.

Alertmanager tells people only what is firing when it next flushes a group, and takes alerts with
the same labels for one. So an event has a label of its own, and fires for longer than that wait.
"""

from collections.abc import Iterator

from probed.model import Json
from probed.notify.alert import EVENTS, Alert, Kind
from probed.text import rfc3339

NOTICED_AFTER_S = 360.0  # the default group_interval, and a minute
FIRING_MIN_S = 300.0  # Alertmanager keeps an alert this long without hearing from us
MISSED_RESENDS = 4


def entries(alert: Alert, now: float, interval: float, heard_since: float) -> Iterator[Json]:
    """Lifetimes count from `now`, since the alert may have waited in the outbox."""
    if alert.kind in EVENTS:
        yield _event(alert, now)
    elif not alert.resolves:
        until = now + max(FIRING_MIN_S, MISSED_RESENDS * interval)
        yield _entry(alert, alert.kind, alert.at, until)
    else:
        for kind, began in alert.resolves.items():
            if kind not in EVENTS:
                yield _entry(alert, kind, began, alert.at)
        fired_s = alert.at - max(heard_since, min(alert.resolves.values()))
        if fired_s < NOTICED_AFTER_S and EVENTS.isdisjoint(alert.resolves):
            yield _event(alert, now)  # or nobody might hear of this outage at all


def _event(alert: Alert, now: float) -> Json:
    return _entry(alert, alert.kind, min(alert.at, now), now + NOTICED_AFTER_S, id=alert.id)


def _entry(alert: Alert, kind: Kind, began: float, ends: float, **labels: str) -> Json:
    """Labels are an alert's identity, so whatever can change goes in the annotations."""
    return {
        "labels": {
            "alertname": "Probed" + kind.title().replace("_", ""),
            "instance": alert.host,
            "target": alert.target,
            "severity": kind.severity,
            **({"drill": "true"} if alert.drill else {}),
            **labels,
        },
        "annotations": {"summary": alert.title, "description": alert.message},
        "startsAt": rfc3339(min(began, ends)),
        "endsAt": rfc3339(ends),
    }
