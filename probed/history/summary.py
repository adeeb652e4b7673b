"""A target's daily figures, and the report that adds up days and outages over a range."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from probed.history.outages import Healer, Outage, OutageKind
from probed.history.stretches import TOUCH_S, Stretch, Stretches, clipped, joined, total

DAY_S = 86400
WATCHED_MIN_S = 0.01  # less is only the difference between two readings of the clock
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

    first: float  # the first and last moments that it covers
    last: float
    watched_s: float = 0.0
    watched: Stretches | None = None  # when; None in records of 0.2.0
    resumed: float = 0.0  # in those records: when the last gap in watching ended
    bad_replies: int | None = None  # users' bad replies; None if nothing reports them
    bad: Stretches | None = None  # when they came; None in records of 0.2.0
    first_token_s: Mean = field(default_factory=Mean)
    tokens_per_s: Mean = field(default_factory=Mean)
    memory_bytes: float = 0.0  # the peak

    @property
    def number(self) -> int:
        return int(self.first // DAY_S)

    @property
    def stretches(self) -> Stretches:
        if self.watched is not None:
            return self.watched
        resumed = max(self.resumed, self.first)
        if resumed == self.first:
            return (Stretch(self.first, self.last, self.watched_s),)
        unbroken_s = min(self.last - resumed, self.watched_s)
        earlier = Stretch(self.first, resumed, self.watched_s - unbroken_s)
        return earlier, Stretch(resumed, self.last, unbroken_s)

    @property
    def bad_stretches(self) -> Stretches:
        if self.bad is None and self.bad_replies:
            return (Stretch(self.first, self.last, self.bad_replies),)
        return self.bad or ()

    def __add__(self, other: "Day") -> "Day":
        return Day(
            first=min(self.first, other.first),
            last=max(self.last, other.last),
            watched_s=self.watched_s + other.watched_s,
            watched=joined(self.stretches + other.stretches),
            bad_replies=known_sum(self.bad_replies, other.bad_replies),
            bad=joined(self.bad_stretches + other.bad_stretches),
            first_token_s=self.first_token_s + other.first_token_s,
            tokens_per_s=self.tokens_per_s + other.tokens_per_s,
            memory_bytes=max(self.memory_bytes, other.memory_bytes),
        )


def days_watched(stretch: Stretch) -> Iterator[Day]:
    """A stretch of watching, as a part of each day that it touches."""
    for number in range(int(stretch.first // DAY_S), int(stretch.last // DAY_S) + 1):
        for part in clipped([stretch], number * DAY_S, (number + 1) * DAY_S):
            yield Day(first=part.first, last=part.last, watched_s=part.amount, watched=(part,))


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    """What a report says of one day, and of the whole range."""

    watched_s: float  # without the time in which it was stopped on purpose or misconfigured
    down_s: float
    misconfigured_s: float
    outages: int
    bad_replies_range: tuple[int, int] | None  # at least, at most

    @property
    def availability(self) -> float | None:
        return 1 - self.down_s / self.watched_s if self.watched_s else None

    @property
    def bad_replies(self) -> int | None:
        bounds = self.bad_replies_range
        return bounds[0] if bounds and bounds[0] == bounds[1] else None


@dataclass(frozen=True, slots=True, kw_only=True)
class DaySummary(Figures):
    start: float
    first_token_s: float | None
    tokens_per_s: float | None
    memory_bytes: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetSummary(Figures):
    """One target's report. Only faults count as outages, but `causes` counts every kind."""

    watched: Stretches  # when probed was looking at it
    estimated: bool  # a record does not say when its gaps were, or an outage is older than any
    ongoing: OutageKind | None  # of the outage that is still open
    removed: bool  # from the config
    causes: Mapping[str, int]
    # Medians over the same outages: those that were confirmed, and watched to their end. Each is
    # counted from the first failed probe, and as `_max_s` from the last good one.
    notice_s: float | None
    notice_max_s: float | None
    cure_s: float | None
    cure_max_s: float | None
    longest_s: float | None
    trend: Mapping[str, tuple[float, float] | None]  # the earlier half of the days, then the later
    days: Sequence[DaySummary]


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    since: float
    until: float
    targets: Mapping[str, TargetSummary]
    outages: Sequence[Outage]  # the open ones, then the others, each newest first


def summarise(
    outages: Sequence[Outage],
    days: Sequence[Day],
    since: float,
    until: float,
    *,
    removed: bool = False,
) -> TargetSummary:
    """One target's report, from the outages and days (oldest first) that overlap the range."""
    faults = [outage for outage in outages if outage.kind is OutageKind.FAULT]
    daily = [_summarise_day(day, outages, since, until) for day in days]
    cured = [each for each in faults if each.ended and each.healer is not Healer.UNKNOWN]
    timed = [each for each in cured if each.notice_s is not None and not each.unwatched_s]
    watched = [stretch for day in days for stretch in day.stretches]
    counts = [day.bad_replies_range for day in daily if day.bad_replies_range]
    whole = [day for day in daily if day.watched_s >= TREND_MIN_S]
    return TargetSummary(
        watched=clipped(watched, since, until),
        watched_s=sum(day.watched_s for day in daily),
        down_s=sum(day.down_s for day in daily),
        misconfigured_s=sum(day.misconfigured_s for day in daily),
        estimated=any(each.has_gaps and each.cut_by(since, until) for each in watched)
        or any(o.watched is None and not _time_in(o, tuple(watched), since, until) for o in faults),
        ongoing=next((outage.kind for outage in outages if not outage.ended), None),
        removed=removed,
        outages=len(faults),
        causes=dict(Counter(outage.cause for outage in outages).most_common()),
        notice_s=known_median([outage.notice_s for outage in timed]),
        notice_max_s=_median_of_bounds(outage.notice_max_s for outage in timed),
        cure_s=known_median([outage.down_s for outage in timed]),
        cure_max_s=_median_of_bounds(outage.down_max_s for outage in timed),
        longest_s=max((outage.down_s for outage in faults), default=None),
        bad_replies_range=(sum(c[0] for c in counts), sum(c[1] for c in counts))
        if counts
        else None,
        trend={
            "first_token_s": _halves([day.first_token_s for day in whole], median),
            "tokens_per_s": _halves([day.tokens_per_s for day in whole], median),
            "memory_bytes": _halves([day.memory_bytes for day in whole], max),
            "outages": _halves([day.outages for day in whole], lambda c: sum(c) / len(c)),
        },
        days=daily,
    )


def _summarise_day(day: Day, outages: Sequence[Outage], since: float, until: float) -> DaySummary:
    start = day.number * DAY_S
    first, last = max(start, since), min(start + DAY_S, until)
    watched = clipped(day.stretches, since, until)
    today = [outage for outage in outages if outage.until >= start and outage.began < start + DAY_S]

    def time_s(kind: OutageKind) -> float:
        return sum(_time_in(each, watched, first, last) for each in today if each.kind is kind)

    misconfigured_s = time_s(OutageKind.MISCONFIGURED)
    watched_s = max(total(watched) - time_s(OutageKind.PLANNED) - misconfigured_s, 0)
    watched_s = watched_s if watched_s >= WATCHED_MIN_S else 0
    return DaySummary(
        start=start,
        watched_s=round(watched_s, 3),
        down_s=round(min(time_s(OutageKind.FAULT), watched_s), 3),
        misconfigured_s=misconfigured_s,
        outages=sum(outage.began >= start and outage.kind is OutageKind.FAULT for outage in today),
        bad_replies_range=_bad_replies(day, since, until, watched=bool(watched)),
        first_token_s=day.first_token_s.value,
        tokens_per_s=day.tokens_per_s.value,
        memory_bytes=day.memory_bytes or None,
    )


def _time_in(outage: Outage, watched: Stretches, since: float, until: float) -> float:
    if outage.watched is not None:
        return total(clipped(outage.watched, since, until))
    # An outage of 0.1.0 may be older than any record of watching.
    since, until = max(since, outage.began), min(until, outage.until)
    return sum(stretch.overlap_s(since, until) for stretch in watched)


def _bad_replies(day: Day, since: float, until: float, *, watched: bool) -> tuple[int, int] | None:
    until += TOUCH_S  # the latest are counted just after a report is asked for
    least = total(each for each in day.bad_stretches if each.inside(since, until))
    most = least + total(each for each in day.bad_stretches if each.cut_by(since, until))
    return (
        (round(least), round(most)) if most or (watched and day.bad_replies is not None) else None
    )


def _median_of_bounds(bounds: Iterable[float | None]) -> float | None:
    """The median of upper bounds, where None is no bound."""
    middle = known_median([math.inf if bound is None else bound for bound in bounds])
    return None if middle == math.inf else middle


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
