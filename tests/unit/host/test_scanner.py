import asyncio
import threading
from contextlib import closing

import pytest

from probed.host import scanner, sockets
from probed.host.scanner import Scanner
from tests.support.waiting import until


async def test_targets_on_one_port_share_a_scan_and_do_not_wait_for_a_stuck_one(monkeypatch):
    scanned, free = [], threading.Event()

    def read(url):
        scanned.append(url)
        free.wait()
        return "found"

    monkeypatch.setattr(sockets, "flows", read)
    monkeypatch.setattr(scanner, "SIGNAL_WAIT_S", 0.01)
    urls = [f"http://127.0.0.1:1/t{n}" for n in range(100)]
    with closing(Scanner()) as shared:
        assert await asyncio.gather(*map(shared.flows, urls)) == [None] * 100
        await until(lambda: scanned)
        free.set()
        monkeypatch.setattr(scanner, "SIGNAL_WAIT_S", 30)
        assert await shared.flows(urls[1]) == "found"
    assert scanned == urls[:1]


async def test_a_result_is_kept_by_its_own_scanner_and_an_error_by_none():
    results = [OSError(), "first", "second"]

    async def read():
        if isinstance(result := results.pop(0), OSError):
            raise result
        return result, 3600

    with closing(Scanner()) as one, closing(Scanner()) as other:
        with pytest.raises(OSError):
            await one.cached("key", read)
        assert [await one.cached("key", read) for _ in range(2)] == ["first", "first"]
        assert await other.cached("key", read) == "second"
