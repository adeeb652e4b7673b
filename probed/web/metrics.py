"""`/metrics`. A label is a target's name, a GPU's id or one of probed's words, never a server's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from probed import __version__
from probed.model.gpus import GpuReading
from probed.model.probes import Warn
from probed.model.status import (
    LATENCY_BUCKETS_S,
    Histogram,
    Snapshot,
    SpareState,
    State,
    TargetStatus,
)
from probed.model.units import Method

SAMPLES_PER_PIECE = 100

Series = Iterable[tuple[str, dict[str, str], float]]  # the name's suffix, labels, value
_BOUNDS = [floatToGoString(bound) for bound in LATENCY_BUCKETS_S]  # type: ignore[no-untyped-call]


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    kind: str
    help: str
    series: Callable[[TargetStatus], Series]


def _gauge(name: str, help: str, value: Callable[[TargetStatus], float | None]) -> Family:
    return Family(name, "gauge", help, lambda t: [] if (v := value(t)) is None else [("", {}, v)])


def _histogram(histogram: Histogram) -> Series:
    for bound, count in zip(_BOUNDS, accumulate(histogram.counts), strict=True):
        yield "_bucket", {"le": bound}, count
    yield "_count", {}, sum(histogram.counts)
    yield "_sum", {}, histogram.sum_s


def _probes(target: TargetStatus) -> Series:
    for cause, count in {None: 0, **target.tally.probes}.items():
        yield "_total", {"verdict": cause.verdict if cause else "ok", "cause": cause or ""}, count


def _reports(target: TargetStatus) -> Series:
    yield "_total", {"outcome": "ok", "cause": ""}, target.traffic.ok
    for cause, count in target.traffic.causes.items():
        yield "_total", {"outcome": "unavailable", "cause": cause}, count


def _restarts(target: TargetStatus) -> Series:
    # Every method starts at zero, or increase() would miss its first attempt.
    return [("_total", {"method": way}, target.tally.attempts.get(way, 0)) for way in Method]


def _affected(target: TargetStatus) -> Series:
    if target.proxy:
        for effect in ("garbage", "waited", "spared", "refused"):
            yield "_total", {"effect": effect}, getattr(target.proxy.cost, effect)


FAMILIES = (
    Family("probes", "counter", "Probes by verdict and cause.", _probes),
    Family(
        "state",
        "gauge",
        "1 for the target's state, 0 for the others.",
        lambda t: [("", {"state": state}, state is t.state) for state in State],
    ),
    _gauge("ok", "1 while nobody needs to look at the target.", lambda t: t.ok),
    _gauge("takes_traffic", "1 while /health/NAME answers 200.", lambda t: t.takes_traffic),
    Family(
        "first_token_seconds",
        "histogram",
        "Time from a probe's request to its first token.",
        lambda t: _histogram(t.tally.first_token),
    ),
    Family(
        "probe_duration_seconds",
        "histogram",
        "Time from a probe's request to its end.",
        lambda t: _histogram(t.tally.total),
    ),
    _gauge(
        "tokens_per_second",
        "Speed of the last probe's reply.",
        lambda t: t.last_probe.tokens_per_s if t.last_probe else None,
    ),
    _gauge("baseline_tokens_per_second", "The usual speed.", lambda t: t.baseline_tokens_per_s),
    _gauge(
        "baseline_first_token_seconds",
        "The usual time to the first token.",
        lambda t: t.baseline_first_token_s,
    ),
    _gauge(
        "drift_distance",
        "Distance of the last probe's logprobs from the baseline.",
        lambda t: t.last_probe.drift if t.last_probe else None,
    ),
    _gauge("last_probe_age_seconds", "Time since the last verdict.", lambda t: t.last_probe_age_s),
    Family("restarts", "counter", "Attempts at recovery.", _restarts),
    Family(
        "crashes",
        "counter",
        "Crashes that the service manager healed by itself.",
        lambda t: [("_total", {}, t.tally.crashes)],
    ),
    _gauge("recent_restarts", "Restarts within restart_window.", lambda t: t.restarts),
    Family(
        "holds",
        "counter",
        "Times that a restart was held back.",
        lambda t: [("_total", {"hold": hold}, count) for hold, count in t.tally.holds.items()],
    ),
    Family(
        "hold",
        "gauge",
        "1 while a restart is held back for this reason.",
        lambda t: [("", {"hold": t.hold}, 1)] if t.hold else [],
    ),
    Family(
        "warning",
        "gauge",
        "1 while this warning stands.",
        lambda t: [("", {"warning": warning}, 1) for warning in Warn if warning in t.warnings],
    ),
    _gauge("paused", "1 while restarts are paused.", lambda t: t.paused_until is not None),
    _gauge("turns", "Open turns.", lambda t: t.turns),
    Family("reports", "counter", "Reports of real replies by outcome and cause.", _reports),
    _gauge(
        "proxy_up",
        "1 while the target's proxy is heard from.",
        lambda t: t.proxy.connected if t.proxy else None,
    ),
    _gauge(
        "proxy_waiting",
        "Requests and replies that the proxy holds.",
        lambda t: t.proxy.waiting if t.proxy else None,
    ),
    Family(
        "proxy_requests",
        "counter",
        "Users' requests to a model that reached the proxy.",
        lambda t: [("_total", {}, t.proxy.cost.requests)] if t.proxy else [],
    ),
    Family(
        "proxy_affected_requests",
        "counter",
        "Requests that met garbage, waited, went to the spare or were refused.",
        _affected,
    ),
    Family(
        "proxy_continued",
        "counter",
        "Cut streams that the proxy finished.",
        lambda t: [("_total", {}, t.proxy.continued)] if t.proxy else [],
    ),
    Family(
        "proxy_spared",
        "counter",
        "Requests that the spare answered.",
        lambda t: [("_total", {}, t.proxy.spared)] if t.proxy and t.proxy.spare else [],
    ),
    Family(
        "spare_state",
        "gauge",
        "1 for the spare's state, 0 for the others.",
        lambda t: (
            [("", {"state": state}, state is t.proxy.spare) for state in SpareState]
            if t.proxy and t.proxy.spare
            else []
        ),
    ),
)
GPU_USE = Family(
    "target_gpu_memory_bytes",
    "gauge",
    "Memory that the target's server holds on this GPU.",
    lambda t: [
        ("", {"gpu": use.gpu}, use.memory_bytes) for use in t.gpus if use.memory_bytes is not None
    ],
)


def render(snapshot: Snapshot) -> Iterator[bytes]:
    """The metrics in small pieces, so that the caller can pause and few samples exist at once."""
    yield generate_latest(PROCESS_COLLECTOR)
    for name, help, labels, value in (
        ("build_info", "probed's version.", {"version": __version__}, 1),
        ("dry_run", "1 while probed restarts nothing.", {}, snapshot.dry_run),
        ("problems", "probed's own problems, such as a full disk.", {}, len(snapshot.problems)),
    ):
        metric = Metric(f"probed_{name}", help, "gauge")
        metric.add_sample(metric.name, labels, value)
        yield generate_latest(_Only(metric))
    for family in FAMILIES:
        yield from _pieces(family, snapshot.targets.values())
    if snapshot.gpus.gpus:
        yield from _pieces(GPU_USE, snapshot.targets.values())
    yield from (generate_latest(_Only(each)) for each in _gpus(snapshot.gpus) if each.samples)


def _gpus(reading: GpuReading) -> Iterator[Metric]:
    for name, help, values in (
        ("memory_used_bytes", "Memory in use.", [g.memory_used_bytes for g in reading.gpus]),
        ("memory_total_bytes", "All of its memory.", [g.memory_total_bytes for g in reading.gpus]),
        ("temperature_celsius", "Its temperature.", [g.temperature_c for g in reading.gpus]),
    ):
        metric = Metric(f"probed_gpu_{name}", help, "gauge")
        for gpu, value in zip(reading.gpus, values, strict=True):
            if value is not None:
                metric.add_sample(metric.name, {"gpu": gpu.id}, value)
        yield metric
    metric = Metric("probed_gpu_fault", "1 while a GPU, or its driver, has this fault.", "gauge")
    # Two Xids on one GPU are one series.
    for id, kind in dict.fromkeys((fault.gpu, fault.kind) for fault in reading.faults):
        metric.add_sample(metric.name, {"gpu": id, "kind": kind}, 1)
    yield metric


def _pieces(family: Family, targets: Iterable[TargetStatus]) -> Iterator[bytes]:
    metric = Metric(f"probed_{family.name}", family.help, family.kind)
    # HELP and TYPE may appear only once, and the library repeats them in each piece.
    header = generate_latest(_Only(metric))
    yield header
    for target in targets:
        for suffix, labels, value in family.series(target):
            metric.add_sample(metric.name + suffix, {"target": target.name, **labels}, value)
        if len(metric.samples) >= SAMPLES_PER_PIECE:
            yield generate_latest(_Only(metric)).removeprefix(header)
            metric.samples.clear()
    yield generate_latest(_Only(metric)).removeprefix(header)


@dataclass(frozen=True)
class _Only(Collector):
    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]
