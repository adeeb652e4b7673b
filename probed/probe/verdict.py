"""Turns all that a round observed of one model into its result. No I/O.

The reply itself has already been assessed. This adds what the follow-up requests and the server's
signs of work showed, and nothing later changes the cause.
"""

from dataclasses import dataclass, field, replace
from typing import Self

from probed.activity.signs import Activity
from probed.config.settings import Target
from probed.model.causes import MISTAKES, SILENCE, Cause, Fault, Verdict
from probed.model.probes import ProbeResult, Signs, Skip, Warn
from probed.probe.assess import ProbeAssessment
from probed.servers.base import ProbeReply
from probed.text import clip, redact

TEXT_MAX = 2000  # characters of the reply, and of its reasoning
DETAIL_MAX = 1000


@dataclass(slots=True)
class Observation:
    """What one round saw of one model."""

    greeting: ProbeAssessment
    at: float = 0.0
    skip: Skip | None = None  # it was not asked, and the greeting's detail says why
    activity: Activity = field(default_factory=Activity)  # what moved while no answer came
    request_ruled_out: str = ""  # what shows that the way of asking is not to blame for a failure
    again: bool = False  # the next probe is due at once
    just_loaded: bool = False
    can_unload: bool = False

    # From follow-up requests, each in plain words.
    missed: str = ""  # questions or a deep probe that it used to pass
    only_deep: bool = False  # it missed only a deep probe, and serves short requests well
    schema_problem: str = ""
    settings_problem: str = ""  # it has never passed, and probed's settings may be why
    unsettled: str = ""  # the follow-up that would have settled its verdict got no answer
    drift: float | None = None
    warnings: dict[Warn, str] = field(default_factory=dict)
    incurable: set[Warn] = field(default_factory=set)  # the warnings that no restart would end
    advice: list[str] = field(default_factory=list)

    @classmethod
    def skipped(cls, skip: Skip, why: str) -> Self:
        return cls(ProbeAssessment(ProbeReply(request={}, total_s=0), None, why), skip=skip)

    @classmethod
    def unanswered(cls, fault: Fault, total_s: float = 0) -> Self:
        return cls(
            ProbeAssessment(
                ProbeReply(request={}, total_s=total_s, fault=fault), fault.cause, fault.detail
            )
        )

    @property
    def passed(self) -> bool:
        return not (self.greeting.cause or self.missed or self.schema_problem or self.unsettled)

    @property
    def turned_away(self) -> bool:
        """Whether the server was overloaded, or a deciding follow-up got no answer."""
        return self.greeting.cause is Cause.OVERLOADED or bool(self.unsettled)


def judge(
    model: str,
    seen: Observation,
    target: Target,
    *,
    crash_looping: bool = False,
    never_passed: bool = False,
) -> ProbeResult:
    facts = ProbeResult(
        at=seen.at,
        model=model,
        just_loaded=seen.just_loaded,
        can_unload=seen.can_unload,
        request_ruled_out=seen.request_ruled_out,
        only_deep=seen.only_deep,
        certain=seen.greeting.certain,
        never_passed=never_passed,
    )
    if seen.skip:
        return replace(facts, skip=seen.skip, detail=seen.greeting.detail)
    cause, detail = _cause(seen)
    signs = seen.activity.signs
    if crash_looping and _shows_no_life(cause, signs):
        detail = f"the server keeps crashing before it gives a good reply; now: {detail}"
        cause, signs = Cause.CRASH_LOOP, Signs.NONE
    result = _with_reply(facts, seen, cause, detail)
    if result.unproven:
        kind = "an embedding" if seen.greeting.reply.vector else "a chat"
        why = f"it has never passed a probe, so it may not be {kind} model, or may be damaged"
        return replace(result, detail=f"{why}; {result.detail}")
    fatal = [name for name in result.warnings if name in target.restart_on - seen.incurable]
    if fatal and cause is None:
        return replace(result, fatal_warning=fatal[0])
    down = cause is Cause.REFUSED or (seen.greeting.cut_off and cause is not Cause.OVERLOADED)
    return replace(result, signs=signs, down=down)


def _cause(seen: Observation) -> tuple[Cause | None, str]:
    cause, detail = seen.greeting.cause, seen.greeting.detail
    if seen.turned_away:
        # Neither a pass nor a failure: `overloaded` never counts, and confirms no cure.
        detail = f"inconclusive: {seen.unsettled}" if seen.unsettled else detail
        fault = seen.greeting.reply.fault
        if seen.activity.signs is Signs.IDLE and fault and fault.status == 500:
            return Cause.SERVER_ERROR, f"{detail}, yet {seen.activity}"  # full, yet with no work
        if seen.activity.signs is not Signs.STILL:
            return Cause.OVERLOADED, detail
        return Cause.STALLED, f"{detail}, yet {seen.activity}"
    if seen.greeting.silent:
        return cause if cause in SILENCE else Cause.TIMEOUT, f"{detail}; {seen.activity}"
    if seen.greeting.cut_off and seen.activity.serving:
        return Cause.OVERLOADED, f"{detail}, while {seen.activity}"
    if seen.greeting.gateway_status == 503 and seen.activity.signs is Signs.INDIRECT:
        return Cause.LOADING, detail  # the server does not say so, but it reads or computes
    if seen.settings_problem:
        return Cause.BAD_REQUEST, seen.settings_problem
    if seen.missed:
        return Cause.WRONG_ANSWER, seen.missed
    if seen.schema_problem:
        return Cause.GRAMMAR, seen.schema_problem
    return cause, detail


def _shows_no_life(cause: Cause | None, signs: Signs) -> bool:
    if cause is None or signs is Signs.COUNTERS or cause.verdict is Verdict.DEGENERATE:
        return False
    return cause not in MISTAKES | {Cause.OVERLOADED}


def _with_reply(
    facts: ProbeResult, seen: Observation, cause: Cause | None, detail: str
) -> ProbeResult:
    reply = seen.greeting.reply
    return replace(
        facts,
        cause=cause,
        detail=_safe(detail),
        text=_safe(reply.text, TEXT_MAX),
        reasoning=_safe(reply.reasoning, TEXT_MAX),
        finish_reason=reply.finish_reason,
        findings=tuple(replace(f, detail=_safe(f.detail)) for f in seen.greeting.findings),
        request=reply.request,
        first_token_s=reply.first_token_s,
        total_s=reply.total_s,
        tokens_per_s=reply.tokens_per_s,
        drift=seen.drift,
        warnings={warning: _safe(words) for warning, words in seen.warnings.items()},
        advice=_safe("; ".join(filter(None, seen.advice))),
    )


def _safe(text: str, limit: int = DETAIL_MAX) -> str:
    return clip(redact(text), limit) if text else ""
