"""One outage, from its first failure to its cure, whoever cured it.

Times are on the wall clock. An outage ends at the first good reply, since no earlier moment is
known.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from probed.model.units import Hold, Incident, Outcome

# Causes beside those of a probe, and the names of warnings.
CRASH = "crash"
EXIT = "exit"  # it stopped, and nobody was seen to ask for that
STOPPED = "stopped"  # or started anew, on purpose
DRILL = "drill"
RESTART = "restart"  # of its unit, for another target
PLANNED = frozenset({STOPPED, DRILL})

# After this long, a stop is no longer part of a repair, and a gap in the watch ends an outage.
BREAK_S = 900.0
INCIDENTS_MAX = 20  # named by one outage


class Healer(StrEnum):
    PROBED = auto()
    SERVICE_MANAGER = auto()
    OPERATOR = auto()
    ITSELF = auto()  # no restart was seen
    UNKNOWN = auto()  # probed lost sight of it


@dataclass(frozen=True, slots=True, kw_only=True)
class Outage:
    target: str
    began: float  # with the target, its identity
    until: float  # its end, or when it was last seen to last
    cause: str
    reason: str = ""
    unit: str | None = None
    model: str = ""
    ended: bool = False
    healer: Healer = Healer.ITSELF  # who last touched the server
    notice_s: float | None = None  # until it was confirmed, and people were told
    holds: tuple[Hold, ...] = ()
    incidents: tuple[str, ...] = ()
    bad_replies: int | None = None  # None: no proxy or application reports them
    stopped_at: float | None = None  # since when it has been stopped on purpose

    @property
    def down_s(self) -> float:
        return self.until - self.began

    @property
    def planned(self) -> bool:
        return self.cause in PLANNED


@dataclass(frozen=True, slots=True, kw_only=True)
class Downtime:
    """One look at a target that is down."""

    target: str
    cause: str
    reason: str
    for_s: float = 0.0  # how long it has been so, as far as is known
    starting_s: float = 0.0  # since its server started, if that has given no good reply
    unit: str | None = None
    model: str = ""
    confirmed: bool = False
    stopped: bool = False  # on purpose, and not yet started again
    hold: Hold | None = None


def still_down(outage: Outage | None, seen: Downtime, now: float) -> tuple[Outage | None, Outage]:
    """An outage that has ended with this look, if any, and the one that is open."""
    if outage is None:
        return None, _followed(_begun(seen, now - seen.for_s), seen, now)
    if outage.planned and seen.cause not in PLANNED and seen.confirmed:
        return _parted(outage, seen, now - max(seen.for_s, seen.starting_s), now)
    if outage.stopped_at and seen.stopped and now - outage.stopped_at > BREAK_S:
        return _parted(outage, seen, outage.stopped_at, now)
    return None, _followed(outage, seen, now)


def end(outage: Outage, at: float) -> Outage:
    return replace(outage, until=max(at, outage.began), ended=True, stopped_at=None)


def lost_sight(outage: Outage) -> Outage:
    """probed stopped watching, so the outage ends where it was last seen."""
    return replace(end(outage, outage.until), healer=Healer.UNKNOWN)


def with_incident(outage: Outage, id: str) -> Outage:
    ids = tuple(dict.fromkeys((*outage.incidents, id)))
    return replace(outage, incidents=ids[-INCIDENTS_MAX:])


def _parted(outage: Outage, seen: Downtime, at: float, now: float) -> tuple[Outage, Outage]:
    at = max(at, outage.began + 0.001)  # no two begin together
    return end(outage, at), _followed(_begun(seen, at), seen, now)


def _begun(seen: Downtime, at: float) -> Outage:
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


def _followed(outage: Outage, seen: Downtime, now: float) -> Outage:
    """The cause is the one that was confirmed, and not what a restart then looks like."""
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
    """What a store that kept no outages tells of them. `incidents` come oldest first."""
    uncured: dict[str, Outage] = {}
    for incident in incidents:
        outage = uncured.pop(incident.target, None)
        began = _first_failure(incident)
        if outage and began - outage.until > BREAK_S:
            yield lost_sight(outage)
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
    yield from map(lost_sight, uncured.values())


def _first_failure(incident: Incident) -> float:
    """The evidence also holds failures from long before, which a good reply has since erased."""
    began = incident.at
    for probe in reversed(incident.evidence.get("probes") or []):
        at = probe.get("at") if isinstance(probe, dict) else None
        if isinstance(at, int | float) and 0 <= began - at <= BREAK_S:
            began = at
    return began
