"""Replies saved as CSV, with commas, semicolons or tabs. No I/O."""

import contextlib
import csv
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from probed.cli.saved_records import (
    AS_TEXT,
    REPLY_KEYS,
    REPLY_MAX_CHARS,
    Saved,
    no_reply,
    replies_in,
)

ROWS_SEEN = 20  # to find the header in, below any title
_JSON_COLUMNS = ("messages", "output_list", "tool_calls", "function_call")


class Header(NamedTuple):
    """The best guess is the greatest."""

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
    with contextlib.suppress(csv.Error):  # it is met again, and told, when the rows are read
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
    """Numbered as a spreadsheet shows them."""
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
