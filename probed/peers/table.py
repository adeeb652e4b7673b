"""The rows of several boxes as one table, worst first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from probed.model import Json
from probed.model.status import State
from probed.text import rfc3339

SCHEMA = 1


class Level(StrEnum):
    """Listed from worst to best."""

    ATTENTION = auto()
    UNKNOWN = auto()  # the box is still being asked
    WATCH = auto()
    WELL = auto()


class BoxState(StrEnum):
    """What a row can say in place of a target's state."""

    NO_ANSWER = auto()
    UNREADABLE = auto()
    STALLED = auto()
    STALE = auto()
    GPU_FAULT = auto()
    PROBLEM = auto()
    NO_TARGETS = auto()
    UNKNOWN = auto()
    ASKING = auto()
    MORE = auto()


_LEVEL_RANKS = {level: rank for rank, level in enumerate(Level)}
# The other states rank alike, so that no row jumps when its target turns busy.
_WORST_FIRST: tuple[str, ...] = (
    State.GAVE_UP,
    State.UNHEALTHY,
    BoxState.NO_ANSWER,
    BoxState.UNREADABLE,
    BoxState.STALLED,
    BoxState.STALE,
    BoxState.GPU_FAULT,
    State.RESTARTING,
    State.MISCONFIGURED,
    State.STOPPED,
    State.SUSPECT,
    State.STARTING,
)
_STATE_RANKS = {state: rank for rank, state in enumerate(_WORST_FIRST)}


@dataclass(frozen=True, slots=True)
class BoxRow:
    state: str
    level: Level
    why: str
    target: str | None = None  # None: it is about the box itself
    since: float | None = None  # on this machine's wall clock

    @property
    def rank(self) -> tuple[int, int]:
        """The worst has the lowest."""
        return _LEVEL_RANKS[self.level], _STATE_RANKS.get(self.state, len(_STATE_RANKS))


@dataclass(frozen=True, slots=True)
class BoxView:
    rows: tuple[BoxRow, ...]  # worst first, and never none
    url: str | None = None  # None: this box
    host: str = ""  # as it names itself
    instance: str = ""

    @property
    def answered(self) -> bool:
        return self.rows[0].state not in (BoxState.NO_ANSWER, BoxState.ASKING)

    @property
    def address(self) -> str:
        return (self.url or "").partition("://")[2].removesuffix(":9741")


def table(boxes: Sequence[BoxView], now: float) -> Json:
    """The answer of `GET /peers`."""
    rows = [(row, box) for box in _named(_once_each(boxes)) for row in box.rows]
    rows.sort(key=lambda each: (each[0].rank, each[1].host))
    return {
        "schema": SCHEMA,
        "time": rfc3339(now),
        **summary(row.level for row, _ in rows),
        "rows": [
            {
                "host": box.host,
                "url": box.url,
                "target": row.target,
                "state": row.state,
                "level": row.level,
                "since": None if row.since is None else rfc3339(row.since),
                "why": row.why,
            }
            for row, box in rows
        ],
    }


def summary(levels: Iterable[str]) -> Json:
    present = set(levels)
    worst = next((level for level in Level if level in present), Level.UNKNOWN)
    return {"level": worst, "ok": worst is Level.WELL}


def _once_each(boxes: Sequence[BoxView]) -> list[BoxView]:
    """Of several addresses of one probed, keep the worst news, so that no box can hide another."""
    kept: dict[object, BoxView] = {}
    for box in boxes:
        key = (box.instance, box.host) if box.instance else box.url
        first = kept.setdefault(key, box)
        if first.url is not None and box.rows[0].rank < first.rows[0].rank:
            kept[key] = box
    return list(kept.values())


def _named(boxes: Sequence[BoxView]) -> Iterator[BoxView]:
    """Give each a name that no other has. An older or silent box has only its address."""
    counts = Counter(box.host or box.address for box in boxes)
    for box in boxes:
        shared = box.host and box.url and counts[box.host] > 1
        host = f"{box.host} ({box.address})" if shared else box.host or box.address
        yield replace(box, host=host)
