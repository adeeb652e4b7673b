"""The options that probed sends with a request, and the sending of follow-up requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from probed.config.settings import Target
from probed.detect import visible_text
from probed.model import Json
from probed.probe.assess import ProbeAssessment, assess
from probed.servers.base import Ask, ProbeReply

Send = Callable[[Ask], Awaitable[ProbeReply]]

TEMPERATURES = (0.2, 0.4, 0.6, 0.8)  # tried in turn on a model that loops at temperature 0
PLAIN_TOKENS = 128  # for a greeting without the switch that turns thinking off
HIDDEN_TOKENS = 512  # for a model whose reasoning the server does not show
ANSWER_TOKENS = 32
THINKING_TOKENS = 256  # for an answer from a model that thinks first
LEARNING_S = 3.0  # a probe starts no calibration request after spending this long on them
PUT_OFF_MAX_S = 600.0  # for short follow-ups; LEARNING_S is half a percent of it

DECAYED = "the reply fell apart under penalties, as a sound model's may"
STILL_THINKING = "the model was still thinking at the token limit"


class NoEvidence(Exception):
    """A follow-up request got no answer that says anything about the model."""

    def __init__(self, why: str, *, silent: bool = False) -> None:
        super().__init__(why)
        self.silent = silent  # it timed out


class GaveWay(Exception):
    """An optional request was ended or never sent, because of a user. It is still due."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOptions:
    """The options for one model's probes. They leave the defaults only after a second opinion."""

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

    @property
    def lacks_options(self) -> bool:
        return not (self.logprobs and self.thinking_off)

    @property
    def hidden_tokens(self) -> int:
        """`min_tokens`, if hidden reasoning is why it was raised."""
        return self.min_tokens if self.min_tokens >= HIDDEN_TOKENS else 0

    def with_options(self) -> "RequestOptions":
        """A copy with logprobs and the thinking switch back on."""
        if not self.temperature:
            return RequestOptions(min_tokens=self.hidden_tokens)
        return replace(self, logprobs=True, thinking_off=True)

    def plain(self) -> "RequestOptions":
        """A copy without logprobs or the thinking switch, and with room for the model to think."""
        tokens = max(self.min_tokens, PLAIN_TOKENS)
        return replace(self, logprobs=False, thinking_off=False, min_tokens=tokens)

    def __str__(self) -> str:
        changes = {
            f"at temperature {self.temperature:g} with penalties": self.temperature > 0,
            "without logprobs": not self.logprobs,
            "without switching thinking off": not self.thinking_off,
            f"with {self.min_tokens} tokens": self.min_tokens > 0,
        }
        return " and ".join(words for words, made in changes.items() if made) or "at temperature 0"


class ShortFollowUps:
    """Lets short follow-ups through now and then, on a server that is never idle.

    Without them it would never learn the questions that expose fluent nonsense.
    """

    def __init__(self) -> None:
        self._put_off_at: float | None = None  # since when they have given way in every probe

    def sender(self, send: Send, now: float) -> Send:
        """The `send` for one probe's follow-ups."""
        since = now if self._put_off_at is None else self._put_off_at
        self._put_off_at = None

        async def send_in_turn(ask: Ask) -> ProbeReply:
            if ask.deep:
                return await send(ask)
            try:
                overdue = now - since >= PUT_OFF_MAX_S
                return await send(replace(ask, optional=False) if overdue else ask)
            except GaveWay:
                self._put_off_at = since
                raise

        return send_in_turn


@dataclass(frozen=True, slots=True)
class Asker:
    """Sends follow-up requests to a model whose greeting passed, with the same options."""

    send: Send
    target: Target
    options: RequestOptions
    hello: ProbeReply  # the probe's own reply
    deep: bool = False
    optional: bool = True  # its requests may raise GaveWay
    replies: list[ProbeAssessment] = field(default_factory=list)  # to the requests so far

    async def request(
        self,
        prompt: str,
        tokens: int = ANSWER_TOKENS,
        schema: Json | None = None,
        temperature: float = 0.0,
        tools: tuple[Json, ...] = (),
    ) -> ProbeAssessment:
        thinks = self.hello.reasoning or visible_text(self.hello.text) != self.hello.text.strip()
        ask = replace(
            # Drop the greeting's penalties: they would punish words that an answer must repeat.
            replace(self.options, temperature=temperature).ask(self.target, prompt),
            max_tokens=max(tokens, self.options.min_tokens, THINKING_TOKENS if thinks else 0),
            logprobs=False,
            schema=schema,
            tools=tools,
            deep=self.deep,
            optional=self.optional,
        )
        self.replies.append(assessed := assess(await self.send(ask), prompt, self.target))
        return assessed

    @property
    def saw_fault(self) -> bool:
        """Whether a reply was garbage or an error, as if the model broke after the greeting."""
        return any(
            (each.degenerate and not each.reasoning_hidden) or each.engine_error
            for each in self.replies
        )

    @property
    def spent_s(self) -> float:
        return sum(each.reply.total_s for each in self.replies)

    @property
    def has_time(self) -> bool:
        """Whether another calibration request fits in this probe. The first always does."""
        left_s = min(LEARNING_S, self.target.interval - self.hello.total_s)
        return not self.replies or (self.spent_s < left_s and not self.saw_fault)
