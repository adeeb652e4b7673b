"""`probed report`."""

import json
import time
from pathlib import Path
from urllib.parse import urlencode

import click

from probed.cli.errors import Problem
from probed.cli.offline import store_in_place_of
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.config import parse_duration
from probed.model import Json
from probed.text import quote
from probed.web import report as views


@click.command()
@click.argument("name", required=False, shell_complete=complete_target)
@click.option("--since", default="7d", show_default=True, metavar="DURATION", help="Such as 12h.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /report gives.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, views.OUTAGES_MAX),
    help=f"How many outages to list. Default: 20, or with --json {views.OUTAGES_DEFAULT}.",
)
@daemon_options
def report(
    name: str | None,
    since: str,
    as_json: bool,
    limit: int | None,
    config: Path | None,
    url: str | None,
) -> None:
    """Show what happened, how often, why, and whether it is getting worse.

    It covers every outage, whoever cured it. With NAME, it also shows each day. While probed is not
    running, this reads its store.
    """
    from probed.cli import report_table, terminal

    try:
        since_s = parse_duration(since)
    except ValueError as error:
        raise Problem(f"--since: {error}") from None
    if not 0 < since_s <= views.SINCE_MAX_S:
        raise Problem("--since must be above 0 and at most 3650d")
    limit = limit or (views.OUTAGES_DEFAULT if as_json else 20)
    remote = Remote(config, url)
    query = {"since": f"{since_s:f}", "limit": limit, **({"target": name} if name else {})}
    try:
        answer = remote.ask("GET", "report", query=f"?{urlencode(query, errors='replace')}")
    except Unreachable as silence:
        with store_in_place_of(silence, remote.where, url) as state_dir:
            answer = _read(state_dir, name, since_s, limit)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        terminal.show(report_table.lines(answer, by_day=name is not None))


def _read(state_dir: Path, name: str | None, since_s: float, limit: int) -> Json:
    from probed.store.offline import read_past

    now = time.time()
    summary = read_past(state_dir, name, now - since_s, now)
    if name and name not in summary.targets:
        raise Problem(f"nothing is on record for {quote(name)}")
    return views.report(summary, limit, True)
