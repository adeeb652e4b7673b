"""The daemon's RFC 3339 times, in the operator's time zone."""

from datetime import datetime

from probed.text import duration


def clock(time: str) -> str:
    moment = datetime.fromisoformat(time).astimezone()
    today = moment.date() == datetime.now().date()
    return moment.strftime("%H:%M:%S" if today else "%Y-%m-%d %H:%M:%S")


def until(time: str, now: str) -> str:
    left = datetime.fromisoformat(time) - datetime.fromisoformat(now)
    return f"until {clock(time)} ({duration(round(left.total_seconds()))} more)"
