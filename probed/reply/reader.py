"""Puts a reply together from its bytes or its chunks, in any dialect, in bounded memory."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from probed.detect import Finding, LoopWatcher, Thresholds, Token
from probed.detect.arguments import ArgumentsWatcher
from probed.detect.judge import STEP_CHARS
from probed.detect.types import DEFAULTS
from probed.model.causes import Cause, Fault
from probed.reply.errors import inner_fault
from probed.reply.fields import label
from probed.reply.frames import Frame, FrameParser
from probed.reply.shapes import CHOICES_MAX, CallChunk, ChoiceChunk, Chunk, read_chunk, read_tokens

TEXT_MAX_CHARS = 64_000  # of a longer reply the end is kept, which is where loops are
LOGPROBS_MAX = 256  # the latest are kept
CALLS_MAX = 128  # of a choice; the latest are kept
PIECES_MAX = 256  # of a text, before they are joined
FEW_TOKENS = 4  # a reply that was allowed no more than this may well say nothing
DOCUMENT_MAX_BYTES = 4 << 20
FRAME_MAX_BYTES = 1 << 20
# A frame's size is checked at fixed places in the body, so that no split changes the outcome.
STRIDE_BYTES = 16 << 10

_decode = json.JSONDecoder(strict=False).decode


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call."""

    name: str
    arguments: str  # JSON text, which may be cut off, or a custom tool's free text


@dataclass(slots=True, kw_only=True)
class Choice:
    """One of the answers in a reply."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    tokens: Sequence[Token] = ()  # empty where the server gives no logprobs
    finish: str | None = None  # the finish reason, in the words of OpenAI's chat
    non_text: bool = False  # it holds a tool call, an image or audio
    few_tokens: bool = False  # it reached a limit of FEW_TOKENS or less
    cut_short: bool = False  # its stream has not sent the last frame
    loop: Finding | None = None  # found while it streamed
    index: int = 0

    @property
    def arguments(self) -> str:
        """Those of its tool calls, with a line break between two calls."""
        return "\n".join([call.arguments for call in self.calls]) if self.calls else ""

    @property
    def words(self) -> str:
        """The text, or the reasoning of a model that has not got beyond it."""
        return self.text if self.text.strip() else self.reasoning or self.text

    @property
    def fault(self) -> Fault | None:
        """Why this is only half an answer, given that nothing more will come."""
        if self.finish in ("abort", "error"):
            return Fault(Cause.SERVER_ERROR, f"the reply ended with `{self.finish}`")
        if self.cut_short:
            return Fault(Cause.BAD_BODY, "the reply ended without its last frame")
        return None


@dataclass(slots=True)
class Reply:
    """What a server answered to one request, whole or so far."""

    choices: Sequence[Choice] = ()
    fault: Fault | None = None  # the error that ended it
    finished: bool = True  # False: more may come, or the caller hung up
    continues: bool = False  # it carries on from the prompt, and answers no message


class _TextTail:
    """The end of a text that arrives in pieces, and the loop that it fell into."""

    def __init__(self, watcher: LoopWatcher | ArgumentsWatcher | None, kept_chars: int) -> None:
        self.chars = 0
        self.loop: Finding | None = None
        self._watcher = watcher
        self._kept_chars = kept_chars
        self._pieces: list[str] = []
        self._unwatched = ""
        self._trimmed_at = 0

    def add(self, piece: str) -> None:
        self.chars += len(piece)
        self._pieces.append(piece)
        if len(self._pieces) > PIECES_MAX or self.chars - self._trimmed_at > self._kept_chars:
            self.joined()
        if self._watcher:
            self._unwatched += piece
            if self.chars % STEP_CHARS < len(piece):  # the watcher reads only whole steps
                self.loop = self._watcher.feed(self._unwatched[-TEXT_MAX_CHARS:])
                self._unwatched = ""

    def joined(self, room: int | None = None) -> str:
        text = "".join(self._pieces)
        text = text[max(len(text) - (self._kept_chars if room is None else room), 0) :]
        self._pieces, self._trimmed_at = [text], self.chars
        return text


@dataclass(slots=True)
class _CallBuffer:
    name: str
    id: str
    index: int | None
    arguments: _TextTail


class _Calls:
    """A choice's latest tool calls, whose pieces may arrive in turns."""

    def __init__(self, limits: Thresholds | None, kept_chars: int, calls_max: int) -> None:
        self._limits = limits  # None: nobody watches
        self.chars = 0
        self.loop: Finding | None = None
        self._kept_chars = kept_chars
        self._calls: deque[_CallBuffer] = deque(maxlen=calls_max)
        self._trimmed_at = 0

    def add(self, piece: CallChunk) -> None:
        call = self._continued_by(piece)
        if call is None:
            watcher = ArgumentsWatcher(self._limits) if self._limits else None
            call = _CallBuffer(
                "", label(piece.id), piece.index, _TextTail(watcher, self._kept_chars)
            )
            self._calls.append(call)
        if piece.name and not call.name:
            call.name = label(piece.name)
        call.arguments.add(piece.arguments)
        self.chars += len(piece.arguments)
        self.loop = self.loop or call.arguments.loop
        if self.chars - self._trimmed_at > self._kept_chars:
            self.joined()

    def joined(self) -> Sequence[Call]:
        """The calls in order. All their arguments together are bounded as one text is."""
        if not self._calls:
            return ()
        calls, room, self._trimmed_at = [], self._kept_chars, self.chars
        for call in reversed(self._calls):
            calls.append(Call(call.name, call.arguments.joined(room)))
            room = max(room - len(calls[-1].arguments) - 1, 0)
        return calls[::-1]

    def clear(self) -> None:
        self._calls.clear()

    def _continued_by(self, piece: CallChunk) -> _CallBuffer | None:
        """Some servers number no call, or give all one number, or name a call in every piece."""
        for call in reversed(self._calls):
            if piece.index is None or piece.index == call.index:
                if not (piece.name and call.name):
                    return call
                same = label(piece.id) == call.id if piece.id else piece.index is not None
                return call if same else None
        return None


@dataclass(slots=True)
class ChoiceBuffer:
    """A choice that is still arriving."""

    text: _TextTail
    reasoning: _TextTail
    calls: _Calls
    tokens: deque[Token]
    chunks: int = 0
    non_text: bool = False
    finish: str | None = None


class Reader:
    """Reads one reply: `feed` it the body's bytes, or `add` each chunk that a package has parsed.

    With a `profile`, it watches a stream for loops. It skips what it cannot read, and never raises.
    """

    choices_max = CHOICES_MAX
    calls_max = CALLS_MAX
    kept_chars = TEXT_MAX_CHARS
    logprobs_max = LOGPROBS_MAX
    frame_max_bytes = FRAME_MAX_BYTES

    def __init__(
        self, *, streamed: bool, profile: str | None = None, thresholds: Thresholds = DEFAULTS
    ) -> None:
        self.streamed = streamed
        self.choices: dict[int, ChoiceBuffer] = {}  # by index
        self.model = ""
        self.outputs = 0  # chunks that held generated output
        self.chars = 0  # a token with no text but a logprob counts as one
        self.completion_tokens: int | None = None
        self.loop: Finding | None = None  # the first, in any choice
        self.fault: Fault | None = None
        self.closed = False  # the last frame has come, so later bytes are ignored
        self.too_large = False  # a frame or the document was, and reading stopped there
        self._profile = profile if streamed else None
        self._thresholds = thresholds
        self._continues = False
        self._last_frame_due = False
        self._frames = FrameParser()
        self._document = bytearray()
        self._stride_left = STRIDE_BYTES
        self._frame_bytes = 0  # in whole strides

    @property
    def between_frames(self) -> bool:
        """Whether a frame could be appended to the stream right now."""
        return self.streamed and not self.too_large and self._frames.between_frames

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the body."""
        if not self.streamed:
            if len(self._document) + len(data) > DOCUMENT_MAX_BYTES:
                self._stop_reading()
            elif not self.too_large:
                self._document += data
            return
        start = 0
        while start < len(data) and not self.too_large:
            piece = data[start : start + self._stride_left]
            start += len(piece)
            self._stride_left -= len(piece)
            for frame in self._frames.feed(piece):
                self._add_frame(frame)
            if not self._stride_left:
                self._stride_left = STRIDE_BYTES
                self._frame_bytes = 0 if self.between_frames else self._frame_bytes + STRIDE_BYTES
                if self._frame_bytes > self.frame_max_bytes:
                    self._stop_reading()

    def end_body(self) -> None:
        """Read what is left, now that no more bytes will come."""
        for frame in self._frames.close() if self.streamed else [Frame(bytes(self._document))]:
            self._add_frame(frame)
        self._document.clear()

    def add(self, parsed: object) -> Chunk | None:
        """Take a whole reply or one chunk, as a dict or a package's object. None: unknown shape."""
        if chunk := read_chunk(parsed, self.choices_max):
            self.add_chunk(chunk)
        return chunk

    def add_chunk(self, chunk: Chunk) -> None:
        """Where all input ends up, and so the place for a subclass to follow the reply."""
        self.model = self.model or chunk.model
        self._continues |= chunk.continues
        if chunk.completion_tokens is not None:
            self.completion_tokens = chunk.completion_tokens
        # The openai package hides `[DONE]`, but the usage comes only after the last token.
        if chunk.last or (chunk.completion_tokens and not chunk.choices):
            self._last_frame_due = False
        elif chunk.choices and (chunk.partial or (self.streamed and chunk.continues)):
            self._last_frame_due = True
        has_output, repeated = False, chunk.recap and self.outputs > 0
        for piece in chunk.choices:
            choice = self.choices.get(piece.index) or self._new_choice(piece.index)
            choice.finish = piece.finish or choice.finish
            choice.non_text |= piece.non_text
            if chunk.recap and piece.calls and not choice.calls.chars:
                choice.calls.clear()  # the stream has at most named them
                if repeated:
                    self._extend(choice, ChoiceChunk(calls=piece.calls))
            if not repeated:
                has_output |= self._extend(choice, piece)
        self.outputs += has_output
        self.closed |= chunk.last
        if chunk.error is not None:
            self.fault = inner_fault(chunk.error)

    def reply(self, *, finished: bool = True) -> Reply:
        """What has been read so far."""
        choices = [
            Choice(
                text=choice.text.joined(),
                reasoning=choice.reasoning.joined(),
                calls=choice.calls.joined(),
                tokens=tuple(choice.tokens),
                finish=choice.finish,
                non_text=choice.non_text,
                few_tokens=choice.finish == "length" and self._had_few_tokens(choice),
                cut_short=self._last_frame_due and not choice.finish,
                loop=choice.text.loop or choice.reasoning.loop or choice.calls.loop,
                index=index,
            )
            for index, choice in sorted(self.choices.items())
        ]
        return Reply(choices, self.fault, finished, self._continues)

    def _add_frame(self, frame: Frame) -> None:
        self._frame_bytes = 0
        if self.closed or self.too_large or self._skip(frame):
            return
        if frame.data == b"[DONE]":
            self.add_chunk(Chunk(last=True))
            return
        body = self._parse(frame)
        chunk = read_chunk(body, self.choices_max) if body and type(body) is dict else None
        if frame.error and not (chunk and chunk.error is not None):
            chunk = Chunk(error=body or "", last=True)
        if chunk:
            self.add_chunk(chunk)

    def _skip(self, frame: Frame) -> bool:
        """Where a subclass may leave a frame unparsed."""
        return False

    def _parse(self, frame: Frame) -> Any:
        """The frame's JSON, or else its text."""
        text = frame.data.decode(errors="replace")
        try:
            return _decode(text)
        except (ValueError, RecursionError):
            return text

    def _new_choice(self, index: int) -> ChoiceBuffer:
        # Reasoning stutters and recovers, so it is allowed as much repetition as code.
        text, reasoning = self._new_text(self._profile), self._new_text(self._profile and "code")
        calls = _Calls(self._thresholds if self._profile else None, self.kept_chars, self.calls_max)
        self.choices[index] = ChoiceBuffer(text, reasoning, calls, deque(maxlen=self.logprobs_max))
        return self.choices[index]

    def _new_text(self, profile: str | None) -> _TextTail:
        watcher = LoopWatcher(profile, self._thresholds) if profile else None
        return _TextTail(watcher, self.kept_chars)

    def _extend(self, choice: ChoiceBuffer, piece: ChoiceChunk) -> bool:
        """Add a piece to its choice, and say whether it held any output."""
        choice.chunks += 1
        if piece.text:
            choice.text.add(piece.text)
        if piece.reasoning:
            choice.reasoning.add(piece.reasoning)
        tokens = self._add_tokens(choice, piece.logprobs) if piece.logprobs else 0
        chars = len(piece.text) + len(piece.reasoning)
        for call in piece.calls:
            choice.calls.add(call)
            chars += len(call.arguments)
        chars = chars or tokens
        self.chars += chars
        self.loop = self.loop or choice.text.loop or choice.reasoning.loop or choice.calls.loop
        return chars > 0 or piece.non_text

    def _add_tokens(self, choice: ChoiceBuffer, entries: Sequence[Any]) -> int:
        tokens = read_tokens(entries[-self.logprobs_max :], with_text=False)
        choice.tokens.extend(tokens)
        return len(tokens)

    def _had_few_tokens(self, choice: ChoiceBuffer) -> bool:
        if self.completion_tokens is None:
            return self.streamed and choice.chunks <= FEW_TOKENS
        return self.completion_tokens <= FEW_TOKENS * len(self.choices)

    def _stop_reading(self) -> None:
        self.too_large = True
        self._frames, self._document = FrameParser(), bytearray()
