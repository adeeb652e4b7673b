"""Tests wait on conditions. The deadlines only keep a failure from hanging."""

import asyncio
import os
import time

import pytest


def wait_for(check, *, what="the condition", timeout=60):
    """Return the first true value of `check()`."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


async def until(check, *, what="the condition", timeout=30):
    """`wait_for`, inside an event loop."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.01)
    return value


def require(condition, why):
    """Skip a test that cannot run here, except in CI, where everything must run."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
