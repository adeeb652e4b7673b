"""Whether the daemon runs the probed that is installed now."""

import re

from probed.text import quote


def other_version(running: object, installed: str) -> str:
    """How the daemon's version differs; "" if it does not."""
    if running == installed:
        return ""
    theirs, ours = _release(str(running)), _release(installed)
    how = "older than" if theirs < ours else "newer than" if theirs > ours else "not"
    return f"the daemon runs version {quote(str(running))}, which is {how} this probed, {installed}"


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"\d{1,9}(\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()
