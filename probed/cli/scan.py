"""`probed scan`: judge saved replies."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from typing import BinaryIO

import click

from probed.cli.errors import USAGE_ERROR, Problem
from probed.cli.saved import Saved, read_saved
from probed.detect import Judgement, judge_probe, judge_text
from probed.text import clip, printable, quote

DEGENERATE_EXIT = 2


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@click.option("--probe", is_flag=True, help="The replies answer the hello prompt: judge closely.")
@click.option(
    "--profile",
    type=click.Choice(["prose", "code"]),
    default="prose",
    help="Code may repeat more.  [default: prose]",
)
@click.option("--strict", is_flag=True, help="Any run of four of one character is degenerate.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["auto", "text", "jsonl"]),
    default="auto",
    help="One reply, or one JSON object a line.  [default: auto]",
)
@click.option("--encoding", help="For a file that is not UTF-8, UTF-16 or UTF-32.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each reply.")
def scan(
    file: BinaryIO,
    probe: bool,
    profile: str,
    strict: bool,
    form: str,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Judge saved replies, from FILE or standard input.

    FILE is one reply as text, or JSON Lines with "text" and, optionally, "reasoning",
    "finish_reason" and "id". Exit 0 if all are sound, 2 if any is degenerate, 3 on bad input.
    """
    name = str(getattr(file, "name", "<stdin>"))
    if form == "auto" and name.lower().endswith((".jsonl", ".ndjson")):
        form = "jsonl"
    counts: Counter[str] = Counter()
    for saved in read_saved(file, printable(name), encoding, form):
        if saved.error:
            counts["unreadable"] += 1
            where = ", ".join(filter(None, (name, saved.place)))
            click.echo(printable(f"{where}: {saved.error}"), err=True)
            continue
        judgement = _judge(saved, probe=probe, profile=profile, strict=strict)
        counts["degenerate" if judgement.degenerate else "ok"] += 1
        if as_json:
            click.echo(_json(saved, judgement))
        elif judgement.degenerate:
            click.echo(_sentence(saved, judgement))
    if not counts:
        raise Problem(f"{printable(name)} holds no replies")
    if not as_json:
        shown = ("ok", "degenerate", "unreadable") if counts["unreadable"] else ("ok", "degenerate")
        click.echo(", ".join(f"{counts[kind]} {kind}" for kind in shown))
    if counts["unreadable"] or counts["degenerate"]:
        sys.exit(USAGE_ERROR if counts["unreadable"] else DEGENERATE_EXIT)


def _judge(saved: Saved, *, probe: bool, profile: str, strict: bool) -> Judgement:
    finish_reason = saved.finish_reason
    if probe:
        return judge_probe(
            saved.text, reasoning=saved.reasoning, finish_reason=finish_reason, strict=strict
        )
    text = f"<think>{saved.reasoning}</think>{saved.text}" if saved.reasoning else saved.text
    return judge_text(text, finish_reason=finish_reason, profile=profile, strict=strict)


def _sentence(saved: Saved, judgement: Judgement) -> str:
    place = f"{saved.place} ({clip(saved.id, 40)})" if saved.id else saved.place
    finding = next(finding for finding in judgement.findings if finding.cause)
    parts = (place, finding.cause, str(finding), quote(saved.text or saved.reasoning, 60))
    return printable(": ".join(filter(None, parts)))


def _json(saved: Saved, judgement: Judgement) -> str:
    return json.dumps(
        {
            "place": saved.place or None,
            "id": saved.id,
            "verdict": "degenerate" if judgement.degenerate else "ok",
            "cause": judgement.cause,
            "findings": [asdict(finding) for finding in judgement.findings],
        }
    )
