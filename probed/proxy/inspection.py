"""What a proxied reply says about the server. No I/O.

A bug in here leaves the reply unjudged, and it still reaches the client.
"""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import h11

from probed.activity.proxy_protocol import ProxiedReply, model_key
from probed.config import Target
from probed.detect.runs import ENDLESS_COPIES
from probed.model.causes import Cause, Fault, Verdict
from probed.model.traffic import RequestShape, Suspicion
from probed.proxy.errors import log_bug
from probed.proxy.messages import MESSAGE_MAX_BYTES, header
from probed.proxy.request import RequestFacts, Route
from probed.proxy.watch import LATER_RUN, ReplyWatch
from probed.reply.assess import Rules, assess
from probed.reply.errors import RUNNER_CRASHED, status_fault
from probed.reply.fields import label
from probed.reply.frames import is_html
from probed.reply.reader import Reply
from probed.reply.splice import Delivered

ERROR_MAX_BYTES = 16 << 10
OPENING_CHARS = 16  # further in, rounding changes a healthy reply too often
OPENINGS_MAX = 256
STEADY_REPLIES = 5  # with one opening; a prompt on which rounding matters seldom gets so far


class StreamProgress(NamedTuple):
    """How far a stream has come."""

    frames: bool = False  # more than a head and comments
    chars: int = 0
    outputs: int = 0
    suspicion: Suspicion | None = None
    ended: bool = False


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
        self._status, self._route, self._end_loops = head.status_code, route, target.end_loops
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
        judged = route.judged and not (target.skips(facts.model) or facts.renders)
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
    def could_be_garbage(self) -> bool:
        return self._watch is not None and self._watch.could_be_garbage

    @property
    def in_run(self) -> bool:
        return self._watch is not None and self._watch.in_run

    @property
    def ended(self) -> bool:
        return self._watch is not None and self._watch.ended

    @property
    def calm(self) -> bool:
        """Whether nothing in a stream under way could be a reason to keep it back."""
        watch = self._watch
        return watch is None or not (self.suspicion or watch.in_run)

    @property
    def runaway(self) -> str:
        """How a reply that would not end by itself went on, in words for its user, or ""."""
        if (watch := self._watch) is None or (self.streamed and watch.ended):
            return ""
        if watch.endless and not (watch.ended and watch.stopped):
            return f"repeated one character or special token {ENDLESS_COPIES} times"
        loops = watch.loop if self.streamed else self.cause is Cause.LOOP
        return "fell into a loop" if self._end_loops and loops else ""

    @property
    def progress(self) -> StreamProgress:
        if (watch := self._watch) is None:
            return StreamProgress(True, 0, self.outputs)
        frames = watch.first_frame is not None
        return StreamProgress(frames, watch.chars, watch.outputs, self.suspicion, watch.ended)

    def garbage_in(self, sent: StreamProgress) -> bool:
        """Whether that much of a stream holds garbage. The few tokens that begin a run do not."""
        if not (self.garbage and self._watch and sent.outputs):
            return False
        if self._watch.in_run and not sent.suspicion:
            return sent.outputs - self._watch.run_start[1] >= LATER_RUN
        return True

    def sound_part(
        self, sent: StreamProgress, *, probes_got_garbage: bool, cleared: bool
    ) -> Delivered | None:
        """The plain text that the client has had, if it can be trusted and is known in full.

        If probes got garbage, so is all that follows the fault, and only a run shows its place.
        `cleared`: a probe has passed since the text failed a rule.
        """
        watch = self._watch
        if not (watch and watch.first_frame) or sent.ended:
            return None
        if not sent.outputs:
            return Delivered(first_frame=watch.first_frame)
        choices = watch.reply().choices
        plain = len(choices) == 1 and not (choices[0].reasoning or choices[0].non_text)
        if not plain or watch.skimmed or watch.chars != len(choices[0].text):
            return None
        chars, tokens = sent.chars, sent.outputs
        if probes_got_garbage:
            run_chars, run_tokens = watch.run_start
            if not watch.in_run or sent.suspicion or tokens - run_tokens >= LATER_RUN:
                return None
            chars, tokens = min(chars, run_chars), min(tokens, run_tokens)
        elif (self.garbage or (sent.suspicion or 0) >= Suspicion.FAILED) and not cleared:
            return None
        return Delivered(first_frame=watch.first_frame, text=choices[0].text[:chars], tokens=tokens)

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
        choices = watch.reply().choices if watch and sound else ()
        varied, shape = sound and self.varied, self._shape(facts, parallel)
        return ProxiedReply(
            model=facts.model or self.model,
            judged=self._route.judged and (understood or self.cause is not None),
            cause=self.cause,
            sound=sound,
            varied=varied,
            tool_call=sound and any(each.calls for each in choices),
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
