"""Outages and days, added up over a range: what happened, how often, and is it getting worse?"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from probed.history.days import DAY_S, Day, known_sum
from probed.history.outages import Healer, Outage

TREND_MIN_S = 3600.0  # watched on a day, for it to count towards a trend


@dataclass(frozen=True, slots=True, kw_only=True)
class DaySummary:
    start: float
    watched_s: float
    down_s: float
    outages: int
    bad_replies: int | None
    first_token_s: float | None
    tokens_per_s: float | None
    memory_bytes: float | None

    @property
    def availability(self) -> float | None:
        return _availability(self.down_s, self.watched_s)


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetSummary:
    """Planned outages are counted under `causes`, and nowhere else."""

    availability: float | None
    watched_s: float
    down_s: float
    outages: int
    causes: Mapping[str, int]
    notice_s: float | None  # medians
    cure_s: float | None
    longest_s: float | None
    bad_replies: int | None
    trend: Mapping[str, tuple[float, float] | None]  # of the earlier and the later half of the days
    days: Sequence[DaySummary]


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    since: float
    until: float
    targets: Mapping[str, TargetSummary]
    outages: Sequence[Outage]  # newest first


def summarise(outages: Sequence[Outage], days: Sequence[Day], since: float) -> TargetSummary:
    """Of one target. Both reach into the range, and `days` come oldest first."""
    faults = [outage for outage in outages if not outage.planned]
    daily = [_of_day(day, outages, since) for day in days]
    cured = [each for each in faults if each.ended and each.healer is not Healer.UNKNOWN]
    watched_s = sum(day.watched_s for day in daily)
    whole = [day for day in daily if day.watched_s >= TREND_MIN_S]
    return TargetSummary(
        availability=_availability(sum(day.down_s for day in daily), watched_s),
        watched_s=watched_s,
        down_s=sum(outage.until - max(outage.began, since) for outage in faults),
        outages=len(faults),
        causes=dict(Counter(outage.cause for outage in outages).most_common()),
        notice_s=known_median([outage.notice_s for outage in faults]),
        cure_s=known_median([outage.down_s for outage in cured]),
        longest_s=max((outage.down_s for outage in faults), default=None),
        bad_replies=known_sum(*(day.bad_replies for day in daily)),
        trend={
            "first_token_s": _halves([day.first_token_s for day in whole], median),
            "tokens_per_s": _halves([day.tokens_per_s for day in whole], median),
            "memory_bytes": _halves([day.memory_bytes for day in whole], max),
            "outages": _halves([day.outages for day in whole], lambda c: sum(c) / len(c)),
        },
        days=daily,
    )


def _of_day(day: Day, outages: Sequence[Outage], since: float) -> DaySummary:
    start, first = day.number * DAY_S, max(day.first, since)
    today = [outage for outage in outages if outage.until >= start and outage.began < start + DAY_S]
    bad_replies = day.bad_replies
    if since > day.first and bad_replies is not None:  # only those of outages have a time
        bad_replies = sum(outage.bad_replies or 0 for outage in today)

    def down_s(*, planned: bool) -> float:
        spans = (
            min(o.until, day.last) - max(o.began, first) for o in today if o.planned is planned
        )
        return sum(max(span, 0) for span in spans)

    return DaySummary(
        start=start,
        watched_s=max(round(day.watched_since(since) - down_s(planned=True), 1), 0),
        down_s=down_s(planned=False),
        outages=sum(outage.began >= start and not outage.planned for outage in today),
        bad_replies=bad_replies,
        first_token_s=day.first_token_s.value,
        tokens_per_s=day.tokens_per_s.value,
        memory_bytes=day.memory_bytes or None,
    )


def _availability(down_s: float, watched_s: float) -> float | None:
    return 1 - min(down_s / watched_s, 1) if watched_s else None


def known_median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _halves(
    values: Sequence[float | None], combine: Callable[[list[float]], float]
) -> tuple[float, float] | None:
    known = [value for value in values if value is not None]
    half = len(known) // 2
    return (combine(known[:half]), combine(known[-half:])) if half else None
