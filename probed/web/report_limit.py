"""Keeps reports to a share of the event loop's time, so that probes and restarts always run.

A report's cost is known only afterwards, so each is charged what it took, and a debt must be paid
off before the next is let in.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from probed.web.errors import Rejected

SHARE = 0.4
BURST_S = 0.1
ACTIVE_S = 5.0  # how long a report makes its target one of those that divide the share


@dataclass(slots=True)
class _Allowance:
    at: float
    left_s: float = BURST_S

    def refill(self, now: float, share: float) -> None:
        self.left_s = min(BURST_S, self.left_s + (now - self.at) * share)
        self.at = now


class ReportLimit:
    """Any target may use spare time. Without any, only those within an equal part go on."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._all = _Allowance(clock())
        self._targets: OrderedDict[str, _Allowance] = OrderedDict()  # longest quiet first

    @contextmanager
    def charged_to(self, target: str) -> Iterator[None]:
        """Raises Rejected, or times the block, which must not await."""
        now = self._clock()
        self._all.refill(now, SHARE)
        own = self._own(target, now)
        if self._all.left_s <= (-BURST_S if own.left_s > 0 else 0):
            raise Rejected(
                429,
                f"too many reports: judging them may take {SHARE:.0%} of probed's time",
                retry_after_s=max(1, math.ceil(-self._all.left_s / SHARE)),
            )
        self._targets[target] = own
        try:
            yield
        finally:
            cost_s = self._clock() - now
            self._all.left_s -= cost_s
            # Spare time that it used is not held against it for long.
            own.left_s = max(own.left_s - cost_s, -max(cost_s, BURST_S))

    def _own(self, target: str, now: float) -> _Allowance:
        while self._targets and now - next(iter(self._targets.values())).at > ACTIVE_S:
            self._targets.popitem(last=False)
        if (own := self._targets.get(target)) is None:
            return _Allowance(now)
        own.refill(now, SHARE / len(self._targets))
        self._targets.move_to_end(target)
        return own
