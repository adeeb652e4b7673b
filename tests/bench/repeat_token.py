"""The detectors' speed: python -m tests.bench.repeat_token"""

import sys
import time
import timeit
from pydoc_data.topics import topics

from probed.detect import LoopWatcher, detect_repeat_token, judge_probe, judge_text
from tests.unit.detect.direct import direct_repeat_token

CHARS = 2000
SPEEDUP_MIN = 10
MANUAL = topics["specialnames"]
HEALTHY = [MANUAL[start : start + CHARS] for start in range(0, 20 * CHARS, CHARS)]


def microseconds(function, texts):
    """The mean over the texts, in the best of several rounds."""
    timer = timeit.Timer(lambda: [function(text) for text in texts], timer=time.process_time)
    rounds = timer.repeat(number=5, repeat=20)
    return min(rounds) / 5 / len(texts) * 1e6


def watch(text):
    watcher = LoopWatcher()
    for start in range(0, len(text), 4):
        watcher.feed(text[start : start + 4])


def main():
    direct = microseconds(direct_repeat_token, HEALTHY)
    fast = microseconds(detect_repeat_token, HEALTHY)
    sentence = "Hello, welcome to our chat about the world of technology."
    print(f"On {len(HEALTHY)} passages of {CHARS} characters from Python's manual:")
    print(f"  detect_repeat_token, read directly  {direct:7.1f} µs")
    print(f"  detect_repeat_token                 {fast:7.1f} µs, {direct / fast:.0f} times faster")
    print(f"  judge_text                          {microseconds(judge_text, HEALTHY):7.1f} µs")
    print(f"  LoopWatcher, 4 characters a chunk   {microseconds(watch, HEALTHY):7.1f} µs")
    for reply in ("Hello!", sentence):
        print(f"judge_probe({reply!r}) {microseconds(judge_probe, [reply] * 20):.1f} µs")
    print("judge_text on the worst inputs known, per character, at 10 and 100 thousand:")
    units = ("[PAD1", "<", "\n", "```\n", "</think>", "a,b", "ab" * 400 + "c", "1. a\n", "道。")
    for unit in units:
        texts = [f"Go {unit * (size // len(unit))} x{'!' * 17}" for size in (10_000, 100_000)]
        costs = [min(timeit.repeat(lambda t=t: judge_text(t), number=1)) / len(t) for t in texts]
        print(f"  {unit[:10]!r:14} {costs[0] * 1e6:5.2f} µs  {costs[1] * 1e6:5.2f} µs")
    if direct / fast < SPEEDUP_MIN:
        sys.exit(f"detect_repeat_token should be {SPEEDUP_MIN} times faster")


if __name__ == "__main__":
    main()
