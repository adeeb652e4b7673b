"""`/report` as JSON: each target's figures, its days, and the outages."""

from dataclasses import asdict

from probed.history.outages import Outage, OutageKind
from probed.history.summary import DaySummary, Summary, TargetSummary
from probed.model import Json
from probed.text import rfc3339, scrub
from probed.web.views import SCHEMA, number

OUTAGES_DEFAULT, OUTAGES_MAX = 100, 1000  # listed in one answer
DAYS_TARGETS_MAX = 50  # with more, days are given only for a target that is named


def report(summary: Summary, limit: int, trusted: bool) -> Json:
    with_days = len(summary.targets) <= DAYS_TARGETS_MAX
    return {
        "schema": SCHEMA,
        "since": rfc3339(summary.since),
        "until": rfc3339(summary.until),
        "text_hidden": not trusted,
        "targets": {
            name: _target_summary(each, with_days) for name, each in summary.targets.items()
        },
        "outages_total": len(summary.outages),
        "outages": [_outage(outage, trusted) for outage in summary.outages[:limit]],
    }


def _target_summary(target: TargetSummary, with_days: bool) -> Json:
    return {
        "availability": share(target.availability),
        "watched_s": number(target.watched_s),
        "down_s": number(target.down_s),
        "misconfigured_s": number(target.misconfigured_s),
        "estimated": target.estimated,
        "ongoing": target.ongoing,
        "removed": target.removed,
        "outages": target.outages,
        "causes": dict(target.causes),
        "notice_s": number(target.notice_s),
        "notice_max_s": number(target.notice_max_s),
        "cure_s": number(target.cure_s),
        "cure_max_s": number(target.cure_max_s),
        "longest_s": number(target.longest_s),
        "bad_replies": target.bad_replies,
        "bad_replies_range": target.bad_replies_range,
        "trend": {
            name: halves and {"before": number(halves[0]), "after": number(halves[1])}
            for name, halves in target.trend.items()
        },
        "days": [_day(day) for day in target.days] if with_days else [],
    }


def _day(day: DaySummary) -> Json:
    return {
        "date": rfc3339(day.start)[:10],
        "availability": share(day.availability),
        "down_s": number(day.down_s),
        "outages": day.outages,
        "bad_replies": day.bad_replies,
        "first_token_s": number(day.first_token_s),
        "tokens_per_s": number(day.tokens_per_s),
        "memory_bytes": day.memory_bytes,
    }


def _outage(outage: Outage, trusted: bool) -> Json:
    return {
        "id": f"{outage.target}@{rfc3339(outage.began)}",
        "target": outage.target,
        "unit": outage.unit,
        "model": outage.model,
        "kind": outage.kind,
        "planned": outage.kind is OutageKind.PLANNED,
        "cause": outage.cause,
        "causes": list(outage.causes),
        "reason": scrub(outage.reason) if trusted else None,
        "last_good": None if outage.last_good is None else rfc3339(outage.last_good),
        "began": rfc3339(outage.began),
        "ended": rfc3339(outage.until) if outage.ended else None,
        "down_s": number(outage.down_s),
        "unwatched_s": number(outage.unwatched_s),
        "notice_s": number(outage.notice_s),
        "notice_max_s": number(outage.notice_max_s),
        "ended_by": outage.healer if outage.ended else None,
        "holds": list(outage.holds),
        "incidents": list(outage.incidents),
        "restarts_failed": outage.restarts_failed if outage.incidents else 0,
        "bad_replies": outage.bad_replies,
        "cost": outage.cost and asdict(outage.cost) | {"partial": outage.cost_partial},
    }


def share(value: float | None) -> float | None:
    """Rounded finely enough to keep one second in a year."""
    return None if value is None else round(value, 9)
