"""Amounts that are tied to stretches of the wall clock, so that any range can be added up.

The amount is seconds watched, seconds down, or a count of replies. Seconds come from the monotonic
clock, so a step of the wall clock moves a stretch and never changes its amount.
"""

from collections.abc import Iterable
from typing import NamedTuple

STRETCHES_MAX = 48  # in one record; beyond that the closest are joined, gap and all
TOUCH_S = 0.5  # two readings of the clocks differ by less


class Stretch(NamedTuple):
    first: float
    last: float
    amount: float

    @classmethod
    def of_time(cls, seconds: float, last: float) -> "Stretch":
        return cls(last - seconds, last, seconds)

    @property
    def has_gaps(self) -> bool:
        """For a stretch of seconds: whether some of its time is missing, nobody knows where."""
        return self.last - self.first > self.amount + 2 * TOUCH_S

    def inside(self, since: float, until: float) -> bool:
        return since <= self.first and self.last <= until

    def overlap_s(self, since: float, until: float) -> float:
        return max(min(self.last, until) - max(self.first, since), 0)

    def cut_by(self, since: float, until: float) -> bool:
        return self.overlap_s(since, until) > 0 and not self.inside(since, until)


Stretches = tuple[Stretch, ...]


def joined(stretches: Iterable[Stretch]) -> Stretches:
    """In order, with those that touch as one, and at most STRETCHES_MAX."""
    kept: list[Stretch] = []
    for new in sorted(stretches):
        # Not only the last one: after the clock has stepped back, stretches overlap.
        for index in reversed(range(len(kept))):
            if abs(new.first - kept[index].last) <= TOUCH_S:
                kept[index] = _both(kept[index], new)
                break
        else:
            kept.append(new)
    while len(kept) > STRETCHES_MAX:
        index = min(range(len(kept) - 1), key=lambda at: kept[at + 1].last - kept[at].first)
        kept[index : index + 2] = [_both(kept[index], kept[index + 1])]
    return tuple(kept)


def clipped(stretches: Iterable[Stretch], since: float, until: float) -> Stretches:
    """The parts within a range. A stretch that the range cuts keeps its share of the amount."""
    parts = []
    for each in stretches:
        if each.inside(since, until):
            parts.append(each)
        elif overlap_s := each.overlap_s(since, until):
            amount = each.amount * overlap_s / (each.last - each.first)
            parts.append(Stretch(max(each.first, since), min(each.last, until), amount))
    return tuple(parts)


def total(stretches: Iterable[Stretch]) -> float:
    return sum(each.amount for each in stretches)


def _both(one: Stretch, later: Stretch) -> Stretch:
    return Stretch(one.first, max(one.last, later.last), one.amount + later.amount)
