"""An event loop that skips every wait, with clocks that follow it.

with virtual_time() as clock, asyncio.Runner(loop_factory=clock.new_loop) as runner:
    runner.run(asyncio.sleep(86400))

Loopback sockets work as usual. A thread's job takes no time, and is done before the loop goes on,
so a run can be replayed. While a child process runs, time passes at its real pace.
"""

import asyncio
import concurrent.futures
import datetime
import selectors
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from probed.store.ledger import Clock

BOOTED_S = 100_000.0  # before the test began
EPOCH = 1_800_000_000.0
THREAD_PATIENCE_S = 60

_real_monotonic, _real_wrap_future = time.monotonic, asyncio.wrap_future


class VirtualClock:
    def __init__(self):
        self.now = BOOTED_S
        self.wall_offset = EPOCH  # change it to step the wall clock

    def monotonic(self):
        return self.now

    def wall(self):
        return self.now + self.wall_offset

    def new_loop(self):
        return _Loop(self)


class _Selector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock
        self.children = []

    def select(self, timeout=None):
        if (events := super().select(0)) or timeout == 0:
            return events
        self.children = [child for child in self.children if child.get_returncode() is None]
        if timeout is not None and not self.children:
            self._clock.now += timeout
            return []
        began = _real_monotonic()
        events = super().select(timeout)
        self._clock.now += _real_monotonic() - began
        return events


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        super().__init__(_Selector(clock))
        self._clock_resolution = 1e-6  # a float that counts months cannot add a nanosecond

    async def subprocess_exec(self, *args, **options):
        child, protocol = await super().subprocess_exec(*args, **options)
        self._selector.children.append(child)
        return child, protocol


def _wrap_when_done(future, *, loop=None):
    if isinstance(future, concurrent.futures.Future):
        concurrent.futures.wait([future], THREAD_PATIENCE_S)
    return _real_wrap_future(future, loop=loop)


@contextmanager
def virtual_time():
    clock = VirtualClock()

    class AnyDatetime(type):
        def __instancecheck__(cls, value):
            return isinstance(value, datetime.datetime)

    class Datetime(datetime.datetime, metaclass=AnyDatetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.fromtimestamp(clock.wall(), tz)

    replaced = {
        "time.monotonic": clock.monotonic,
        "time.time": clock.wall,
        "time.clock_gettime": lambda _: clock.now,
        "asyncio.wrap_future": _wrap_when_done,
        "asyncio.futures.wrap_future": _wrap_when_done,
        "apscheduler.schedulers.base.datetime": Datetime,
        "apscheduler.executors.base.datetime": Datetime,
        "probed.daemon.schedule.datetime": Datetime,
        # The kernel counts this wait in real time.
        "probed.host.scanner.Scanner._cpu_wait_s": lambda *_: None,
        "probed.store.store.Clock": partial(Clock, "virtual", clock.monotonic, clock.wall),
    }
    with ExitStack() as stack:
        for name, stand_in in replaced.items():
            stack.enter_context(patch(name, stand_in))
        yield clock
