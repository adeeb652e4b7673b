"""One fault after another on real llama-server, under probed at default settings.

    sudo .venv/bin/python -m tests.bench.recurring [--faults N] [--apart SECONDS]

A user asks for three tokens once a second. Each time, the weights turn to NaN just after a probe,
so that the faults can be compared. A cure is the user's first good reply after a restart.
"""

import argparse
import time

from tests.bench.outage import CURE_WAIT_S
from tests.support.applications import QUESTION, plain_chat, user
from tests.support.box import Box
from tests.support.waiting import wait_for

MAX_TOKENS = 3


def break_and_wait(server, replies):
    starts = server.starts
    server.corrupt("nan")
    damaged = time.monotonic()

    def cured():
        good = (r.ended for r in replies() if r.kind == "good" and r.starts > starts)
        return min(good, default=None)

    cured_at = wait_for(cured, what="a cure", timeout=CURE_WAIT_S)
    kinds = [reply.kind for reply in replies() if damaged < reply.ended < cured_at]
    garbage, errors = kinds.count("garbage"), kinds.count("error")
    return f"cured in {cured_at - damaged:.1f} s, {garbage} garbage replies, {errors} errors"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=5)
    parser.add_argument("--apart", type=float, default=600, help="seconds, to within a probe")
    args = parser.parse_args()
    with Box() as box:
        server = box.llama()
        chat = plain_chat(server.url, MAX_TOKENS)
        healthy = {"".join(chat(QUESTION))}
        daemon = box.probed({"targets": {"chat": server.target()}})
        daemon.wait_state("chat", "healthy", verdict="ok")
        with user(server, chat, healthy) as replies:
            first = time.monotonic()
            for number in range(args.faults):
                time.sleep(max(first + number * args.apart - time.monotonic(), 0))
                daemon.wait_probes("chat", 1)
                at_s = time.monotonic() - first
                print(f"fault at {at_s:.0f} s: {break_and_wait(server, replies)}", flush=True)
        print(f"{server.starts - 1} restarts; warnings: {daemon.status('chat')['warnings']}")


if __name__ == "__main__":
    main()
