"""What `probed proxy` costs, beside a direct connection and Debian's HAProxy. Needs two idle cores.

    .venv/bin/python -m tests.bench.proxy [PART ...] [--profile FILE]
    .venv/bin/python -m tests.bench.proxy flat    # only the top rate, in about 30 s

The proxies have one core. The clients, a stand-in for llama-server and the real daemon share the
other. A chunk is one token of sound prose in llama-server's frame, in a write of its own. Every
reply is compared with what was written, and a difference ends the run.
"""

import argparse
import asyncio
import json
import os
import pstats
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from tests.bench.swarm import MEASURED_CORE, OTHER_CORE, cpu_s, memory_mb
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.token_streams import (
    CHAT,
    CHECKOUT,
    Connection,
    StandIn,
    TokenStream,
    frame,
    prose,
    request_head,
    token_frames,
)
from tests.support.waiting import until, wait_for

REQUESTS, WARM_UP_REQUESTS = 500, 20
STREAMS, TOKENS_PER_S, FAST_TOKENS_PER_S = 200, 50, 100
REPLY_TOKENS = (100, 500)
PROMPT_CHARS = 2000
TICK_S = 0.001  # the event loop's finest timer
WARM_UP_CHUNKS, PACED_S, FLAT_OUT_S = 15_000, 4, 2
FLAT_OUT_TURNS = 3
UPLOAD_BLOCKS, BLOCK_BYTES = 1000, 1_000_000
SLOW_SENDERS, DEAF_READERS = 320, 40  # three kinds of the first, so 1,000 in all
HANG_S = 3
PART_MAX_S = 120

HAPROXY = """\
global
    nbthread 1
    maxconn 2000
defaults
    mode http
    option http-no-delay
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen chat
    bind 127.0.0.1:{port}
    server chat 127.0.0.1:{server}
"""
# The proxy leaves by `os._exit`, which would give cProfile no time to write.
PROFILER = "import cProfile, os, sys; os._exit = sys.exit; cProfile.main()"
PROSE = prose()
FRAMES = token_frames(PROSE)


class Way(NamedTuple):
    name: str
    port: int
    pid: int | None = None


class Bench:
    def __init__(self, server, daemon, direct, haproxy, proxy):
        self.server, self.daemon, self.proxy = server, daemon, proxy
        self.ways = direct, haproxy, proxy
        self.rng = Random(0)
        self.proxied = 0  # whole replies

    def stream(self, tokens, delays_s, in_step=False):
        start = self.rng.randrange(len(FRAMES) - tokens)
        return TokenStream(FRAMES[start : start + tokens], delays_s, in_step=in_step)

    async def chat(self, way, connection, stream):
        """Gives the seconds to the first token."""
        request = self.server.request_for(stream, PROSE[:PROMPT_CHARS])
        began = time.perf_counter()
        status = await connection.send(request, stream.arrived)
        assert status == 200, f"{way.name} answered {status or 'with no whole reply'}"
        assert stream.intact, f"{way.name} changed a reply"
        self.proxied += way is self.proxy
        return stream.first_token_at - began

    async def status(self):
        url = f"http://127.0.0.1:{self.daemon.port}/status"
        code, body = await asyncio.to_thread(http, url)
        return body["targets"]["chat"] if code == 200 else {}


def spread_ms(times_s):
    """The median and the 99th percentile."""
    return median(times_s) * 1000, sorted(times_s)[int(0.99 * len(times_s))] * 1000


def beside(times_s, direct_s):
    (middle, p99), (direct, direct_p99) = spread_ms(times_s), spread_ms(direct_s)
    if times_s is direct_s:
        return f"median {middle:.2f} ms, p99 {p99:.2f} ms"
    return (
        f"median {middle:.2f} ms ({middle - direct:+.2f}),"
        f" p99 {p99:.2f} ms ({p99 - direct_p99:+.2f})"
    )


@contextmanager
def watching_memory(way, during):
    Path(f"/proc/{way.pid}/clear_refs").write_text("5")  # resets the peak
    before = memory_mb(way.pid)
    yield
    peak = memory_mb(way.pid, "VmHWM")
    print(f"  {way.name:8}{before:.1f} MB before, {peak:.1f} MB at most {during}")


async def first(bench):
    """Time to the first token: one request at a time on a kept-alive connection, by turns."""
    connections = {way: await Connection.open(way.port) for way in bench.ways}
    times_s = {way: [] for way in bench.ways}
    for _ in range(WARM_UP_REQUESTS + REQUESTS):
        for way in bench.rng.sample(bench.ways, len(bench.ways)):
            stream = bench.stream(12, [], in_step=True)
            times_s[way].append(await bench.chat(way, connections[way], stream))
            await asyncio.sleep(TICK_S)  # what one does after a reply must not delay the next
    for way in bench.ways:
        connections[way].transport.close()
        del times_s[way][:WARM_UP_REQUESTS]
        print(f"  {way.name:8}{beside(times_s[way], times_s[bench.ways[0]])}")


async def at_pace(tokens_per_s, streams):
    """Each stream in its turn. A late tick is made up for, so the offered rate holds."""
    turns, began = round(1 / tokens_per_s / TICK_S), time.monotonic()
    for tick in count():
        await asyncio.sleep(began + tick * TICK_S - time.monotonic())
        for stream in streams[tick % turns :: turns]:
            stream.write()


async def unpaced(streams):
    while True:
        await asyncio.sleep(0)
        for stream in streams:
            stream.write()


async def load(bench, way, seconds, writer):
    """Each client asks anew when its reply ends. Gives a summary, and each chunk's delay."""
    delays_s, ending = [], False
    connections = [await Connection.open(way.port) for _ in range(STREAMS)]
    # The first replies are of any length, so that ends and beginnings are spread from the start.
    lengths = [bench.rng.randint(10, REPLY_TOKENS[1]) for _ in connections]
    streams = [bench.stream(tokens, delays_s, not writer) for tokens in lengths]

    async def client(number):
        while not ending:
            await bench.chat(way, connections[number], streams[number])
            streams[number] = bench.stream(bench.rng.randint(*REPLY_TOKENS), delays_s, not writer)
        connections[number].transport.close()

    def spent():
        proxy_s = cpu_s(way.pid) if way.pid else 0
        return time.monotonic(), proxy_s, time.process_time(), cpu_s(bench.daemon.pid)

    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(client(number)) for number in range(STREAMS)]
        writing = tasks.create_task(writer(streams) if writer else asyncio.sleep(0))
        while len(delays_s) < WARM_UP_CHUNKS:  # until the streams are no longer all new
            await asyncio.sleep(0.1)
        delays_s.clear()
        before = spent()
        await asyncio.sleep(seconds)
        wall_s, proxy_s, ends_s, daemon_s = (b - a for a, b in zip(before, spent(), strict=True))
        measured_s, ending = delays_s[:], True
        for stream in streams:
            stream.end_soon()
        await asyncio.wait(clients)
        writing.cancel()
    summary = f"{len(measured_s) / wall_s:7,.0f} chunks/s; CPU: both ends {ends_s / wall_s:.0%}"
    if way is bench.proxy:
        summary += f", daemon {daemon_s / wall_s:.0%}"
    if way.pid:
        summary += f", proxy {proxy_s / wall_s:.0%}, {proxy_s / len(measured_s) * 1e6:.1f} µs/chunk"
    return summary, measured_s


async def paced(bench, tokens_per_s=TOKENS_PER_S):
    """200 streams of 50 tokens a second, and each chunk's delay from its write to its read."""
    delays_s = {}
    with watching_memory(bench.proxy, "under this load"):
        for way in bench.ways:
            summary, delays_s[way] = await load(bench, way, PACED_S, partial(at_pace, tokens_per_s))
            print(f"  {way.name:8}{summary}")
            print(f"  {'':8}delay: {beside(delays_s[way], delays_s[bench.ways[0]])}")


async def fast(bench):
    """The same at 100 tokens a second, which may be more than one core can judge."""
    await paced(bench, FAST_TOKENS_PER_S)


async def flat_out(bench, writer):
    """The proxies take several turns, since the machine's speed drifts."""
    direct, haproxy, proxy = bench.ways
    chunks = Counter()
    with watching_memory(proxy, "under this load"):
        for way in (direct, *(haproxy, proxy) * FLAT_OUT_TURNS):
            summary, delays_s = await load(bench, way, FLAT_OUT_S, writer)
            chunks[way] += len(delays_s)
            print(f"  {way.name:8}{summary}")
        print(f"  {'':8}{chunks[proxy] / chunks[haproxy]:.0%} of HAProxy's rate, over all turns")


async def flat(bench):
    """200 streams flat out. Each writes when its last chunk has arrived, so none share a read."""
    await flat_out(bench, None)


async def flood(bench):
    """200 streams flat out, waiting for nothing. A proxy that lags reads many chunks at once."""
    await flat_out(bench, unpaced)


async def upload(bench):
    """1 GB in one request, to a route that only passes and to one that is judged."""
    block = bench.rng.randbytes(BLOCK_BYTES // 2).hex().encode()
    for path in ("/v1/files", CHAT):
        connection, answer, checksum = await Connection.open(bench.proxy.port), bytearray(), 0
        head = request_head(path, UPLOAD_BLOCKS * BLOCK_BYTES, "X-Checksum: 1")
        with watching_memory(bench.proxy, f"during the upload to {path}"):
            began, status = time.monotonic(), connection.send(head, answer.extend)
            for _ in range(UPLOAD_BLOCKS):
                assert not status.done(), f"the upload was cut short: {status.result()} {answer}"
                connection.transport.write(block)
                checksum = zlib.crc32(block, checksum)
                await asyncio.sleep(0)
                await connection.writable.wait()
            assert (await status, answer) == (200, b"%08x" % checksum), "the upload was changed"
            print(f"  {bench.proxy.name:8}intact after {time.monotonic() - began:.1f} s")
        connection.transport.close()


async def deaf_readers(bench):
    """Clients that ask for 40 MB each and read nothing. Returns when their server is held up."""
    long_frames = [frame(PROSE[at : at + 4000]) for at in range(0, len(PROSE) - 4000, 4000)]
    frames = long_frames * (10_000 // len(long_frames))
    streams = [TokenStream(frames, []) for _ in range(DEAF_READERS)]
    connections = [await Connection.open(bench.proxy.port) for _ in streams]
    for connection, stream in zip(connections, streams, strict=True):
        connection.transport.pause_reading()
        connection.send(bench.server.request_for(stream, "Tell a long story."))
    writing, spent_s = asyncio.create_task(unpaced(streams)), -1
    # The proxy goes on judging what the kernel's buffers hold, long after the last write.
    while -spent_s + (spent_s := cpu_s(bench.proxy.pid)) > 0.1:
        await asyncio.sleep(0.5)
    writing.cancel()
    written = sum(stream.written for stream in streams)
    print(f"  {'':8}the server was held up after {written / len(streams) / len(frames):.0%} of it")
    return connections


async def slow(bench):
    """1,000 clients that hang on: silent, slow with a head, slow with a body, or not reading."""
    beginnings = {
        "silent": b"",
        "slow head": f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Slow: ".encode(),
        "slow body": request_head(CHAT, BLOCK_BYTES) + b" " * (BLOCK_BYTES // 10),
    }
    with watching_memory(bench.proxy, "while they hang on"):
        kinds = {"not reading": await deaf_readers(bench)}
        for kind, data in beginnings.items():
            kinds[kind] = [await Connection.open(bench.proxy.port) for _ in range(SLOW_SENDERS)]
            for connection in kinds[kind]:
                if not connection.status.done():
                    connection.send(data)
        for _ in range(HANG_S):
            await asyncio.sleep(1)
            for connection in kinds["slow head"] + kinds["slow body"]:
                if not connection.status.done():
                    connection.transport.write(b"a")
        user = await Connection.open(bench.proxy.port)
        first_s = await bench.chat(bench.proxy, user, bench.stream(12, [], in_step=True))
        user.transport.close()
    print(f"  {'':8}a new client had its first token after {first_s * 1000:.1f} ms")
    for kind, connections in kinds.items():
        fates = Counter(
            each.status.result() or "closed" if each.status.done() else "still open"
            for each in connections
        )
        print(f"  {'':8}{kind}: {', '.join(f'{n} {fate}' for fate, n in fates.items())}")
        for connection in connections:
            connection.transport.abort()


PARTS = {part.__name__: part for part in (first, paced, fast, flat, flood, upload, slow)}


@contextmanager
def serving(name, port, core, *argv):
    """Its output is shown only if the run fails."""

    def listens():
        assert process.poll() is None, f"{name} has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = ["taskset", "-c", str(core), *map(str, argv)]
        process = subprocess.Popen(command, cwd=CHECKOUT, stdout=log, stderr=log)
        try:
            wait_for(listens, what=f"{name} to listen")
            yield Way(name, port, process.pid)
        except BaseException:
            log.seek(0)
            print(f"The log of {name}:\n{log.read()[-4000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.wait()


@asynccontextmanager
async def running(profile):
    haproxy = shutil.which("haproxy") or "/usr/sbin/haproxy"
    profiler = ["-c", PROFILER, "-o", profile.resolve()] if profile else []
    async with StandIn() as server:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            ours, theirs = folder / "config.yaml", folder / "haproxy.cfg"
            ports = {name: free_port() for name in ("daemon", "HAProxy", "probed")}
            target = {"url": f"http://127.0.0.1:{server.port}", "proxy": ports["probed"]}
            config = {"listen": ports["daemon"], "state_dir": "state", "targets": {"chat": target}}
            ours.write_text(json.dumps(config))
            theirs.write_text(HAPROXY.format(port=ports["HAProxy"], server=server.port))

            def start(name, core, *argv):
                return stack.enter_context(serving(name, ports[name], core, *argv))

            python, measured = sys.executable, MEASURED_CORE
            bench = Bench(
                server,
                start("daemon", OTHER_CORE, python, "-m", "probed", "run", "-c", ours),
                Way("direct", server.port),
                start("HAProxy", measured, haproxy, "-db", "-f", theirs),
                start("probed", measured, python, *profiler, "-m", "probed", "proxy", "-c", ours),
            )
            await until(lambda: server.probes, what="the first probe")
            await asyncio.sleep(1)
            assert (await bench.status())["state"] == "healthy"
            yield bench


async def measure(parts, profile):
    async with running(profile) as bench:
        print(", ".join(f"{way.name} idle: {memory_mb(way.pid):.1f} MB" for way in bench.ways[1:]))
        probes = bench.server.probes
        for name in parts:
            print(f"{name}: {PARTS[name].__doc__}")
            async with asyncio.timeout(PART_MAX_S):
                await PARTS[name](bench)
        await asyncio.sleep(1)  # for the proxy's last report
        traffic = (await bench.status())["traffic"]
        print(
            f"{bench.proxied:,} replies passed probed intact. The daemon counts {traffic['ok']:,}"
            f" as sound and {traffic['unavailable']:,} as not; the rest were only skimmed."
            f" It sent {bench.server.probes - probes} probes meanwhile."
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:8}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: each")
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help="run the proxy under cProfile, which slows it"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if MEASURED_CORE == OTHER_CORE:
        parser.error("needs two cores")
    sys.stdout.reconfigure(line_buffering=True)
    os.sched_setaffinity(0, {OTHER_CORE})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(measure(args.parts or PARTS, args.profile))
    if args.profile:
        pstats.Stats(str(args.profile)).sort_stats("tottime").print_stats(30)


if __name__ == "__main__":
    main()
