"""`probed scan`: judge saved replies."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from typing import BinaryIO

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli.saved_files import read_saved
from probed.cli.saved_records import AS_TEXT, Saved
from probed.detect import Finding
from probed.model.causes import Cause, Fault
from probed.reply.assess import Assessment, Rules, assess
from probed.reply.reader import Reply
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
    rules = Rules(profile=profile, strict=strict, greeting=probe)
    counts: Counter[str] = Counter()
    last_error, repeats = "", 0
    for saved in read_saved(file, printable(name), encoding, form, field):
        fault = Fault(Cause.BAD_BODY, saved.error) if saved.error else None
        assessment = assess(Reply([saved.choice], fault), rules)
        # Garbage is often why a reply was cut off, and then that is reported in place of the error.
        if fault and not assessment.finding:
            counts["unreadable"] += 1
            last_error, repeats = saved.error, repeats + 1 if saved.error == last_error else 1
            where = ", ".join(filter(None, (name, saved.place)))
            if repeats <= REPEATS_SHOWN:
                click.echo(printable(f"{where}: {saved.error}"), err=True)
            elif repeats == REPEATS_SHOWN + 1:
                click.echo(printable(f"{where}: the same; further repeats are counted"), err=True)
            continue
        counts["degenerate" if assessment.degenerate else "ok"] += 1
        if as_json:
            click.echo(_json(saved, assessment))
        elif assessment.finding:
            click.echo(_sentence(saved, assessment.finding))
    if not counts:
        raise Problem(f"{printable(name)} holds no replies; {AS_TEXT}")
    if not as_json:
        shown = ("ok", "degenerate", "unreadable") if counts["unreadable"] else ("ok", "degenerate")
        click.echo(", ".join(f"{counts[kind]} {kind}" for kind in shown))
    if counts["unreadable"] or counts["degenerate"]:
        sys.exit(USAGE_ERROR if counts["unreadable"] else DEGENERATE_EXIT)


def _sentence(saved: Saved, finding: Finding) -> str:
    place = f"{saved.place} ({clip(saved.id, 40)})" if saved.id else saved.place
    choice = saved.choice
    said = "" if finding.rule == "arguments" else choice.text or choice.reasoning
    shown = quote(said or choice.arguments, 60)
    return printable(": ".join(filter(None, (place, finding.cause, str(finding), shown))))


def _json(saved: Saved, assessment: Assessment) -> str:
    return json.dumps(
        {
            "place": saved.place or None,
            "id": saved.id,
            "verdict": "degenerate" if assessment.degenerate else "ok",
            "cause": assessment.cause,
            "findings": [asdict(finding) for finding in assessment.findings],
        }
    )
