"""Recognise finished prose that repeats its wording on purpose: worked steps, and a refrain."""

import re
from collections.abc import Iterator
from itertools import pairwise

TEMPLATE_MAX_CHARS = 5000  # a longer text that is mostly repeats is a loop
STEPS_MIN = 3
STEP_MAX_CHARS = 500
VERSES_MIN = 3
VERSE_LINE_MAX_CHARS = 120
REFRAIN_MIN_LINES = 2

# Not the number of a list item, or of a placeholder that masking left.
_VALUE = r"(?m)^\W{0,8}+\d++[.)](?!\d)|\ufffc\d++|(\d++(?:[.,]\d++)*+)"


def without_template(text: str) -> Iterator[list[str]]:
    """For each template that the text follows, the parts in which a repeat is still a fault."""
    if len(text) <= TEMPLATE_MAX_CHARS:
        yield from filter(None, (_steps(text), _verses(text)))


def _steps(text: str) -> list[str]:
    """The text, cut after each new value, if such values keep coming. Counting yields none."""
    seen: set[str] = set()
    cuts = [0]
    for found in re.finditer(_VALUE, text):
        if (value := found[1]) and value not in seen:
            if not (value.isdecimal() and len(value) < 10 and str(int(value) - 1) in seen):
                cuts.append(found.end())
            seen.add(value)
    steps = [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]
    return steps if len(cuts) > STEPS_MIN and max(map(len, steps[1:])) <= STEP_MAX_CHARS else []


def _verses(text: str) -> list[str]:
    """The text with each line only once, if new verses keep coming between the refrains."""
    if max(map(len, text.split("\n"))) > VERSE_LINE_MAX_CHARS:
        return []
    seen: dict[str, None] = {}
    news, refrains = "", 0  # for each stanza, whether it has a new line
    for stanza in re.split(r"\n\s*\n", re.sub(r"\d+", "0", text)):
        lines = [line.strip() for line in stanza.split("\n")]
        old = sum(line in seen for line in lines)
        news += "y" if old < len(lines) else "n"
        refrains += old >= REFRAIN_MIN_LINES
        seen |= dict.fromkeys(lines)
    is_song = refrains and news.count("y") >= VERSES_MIN and "nnnn" not in news
    return ["\n".join(seen)] if is_song else []
