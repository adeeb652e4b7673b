"""Output for people. Every string becomes a `Text` here, so none is read as markup or escapes."""

import os
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from probed.text import printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def columns(heads: Sequence[str], rows: Sequence[Sequence[Text]]) -> list[Text]:
    """One line for the heads and one for each row, never wrapped or cut, so that grep works."""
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
    # Left to itself, rich answers NO_COLOR by dropping colour and keeping bold and dim.
    return Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
