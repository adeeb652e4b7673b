"""What users meet when a real server's weights turn to NaN, under a watcher at default settings.

    sudo .venv/bin/python -m tests.bench.outage [--server NAME] [--watcher NAME] [--runs N]

A user sends one request a second, whether or not the last has been answered. The damage comes at
a random moment after the watcher has seen a good reply. The cure is the user's first good reply
after a restart. Monit runs a hello script at probed's default pace.
"""

import argparse
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from random import Random
from statistics import median
from typing import NamedTuple

from probed.config import Target
from tests.support import monit
from tests.support.box import Box
from tests.support.rig import MODEL, http
from tests.support.waiting import wait_for

DEFAULTS = Target(name="chat", url="http://llm.invalid")
# Replies are judged by their answer, so that no watcher's own detector is the referee.
QUESTION, ANSWER = "What is the capital of France?", "Paris"
USER_TIMEOUT_S = 30
SPREAD_S = 2 * DEFAULTS.interval  # of the moment of the damage
CURE_WAIT_S = 600


class Reply(NamedTuple):
    kind: str  # good, garbage or error
    sent: float
    ended: float
    starts: int  # of the server, when the reply ended


class Outage(NamedTuple):
    cure_s: float  # infinite if there was no cure
    garbage: float
    errors: float

    def __str__(self):
        cure = f"cured in {self.cure_s:.1f} s"
        if math.isinf(self.cure_s):
            cure = f"no cure in {CURE_WAIT_S} s"
        return f"{cure}, {self.garbage:g} garbage replies, {self.errors:g} errors"


def start_ollama(box):
    server = box.ollama(load=False)
    server.load(keep_alive="5m")  # Ollama's default
    return server


def start_probed(server):
    daemon = server.box.probed({"targets": {"chat": server.target()}})
    daemon.wait_state("chat", "healthy", verdict="ok")


def start_monit(server):
    monit.watch_hello(server, cycle_s=int(DEFAULTS.interval), timeout_s=int(DEFAULTS.timeout))
    wait_for(lambda: monit.hello_passed(server.box), what="Monit's first check", timeout=90)


SERVERS = {"llama-server": Box.llama, "ollama": start_ollama}
WATCHERS = {"probed": start_probed, "monit": start_monit}


def ask(server, max_tokens):
    request = {
        "model": MODEL,
        "messages": [{"role": "user", "content": QUESTION}],
        "temperature": 0,
        "max_tokens": max_tokens,
    }
    sent = time.monotonic()
    status, body = http(f"{server.url}/v1/chat/completions", request, timeout=USER_TIMEOUT_S)
    kind = "error"
    if status == 200 and isinstance(body, dict) and body.get("choices"):
        kind = "good" if ANSWER in (body["choices"][0]["message"]["content"] or "") else "garbage"
    return Reply(kind, sent, time.monotonic(), server.starts)


@contextmanager
def user(server, max_tokens):
    """Yields a function that gives the replies so far. At the end it waits for the rest."""
    requests, done = [], threading.Event()

    def send():
        began = time.monotonic()
        while not done.wait(began + len(requests) - time.monotonic()):
            requests.append(pool.submit(ask, server, max_tokens))

    with ThreadPoolExecutor(2 * USER_TIMEOUT_S) as pool:
        sender = pool.submit(send)
        try:
            yield lambda: [request.result() for request in requests[:] if request.done()]
        finally:
            done.set()
            sender.result()


def cured_at(replies):
    return min((r.ended for r in replies if r.kind == "good" and r.starts > 1), default=math.inf)


def measure(server_name, watcher, delay_s, max_tokens):
    with Box() as box:
        server = SERVERS[server_name](box)
        assert ask(server, max_tokens).kind == "good", "the healthy model does not know the answer"
        WATCHERS[watcher](server)
        with user(server, max_tokens) as replies:
            time.sleep(delay_s)
            assert server.starts == 1, f"{watcher} restarted a healthy server"
            assert all(reply.kind == "good" for reply in replies()), "the healthy server failed"
            server.corrupt("nan")
            damaged = time.monotonic()
            while math.isinf(cured_at(replies())) and time.monotonic() < damaged + CURE_WAIT_S:
                time.sleep(0.2)
    cured = cured_at(replies())
    kinds = [reply.kind for reply in replies() if reply.sent < cured]
    return Outage(cured - damaged, kinds.count("garbage"), kinds.count("error"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", action="append", choices=SERVERS, help="default: each")
    parser.add_argument("--watcher", action="append", choices=WATCHERS, help="default: each")
    parser.add_argument("--runs", type=int, default=5, help="of each server under each watcher")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the damage")
    parser.add_argument("--max-tokens", type=int, default=16, help="of the user's requests")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    rng = Random(args.seed)
    delays_s = [rng.uniform(0, SPREAD_S) for _ in range(args.runs)]  # the same for every watcher
    for server, watcher in product(args.server or SERVERS, args.watcher or WATCHERS):
        outages, label = [], f"{server:12} {watcher:6}"
        for delay_s in delays_s:
            outages.append(measure(server, watcher, delay_s, args.max_tokens))
            print(f"{label} damage after {delay_s:4.1f} s: {outages[-1]}", flush=True)
        medians = Outage(*map(median, zip(*outages, strict=True)))
        print(f"{label} median of {args.runs}: {medians}", flush=True)


if __name__ == "__main__":
    main()
