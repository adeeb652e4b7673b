"""Measures of repetition, the three published ones first. They say how much, not how bad."""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from operator import eq
from typing import NamedTuple

UNIT_MAX_CHARS = 1000
TAIL_CHARS = 5 * UNIT_MAX_CHARS


class Repeat(NamedTuple):
    """Copies of a unit, back to back."""

    unit: str
    copies: int

    @property
    def chars(self) -> int:
        return len(self.unit) * self.copies


def repetition_ratio(text: str, n: int = 3) -> float:
    """1 - unique/total word n-grams; 0 with fewer than 2n words."""
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    words = text.split()
    if len(words) < 2 * n:
        return 0.0
    unique = set(zip(*(words[i:] for i in range(n)), strict=False))
    return 1 - len(unique) / (len(words) - n + 1)


def longest_repeat_run(text: str) -> int:
    """The longest run of identical stripped lines, ignoring blank ones; at least 1."""
    return longest_run(list(filter(None, map(str.strip, text.splitlines()))))


def detect_repeat_token(
    text: str,
    base_max_repeats: int = 4,
    window_size: int = 500,
    cut_from_end: int = 0,
    scaling_factor: float = 3.0,
) -> bool:
    """Whether the text ends in too many copies of a unit of up to `window_size // 2` characters.

    A unit of length L may have `int(base_max_repeats * (1 + scaling_factor / L))` copies.
    """
    text = text[:-cut_from_end] if cut_from_end > 0 else text
    return excess_repeat(text, base_max_repeats, window_size, scaling_factor) is not None


def excess_repeat(
    text: str, base_max_repeats: int = 4, window_size: int = 500, scaling_factor: float = 3.0
) -> tuple[Repeat, int] | None:
    """What `detect_repeat_token` found: the repeat, and the fewest copies that are too many."""
    longest = min(window_size // 2, len(text))
    if longest < 1:
        return None
    # Only a unit that comes twice can be in excess, unless one copy is already too many.
    # The allowance is monotonic in the length, so that would show at the shortest or the longest.
    for length in (1, *_periods(text, longest), longest):
        needed = max(int(base_max_repeats * (1 + scaling_factor / length)) + 1, 1)
        if needed * length <= len(text) and text.endswith(text[-length:] * needed):
            return _repeat_at_end(text, length), needed
    return None


def tail_repeats(text: str) -> Iterator[Repeat]:
    """Each unit that the text ends in two or more copies of, shortest first."""
    text = text[-TAIL_CHARS:]
    explained = 0
    for length in _periods(text, UNIT_MAX_CHARS):
        if 2 * length > explained:  # else it is only a multiple of a shorter unit
            repeat = _repeat_at_end(text, length)
            explained = repeat.chars
            yield repeat


def redundancy(text: str, n: int) -> float:
    """`repetition_ratio` for characters, which needs no spaces between words."""
    total = len(text) - n + 1
    return 1 - len({text[i : i + n] for i in range(total)}) / total if total > n else 0.0


def longest_run(items: Sequence[str]) -> int:
    """The most equal items in a row; at least 1."""
    longest = run = 1
    previous = -2
    for index in compress(count(), map(eq, items, items[1:])):
        run = run + 1 if index == previous + 1 else 2
        longest = max(longest, run)
        previous = index
    return longest


def _periods(text: str, longest: int) -> Iterator[int]:
    """Each length L, ascending, at which the last L characters come twice.

    For L >= k, the last k characters must also stand L characters earlier. So a few calls of
    `rfind`, with ever longer needles, take the place of a comparison at every length.
    """
    size = len(text)
    longest = min(longest, size // 2)
    low = 1
    while low <= longest:
        high = min(4 * low - 1, longest)
        needle, first, end = text[-low:], size - high - low, size - low
        while (at := text.rfind(needle, first, end)) >= 0:
            length = size - low - at
            if text.endswith(text[-length:], 0, size - length):
                yield length
            end = at + low - 1
        low = high + 1


def _repeat_at_end(text: str, length: int) -> Repeat:
    unit, copies = text[-length:], 1
    while copies * length < TAIL_CHARS and text.endswith(unit, 0, len(text) - copies * length):
        copies += 1
    return Repeat(unit, copies)
