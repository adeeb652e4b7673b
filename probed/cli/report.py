"""`probed report`: a line for each target, then the outages, open ones first."""

import json
import math
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

import click
from click.core import ParameterSource
from rich.text import Text

from probed.cli import Problem
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.cli.terminal import clock, columns, plain, show
from probed.client.api import route
from probed.config import parse_duration
from probed.history.outages import Healer, OutageKind, kind_of
from probed.model import Json
from probed.model.units import Hold
from probed.text import duration, quote, rfc3339
from probed.web import ranges, report_views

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
_HARMS = {
    "garbage": "got garbage",
    "waited": "waited",
    "spared": "went to the spare",
    "refused": "got an error",
}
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
@click.option(
    "--since",
    default="7d",
    metavar="WHEN",
    help='How long ago, such as 12h, or a time, such as 02:00 or "2026-12-30 22:00 UTC". '
    "Default: 7 days before the end.",
)
@click.option("--until", metavar="WHEN", help="The end, in the same forms. Default: now.")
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
    until: str | None,
    as_json: bool,
    limit: int | None,
    config: Path | None,
    url: str | None,
) -> None:
    """Show what happened, how often, why, and whether it is getting worse.

    It covers every outage, whoever cured it. With NAME, it also shows each day. While probed is not
    running, this reads its store.
    """
    typed = click.get_current_context().get_parameter_source("since") is not ParameterSource.DEFAULT
    try:
        first, last = ranges.parse_range(since if typed else None, until, time.time(), "--")
    except ValueError as error:
        raise Problem(str(error)) from None
    limit = limit or (report_views.OUTAGES_DEFAULT if as_json else 20)
    remote = Remote(config, url)
    path = route(
        "report",
        since=_for_daemon(since, first) if typed else None,
        until=until and _for_daemon(until, last),
        limit=limit,
        target=name or None,
    )
    try:
        answer = remote.ask("GET", path)
    except Unreachable as error:
        with remote.offline_store(error) as state_dir:
            answer = _from_store(state_dir, name or None, first, last, limit)
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        show(_tables(answer, by_day=name is not None))


def _for_daemon(text: str, at: float) -> str:
    """A duration goes by the daemon's clock, and a time by this machine's zone."""
    try:
        return f"{parse_duration(text):f}"
    except ValueError:
        return rfc3339(at)


def _from_store(state_dir: Path, name: str | None, since: float, until: float, limit: int) -> Json:
    from probed.store.store import read_past

    summary = read_past(state_dir, name, since, until)
    if name and name not in summary.targets:
        raise Problem(f"nothing is on record for {quote(name)}")
    return report_views.report(summary, limit, True)


def _time(span_s: float | None) -> str:
    return "-" if span_s is None else duration(span_s)


def _between(least_s: float | None, most_s: float | None) -> str:
    if least_s is None:
        return "-"
    if most_s is None:
        return f"{duration(least_s)} or more"
    return " to ".join(dict.fromkeys(map(duration, (least_s, most_s))))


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
    since, until = (datetime.fromisoformat(report[end]).timestamp() for end in ("since", "until"))
    yield plain(f"From {ranges.written(since)} to {ranges.written(until)}", "dim")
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
    head, *rows = columns(_OUTAGE_HEADS, [_outage_row(outage) for outage in outages])
    yield head
    for row, outage in zip(rows, outages, strict=True):
        yield row
        yield from (plain(f"  {line}") for line in _details(outage))
    if more := report["outages_total"] - len(outages):
        yield plain(f"{more} earlier; -n lists more.", "dim")


def _target_row(name: str, target: Json) -> list[Text]:
    bad_replies = dict.fromkeys(map(_count, target["bad_replies_range"] or [None]))
    cells = (
        _percent(target["availability"]),
        _time(target["watched_s"]),
        _count(target["outages"]),
        _time(target["down_s"] or None),
        _between(target["notice_s"], target["notice_max_s"]),
        _between(target["cure_s"], target["cure_max_s"]),
        " to ".join(bad_replies),
    )
    return [plain(name, "bold"), *map(plain, cells)]


def _notes(target: Json) -> Iterator[str]:
    if target["ongoing"] == OutageKind.FAULT:
        yield "still down"
    if target["removed"]:
        yield "no longer in the config"
    if target["misconfigured_s"] or target["ongoing"] == OutageKind.MISCONFIGURED:
        still = ", and still is" if target["ongoing"] == OutageKind.MISCONFIGURED else ""
        yield (
            f"misconfigured for {duration(target['misconfigured_s'])}{still}; "
            "probed cannot tell whether it was available in that time"
        )
    if target["estimated"]:
        yield "these figures are an estimate: some records do not say when probed was watching"
    for label, kind in (("causes", OutageKind.FAULT), ("planned", OutageKind.PLANNED)):
        counts = [f"{c} {n}" for c, n in target["causes"].items() if kind_of(c) is kind]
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
    failed = outage["restarts_failed"]
    notes = (
        outage["planned"] and "planned",
        failed and f"{failed} restart{'s' * (failed > 1)} failed",
        Hold.DRY_RUN in outage["holds"] and "dry run: probed would have restarted it",
        holds and f"restart held: {', '.join(holds)}",
        outage["incidents"] and f"incident {', '.join(outage['incidents'])}",
    )
    return [
        plain(clock(outage["began"])),
        plain(outage["target"], "bold"),
        plain(outage["cause"], "cyan" if outage["planned"] else ""),
        plain(_time(outage["down_s"])),
        plain(_between(outage["notice_s"], outage["notice_max_s"])),
        _ended_by(outage),
        plain(_count(outage["bad_replies"])),
        plain("; ".join(note for note in notes if isinstance(note, str))),
    ]


def _ended_by(outage: Json) -> Text:
    if (healer := outage["ended_by"]) is None:
        return plain("not yet", "" if outage["planned"] else "bold red")
    if healer == Healer.UNKNOWN:
        return plain("end not seen")
    return plain("-" if outage["kind"] == OutageKind.MISCONFIGURED else healer.replace("_", " "))


def _details(outage: Json) -> Iterator[str]:
    if outage["kind"] == OutageKind.MISCONFIGURED:
        yield outage["reason"] or ", ".join(outage["causes"])
    elif len(outage["causes"]) > 1:
        yield f"causes, in order: {', '.join(outage['causes'])}"
    if outage["last_good"]:
        good, failed = clock(outage["last_good"]), clock(outage["began"])
        if good != failed:
            yield f"the fault began between {good} (the last good probe) and {failed}"
    if outage["unwatched_s"]:
        yield f"not counted: {duration(outage['unwatched_s'])} in which probed was not watching"
    if cost := outage["cost"]:
        harms = [f"{cost[key]:,} {words}" for key, words in _HARMS.items() if cost[key]]
        count = f"{'at least ' * cost['partial']}{cost['requests']:,}"
        yield f"requests through the proxy: {', '.join([f'{count} in all', *harms])}"


def _percent(share: float | None) -> str:
    """Rounded down, so that 100% means no outage at all."""
    return "-" if share is None else f"{math.floor(share * 100_000) / 1000:g}%"
