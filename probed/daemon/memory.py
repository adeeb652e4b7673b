"""One unit's memory over one run: the `memory` warning, and the moment to recycle it."""

import time
from array import array

from probed.activity.signs import WorkSample, cpu_moved
from probed.control.kinds import Control
from probed.host import memory
from probed.model.units import Run
from probed.recovery.leaks import Leak, find_leak

SAMPLES_MAX = 120  # then every other one goes, and they come half as often
KEEP_FACTOR = 0.5  # of the room, so that the warning does not come and go at its threshold
QUIET_MAX_CORES = 0.02
QUIET_MIN_SHARE = 0.5  # of `interval`, between two rounds


class MemoryWatch:
    def __init__(self) -> None:
        self.leak: Leak | None = None
        self._subject: tuple[str, frozenset[str]] = "", frozenset()
        self._times, self._sizes = array("d"), array("d")
        self._gap_s = 0.0
        self._rested: WorkSample | None = None  # at the end of the last round

    @property
    def size(self) -> float:
        """The latest, in bytes; 0 where it is unknown."""
        return self._sizes[-1] if self._sizes else 0

    def leak_in(self, run: Run) -> Leak | None:
        return self.leak if run.id == self._subject[0] else None

    async def sample(
        self, control: Control, run: Run, models: frozenset[str], interval_s: float
    ) -> None:
        """After a round. A series ends with the run, and when a model comes or goes."""
        now, subject = time.monotonic(), (run.id, models)
        if subject != self._subject:
            self._subject, self.leak, self._gap_s = subject, None, 0
            del self._times[:], self._sizes[:]
        due = not self._times or now - self._times[-1] >= 0.8 * interval_s
        if due and (use := await control.memory()):
            self._add(now, use.own + use.swapped)
            room = memory.room(use)
            leak = find_leak(self._times, self._sizes, room * (KEEP_FACTOR if self.leak else 1))
            self.leak = leak and Leak(leak.grown, leak.span_s, room)
        self._rested = await _cpu(control) if self.leak else None

    async def recycle(self, control: Control, interval_s: float, *, in_use: bool) -> str:
        """Before a round: why the unit is to be restarted, if the moment is right."""
        leak = self.leak
        now = leak and (leak.pressing or (not in_use and await self._quiet(control, interval_s)))
        return str(leak) if now else ""

    async def _quiet(self, control: Control, interval_s: float) -> bool:
        """Whether the server has computed nothing since the last round."""
        if self._rested is None or self._rested.cpu_s is None:
            return False
        now = await _cpu(control)
        rested = now.at - self._rested.at >= QUIET_MIN_SHARE * interval_s
        return (
            rested and now.cpu_s is not None and not cpu_moved([self._rested, now], QUIET_MAX_CORES)
        )

    def _add(self, now: float, size: float) -> None:
        """The newest sample stands in for the next that is kept."""
        if len(self._times) > 1 and self._times[-1] - self._times[-2] < self._gap_s:
            del self._times[-1], self._sizes[-1]
        self._times.append(now)
        self._sizes.append(size)
        if len(self._times) > SAMPLES_MAX:
            self._times, self._sizes = self._times[::2], self._sizes[::2]
            self._gap_s = 0.9 * (now - self._times[0]) / len(self._times)


async def _cpu(control: Control) -> WorkSample:
    return WorkSample(at=time.monotonic(), cpu_s=await control.cpu_s())
