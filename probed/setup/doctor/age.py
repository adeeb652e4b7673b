"""Whether the daemon runs the probed that is installed now."""

import re
import time
from contextlib import suppress
from pathlib import Path

from probed.text import quote


def other_version(running: object, installed: str) -> str:
    """How the daemon's version differs; "" if it does not."""
    if running == installed:
        return ""
    theirs, ours = _release(str(running)), _release(installed)
    how = "older than" if theirs < ours else "newer than" if theirs > ours else "not"
    return f"the daemon runs version {quote(str(running))}, which is {how} this probed, {installed}"


def changed_since(package: Path, started_s: float) -> bool:
    """Since that time on the monotonic clock. An upgrade from git may keep the version."""
    now = time.time()
    started = now - (time.monotonic() - started_s)
    with suppress(OSError):
        return any(started < path.stat().st_mtime <= now for path in package.rglob("*.py"))
    return False


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
