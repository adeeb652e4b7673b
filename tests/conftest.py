"""The mark `virtual_time` runs a test on the clock of tests/support/virtual_time.py.

pytestmark = pytest.mark.virtual_time

@pytest.mark.virtual_time(False)  # this one waits for another process or a thread of its own
async def test_one(): ...

async def test_two(virtual_clock):
    virtual_clock.wall_offset -= 3600
"""

import asyncio
import os
import sys

import pytest

from tests.support.virtual_time import virtual_time

# The tests start probed hundreds of times. Without cached bytecode, each start compiles it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

_clocks = []  # of the running test, if it has the mark


@pytest.fixture(autouse=True)
def virtual_clock(request):
    mark = request.node.get_closest_marker("virtual_time")
    if mark is None or mark.args == (False,):
        yield None
        return
    with virtual_time() as clock:
        _clocks.append(clock)
        yield clock
        _clocks.pop()


def _new_loop():
    return _clocks[-1].new_loop() if _clocks else asyncio.new_event_loop()


def pytest_asyncio_loop_factories():
    return {"loop": _new_loop}
