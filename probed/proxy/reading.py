"""Judges a reply from its bytes, as they pass. No I/O and no clock."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from probed.client.shapes import read_content
from probed.client.transcript import ChoiceTranscript, Transcript
from probed.config.settings import Target
from probed.detect import Finding
from probed.detect.doubt import doubt
from probed.model.causes import MISTAKES, Cause
from probed.reply.fields import label
from probed.reply.frames import Frame, FrameParser
from probed.servers.errors import inner_fault

DOCUMENT_MAX_BYTES = 4 << 20
FRAME_MAX_BYTES = 1 << 20
# A frame's size is checked at fixed places in the body, so that no split changes the outcome.
STRIDE_BYTES = 16 << 10
FIRST_LOOK_CHARS = 16  # a stream's text is looked at each time it has doubled
LOOK_MAX_CHARS = 256  # or has grown by this much for each choice

_NOT_THE_SERVERS_FAULT = MISTAKES | {Cause.OVERLOADED}
_decode = json.JSONDecoder(strict=False).decode


class ReplyWatch:
    """Reads the body of one 200 reply on a judged route, as it passes."""

    def __init__(self, target: Target, *, streamed: bool) -> None:
        self.outputs = 0  # frames that carried generated output
        self.judged = False  # it was understood as generated output
        self.cause: Cause | None = None  # sure
        self.findings: tuple[Finding, ...] = ()  # without their details, which quote the text
        self.doubtful = False
        self._streamed = streamed
        self._transcript = Transcript(target.profile, target.thresholds, streamed=streamed)
        self._parser: FrameParser | None = FrameParser() if streamed else None
        self._document = bytearray()
        self._over = False  # the outcome stands
        self._stride_left = STRIDE_BYTES
        self._frame_bytes = 0  # in whole strides
        self._next_look = FIRST_LOOK_CHARS

    @property
    def between_frames(self) -> bool:
        """Whether an error frame could be appended right now."""
        return self._parser is not None and self._parser.between_frames

    @property
    def chars(self) -> int:
        return self._transcript.chars

    @property
    def text(self) -> str:
        """Of the first choice."""
        return next((answer.words() for answer in self._transcript.answers.values()), "")

    @property
    def model(self) -> str:
        return label(self._transcript.model)

    def feed(self, chunk: bytes) -> None:
        if not self._streamed:
            if len(self._document) + len(chunk) > DOCUMENT_MAX_BYTES:
                self._give_up()
            elif not self._over:
                self._document += chunk
            return
        start = 0
        while self._parser and start < len(chunk):
            piece = chunk[start : start + self._stride_left]
            start += len(piece)
            self._stride_left -= len(piece)
            for frame in self._parser.feed(piece):
                self._take(frame)
            if not self._stride_left:
                self._stride_left = STRIDE_BYTES
                self._frame_bytes = 0 if self.between_frames else self._frame_bytes + STRIDE_BYTES
                if self._frame_bytes > FRAME_MAX_BYTES:
                    self._give_up()

    def finish(self) -> None:
        """The body ended."""
        for frame in self._parser.close() if self._parser else [Frame(bytes(self._document))]:
            self._take(frame)
        self._document.clear()
        if not self._over:
            self._conclude()
            self.doubtful |= self._streamed and self.judged  # its last frame never came

    def abandon(self) -> None:
        """The client or the server hung up part-way."""
        if not self._over:
            self._look()
        self._over = True
        self._document.clear()

    def _take(self, frame: Frame) -> None:
        self._frame_bytes = 0
        if self._over:
            return
        if frame.data == b"[DONE]":
            self._conclude()
            return
        text = frame.data.decode(errors="replace")
        try:
            body = _decode(text)
        except (ValueError, RecursionError):
            body = text
        content = read_content(body) if type(body) is dict else None
        transcript = self._transcript
        if content:
            transcript.add(content)
            self.outputs = transcript.outputs
            self.judged = bool(transcript.answers)
        if content and content.error is not None:
            self._fail(body if body.get("error") else content.error)
        elif frame.error:
            self._fail(body)
        elif content and content.last:
            self._conclude()
        elif transcript.loop and not self.cause:
            self._convict([transcript.loop])
        elif self._streamed and transcript.chars >= self._next_look:
            step = min(transcript.chars, LOOK_MAX_CHARS * len(transcript.answers))
            self._next_look = transcript.chars + step
            self._look()

    def _look(self) -> None:
        """At a reply that is not finished."""
        for answer in self._transcript.answers.values():
            self._convict(self._transcript.findings_so_far(answer))
            self._weigh(answer, finished=False)

    def _conclude(self) -> None:
        """The whole text decides the cause, as it does in probed.client."""
        self._over, self.cause, self.findings = True, None, ()
        transcript = self._transcript
        for answer in transcript.answers.values():
            self._convict(transcript.findings(answer))
            self.doubtful |= answer.finish_reason in ("abort", "error")
            if not transcript.had_few_tokens(answer):
                self._weigh(answer, finished=True)
        self._convict(filter(None, [transcript.loop]))

    def _weigh(self, answer: ChoiceTranscript, *, finished: bool) -> None:
        continues = self._transcript.continues
        if not self.doubtful and doubt(answer.words(), finished=finished, continues=continues):
            self.doubtful = True

    def _fail(self, error: Any) -> None:
        """The text is judged first, since a stream of garbage often ends in an error too."""
        self._over = self.judged = True
        for answer in self._transcript.answers.values():
            self._convict(f for f in self._transcript.findings(answer) if f.cause != Cause.EMPTY)
            self._weigh(answer, finished=False)
        cause = _error_cause(error)
        self.cause = self.cause or cause
        self.doubtful |= cause not in _NOT_THE_SERVERS_FAULT

    def _convict(self, findings: Iterable[Finding]) -> None:
        if not self.cause and (found := tuple(replace(each, detail="") for each in findings)):
            self.cause, self.findings, self.doubtful = Cause(found[0].cause), found, True

    def _give_up(self) -> None:
        self._parser = None
        self._document.clear()
        if not self._over:
            self._over = True
            self.judged, self.cause, self.findings, self.doubtful = False, None, (), False


def _error_cause(error: Any) -> Cause:
    return inner_fault({"error": error} if isinstance(error, str) else error).cause
