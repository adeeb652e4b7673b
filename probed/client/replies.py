"""Whatever a chat function returns or raises, turned into a report and a result. No I/O."""

from dataclasses import dataclass, field
from typing import Any, Literal

from probed.client.errors import ReplyError, error_cause
from probed.client.shapes import ChoiceContent, Content, read_content
from probed.client.transcript import Transcript
from probed.detect import judge_text
from probed.model import Json
from probed.model.causes import Cause

_CAUSES = {cause.value: cause for cause in Cause}


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """An answer, or why there is none. An unavailable result never carries the garbage."""

    cause: Cause | None = None
    text: str = ""
    reply: Any = None  # as the chat function returned it
    error: Exception | None = None  # as the chat function raised it
    attempts: int = 1  # 0: the target was known to be unhealthy

    @property
    def ok(self) -> bool:
        return self.cause is None

    @property
    def outcome(self) -> Literal["ok", "unavailable"]:
        return "ok" if self.ok else "unavailable"


@dataclass(frozen=True, slots=True, kw_only=True)
class ParsedReply:
    """One reply, whichever package it came from. Of several choices, a bad one stands for all."""

    text: str = ""  # of the first choice
    words: str = ""  # what is judged
    finish_reason: str | None = None
    may_be_empty: bool = False
    error: Exception | None = None
    known: Cause | None = None  # what the words alone may not show: a stream cut short, or NaN
    reply: Any = field(default=None, repr=False)

    def report(self) -> Json:
        """What to tell probed, so that it comes to the verdict that the application should get."""
        return {
            "text": self.words,
            "error": self.known or (self.error and error_cause(self.error)),
            # This is how a report says that no text was due.
            "finish_reason": "tool_calls" if self.may_be_empty else self.finish_reason,
        }

    def result(self, answer: Json | None, profile: str | None) -> Result:
        """probed's verdict stands, since it has the operator's thresholds and keeps the counts."""
        cause = known_cause((answer or {}).get("cause"))
        if cause is None and (self.error or self.known or (answer or {}).get("outcome") != "ok"):
            cause = self._own_verdict(profile)
        if cause:
            return Result(cause=cause, error=self.error)
        return Result(text=self.text, reply=self.reply)

    def _own_verdict(self, profile: str | None) -> Cause | None:
        profile = profile or "prose"
        judgement = judge_text(self.words, finish_reason=self.finish_reason, profile=profile)
        cause = known_cause(judgement.cause)
        if cause not in {None, Cause.EMPTY}:
            return cause
        if self.error:
            return error_cause(self.error)
        return self.known or (None if self.may_be_empty else cause)


class ReplyBuilder:
    """Takes a whole reply, or each chunk of a stream."""

    def __init__(self, profile: str | None, *, streamed: bool) -> None:
        self.error: Exception | None = None
        self._transcript = Transcript(profile or "prose", streamed=streamed)
        self._text: list[str] = []  # all of it, which the transcript does not keep

    def add(self, piece: Any) -> bool:
        """Whether to read on."""
        transcript = self._transcript
        plain = piece is None or isinstance(piece, str)
        content = Content([ChoiceContent(text=piece or "")]) if plain else read_content(piece)
        if content is None:
            if transcript.answers:
                return True  # APIs add new kinds of event
            raise TypeError(
                f"cannot find the text in a {type(piece).__name__}: the chat function must give a "
                "string, or a reply shaped like OpenAI's, Anthropic's or Ollama's; "
                "for a stream, use stream()"
            )
        if not transcript.repeats(content):
            self._text += (choice.text for choice in content.choices if choice.index == 0)
        transcript.add(content)
        if content.error is not None:
            self.error = ReplyError(content.error)
        return not (transcript.loop or self.error)

    def build(self, reply: Any = None) -> ParsedReply:
        transcript = self._transcript
        answer = transcript.worst()
        if answer is None:
            return ParsedReply(error=self.error, reply=reply)
        nan = transcript.broken_logprobs(answer)
        found = nan or transcript.loop
        unfinished = None if self.error else transcript.unfinished(answer)
        return ParsedReply(
            text="".join(self._text),
            words="" if nan else answer.words(),  # as in judge_text, NaN outranks the words
            finish_reason=answer.finish_reason,
            may_be_empty=transcript.may_be_empty(answer),
            error=self.error,
            known=known_cause(found.cause) if found else unfinished,
            reply=reply,
        )


def known_cause(name: object) -> Cause | None:
    return _CAUSES.get(name) if isinstance(name, str) else None


def read(reply: Any, profile: str | None) -> ParsedReply:
    """A string, or a whole reply in any shape that `read_content` knows."""
    builder = ReplyBuilder(profile, streamed=False)
    builder.add(reply)
    return builder.build(reply)
