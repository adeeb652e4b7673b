"""False alarms: probe a healthy llama-server many times, some of them under concurrent load.

    python -m tests.bench.healthy [--probes 500]

Exits 1 if any probe fails or drifts.
"""

import argparse
import asyncio
import sys
import tempfile
from contextlib import asynccontextmanager, nullcontext
from itertools import count
from statistics import median

from probed.model.probes import Warn
from probed.servers.base import Ask
from tests.support.live import watching
from tests.support.rig import LlamaServer

ROUND = 25  # probes, of which the last LOADED are under load
LOADED = 8
USERS = 2
TOPICS = ("the sea", "a lighthouse keeper", "how bread is made", "the history of the bicycle")


@asynccontextmanager
async def users(url):
    """Keep other slots generating, so that the probe shares its batches with them."""

    async def talk(send):
        for number in count():
            prompt = f"Story {number}. Write about {TOPICS[number % len(TOPICS)]}."
            reply = await send(Ask(prompt=prompt, max_tokens=96, temperature=0.7, logprobs=False))
            assert not reply.fault, reply.fault

    async with watching(url) as other, asyncio.TaskGroup() as group:
        tasks = [group.create_task(talk(other.send)) for _ in range(USERS)]
        yield
        for task in tasks:
            task.cancel()


async def measure(url, probes):
    """Each result with its number of requests, by whether it was under load."""
    rows = {"idle": [], "under load": []}
    async with watching(url) as watch:
        for first in range(0, probes, ROUND):
            size = min(ROUND, probes - first)
            loaded = size * LOADED // ROUND
            for name, length in [("idle", size - loaded), ("under load", loaded)]:
                async with nullcontext() if name == "idle" else users(url):
                    for _ in range(length):
                        rows[name].append((await watch.probe(), len(watch.asks)))
            print(f"{first + size} of {probes}", end="\r", file=sys.stderr)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--probes", type=int, default=500)
    probes = parser.parse_args().probes
    with (
        tempfile.TemporaryDirectory() as folder,
        LlamaServer(folder, "-np", USERS + 1, "-c", 4096) as server,
    ):
        rows = asyncio.run(measure(server.url, probes))

    print("| Server | Probes | Requests | Failures | Drift | Largest distance | Median time |")
    print("|---|---|---|---|---|---|---|")
    alarms = []
    for name, row in rows.items():
        if not row:
            continue
        results = [result for result, _ in row]
        failed = [result.detail for result in results if result.cause]
        drifted = [each.warnings[Warn.DRIFT] for each in results if Warn.DRIFT in each.warnings]
        print(
            f"| {name} | {len(row)} | {sum(requests for _, requests in row)} | {len(failed)} "
            f"| {len(drifted)} | {max(result.drift or 0 for result in results):.2f} "
            f"| {median(result.total_s for result in results):.2f} s |"
        )
        alarms += failed + drifted
    print(*alarms, sep="\n")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
