"""A target's daily figures, and the report that adds up days and outages over a range."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from probed.history.outages import Healer, Outage

DAY_S = 86400
TREND_MIN_S = 3600.0  # a day counts towards a trend if it was watched for this long


@dataclass(frozen=True, slots=True)
class Mean:
    """A geometric mean, which the few probes that queued behind a user hardly move."""

    count: int = 0
    log_sum: float = 0.0

    @classmethod
    def of(cls, value: float | None) -> "Mean":
        return cls(1, math.log(value)) if value and 0 < value < math.inf else cls()

    @property
    def value(self) -> float | None:
        return math.exp(self.log_sum / self.count) if self.count else None

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.count + other.count, self.log_sum + other.log_sum)


@dataclass(frozen=True, slots=True, kw_only=True)
class Day:
    """One target's figures for a UTC day, or for part of one. Parts add up in any order."""

    first: float  # the first and last moments at which the target was watched
    last: float
    watched_s: float = 0.0  # without the time in which it could not be judged
    resumed: float = 0.0  # when the last gap in watching ended
    bad_replies: int | None = None  # users' bad replies; None if nothing reports them
    first_token_s: Mean = field(default_factory=Mean)
    tokens_per_s: Mean = field(default_factory=Mean)
    memory_bytes: float = 0.0  # the peak

    @property
    def number(self) -> int:
        return int(self.last // DAY_S)

    def watched_since(self, since: float) -> float:
        """Seconds watched after `since`. Before the last gap this is an estimate, pro rata."""
        resumed = max(self.resumed, self.first)
        if since <= self.first:
            return self.watched_s
        if since >= resumed:
            return min(self.last - since, self.watched_s)
        unbroken_s = min(self.last - resumed, self.watched_s)
        return unbroken_s + (self.watched_s - unbroken_s) * (resumed - since) / (
            resumed - self.first
        )

    def __add__(self, other: "Day") -> "Day":
        return Day(
            first=min(self.first, other.first),
            last=max(self.last, other.last),
            watched_s=self.watched_s + other.watched_s,
            resumed=max(self.resumed, other.resumed),
            bad_replies=known_sum(self.bad_replies, other.bad_replies),
            first_token_s=self.first_token_s + other.first_token_s,
            tokens_per_s=self.tokens_per_s + other.tokens_per_s,
            memory_bytes=max(self.memory_bytes, other.memory_bytes),
        )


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
    """One target's report. Planned outages are counted under `causes`, and nowhere else."""

    availability: float | None
    watched_s: float
    down_s: float
    outages: int
    causes: Mapping[str, int]
    notice_s: float | None  # the median time to confirm an outage
    cure_s: float | None  # the median length of an outage that was seen to end
    longest_s: float | None
    bad_replies: int | None
    trend: Mapping[str, tuple[float, float] | None]  # the earlier half of the days, then the later
    days: Sequence[DaySummary]


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    since: float
    until: float
    targets: Mapping[str, TargetSummary]
    outages: Sequence[Outage]  # newest first


def summarise(outages: Sequence[Outage], days: Sequence[Day], since: float) -> TargetSummary:
    """One target's report, from the outages and days (oldest first) that overlap the range."""
    faults = [outage for outage in outages if not outage.planned]
    daily = [_summarise_day(day, outages, since) for day in days]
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


def _summarise_day(day: Day, outages: Sequence[Outage], since: float) -> DaySummary:
    start, first = day.number * DAY_S, max(day.first, since)
    today = [outage for outage in outages if outage.until >= start and outage.began < start + DAY_S]
    bad_replies = day.bad_replies
    if since > day.first and bad_replies is not None:  # only an outage dates them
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


def known_sum(*counts: int | None) -> int | None:
    """The sum of the counts that are not None, or None if there are none."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def known_median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _halves(
    values: Sequence[float | None], combine: Callable[[list[float]], float]
) -> tuple[float, float] | None:
    """The earlier and the later half of the values, each combined into one figure."""
    known = [value for value in values if value is not None]
    half = len(known) // 2
    return (combine(known[:half]), combine(known[-half:])) if half else None
