"""What users meet when a real server's weights are damaged, under a watcher at default settings.

    sudo .venv/bin/python -m tests.bench.outage [--server NAME] [--watcher NAME] [--fault NAME]
        [--user NAME] [--runs N]

The `plain` user sends one request a second, whether or not the last has been answered. The
`unstreamed` and `streaming` users have the openai package, or the ollama package on Ollama, and
also wait for each reply. Garbage is whatever differs from the healthy reply at temperature 0.

The damage comes at a random moment after the watcher has seen a good reply. The cure is the user's
first good reply after a restart. Monit runs a hello script at probed's default pace. The watcher
`proxy` is probed with `probed proxy`. Its damage comes within seconds of the first probe, which is
its worst moment: the next scheduled probe is furthest away.
"""

import argparse
import math
import time
from itertools import product
from random import Random
from statistics import median
from typing import NamedTuple

from probed.config import Target
from tests.support import monit
from tests.support.applications import healthy_replies, package_chat, plain_chat, user
from tests.support.behind_proxy import behind_proxy
from tests.support.box import Box
from tests.support.waiting import wait_for

DEFAULTS = Target(name="chat", url="http://llm.invalid")
FAULTS = ("nan", "zero", "loop", "salad", "invert")
SPREAD_S = 2 * DEFAULTS.interval  # of the moment of the damage
PROXY_SPREAD_S = 3
CURE_WAIT_S = 600


class Outage(NamedTuple):
    cure_s: float  # infinite if there was no cure
    garbage: float
    errors: float
    longest_wait_s: float  # from a request to the end of its reply

    def __str__(self):
        cure = f"cured in {self.cure_s:.1f} s"
        if math.isinf(self.cure_s):
            cure = f"no cure in {CURE_WAIT_S} s"
        return (
            f"{cure}, {self.garbage:g} garbage replies, {self.errors:g} errors,"
            f" longest wait {self.longest_wait_s:.1f} s"
        )


def start_ollama(box):
    server = box.ollama(load=False)
    server.load(keep_alive="5m")  # Ollama's default
    return server


def start_probed(server):
    daemon = server.box.probed({"targets": {"chat": server.target()}})
    daemon.wait_state("chat", "healthy", verdict="ok")
    return server.url


def start_proxy(server):
    daemon, urls = behind_proxy(server.box, chat=server.target())
    daemon.wait_state("chat", "healthy", verdict="ok")
    return urls["chat"]


def start_monit(server):
    monit.watch_hello(server, cycle_s=int(DEFAULTS.interval), timeout_s=int(DEFAULTS.timeout))
    wait_for(lambda: monit.hello_passed(server.box), what="Monit's first check", timeout=90)
    return server.url


SERVERS = {"llama-server": Box.llama, "ollama": start_ollama}
# Each gives the URL that users then ask.
WATCHERS = {"probed": start_probed, "proxy": start_proxy, "monit": start_monit}
USERS = ("plain", "unstreamed", "streaming")


def chat_of(user_name, server, url, max_tokens):
    if user_name == "plain":
        return plain_chat(url, max_tokens)
    return package_chat(server, url, max_tokens, stream=user_name == "streaming")


def cured_at(replies):
    return min((r.ended for r in replies if r.kind == "good" and r.starts > 1), default=math.inf)


def measure(server_name, watcher, fault, user_name, delay_s, args):
    with Box() as box:
        server = SERVERS[server_name](box)
        healthy = healthy_replies(chat_of(user_name, server, server.url, args.max_tokens))
        chat = chat_of(user_name, server, WATCHERS[watcher](server), args.max_tokens)
        with user(server, chat, healthy, waits=user_name != "plain") as replies:
            time.sleep(delay_s)
            assert server.starts == 1, f"{watcher} restarted a healthy server"
            assert all(reply.kind == "good" for reply in replies()), "the healthy server failed"
            server.corrupt(fault)
            damaged = time.monotonic()
            while math.isinf(cured_at(replies())) and time.monotonic() < damaged + CURE_WAIT_S:
                time.sleep(0.2)
        if args.verbose:
            print(box.log(40))
            for reply in replies():
                span = f"{reply.sent - damaged:6.1f} to {reply.ended - damaged:5.1f} s"
                print(f"{span} {reply.kind:7} {reply.text!r} {reply.error}")
    cured = cured_at(replies())
    met = [reply for reply in replies() if reply.sent < cured]
    kinds = [reply.kind for reply in met]
    longest_s = max(reply.ended - reply.sent for reply in met)
    return Outage(cured - damaged, kinds.count("garbage"), kinds.count("error"), longest_s)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", action="append", choices=SERVERS, help="default: each")
    parser.add_argument("--watcher", action="append", choices=WATCHERS, help="default: each")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="default: nan")
    parser.add_argument("--user", action="append", choices=USERS, help="default: plain")
    parser.add_argument("--runs", type=int, default=5, help="of each combination")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the damage")
    parser.add_argument("--delay", type=float, help="seconds to the damage, under every watcher")
    parser.add_argument("--max-tokens", type=int, default=16, help="of the user's requests")
    parser.add_argument("--verbose", action="store_true", help="show the journal and each reply")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    rng = Random(args.seed)
    moments = [rng.random() for _ in range(args.runs)]  # the same for every watcher
    for server, fault, user_name, watcher in product(
        args.server or SERVERS,
        args.fault or ["nan"],
        args.user or ["plain"],
        args.watcher or WATCHERS,
    ):
        outages, label = [], f"{server:12} {fault:6} {user_name:10} {watcher:6}"
        spread_s = PROXY_SPREAD_S if watcher == "proxy" else SPREAD_S
        for moment in moments:
            delay_s = moment * spread_s if args.delay is None else args.delay
            outages.append(measure(server, watcher, fault, user_name, delay_s, args))
            print(f"{label} damage after {delay_s:4.1f} s: {outages[-1]}", flush=True)
        medians = Outage(*map(median, zip(*outages, strict=True)))
        print(f"{label} median of {args.runs}: {medians}", flush=True)


if __name__ == "__main__":
    main()
