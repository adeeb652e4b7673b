"""Accuracy of each rule beside the published ones: python -m tests.bench.accuracy [--misses]"""

import argparse
import json
from pathlib import Path

from probed.detect import (
    LoopWatcher,
    detect_repeat_token,
    judge_text,
    longest_repeat_run,
    repetition_ratio,
)
from tests.corpus import rows as corpus

SETS = ("real", "written", "heldout-real", "heldout-written")
CHATS = ("chats", "heldout-chats")
PUBLISHED = {
    "`repetition_ratio` > 0.5": lambda text: repetition_ratio(text) > 0.5,
    "`longest_repeat_run` >= 4": lambda text: longest_repeat_run(text) >= 4,
    "`detect_repeat_token`": lambda text: (
        detect_repeat_token(text) or detect_repeat_token(text, cut_from_end=50)
    ),
}


def fired(row):
    """The names of the table's lines that flag this reply."""
    published = {name for name, rule in PUBLISHED.items() if rule(row["text"])}
    own = {f"`{finding.rule}`" for finding in corpus.judge(row).findings if finding.cause}
    return {
        *published,
        *own,
        *(["**Any published rule**"] if published else []),
        *(["**`judge_probe`**"] if own else []),
    }


def share(hits):
    return f"{sum(hits) / max(len(hits), 1):.1%} ({sum(hits)} of {len(hits)})"


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def print_rules(sets):
    flags = {
        (name, label): [fired(row) for row in corpus.labelled(rows, label)]
        for name, rows in sets.items()
        for label in ("degenerate", "ok")
    }
    first, last = [*PUBLISHED, "**Any published rule**"], ["**`judge_probe`**"]
    own = {rule for column in flags.values() for rules in column for rule in rules}
    print("Degenerate replies flagged, and after the slash false alarms, from text alone.\n")
    sizes = (f"{n} ({len(flags[n, 'degenerate'])} / {len(flags[n, 'ok'])})" for n in sets)
    print_row("Rule", *sizes)
    print_row(*["---"] * (len(sets) + 1))
    for rule in [*first, *sorted(own - {*first, *last}), *last]:
        cells = []
        for name in sets:
            hits = [rule in rules for rules in flags[name, "degenerate"]]
            alarms = sum(rule in rules for rules in flags[name, "ok"])
            cells.append(f"{sum(hits) / len(hits):.1%} / {alarms}")
        print_row(rule, *cells)


def print_with_baseline(rows):
    baselines = corpus.baselines(rows)
    print("\nWith logprobs and a baseline, on the real replies that were asked as a probe is.\n")
    print_row("Label", "Noticed")
    print_row("---", "---")
    for label in ("degenerate", "drift", "unaffected"):
        asked = corpus.labelled(corpus.comparable(rows), label)
        print_row(f"`{label}`", share([corpus.noticed(row, baselines) for row in asked]))


def print_doubt():
    print("\nReplies that the proxy doubts, and in brackets those with a sure cause.\n")
    print_row("Fault", *CHATS)
    print_row(*["---"] * (len(CHATS) + 1))
    sets = [corpus.load(name) for name in CHATS]
    for fault in ("nan", "zero", "loop", "salad", "invert", "none"):
        cells = (doubted([row for row in rows if row["fault"] == fault]) for rows in sets)
        print_row(f"`{fault}`", *cells)


def print_false_doubts(path):
    rows = corpus.labelled(map(json.loads, path.read_bytes().splitlines()), "ok")
    print(f"\nHealthy replies in {path.name} that the proxy doubts.\n")
    print("Whole:", doubted(rows))
    print("Streamed:", doubted([row | {"stream": True} for row in rows]))


def print_replies(path, *, misses):
    """Replies to any prompt, for `judge_text`."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    judges = {
        "Any published rule": lambda row: any(rule(row["text"]) for rule in PUBLISHED.values()),
        "`LoopWatcher`": lambda row: LoopWatcher().feed(row["text"]) is not None,
        "`judge_text`": is_garbage,
    }
    print(f"\nReplies in {path.name}.\n")
    print_row("Judge", "Garbage flagged", "False alarms")
    print_row("---", "---", "---")
    groups = [corpus.labelled(rows, label) for label in ("degenerate", "ok")]
    for name, judge in judges.items():
        print_row(name, *(share(list(map(judge, group))) for group in groups))
    for row in rows if misses else ():
        if row["label"] == ("ok" if is_garbage(row) else "degenerate"):
            print(row.get("id", ""), row["label"], repr(row["text"][-100:]))


def is_garbage(row):
    return judge_text(row["text"], finish_reason=row.get("finish_reason")).degenerate


def doubted(rows):
    watches = list(map(corpus.watched, rows))
    sure = sum(watch.cause is not None for watch in watches)
    return f"{sum(bool(watch.suspicion) for watch in watches)} of {len(watches)} ({sure})"


def print_misses(sets):
    print()
    for name, rows in sets.items():
        for row in rows:
            if row["label"] == ("ok" if corpus.judge(row).degenerate else "degenerate"):
                print(name, row["id"], row["label"], repr(row["text"][:100]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--misses", action="store_true", help="list the misjudged replies")
    parser.add_argument(
        "--healthy", type=Path, metavar="FILE", help='JSON Lines with `text` and `"label": "ok"`'
    )
    parser.add_argument(
        "--replies",
        type=Path,
        metavar="FILE",
        help="score judge_text on JSON Lines with `text` and a `label` of ok or degenerate",
    )
    arguments = parser.parse_args()
    sets = {name: corpus.load(name) for name in SETS}
    print_rules(sets)
    print_with_baseline(sets["real"])
    print_doubt()
    if arguments.healthy:
        print_false_doubts(arguments.healthy)
    if arguments.replies:
        print_replies(arguments.replies, misses=arguments.misses)
    if arguments.misses:
        print_misses(sets)


if __name__ == "__main__":
    main()
