"""Tables, colours and times for a terminal.

Every string goes through `plain`, so that a model's text is never read as markup or escape codes.
"""

import os
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console
from rich.live import Live
from rich.text import Text

from probed.text import duration, printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def columns(heads: Sequence[str], rows: Sequence[Sequence[Text]]) -> list[Text]:
    """An aligned table, with one line for each row. Nothing is wrapped or cut, so grep works."""
    table = [[plain(head, "dim") for head in heads], *rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            line.append(cell).append(" " * (width - cell.cell_len + 2))
        line.rstrip()
        lines.append(line)
    return lines


def show(lines: Iterable[Text]) -> None:
    _console().print(Text("\n").join(lines), soft_wrap=True)


def show_live(frames: Iterable[Iterable[Text]]) -> None:
    """Redraw in place on a terminal; elsewhere, print one frame after another."""
    console = _console()
    if not console.is_terminal or console.is_dumb_terminal:
        for frame in frames:
            show([*frame, Text()])
        return
    with Live(console=console, auto_refresh=False) as live:
        for frame in frames:
            live.update(Text("\n").join(frame), refresh=True)


def _console() -> Console:
    # Under NO_COLOR, rich by default drops only colour, and keeps bold and dim.
    return Console(color_system=None if os.environ.get("NO_COLOR") else "auto")


def clock(time: str) -> str:
    """An RFC 3339 time in the local zone, without the date if it is today."""
    moment = datetime.fromisoformat(time).astimezone()
    today = moment.date() == datetime.now().date()
    return moment.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S")


def until(time: str, now: str) -> str:
    left = datetime.fromisoformat(time) - datetime.fromisoformat(now)
    return f"until {clock(time)} ({duration(round(left.total_seconds()))} more)"
