"""`probed scan`: judge saved replies."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from typing import BinaryIO

import click

from probed.cli.errors import USAGE_ERROR, Problem
from probed.cli.saved import read_saved
from probed.cli.saved_records import AS_TEXT, Saved
from probed.detect import Judgement, judge_probe, judge_text
from probed.model.causes import Cause
from probed.text import clip, printable, quote

DEGENERATE_EXIT = 2
REPEATS_SHOWN = 5  # of one error in a row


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
    type=click.Choice(["auto", "text", "json", "jsonl", "csv"]),
    default="auto",
    help="With text, the whole file is one reply.  [default: auto]",
)
@click.option("--field", help="The key or column that holds the reply, such as result.answer.")
@click.option("--encoding", help="For a file that is not UTF-8, UTF-16 or UTF-32.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each reply.")
def scan(
    file: BinaryIO,
    probe: bool,
    profile: str,
    strict: bool,
    form: str,
    field: str | None,
    encoding: str | None,
    as_json: bool,
) -> None:
    """Judge saved replies, from FILE or standard input.

    FILE is one reply as text, saved responses or streams of OpenAI or Ollama, or JSON, JSON Lines
    or CSV with "text", "output", "response", "choices" or "messages". Exit 0 if all are sound,
    2 if any is degenerate, 3 if anything could not be read.
    """
    name = str(getattr(file, "name", "<stdin>"))
    if field is not None and form == "text":
        raise Problem("--format text has no keys or columns; leave out --field")
    counts: Counter[str] = Counter()
    last_error, repeats = "", 0
    for saved in read_saved(file, printable(name), encoding, form, field):
        judgement = _judge(saved, probe=probe, profile=profile, strict=strict)
        # Garbage is often why a reply was cut off, and then it is the thing to tell.
        if saved.error and judgement.cause in (None, Cause.EMPTY):
            counts["unreadable"] += 1
            last_error, repeats = saved.error, repeats + 1 if saved.error == last_error else 1
            where = ", ".join(filter(None, (name, saved.place)))
            if repeats <= REPEATS_SHOWN:
                click.echo(printable(f"{where}: {saved.error}"), err=True)
            elif repeats == REPEATS_SHOWN + 1:
                click.echo(printable(f"{where}: the same; further repeats are counted"), err=True)
            continue
        counts["degenerate" if judgement.degenerate else "ok"] += 1
        if as_json:
            click.echo(_json(saved, judgement))
        elif judgement.degenerate:
            click.echo(_sentence(saved, judgement))
    if not counts:
        raise Problem(f"{printable(name)} holds no replies; {AS_TEXT}")
    if not as_json:
        shown = ("ok", "degenerate", "unreadable") if counts["unreadable"] else ("ok", "degenerate")
        click.echo(", ".join(f"{counts[kind]} {kind}" for kind in shown))
    if counts["unreadable"] or counts["degenerate"]:
        sys.exit(USAGE_ERROR if counts["unreadable"] else DEGENERATE_EXIT)


def _judge(saved: Saved, *, probe: bool, profile: str, strict: bool) -> Judgement:
    text, reasoning, reason, tokens = saved.text, saved.reasoning, saved.finish_reason, saved.tokens
    if probe:
        judgement = judge_probe(
            text, reasoning=reasoning, finish_reason=reason, tokens=tokens, strict=strict
        )
    else:
        text = f"<think>{reasoning}</think>{text}" if reasoning else text
        judgement = judge_text(
            text, finish_reason=reason, profile=profile, tokens=tokens, strict=strict
        )
    return Judgement() if saved.may_be_empty and judgement.cause == Cause.EMPTY else judgement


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
