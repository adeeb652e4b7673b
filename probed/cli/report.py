"""`probed report`: a line for each target, then the outages, newest first."""

import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from rich.text import Text

from probed.cli import Problem
from probed.cli.options import seconds
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.cli.terminal import clock, columns, plain, show
from probed.client.api import route
from probed.history.outages import PLANNED
from probed.model import Json
from probed.model.units import Hold
from probed.text import duration, quote
from probed.web import report_views

CHANGE_MIN = 0.1  # a trend that changes by a smaller share is noise

_TARGET_HEADS = (
    "TARGET",
    "AVAILABLE",
    "WATCHED",
    "OUTAGES",
    "DOWN",
    "TO NOTICE",
    "TO CURE",
    "BAD REPLIES",
)
_DAY_HEADS = ("DAY (UTC)", "AVAILABLE", "OUTAGES", "DOWN", "FIRST TOKEN", "TOK/S", "PEAK MEMORY")
_OUTAGE_HEADS = (
    "BEGAN",
    "TARGET",
    "CAUSE",
    "LASTED",
    "TO NOTICE",
    "ENDED BY",
    "BAD REPLIES",
    "NOTES",
)


@click.command()
@click.argument("name", required=False, shell_complete=complete_target)
@click.option("--since", default="7d", show_default=True, metavar="DURATION", help="Such as 12h.")
@click.option("--json", "as_json", is_flag=True, help="Print what GET /report gives.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, report_views.OUTAGES_MAX),
    help=f"How many outages to list. Default: 20, or with --json {report_views.OUTAGES_DEFAULT}.",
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
    since_s = seconds("--since", since)
    if not 0 < since_s <= report_views.SINCE_MAX_S:
        raise Problem("--since must be above 0 and at most 3650d")
    limit = limit or (report_views.OUTAGES_DEFAULT if as_json else 20)
    remote = Remote(config, url)
    path = route("report", since=f"{since_s:f}", limit=limit, target=name or None)
    try:
        answer = remote.ask("GET", path)
    except Unreachable as error:
        with remote.offline_store(error) as state_dir:
            answer = _from_store(state_dir, name, since_s, limit)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        show(_tables(answer, by_day=name is not None))


def _from_store(state_dir: Path, name: str | None, since_s: float, limit: int) -> Json:
    from probed.store.store import read_past

    now = time.time()
    summary = read_past(state_dir, name, now - since_s, now)
    if name and name not in summary.targets:
        raise Problem(f"nothing is on record for {quote(name)}")
    return report_views.report(summary, limit, True)


def _time(span_s: float | None) -> str:
    return "-" if span_s is None else duration(span_s)


def _count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value % 1 and value < 10 else 0}f}"


def _bytes(size: float | None) -> str:
    if size is None:
        return "-"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


_TRENDS: dict[str, tuple[str, Callable[[float], str]]] = {
    "outages": ("outages a day", _count),
    "first_token_s": ("first token", _time),
    "tokens_per_s": ("tokens a second", _count),
    "memory_bytes": ("memory", _bytes),
}


def _tables(report: Json, *, by_day: bool) -> Iterator[Text]:
    targets, outages = report["targets"], report["outages"]
    yield plain(f"From {clock(report['since'])} to {clock(report['until'])}", "dim")
    head, *rows = columns(
        _TARGET_HEADS, [_target_row(name, each) for name, each in targets.items()]
    )
    yield head
    for row, target in zip(rows, targets.values(), strict=True):
        yield row
        yield from (plain(f"  {note}") for note in _notes(target))
    for target in targets.values() if by_day else ():
        yield Text()
        yield from columns(_DAY_HEADS, [_day_row(day) for day in target["days"]])
    yield Text()
    if not outages:
        yield plain("No outage is on record for this time.")
        return
    yield from columns(_OUTAGE_HEADS, [_outage_row(outage) for outage in outages])
    if more := report["outages_total"] - len(outages):
        yield plain(f"{more} earlier; -n lists more.", "dim")


def _target_row(name: str, target: Json) -> list[Text]:
    cells = (
        _percent(target["availability"]),
        _time(target["watched_s"]),
        _count(target["outages"]),
        *map(_time, (target["down_s"] or None, target["notice_s"], target["cure_s"])),
        _count(target["bad_replies"]),
    )
    return [plain(name, "bold"), *map(plain, cells)]


def _notes(target: Json) -> Iterator[str]:
    for label, planned in (("causes", False), ("planned", True)):
        counts = [f"{c} {n}" for c, n in target["causes"].items() if (c in PLANNED) is planned]
        if counts:
            yield f"{label}: {', '.join(counts)}"
    trends = {key: halves for key in _TRENDS if (halves := target["trend"].get(key))}
    changes = []
    for key, halves in trends.items():
        (label, written), before, after = _TRENDS[key], halves["before"], halves["after"]
        if abs(after - before) > CHANGE_MIN * before:
            direction = "up" if after > before else "down"
            changes.append(f"{label} {direction} from {written(before)} to {written(after)}")
    if trends:
        yield f"trend: {'; '.join(changes) or 'steady'}"


def _day_row(day: Json) -> list[Text]:
    cells = (
        day["date"],
        _percent(day["availability"]),
        _count(day["outages"]),
        _time(day["down_s"] or None),
        _time(day["first_token_s"]),
        _count(day["tokens_per_s"]),
        _bytes(day["memory_bytes"]),
    )
    return list(map(plain, cells))


def _outage_row(outage: Json) -> list[Text]:
    holds = [hold for hold in outage["holds"] if hold != Hold.DRY_RUN]
    notes = (
        Hold.DRY_RUN in outage["holds"] and "dry run: probed would have restarted it",
        holds and f"restart held: {', '.join(holds)}",
        outage["incidents"] and f"incident {', '.join(outage['incidents'])}",
    )
    ended_by = outage["ended_by"]
    return [
        plain(clock(outage["began"])),
        plain(outage["target"], "bold"),
        plain(outage["cause"], "cyan" if outage["cause"] in PLANNED else ""),
        plain(_time(outage["down_s"])),
        plain(_time(outage["notice_s"])),
        plain(ended_by.replace("_", " ")) if ended_by else plain("not yet", "bold red"),
        plain(_count(outage["bad_replies"])),
        plain("; ".join(note for note in notes if isinstance(note, str))),
    ]


def _percent(share: float | None) -> str:
    """Rounded down, so that 100% means no outage at all."""
    return "-" if share is None else f"{math.floor(share * 100_000) / 1000:g}%"
