"""`/report` for a terminal: a line for each target, then the outages, newest first."""

import math
from collections.abc import Callable, Iterator

from rich.text import Text

from probed.cli.terminal import columns, plain
from probed.cli.when import clock
from probed.history.outages import PLANNED
from probed.model import Json
from probed.model.units import Hold
from probed.text import duration

CHANGE_MIN = 0.1  # a smaller one is noise

_TARGETS = (
    "TARGET",
    "AVAILABLE",
    "WATCHED",
    "OUTAGES",
    "DOWN",
    "TO NOTICE",
    "TO CURE",
    "BAD REPLIES",
)
_DAYS = ("DAY (UTC)", "AVAILABLE", "OUTAGES", "DOWN", "FIRST TOKEN", "TOK/S", "PEAK MEMORY")
_OUTAGES = ("BEGAN", "TARGET", "CAUSE", "LASTED", "TO NOTICE", "ENDED BY", "BAD REPLIES", "NOTES")


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)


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


def lines(report: Json, *, by_day: bool) -> Iterator[Text]:
    targets, outages = report["targets"], report["outages"]
    yield plain(f"From {clock(report['since'])} to {clock(report['until'])}", "dim")
    head, *rows = columns(_TARGETS, [_target(name, each) for name, each in targets.items()])
    yield head
    for row, target in zip(rows, targets.values(), strict=True):
        yield row
        yield from (plain(f"  {note}") for note in _notes(target))
    for target in targets.values() if by_day else ():
        yield Text()
        yield from columns(_DAYS, [_day(day) for day in target["days"]])
    yield Text()
    if not outages:
        yield plain("No outage is on record for this time.")
        return
    yield from columns(_OUTAGES, [_outage(outage) for outage in outages])
    if more := report["outages_total"] - len(outages):
        yield plain(f"{more} earlier; -n lists more.", "dim")


def _target(name: str, target: Json) -> list[Text]:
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
    known = {key: halves for key in _TRENDS if (halves := target["trend"].get(key))}
    changes = [
        f"{_TRENDS[key][0]} {'up' if after > before else 'down'} "
        f"from {_TRENDS[key][1](before)} to {_TRENDS[key][1](after)}"
        for key, halves in known.items()
        for before, after in [(halves["before"], halves["after"])]
        if abs(after - before) > CHANGE_MIN * before
    ]
    if known:
        yield f"trend: {'; '.join(changes) or 'steady'}"


def _day(day: Json) -> list[Text]:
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


def _outage(outage: Json) -> list[Text]:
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
    """Rounded down, so that only no outage at all reads 100%."""
    return "-" if share is None else f"{math.floor(share * 100_000) / 1000:g}%"
