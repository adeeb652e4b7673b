"""The least that a probe of llama-server costs with aiohttp. Arguments: the swarm's URL, a rate."""

import asyncio
import itertools
import sys
import time

import aiohttp

TOGETHER = 5


async def probe(session, url, body):
    async with session.get(f"{url}/props") as reply:
        await reply.read()
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        await reply.read()


async def main(url, rate):
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as session:
        body = (await (await session.get(f"{url}/chats")).json())["last"]
        began = time.monotonic()
        for count in itertools.count(step=TOGETHER):
            await asyncio.sleep(began + count / rate - time.monotonic())
            await asyncio.gather(*(probe(session, f"{url}/t{n}", body) for n in range(TOGETHER)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
