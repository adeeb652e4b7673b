"""How one model's probe results add up to a sustained failure.

A result counts as a failure only if nothing excuses it, and every excuse has a deadline. Grace
excuses not answering, but never a wrong answer, and confirmed garbage ends it. Only a good reply
erases a failure, except that work which probed saw erases earlier silences.

Extra rounds, such as those that users' errors bring, never shorten probed's patience. They confirm
garbage at once, but other failures no faster than the plain schedule, and show no flakiness.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf

from probed.activity.deadlines import Deadlines, Patience, deadlines
from probed.model.causes import MISTAKES, SILENCE, Cause, Verdict
from probed.model.probes import AT_WORK, COMPUTING, ProbeResult, Signs, Skip, Warn
from probed.model.units import GRACE_STRETCH, Policy
from probed.text import duration

FLAKY_WINDOW = 20  # the latest scheduled probes, among which `flaky_threshold` counts failures
GRACE_STEP = 0.25  # each sign of loading leaves at least this share of `grace`


class Condition(Enum):
    """What a model's latest result came to."""

    NEW = auto()  # not probed yet in this run
    OK = auto()
    LOADING = auto()
    FAILING = auto()
    SILENT = auto()  # no answer, and nothing shows whether it is busy or hung
    BUSY = auto()
    ASLEEP = auto()
    MISTAKE = auto()  # probed's request or config is wrong
    UNPROVEN = auto()  # it fails a rule, and has never passed: it may be no chat model


# The server is up, and the model is as well as it has ever been.
UP = frozenset({Condition.OK, Condition.UNPROVEN, Condition.ASLEEP})


@dataclass(frozen=True, slots=True)
class Grace:
    began: float
    until: float
    load: bool = False  # only a model is loading, not the server: any answer ends this grace
    by_work: bool = False  # nothing but work behind a bare 503 suggested a start


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelEvidence:
    """The evidence about one model."""

    condition: Condition = Condition.NEW
    latest: ProbeResult = field(default_factory=ProbeResult)
    # Kept after it runs out, so that a server that never gets going cannot earn another.
    grace: Grace | None = None
    streak: int = 0  # failures in a row
    failure: ProbeResult | None = None  # the last of them
    wrong: int = 0  # how many of them were wrong answers; the rest got no answer
    last_wrong: ProbeResult | None = None
    garbage: int = 0  # how many of them were degenerate, since the model last loaded
    extra: int = 0  # how many of them extra rounds found; those are not in `recent`
    unanswered_loads: int = 0  # times in a row that it loaded, and left again without an answer
    recent: tuple[bool, ...] = ()  # the latest scheduled probes; True for a failure
    silent_since: float | None = None
    alone_since: float | None = None  # since when it has computed in silence, for nobody else
    busy_since: float | None = None

    @property
    def sound(self) -> bool:
        up = self.condition in {Condition.OK, Condition.BUSY, Condition.ASLEEP}
        return up and not self.failing

    @property
    def failing(self) -> bool:
        return self.streak > 0 and self.condition not in {Condition.ASLEEP, Condition.MISTAKE}

    def in_grace(self, now: float) -> bool:
        return self.grace is not None and now < self.grace.until

    def starting(self, now: float) -> bool:
        return self.in_grace(now) and (self.latest.down or self.latest.cause is Cause.LOADING)

    def sustained(self, policy: Policy) -> bool:
        """Whether enough probes have failed: in a row, or among the recent ones."""
        return self.streak >= policy.failure_threshold or sum(self.recent) >= policy.flaky_threshold

    def calls_for_restart(self, policy: Policy) -> bool:
        """Garbage calls for one even while the server is busy: it may be streaming more of it."""
        if not self.sustained(policy) or self.latest.skip or self.failure is None:
            return False
        up_again = self.failure.unanswered and self.latest.cause is Cause.OVERLOADED
        return not up_again

    def all_garbage(self, policy: Policy) -> bool:
        degenerate = self.failure is not None and self.failure.verdict is Verdict.DEGENERATE
        return degenerate and self.streak >= policy.failure_threshold

    def deadlines(self, policy: Policy) -> Deadlines:
        return deadlines(self.latest.signs, Patience(policy.turn_wait_s, policy.busy_limit_s))

    def summary(self, policy: Policy, server: str | None) -> str:
        """Its failure in plain words. `server` is the unit's name."""
        flaky = f"{sum(self.recent)} of the last {len(self.recent)} probes"
        if (failure := self.failure) is None:
            return f"{flaky} failed"
        if failure.cause is Cause.CRASH_LOOP:
            return f"{server or 'the server'} exits soon after each start"
        what = failure.cause.in_words if failure.cause else f"the warning {failure.fatal_warning}"
        if not self.sustained(policy):
            return f"{what}: {failure.reason}"
        if self.streak < policy.failure_threshold:
            count = flaky
        else:
            count = f"{self.streak} probes in a row" if self.streak > 1 else "1 probe"
        return f"{what}, {count}: {failure.reason}"

    def starved(self, policy: Policy, now: float) -> str:
        """The text of the warning `starved`, for a model that only ever seems busy, or ""."""
        if self.busy_since is None and self.silent_since is None:
            return ""
        signs, warn_s = self.latest.signs, self.deadlines(policy).warn
        limit = duration(policy.busy_limit_s)
        if _since(self.busy_since, now) >= policy.busy_limit_s:
            return f"the server has been too busy to answer a probe for over {limit}"
        if signs is Signs.IDLE and _since(self.busy_since, now) >= warn_s:
            return f"the server is idle, yet has turned requests away for over {duration(warn_s)}"
        if signs is Signs.CONNECTED and _since(self.silent_since, now) >= warn_s:
            return (
                f"no probe has been answered for over {duration(warn_s)}; it may be serving other "
                f"clients, so probed restarts it only after {limit}"
            )
        return ""


def grace_from(began: float, policy: Policy, *, load: bool = False) -> Grace:
    return Grace(began, began + policy.grace_s, load)


def add_result(
    evidence: ModelEvidence,
    result: ProbeResult,
    policy: Policy,
    now: float,
    *,
    may_be_starting: bool = False,
) -> ModelEvidence:
    """The evidence after one more result.

    `may_be_starting`: if the server is down, somebody may have restarted it without probed seeing.
    """
    if result.skip is Skip.ASLEEP:
        return _asleep(evidence, result, policy, now)
    evidence = _notice_load(evidence, result, policy, now, may_be_starting)
    if result.skip:
        return _skipped(evidence, result)
    if result.cause is None and result.fatal_warning is None:
        return _passed(evidence, result, policy)
    if result.unproven:  # as good a reply as it has ever given, so earlier failures are over
        return replace(_passed(evidence, result, policy), condition=Condition.UNPROVEN)

    spins = result.signs is Signs.SPINS
    evidence = replace(evidence, latest=result, alone_since=evidence.alone_since if spins else None)
    if result.cause is None:
        return _failed(replace(evidence, grace=None), result)  # it answered, so it has loaded
    # Unless the result is no answer at all, the server is up, and may later earn a new grace.
    grace = evidence.grace if evidence.in_grace(now) else None
    if result.cause in MISTAKES:
        kept = after_unload(evidence, policy)
        return replace(kept, condition=Condition.MISTAKE, latest=result, grace=grace)
    if result.signs is Signs.COUNTERS:
        return _busy(replace(evidence, grace=grace, silent_since=None), policy, now)
    if result.cause is Cause.OVERLOADED:
        return _busy(replace(evidence, grace=grace), policy, now)
    if result.unanswered:
        return _unanswered(_stretch_grace(evidence, policy, now), policy, now)

    earlier = evidence.failure
    if earlier and earlier.cause in SILENCE and earlier.signs is Signs.NONE:
        # Those silences may have been a busy server's, and a wrong answer does not prove them.
        evidence = _without_silences(evidence)
    grace = grace if grace and not grace.load else None
    evidence = _failed(replace(evidence, grace=grace, silent_since=None), result)
    # A server may give errors while it warms up, but garbage does not come right by waiting.
    confirmed = evidence.garbage >= policy.failure_threshold
    return replace(evidence, grace=None) if confirmed else evidence


def after_unload(evidence: ModelEvidence, policy: Policy) -> ModelEvidence:
    """What outlives an unload or a swap: wrong answers, capped at one below the threshold.

    Time-outs are kept too, after `failure_threshold` loads in a row that gave no answer.
    """
    silent = evidence.latest.cause in SILENCE and evidence.latest.signs not in AT_WORK | COMPUTING
    in_load = evidence.grace is not None and evidence.grace.load
    unanswered_loads = evidence.unanswered_loads + (silent and in_load)
    if unanswered_loads < policy.failure_threshold:
        evidence = _without_silences(evidence)
    streak, extra, recent = evidence.streak, evidence.extra, evidence.recent
    if evidence.sustained(policy):
        streak = min(streak, policy.failure_threshold - 1, policy.flaky_threshold - 1)
        extra, recent = 0, (True,) * streak
    wrong = min(evidence.wrong, streak)
    return ModelEvidence(
        failure=evidence.failure if streak else None,
        streak=streak,
        wrong=wrong,
        last_wrong=evidence.last_wrong if wrong else None,
        extra=extra,
        unanswered_loads=unanswered_loads,
        recent=recent,
    )


# One function for each kind of result.


def _passed(evidence: ModelEvidence, result: ProbeResult, policy: Policy) -> ModelEvidence:
    recent = _noted(_outage_as_one(evidence, policy), False, extra=_is_extra(evidence, result))
    return ModelEvidence(condition=Condition.OK, latest=result, recent=recent)


def _failed(evidence: ModelEvidence, result: ProbeResult) -> ModelEvidence:
    if _too_soon(evidence, result):
        return replace(evidence, condition=Condition.FAILING)
    extra = _is_extra(evidence, result)
    return replace(
        evidence,
        condition=Condition.FAILING,
        failure=result,
        streak=evidence.streak + 1,
        wrong=evidence.wrong + (not result.unanswered),
        last_wrong=evidence.last_wrong if result.unanswered else result,
        garbage=evidence.garbage + (result.verdict is Verdict.DEGENERATE),
        extra=evidence.extra + extra,
        recent=_noted(evidence.recent, True, extra=extra),
        busy_since=evidence.busy_since if result.fatal_warning is Warn.STARVED else None,
    )


def _skipped(evidence: ModelEvidence, result: ProbeResult) -> ModelEvidence:
    if evidence.condition in {Condition.NEW, Condition.LOADING, Condition.ASLEEP}:
        return replace(evidence, condition=Condition.BUSY, latest=result)
    if evidence.condition is Condition.OK:
        return replace(evidence, latest=result)
    return replace(evidence, latest=replace(evidence.latest, skip=result.skip))  # keep its reason


def _asleep(
    evidence: ModelEvidence, result: ProbeResult, policy: Policy, now: float
) -> ModelEvidence:
    if evidence.latest.down and not evidence.streak:
        evidence = replace(evidence, recent=())  # it has started, and no probe will come to say so
    grace = evidence.grace
    grace = grace if grace and evidence.in_grace(now) and not grace.load else None
    kept = after_unload(evidence, policy)
    return replace(kept, condition=Condition.ASLEEP, latest=result, grace=grace)


def _busy(evidence: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    if evidence.busy_since is None:
        evidence = replace(evidence, busy_since=now)
    if policy.restart_starved and _since(evidence.busy_since, now) >= policy.busy_limit_s:
        detail = f"no probe has been served for over {duration(policy.busy_limit_s)}"
        timing = evidence.latest.timing
        return _failed(
            evidence, ProbeResult(fatal_warning=Warn.STARVED, detail=detail, timing=timing)
        )
    if evidence.latest.signs in AT_WORK:
        evidence = _without_silences(evidence)  # it is up and at work, so they are over
    return replace(evidence, condition=Condition.BUSY)


def _unanswered(evidence: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    latest = evidence.latest
    if evidence.in_grace(now):
        loading = latest.cause is Cause.LOADING
        return replace(evidence, condition=Condition.LOADING if loading else Condition.FAILING)
    if latest.cause in SILENCE or latest.signs in {Signs.CONNECTED, Signs.BATCH}:
        return _silent(evidence, policy, now)
    return _failed(replace(evidence, silent_since=None), latest)


def _silent(evidence: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    if evidence.silent_since is None:
        evidence = replace(evidence, silent_since=now)
    signs, silent_s = evidence.latest.signs, _since(evidence.silent_since, now)
    limit = evidence.deadlines(policy)
    if signs is Signs.SPINS and silent_s < policy.busy_limit_s:
        # After a long wait behind users, the work may now be for the probe itself.
        if evidence.alone_since is None:
            evidence = replace(evidence, alone_since=now)
        silent_s = _since(evidence.alone_since, now)
    if silent_s >= limit.fail:
        return _failed(evidence, evidence.latest)
    if signs is Signs.INDIRECT and silent_s < limit.restart:
        return _busy(evidence, policy, now)
    if signs in {Signs.CONNECTED, Signs.BATCH} and silent_s < limit.restart:
        return replace(evidence, condition=Condition.BUSY)
    return replace(evidence, condition=Condition.SILENT)


# Grace.


def _notice_load(
    evidence: ModelEvidence, result: ProbeResult, policy: Policy, now: float, may_be_starting: bool
) -> ModelEvidence:
    """Begin a grace if the result shows a load, unless the last load never led to an answer."""
    if evidence.grace and evidence.grace.by_work and result.down and result.signs is Signs.STILL:
        return replace(evidence, grace=None)  # that work was for users, and no load
    answered = evidence.failure and not evidence.failure.unanswered
    if evidence.grace and (evidence.in_grace(now) or not answered):
        return evidence
    loading = result.cause is Cause.LOADING
    loaded = result.just_loaded and evidence.unanswered_loads < policy.failure_threshold
    if loaded or (loading and not result.down):
        return replace(after_unload(evidence, policy), grace=grace_from(now, policy, load=True))
    # An unseen start is only a guess. Each counts as one failure, so a flaky server runs out.
    recent = _noted(_outage_as_one(evidence, policy), True, extra=_is_extra(evidence, result))
    may_be_starting &= result.signs not in {Signs.STILL, Signs.BATCH}  # it is seen to be up
    if result.down and (loading or may_be_starting) and sum(recent) < policy.flaky_threshold:
        by_work = result.cause is Cause.SERVER_ERROR or (loading and result.signs is Signs.INDIRECT)
        return ModelEvidence(grace=replace(grace_from(now, policy), by_work=by_work), recent=recent)
    return evidence


def _stretch_grace(evidence: ModelEvidence, policy: Policy, now: float) -> ModelEvidence:
    """Lengthen the grace of a server that is visibly still loading."""
    grace, failure = evidence.grace, evidence.failure
    # One counted failure does not end the stretching, since it takes two samples to see a load.
    over = evidence.streak > 1 and failure is not None and failure.unanswered
    if grace is None or over or evidence.latest.signs not in COMPUTING:
        return evidence
    wanted = max(grace.until, now + GRACE_STEP * policy.grace_s)
    until = min(wanted, grace.began + GRACE_STRETCH * policy.grace_s)
    return replace(evidence, grace=replace(grace, until=until))


# Counting.


def _too_soon(evidence: ModelEvidence, result: ProbeResult) -> bool:
    """Whether extra rounds have brought this failure sooner after the last than a retry would."""
    if evidence.failure is None or result.verdict is Verdict.DEGENERATE:
        return False
    hurried = result.timing.extra or evidence.extra > 0
    return hurried and result.timing.began < evidence.failure.timing.retry_at


def _is_extra(evidence: ModelEvidence, result: ProbeResult) -> bool:
    """Whether the proxy caused this probe.

    While every failure so far came from an extra round, scheduled probes count as extra too:
    without those failures, the model might have been skipped.
    """
    return result.timing.extra or 0 < evidence.extra == evidence.streak


def _noted(recent: tuple[bool, ...], failed: bool, *, extra: bool) -> tuple[bool, ...]:
    """Extra rounds come just when a server has a blip, so they would make any look flaky."""
    return (recent if extra else (*recent, failed))[-FLAKY_WINDOW:]


def _without_silences(evidence: ModelEvidence) -> ModelEvidence:
    """Drop from the streak the failures in which no answer came."""
    if evidence.streak == evidence.wrong:
        return evidence
    extra = min(evidence.extra, evidence.wrong)
    recent = (*_before_streak(evidence), *(True,) * (evidence.wrong - extra))[-FLAKY_WINDOW:]
    return replace(
        evidence, failure=evidence.last_wrong, streak=evidence.wrong, extra=extra, recent=recent
    )


def _outage_as_one(evidence: ModelEvidence, policy: Policy) -> tuple[bool, ...]:
    """`recent`, with a whole outage as one failure. Else the next blip would pass for flakiness."""
    if evidence.streak < policy.failure_threshold:
        return evidence.recent
    return (*_before_streak(evidence), True)


def _before_streak(evidence: ModelEvidence) -> tuple[bool, ...]:
    scheduled = evidence.streak - evidence.extra
    return evidence.recent[:-scheduled] if scheduled else evidence.recent


def _since(moment: float | None, now: float) -> float:
    return -inf if moment is None else now - moment
