"""What a proxied reply says about the server. No I/O.

A bug in here leaves the reply unjudged, and it still reaches the client.
"""

import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import h11
import msgspec

from probed.activity.proxy_protocol import ProxiedReply, model_key
from probed.config import Target
from probed.detect import Finding
from probed.detect.recheck import is_varied
from probed.model.causes import Cause, Fault, Verdict
from probed.model.traffic import RequestShape, Suspicion
from probed.proxy.errors import log_bug
from probed.proxy.messages import MESSAGE_MAX_BYTES, header
from probed.proxy.request import RequestFacts, Route
from probed.reply.assess import Rules, assess
from probed.reply.errors import RUNNER_CRASHED, status_fault
from probed.reply.fields import label
from probed.reply.frames import Frame, is_html
from probed.reply.reader import Reader, Reply
from probed.reply.shapes import Chunk, token_mark

ERROR_MAX_BYTES = 16 << 10
FIRST_CHECK_CHARS = 16  # a stream's text is checked each time it has doubled
CHECK_MAX_CHARS = 256  # or has grown by this much for each choice
SKIM_AFTER_OUTPUTS = 16  # so the start of every stream is judged
OPENING_CHARS = 16  # further in, rounding changes a healthy reply too often
OPENINGS_MAX = 256
STEADY_REPLIES = 5  # with one opening; a prompt on which rounding matters seldom gets so far


class ReplyWatch(Reader):
    """Judges the body of a 200 reply while it passes, and once more when it ends."""

    def __init__(self, target: Target, *, streamed: bool, continues: bool = False) -> None:
        super().__init__(streamed=streamed, profile=target.profile, thresholds=target.thresholds)
        self._rules = Rules(profile=target.profile, thresholds=target.thresholds)
        self._cause: Cause | None = None
        self._findings: tuple[Finding, ...] = ()
        self._suspicion: Suspicion | None = None
        self._continues = continues
        self.prompt_tokens = 0
        self._next_check = FIRST_CHECK_CHARS
        self.may_skim = False  # the proxy is short of time, so tokens need only be counted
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
        return self._suspicion if self._suspicion and self.judged else None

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
        super().add_chunk(chunk)
        self.prompt_tokens = chunk.prompt_tokens or self.prompt_tokens
        if self.closed:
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
        """The client or the server has hung up part-way."""
        if not (self.closed or self.too_large):
            self._check(finished=False)
            self.closed = True

    def _skip(self, frame: Frame) -> bool:
        skims = self.may_skim and self.outputs >= SKIM_AFTER_OUTPUTS and not self._cause
        if frame.error or not (skims and (mark := token_mark(frame.data))):
            return False
        self._token_mark = mark
        self.outputs += 1
        return True

    def _parse(self, frame: Frame) -> Any:
        try:
            return msgspec.json.decode(frame.data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return super()._parse(frame)  # which is slower, but takes NaN and broken UTF-8

    def _check(self, *, finished: bool) -> None:
        reply = self.reply(finished=finished)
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


class Openings:
    """How the replies to repeated requests at temperature 0 began. It keeps hashes, and no text.

    Damaged weights can give one fluent sentence, which no rule can fault. A client that keeps
    sending the same request would get it every time, and each would put off the next probe.
    """

    def __init__(self) -> None:
        # The opening, and how many replies in a row had it and were not odd.
        self._known: dict[int, tuple[int, int]] = {}

    def compare(self, request: int, text: str, *, odd: bool) -> Suspicion | None:
        """What a change since the last reply says. After one, the next sets the standard anew.

        A change is odd. It fails, as a loop does, if the text is odd too or had long been steady.
        """
        opening = hash(text[:OPENING_CHARS])
        last_opening, steady = self._known.pop(request, (opening, 0))
        if opening != last_opening or (odd and steady):
            return Suspicion.FAILED if odd or steady >= STEADY_REPLIES else Suspicion.ODD
        self._known[request] = opening, steady + (not odd)  # the latest request comes last
        if len(self._known) > OPENINGS_MAX:
            del self._known[next(iter(self._known))]
        return None


class Inspection:
    """Follows one response from its head to its end, and sums it up for the daemon."""

    def __init__(
        self, target: Target, route: Route, head: h11.Response, facts: RequestFacts
    ) -> None:
        self._status, self._route = head.status_code, route
        kind, encoding = header(head, b"content-type"), header(head, b"content-encoding")
        self.failed = self._status >= 400
        self.sse = b"event-stream" in kind
        self.streamed = not self.failed and (self.sse or b"ndjson" in kind or facts.streamed)
        self.cause: Cause | None = None
        self.suspicion: Suspicion | None = None
        self._error = b""
        self._pieces = 0
        self._html = b"html" in kind
        self._watch: ReplyWatch | None = None
        self.encoded = encoding not in {b"", b"identity"}
        packed = encoding in {b"gzip", b"deflate"}
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if packed else None
        judged = route.judged and not target.skips(facts.model)
        if judged and self._status == 200 and (packed or not self.encoded):
            self._watch = ReplyWatch(target, streamed=self.streamed, continues=facts.continues)

    @property
    def can_be_held(self) -> bool:
        return self.failed or (self._watch is not None and not self.streamed)

    @property
    def between_frames(self) -> bool:
        return bool(self._watch and self._watch.between_frames and not self._inflater)

    @property
    def garbage(self) -> bool:
        return self.cause is not None and self.cause.verdict is Verdict.DEGENERATE

    @property
    def varied(self) -> bool:
        return self._watch is None or self._watch.varied

    @property
    def cut_short(self) -> bool:
        """Whether the stream's body has ended with neither a last frame nor a finish reason."""
        if self.streamed and self._watch and not self._pieces:
            return True
        reply = self._watch.reply() if self._watch and self._watch.judged else Reply()
        return not reply.fault and any(choice.cut_short for choice in reply.choices)

    @property
    def fault(self) -> Fault | None:
        """The server's error, from the status or from a frame."""
        if self.failed:
            return status_fault(self._status, self._error)
        return self._watch.fault if self._watch else None

    @property
    def tells_of_crash(self) -> bool:
        fault = self.fault
        return bool(fault and re.search(RUNNER_CRASHED, fault.message.lower()))

    @property
    def outputs(self) -> int:
        """Pieces of a stream so far. Where they cannot be read, a ping passes for one."""
        return (self._watch.outputs if self._watch else self._pieces) if self.streamed else 0

    @property
    def model(self) -> str:
        return model_key(label(self._watch.model)) if self._watch else ""

    def feed(self, body: bytes) -> None:
        if self.failed:
            self._error += body[: ERROR_MAX_BYTES - len(self._error)]
        elif self._html and not self._pieces and is_html(body):  # as from a gateway's default site
            self._watch, self.cause = None, Cause.NOT_A_MODEL_SERVER
        elif body:
            self._pieces += 1
            self._safely(self._feed, body)

    def skip_token(self, body: bytes) -> bool:
        """Take a piece in place of `feed`, if it is a token that need only be counted."""
        return self._watch is not None and not self._inflater and self._watch.skip_token(body)

    def skim(self) -> None:
        """From here on, judge only its start and its end, unless it has already failed."""
        if self._watch:
            self._watch.may_skim = True

    def end(self, *, whole: bool) -> None:
        """`whole` is false where the client left, or the proxy cut the reply short."""
        if self.failed and whole:
            assessment = assess(Reply(fault=self.fault), Rules())
            self.cause, self.suspicion = assessment.cause, assessment.suspicion
        else:
            self._safely(ReplyWatch.finish if whole else ReplyWatch.abandon)

    def compare(self, facts: RequestFacts, openings: Openings) -> None:
        """Compare a whole reply with the one that the same request got before."""
        watch = self._watch
        if facts.greedy_hash is None or self.cause or not (watch and watch.judged):
            return
        text = next((choice.words for choice in watch.reply().choices), "")
        change = openings.compare(facts.greedy_hash, text, odd=self.suspicion is not None)
        self.suspicion = change or self.suspicion

    def broke_off(self) -> None:
        """The server has closed the connection part-way."""
        self.end(whole=False)
        self.cause, self.suspicion = self.cause or Cause.RESET, Suspicion.DOWN

    def summary(self, facts: RequestFacts, parallel: int, *, whole: bool) -> ProxiedReply:
        watch = self._watch
        understood = whole and watch is not None and watch.judged and not watch.skimmed
        sound = understood and not (self.suspicion or self.cause)
        varied, shape = sound and self.varied, self._shape(facts, parallel)
        return ProxiedReply(
            model=facts.model or self.model,
            judged=self._route.judged and (understood or self.cause is not None),
            cause=self.cause,
            sound=sound,
            varied=varied,
            out_of_memory=b"memory" in self._error.lower(),
            findings=self._watch.findings if self._watch and self.garbage else (),
            params=facts.params if self.garbage else {},
            load_options=None if self.failed else facts.load_options,
            shape=shape if self.garbage else None,
            sound_shape=shape if varied else None,
            status=self._status,
            no_route=self._status == 404 and b"model" not in self._error.lower(),
        )

    def _shape(self, facts: RequestFacts, parallel: int) -> RequestShape | None:
        """The size of the request, unless the server may have died of it."""
        watch = self._watch
        if not watch or watch.fault or self.suspicion is Suspicion.DOWN:
            return None
        return RequestShape(
            prompt_tokens=max(watch.prompt_tokens, facts.prompt_tokens),
            reply_tokens=(watch.completion_tokens or watch.outputs) // max(len(watch.choices), 1),
            parallel=parallel,
        )

    def _feed(self, watch: ReplyWatch, body: bytes) -> None:
        if self._inflater:
            body = self._inflater.decompress(body, MESSAGE_MAX_BYTES)
            if self._inflater.unconsumed_tail:
                raise zlib.error
        watch.feed(body)

    def _safely(self, read: Callable[..., None], *args: bytes) -> None:
        if (watch := self._watch) is None:
            return
        try:
            read(watch, *args)
        except Exception as error:
            self._watch = self.cause = self.suspicion = None
            if not isinstance(error, zlib.error):
                log_bug(error, "left a reply unjudged")
        else:
            self.cause, self.suspicion = watch.cause, watch.suspicion
