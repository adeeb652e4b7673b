"""The log says that a warning has cleared only when that is known."""

import asyncio
import logging

import pytest

from probed.daemon.report import log as lines
from probed.model.probes import Warn
from tests.support.fake_servers import FakeOllama
from tests.support.statuses import status


@pytest.mark.parametrize(
    ("warning", "state", "cleared"),
    [
        (Warn.DRIFT, "healthy", True),
        (Warn.DRIFT, "suspect", False),
        (Warn.DRIFT, "unhealthy", False),
        (Warn.DRIFT, "stopped", False),
        (Warn.CANNOT_RESTART, "unhealthy", True),  # no probe is needed to know
    ],
)
def test_what_clears_a_warning(caplog, warning, state, cleared):
    caplog.set_level(logging.INFO)
    left = lines.warnings_cleared(frozenset({warning}), status(state))
    assert (f"{warning} has cleared" in caplog.text, warning not in left) == (cleared, cleared)


@pytest.mark.virtual_time
async def test_a_worse_failure_does_not_clear_a_warning(watch, caplog):
    caplog.set_level(logging.INFO)
    async with FakeOllama() as server, watch(server, require_gpu=True) as daemon:
        daemon.patience_s, server.model.vram_share = 600, 0
        await daemon.shows(lambda status: Warn.CPU_FALLBACK in status.warnings)
        server.error = (500, "broken")
        assert Warn.CPU_FALLBACK not in (await daemon.reaches("suspect")).warnings
        assert "has cleared" not in caplog.text
        server.heal()
        server.model.vram_share = 1
        await daemon.reaches("healthy")
        await asyncio.sleep(100)
    assert caplog.text.count("the warning cpu_fallback has cleared") == 1
