import time
from datetime import datetime

import pytest

from probed.text import rfc3339
from probed.web.ranges import parse_range, written

NOW = datetime.fromisoformat("2026-12-31T09:00:00+01:00").timestamp()


@pytest.fixture(autouse=True)
def in_central_europe():
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("90m", "2026-12-31T06:30"),
        ("60", "2026-12-31T07:59"),
        ("02:00", "2026-12-31T01:00"),
        ("2:00", "2026-12-31T01:00"),
        ("22:00", "2026-12-30T21:00"),
        ("08:30 UTC", "2026-12-30T08:30"),
        ("today", "2026-12-30T23:00"),
        ("Yesterday 22:00", "2026-12-30T21:00"),
        ("2026-12-30", "2026-12-29T23:00"),
        ("2026-12-30 22:00", "2026-12-30T21:00"),
        ("2026-12-30 22:00 -05:00", "2026-12-31T03:00"),
        ("2026-12-30t22:00:00.5z", "2026-12-30T22:00"),
        ("2026-10-25 02:30 CEST", "2026-10-25T00:30"),
        ("2026-10-25 02:30 CET", "2026-10-25T01:30"),
    ],
)
def test_forms(text, utc):
    since, until = parse_range(text, None, NOW)
    assert (rfc3339(since)[:16], until) == (utc, NOW)


def test_the_ends():
    assert parse_range("22:00", "06:00", NOW) == (NOW - 11 * 3600, NOW - 3 * 3600)
    at_three = NOW - 6 * 3600
    assert parse_range("22:00", "06:00", at_three) == (NOW - 11 * 3600, at_three)
    assert parse_range(None, "1d", NOW) == (NOW - 8 * 86400, NOW - 86400)
    assert parse_range(written(NOW - 5), "2027-01-01", NOW) == (NOW - 5, NOW)


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        ("lately", None, "since: .* neither a duration nor a time"),
        ("1h", "12/30", "until: .* neither"),
        ("", None, "neither"),
        ("25:00", None, "hour must be"),
        ("2026-02-30", None, "day"),
        ("0001-01-01", None, "cannot use"),
        ("2026-10-25 02:30", None, "came twice"),
        ("2026-03-29 02:30", None, "skipped"),
        ("02:00 IST", None, "not the local time zone"),
        ("02:00 Mars/Olympus", None, "no time zone"),
        ("2027-01-01", None, "not in the past"),
        ("08:00", "today 06:00", "must be before until .2026-12-31 06:00:00 CET"),
    ],
)
def test_mistakes_are_named(since, until, words):
    with pytest.raises(ValueError, match=words):
        parse_range(since, until, NOW)
