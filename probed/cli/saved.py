"""Replies that somebody saved, as text, JSON or JSON Lines, in whatever encoding."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import click

from probed.cli.errors import Problem
from probed.text import quote

REPLY_MAX_CHARS = 4 * 1024 * 1024  # of a line of JSON Lines, or of any other file
SNIFF_LINES = 20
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


def read_saved(file: BinaryIO, name: str, encoding: str | None, form: str) -> Iterable[Saved]:
    """`form` is text, jsonl or auto. Raises Problem where the file as a whole is unreadable."""
    return _replies(_lines(file, name, encoding), form)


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
