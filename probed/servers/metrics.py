"""Reads the few numbers that probed needs from an engine's /metrics, without holding the page."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from probed.model.servers import Progress
from probed.transport import Response, StreamingResponse

METRICS_MAX_BYTES = 64 << 20
SERIES_MAX = 256
LINE_MAX_BYTES = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class Gauges:
    """The names under which one engine reports its work."""

    steps: str  # rises with every step; without it, standing still would prove nothing
    also: tuple[str, ...] = ()
    running: str
    waiting: str
    per_batch: bool = False
    between_steps: bool = False
    engine_label: str = ""  # tells data-parallel engines apart
    part_label: str = ""  # splits `running` and `waiting`, beside a total in which it is empty

    @property
    def names(self) -> tuple[str, ...]:
        return self.steps, *self.also, self.running, self.waiting

    def read(self, text: bytes) -> Progress | None:
        totals: dict[str, float] = {}
        engines: dict[str, dict[str, float]] = {}
        for name, labels, value in samples(text, self.names):
            if labels.get(self.part_label) and name in {self.running, self.waiting}:
                continue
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
        return Progress(totals, requests, int(waiting), self.per_batch, self.between_steps)


def samples(text: bytes, names: Iterable[str]) -> Iterator[tuple[str, dict[str, str], float]]:
    """Name, labels and value of each series. Only their lines reach the slow, full parser."""
    for line in series_lines(text, names):
        from prometheus_client.parser import text_string_to_metric_families

        with suppress(ValueError, LookupError, OverflowError):
            for family in text_string_to_metric_families(line.decode(errors="replace")):
                for sample in family.samples:
                    if math.isfinite(sample.value):
                        yield sample.name, sample.labels, float(sample.value)


def series_lines(text: bytes, names: Iterable[str]) -> Iterator[bytes]:
    wanted = b"|".join(re.escape(name.encode()) for name in names)
    lines = re.finditer(rb"\n((?:%b)[{ ].{1,%d})(?!.)" % (wanted, LINE_MAX_BYTES), b"\n" + text)
    return (line[1] for line in islice(lines, SERIES_MAX))


async def read_series(stream: StreamingResponse, names: tuple[str, ...]) -> Response:
    """The response, with only the lines of these series as its body."""
    kept: list[bytes] = []
    partial = b""
    while len(kept) < SERIES_MAX and (chunk := await stream.read()):
        whole, _, partial = (partial + chunk).rpartition(b"\n")
        partial = partial[: 2 * LINE_MAX_BYTES]  # still too long to match
        kept += series_lines(whole, names)
    kept += series_lines(partial, names)
    return Response(stream.status, stream.headers, b"\n".join(kept[:SERIES_MAX]))
