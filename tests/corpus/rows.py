"""The corpus, as the accuracy benchmark and the tests read it."""

import json
import math
from pathlib import Path

from probed.config import Target
from probed.detect import Token, judge_probe, logprob_distance
from probed.proxy.watch import ReplyWatch

DRIFT_THRESHOLD = 0.5


def load(name):
    with (Path(__file__).parent / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def labelled(rows, label):
    return [row for row in rows if row["label"] == label]


def judge(row, **options):
    """From the text alone, as for a server that gives no logprobs."""
    return judge_probe(
        row["text"],
        reasoning=row.get("reasoning") or "",
        finish_reason=row.get("finish_reason"),
        **options,
    )


def watched(row):
    """As the proxy reads the row, sent in OpenAI's shape. A stream has 4 characters a chunk."""
    text, streamed = row["text"], row.get("stream", False)
    end = {"finish_reason": row.get("finish_reason", "stop")}
    if streamed:
        choices = [{"delta": {"content": text[at : at + 4]}} for at in range(0, len(text), 4)]
        frames = [{"choices": [choice]} for choice in (*choices, {"delta": {}, **end})]
        frames += [{"error": row["error"]}] if row.get("error") else []
        lines = [*map(json.dumps, frames), *(["[DONE]"] if end["finish_reason"] else [])]
        body = "".join(f"data: {line}\n\n" for line in lines)
    else:
        body = json.dumps({"choices": [{"message": {"content": text}, **end}]})
    watch = ReplyWatch(Target(name="corpus", url=""), streamed=streamed)
    watch.feed(body.encode())
    watch.finish()
    return watch


def tokens(row):
    pairs = zip(row["tokens"], row["logprobs"], strict=True)
    return [Token(text, _number(logprob)) for text, logprob in pairs]


def comparable(rows):
    """The rows that were asked as the probe asks: at temperature 0, with no system prompt."""
    return [row for row in rows if row["temperature"] == 0 and row["system"] is None]


def baselines(rows):
    return {_setup(row): _top(row) for row in labelled(comparable(rows), "ok")}


def noticed(row, baseline_tops):
    """Degenerate by text or logprobs, or too far from its model's baseline."""
    distance = logprob_distance(baseline_tops[_setup(row)], _top(row))
    return distance > DRIFT_THRESHOLD or judge(row, tokens=tokens(row)).degenerate


def _setup(row):
    return row["server"], row["model"]


def _top(row):
    return [(text, _number(logprob)) for text, logprob in row["first_top_logprobs"] or ()]


def _number(logprob):
    return math.nan if logprob is None else logprob
