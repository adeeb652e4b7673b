"""Reports, however many and however long, leave time for probes and restarts."""

import asyncio
import json
import random
from collections import Counter

import aiohttp

from tests.support.daemon import Restarter, probed
from tests.support.fake_servers import FakeLlama
from tests.support.waiting import until


async def test_a_flood_of_long_reports_stops_no_restart(tmp_path):
    words = random.Random(0).choices([f"word{n}" for n in range(5000)], k=9000)
    body, answers = json.dumps({"text": " ".join(words)[:64_000]}).encode(), Counter()

    async def post(session, url):
        while True:
            async with session.post(f"{url}/targets/chat/replies", data=body) as answer:
                await answer.read()
                answers[answer.status] += 1

    async with (
        FakeLlama() as server,
        Restarter(server.heal) as restarter,
        probed(tmp_path, chat={"url": server.url, **restarter.config}) as daemon,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=200)) as session,
    ):
        await daemon.reaches("healthy")
        posters = [asyncio.create_task(post(session, daemon.url)) for _ in range(200)]
        try:
            await until(lambda: answers.total() > 400)
            server.text = "G" * 64
            await until(lambda: restarter.count)
            await daemon.reaches("healthy")
            assert not any(poster.done() for poster in posters)
        finally:
            for poster in posters:
                poster.cancel()
            await asyncio.gather(*posters, return_exceptions=True)
    assert answers.keys() == {200, 429}
