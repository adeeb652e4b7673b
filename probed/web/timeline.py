"""`/history` as JSON: a target's probes in equal slots of time, for the page."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from probed.history.stretches import TOUCH_S
from probed.history.summary import TargetSummary, known_median
from probed.history.upgrade import max_gap_s
from probed.model import Json
from probed.model.causes import Verdict
from probed.model.status import Sample, State
from probed.text import rfc3339
from probed.web.report_views import share
from probed.web.views import SCHEMA, number

SLOTS = 90
LOOK_BACK_S = 3600.0
_UNRATED = {State.ASLEEP, State.STOPPED, State.MISCONFIGURED}  # neither up nor down


@dataclass(slots=True)
class _Slot:
    worst: Sample | None = None
    probes: list[Sample] = field(default_factory=list)


def timeline(
    samples: Sequence[Sample], start: float, end: float, record: TargetSummary | None
) -> Json:
    """The slots, taking each probe's result to hold until the next, while probed watched.

    So `samples` should begin `LOOK_BACK_S` before `start`. `record` is the report for the same
    range, or None if the store cannot be read.
    """
    samples = sorted((s for s in samples if s.at <= end), key=lambda sample: sample.at)
    slot_s = (end - start) / SLOTS
    slots = [_Slot() for _ in range(SLOTS)]
    holds_s = max_gap_s(samples)
    for sample, following in zip(samples, [*(s.at for s in samples[1:]), end], strict=False):
        since = max(sample.at, start)
        until = min(following, sample.at + holds_s, _watched_until(record, since, end))
        first = min(int((since - start) / slot_s), SLOTS - 1)
        if sample.at >= start:
            slots[first].probes.append(sample)
        elif until <= start:
            continue
        for slot in slots[first : int((until - start) / slot_s) + 1]:
            if slot.worst is None or _severity(sample) >= _severity(slot.worst):
                slot.worst = sample
    return {
        "schema": SCHEMA,
        "start": rfc3339(start),
        "slot_s": slot_s,
        "probes": sum(len(slot.probes) for slot in slots),
        "availability": share(record.availability) if record else None,
        "slots": [_slot(slot) for slot in slots],
    }


def _watched_until(record: TargetSummary | None, at: float, end: float) -> float:
    """For how long after `at` probed watched without a break."""
    if record is None:
        return end
    around = (each.last for each in record.watched if each.first - TOUCH_S <= at <= each.last)
    return max(around, default=at)


def _failed(sample: Sample) -> bool:
    return sample.cause is not None and sample.state not in {State.BUSY, *_UNRATED}


def _severity(sample: Sample) -> tuple[bool, bool, bool]:
    # The fault that led to a restart says more than the refusals during it, and so does garbage.
    garbage = sample.cause is not None and sample.cause.verdict is Verdict.DEGENERATE
    coming_up = sample.state in (State.STARTING, State.RESTARTING) and not garbage
    return _failed(sample), sample.cause is not None, not coming_up


def _slot(slot: _Slot) -> Json | None:
    if slot.worst is None:
        return None
    cause = slot.worst.cause
    good = [probe for probe in slot.probes if probe.cause is None]
    return {
        "state": slot.worst.state,
        "verdict": cause.verdict if cause else "ok",
        "cause": cause,
        "probes": len(slot.probes),
        "first_token_s": number(known_median([probe.first_token_s for probe in good])),
        "tokens_per_s": number(known_median([probe.tokens_per_s for probe in good])),
    }
