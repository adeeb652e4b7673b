"""A file of saved replies: its encoding, and which format it is in."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PurePath
from typing import BinaryIO

import click

from probed.cli.errors import Problem
from probed.cli.saved_json import looks_like_json, read_json, read_json_lines
from probed.cli.saved_records import REPLY_MAX_CHARS, TOO_LONG, Saved
from probed.cli.saved_table import find_header, read_table
from probed.reply.reader import Choice
from probed.text import quote

COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
BINARY = (b"PAR1", b"ARROW1", b"SQLite f", b"%PDF-", b"\xd0\xcf\x11\xe0")
_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}


def read_saved(
    file: BinaryIO, name: str, encoding: str | None, form: str, field: str | None
) -> Iterable[Saved]:
    """`form` is as `--format`. Raises Problem where the file as a whole is unreadable."""
    lines = _lines(file, name, encoding)
    if form == "jsonl":
        return read_json_lines(lines, field)
    if form == "auto":
        form = _SUFFIXES.get(PurePath(name).suffix.lower(), form)
    head, size = [], 0
    for line in lines:
        head.append(line)
        if (size := size + len(line)) > REPLY_MAX_CHARS:
            break
    if form == "json" or (form == "auto" and looks_like_json(head)):
        return read_json(head, lines, field)
    if form != "text":
        header = find_header(head, field)
        if form == "csv" or field is not None or (header and header.is_evident):
            return read_table(chain(head, lines), header, field) if header else []
    if size > REPLY_MAX_CHARS:
        return [Saved("", error=f"{TOO_LONG}; save many replies as JSON Lines")]
    return [Saved("", Choice(text="".join(head)))]


def _lines(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """Decoded lines. One that is too long comes in pieces."""
    try:
        buffer = io.BufferedReader(file)  # type: ignore[type-var]
        start = buffer.peek(8)[:8]
        if start.startswith(COMPRESSED):
            raise Problem(f"{name} is compressed; unpack it, or save a workbook as CSV")
        if start.startswith(BINARY):
            raise Problem(f"{name} is not text; export it as CSV or JSON Lines")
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
    except LookupError:
        raise Problem(f"{quote(encoding or '')} is not a text encoding; try cp1252") from None
    except (OSError, UnicodeError) as error:
        raise Problem(f"cannot read {name}: {error}") from None
