"""Several boxes in `probed status`: fetching their table, and showing it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property

from rich.text import Text

from probed.cli import Problem
from probed.cli.remote import Remote, Unreachable
from probed.cli.terminal import columns, plain
from probed.model import Json
from probed.peers.reading import trouble
from probed.peers.table import BoxState, BoxView, Level, summary, table
from probed.text import duration, quote

_HEADS = ("HOST", "TARGET", "STATE", "SINCE", "WHY")
_STYLES: dict[str, str] = {Level.ATTENTION: "bold red", Level.WELL: "green"}
_UNLISTED = (BoxState.NO_ANSWER, BoxState.UNREADABLE, BoxState.ASKING, BoxState.MORE)


class SideBySide(ExitStack):
    """Asks boxes as the daemon asks its peers: all at once, and with no token."""

    def __init__(self, urls: Sequence[str], own_port: int = 0) -> None:
        super().__init__()
        self.urls, self._own_port = urls, own_port

    @cached_property
    def ask(self) -> Callable[[], list[BoxView]]:
        import asyncio

        from probed.peers.asking import Peers  # loads aiohttp, which one box does not need

        runner, peers = self.enter_context(asyncio.Runner()), Peers()
        self.callback(lambda: runner.run(peers.close()))
        peers.configure(self.urls, self._own_port)
        return lambda: runner.run(peers.boxes())


def of_urls(boxes: SideBySide) -> tuple[Json, bool]:
    """The table, and whether any probed answered."""
    asked = boxes.ask()
    return table(asked, time.time()), any(_is_probed(box) for box in asked)


def _is_probed(box: BoxView) -> bool:
    return box.answered and box.rows[0].state != BoxState.UNREADABLE


def of_daemon(remote: Remote, peers: SideBySide) -> tuple[Json, bool]:
    """The table, and whether the daemon answered. If not, the config's peers are asked directly."""
    try:
        return remote.ask("GET", "/peers"), True
    except Unreachable as error:
        if not peers.urls:
            raise
        own = BoxView(trouble(BoxState.NO_ANSWER, str(error)).rows, host="this box")
        return table([own, *peers.ask()], time.time()), False


def only(names: Sequence[str], boxes: Json) -> Json:
    """The table with only the named targets, and the rows about the boxes themselves."""
    rows = [row for row in boxes["rows"] if not names or row["target"] in (None, *names)]
    for name in names:
        if not any(row["target"] == name or row["state"] in _UNLISTED for row in rows):
            raise Problem(f"no box has a target {quote(name)}")
    # A name that no row shows may be a slip, so it is never well.
    unseen = [Level.UNKNOWN for name in names if all(row["target"] != name for row in rows)]
    return boxes | summary([*unseen, *(row["level"] for row in rows)]) | {"rows": rows}


def lines(boxes: Json) -> Iterator[Text]:
    now = datetime.fromisoformat(boxes["time"])

    def ago(since: str) -> str:
        return f"{duration(round((now - datetime.fromisoformat(since)).total_seconds()))} ago"

    yield from columns(
        _HEADS,
        [
            [
                plain(row["host"], "bold"),
                plain(row["target"] or "-"),
                plain(row["state"], _STYLES.get(row["level"], "yellow")),
                plain(ago(row["since"]) if row["since"] else "-"),
                plain(row["why"]),
            ]
            for row in boxes["rows"]
        ],
    )
    if any(row["level"] != Level.WELL and row["state"] not in _UNLISTED for row in boxes["rows"]):
        yield plain("For the details and what to do, run `sudo probed status` on that box.", "dim")
