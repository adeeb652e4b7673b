"""Splits a file of saved replies into records: its encoding, then JSON, events or CSV."""

import codecs
import contextlib
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile, islice
from pathlib import PurePath
from typing import Any, BinaryIO, NamedTuple

import click

from probed.cli import Problem
from probed.cli.saved_records import (
    AS_TEXT,
    REPLY_KEYS,
    REPLY_MAX_CHARS,
    TOO_LONG,
    Saved,
    SavedResponse,
    no_reply,
    placed,
    read_all,
    replies_in,
)
from probed.model import Json
from probed.reply.reader import Choice
from probed.reply.shapes import Chunk
from probed.text import quote

COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")
BINARY = (b"PAR1", b"ARROW1", b"SQLite f", b"%PDF-", b"\xd0\xcf\x11\xe0")
_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}

DOCUMENT_MAX_CHARS = 256 * 1024 * 1024  # of JSON that is not in lines, and so is read whole

_OPENING = re.compile(r"""\{\s*(["'}]|$)|(\[\s*){1,3}(["'{]|$)|\[[-\d\s.,]*\]$|HTTP/\d""")
_EVENT_LINE = re.compile(r"(data|event|id|retry|error|):")
_RECORD_LINE = re.compile(r'(data: ?)?\{\s*"')
_REPLY_KEY = re.compile(rf'"({"|".join(REPLY_KEYS)})"\s*:')
_PREFACE = ("#", "//", "```")
_CHUNK_KEYS = ("choices", "message", "response")
# Files that were joined keep their byte order marks, and DOS ends a file with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\x1a"
_BETWEEN = re.compile(f"[{_PADDING}]*")
_DECODER = json.JSONDecoder(strict=False)
_DONE = object()

ROWS_SEEN = 20  # to find the header in, below any title
_JSON_COLUMNS = ("messages", "output_list", "tool_calls", "function_call")


def read_saved(
    file: BinaryIO, name: str, encoding: str | None, form: str, field: str | None
) -> Iterable[Saved]:
    """The replies in a file of the `--format` `form`. Raises Problem if it is all unreadable."""
    lines = _decoded_lines(file, name, encoding)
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


def _decoded_lines(file: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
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


class _Record(NamedTuple):
    place: str
    value: Any
    event: bool = False


def looks_like_json(head: list[str]) -> bool:
    """Whether it opens as JSON or events do, or is mostly records. Prose may quote some JSON."""
    lines = [line for line in (each.strip(_PADDING) for each in head) if line]
    records = sum(bool(_RECORD_LINE.match(line)) for line in head)
    if _OPENING.match("".join(lines)) or (records > 1 and records * 2 > len(lines)):
        return True
    prefaced = "".join(dropwhile(lambda line: line.startswith(_PREFACE), lines))
    if _OPENING.match(prefaced) and _REPLY_KEY.search(prefaced):
        return True
    return bool(records and _EVENT_LINE.match(lines[0]))


def read_json(head: list[str], rest: Iterator[str], field: str | None) -> Iterator[Saved]:
    first = next(filter(None, (line.strip(_PADDING) for line in head)), "")
    lines = chain(head, rest)
    if not first.startswith(("{", "[")) or _is_object(first):
        return read_json_lines(lines, field)
    return _replies(_documents(lines), field)


def read_json_lines(lines: Iterable[str], field: str | None) -> Iterator[Saved]:
    return _replies(_line_records(iter(lines)), field)


def _replies(records: Iterable[_Record | Saved], field: str | None) -> Iterator[Saved]:
    """The replies in the records. A stream's chunks are joined, at the place of the first."""
    stream: SavedResponse | None = None
    first = _Record("", None)
    joins = field is None or field.partition(".")[0] in _CHUNK_KEYS
    for record in chain(records, [_Record("", _DONE)]):
        if isinstance(record, Saved):
            yield record
            continue
        chunk = _chunk(record, in_stream=bool(stream)) if joins else None
        if stream and record.value is _DONE and record.event:
            stream.add_chunk(Chunk(last=True))
        if stream and (
            chunk is None or stream.precedes(chunk) or _opens(record.value, first.value)
        ):
            yield from placed(first.place, first.value, list(stream.replies("")))
            stream = None
        if chunk is None:
            if record.value is not _DONE:
                yield from replies_in(record.place, record.value, field)
            continue
        if stream is None:
            stream, first = SavedResponse(), record
        stream.add_chunk(chunk)
        if chunk.last:
            yield from placed(first.place, first.value, list(stream.replies("")))
            stream = None


def _chunk(record: _Record, *, in_stream: bool) -> Chunk | None:
    """The record as a chunk, or None if it is no part of a stream."""
    chunk = read_all(record.value)
    if chunk is None:
        return None
    chunk.partial |= record.event
    ends = in_stream and (chunk.last or bool(chunk.completion_tokens and not chunk.choices))
    return chunk if chunk.partial or ends else None


def _opens(chunk: Json, first: Json) -> bool:
    """Whether a new stream begins here, though the one that began with `first` never ended."""
    match chunk:
        case {"type": "message_start" | "response.created"}:
            return True
        case {"choices": [{"delta": {"role": "assistant"}}, *_]}:
            return chunk.get("id") != first.get("id")
    return False


def _line_records(lines: Iterator[str]) -> Iterator[_Record | Saved]:
    for number, line in enumerate(lines, 1):
        place, text = f"line {number}", line.strip(_PADDING)
        if len(line) > REPLY_MAX_CHARS:
            while line and not line.endswith("\n"):
                line = next(lines, "")
            yield Saved(place, error=TOO_LONG)
            continue
        if event := _EVENT_LINE.match(text):
            data = text[event.end() :].strip()
            text = {"data": data, "error": f'{{"error": {data}}}'}.get(event[1], "")
        if text == "[DONE]":
            yield _Record(place, _DONE, event=True)
        elif text:
            try:
                yield _Record(place, _DECODER.decode(text), bool(event))
            except (ValueError, RecursionError) as error:
                yield _not_json(place, error)


def _documents(lines: Iterable[str]) -> Iterator[_Record | Saved]:
    """The records in JSON values that span lines. An array's items are the records."""
    pieces, size = [], 0
    for line in lines:
        pieces.append(line)
        if (size := size + len(line)) > DOCUMENT_MAX_CHARS:
            yield Saved("", error=f"longer than {DOCUMENT_MAX_CHARS:,} characters; use JSON Lines")
            return
    text, end, number = "".join(pieces), 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            if not number and text[gap.end()] == "{" and any(map(_is_object, pieces)):
                yield from _line_records(iter(pieces))  # JSON Lines, with a bad first line
            else:
                line_number = getattr(error, "lineno", None)
                yield _not_json(f"line {line_number}" if line_number else "", error)
            return
        for item in value if isinstance(value, list) else [value]:
            number += 1
            yield _Record(f"item {number}", item)


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(_DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _not_json(place: str, error: Exception) -> Saved:
    if not isinstance(error, json.JSONDecodeError):
        return Saved(place, error="the JSON is nested too deeply, or a number is too long")
    problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return Saved(place, error=f"not JSON, or cut off: {problem}; {AS_TEXT}")


class Header(NamedTuple):
    """A guess at a table's header row. The fields are in order of weight, so `max` is the best."""

    has_reply: bool
    is_evident: bool  # nobody would take the file for prose
    width: int
    height: int  # the row's index, negated
    delimiter: str
    cells: list[str]


def find_header(head: list[str], field: str | None) -> Header | None:
    csv.field_size_limit(REPLY_MAX_CHARS)
    return max((each for mark in ",;\t" for each in _headers(head, mark, field)), default=None)


def _headers(head: list[str], delimiter: str, field: str | None) -> Iterator[Header]:
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # it is met again, and reported, when the rows are read
        rows.extend(islice(csv.reader(head, delimiter=delimiter), ROWS_SEEN))
    titles = 0
    for index, cells in enumerate(rows):
        names = [name for name in map(_name, cells) if name]
        if not names:
            continue
        has_reply = any(name in _wanted(field) for name in names)
        below = [len(row) == len(cells) for row in rows[index + 1 :] if any(row)]
        is_grid = sum(below) > titles and sum(below) >= 0.8 * len(below)
        if len(names) == 1:
            # Further down, this is a cell that happens to say "text".
            has_reply &= not titles
            evident = not titles and cells[0] in REPLY_KEYS and bool(below)
        elif any(cell.startswith(" ") for cell in cells):  # as after a comma in prose
            evident = has_reply and is_grid and not titles
        else:
            evident = has_reply or (is_grid and len(set(names)) == len(names))
        # Nor is a row of data the header for saying "text", below a row that is as wide.
        has_reply &= not any(len(row) == len(cells) > 1 and all(row) for row in rows[:index])
        # With one column, only a comma can show that a reply lacks its quotes.
        if len(cells) > 1 or delimiter == ",":
            yield Header(has_reply, evident, len(cells), -index, delimiter, cells)
        titles += 1


def read_table(lines: Iterable[str], header: Header, field: str | None) -> Iterator[Saved]:
    names = [_name(cell) for cell in header.cells]
    wanted = [name for name in names if name in _wanted(field)]
    if not header.has_reply:
        yield Saved("", error=no_reply("the columns", header.cells, field))
        return
    if len(set(wanted)) < len(wanted):
        yield Saved("", error="two columns of replies have the same name; rename one")
        return
    for place, row in _rows(lines, header):
        if isinstance(row, csv.Error):
            yield Saved(place, error=f"not CSV, or cut off: {row}; {AS_TEXT}")
        elif len(row) < len(names) or any(map(str.strip, row[len(names) :])):
            yield Saved(place, error=f"the header has {len(names)} cells, and this row {len(row)}")
        else:
            try:
                record = {name: _value(name, cell) for name, cell in zip(names, row, strict=False)}
            except (ValueError, RecursionError):
                yield Saved(place, error="a cell of messages or tool calls is not JSON")
            else:
                yield from replies_in(place, record, field and _name(field))


def _rows(lines: Iterable[str], header: Header) -> Iterator[tuple[str, list[str] | csv.Error]]:
    """The rows below the header, numbered as a spreadsheet shows them."""
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True)
    number = 0
    while True:
        number += 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield f"row {number}", error
            continue
        is_blank = not any(map(str.strip, row)) and not len(row) == header.width == 1
        if number > 1 - header.height and not is_blank and row != header.cells:
            yield f"row {number}", row


def _value(name: str, cell: str) -> Any:
    is_json = name in _JSON_COLUMNS or (name == "choices" and cell.startswith("[{"))
    return json.loads(cell or "null", strict=False) if is_json else cell


def _wanted(field: str | None) -> tuple[str, ...]:
    return REPLY_KEYS if field is None else (_name(field),)


def _name(cell: str) -> str:
    return cell.strip().strip('\ufeff"').casefold()
