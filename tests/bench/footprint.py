"""What probed costs, beside Debian's blackbox_exporter. Needs two idle cores, and root for `idle`.

.venv/bin/python -m tests.bench.footprint [PART ...]
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from tests.bench.swarm import (
    MEASURED_CORE,
    chats,
    cpu_s,
    daemon,
    lateness,
    memory_mb,
    pinned,
    punctuality,
    swarm,
)
from tests.support.box import Box
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import wait_for

RATE = 100  # probes a second, for both programs


def servers(url, count, kind="t"):
    return [f"{url}/{kind}{n}" for n in range(count)]


def ms_per_probe(url, pid, run):
    probes, spent_s = chats(url), cpu_s(pid)
    run()
    return (cpu_s(pid) - spent_s) * 1000 / (chats(url) - probes)


def probed_ms(url, count=RATE, interval_s=1, **settings):
    """Over 30 s, after 15 s of warming up."""
    with daemon(servers(url, count), interval=interval_s, **settings) as probed:
        time.sleep(15)
        return ms_per_probe(url, probed.pid, lambda: time.sleep(30)), memory_mb(probed.pid)


def blackbox_ms(url, together):
    """It sends the very body that probed last sent, and checks the reply with a pattern."""
    request = {
        "method": "POST",
        "headers": {"Content-Type": "application/json"},
        "body": json.dumps(http(f"{url}/chats")[1]["last"]),
        "fail_if_body_not_matches_regexp": ["Hello"],
        "preferred_ip_protocol": "ip4",
    }
    port = free_port()
    scrape = f"http://127.0.0.1:{port}/probe?module=chat&target={url}/t0/v1/chat/completions"

    async def scrapes(seconds):
        async with aiohttp.ClientSession() as session:
            began = time.monotonic()
            for count in range(seconds * RATE):
                await asyncio.sleep(began + (count - count % together) / RATE - time.monotonic())
                async with session.get(scrape, headers={"Accept-Encoding": "identity"}) as reply:
                    assert "probe_success 1" in await reply.text()

    with tempfile.NamedTemporaryFile("w") as config:
        json.dump({"modules": {"chat": {"prober": "http", "http": request}}}, config)
        config.flush()
        flags = [f"--config.file={config.name}", f"--web.listen-address=127.0.0.1:{port}"]
        with pinned(MEASURED_CORE, "prometheus-blackbox-exporter", *flags) as exporter:
            wait_for(lambda: http(scrape)[0] == 200)
            asyncio.run(scrapes(3))
            return ms_per_probe(url, exporter.pid, lambda: asyncio.run(scrapes(30)))


def bare_ms(url):
    """aiohttp alone: the same two requests, five at a time, and nothing done with the replies."""
    with pinned(MEASURED_CORE, sys.executable, "-m", "tests.bench.bare", url, RATE) as bare:
        time.sleep(3)
        return ms_per_probe(url, bare.pid, lambda: time.sleep(30))


def cpu(url):
    """CPU per probe."""
    figures = {
        "probed, llama-server (a look, then the chat)": probed_ms(url)[0],
        "probed, the chat alone": probed_ms(url, server="openai", model="smollm2")[0],
        "aiohttp alone (a look, then the chat)": bare_ms(url),
    }
    # Prometheus spreads its scrapes evenly. At this rate probed begins five probes together.
    even, bunched = blackbox_ms(url, 1), blackbox_ms(url, 5)
    print(f"blackbox_exporter: {even:.2f} ms of CPU per probe; {bunched:.2f} ms in fives")
    for name, ours in figures.items():
        print(f"{name}: {ours:.2f} ms, {ours / even:.2f} and {ours / bunched:.2f} times as much")


def idle(url):
    """10 targets with a unit each, at default settings, under the shipped unit."""
    with Box() as box:
        targets = {}
        for n, server in enumerate(servers(url, 10)):
            box.add_unit(f"llm{n}.service", "[Service]\nExecStart=sleep infinity")
            targets[f"t{n}"] = {"url": server, "unit": f"llm{n}"}
        probed = box.probed({"targets": targets})
        probed.wait_state("t9", "healthy")
        pid, proc, seconds = probed.show("MainPID"), box.path("/proc"), 300
        spent_s = cpu_s(pid, proc)
        time.sleep(seconds)
        share = (cpu_s(pid, proc) - spent_s) / seconds
        print(f"10 targets: {memory_mb(pid, 'VmHWM', proc):.1f} MB at most, {share:.2%} of a core")


def crowd(url):
    """1,000 targets at 10 s, of which 100 hang, with /status and /metrics each polled every 2 s."""
    with daemon(servers(url, 900) + servers(url, 100, "hang"), interval=10, grace=0) as probed:
        began, spent_s = time.monotonic(), cpu_s(probed.pid)
        for second in range(150):
            assert http(probed.url + ("/status", "/metrics")[second % 2])[0] == 200
            time.sleep(max(began + second + 1 - time.monotonic(), 0))
        share = (cpu_s(probed.pid) - spent_s) / (time.monotonic() - began)
        print(
            f"1,000 targets: {memory_mb(probed.pid, 'VmHWM'):.1f} MB at most, {share:.0%} of a core"
        )
        print(punctuality(lateness(url, 10)))


def scale(url):
    """From 100 to 1,000 targets at 10 s, while they learn their baselines."""
    figures = {count: probed_ms(url, count, 10) for count in (100, 1000)}
    for count, (ms, mb) in figures.items():
        print(f"{count} targets: {ms * count / 100:.1f}% of a core, {mb:.1f} MB")
    print(f"10 times the targets take {10 * figures[1000][0] / figures[100][0]:.1f} times the CPU")


def start(url):
    """A whole `probed check`, beside importing aiohttp. Medians of 30 runs in turn."""
    commands = {
        "import aiohttp": [sys.executable, "-c", "import aiohttp"],
        "probed check URL": [Path(sys.executable).with_name("probed"), "check", f"{url}/t0"],
    }
    times = {name: [] for name in commands}
    for _ in range(30):
        for name, command in commands.items():
            began = time.perf_counter()
            argv = ["taskset", "-c", str(MEASURED_CORE), *command]
            subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - began)
    floor, ours = map(median, times.values())
    print(f"import aiohttp: {floor * 1000:.0f} ms")
    print(f"probed check URL: {ours * 1000:.0f} ms, {ours / floor:.2f} times as long")


def reports(url):
    """Reports of 2 kB from 8 clients for 20 s, beside 100 targets probed every second."""
    prose = (Path(__file__).parents[2] / "docs/detectors.md").read_text()
    bodies = [json.dumps({"text": prose[n : n + 2000]}).encode() for n in range(0, 2000, 20)]

    async def client(session, route, until):
        sent = 0
        while time.monotonic() < until:
            async with session.post(route, data=bodies[sent % len(bodies)]) as reply:
                refused = reply.status == 429
                assert refused or "outcome" in await reply.json()
            sent += not refused
            await asyncio.sleep(0.01 * refused)
        return sent

    async def flood(route, seconds):
        async with aiohttp.ClientSession() as session:
            until = time.monotonic() + seconds
            return sum(await asyncio.gather(*(client(session, route, until) for _ in range(8))))

    with daemon([*servers(url, RATE), f"{url}/app"], interval=1) as probed:
        time.sleep(3)
        count = asyncio.run(flood(f"{probed.url}/targets/app/replies", 20))
        print(f"{count / 20:,.0f} reports a second; {punctuality(lateness(url, 1))}")


def soak(url):
    """1,000,000 probes of 200 targets, as fast as they go."""
    with daemon(servers(url, 200), interval=0.2) as probed:
        for goal in range(100_000, 1_000_001, 100_000):
            while chats(url) < goal:
                time.sleep(1)
            files = len(list(Path(f"/proc/{probed.pid}/fd").iterdir()))
            stored = sum(file.stat().st_size for file in probed.state_dir.iterdir()) / 1e6
            rss = memory_mb(probed.pid)
            print(f"{goal:>9,} probes: {rss:.1f} MB, {files} descriptors, store {stored:.1f} MB")


PARTS = {part.__name__: part for part in (cpu, idle, crowd, scale, start, reports, soak)}

if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    for name in sys.argv[1:] or PARTS:
        with swarm() as swarm_url:
            PARTS[name](swarm_url)
