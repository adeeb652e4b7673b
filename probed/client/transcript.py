"""A reply put together from its chunks, and judged choice by choice. No I/O."""

from collections import deque
from itertools import chain

from probed.client.shapes import ChoiceContent, Content
from probed.detect import Finding, LoopWatcher, Thresholds, Token, judge_text
from probed.detect.logprobs import flat_logprobs, nan_logprobs
from probed.detect.runs import sole_character, special_run
from probed.detect.stream import LAYOUT, STEP_CHARS
from probed.detect.types import DEFAULTS
from probed.model.causes import Cause

TEXT_MAX_CHARS = 64_000  # of a longer reply the end is judged, which is where loops are
PIECES_MAX = 256  # then they are joined
LOGPROBS_MAX = 256  # the latest are judged
LOGPROBS_MIN = 8  # to judge an unfinished reply by
SO_FAR_CHARS = 4000  # of its end are searched for special tokens
FEW_TOKENS = 4  # a reply that was allowed no more than this may well say nothing

_MAY_RUN = LAYOUT.replace(".", "")


class Text:
    """The end of a text that arrives in pieces, and the loop that it fell into."""

    def __init__(self, watcher: LoopWatcher | None, kept_chars: int) -> None:
        self._kept_chars = kept_chars
        self.chars = 0
        self.loop: Finding | None = None
        self._watcher = watcher
        self._pieces: list[str] = []
        self._unwatched = ""
        self._trimmed_at = 0

    def add(self, piece: str) -> None:
        self.chars += len(piece)
        self._pieces.append(piece)
        if len(self._pieces) > PIECES_MAX or self.chars - self._trimmed_at > self._kept_chars:
            self.end()
        if self._watcher:
            self._unwatched += piece
            if self.chars % STEP_CHARS < len(piece):  # only then does the watcher look
                self.loop = self._watcher.feed(self._unwatched[-TEXT_MAX_CHARS:])
                self._unwatched = ""

    def end(self) -> str:
        text = "".join(self._pieces)[-self._kept_chars :]
        self._pieces, self._trimmed_at = [text], self.chars
        return text


class ChoiceTranscript:
    """One choice, so far."""

    def __init__(self, text: Text, reasoning: Text) -> None:
        self.text = text
        self.reasoning = reasoning
        self.chunks = 0
        self.non_text = False
        self.finish_reason: str | None = None
        self.logprobs: deque[float] = deque(maxlen=LOGPROBS_MAX)

    def add(self, choice: ChoiceContent) -> bool:
        """Whether it held output."""
        self.chunks += 1
        if choice.text:
            self.text.add(choice.text)
        if choice.reasoning:
            self.reasoning.add(choice.reasoning)
        if choice.logprobs:
            self.logprobs.extend(choice.logprobs)
        self.non_text |= choice.non_text
        return bool(choice.text or choice.reasoning or choice.non_text or choice.logprobs)

    def words(self) -> str:
        """A model may spend all its tokens on sane thinking."""
        text = self.text.end()
        return text if text.strip() else self.reasoning.end() or text

    def tokens(self) -> list[Token]:
        return [Token("", logprob) for logprob in self.logprobs]


class Transcript:
    """Memory is bounded, however long the reply."""

    def __init__(
        self,
        profile: str = "prose",
        thresholds: Thresholds = DEFAULTS,
        *,
        streamed: bool,
        kept_chars: int = TEXT_MAX_CHARS,
    ) -> None:
        self.answers: dict[int, ChoiceTranscript] = {}
        self.outputs = 0  # chunks that held generated output
        self.chars = 0  # a token with no text but a logprob counts as one
        self.tokens: int | None = None
        self.model = ""
        self.continues = False
        self.loop: Finding | None = None  # only a stream is watched for one
        self._profile = profile
        self._thresholds = thresholds
        self._streamed = streamed
        self._kept_chars = kept_chars
        self._end_due = False

    def add(self, content: Content) -> None:
        self.model = self.model or content.model
        self.continues |= content.continues
        if content.tokens is not None:
            self.tokens = content.tokens
        # The openai package hides `[DONE]`, but the usage comes only after the last token.
        if content.last or (content.tokens and not content.choices):
            self._end_due = False
        elif content.choices and (content.partial or (self._streamed and content.continues)):
            self._end_due = True
        output, repeated = False, self.repeats(content)
        for choice in content.choices:
            if (answer := self.answers.get(choice.index)) is None:
                # Reasoning stutters and recovers, so it gets the patience that code does.
                answer = ChoiceTranscript(self._text(self._profile), self._text("code"))
                self.answers[choice.index] = answer
            if choice.finish_reason:
                answer.finish_reason = choice.finish_reason
            if repeated:
                answer.non_text |= choice.non_text
            elif answer.add(choice):
                output = True
                self.chars += len(choice.text) + len(choice.reasoning) or len(choice.logprobs)
                self.loop = self.loop or answer.text.loop or answer.reasoning.loop
        self.outputs += output

    def _text(self, profile: str) -> Text:
        watcher = LoopWatcher(profile, self._thresholds) if self._streamed else None
        return Text(watcher, self._kept_chars)

    def unfinished(self, answer: ChoiceTranscript) -> Cause | None:
        """Why an answer to which nothing more will come is only half of one."""
        if answer.finish_reason in ("abort", "error"):
            return Cause.SERVER_ERROR
        return Cause.BAD_BODY if self._end_due and not answer.finish_reason else None

    def repeats(self, content: Content) -> bool:
        return content.recap and self.outputs > 0

    def worst(self) -> ChoiceTranscript | None:
        """The first answer that is garbage or unfinished, or else the first."""
        answers = [self.answers[index] for index in sorted(self.answers)]
        if len(answers) <= 1:
            return next(iter(answers), None)
        looped = (each for each in answers if each.text.loop or each.reasoning.loop)
        bad = chain(looped, filter(self.findings, answers), filter(self.unfinished, answers))
        return next(bad, answers[0])

    def broken_logprobs(self, answer: ChoiceTranscript) -> Finding | None:
        tokens, limits = answer.tokens(), self._thresholds
        return nan_logprobs(tokens, limits) or flat_logprobs(tokens, limits)

    def findings(self, answer: ChoiceTranscript) -> tuple[Finding, ...]:
        """Why a finished answer is garbage, if it is."""
        judgement = judge_text(
            answer.words(),
            finish_reason=answer.finish_reason,
            profile=self._profile,
            tokens=answer.tokens(),
            thresholds=self._thresholds,
        )
        harmless = ("", "empty") if self.may_be_empty(answer) else ("",)
        return tuple(each for each in judgement.findings if each.cause not in harmless)

    def findings_so_far(self, answer: ChoiceTranscript) -> tuple[Finding, ...]:
        """What no later text could excuse. A repeat may yet end, so that is left to the watcher."""
        text, limits = answer.words(), self._thresholds
        run = sole_character(text, truncated=False)
        # A rule may open a reply.
        flood = run and run.measured >= limits.char_run and text.strip().strip(_MAY_RUN)
        findings = (
            self.broken_logprobs(answer) if len(answer.logprobs) >= LOGPROBS_MIN else None,
            special_run(text[-SO_FAR_CHARS:], limits),
            run if flood else None,
        )
        return tuple(filter(None, findings))

    def may_be_empty(self, answer: ChoiceTranscript) -> bool:
        """Whether no text was due."""
        excused = answer.non_text or answer.finish_reason in ("tool_calls", "content_filter")
        return excused or self.had_few_tokens(answer)

    def had_few_tokens(self, answer: ChoiceTranscript) -> bool:
        if answer.finish_reason != "length":
            return False
        if self.tokens is None:
            return self._streamed and answer.chunks <= FEW_TOKENS
        return self.tokens <= FEW_TOKENS * len(self.answers)
