"""How long the proxy keeps back the first token of healthy public replies. Needs two idle cores.

    sudo .venv/bin/python -m tests.bench.first_token FILE [--pace MS]

FILE is JSON Lines with `text` and `"label": "ok"`. A real llama-server splits each text into
SmolLM2's tokens. A stand-in then writes those at the pace, to the real proxy and directly, one
reply at a time. The delay runs from the write of the first token to its arrival. From then on the
reply comes at once, up to its first few tokens.
"""

import argparse
import asyncio
import codecs
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.bench.proxy import TICK_S, running
from tests.bench.swarm import OTHER_CORE
from tests.support.rig import LlamaServer, http
from tests.support.token_streams import Connection, TokenStream, frame

OPENING_CHARS, OPENING_TOKENS = 600, 48
HELD_S = 0.015  # a delay that is longer is worth a look
PACES_MS = (20, 300)


def pieces(server, text):
    """As llama-server streams them: a token that is only part of a character waits for the rest."""
    request = {"content": text[:OPENING_CHARS], "with_pieces": True}
    tokens = [each["piece"] for each in http(f"{server.url}/tokenize", request)[1]["tokens"]]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    data = (each.encode() if isinstance(each, str) else bytes(each) for each in tokens)
    return list(filter(None, map(decoder.decode, data)))[:OPENING_TOKENS]


def openings(path):
    rows = map(json.loads, path.read_bytes().splitlines())
    with tempfile.TemporaryDirectory() as folder, LlamaServer(Path(folder)) as server:
        return [pieces(server, row["text"]) for row in rows if row["label"] == "ok" and row["text"]]


async def first_delay_s(bench, way, connection, tokens, pace_s):
    delays_s = []
    stream = TokenStream(list(map(frame, tokens)), delays_s)

    async def write():
        due = time.monotonic() + pace_s
        while not delays_s:
            await asyncio.sleep(TICK_S)
            if time.monotonic() >= due:
                stream.write()
                due += pace_s
        while stream.server:
            stream.write()

    writing = asyncio.create_task(write())
    await bench.chat(way, connection, stream)
    writing.cancel()
    return delays_s[0]


async def measure(replies, paces_ms):
    async with running(None) as bench:
        ways = direct, proxy = bench.ways[0], bench.proxy
        connections = {way: await Connection.open(way.port) for way in ways}
        for pace_ms in paces_ms:
            added, probes = [], bench.server.probes
            for tokens in replies:
                delays_s = {}
                for way in ways:
                    connection, pace_s = connections[way], pace_ms / 1000
                    delays_s[way] = await first_delay_s(bench, way, connection, tokens, pace_s)
                added.append((delays_s[proxy] - delays_s[direct], tokens[:6]))
            added.sort()
            times_ms = [delay_s * 1000 for delay_s, _ in added]
            held = [each for each in added if each[0] > HELD_S]
            print(
                f"{pace_ms:g} ms a token, {len(added)} replies: median {median(times_ms):+.2f} ms,"
                f" p99 {times_ms[int(0.99 * len(added))]:+.1f} ms, most {times_ms[-1]:+.1f} ms;"
                f" {len(held)} over {HELD_S * 1000:g} ms; {bench.server.probes - probes} probes"
            )
            for delay_s, tokens in held[-8:]:
                print(f"  {delay_s * 1000:6.1f} ms {tokens}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--pace", action="append", type=float, metavar="MS", help="default: 20, 300"
    )
    args = parser.parse_args()
    if any(pace_ms < 1 for pace_ms in args.pace or ()):
        parser.error("--pace must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    replies = openings(args.file)
    os.sched_setaffinity(0, {OTHER_CORE})
    asyncio.run(measure(replies, args.pace or PACES_MS))


if __name__ == "__main__":
    main()
