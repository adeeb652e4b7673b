"""The few numbers that probed needs from an engine's /metrics."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from probed.model.causes import Fault
from probed.model.servers import Progress
from probed.servers.endpoint import Deadline, Endpoint
from probed.servers.series import series_lines


@dataclass(frozen=True, slots=True, kw_only=True)
class Gauges:
    """The names under which one engine reports its work."""

    steps: str  # rises with every step; without it, standing still would prove nothing
    also: tuple[str, ...] = ()
    running: str
    waiting: str
    per_batch: bool = False
    engine_label: str = ""  # tells data-parallel engines apart

    @property
    def names(self) -> tuple[str, ...]:
        return self.steps, *self.also, self.running, self.waiting

    def read(self, text: bytes) -> Progress | None:
        totals: dict[str, float] = {}
        engines: dict[str, dict[str, float]] = {}
        for name, labels, value in samples(text, self.names):
            totals[name] = totals.get(name, 0) + value
            if engine := labels.get(self.engine_label):
                # A counter may be missing until the engine's first step.
                own = engines.setdefault(engine, {self.steps: 0})
                own[name] = own.get(name, 0) + value
        sums = (value for each in (totals, *engines.values()) for value in each.values())
        if self.steps not in totals or not all(map(math.isfinite, sums)):
            return None
        several = {name: self._progress(own) for name, own in engines.items() if len(engines) > 1}
        return replace(self._progress(totals), engines=several)

    def _progress(self, totals: dict[str, float]) -> Progress:
        running, waiting = totals.pop(self.running, None), totals.pop(self.waiting, 0)
        requests = None if running is None else int(running)
        return Progress(totals, requests, int(waiting), self.per_batch)

    async def scrape(
        self, endpoint: Endpoint, deadline: Deadline, query: str = ""
    ) -> Progress | None:
        with suppress(Fault):
            if response := await endpoint.optional(f"/metrics{query}", deadline, self.names):
                return self.read(response.body)
        return None


def samples(text: bytes, names: Iterable[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """Name, labels and value of each series. Only their lines reach the slow, full parser."""
    for line in series_lines(text, names):
        from prometheus_client.parser import text_string_to_metric_families

        with suppress(ValueError, LookupError, OverflowError):
            for family in text_string_to_metric_families(line.decode(errors="replace")):
                for sample in family.samples:
                    if math.isfinite(sample.value):
                        yield sample.name, sample.labels, float(sample.value)
