"""Follow-up requests to a model whose greeting has passed."""

import re
from dataclasses import dataclass, replace

from probed.config.settings import Target
from probed.detect import visible_text
from probed.model import Json
from probed.probe.judge import NoEvidence, Reading, Send, read
from probed.probe.sampling import Style
from probed.servers.base import Reply
from probed.text import quote

ANSWER_TOKENS = 32
THINKING_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Question:
    prompt: str
    answer: str  # words that must appear, in this order


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    reading: Reading

    @property
    def text(self) -> str:
        return visible_text(self.reading.reply.text)

    @property
    def right(self) -> bool:
        said = iter(re.findall(r"[^\W_]+", self.text.casefold()))
        return all(word in said for word in self.question.answer.casefold().split())

    @property
    def unfinished(self) -> bool:
        """Whether the model was still thinking when its tokens ran out."""
        return self.reading.hidden or not (self.reading.cause or self.text)

    def __str__(self) -> str:
        return f"{quote(self.question.prompt)} got {quote(self.text)}"


@dataclass(frozen=True, slots=True)
class Interview:
    send: Send
    target: Target
    style: Style  # the options that the model is known to accept
    hello: Reply  # the probe's own reply

    async def hear(
        self, prompt: str, tokens: int = ANSWER_TOKENS, schema: Json | None = None
    ) -> Reading:
        thinks = self.hello.reasoning or visible_text(self.hello.text) != self.hello.text.strip()
        ask = replace(
            # Penalties would punish the very words that an answer must repeat.
            replace(self.style, temperature=0.0).ask(self.target, prompt),
            max_tokens=max(tokens, self.style.min_tokens, THINKING_TOKENS if thinks else 0),
            logprobs=False,
            schema=schema,
        )
        return read(await self.send(ask), prompt, self.target)

    async def answer(self, question: Question) -> Answer:
        """Raises NoEvidence."""
        reading = await self.hear(question.prompt)
        if reading.cause and not reading.degenerate:
            raise NoEvidence(reading.detail)
        return Answer(question, reading)
