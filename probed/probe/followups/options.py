"""Second opinions: is the server broken, or does it only dislike the way that probed asks?"""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

from probed.config.settings import Target
from probed.detect import penalty_advice
from probed.model.causes import MISTAKES, SILENCE, Cause
from probed.probe.assess import HELLO, ProbeAssessment, assess, greets
from probed.servers.base import Ask, ProbeReply
from probed.text import quote

Send = Callable[[Ask], Awaitable[ProbeReply]]

TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
ROOMY_TOKENS = 128  # for a model that is allowed to think
HIDDEN_TOKENS = 512  # for one that thinks out of sight
HIDDEN_TOKENS_MAX = 2048  # for one that has never passed with fewer
REVIVED_S = 0.2  # a load this long just after an error means that the engine had died

STILL_THINKING = "the model was still thinking at the token limit"

_UNANSWERED = SILENCE | {Cause.OVERLOADED, Cause.LOADING, Cause.REFUSED, Cause.RESET}


class NoEvidence(Exception):
    """A follow-up request got no answer that says anything about the model."""

    def __init__(self, why: str, *, silent: bool = False) -> None:
        super().__init__(why)
        self.silent = silent  # its time ran out


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOptions:
    """How probed asks one model. Anything but the default was found by a second opinion."""

    temperature: float = 0.0  # the penalties rise with it
    logprobs: bool = True
    thinking_off: bool = True
    min_tokens: int = 0  # raises the target's max_tokens
    why: str = ""  # the `sampling_loop` warning
    advice: str = ""

    def ask(self, target: Target, prompt: str) -> Ask:
        return Ask(
            prompt=prompt,
            max_tokens=max(target.max_tokens, self.min_tokens),
            temperature=self.temperature,
            logprobs=self.logprobs,
            thinking_off=self.thinking_off,
            frequency_penalty=self.temperature,
            presence_penalty=self.temperature,
            repetition_penalty=round(1 + self.temperature / 4, 2),
            block_ngrams=self.temperature > 0,
            extra_body=target.extra_body,
        )

    @property
    def is_plain(self) -> bool:
        return not (self.logprobs or self.thinking_off)

    def plain(self) -> "RequestOptions":
        """With none of probed's own request options, so the model may think."""
        tokens = max(self.min_tokens, ROOMY_TOKENS)
        return replace(self, logprobs=False, thinking_off=False, min_tokens=tokens)

    def __str__(self) -> str:
        changes = {
            f"at temperature {self.temperature:g} with penalties": self.temperature > 0,
            "without logprobs": not self.logprobs,
            "without switching thinking off": not self.thinking_off,
            f"with {self.min_tokens} tokens": self.min_tokens > 0,
        }
        return " and ".join(words for words, made in changes.items() if made) or "at temperature 0"


def without_options(style: RequestOptions) -> Iterator[RequestOptions]:
    """`style` less probed's own request options, giving up as little as possible."""
    if style.logprobs:
        yield replace(style, logprobs=False)
    if style.thinking_off:
        yield replace(style, thinking_off=False)
    if style.min_tokens < ROOMY_TOKENS or (style.logprobs and style.thinking_off):
        yield style.plain()


def warmer(style: RequestOptions) -> Iterator[RequestOptions]:
    """The rungs of the ladder above `style`. From the top one, another draw."""
    above = [step for step in TEMPERATURES if step > style.temperature] or TEMPERATURES[-1:]
    return (replace(style, temperature=step) for step in above)


def loop_advice(assessed: ProbeAssessment) -> str:
    advice = penalty_advice(assessed.reply.tokens) if assessed.loops else None
    if advice is None:
        return ""
    return (
        f"a frequency penalty of {advice.frequency:g} or a presence penalty of "
        f"{advice.presence:g} would have changed the looping token {quote(advice.token, 24)}"
    )


class SecondOpinion:
    """Asks again in other ways. `assessed` and `style` hold the conclusion so far."""

    def __init__(
        self, send: Send, target: Target, assessed: ProbeAssessment, style: RequestOptions
    ) -> None:
        self._send = send
        self._target = target
        self.assessed = assessed
        self.style = style
        self.passed_since = False  # the same request, asked again

    async def seek(self, *, options: bool, sampling: bool, never_passed: bool) -> None:
        """`options` and `sampling` say what may be to blame. Raises NoEvidence."""
        if self.assessed.cause is Cause.BAD_REQUEST:
            await self._drop_refused_options()
        for tokens in (HIDDEN_TOKENS, HIDDEN_TOKENS_MAX)[: 1 + never_passed]:
            if self.assessed.hidden:
                await self._allow_more_tokens(tokens)
        if self.assessed.broke and self.assessed.cause is not Cause.RESET:
            # Straight towards the plainest: each step with an option left could kill it again.
            logprobs_first = options and self.style.logprobs and self.style.thinking_off
            steps = [replace(self.style, logprobs=False)] * logprobs_first
            await self._find_cure(iter(steps + [self.style.plain()] * (not self.style.is_plain)))
        elif options and self.assessed.degenerate:
            await self._find_cure(without_options(self.style))
        if sampling and self.assessed.loops:
            await self._find_cure(warmer(self.style))

    async def _drop_refused_options(self) -> None:
        for style in without_options(self.style):
            retry = await self._hear(style)
            if retry.cause not in MISTAKES:
                # Also if it failed: a server that refuses an option can be broken as well.
                await self._adopt(style, retry)
                return

    async def _allow_more_tokens(self, tokens: int) -> None:
        if max(self._target.max_tokens, self.style.min_tokens) >= tokens:
            return
        style = replace(self.style, min_tokens=tokens)
        retry = await self._hear(style)
        if retry.cause is None:
            self.assessed, self.style = retry, style
        elif retry.degenerate:
            self.assessed = retry

    async def _find_cure(self, styles: Iterator[RequestOptions]) -> None:
        for style in styles:
            retry = await self._hear(style)
            if retry.cause is None and await self._greets(style, retry):
                await self._adopt(style, retry)
                return

    async def _greets(self, style: RequestOptions, retry: ProbeAssessment) -> bool:
        """Different garbage is no cure, and only a greeting can be told from it for certain."""
        if self._target.prompt != HELLO:
            retry = await self._hear(style, HELLO)
        return retry.cause is None and greets(retry.reply)

    async def _adopt(self, style: RequestOptions, retry: ProbeAssessment) -> None:
        """Keep `style`, unless the old one now works too: then the fault comes and goes."""
        died = self.assessed.broke and (retry.reply.load_s or 0) > REVIVED_S
        if not died and (await self._hear(self.style, may_break=self.assessed.broke)).cause is None:
            self.passed_since = True
            raise NoEvidence("the same request then passed")
        why = f"passes only {style}; {self.style}: {self.assessed.detail}"
        advice = self.style.advice or loop_advice(self.assessed)
        self.assessed, self.style = retry, replace(style, why=why, advice=advice)

    async def _hear(
        self, style: RequestOptions, prompt: str | None = None, *, may_break: bool = False
    ) -> ProbeAssessment:
        ask = style.ask(self._target, prompt or self._target.prompt)
        assessed = assess(await self._send(ask), ask.prompt, self._target)
        unanswered = assessed.cause in _UNANSWERED or assessed.gateway_status
        if unanswered and not (may_break and assessed.broke):
            raise NoEvidence(f"a retry {style} got no answer: {assessed.detail}")
        return assessed
