"""Slow and idle clients on the status port cost no probe, no restart and no other client."""

import asyncio
from contextlib import ExitStack, suppress

import pytest

from probed.web.server import CONNECTIONS_MAX
from tests.support.daemon import Restarter
from tests.support.fake_servers import FakeVllm
from tests.support.process import Process, probed_again
from tests.support.waiting import until

GROWTH_MAX_MB = 60
PAGE = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPLOAD = b"POST /targets/chat/replies HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n"
CLIENTS = {
    "silent": b"",
    "half a head": PAGE[:20],
    "half a body": UPLOAD + b" " * 400_000,
    "idle": PAGE,
    "never reads": PAGE * 1000,
}


@pytest.mark.parametrize("kind", CLIENTS)
async def test_a_crowd_of_slow_clients(tmp_path, kind):
    async with (
        FakeVllm() as server,
        Restarter(server.heal) as restarter,
        Process(tmp_path, chat={"url": server.url, **restarter.config}) as daemon,
    ):
        await daemon.reaches("healthy")
        await daemon.get("/metrics")
        peak_mb, files = daemon.peak_mb, daemon.open_files
        with ExitStack() as clients:
            for _ in range(2 * CONNECTIONS_MAX):
                with suppress(ConnectionError):
                    _, writer = await asyncio.open_connection("127.0.0.1", daemon.port)
                    clients.callback(writer.transport.abort)
                    writer.transport.pause_reading()
                    writer.write(CLIENTS[kind])

            await probed_again(server)
            await until(lambda: daemon.open_files <= files + CONNECTIONS_MAX)
            assert "suspect" not in daemon.log
            server.text = "GGGG"
            await daemon.reaches("healthy", restarts=1)
            assert restarter.count == 1
            assert daemon.peak_mb - peak_mb < GROWTH_MAX_MB
            assert await daemon.stop() == 0
