"""A llama-server without its RAM cache loses a user's prompt to each probe."""

import asyncio
import itertools
import time

import pytest

from probed.control.systemd.manager import Manager
from tests.support.proxy import greetings

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def started_with(monkeypatch, systemd):
    def start(flags):
        async def lines(_manager, _name):
            return [f"/bin/llama-server -m model.gguf {flags}"]

        monkeypatch.setattr(Manager, "command_lines", lines)

    return start


def a_turn_a_minute():
    """One client, which sends a request each minute and streams its reply."""
    return {1: (int(time.monotonic()) * 100, int(time.monotonic() / 60) * 100)}


@pytest.mark.parametrize(
    ("flags", "in_use", "gap_s"),
    [
        ("--cache-ram 0", True, 300),
        ("-cram 0 -np 1", True, 300),
        ("--cache-ram 0", False, 30),
        ("--cache-ram 1024", True, 30),
        ("", True, 30),
    ],
)
async def test_it_is_probed_seldom_while_in_use(
    watch, server, systemd, started_with, flags, in_use, gap_s
):
    started_with(flags)
    systemd.flows = a_turn_a_minute if in_use else dict
    async with watch(server):
        await asyncio.sleep(5 * gap_s)
    times = [each.at for each in greetings(server)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert gaps[-2:] == [pytest.approx(gap_s, abs=5)] * 2


@pytest.mark.parametrize(("in_use", "within_s"), [(False, 50), (True, 400)])
async def test_it_is_still_cured(watch, server, systemd, unit, started_with, in_use, within_s):
    started_with("--cache-ram 0")
    systemd.flows = a_turn_a_minute if in_use else dict
    async with watch(server) as daemon:
        await daemon.reaches("healthy")
        server.text = "G" * 64
        await asyncio.sleep(within_s)
    assert unit.restarts == 1
