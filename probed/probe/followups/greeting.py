"""The probe's own request, and whether the way of asking is to blame when it fails."""

import math
from dataclasses import replace

from probed.config.settings import Target
from probed.model.causes import Cause
from probed.model.probes import Warn
from probed.probe.assess import ProbeAssessment, assess, before_leak, fit_for_baseline
from probed.probe.followups.options import NoEvidence, SecondOpinion, Send, loop_advice
from probed.probe.learned import Learned
from probed.probe.verdict import Observation
from probed.text import quote

OPINIONS_AGAIN_S = 3600  # after all second opinions failed, unless the server starts anew first
INCONCLUSIVE_MAX = 2  # empty replies in a row whose retry got no answer
HIDDEN_AGAIN_S = 300  # after a model that never passed gave no answer to more tokens

_LEAKS = "it replies soundly, then leaks turn markers and further turns"
_KEPT_PLAIN = (
    "probed now asks without logprobs or a thinking switch, since the server broke on a request "
    "with them; `probed rebaseline` tries them again"
)


class Greeter:
    """Each greeting gives what it found, and the record with what that taught."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._opinions_at: dict[Cause, float] = {}
        self._hung = False  # at the last probe
        self._hung_in = ""  # the run in which that began, unless it may have been busy
        self._inconclusive = 0  # probes in a row
        self._plain_cures = 0  # hangs in a row that a plain request did not share

    def new_run(self) -> None:
        self._opinions_at.clear()

    def hung(self, record: Learned, *, proven: bool) -> None:
        self._hung = True
        self._hung_in = self._hung_in or (record.start or "?" if proven else "")

    async def after_hang(self, send: Send, record: Learned) -> tuple[Observation, Learned] | None:
        """Ask plainly, since an option may have caused it. None: nothing is settled."""
        hung, self._hung = self._hung, False
        if not hung or record.style.is_plain:
            return None
        reply = await send(record.style.plain().ask(self._target, self._target.prompt))
        found = Observation(assess(reply, self._target.prompt, self._target))
        found.request_ruled_out = "the plainest request failed too"
        if found.greeting.degenerate:
            return None
        if found.passed:
            # A first request is often slow, but one that took a restart to end is not just that.
            hung_in, self._hung_in = self._hung_in, ""
            wedged = not record.ever_passed and hung_in not in {"", record.start or "?"}
            self._plain_cures += bool(hung_in)
            if wedged or self._plain_cures > 1:
                record = _kept_plain(record)
        else:
            self._hung = True  # until it has answered, probed keeps to the plain request
        return found, record

    async def greet(self, send: Send, before: Learned, now: float) -> tuple[Observation, Learned]:
        """The probe itself, and second opinions where the way of asking may be to blame."""
        target, record = self._target, before
        first = assess(await send(before.style.ask(target, target.prompt)), target.prompt, target)
        may_leak = before.leaks or not before.ever_passed
        leak = before_leak(first, target.prompt, target) if may_leak else None
        opinion = SecondOpinion(send, target, leak or first, before.style)
        unanswered = await self._seek(opinion, before, now)
        if opinion.style != before.style:
            record = replace(before.styled(opinion.style), fragile=before.fragile or first.broke)
        elif first.broke and not (
            before.style_passed or before.style.is_plain or opinion.passed_since
        ):
            record = _kept_plain(before)

        found = Observation(opinion.assessed, request_ruled_out=_fairness(first, before))
        if leak:
            record = replace(record, leaks=True)
            found.warnings[Warn.TEMPLATE] = f"{_LEAKS}: {quote(first.reply.text)}"
        if found.passed:
            record = self._passed(found, record)
        elif found.greeting.hidden:
            self._explain_hidden(found, record, unanswered, now)
        else:
            found.advice.append(loop_advice(found.greeting))
        return found, record

    async def _seek(self, opinion: SecondOpinion, record: Learned, now: float) -> NoEvidence | None:
        cause = opinion.assessed.cause
        if cause is None or now < self._opinions_at.get(cause, -math.inf):
            return None
        try:
            await opinion.seek(
                options=not record.style_passed,
                sampling=not record.passed_greedy,
                never_passed=not record.ever_passed,
            )
        except NoEvidence as reason:
            if opinion.assessed.hidden and not record.ever_passed:
                self._opinions_at[cause] = now + HIDDEN_AGAIN_S
            return reason
        self._opinions_at[cause] = now + OPINIONS_AGAIN_S
        return None

    def _explain_hidden(
        self, found: Observation, record: Learned, unanswered: NoEvidence | None, now: float
    ) -> None:
        empty = "the reply is empty, perhaps through hidden reasoning"
        if not record.ever_passed:
            found.misfit = f"{empty}, and this model has never passed"
            found.advice.append(
                "raise max_tokens and timeout, or switch thinking off in extra_body"
            )
        elif unanswered and self._inconclusive < INCONCLUSIVE_MAX:
            self._inconclusive += 1
            found.unsettled = f"{empty}; {unanswered}"
        else:
            if unanswered:
                self._opinions_at[Cause.EMPTY] = now + OPINIONS_AGAIN_S
            found.advice.append("if this model thinks out of sight, raise max_tokens")

    def _passed(self, found: Observation, record: Learned) -> Learned:
        self._opinions_at.clear()
        self._plain_cures, self._inconclusive, self._hung_in = 0, 0, ""
        if not record.style_passed and fit_for_baseline(found.greeting.reply, self._target.prompt):
            record = record.passed()
        if (style := record.style).why:
            found.warnings[Warn.SAMPLING_LOOP] = style.why
        found.advice.append(style.advice)
        return record


def _kept_plain(record: Learned) -> Learned:
    style = replace(record.style.plain(), advice=_KEPT_PLAIN)
    return replace(record.styled(style), fragile=True)


def _fairness(first: ProbeAssessment, record: Learned) -> str:
    if first.cause is Cause.REFUSED or first.cut_off:
        return "no request reached the engine"
    if record.style.is_plain:
        return "the request was of the plainest kind"
    if first.broke or (first.degenerate and not record.style_passed):
        return "a plain request did no better"
    passed = record.style_passed
    return "the same request used to pass" if passed else "no reply came that an option could spoil"
