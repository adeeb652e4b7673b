"""Whether a server's own memory is on course for its limit. No I/O and no clock.

A load is a step and a cache levels off. A leak rises steadily, and is told once it has taken half
of the room that it had. That holds at any speed, and leaves as long again to act in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from probed.text import duration

PARTS = 5  # of a span of samples; the floor must rise from each to the next
PART_MIN_SAMPLES = 2  # so that one request's peak is no floor
SHORTER = 0.75  # each span that is tried, against the last
RISE_MIN_SHARE = 0.25  # of the mean rise, in each part
GROWTH_MIN_BYTES = 16 << 20
PRESSING_SHARE = 0.25  # of the growth, is the room that is left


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
            f"its own memory has grown steadily, by {self.grown / 1e6:,.0f} MB in "
            f"{duration(self.span_s)}; at that pace the last {self.room / 1e6:,.0f} MB last {left}"
        )


def find_leak(times: Sequence[float], sizes: Sequence[float], room: float) -> Leak | None:
    """`room` is what is left now. The span of steady growth may begin anywhere."""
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
    """If each further rise shrinks as these did."""
    ratio: float = (rises[-1] / rises[0]) ** (1 / (len(rises) - 1))
    return math.inf if ratio >= 1 else rises[-1] * ratio / (1 - ratio)
