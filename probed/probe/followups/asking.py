"""Follow-up requests to a model whose greeting has passed."""

import re
from dataclasses import dataclass, field, replace

from probed.config.settings import Target
from probed.detect import visible_text
from probed.model import Json
from probed.probe.assess import ProbeAssessment, assess
from probed.probe.followups.options import NoEvidence, RequestOptions, Send
from probed.servers.base import ProbeReply
from probed.text import quote

ANSWER_TOKENS = 32
THINKING_TOKENS = 256
LEARNING_S = 3.0  # per probe: no such request begins after this long


@dataclass(frozen=True, slots=True)
class Question:
    prompt: str
    answer: str  # words that must appear, in this order


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    assessed: ProbeAssessment

    @property
    def text(self) -> str:
        return visible_text(self.assessed.reply.text)

    @property
    def right(self) -> bool:
        said = iter(re.findall(r"[^\W_]+", self.text.casefold()))
        return all(word in said for word in self.question.answer.casefold().split())

    @property
    def unfinished(self) -> bool:
        """Whether the model was still thinking when its tokens ran out."""
        return self.assessed.hidden or not (self.assessed.cause or self.text)

    def __str__(self) -> str:
        return f"{quote(self.question.prompt)} got {quote(self.text)}"


@dataclass(frozen=True, slots=True)
class Asker:
    """Asks in the way that the greeting was asked."""

    send: Send
    target: Target
    style: RequestOptions  # the options that the model is known to accept
    hello: ProbeReply  # the probe's own reply
    deep: bool = False
    heard: list[ProbeAssessment] = field(default_factory=list)

    async def hear(
        self,
        prompt: str,
        tokens: int = ANSWER_TOKENS,
        schema: Json | None = None,
        temperature: float = 0.0,
    ) -> ProbeAssessment:
        thinks = self.hello.reasoning or visible_text(self.hello.text) != self.hello.text.strip()
        ask = replace(
            # Penalties would punish the very words that an answer must repeat.
            replace(self.style, temperature=temperature).ask(self.target, prompt),
            max_tokens=max(tokens, self.style.min_tokens, THINKING_TOKENS if thinks else 0),
            logprobs=False,
            schema=schema,
            deep=self.deep,
        )
        self.heard.append(assessed := assess(await self.send(ask), prompt, self.target))
        return assessed

    @property
    def doubtful(self) -> bool:
        """Whether a reply was garbage or an error, as if the model broke since it greeted."""
        return any((each.degenerate and not each.hidden) or each.broke for each in self.heard)

    @property
    def has_time(self) -> bool:
        """For one more request that only learns. The first always has, or nothing would be."""
        spent_s = sum(each.reply.total_s for each in self.heard)
        left_s = min(LEARNING_S, self.target.interval - self.hello.total_s)
        return not self.heard or (spent_s < left_s and not self.doubtful)

    async def answer(self, question: Question) -> Answer:
        """Raises NoEvidence."""
        assessed = await self.hear(question.prompt)
        if assessed.cause and not assessed.degenerate:
            raise NoEvidence(assessed.detail)
        return Answer(question, assessed)
