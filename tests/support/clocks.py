"""Clocks that a test can step, for one probed process and never for the machine.

clocks = Clocks(tmp_path)
async with Process(..., prelude=clocks.prelude) as daemon:
    clocks.step(-3600)
"""

import datetime
import time
from pathlib import Path


class Clocks:
    def __init__(self, folder):
        self._path = folder / "clocks"
        self._wall_s = self._slept_s = 0
        self.prelude = f"from tests.support.clocks import obey; obey({str(self._path)!r})"
        self.step(0)

    def step(self, seconds):
        self._wall_s += seconds
        draft = self._path.with_suffix(".new")
        draft.write_text(f"{self._wall_s} {self._slept_s}")
        draft.replace(self._path)

    def suspend(self, seconds):
        """All that a process sees of it: every clock but the monotonic one has moved on."""
        self._slept_s += seconds
        self.step(seconds)


def obey(path):
    """Call it before probed or APScheduler is imported."""
    real_time, real_gettime, real_datetime = time.time, time.clock_gettime, datetime.datetime

    def offsets():
        wall_s, slept_s = map(float, Path(path).read_text().split())
        return {time.CLOCK_REALTIME: wall_s, time.CLOCK_BOOTTIME: slept_s}

    class AnyDatetime(type):
        def __instancecheck__(cls, value):
            return isinstance(value, real_datetime)

    class Stepped(real_datetime, metaclass=AnyDatetime):
        @classmethod
        def now(cls, tz=None):
            return real_datetime.fromtimestamp(time.time(), tz)

    time.time = lambda: real_time() + offsets()[time.CLOCK_REALTIME]
    time.clock_gettime = lambda clock: real_gettime(clock) + offsets().get(clock, 0)
    datetime.datetime = Stepped
