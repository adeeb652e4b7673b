"""What is known of one target's probes: the latest of each model, the last few, and the counts."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import TypeVar

from probed.model import (
    LATENCY_BUCKETS_S,
    Histogram,
    Hold,
    Json,
    Method,
    ProbeResult,
    Tally,
    Verdict,
    Warn,
)

K = TypeVar("K")

FAILURES_KEPT = 8
_SEVERITY = {verdict: rank for rank, verdict in enumerate(Verdict)}


class Dossier:
    def __init__(self) -> None:
        self.models: dict[str, ProbeResult | None] = {}
        self.shown: ProbeResult | None = None  # the worst model's, else the last there was
        self.shown_at = 0.0  # monotonic
        self.tally = Tally()
        self._taken_at: dict[str, float] = {}
        self._failures: deque[ProbeResult] = deque(maxlen=FAILURES_KEPT)

    def add(self, models: Iterable[str], results: Mapping[str, ProbeResult], now: float) -> None:
        """`models` are all that the server holds; those without a result keep their last."""
        self.models = {name: results.get(name) or self.models.get(name) for name in models}
        self._taken_at = {
            name: now if name in results else self._taken_at.get(name, now) for name in self.models
        }
        if known := {name: result for name, result in self.models.items() if result}:
            worst = max(known, key=lambda name: (_severity(known[name]), self._taken_at[name]))
            self.shown, self.shown_at = known[worst], self._taken_at[worst]
        for result in results.values():
            self._count(result)
            if result.cause or result.warnings:
                self._failures.append(result)

    def warnings(self) -> dict[Warn, str]:
        results = filter(None, self.models.values())
        return {name: why for result in results for name, why in result.warnings.items()}

    def count_hold(self, hold: Hold) -> None:
        self.tally = replace(self.tally, holds=_plus(self.tally.holds, hold))

    def count_attempt(self, method: Method) -> None:
        self.tally = replace(self.tally, attempts=_plus(self.tally.attempts, method))

    def failures(self) -> list[Json]:
        return [{"verdict": result.verdict, **asdict(result)} for result in self._failures]

    def forget_failures(self) -> None:
        """They were another process's."""
        self._failures.clear()

    def _count(self, result: ProbeResult) -> None:
        tally = self.tally
        answered = result.first_token_s is not None or result.cause is None
        self.tally = replace(
            tally,
            probes=_plus(tally.probes, result.cause),
            first_token=_observe(tally.first_token, result.first_token_s),
            total=_observe(tally.total, result.total_s if answered else None),
        )


def _severity(result: ProbeResult) -> tuple[int, int]:
    return _SEVERITY[result.verdict], len(result.warnings)


def _plus(counts: Mapping[K, int], key: K) -> dict[K, int]:
    return {**counts, key: counts.get(key, 0) + 1}


def _observe(histogram: Histogram, seconds: float | None) -> Histogram:
    if seconds is None:
        return histogram
    counts = list(histogram.counts)
    counts[bisect_left(LATENCY_BUCKETS_S, seconds)] += 1
    return Histogram(tuple(counts), histogram.sum_s + seconds)
