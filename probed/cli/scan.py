"""`probed scan`: judge saved replies."""

import codecs
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, BinaryIO

import click

from probed.cli.errors import USAGE_ERROR, Problem
from probed.detect import Judgement, judge_probe, judge_text
from probed.text import clip, printable, quote

REPLY_MAX_CHARS = 4 * 1024 * 1024  # of a line of JSON Lines, or of any other file
SNIFF_LINES = 20
DEGENERATE_EXIT = 2
TOO_LONG = f"longer than {REPLY_MAX_CHARS:,} characters"
COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


@dataclass(frozen=True, slots=True)
class Saved:
    """One reply, or why it could not be read."""

    place: str  # such as `line 3`; empty where the file is the reply
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    id: str | None = None
    error: str = ""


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
    for saved in _replies(_lines(file, printable(name), encoding), form):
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


def _lines(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """Decoded lines. One that is too long comes cut, though still too long."""
    try:
        buffer = io.BufferedReader(file)  # type: ignore[type-var]
        start = buffer.peek(8)[:8]
        if start.startswith(COMPRESSED):
            raise Problem(f"{name} is compressed; unpack it, or pipe it in")
        encoding = codecs.lookup(encoding or json.detect_encoding(start)).name
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        reader = io.TextIOWrapper(buffer, encoding, errors)
        warned = False
        while line := reader.readline(REPLY_MAX_CHARS + 1):
            # A broken model does emit invalid bytes, so they are judged rather than refused.
            decoded, invalid = re.subn("[\udc80-\udcff]", "\ufffd", line)
            if invalid and not warned:
                warned = True
                click.echo(f"{name} has bytes that are not UTF-8; see --encoding", err=True)
            yield decoded
            while len(line) > REPLY_MAX_CHARS and not line.endswith("\n"):
                line = reader.readline(REPLY_MAX_CHARS + 1)
    except LookupError:
        raise Problem(f"{quote(encoding or '')} is not a text encoding; try cp1252") from None
    except (OSError, UnicodeError) as error:
        raise Problem(f"cannot read {name}: {error}") from None


def _replies(lines: Iterator[str], form: str) -> Iterable[Saved]:
    head: list[str] = []
    size = 0
    for line in lines:
        head.append(line)
        size += len(line)
        if form == "jsonl" or (form == "auto" and _looks_like_json_lines(head)):
            return _json_lines(chain(head, lines))
        if size > REPLY_MAX_CHARS:
            return [Saved("", error=f"{TOO_LONG}; save many replies as JSON Lines")]
    if form == "jsonl":
        return []
    text = "".join(head)
    document = _parse(text) if form == "auto" else None
    items = document if isinstance(document, list) else [document]
    if any(map(_is_record, items)):
        return [_saved(f"item {number}", item) for number, item in enumerate(items, 1)]
    return [Saved("", text)]


def _looks_like_json_lines(head: list[str]) -> bool:
    """Its latest line is an object, and it began as one: a reply may quote JSON further down."""
    if len(head) > SNIFF_LINES:
        return False
    first = next(filter(None, map(str.strip, head)), "")
    if not first.startswith("{") or first == "{":
        return False
    # Several objects without "text" are records with the wrong key, and not one reply.
    values = [_parse(line) for line in head[-2:]]
    return _is_record(values[-1]) or sum(isinstance(value, dict) for value in values) == 2


def _json_lines(lines: Iterable[str]) -> Iterator[Saved]:
    for number, line in enumerate(lines, 1):
        place = f"line {number}"
        # Files that were joined keep their byte order marks, and DOS ends a file with Ctrl-Z.
        record = line.strip().strip("\ufeff\x1a")
        if len(line) > REPLY_MAX_CHARS:
            yield Saved(place, error=TOO_LONG)
        elif record:
            try:
                yield _saved(place, json.loads(record, strict=False))
            except json.JSONDecodeError as error:
                yield Saved(place, error=f"not JSON: {error.msg} at column {error.colno}")
            except (ValueError, RecursionError):
                yield Saved(place, error="the JSON is nested too deeply, or a number is too long")


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and "text" in value


def _saved(place: str, record: Any) -> Saved:
    if not _is_record(record):
        return Saved(place, error='expected an object with "text", such as {"text": "Hello"}')
    for key in ("text", "reasoning", "finish_reason"):
        if not isinstance(record.get(key), str | None):
            return Saved(place, error=f'"{key}" must be a string or null')
    identifier = record.get("id")
    return Saved(
        place,
        text=record["text"] or "",
        reasoning=record.get("reasoning") or "",
        finish_reason=record.get("finish_reason"),
        id=str(identifier) if isinstance(identifier, str | int) else None,
    )
