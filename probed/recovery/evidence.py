"""How one model's readings add up: excuses first, and only then a failure.

An excuse needs a witness and a deadline. Only a good reply erases a failure, though witnessed work
erases a silence. Grace excuses not answering, and never a wrong answer.
"""

from dataclasses import replace
from math import inf

from probed.model.causes import MISTAKES, SILENCE, Cause, Verdict
from probed.model.probes import AT_WORK, ProbeResult, Signs, Skip, Warn
from probed.model.units import GRACE_STRETCH, Policy
from probed.recovery.state import Condition, Grace, ModelEvidence
from probed.text import duration

FLAKY_WINDOW = 20
GRACE_STEP = 0.25  # of `grace`, from each sign of loading


def grace_from(began: float, policy: Policy, *, load: bool = False) -> Grace:
    return Grace(began, began + policy.grace_s, load)


def in_grace(track: ModelEvidence, now: float) -> bool:
    return track.grace is not None and now < track.grace.until


def sustained(track: ModelEvidence, policy: Policy) -> bool:
    return track.streak >= policy.failure_threshold or sum(track.recent) >= policy.flaky_threshold


def due(track: ModelEvidence, policy: Policy) -> ProbeResult | None:
    """The failure that calls for a restart now.

    Garbage stays on record while the server is busy: it may be streaming more of it to a user.
    """
    if not sustained(track, policy) or track.latest.skip or track.failure is None:
        return None
    up_again = track.failure.unanswered and track.latest.cause is Cause.OVERLOADED
    return None if up_again else track.failure


def carried(track: ModelEvidence, policy: Policy) -> ModelEvidence:
    """What outlives a load or a swap: wrong answers, but one short of a restart.

    So do silences, once load after load has excused them.
    """
    mute = track.latest.cause in SILENCE and track.latest.signs not in AT_WORK
    unanswered_loads = track.unanswered_loads + bool(mute and track.grace and track.grace.load)
    if unanswered_loads < policy.failure_threshold:
        track = _without_silences(track)
    streak, recent = track.streak, track.recent
    if sustained(track, policy):
        streak = min(streak, policy.failure_threshold - 1, policy.flaky_threshold - 1)
        recent = (True,) * streak
    wrong = min(track.wrong, streak)
    return ModelEvidence(
        failure=track.failure if streak else None,
        streak=streak,
        wrong=wrong,
        last_wrong=track.last_wrong if wrong else None,
        unanswered_loads=unanswered_loads,
        recent=recent,
    )


def _without_silences(track: ModelEvidence) -> ModelEvidence:
    """Less the failures of its streak that were for want of an answer."""
    if track.streak == track.wrong:
        return track
    recent = track.recent[: track.wrong - track.streak]
    return replace(track, failure=track.last_wrong, streak=track.wrong, recent=recent)


def all_garbage(track: ModelEvidence, policy: Policy) -> bool:
    cause = track.failure.cause if track.failure else None
    degenerate = cause is not None and cause.verdict is Verdict.DEGENERATE
    return degenerate and track.streak >= policy.failure_threshold


def starved(track: ModelEvidence, policy: Policy, now: float) -> str:
    """Why a person should hear of a model that only ever seems busy; "" while none need."""
    if _busy_s(track, now) >= policy.busy_limit_s:
        return "the server has been too busy for a probe for over `busy_limit`"
    if track.latest.signs is Signs.IDLE and _busy_s(track, now) >= policy.turn_wait_s:
        return "requests have been turned away for over `turn_wait`, although the engine is idle"
    if track.latest.signs is Signs.CONNECTED and _silent_s(track, now) >= policy.turn_wait_s:
        return (
            "no probe has been served for over `turn_wait`; others are connected and no sign of "
            "work can be read, so a restart waits until `busy_limit`"
        )
    return ""


def summary(track: ModelEvidence, policy: Policy) -> str:
    """A failure in plain words."""
    failure = track.failure
    if failure is None:
        return f"{sum(track.recent)} of the last {len(track.recent)} probes failed"
    what = failure.cause.in_words if failure.cause else failure.fatal_warning
    if not sustained(track, policy):
        count = f"{track.streak} of {policy.failure_threshold} in a row"
    elif track.streak < policy.failure_threshold:
        count = f"{sum(track.recent)} of the last {len(track.recent)} probes"
    else:
        count = f"{track.streak} probes in a row" if track.streak > 1 else "1 probe"
    return f"{what}, {count}: {failure.reason}"


def observe(
    track: ModelEvidence,
    reading: ProbeResult,
    policy: Policy,
    now: float,
    *,
    may_be_starting: bool = False,
) -> ModelEvidence:
    """`may_be_starting`: a server that is down may have been started anew, unseen."""
    if reading.skip is Skip.ASLEEP:
        return _asleep(track, reading, policy, now)
    track = _notice_load(track, reading, policy, now, may_be_starting)
    if reading.skip:
        return _skipped(track, reading)
    if reading.cause is None and reading.fatal_warning is None:
        return _passed(track, reading, policy)

    track = replace(track, latest=reading)
    if reading.cause is None:
        return _failed(replace(track, grace=None), reading)  # it did answer, so it has loaded
    grace = track.grace if in_grace(track, now) else None  # a server that gets this far has loaded
    if reading.cause in MISTAKES:
        return replace(
            carried(track, policy), condition=Condition.MISTAKE, latest=reading, grace=grace
        )
    if reading.signs is Signs.COUNTERS:
        return _busy(replace(track, grace=grace, silent_since=None), policy, now)
    if reading.cause is Cause.OVERLOADED:
        return _busy(replace(track, grace=grace), policy, now)
    if not reading.unanswered:
        grace = grace if grace and not grace.load else None
        if track.failure and track.failure.cause in SILENCE and track.failure.signs is Signs.NONE:
            track = _without_silences(track)  # they never had proof, and this lends them none
        return _failed(replace(track, grace=grace, silent_since=None), reading)
    return _unanswered(_stretch_grace(track, policy, now), policy, now)


def _asleep(
    track: ModelEvidence, reading: ProbeResult, policy: Policy, now: float
) -> ModelEvidence:
    if track.latest.down and not track.streak:
        track = replace(track, recent=())  # it has started, and no probe will come to say so
    grace = track.grace if track.grace and in_grace(track, now) and not track.grace.load else None
    return replace(carried(track, policy), condition=Condition.ASLEEP, latest=reading, grace=grace)


def _unanswered(track: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    if in_grace(track, now):
        loading = track.latest.cause is Cause.LOADING
        return replace(track, condition=Condition.LOADING if loading else Condition.FAILING)
    if track.latest.cause in SILENCE or track.latest.signs in {Signs.CONNECTED, Signs.BATCH}:
        return _silent(track, policy, now)
    return _failed(replace(track, silent_since=None), track.latest)


def _notice_load(
    track: ModelEvidence, reading: ProbeResult, policy: Policy, now: float, may_be_starting: bool
) -> ModelEvidence:
    """A load begins a grace only if the last one got as far as an answer."""
    answered = track.failure and not track.failure.unanswered
    if track.grace and (in_grace(track, now) or not answered):
        return track
    loading = reading.cause is Cause.LOADING
    loaded = reading.just_loaded and track.unanswered_loads < policy.failure_threshold
    if loaded or (loading and not reading.down):
        return replace(carried(track, policy), grace=grace_from(now, policy, load=True))
    # This start is only a guess, so it counts once towards flakiness, which then ends the guessing.
    recent = (*_without_outage(track, policy), True)[-FLAKY_WINDOW:]
    if reading.down and (loading or may_be_starting) and sum(recent) < policy.flaky_threshold:
        return ModelEvidence(grace=grace_from(now, policy), recent=recent)
    return track


def _skipped(track: ModelEvidence, reading: ProbeResult) -> ModelEvidence:
    if track.condition in {Condition.NEW, Condition.LOADING, Condition.ASLEEP}:
        return replace(track, condition=Condition.BUSY, latest=reading)
    # The last verdict stands, with its reason.
    latest = (
        reading if track.condition is Condition.OK else replace(track.latest, skip=reading.skip)
    )
    return replace(track, latest=latest)


def _passed(track: ModelEvidence, reading: ProbeResult, policy: Policy) -> ModelEvidence:
    recent = (*_without_outage(track, policy), False)[-FLAKY_WINDOW:]
    return ModelEvidence(condition=Condition.OK, latest=reading, recent=recent)


def _without_outage(track: ModelEvidence, policy: Policy) -> tuple[bool, ...]:
    """An outage that ended by itself counts once, or the next blip would pass for flakiness."""
    if track.streak < policy.failure_threshold:
        return track.recent
    return (*track.recent[: -track.streak], True)


def _failed(track: ModelEvidence, reading: ProbeResult) -> ModelEvidence:
    return replace(
        track,
        condition=Condition.FAILING,
        failure=reading,
        streak=track.streak + 1,
        wrong=track.wrong + (not reading.unanswered),
        last_wrong=track.last_wrong if reading.unanswered else reading,
        recent=(*track.recent, True)[-FLAKY_WINDOW:],
        busy_since=track.busy_since if reading.fatal_warning is Warn.STARVED else None,
    )


def _busy(track: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    if track.busy_since is None:
        track = replace(track, busy_since=now)
    if policy.restart_starved and _busy_s(track, now) >= policy.busy_limit_s:
        detail = f"no probe has been served for over {duration(policy.busy_limit_s)}"
        return _failed(track, ProbeResult(fatal_warning=Warn.STARVED, detail=detail))
    if track.latest.signs in AT_WORK:
        track = _without_silences(track)  # it is up and at work, so they are over
    return replace(track, condition=Condition.BUSY)


def _silent(track: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    """The weaker the excuse for a silence, the sooner it runs out."""
    if track.silent_since is None:
        track = replace(track, silent_since=now)
    signs, silent_s = track.latest.signs, _silent_s(track, now)
    if signs is Signs.INDIRECT and silent_s < policy.busy_limit_s:
        return _busy(track, policy, now)
    if signs is Signs.CONNECTED and silent_s < policy.busy_limit_s:
        return replace(track, condition=Condition.BUSY)
    if signs is Signs.STILL or silent_s >= policy.turn_wait_s:
        return _failed(track, track.latest)
    return replace(track, condition=Condition.BUSY if signs is Signs.BATCH else Condition.SILENT)


def _silent_s(track: ModelEvidence, now: float) -> float:
    return -inf if track.silent_since is None else now - track.silent_since


def _busy_s(track: ModelEvidence, now: float) -> float:
    return -inf if track.busy_since is None else now - track.busy_since


def _stretch_grace(track: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    # Failures that have counted since end it. Not the first, since a load shows only in two looks.
    over = track.streak > 1 and track.failure is not None and track.failure.unanswered
    if track.grace is None or over or track.latest.signs is not Signs.INDIRECT:
        return track
    began = track.grace.began
    wanted = max(track.grace.until, now + GRACE_STEP * policy.grace_s)
    until = min(wanted, began + GRACE_STRETCH * policy.grace_s)
    return replace(track, grace=replace(track.grace, until=until))
