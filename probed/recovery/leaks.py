"""Whether a server's own memory is on course for its limit.

A load is one step up, and a cache levels off. A leak rises steadily. It is reported once it has
taken half of the room that it had, which works at any speed, and leaves as long again to act in.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from probed.activity.samples import WorkSample, cpu_moved
from probed.text import duration

PARTS = 5  # a span of samples is cut into these; the lowest size must rise from each to the next
PART_MIN_SAMPLES = 2  # so that one request's peak is never a part's lowest size
SHORTER = 0.75  # each span that is tried is this much of the last
RISE_MIN_SHARE = 0.25  # each part must rise by this much of the mean rise
GROWTH_MIN_BYTES = 16 << 20
PRESSING_SHARE = 0.25  # it is pressing once the room left is this much of the growth
SAMPLES_MAX = 120  # then every other one is dropped, and they are kept half as often
KEEP_FACTOR = 0.5  # a known leak stays one with less growth, so that the warning does not flap
QUIET_MAX_CORES = 0.02
QUIET_MIN_SHARE = 0.5  # of `interval`, that a server must have been quiet for


@dataclass(frozen=True, slots=True)
class Leak:
    grown: float  # bytes
    span_s: float
    room: float

    @property
    def pressing(self) -> bool:
        return self.room <= PRESSING_SHARE * self.grown

    def __str__(self) -> str:
        left = duration(self.room / self.grown * self.span_s)
        return (
            f"its memory has grown steadily, by {self.grown / 1e6:,.0f} MB in "
            f"{duration(self.span_s)}; at that pace, the {self.room / 1e6:,.0f} MB that are left "
            f"will be gone in {left}"
        )


class MemorySeries:
    """One unit's memory, over one run with the same models loaded."""

    def __init__(self, run_id: str = "", models: frozenset[str] = frozenset()) -> None:
        self.run_id, self.models = run_id, models
        self.leak: Leak | None = None
        self.cpu_after_round: WorkSample | None = None  # read only while there is a leak
        self._times, self._sizes = array("d"), array("d")
        self._gap_s = 0.0  # between the samples that are kept

    @property
    def size(self) -> float:
        """The latest, in bytes; 0 if unknown."""
        return self._sizes[-1] if self._sizes else 0

    def wants_sample(self, now: float, interval_s: float) -> bool:
        return not self._times or now - self._times[-1] >= 0.8 * interval_s

    def add(self, now: float, size: float, room: float) -> None:
        if len(self._times) > 1 and self._times[-1] - self._times[-2] < self._gap_s:
            del self._times[-1], self._sizes[-1]  # it only stood in until this one came
        self._times.append(now)
        self._sizes.append(size)
        if len(self._times) > SAMPLES_MAX:
            self._times, self._sizes = self._times[::2], self._sizes[::2]
            self._gap_s = 0.9 * (now - self._times[0]) / len(self._times)
        leak = find_leak(self._times, self._sizes, room * (KEEP_FACTOR if self.leak else 1))
        self.leak = leak and replace(leak, room=room)

    def restart_now(self, cpu: WorkSample, interval_s: float, *, in_use: bool, early: bool) -> bool:
        """Whether the leak is pressing. `early`: or the server was idle since the last round."""
        if self.leak is None or self.leak.pressing or not early:
            return self.leak is not None and self.leak.pressing
        before = self.cpu_after_round
        if in_use or before is None or before.cpu_s is None or cpu.cpu_s is None:
            return False
        long_enough = cpu.at - before.at >= QUIET_MIN_SHARE * interval_s
        return long_enough and not cpu_moved([before, cpu], QUIET_MAX_CORES)


def find_leak(times: Sequence[float], sizes: Sequence[float], room: float) -> Leak | None:
    """Look for steady growth in ever shorter spans that end now. `room` is the memory left."""
    count = len(sizes)
    if count == 0 or max(sizes) - min(sizes) < max(room, GROWTH_MIN_BYTES):
        return None
    while (step := count // PARTS) >= PART_MIN_SAMPLES:
        first = len(sizes) - step * PARTS
        floors = [min(sizes[at : at + step]) for at in range(first, len(sizes), step)]
        mean = (floors[-1] - floors[0]) / (PARTS - 1)
        rises = [later - earlier for earlier, later in pairwise(floors)]
        grown = min(sizes[-1] - floors[0], mean * PARTS)
        # The last floor is a part old, and the rise may have ended since.
        goes_on = sizes[-1] > sizes[-1 - step // 2] or sizes[-1] - floors[-1] >= mean / 2
        steady = grown >= max(room, GROWTH_MIN_BYTES) and min(rises) >= RISE_MIN_SHARE * mean
        if steady and goes_on and floors[-1] + _still_to_come(rises) >= sizes[-1] + room:
            return Leak(grown, times[-1] - times[first], room)
        count = int(count * SHORTER)
    return None


def _still_to_come(rises: Sequence[float]) -> float:
    """How much more it will grow, if each further rise shrinks as these did."""
    ratio: float = (rises[-1] / rises[0]) ** (1 / (len(rises) - 1))
    return math.inf if ratio >= 1 else rises[-1] * ratio / (1 - ratio)
