"""Judges the body of a 200 reply while it passes, and once more when it ends. No I/O."""

from dataclasses import replace
from typing import Any

import msgspec

from probed.config import Target
from probed.detect import Finding
from probed.detect.arguments import unescaped
from probed.detect.garbage import CERTAIN_RUN, flat_noise
from probed.detect.judge import LAYOUT
from probed.detect.recheck import is_varied
from probed.detect.runs import ENDLESS_COPIES, could_be_garbage, endless_run, final_copies, run_unit
from probed.model import Json
from probed.model.causes import Cause
from probed.model.traffic import Suspicion
from probed.reply.assess import Rules, assess
from probed.reply.frames import Frame
from probed.reply.reader import FEW_TOKENS, Reader, Reply
from probed.reply.shapes import ChoiceChunk, Chunk, token_mark

FIRST_CHECK_CHARS = 16  # a stream's text is checked each time it has doubled
CHECK_MAX_CHARS = 256  # or has grown by this much for each choice
SKIM_AFTER_OUTPUTS = 16  # so the start of every stream is judged
OPENING_CHARS = 256  # a start that could still be garbage is read again up to this length
# Equal pieces in a row that make a run: at a stream's start, and later, where `000` is common.
OPENING_RUN, LATER_RUN = 3, 4
SUSPECT_RUN = 16  # asks for a probe, later in a stream

_RULERS = frozenset(LAYOUT + "`") - {"."}


class ReplyWatch(Reader):
    def __init__(self, target: Target, *, streamed: bool, continues: bool = False) -> None:
        super().__init__(streamed=streamed, profile=target.profile, thresholds=target.thresholds)
        self.prompt_tokens = 0
        self.first_frame: Json | None = None
        self.ended = False  # every choice has its finish reason, or the last frame has come
        self.endless: Finding | None = None  # it has ended in a run that no sound reply has
        self.could_be_garbage = streamed  # all of its output so far
        self.in_run = False
        self.run_start = 0, 0  # the characters and the outputs before the latest equal pieces
        self.may_skim = False  # the proxy is short of time, so tokens need only be counted
        self._rules = Rules(profile=target.profile, thresholds=target.thresholds)
        self._cause: Cause | None = None
        self._findings: tuple[Finding, ...] = ()
        self._suspicion: Suspicion | None = None
        self._run_suspicion: Suspicion | None = None  # ends with the run, or with the reply
        self._continues = continues
        self._next_check, self._next_run_check = FIRST_CHECK_CHARS, ENDLESS_COPIES
        self._opening, self._followed = "", 0  # the start that could be garbage, and its pieces
        self._unit, self._pieces = "", 0  # of the latest equal pieces
        self._token_mark = b""  # of the latest token that was only counted

    @property
    def skimmed(self) -> bool:
        """Whether its text has gaps, so that only the way in which it ends can be judged."""
        return bool(self._token_mark)

    @property
    def judged(self) -> bool:
        """Whether it was understood as generated output, or as an error."""
        return bool(self.choices or self.fault) and (self.closed or not self.too_large)

    @property
    def cause(self) -> Cause | None:
        return self._cause if self._cause and self.judged else None

    @property
    def suspicion(self) -> Suspicion | None:
        if not (self._suspicion or self._run_suspicion) or not self.judged:
            return None
        return max(filter(None, (self._suspicion, self._run_suspicion)))

    @property
    def stopped(self) -> bool:
        """Whether the model has ended every choice by itself, and not at a limit."""
        return all(each.finish == "stop" for each in self.choices.values())

    @property
    def varied(self) -> bool:
        """Whether it has begun with more than a run or a tight loop."""
        choices = self.reply(finished=False).choices
        return any(each.non_text or is_varied(each.reasoning + each.text) for each in choices)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Why it is garbage, without the details, which quote the user's text."""
        return tuple(replace(each, detail="") for each in self._findings if each.cause)

    def add_chunk(self, chunk: Chunk) -> None:
        before = self.chars, self.outputs
        # The usage, which comes last, decides only whether a reply may say next to nothing.
        settled = self.ended and not self.suspicion and self.outputs > FEW_TOKENS
        super().add_chunk(chunk)
        self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens
        grew = self.outputs > before[1]
        if self.streamed and grew and chunk.choices and not chunk.choices[0].index:
            self._follow_run(chunk.choices[0], before)
        if self.chars >= self._next_run_check and not self.endless:
            self._check_run()
        if self.closed or self.ended or (chunk.choices and chunk.choices[-1].finish):
            self.ended = self.closed or all(each.finish for each in self.choices.values())
        if self.ended and (self.streamed or self.closed):
            if grew or self.fault or not settled:
                self._check(finished=True)
        elif self.streamed and (self.chars >= self._next_check or (self.loop and not self._cause)):
            self._next_check = self.chars + min(self.chars, CHECK_MAX_CHARS * len(self.choices))
            self._check(finished=False)

    def skip_token(self, piece: bytes) -> bool:
        """Count a piece that is just one token of a skimmed stream, at less cost than `feed`."""
        mark = self._token_mark
        if mark and mark in piece and self._frames.is_one(piece) and not self.closed:
            self.outputs += 1
            return True
        return False

    def finish(self) -> None:
        """The body has ended."""
        self.end_body()
        if not (self.closed or self.too_large):
            self._check(finished=True)
            if self.streamed:  # its last frame never came
                self._suspicion = self._suspicion or Suspicion.ODD
            self.closed = True

    def abandon(self) -> None:
        """The client, the server or the proxy has hung up part-way."""
        if not (self.closed or self.too_large):
            self._check(finished=False)
            self.closed = True

    def _skip(self, frame: Frame) -> bool:
        skims = self.may_skim and self.outputs >= SKIM_AFTER_OUTPUTS and not self._cause
        if frame.error or self.in_run or not (skims and (mark := token_mark(frame.data))):
            return False
        self._token_mark, self._unit = mark, ""
        self.outputs += 1
        return True

    def _parse(self, frame: Frame) -> Any:
        try:
            parsed = msgspec.json.decode(frame.data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            parsed = super()._parse(frame)  # which is slower, but takes NaN and broken UTF-8
        if self.first_frame is None and self.streamed and type(parsed) is dict:
            self.first_frame = parsed
        return parsed

    def _follow_run(self, choice: ChoiceChunk, before: tuple[int, int]) -> None:
        piece = choice.text or choice.reasoning or choice.arguments
        unit = run_unit(piece)
        if self.could_be_garbage:
            opening, self._followed = self._opening + piece, self._followed + 1
            # A tokenizer has long pieces for Markdown, but a broken model repeats one character.
            markup = unit in _RULERS and len(piece) > 1 and not piece.isspace()
            self.could_be_garbage = not (choice.non_text or markup) and could_be_garbage(opening)
            self._opening = opening if len(opening) <= OPENING_CHARS else self._opening
        elif not (unit or self._unit):
            return  # nearly every token
        if unit and unit == self._unit:
            self._pieces += 1
        else:
            self._unit, self._pieces, self.run_start = unit, 1, before
        if not self.could_be_garbage:
            self.in_run = self._pieces >= LATER_RUN and unit not in _RULERS
            suspect = self.in_run and self._pieces >= SUSPECT_RUN
            self._run_suspicion = Suspicion.FAILED if suspect else None
            return
        self.in_run = self._pieces >= OPENING_RUN and self._pieces == self._followed
        if self.in_run and self._pieces >= CERTAIN_RUN:
            self._run_suspicion = Suspicion.CERTAIN
        else:
            self._run_suspicion = Suspicion.FAILED if flat_noise(self._opening) else None

    def _check_run(self) -> None:
        choices = self.reply(finished=False).choices
        texts = (
            text for one in choices for text in (one.text, one.reasoning, unescaped(one.arguments))
        )
        copies = max(map(final_copies, texts), default=0)
        self._next_run_check = self.chars + max(ENDLESS_COPIES - copies, 1)
        if copies >= ENDLESS_COPIES and not self.skimmed:
            self.endless = endless_run(copies)
            self._check(finished=False)

    def _check(self, *, finished: bool) -> None:
        reply = self.reply(finished=finished)
        if finished and not (reply.fault or any(each.cut_short for each in reply.choices)):
            self._run_suspicion = None  # the whole text decides
        if self.skimmed:
            fault = reply.fault or next((each.fault for each in reply.choices if each.fault), None)
            if not (finished and fault):
                return
            reply = Reply(fault=fault)
        assessment = assess(reply, self._rules)
        # The first cause stands until the whole text can decide.
        if finished or not self._cause:
            self._cause, self._findings = assessment.cause, assessment.findings
            self._suspicion = assessment.suspicion or (None if finished else self._suspicion)
        if self.endless and not (assessment.degenerate or (finished and self.stopped)):
            self._cause, self._findings = Cause(self.endless.cause), (self.endless,)
            self._suspicion = max(self._suspicion or Suspicion.FAILED, Suspicion.FAILED)
