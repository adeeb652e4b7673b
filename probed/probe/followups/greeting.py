"""The probe's own request, and second opinions when it fails.

Some healthy servers fail only on an option that probed sends, such as logprobs or temperature 0.
A second opinion retries without the option, so that probed never restarts a server for that.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from probed.config.settings import Target
from probed.detect import penalty_advice
from probed.model.causes import MISTAKES, SILENCE, Cause
from probed.model.probes import Warn
from probed.probe.assess import (
    HELLO,
    ProbeAssessment,
    assess,
    before_leak,
    fit_for_baseline,
    greets,
)
from probed.probe.followups.options import (
    DECAYED,
    HIDDEN_TOKENS,
    PLAIN_TOKENS,
    TEMPERATURES,
    NoEvidence,
    RequestOptions,
    Send,
)
from probed.probe.learned import Learned
from probed.probe.verdict import Observation
from probed.text import quote

OPINIONS_AGAIN_S = 3600  # the wait after every second opinion failed; a new run ends it
HIDDEN_AGAIN_S = 300  # the wait after a retry with more tokens got no answer
HIDDEN_TOKENS_MAX = 2048  # for a model with hidden reasoning that has never passed with fewer
INCONCLUSIVE_MAX = 2  # empty replies in a row that do not count, as their retry got no answer
RELOAD_S = 0.2  # a model load this long, right after an error, shows that the engine had died

_UNANSWERED = SILENCE | {Cause.OVERLOADED, Cause.LOADING, Cause.REFUSED, Cause.RESET}

_LEAKS = "it replies well, then prints chat-template markers and goes on with the chat itself"
_KEPT_PLAIN = (
    "probed now asks without logprobs or a thinking switch, since the server broke on a request "
    "with them; it tries them again later"
)


class SecondOpinion:
    """Retries a failed greeting with other options. `assessed` and `style` are the result."""

    def __init__(
        self, send: Send, target: Target, assessed: ProbeAssessment, style: RequestOptions
    ) -> None:
        self._send = send
        self._target = target
        self.assessed = assessed
        self.style = style
        self.passed_on_repeat = False  # the unchanged request passed when it was sent again

    async def seek(self, *, options: bool, sampling: bool, never_passed: bool) -> None:
        """Run the retries that suit the failure. Raises NoEvidence.

        `options`: suspect logprobs and the thinking switch. `sampling`: suspect temperature 0.
        """
        if self.assessed.cause is Cause.BAD_REQUEST:
            await self._drop_refused_options()
        for tokens in (HIDDEN_TOKENS, HIDDEN_TOKENS_MAX)[: 1 + never_passed]:
            if self.assessed.reasoning_hidden:
                await self._allow_more_tokens(tokens)
        if self.assessed.engine_error and self.assessed.cause is not Cause.RESET:
            # Take few steps: each request that still has an option could crash it again.
            steps = [] if self.style.is_plain else [self.style.plain()]
            if options and self.style.logprobs and self.style.thinking_off:
                steps.insert(0, replace(self.style, logprobs=False))
            await self._try_each(steps)
        elif options and self.assessed.degenerate:
            await self._try_each(_without_options(self.style))
        if sampling and (self.assessed.loops or self.assessed.decays):
            await self._try_each(_higher_temperatures(self.style))

    async def _drop_refused_options(self) -> None:
        for style in _without_options(self.style):
            retry = await self._retry(style)
            if retry.cause not in MISTAKES:
                # Even if the retry failed: a server that refuses an option can also be broken.
                await self._adopt(style, retry)
                return

    async def _allow_more_tokens(self, tokens: int) -> None:
        if max(self._target.max_tokens, self.style.min_tokens) >= tokens:
            return
        style = replace(self.style, min_tokens=tokens)
        retry = await self._retry(style)
        if retry.cause is None:
            self.assessed, self.style = retry, style
        elif retry.degenerate:
            self.assessed = retry

    async def _try_each(self, styles: Iterable[RequestOptions]) -> None:
        """Adopt the first options that get a sound greeting."""
        for style in styles:
            retry = await self._retry(style)
            if retry.cause is None and await self._greets(style, retry):
                await self._adopt(style, retry)
                return

    async def _greets(self, style: RequestOptions, retry: ProbeAssessment) -> bool:
        """Whether these options get a recognisable greeting, and not just different garbage."""
        if self._target.prompt != HELLO:
            retry = await self._retry(style, HELLO)
        return retry.cause is None and greets(retry.reply)

    async def _adopt(self, style: RequestOptions, retry: ProbeAssessment) -> None:
        """Switch to `style`, unless the old options now pass too (an intermittent fault)."""
        died = self.assessed.engine_error and (retry.reply.load_s or 0) > RELOAD_S
        if (
            not died
            and (await self._retry(self.style, may_break=self.assessed.engine_error)).cause is None
        ):
            self.passed_on_repeat = True
            raise NoEvidence("the same request then passed")
        why = f"passes only {style}; {self.style}: {self.assessed.detail}"
        advice = self.style.advice or _loop_advice(self.assessed)
        self.assessed, self.style = retry, replace(style, why=why, advice=advice)

    async def _retry(
        self, style: RequestOptions, prompt: str | None = None, *, may_break: bool = False
    ) -> ProbeAssessment:
        ask = style.ask(self._target, prompt or self._target.prompt)
        assessed = assess(await self._send(ask), ask.prompt, self._target)
        unanswered = assessed.cause in _UNANSWERED or assessed.gateway_status
        if unanswered and not (may_break and assessed.engine_error):
            raise NoEvidence(f"a retry {style} got no answer: {assessed.detail}")
        return assessed


def _without_options(style: RequestOptions) -> Iterator[RequestOptions]:
    """`style` without logprobs, then without the thinking switch, then without both."""
    if style.logprobs:
        yield replace(style, logprobs=False)
    if style.thinking_off:
        yield replace(style, thinking_off=False)
    if style.min_tokens < PLAIN_TOKENS or (style.logprobs and style.thinking_off):
        yield style.plain()


def _higher_temperatures(style: RequestOptions) -> Iterator[RequestOptions]:
    """`style` at each higher temperature. At the highest already, one more try of that."""
    above = [step for step in TEMPERATURES if step > style.temperature] or TEMPERATURES[-1:]
    return (replace(style, temperature=step) for step in above)


def _loop_advice(assessed: ProbeAssessment) -> str:
    advice = penalty_advice(assessed.reply.tokens) if assessed.loops else None
    if advice is None:
        return ""
    return (
        f"a frequency penalty of {advice.frequency:g} or a presence penalty of "
        f"{advice.presence:g} would have changed the looping token {quote(advice.token, 24)}"
    )


class Greeter:
    """Greets one model. Each greeting returns its observation and the updated `Learned` record."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._opinions_due: dict[Cause, float] = {}
        self._hung = False  # the last probe got no answer
        self._hung_run = ""  # the run in which the hang began; "" if the server may have been busy
        self._inconclusive = 0  # probes in a row
        self._plain_passes = 0  # hangs in a row after which a plain request passed

    def new_run(self) -> None:
        self._opinions_due.clear()

    def record_hang(self, record: Learned, *, confirmed: bool) -> None:
        self._hung = True
        self._hung_run = self._hung_run or (record.start or "?" if confirmed else "")

    async def after_hang(self, send: Send, record: Learned) -> tuple[Observation, Learned] | None:
        """After a hang, greet without options, since one of them may have caused it.

        Returns None if the usual greeting should be sent instead.
        """
        hung, self._hung = self._hung, False
        if not hung or record.style.is_plain:
            return None
        reply = await send(record.style.plain().ask(self._target, self._target.prompt))
        found = Observation(assess(reply, self._target.prompt, self._target))
        found.request_ruled_out = "a request without special options failed too"
        if found.greeting.degenerate:
            return None
        if found.passed:
            # Blame the options after a second such hang, or if the model's very first request
            # hung until a restart. One timeout alone is often just a slow first request.
            hung_run, self._hung_run = self._hung_run, ""
            wedged = not record.ever_passed and hung_run not in {"", record.start or "?"}
            self._plain_passes += bool(hung_run)
            if wedged or self._plain_passes > 1:
                record = _kept_plain(record)
        else:
            self._hung = True  # keep sending the plain request until it is answered
        return found, record

    async def greet(self, send: Send, before: Learned, now: float) -> tuple[Observation, Learned]:
        """Send the greeting, and seek second opinions if its options may have made it fail."""
        target, record = self._target, before
        first = assess(await send(before.style.ask(target, target.prompt)), target.prompt, target)
        may_leak = before.leaks or not before.ever_passed
        leak = before_leak(first, target.prompt, target) if may_leak else None
        opinion = SecondOpinion(send, target, leak or first, before.style)
        unanswered = await self._seek_opinion(opinion, before, now)
        if opinion.style != before.style:
            record = replace(
                before.styled(opinion.style), fragile=before.fragile or first.engine_error
            )
        elif first.engine_error and not (
            before.style_passed or before.style.is_plain or opinion.passed_on_repeat
        ):
            record = _kept_plain(before)

        found = Observation(opinion.assessed, request_ruled_out=_request_ruled_out(first, before))
        if leak:
            record = replace(record, leaks=True)
            found.warnings[Warn.TEMPLATE] = f"{_LEAKS}: {quote(first.reply.text)}"
        if found.passed:
            record = self._record_pass(found, record)
        elif found.greeting.reasoning_hidden:
            self._explain_hidden(found, record, unanswered, now)
        elif found.greeting.decays and opinion.style.temperature:
            found.unsettled = DECAYED
        else:
            found.advice.append(_loop_advice(found.greeting))
        return found, record

    async def retry_options(self, send: Send, record: Learned) -> Learned | None:
        """Greet with the options that were dropped. If that passes, the record that has them."""
        target, style = self._target, record.style.with_options()
        tried = assess(await send(style.ask(target, target.prompt)), target.prompt, target)
        tried = (before_leak(tried, target.prompt, target) if record.leaks else None) or tried
        if tried.cause or not fit_for_baseline(tried.reply, target.prompt):
            return None
        return replace(record.styled(style), fragile=False)

    async def _seek_opinion(
        self, opinion: SecondOpinion, record: Learned, now: float
    ) -> NoEvidence | None:
        cause = opinion.assessed.cause
        if cause is None or now < self._opinions_due.get(cause, -math.inf):
            return None
        try:
            await opinion.seek(
                options=not record.style_passed,
                sampling=not record.passed_greedy,
                never_passed=not record.ever_passed,
            )
        except NoEvidence as reason:
            if opinion.assessed.reasoning_hidden and not record.ever_passed:
                self._opinions_due[cause] = now + HIDDEN_AGAIN_S
            return reason
        self._opinions_due[cause] = now + OPINIONS_AGAIN_S
        return None

    def _explain_hidden(
        self, found: Observation, record: Learned, unanswered: NoEvidence | None, now: float
    ) -> None:
        empty = "the reply is empty, perhaps through hidden reasoning"
        if not record.ever_passed:
            found.settings_problem = f"{empty}, and this model has never passed"
            found.advice.append(
                "raise max_tokens and timeout, or switch thinking off in extra_body"
            )
        elif unanswered and self._inconclusive < INCONCLUSIVE_MAX:
            self._inconclusive += 1
            found.unsettled = f"{empty}; {unanswered}"
        else:
            if unanswered:
                self._opinions_due[Cause.EMPTY] = now + OPINIONS_AGAIN_S
            found.advice.append("if this model thinks out of sight, raise max_tokens")

    def _record_pass(self, found: Observation, record: Learned) -> Learned:
        self._opinions_due.clear()
        self._plain_passes, self._inconclusive, self._hung_run = 0, 0, ""
        if not record.style_passed and fit_for_baseline(found.greeting.reply, self._target.prompt):
            record = record.passed()
        elif record.style.temperature == 0:
            # A wordy reply is a pass too, unless it took sampling to break up a loop.
            record = replace(record, passed_greedy=True)
        if (style := record.style).why:
            found.warnings[Warn.SAMPLING_LOOP] = style.why
        found.advice.append(style.advice)
        return record


def _kept_plain(record: Learned) -> Learned:
    """The record for a model that gets only plain requests for a while."""
    style = replace(record.style.plain(), advice=_KEPT_PLAIN)
    return replace(record.styled(style), fragile=True)


def _request_ruled_out(first: ProbeAssessment, record: Learned) -> str:
    """What shows that probed's own options did not cause this failure."""
    if first.cause is Cause.REFUSED or first.cut_off:
        return "it never reached the model"
    if record.style.is_plain:
        return "it had no special options"
    if first.engine_error or (first.degenerate and not record.style_passed):
        return "a request without special options failed too"
    passed = record.style_passed
    return "the same request used to pass" if passed else "no reply came at all"
