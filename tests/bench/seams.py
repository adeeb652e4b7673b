"""What a streaming user gets when a real server behind the proxy is killed in mid-reply.

    sudo .venv/bin/python -m tests.bench.seams [--victim NAME] [--kills N] [--restarter NAME]

Each stream is cut by `kill -9` after a random number of tokens. The APIs take turns. A reply is
whole if its text, its one id, its finish reason and its usage are those of the uncut reply at
temperature 0. The next stream begins once probed says that the server is healthy.

The unit has `Restart=always`, as Ollama's own has, and probed has its default settings. With
`--restarter probed` it has no `Restart=`, and probed has no cooldown and a budget for every kill.
"""

import argparse
import sys
import time
from collections import Counter
from itertools import cycle
from random import Random
from statistics import median

from tests.support.behind_proxy import behind_proxy
from tests.support.box import Box
from tests.support.cut_streams import MAX_TOKENS, OLLAMA_APIS, OPENAI_APIS, killer, read_stream

VICTIMS = ("llama-server", "ollama-runner", "ollama-serve")
RESTARTS_ITSELF = "Restart=always\nRestartSec=3"
LAST_CUT = MAX_TOKENS - 10  # the server goes on while the signal is on its way


def outcome(streamed, uncut):
    if not uncut.text.startswith(streamed.text) or not (
        streamed.error or streamed.text == uncut.text
    ):
        return "wrong text"
    return "error" if streamed.error else "whole" if streamed == uncut else "wrong id or usage"


def measure(box, victim, args):
    by_systemd = args.restarter == "systemd"
    service = RESTARTS_ITSELF if by_systemd else ""
    if victim == "llama-server":
        server, apis = box.llama(service=service), OPENAI_APIS
    else:
        server, apis = box.ollama(service=service), OPENAI_APIS + OLLAMA_APIS
    uncut = {api: read_stream(server, server.url, api) for api in apis}
    assert not any(each.error for each in uncut.values()), uncut
    settings = {} if by_systemd else {"cooldown": 0, "max_restarts": args.kills}
    daemon, urls = behind_proxy(box, chat=server.target(**settings))
    rng, outcomes, pauses_s = Random(args.seed), Counter(), []
    for number, api in zip(range(args.kills), cycle(apis)):
        if daemon.status("chat").get("state") == "asleep":  # until its next look, in `interval`
            daemon.post("/targets/chat/probe")
        daemon.wait_state("chat", "healthy")
        cut, after = killer(server, runner=victim == "ollama-runner"), rng.randint(1, LAST_CUT)
        # The proxy refuses a request that has met two crashes, so each has a seed of its own.
        streamed = read_stream(server, urls["chat"], api, seed=number, cut=cut, cut_after=after)
        kind = outcome(streamed, uncut[api])
        outcomes[kind] += 1
        pauses_s.append(streamed.pause_s)
        seam = f"{streamed.before_pause[-20:]}|{streamed.text[len(streamed.before_pause) :][:20]}"
        print(f"  {api:19}{kind:6} after {streamed.pause_s:4.1f} s at {seam!r}")
        if kind != "whole":
            print(f"    {streamed}, but uncut {uncut[api]}")
    time.sleep(1)  # for the proxy's last report
    status = daemon.status("chat")
    print(
        f"{victim}: {', '.join(f'{n} {kind}' for kind, n in outcomes.items())};"
        f" a pause of {median(pauses_s):.1f} s ({min(pauses_s):.1f} to {max(pauses_s):.1f});"
        f" continued {status['proxy']['continued']}, restarted {status['restarts']} times"
    )
    if args.verbose:
        print(box.log())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--victim", action="append", choices=VICTIMS, help="default: each")
    parser.add_argument("--kills", type=int, default=20, help="of each victim")
    parser.add_argument("--restarter", choices=("systemd", "probed"), default="systemd")
    parser.add_argument("--seed", type=int, default=0, help="for the places of the cuts")
    parser.add_argument("--verbose", action="store_true", help="show the journal")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    for victim in args.victim or VICTIMS:
        with Box() as box:
            measure(box, victim, args)


if __name__ == "__main__":
    main()
