"""One outage, from its first failure to its cure, whoever cured it.

Times are on the wall clock. An outage ends at the first good reply, because probed cannot know
how much earlier the server recovered.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from probed.model.units import Hold, Incident, Outcome

# An outage's cause is a probe's cause, a warning's name, or one of these.
CRASH = "crash"
EXIT = "exit"  # the server stopped, with no sign that anybody asked it to
STOPPED = "stopped"  # stopped or restarted on purpose
DRILL = "drill"
RESTART = "restart"  # its unit was restarted because of another target
PLANNED = frozenset({STOPPED, DRILL})

# A stop that lasts longer than this is not part of a repair, and a longer gap in watching ends an
# outage.
BREAK_S = 900.0
INCIDENTS_MAX = 20  # listed by one outage


class Healer(StrEnum):
    """Who ended an outage."""

    PROBED = auto()
    SERVICE_MANAGER = auto()
    OPERATOR = auto()
    ITSELF = auto()  # no restart was seen
    UNKNOWN = auto()  # probed stopped watching before it ended


@dataclass(frozen=True, slots=True, kw_only=True)
class Outage:
    target: str
    began: float  # `target` and `began` identify an outage
    until: float  # its end, or while it is open, the latest time that the target was seen down
    cause: str
    reason: str = ""
    unit: str | None = None
    model: str = ""
    ended: bool = False
    healer: Healer = Healer.ITSELF  # who last touched the server
    notice_s: float | None = None  # from its beginning until it was confirmed and alerted
    holds: tuple[Hold, ...] = ()
    incidents: tuple[str, ...] = ()
    bad_replies: int | None = None  # users' bad replies; None if nothing reports them
    stopped_at: float | None = None  # when an operator stopped the server, if it is stopped now

    @property
    def down_s(self) -> float:
        return self.until - self.began

    @property
    def planned(self) -> bool:
        return self.cause in PLANNED


@dataclass(frozen=True, slots=True, kw_only=True)
class Downtime:
    """One observation of a target that is down."""

    target: str
    cause: str
    reason: str
    for_s: float = 0.0  # how long it is known to have been down
    starting_s: float = 0.0  # the server's uptime, if it has given no good reply since it started
    unit: str | None = None
    model: str = ""
    confirmed: bool = False
    stopped: bool = False  # on purpose, and not yet started again
    hold: Hold | None = None


def begin_or_extend(
    outage: Outage | None, seen: Downtime, now: float
) -> tuple[Outage | None, Outage]:
    """Begin or extend an outage. Returns any outage that this ends, and the one now open.

    A planned outage ends where a real failure begins, and a real one where a long stop begins.
    """
    if outage is None:
        return None, _extend(_begin(seen, now - seen.for_s), seen, now)
    if outage.planned and seen.cause not in PLANNED and seen.confirmed:
        return _split(outage, seen, now - max(seen.for_s, seen.starting_s), now)
    if outage.stopped_at and seen.stopped and now - outage.stopped_at > BREAK_S:
        return _split(outage, seen, outage.stopped_at, now)
    return None, _extend(outage, seen, now)


def end(outage: Outage, at: float) -> Outage:
    return replace(outage, until=max(at, outage.began), ended=True, stopped_at=None)


def end_unwatched(outage: Outage) -> Outage:
    """End an outage that probed stopped watching, at the time it was last seen."""
    return replace(end(outage, outage.until), healer=Healer.UNKNOWN)


def with_incident(outage: Outage, id: str) -> Outage:
    ids = tuple(dict.fromkeys((*outage.incidents, id)))
    return replace(outage, incidents=ids[-INCIDENTS_MAX:])


def _split(outage: Outage, seen: Downtime, at: float, now: float) -> tuple[Outage, Outage]:
    at = max(at, outage.began + 0.001)  # `began` must differ, since it is the key
    return end(outage, at), _extend(_begin(seen, at), seen, now)


def _begin(seen: Downtime, at: float) -> Outage:
    return Outage(
        target=seen.target,
        began=at,
        until=at,
        cause=seen.cause,
        reason=seen.reason,
        unit=seen.unit,
        model=seen.model,
        healer=Healer.OPERATOR if seen.cause == STOPPED else Healer.ITSELF,
    )


def _extend(outage: Outage, seen: Downtime, now: float) -> Outage:
    """Add an observation. The cause is fixed once confirmed, so a restart cannot overwrite it."""
    outage = replace(outage, until=max(now, outage.until))
    if outage.planned:
        return outage
    if outage.notice_s is None and seen.cause not in PLANNED:
        outage = replace(outage, cause=seen.cause, reason=seen.reason, model=seen.model)
        if seen.confirmed:
            outage = replace(outage, notice_s=outage.down_s)
    if seen.hold and seen.hold not in outage.holds:
        outage = replace(outage, holds=(*outage.holds, seen.hold))
    if seen.stopped:
        return replace(outage, stopped_at=outage.stopped_at or now, healer=Healer.OPERATOR)
    return replace(outage, stopped_at=None)


def from_incidents(incidents: Iterable[Incident]) -> Iterator[Outage]:
    """Reconstruct outages from incidents, oldest first, for a store of format 1."""
    uncured: dict[str, Outage] = {}
    for incident in incidents:
        outage = uncured.pop(incident.target, None)
        began = _first_failure(incident)
        if outage and began - outage.until > BREAK_S:
            yield end_unwatched(outage)
            outage = None
        outage = outage or Outage(
            target=incident.target,
            began=began,
            until=began,
            cause=incident.cause or RESTART,
            reason=incident.reason,
            unit=incident.unit,
            model=incident.model,
            healer=Healer.PROBED,
            notice_s=incident.at - began,
        )
        outage = with_incident(replace(outage, until=incident.at), incident.id)
        if incident.outcome is Outcome.CURED:
            yield end(outage, incident.at + (incident.recover_s or 0))
        else:
            uncured[incident.target] = outage
    yield from map(end_unwatched, uncured.values())


def _first_failure(incident: Incident) -> float:
    """When the incident's failures began. Its evidence may also hold much older ones."""
    began = incident.at
    for probe in reversed(incident.evidence.get("probes") or []):
        at = probe.get("at") if isinstance(probe, dict) else None
        if isinstance(at, int | float) and 0 <= began - at <= BREAK_S:
            began = at
    return began
