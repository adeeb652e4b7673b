"""An alert, as it is stored and handed to every receiver."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import Self

import msgspec

from probed.model import Json

UNREADABLE = (KeyError, TypeError, ValueError, msgspec.ValidationError)  # from a damaged record


class Kind(StrEnum):
    UNHEALTHY = auto()
    RESTARTED = auto()
    HELD = auto()
    GAVE_UP = auto()
    MISCONFIGURED = auto()
    STOPPED = auto()

    # One for each warning, under its name.
    DRIFT = auto()
    SLOW = auto()
    CPU_FALLBACK = auto()
    SAMPLING_LOOP = auto()
    STARVED = auto()
    SPIKE = auto()
    TEMPLATE = auto()
    PROBE_RELOADS = auto()
    LOAD_FAILED = auto()
    PROXY_DOWN = auto()
    PROXY_UNRESPONSIVE = auto()
    PROXY_FAILING = auto()
    MEMORY = auto()
    DEEP = auto()
    TOOLS = auto()
    CANNOT_RESTART = auto()
    NEVER_PASSED = auto()
    RECURRING = auto()
    CORRUPTED_REQUESTS = auto()
    GPU = auto()

    # About probed itself.
    FLEET = auto()
    CONFIG = auto()

    # These close other alerts.
    RECOVERED = auto()
    CLEARED = auto()

    # One-off notices, which never stay open.
    CRASHED = auto()
    DEGENERATE_REPORT = auto()
    TEST = auto()

    @property
    def priority(self) -> int:
        """On Gotify's scale of 0 to 10."""
        return _PRIORITIES.get(self, 5)

    @property
    def severity(self) -> str:
        if self in {Kind.UNHEALTHY, Kind.HELD, Kind.GAVE_UP, Kind.STOPPED, Kind.PROXY_UNRESPONSIVE}:
            return "critical"
        return "info" if self in {Kind.RECOVERED, Kind.CLEARED, Kind.TEST} else "warning"


# These report something that happened, not a state, so no later alert makes them obsolete.
EVENTS = frozenset({Kind.RESTARTED, Kind.CRASHED, Kind.DEGENERATE_REPORT, Kind.TEST})
# Details for programs, which a message leaves out, and those that it gives unless it has said them.
_FOR_PROGRAMS = {"cause", "detail", "findings", "parameters", "hold", "crashes"}
_UNLESS_SAID = {"reply", "unit", "model"}
_SAID_CHARS = 40  # a sentence quotes only the start of a reply
_PRIORITIES = {
    Kind.GAVE_UP: 9,
    Kind.UNHEALTHY: 8,
    Kind.HELD: 8,
    Kind.STOPPED: 8,
    Kind.PROXY_UNRESPONSIVE: 8,
    Kind.SPIKE: 8,
    Kind.GPU: 8,
    Kind.CONFIG: 7,
    Kind.DEGENERATE_REPORT: 7,
    Kind.RESTARTED: 6,
    Kind.CRASHED: 6,
    Kind.MISCONFIGURED: 6,
    Kind.RECOVERED: 4,
    Kind.CLEARED: 2,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    id: str  # the same on every try, so that a receiver can drop a repeat
    kind: Kind
    at: float
    host: str
    target: str
    title: str
    details: Mapping[str, str]  # in reading order; each is one line without markup
    resolves: Mapping[Kind, float] = field(default_factory=dict)  # with the time each opened
    drill: bool = False

    @property
    def message(self) -> str:
        lines: list[str] = []
        for name, value in self.details.items():
            said = name in _UNLESS_SAID and _is_said(value, " ".join(lines))
            if not (said or name in _FOR_PROGRAMS):
                label = name.replace("_", " ").capitalize().replace("Gpu", "GPU")
                lines.append(f"{label}: {value}")
        return "\n".join(lines)

    def supersedes(self, earlier: "Alert") -> bool:
        """Whether `earlier` would mislead if it arrived after this one."""
        ours, theirs = (set(each.resolves or [each.kind]) for each in (self, earlier))
        return self.target == earlier.target and bool(ours & theirs - EVENTS)

    def to_json(self) -> Json:
        return {**asdict(self), "details": list(self.details.items())}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        """Raises one of UNREADABLE."""
        return msgspec.convert({**saved, "details": dict(saved["details"])}, cls)


def _is_said(value: str, text: str) -> bool:
    if value.startswith('"'):
        return value[:_SAID_CHARS] in text
    return re.search(rf"(?<!\S)\"?{re.escape(value)}(?![\w.:@-]*\w)", text) is not None
