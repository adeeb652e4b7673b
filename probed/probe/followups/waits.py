"""How long probed leaves off a request that did harm, before it tries it again.

The wait grows each time. It is stored, by the wall clock, so that no restart cuts it short.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

HOUR_S = 3600.0
GROWTH = 4
EARLY_SHARE = 1 / 12  # of a wait; after that much, a user's garbage may end it
FORGET_S = 14 * 24 * HOUR_S  # harm after this long without any starts from the first wait


class Harm(StrEnum):
    """Each value is a key in the store."""

    RELOADS = auto()  # any probe reloads the model
    OPTIONS = auto()  # logprobs or the thinking switch break the request, or the server
    LONG_PROMPT = auto()  # the default long prompt got an error, or no reply in time
    TOOL_CALL = auto()  # the tool probe crashed or hung the server


_FIRST_AND_LONGEST_S = {
    Harm.RELOADS: (HOUR_S, 24 * HOUR_S),
    Harm.OPTIONS: (HOUR_S, 7 * 24 * HOUR_S),
    Harm.LONG_PROMPT: (6 * HOUR_S, 7 * 24 * HOUR_S),
    Harm.TOOL_CALL: (6 * HOUR_S, 7 * 24 * HOUR_S),
}


@dataclass(frozen=True, slots=True)
class HarmWait:
    since: float
    length_s: float

    def over(self, wall: float, share: float = 1) -> bool:
        """Whether this share of it has passed. A clock that is set far back ends it too."""
        return abs(wall - self.since) >= share * self.length_s


def has_recurred(harm: Harm, wait: HarmWait) -> bool:
    first_s, _ = _FIRST_AND_LONGEST_S[harm]
    return wait.length_s > first_s


def after_harm(harm: Harm, last: HarmWait | None, wall: float) -> HarmWait:
    first_s, longest_s = _FIRST_AND_LONGEST_S[harm]
    if last is None or abs(wall - last.since) > FORGET_S:
        return HarmWait(wall, first_s)
    if not last.over(wall, EARLY_SHARE):
        return last  # it is the same incident, and no new try
    return HarmWait(wall, min(GROWTH * last.length_s, longest_s))
