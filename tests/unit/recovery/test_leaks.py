"""Each series is a server's own memory in MB, by sample, under a limit."""

import math
from random import Random

import pytest

from probed.activity.samples import WorkSample
from probed.recovery.leaks import SAMPLES_MAX, MemorySeries

MB = 10**6


def first_warning(size_at, limit, samples=3000):
    """The share of the limit that was in use then, or None."""
    series = MemorySeries()
    for n in range(samples):
        size = size_at(n)
        assert size < limit, "it ran out with no warning"
        series.add(30.0 * n, size * MB, (limit - size) * MB)
        assert len(series._times) <= SAMPLES_MAX
        if series.leak:
            return size / limit
    return None


def noisy(series, spread=60):
    rng = Random(1)
    return lambda n: series(n) + rng.choice([0, 0, rng.uniform(0, spread)])


LEAKS = {
    "3 MB a probe": lambda n: 1000 + 3 * n,
    "a fast one": lambda n: 1000 + 200 * n,
    "under requests' peaks": noisy(lambda n: 1000 + 3 * n, 500),
    "in steps": lambda n: 1000 + 128 * (n // 30),
    "after a long calm": lambda n: 1000 + 10 * max(n - 1500, 0),
    "after a load": lambda n: 200 + 2000 * (n > 3) + 3 * n,
    "ever faster": lambda n: 1000 + n * n / 200,
    "with day and night": lambda n: 1000 + 5 * n + 300 * math.sin(n / 100),
}
NO_LEAKS = {
    "steady": noisy(lambda n: 8900),
    "a load": lambda n: 200 + 8000 * (n > 20),
    "a load over three samples": lambda n: 200 + 2700 * min(max(n - 20, 0), 3),
    "a cache that fills a third of the room": lambda n: 1000 + min(20 * n, 2700),
    "a cache that warms ever more slowly": lambda n: 8500 - 7500 * math.exp(-n / 40),
    "a sawtooth": lambda n: 4000 + 200 * (n % 10),
    "a creep that is far from the limit": lambda n: 1000 + n / 10,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_told_with_room_to_spare(name):
    assert 0.5 < first_warning(LEAKS[name], 9000) < 0.8


@pytest.mark.parametrize("name", NO_LEAKS)
def test_what_is_no_leak(name):
    assert first_warning(NO_LEAKS[name], 9000, samples=600) is None


def first_restart(size_at, limit, *, early):
    """The share of the limit that an idle server used then, or None."""
    series = MemorySeries()
    for n in range(600):
        series.add(30.0 * n, size_at(n) * MB, (limit - size_at(n)) * MB)
        series.cpu_after_round = WorkSample(at=30.0 * n, cpu_s=0)
        idle = WorkSample(at=30.0 * (n + 1), cpu_s=0)
        if series.restart_now(idle, 30, in_use=False, early=early):
            return size_at(n) / limit
    return None


def test_a_leak_is_restarted_once_it_is_pressing_or_earlier_on_request():
    assert 0.8 < first_restart(LEAKS["a fast one"], 9000, early=False) < 0.9
    assert 0.5 < first_restart(LEAKS["a fast one"], 9000, early=True) < 0.7


@pytest.mark.parametrize(
    "cache", [*NO_LEAKS.values(), lambda n: 1000 + min(20 * n, 5500)], ids=[*NO_LEAKS, "two thirds"]
)
def test_a_cache_that_levels_off_is_not_restarted(cache):
    assert first_restart(cache, 9000, early=False) is None
