"""Config errors. Each mistake gives its line, its key and its fix, and never a secret."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from probed.text import REDACTED, clip, printable, quote

MISTAKES_SHOWN_MAX = 100

_SECRET = r"\b(?:sk-|hf_|gsk_|xox.-)|://|(?i:bearer )|(?=[A-Za-z]{0,64}\d)[A-Za-z\d]{14}"


@dataclass(frozen=True, slots=True, order=True)
class Mistake:
    line: int  # 0 for the file as a whole
    key: str  # such as `targets.chat.timeout`; empty where there is none
    message: str

    def __str__(self) -> str:
        parts = (f"line {self.line}" if self.line else "", self.key, self.message)
        return printable(": ".join(filter(None, parts)))


class ConfigError(ValueError):
    """Every mistake in one file. `str()` gives the whole report."""

    def __init__(self, path: Path, problems: Iterable[Mistake]) -> None:
        self.problems = tuple(sorted(problems))
        count = len(self.problems)
        lines = [f"{printable(str(path))} has {count} problem{'' if count == 1 else 's'}:"]
        lines += map(str, self.problems[:MISTAKES_SHOWN_MAX])
        if count > MISTAKES_SHOWN_MAX:
            lines.append(f"and {count - MISTAKES_SHOWN_MAX} more")
        super().__init__("\n  ".join(lines))


def may_be_secret(text: str) -> bool:
    """Whether this looks like an API key, or is a URL, which may hold one."""
    return re.search(_SECRET, text[:256]) is not None


def shown(value: object) -> str:
    """A wrong value in a form that is safe to show, since it may be a misplaced API key."""
    if isinstance(value, dict):
        return "a section"
    if isinstance(value, list):
        return "a list"
    if value is None:
        return "an empty value"
    return "the value" if may_be_secret(str(value)) else quote(str(value), 60)


def named(key: str) -> str:
    """A config key in a form that is safe to show. YAML reads `api_key=…` as one long key."""
    return (
        REDACTED
        if may_be_secret(key)
        else clip(re.sub(r"(?si)((?:key|token|password|secret)[:= ]).+", r"\1…", key), 100)
    )


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a typo of."""
    from difflib import get_close_matches  # only a bad config pays for it

    close = get_close_matches(word[:64].lower().replace("-", "_"), list(known), n=1, cutoff=0.7)
    return close[0] if close else None
