"""What users meet when a real server is damaged or killed, under a watcher at default settings.

    sudo .venv/bin/python -m tests.bench.outage [--server NAME] [--watcher NAME] [--fault NAME]
        [--user NAME] [--runs N]

The `plain` user sends one request a second, whether or not the last has been answered. The
`unstreamed` and `streaming` users have the openai package, or the ollama package on Ollama, and
also wait for each reply. Garbage is whatever differs from the healthy reply at temperature 0.

The damage comes at a random moment after the watcher has seen a good reply. The cure is the user's
first good reply after a restart. Monit runs a hello script at probed's default pace. The watcher
`proxy` is probed with `probed proxy`. Its damage comes within seconds of the first probe, which is
its worst moment: the next scheduled probe is furthest away.

The watchers `spare` and `haproxy` have a second, sound server: as the proxy's `fallback`, or as
HAProxy's `backup`. HAProxy restarts nothing, so probed runs beside it, with no proxy. With a second
server, the cure is the first good reply once probed calls the restarted server healthy.

The fault `kill` is `kill -9` of the unit's main process, in the middle of a reply. With --between,
the user holds back while the weights are damaged, so that no reply is half sound.

The `sampling` user streams at the server's default temperature. Its replies differ each time, so
garbage is any text that came between the damage and the restart, which only holds with no second
server. --verbose shows each reply.
"""

import argparse
import math
import threading
import time
from contextlib import nullcontext
from itertools import product
from random import Random
from statistics import median
from typing import NamedTuple

from probed.config import Target
from tests.support import monit
from tests.support.applications import QUESTION, healthy_replies, package_chat, plain_chat, user
from tests.support.behind_proxy import behind_proxy
from tests.support.box import Box, OllamaUnit
from tests.support.cut_streams import killer
from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import wait_for

DEFAULTS = Target(name="chat", url="http://llm.invalid")
FAULTS = ("nan", "zero", "loop", "salad", "invert", "kill")
SPREAD_S = 2 * DEFAULTS.interval  # of the moment of the damage
PROXY_SPREAD_S = 3
CURE_WAIT_S = 600
USUAL_REPLIES = 3  # before the damage, at least
AFTER_CURE_S = 2  # the way back from a spare may cost a wait too

# Checks as often as HAProxy does by default, and resends whatever it is able to.
HAPROXY = """
    global
        nbthread 1
    defaults
        mode http
        option http-no-delay
        timeout connect 5s
        timeout client 600s
        timeout server 600s
        retries 3
        retry-on all-retryable-errors
        option redispatch 1
    listen chat
        bind 127.0.0.1:{port}
        option httpchk GET {path}
        server main 127.0.0.1:{server} check
        server spare 127.0.0.1:{spare} check backup
"""


class Outage(NamedTuple):
    cure_s: float  # infinite if there was no cure
    garbage: float
    errors: float
    longest_wait_s: float  # from a request to the end of its reply
    usual_wait_s: float  # the median before the damage

    def __str__(self):
        cure = f"cured in {self.cure_s:.1f} s"
        if math.isinf(self.cure_s):
            cure = f"no cure in {CURE_WAIT_S} s"
        return (
            f"{cure}, {self.garbage:g} garbage replies, {self.errors:g} errors,"
            f" longest wait {self.longest_wait_s:.1f} s,"
            f" which is {self.longest_wait_s - self.usual_wait_s:.1f} s above the usual"
        )


def start_ollama(box, name="ollama"):
    server = box.ollama(name=name, load=False)
    server.load(keep_alive="5m")  # Ollama's default
    return server


def start_spare(server):
    """An equal server that has its model loaded and has answered the question before."""
    start = start_ollama if isinstance(server, OllamaUnit) else Box.llama
    spare = start(server.box, name="spare")
    "".join(package_chat(spare, spare.url, 1, stream=False)(QUESTION))
    return spare


def start_probed(server):
    daemon = server.box.probed({"targets": {"chat": server.target()}})
    daemon.wait_state("chat", "healthy", verdict="ok")
    return server.url, None


def start_proxy(server):
    daemon, urls = behind_proxy(server.box, chat=server.target())
    daemon.wait_state("chat", "healthy", verdict="ok")
    return urls["chat"], None


def start_proxy_with_spare(server):
    daemon, urls = behind_proxy(server.box, chat=server.target(fallback=start_spare(server).url))
    daemon.wait_state("chat", "healthy", verdict="ok")
    return urls["chat"], daemon


def start_haproxy(server):
    box, spare, port = server.box, start_spare(server), free_port()
    config = HAPROXY.format(port=port, path=server.ready_path, server=server.port, spare=spare.port)
    box.write("/etc/outage-haproxy.cfg", config)
    box.add_unit("balancer.service", "[Service]\nExecStart=haproxy -db -f /etc/outage-haproxy.cfg")
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: http(url + server.ready_path)[0] == 200, what="HAProxy")
    daemon = box.probed({"targets": {"chat": server.target()}})
    daemon.wait_state("chat", "healthy", verdict="ok")
    return url, daemon


def start_monit(server):
    monit.watch_hello(server, cycle_s=int(DEFAULTS.interval), timeout_s=int(DEFAULTS.timeout))
    wait_for(lambda: monit.hello_passed(server.box), what="Monit's first check", timeout=90)
    return server.url, None


SERVERS = {"llama-server": Box.llama, "ollama": start_ollama}
# Each gives the URL that users then ask, and the daemon if a good reply may be a second server's.
WATCHERS = {
    "probed": start_probed,
    "proxy": start_proxy,
    "monit": start_monit,
    "spare": start_proxy_with_spare,
    "haproxy": start_haproxy,
}
USERS = ("plain", "unstreamed", "streaming", "sampling")


def chat_of(user_name, server, url, max_tokens):
    if user_name == "plain":
        return plain_chat(url, max_tokens)
    stream, greedy = user_name != "unstreamed", user_name != "sampling"
    return package_chat(server, url, max_tokens, stream=stream, greedy=greedy)


class Gated:
    """A chat that shows when a request begins, and that can be held back between two."""

    def __init__(self, chat):
        self._chat, self.turn, self.began = chat, threading.Lock(), threading.Event()

    def __call__(self, question):
        self.began.set()
        yield from self._chat(question)


def cured_at(replies, back_at):
    cured = (r.ended for r in replies if r.kind == "good" and r.starts > 1 and r.ended > back_at)
    return min(cured, default=math.inf)


def damage(server, fault, chat, usual_s, *, between):
    if fault == "kill":
        kill = killer(server)
        chat.began.clear()
        chat.began.wait()
        time.sleep(usual_s / 2)
        kill()
    else:
        with chat.turn if between else nullcontext():
            server.corrupt(fault)


def wait_for_cure(server, daemon, replies, deadline):
    back_at = math.inf if daemon else 0
    while math.isinf(cured_at(replies(), back_at)) and time.monotonic() < deadline:
        time.sleep(0.2)
        if math.isinf(back_at) and server.starts > 1:
            back_at = time.monotonic() if daemon.status("chat")["state"] == "healthy" else math.inf
    time.sleep(AFTER_CURE_S if daemon else 0)
    return cured_at(replies(), back_at)


def measure(server_name, watcher, fault, user_name, delay_s, args):
    with Box() as box:
        server, healthy = SERVERS[server_name](box), None
        if user_name != "sampling":
            healthy = healthy_replies(chat_of(user_name, server, server.url, args.max_tokens))
        url, daemon = WATCHERS[watcher](server)
        chat = Gated(chat_of(user_name, server, url, args.max_tokens))
        turn = chat.turn if args.between else None
        with user(server, chat, healthy, waits=user_name != "plain", turn=turn) as replies:
            time.sleep(delay_s)
            wait_for(lambda: len(replies()) >= USUAL_REPLIES, what="the first replies")
            assert server.starts == 1, f"{watcher} restarted a healthy server"
            assert all(reply.kind == "good" for reply in replies()), "the healthy server failed"
            usual_s = median(reply.ended - reply.sent for reply in replies())
            damage(server, fault, chat, usual_s, between=args.between)
            damaged = time.monotonic()
            cured = wait_for_cure(server, daemon, replies, damaged + CURE_WAIT_S)
        if args.verbose:
            print(box.log(40))
            for reply in replies():
                span = f"{reply.sent - damaged:6.1f} to {reply.ended - damaged:5.1f} s"
                print(f"{span} {reply.kind:7} {reply.text!r} {reply.error}")
    met = [reply for reply in replies() if daemon or reply.sent < cured]
    kinds = [reply.kind for reply in met]
    if healthy is None:
        began_damaged = (r.sent > damaged and r.text and r.starts_at_text == 1 for r in met)
        kinds = ["garbage" if bad else kind for bad, kind in zip(began_damaged, kinds, strict=True)]
    longest_s = max(reply.ended - reply.sent for reply in met)
    return Outage(cured - damaged, kinds.count("garbage"), kinds.count("error"), longest_s, usual_s)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", action="append", choices=SERVERS, help="default: each")
    parser.add_argument(
        "--watcher", action="append", choices=WATCHERS, help="default: the first three"
    )
    parser.add_argument("--fault", action="append", choices=FAULTS, help="default: nan")
    parser.add_argument("--user", action="append", choices=USERS, help="default: plain")
    parser.add_argument("--runs", type=int, default=5, help="of each combination")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the damage")
    parser.add_argument("--delay", type=float, help="seconds to the damage, under every watcher")
    parser.add_argument("--between", action="store_true", help="damage between two replies")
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
        args.watcher or list(WATCHERS)[:3],
    ):
        outages, label = [], f"{server:12} {fault:6} {user_name:10} {watcher:7}"
        spread_s = PROXY_SPREAD_S if watcher in {"proxy", "spare"} else SPREAD_S
        for moment in moments:
            delay_s = moment * spread_s if args.delay is None else args.delay
            outages.append(measure(server, watcher, fault, user_name, delay_s, args))
            print(f"{label} damage after {delay_s:4.1f} s: {outages[-1]}", flush=True)
        medians = Outage(*map(median, zip(*outages, strict=True)))
        print(f"{label} median of {args.runs}: {medians}", flush=True)


if __name__ == "__main__":
    main()
