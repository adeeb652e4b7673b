import asyncio
import threading

from probed.daemon.host import Scanner
from tests.support.waiting import until


async def test_targets_on_one_port_share_a_scan_and_do_not_wait_for_a_stuck_one():
    scanned, free, scanner = [], threading.Event(), Scanner()

    def read(url):
        scanned.append(url)
        free.wait()
        return "found"

    urls = [f"http://127.0.0.1:1/t{n}" for n in range(100)]
    assert await asyncio.gather(*(scanner.scan(read, url, 0.01) for url in urls)) == [None] * 100
    await until(lambda: scanned)
    free.set()
    assert await scanner.scan(read, urls[1], 30) == "found"
    assert scanned == urls[:1]
    scanner.close()
