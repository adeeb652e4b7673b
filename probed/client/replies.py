"""Turns whatever a chat function returns or raises into a report and a result. No I/O."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from probed.model import Json
from probed.model.causes import Cause, Fault, cause_named
from probed.reply.assess import Assessment, Rules, assess, may_be_empty, with_reasoning
from probed.reply.errors import cause_of, error_message, lacks_resources
from probed.reply.reader import TEXT_MAX_CHARS, Reader
from probed.reply.shapes import ChoiceChunk, Chunk, read_chunk

# These mean that the call itself is wrong, and say nothing about the server.
CALLERS_BUGS = (TypeError, AttributeError, NameError, LookupError, AssertionError, ImportError)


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


class ReplyError(RuntimeError):
    """An error that came as a reply or a chunk, and that no package raised."""

    def __init__(self, body: Any) -> None:
        super().__init__(error_message(body) or str(body))
        self.body = body


class CallOutput:
    """What one call of a chat function gave: a whole reply, a stream's chunks, or an error."""

    def __init__(self, profile: str | None, *, streamed: bool = False) -> None:
        self.error: Exception | None = None
        self._rules = Rules(profile=profile or "prose")
        self._reader = Reader(streamed=streamed, profile=self._rules.profile)
        self._text: list[str] = []  # all of the first choice, where the reader keeps only its end
        self._whole: Any = None
        self._assessment: Assessment | None = None

    def add(self, piece: Any) -> bool:
        """Take a string, a reply or a chunk, and say whether to read on."""
        reader = self._reader
        plain = piece is None or isinstance(piece, str)
        chunk = Chunk([ChoiceChunk(text=piece or "")]) if plain else read_chunk(piece)
        if chunk is None:
            if reader.choices:
                return True  # APIs add new kinds of event
            raise TypeError(
                f"cannot find the text in a {type(piece).__name__}: the chat function must give a "
                "string, or a reply shaped like OpenAI's, Anthropic's or Ollama's; "
                "for a stream, use stream()"
            )
        if not (chunk.recap and reader.outputs):
            self._text += (choice.text for choice in chunk.choices if choice.index == 0)
        reader.add_chunk(chunk)
        self._whole = None if reader.streamed else piece
        if chunk.error is not None:
            self.error = ReplyError(chunk.error)
        return not (reader.loop or self.error)

    def report(self) -> Json | None:
        """What to send probed so that it reaches the same cause, by the operator's thresholds.

        None where the call failed through this machine's own fault, which is no news of the server.
        """
        assessment = self._assess()
        choice, fault = assessment.choice, assessment.fault
        # Blocking clients raise only the last address's error, which without IPv6 hides a refusal.
        if self.error and not assessment.finding and lacks_resources(self.error):
            return None
        if assessment.cause is Cause.NAN:  # a report has no logprobs, and they outrank the text
            return {"text": "", "error": Cause.NAN, "finish_reason": choice.finish}
        cut_call = choice.calls and choice.finish == "length"
        return {
            "text": with_reasoning(choice)[-TEXT_MAX_CHARS:],
            **({"arguments": [call.arguments for call in choice.calls]} if choice.calls else {}),
            # The daemon's rules for a whole text may miss the loop that this was cut off for.
            "error": choice.loop.cause if choice.loop else fault and fault.cause,
            # This is how a report says that no text was due.
            "finish_reason": "tool_calls"
            if may_be_empty(choice) and not cut_call
            else choice.finish,
        }

    def result(self, answer: Json | None) -> Result:
        """The result, given probed's answer to the report. Without one, the client's own stands."""
        assessment, answer = self._assess(), answer or {}
        cause = cause_named(answer.get("cause"))
        beyond_text = assessment.fault or assessment.choice.loop or assessment.cause is Cause.NAN
        if cause is None and (beyond_text or answer.get("outcome") != "ok"):
            cause = assessment.cause
        if cause:
            return Result(cause=cause, error=self.error)
        return Result(text="".join(self._text), reply=self._whole)

    def _assess(self) -> Assessment:
        if self._assessment is None:
            reply = self._reader.reply()
            if self.error:
                # To the caller, this machine's own fault is still a failure to connect.
                reply = replace(reply, fault=Fault(cause_of(self.error) or Cause.REFUSED, ""))
            self._assessment = assess(reply, self._rules)
        return self._assessment
