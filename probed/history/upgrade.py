"""Outages and days for a store of 0.1.0, which kept only its incidents and its latest probes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

from probed.history import outages
from probed.history.outages import BREAK_S, Healer, Outage, end, end_unwatched
from probed.history.stretches import Stretch
from probed.history.summary import Day, Mean, days_watched
from probed.model.causes import SILENCE, Verdict
from probed.model.status import Sample, State
from probed.model.units import Incident, Outcome

GAP_MIN_S = 60.0


def from_incidents(incidents: Iterable[Incident]) -> Iterator[Outage]:
    """The outages that led to these incidents, which come oldest first."""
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
            cause=incident.cause or outages.RESTART,
            reason=incident.reason,
            unit=incident.unit,
            model=incident.model,
            healer=Healer.PROBED,
            notice_s=incident.at - began,
            restarts_failed=0,
        )
        outage = outages.with_incident(replace(outage, until=incident.at), incident.id)
        if incident.outcome in {Outcome.NOT_CURED, Outcome.FAILED}:
            outage = outages.with_failed_restart(outage)
        if incident.outcome is Outcome.CURED:
            yield end(replace(outage, until=incident.at + (incident.recover_s or 0)))
        else:
            uncured[incident.target] = outage
    yield from map(end_unwatched, uncured.values())


def days_from_samples(samples: Sequence[Sample], known: Sequence[Outage] = ()) -> Iterator[Day]:
    """Parts of days. The time between two probes was watched, unless it is far too long."""
    most_s = max_gap_s(samples)
    for sample, following in pairwise(samples):
        if _watched(sample, following, most_s, known):
            yield from days_watched(Stretch(sample.at, following.at, following.at - sample.at))
    for sample in samples:
        good = sample.cause is None
        yield Day(
            first=sample.at,
            last=sample.at,
            watched=(),
            first_token_s=Mean.of(sample.first_token_s if good else None),
            tokens_per_s=Mean.of(sample.tokens_per_s if good else None),
        )


def outages_from_samples(
    target: str, samples: Sequence[Sample], known: Sequence[Outage]
) -> list[Outage]:
    """The outages that the probes show. Those `known` from incidents lend them their details."""
    found, unmatched = [], list(known)
    for outage in _runs_of_failures(target, samples, known):
        same = [o for o in unmatched if o.until >= outage.began and o.began <= outage.until]
        if same and outage.kind is outages.OutageKind.FAULT:
            unmatched = [each for each in unmatched if each not in same]
            found.append(_with_details(outage, same, older=same[0].began < samples[0].at))
        else:
            found.append(outage)
    return unmatched + found


def max_gap_s(samples: Sequence[Sample]) -> float:
    """How long a probe's result can hold: three usual intervals."""
    gaps = [after.at - before.at for before, after in pairwise(samples) if before.cause is None]
    return max(GAP_MIN_S, 3 * median(gaps)) if gaps else GAP_MIN_S


def _watched(sample: Sample, following: Sample, most_s: float, known: Sequence[Outage]) -> bool:
    """A sample is stored only when a probe ends, so a hang or a restart leaves longer gaps."""
    gap_s = following.at - sample.at
    if not sample.cause or not most_s < gap_s <= BREAK_S:
        return 0 <= gap_s <= most_s
    middle = sample.at + gap_s / 2
    return following.cause in SILENCE or any(o.began <= middle <= o.until for o in known)


def _runs_of_failures(
    target: str, samples: Sequence[Sample], known: Sequence[Outage]
) -> Iterator[Outage]:
    most_s, outage, last_good = max_gap_s(samples), None, None
    for before, sample in pairwise([*samples[:1], *samples]):
        if outage and not _watched(before, sample, most_s, known):
            yield end_unwatched(outage)
            outage = None
        cause = _cause(sample, outage)
        if outage:
            outage = replace(outage, until=sample.at)
            if cause is None or outages.kind_of(cause) is not outage.kind:
                yield end_unwatched(outage) if cause else end(outage)
                outage = None
        if cause is None:
            last_good = None if sample.cause else sample.at
            continue
        outage = outage or Outage(
            target=target,
            began=sample.at,
            until=sample.at,
            cause=cause,
            last_good=last_good,
            healer=Healer.OPERATOR if cause == outages.STOPPED else Healer.ITSELF,
        )
        last_good = None
        if (
            outage.kind is outages.OutageKind.FAULT
            and outage.notice_s is None
            and not sample.state.ok
        ):
            outage = replace(outage, notice_s=outage.down_s, notice_max_s=outage.down_max_s)
    if outage:
        yield end_unwatched(outage)


def _cause(sample: Sample, outage: Outage | None) -> str | None:
    """Why the target was not up at this probe, or None if it was."""
    if sample.state is State.MISCONFIGURED:
        return outages.MISCONFIGURED
    if sample.state is State.STOPPED:
        return outages.STOPPED
    if sample.cause is None or sample.state in {State.BUSY, State.ASLEEP}:
        return None
    if sample.state is State.STARTING and sample.cause.verdict is not Verdict.DEGENERATE:
        return outage.cause if outage else outages.STOPPED
    return sample.cause


def _with_details(outage: Outage, same: Sequence[Outage], *, older: bool) -> Outage:
    """`older`: it began before the oldest probe that is still on record."""
    first, failed = same[0], [each.restarts_failed for each in same]
    ids = tuple(id for each in same for id in each.incidents)
    cured = same[-1].healer is Healer.PROBED and outage.healer is Healer.ITSELF
    return replace(
        outage,
        began=first.began if older else outage.began,
        notice_s=first.notice_s if older else outage.notice_s,
        reason=first.reason,
        unit=first.unit,
        model=first.model,
        incidents=ids[-outages.INCIDENTS_MAX :],
        healer=Healer.PROBED if cured else outage.healer,
        restarts_failed=None if None in failed else sum(filter(None, failed)),
    )


def _first_failure(incident: Incident) -> float:
    """When the incident's failures began. Its evidence may also hold much older ones."""
    began = incident.at
    for probe in reversed(incident.evidence.get("probes") or []):
        at = probe.get("at") if isinstance(probe, dict) else None
        if isinstance(at, int | float) and 0 <= began - at <= BREAK_S:
            began = at
    return began
