"""One outage, from its first failure to its cure, whoever cured it.

Times are on the wall clock. An outage runs from the first failed probe to the first good reply,
because probed cannot know how much earlier the server broke or recovered. Time in which probed
did not watch is no part of it.
"""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from math import inf

from probed.history.stretches import TOUCH_S, Stretch, Stretches, clipped, joined, total
from probed.model.traffic import Cost
from probed.model.units import Hold

# An outage's cause is a probe's cause, a warning's name, or one of these.
CRASH = "crash"
EXIT = "exit"  # the server stopped, with no sign that anybody asked it to
STOPPED = "stopped"  # stopped or restarted on purpose
DRILL = "drill"
RESTART = "restart"  # its unit was restarted because of another target
MISCONFIGURED = "misconfigured"  # probed could not tell how the server was

# A stop that lasts longer than this is not part of a repair, and a longer gap in watching ends an
# outage.
BREAK_S = 900.0
INCIDENTS_MAX = 20  # listed by one outage


class OutageKind(StrEnum):
    """Only a fault is time down. The others are neither up nor down."""

    FAULT = auto()
    PLANNED = auto()
    MISCONFIGURED = auto()


def kind_of(cause: str) -> OutageKind:
    if cause == MISCONFIGURED:
        return OutageKind.MISCONFIGURED
    return OutageKind.PLANNED if cause in {STOPPED, DRILL} else OutageKind.FAULT


class Healer(StrEnum):
    """Who ended an outage."""

    PROBED = auto()
    SERVICE_MANAGER = auto()
    OPERATOR = auto()
    ITSELF = auto()  # no restart was seen
    UNKNOWN = auto()  # probed did not see it end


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
    # Records of 0.2.0 lack the rest.
    watched: Stretches | None = None  # the parts of it that probed saw
    last_good: float | None = None  # the last good probe before it
    notice_max_s: float | None = None  # from that probe until it was confirmed
    symptoms: tuple[str, ...] = ()  # the causes of its failed probes, in order, each once
    restarts_failed: int | None = None  # attempts that failed, or did not cure it
    cost: Cost | None = None  # None if no proxy reported
    cost_partial: bool = False  # the proxy's count of some of it is missing

    @property
    def kind(self) -> OutageKind:
        return kind_of(self.cause)

    @property
    def causes(self) -> tuple[str, ...]:
        return self.symptoms if self.cause in self.symptoms else (self.cause, *self.symptoms)

    @property
    def stretches(self) -> Stretches:
        if self.watched is None:
            return (Stretch(self.began, self.until, self.until - self.began),)
        return self.watched

    @property
    def down_s(self) -> float:
        return total(self.stretches)

    @property
    def unwatched_s(self) -> float:
        missing_s = self.until - self.began - self.down_s
        return missing_s if missing_s > 2 * TOUCH_S else 0

    @property
    def down_max_s(self) -> float | None:
        """Its length, if the fault began just after the last good probe."""
        if self.last_good is None:
            return None
        return self.down_s + self.unwatched_s + self.began - self.last_good


@dataclass(frozen=True, slots=True, kw_only=True)
class Downtime:
    """One observation of a target that is down."""

    target: str
    cause: str
    reason: str
    symptom: str = ""  # what failed; empty where a restart or a stop explains it
    for_s: float = 0.0  # how long it is known to have been down
    starting_s: float = 0.0  # the server's uptime, if it has given no good reply since it started
    good_s: float | None = None  # how long ago the last good probe was, if that dates the fault
    only_deep: bool = False  # the usual probes pass meanwhile, so they do not date it
    unit: str | None = None
    model: str = ""
    confirmed: bool = False
    stopped: bool = False  # on purpose, and not yet started again
    hold: Hold | None = None


def begin_or_extend(
    outage: Outage | None, seen: Downtime, now: float
) -> tuple[Outage | None, Outage]:
    """Begin an outage, or add to one that has lasted until `now`.

    Returns any outage that this ends, and the one now open. A planned outage ends where a real
    failure begins, and a real one where a long stop begins. A misconfiguration is a record of its
    own, unless it explains failures that were not yet confirmed.
    """
    if outage is None:
        watched = (Stretch.of_time(seen.for_s, now),)
        return None, _extend(_begin(seen, now - seen.for_s, now, watched), seen, now)
    kind = kind_of(seen.cause)
    if kind is OutageKind.MISCONFIGURED and outage.kind is OutageKind.FAULT:
        if outage.notice_s is not None:
            return _split(replace(outage, healer=Healer.UNKNOWN), seen, now, now)
        outage = replace(outage, cause=seen.cause, reason=seen.reason)
    if kind is not outage.kind and OutageKind.MISCONFIGURED in (kind, outage.kind):
        return _split(outage, seen, now - seen.for_s, now)
    if outage.kind is OutageKind.PLANNED and kind is OutageKind.FAULT and seen.confirmed:
        return _split(outage, seen, now - max(seen.for_s, seen.starting_s), now)
    if outage.stopped_at and seen.stopped and now - outage.stopped_at > BREAK_S:
        return _split(outage, seen, outage.stopped_at, now)
    return None, _extend(outage, seen, now)


def lasted(outage: Outage, part: Stretch) -> Outage:
    """The outage, after probed has watched it for one more stretch."""
    watched = joined((*outage.stretches, part))
    return replace(outage, until=max(outage.until, part.last), watched=watched)


def goes_on(outage: Outage, now: float) -> bool:
    """Whether a failure at `now`, after a gap in watching, still belongs to this outage."""
    return -TOUCH_S <= now - outage.until <= BREAK_S


def end(outage: Outage) -> Outage:
    return replace(outage, ended=True, stopped_at=None)


def end_unwatched(outage: Outage) -> Outage:
    """End an outage that probed stopped watching, at the time it was last seen."""
    return replace(end(outage), healer=Healer.UNKNOWN)


def with_incident(outage: Outage, id: str) -> Outage:
    ids = tuple(dict.fromkeys((*outage.incidents, id)))
    return replace(outage, incidents=ids[-INCIDENTS_MAX:])


def with_symptom(outage: Outage, symptom: str) -> Outage:
    known = not symptom or symptom in outage.symptoms
    return outage if known else replace(outage, symptoms=(*outage.symptoms, symptom))


def with_failed_restart(outage: Outage) -> Outage:
    count = outage.restarts_failed
    return outage if count is None else replace(outage, restarts_failed=count + 1)


def _split(outage: Outage, seen: Downtime, at: float, now: float) -> tuple[Outage, Outage]:
    at = max(at, outage.began + 0.001)  # `began` must differ, since it is the key
    before, after = clipped(outage.stretches, -inf, at), clipped(outage.stretches, at, inf)
    earlier = end(replace(outage, until=at, watched=before))
    return earlier, _extend(_begin(seen, at, now, after), seen, now)


def _begin(seen: Downtime, at: float, now: float, watched: Stretches) -> Outage:
    dated = kind_of(seen.cause) is OutageKind.FAULT and not seen.only_deep
    return Outage(
        target=seen.target,
        began=at,
        until=max(at, now),
        watched=watched,
        last_good=min(now - seen.good_s, at) if dated and seen.good_s is not None else None,
        cause=seen.cause,
        reason=seen.reason,
        unit=seen.unit,
        model=seen.model,
        healer=Healer.OPERATOR if seen.cause == STOPPED else Healer.ITSELF,
        restarts_failed=0,
    )


def _extend(outage: Outage, seen: Downtime, now: float) -> Outage:
    """Add an observation. The cause is fixed once confirmed, so a restart cannot overwrite it."""
    if outage.kind is OutageKind.PLANNED:
        return outage
    outage = with_symptom(outage, seen.symptom)
    if outage.notice_s is None and kind_of(seen.cause) is OutageKind.FAULT:
        outage = replace(outage, cause=seen.cause, reason=seen.reason, model=seen.model)
        if seen.confirmed:
            outage = replace(outage, notice_s=outage.down_s, notice_max_s=outage.down_max_s)
    if seen.hold and seen.hold not in outage.holds:
        outage = replace(outage, holds=(*outage.holds, seen.hold))
    if seen.stopped:
        return replace(outage, stopped_at=outage.stopped_at or now, healer=Healer.OPERATOR)
    return replace(outage, stopped_at=None)
