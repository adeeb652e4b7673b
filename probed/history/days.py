"""One target's figures for one day in UTC. Parts of a day add up in any order."""

import math
from dataclasses import dataclass, field

DAY_S = 86400


@dataclass(frozen=True, slots=True)
class Mean:
    """Geometric, so that the few probes that queued behind a user hardly move it."""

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
    first: float  # between these two moments of it, the target was watched
    last: float
    watched_s: float = 0.0  # less the time in which it could not be judged
    resumed: float = 0.0  # from then to `last`, the watch had no gap
    bad_replies: int | None = None  # None: no proxy or application reports them
    first_token_s: Mean = field(default_factory=Mean)
    tokens_per_s: Mean = field(default_factory=Mean)
    memory_bytes: float = 0.0  # the peak

    @property
    def number(self) -> int:
        return int(self.last // DAY_S)

    def watched_since(self, since: float) -> float:
        """Before its last gap, the watch is taken to have been even."""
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


def known_sum(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
