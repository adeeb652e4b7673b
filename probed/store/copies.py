"""Copies of the store from before a conversion to a new format, so that one can go back.

A copy is named after its format and the time when it was made. One with any other name is the
operator's, and is left alone. Every call blocks.
"""

import logging
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

COPIES_MAX = 5  # of each format, so that repeated upgrades leave the way back to an older one

_SUFFIX = re.compile(r"\.format-(\d+)-(\d{8}T\d{6}Z)-(\d+)")

log = logging.getLogger(__name__)


class StoreCopy(NamedTuple):
    stamp: str
    number: int  # among those of the same second
    format: int
    path: Path


def copies_of(store: Path) -> list[StoreCopy]:
    """Oldest first."""
    found = []
    with suppress(OSError):
        for path in store.parent.iterdir():
            if match := _SUFFIX.fullmatch(path.name.removeprefix(store.name)):
                found.append(StoreCopy(match[2], int(match[3]), int(match[1]), path))
    return sorted(found)


def unused_name(store: Path, kind: str, at: float) -> Path:
    """A name such as probed.db.KIND-20260101T120000Z-1, which no file has."""
    stem = f"{store}.{kind}-{_stamp(at)}"
    return next(name for n in count(1) if not (name := Path(f"{stem}-{n}")).exists())


def add_copy(store: Path, draft: Path, format: int, now: float) -> Path:
    """Give a finished copy its name, and return that. Raises OSError."""
    earlier = [copy for copy in copies_of(store) if copy.format == format]
    path = draft.rename(unused_name(store, f"format-{format}", now))
    _delete(earlier[::-1][COPIES_MAX - 1 :], f"{COPIES_MAX} later copies are kept")
    return path


def expire_copies(store: Path, before: float) -> None:
    """A copy holds incidents, and an old one users' prompts, so it must not stay for ever."""
    expired = (copy for copy in copies_of(store) if copy.stamp < _stamp(before))
    _delete(expired, "it is older than `retention`")


def _delete(copies: Iterable[StoreCopy], why: str) -> None:
    for copy in copies:
        with suppress(OSError):
            copy.path.unlink()
            log.info("deleted %s, since %s", copy.path, why)


def _stamp(at: float) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(max(at, 0)))
