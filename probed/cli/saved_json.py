"""Replies saved as JSON, JSON Lines or server-sent events. No I/O."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any, NamedTuple

from probed.cli.saved_records import (
    AS_TEXT,
    REPLY_KEYS,
    REPLY_MAX_CHARS,
    TOO_LONG,
    Saved,
    SavedResponse,
    placed,
    read_all,
    replies_in,
)
from probed.model import Json
from probed.reply.shapes import Chunk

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


class _Record(NamedTuple):
    place: str
    value: Any
    event: bool = False


def looks_like_json(head: list[str]) -> bool:
    """It opens as JSON or as events do, or is mostly records. A reply may quote some JSON."""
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
    return _replies(_lines(iter(lines)), field)


def _replies(records: Iterable[_Record | Saved], field: str | None) -> Iterator[Saved]:
    """A stream's chunks are joined. It has the place of its first."""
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
    """None for what is no part of a stream."""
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


def _lines(lines: Iterator[str]) -> Iterator[_Record | Saved]:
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
    """One or more values that span lines. An array's items are the records."""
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
                yield from _lines(iter(pieces))  # JSON Lines, with a bad first line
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
