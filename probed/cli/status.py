"""`probed status`."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.model import Json
from probed.text import quote

WATCH_S = 2.0


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_target)
@click.option("--json", "as_json", is_flag=True, help="Print what GET /status gives.")
@click.option("-w", "--watch", is_flag=True, help="Refresh every 2s until Ctrl-C.")
@daemon_options
def status(
    names: tuple[str, ...], as_json: bool, watch: bool, config: Path | None, url: str | None
) -> None:
    """Show each target's state, and why a restart is held.

    Exits 0 whatever the states, and 2 if probed does not answer. With --json --watch, prints one
    object a line.
    """
    from probed.cli import status_table, terminal

    remote = Remote(config, url)
    if not watch:
        document = _read(remote, names)
        if as_json:
            click.echo(json.dumps(document, indent=2))
        else:
            terminal.show(status_table.lines(document, remote.token_advice()))
    elif as_json:
        for answer in _watch(remote, names):
            failed = isinstance(answer, Unreachable)
            click.echo(json.dumps({"ok": False, "error": str(answer)} if failed else answer))
    else:
        terminal.show_live(
            status_table.silence(str(answer))
            if isinstance(answer, Unreachable)
            else status_table.lines(answer, remote.token_advice())
            for answer in _watch(remote, names)
        )


def _read(remote: Remote, names: tuple[str, ...]) -> Json:
    document = remote.ask("GET", "status")
    for name in names:
        if name not in document["targets"]:
            raise Problem(f"unknown target {quote(name)}")
    if names:
        document["targets"] = {name: document["targets"][name] for name in names}
    return document


def _watch(remote: Remote, names: tuple[str, ...]) -> Iterator[Json | Unreachable]:
    while True:
        try:
            yield _read(remote, names)
        except Unreachable as error:
            yield error
        time.sleep(WATCH_S)
