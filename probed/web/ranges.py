"""The two ends of a report's range, as people type them. The route and the command share this."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo

from probed.config import parse_duration
from probed.text import duration, quote

SINCE_DEFAULT_S, SINCE_MAX_S = 7 * 86400.0, 3650 * 86400.0
TEXT_MAX_CHARS = 80
FORMS = (
    'write a duration such as 12h, or a time such as 02:00, "yesterday 22:00", '
    '"2026-12-30 22:00 UTC" or 2026-12-30T22:00:00+01:00'
)

_DAYS_AGO = {"today": 0, "yesterday": 1}
_CLOCK_TIME = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d|today|yesterday)?(?:(?:^|[T ] *)(?P<time>\d\d?:\d\d(?::[\d.]+)?))?"
    r" *(?P<zone>[A-Z][\w/+-]*|[+-][\d:]+)?",
    re.IGNORECASE | re.ASCII,
)


def parse_range(
    since: str | None, until: str | None, now: float, prefix: str = ""
) -> tuple[float, float]:
    """Both ends on the wall clock. Raises ValueError, which names the end with `prefix` before it.

    A duration counts back from now. A time without a date is the last time that the clock showed
    it, except that such an `until` is never before `since`. A time without a zone is local.
    """
    ends = {}
    for name, text in (("since", since), ("until", until)):
        try:
            ends[name] = None if text is None else _moment(text.strip(), now)
        except ValueError as error:
            raise ValueError(f"{prefix}{name}: {error}") from None
    last = now if ends["until"] is None else min(ends["until"], now)
    first = last - SINCE_DEFAULT_S if ends["since"] is None else ends["since"]
    if first >= now:
        raise ValueError(
            f"{prefix}since: {written(first)} is not in the past; "
            "write an earlier time, or a duration above 0"
        )
    if first >= last and until and _is_time_of_day(until.strip()):
        last = now  # as at three in the morning, with 22:00 until 06:00
    if first >= last:
        raise ValueError(
            f"{prefix}since ({written(first)}) must be before {prefix}until ({written(last)}); "
            "swap them, or give each a date"
        )
    return first, last


def _is_time_of_day(text: str) -> bool:
    match = _CLOCK_TIME.fullmatch(text)
    return bool(match and match["time"] and not match["day"])


def written(at: float) -> str:
    """In the local zone, and in a form that `parse_range` reads."""
    return datetime.fromtimestamp(at).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _moment(text: str, now: float) -> float:
    if text.lower() == "now":
        return now
    with suppress(ValueError):
        return now - parse_duration(text)
    match = _CLOCK_TIME.fullmatch(text) if len(text) <= TEXT_MAX_CHARS else None
    if not match or not (match["day"] or match["time"]):
        raise ValueError(f"{quote(text)} is neither a duration nor a time; {FORMS}")
    try:
        hour, _, rest = (match["time"] or "0:00").partition(":")
        of_day = time.fromisoformat(f"{hour:0>2}:{rest}")
        zone = _zone(match["zone"])
        day = _date((match["day"] or "").lower(), of_day, datetime.fromtimestamp(now, zone))
        moment = datetime.combine(day, of_day, zone)
        if abs(moment.timestamp() - now) > SINCE_MAX_S:
            raise ValueError(f"it is more than {duration(SINCE_MAX_S)} from now")
        return _only_instant(moment, match["zone"])
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot use {quote(text)}: {error}") from None


def _date(text: str, of_day: time, now: datetime) -> date:
    if not text:
        return now.date() - timedelta(days=of_day > now.time())
    if text in _DAYS_AGO:
        return now.date() - timedelta(days=_DAYS_AGO[text])
    return date.fromisoformat(text)


def _zone(name: str | None) -> tzinfo | None:
    """None stands for the local zone, which is the only one that an abbreviation can name."""
    if name is None:
        return None
    if name.upper() in {"Z", "UTC", "GMT"}:
        return UTC
    if name[0] in "+-":
        return time.fromisoformat(f"00:00{name}").tzinfo
    if "/" not in name:
        return None
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"this machine knows no time zone {quote(name)}") from None


def _only_instant(moment: datetime, zone_name: str | None) -> float:
    """Where the clocks change, a time comes twice or not at all."""
    instants = {moment.replace(fold=fold).timestamp() for fold in (0, 1)}
    instants = {at for at in instants if _same(datetime.fromtimestamp(at, moment.tzinfo), moment)}
    if not instants:
        raise ValueError("the clocks went forward, and skipped that time")
    if zone_name and moment.tzinfo is None:
        instants = {at for at in instants if written(at).endswith(f" {zone_name.upper()}")}
        if not instants:
            raise ValueError(
                f"{quote(zone_name)} is not the local time zone; "
                "write UTC, an offset such as +01:00, or a name such as Europe/Berlin"
            )
    if len(instants) > 1:
        raise ValueError("the clocks went back, so it came twice; add an offset such as +01:00")
    return instants.pop()


def _same(one: datetime, other: datetime) -> bool:
    return abs(one.replace(tzinfo=None) - other.replace(tzinfo=None)) < timedelta(seconds=1)
