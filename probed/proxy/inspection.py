"""What one reply on a route of work says about the server. No I/O.

Whatever goes wrong in here leaves the reply unjudged, and it passes.
"""

import logging
import traceback
import zlib
from collections.abc import Callable

import h11

from probed.activity.proxy_protocol import ProxiedReply, model_key
from probed.config import Target
from probed.model.causes import MISTAKES, Cause, Verdict
from probed.model.traffic import CHARS_PER_TOKEN, RequestShape
from probed.proxy.keeping import MESSAGE_MAX_BYTES
from probed.proxy.messages import header
from probed.proxy.openings import Openings
from probed.proxy.reading import ReplyWatch
from probed.proxy.routes import Route
from probed.proxy.upload import RequestFacts
from probed.servers.errors import response_fault
from probed.transport import Response

log = logging.getLogger(__name__)

ERROR_MAX_BYTES = 16 << 10
_bugs_told: set[str] = set()  # by line of code


class Inspection:
    def __init__(self, target: Target, route: Route, head: h11.Response, *, asked_stream: bool):
        self._status, self._route = head.status_code, route
        kind, encoding = header(head, b"content-type"), header(head, b"content-encoding")
        self.failed = self._status >= 400
        self.sse = b"event-stream" in kind
        self.streamed = not self.failed and (self.sse or b"ndjson" in kind or asked_stream)
        self.cause: Cause | None = None
        self.doubtful = False
        self._error = b""
        self._pieces = 0
        self._watch: ReplyWatch | None = None
        packed = encoding in {b"gzip", b"deflate"}
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if packed else None
        if route.judged and self._status == 200 and (packed or encoding in {b"", b"identity"}):
            self._watch = ReplyWatch(target, streamed=self.streamed)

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
    def bad_text(self) -> bool:
        """Whether the doubt is about what the model wrote, and not about an error."""
        return self.doubtful and (self.cause is None or self.garbage)

    @property
    def outputs(self) -> int:
        """Pieces of a stream so far. Where they cannot be read, a ping passes for one."""
        return (self._watch.outputs if self._watch else self._pieces) if self.streamed else 0

    @property
    def model(self) -> str:
        return model_key(self._watch.model) if self._watch else ""

    def feed(self, body: bytes) -> None:
        if self.failed:
            self._error += body[: ERROR_MAX_BYTES - len(self._error)]
        elif body:
            self._pieces += 1
            self._safely(self._feed, body)

    def end(self, *, whole: bool) -> None:
        """`whole` is false where the client left, or the proxy cut the reply short."""
        if self.failed and whole:
            self.cause = response_fault(Response(self._status, {}, self._error)).cause
            self.doubtful = self.cause not in MISTAKES | {Cause.OVERLOADED}
        else:
            self._safely(ReplyWatch.finish if whole else ReplyWatch.abandon)

    def compare(self, facts: RequestFacts, openings: Openings) -> None:
        """A whole reply, with the one that the same request got before."""
        if facts.greedy_hash is not None and self._watch and self._watch.judged:
            self.doubtful = self.doubtful or openings.changed(facts.greedy_hash, self._watch.text)

    def broke_off(self) -> None:
        self.end(whole=False)
        self.cause, self.doubtful = self.cause or Cause.RESET, True

    def summary(self, facts: RequestFacts, parallel: int, *, whole: bool) -> ProxiedReply:
        understood = whole and self._watch is not None and self._watch.judged
        return ProxiedReply(
            model=facts.model or self.model,
            judged=self._route.judged and (understood or self.cause is not None),
            cause=self.cause,
            sound=understood and not self.doubtful and self.cause is None,
            out_of_memory=b"memory" in self._error.lower(),
            findings=self._watch.findings if self._watch and self.garbage else (),
            params=facts.params if self.garbage else {},
            load_options=None if self.failed else facts.load_options,
            shape=self._shape(facts, parallel) if self.garbage else None,
        )

    def _shape(self, facts: RequestFacts, parallel: int) -> RequestShape:
        chars = self._watch.chars if self._watch else 0
        return RequestShape(
            prompt_tokens=facts.size // CHARS_PER_TOKEN,
            reply_tokens=max(self.outputs, chars // CHARS_PER_TOKEN),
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
            self._watch, self.cause, self.doubtful = None, None, False
            if not isinstance(error, zlib.error):
                tell_of_bug(error, "left a reply unjudged")
        else:
            self.cause, self.doubtful = watch.cause, watch.doubtful


def tell_of_bug(error: Exception, effect: str) -> None:
    """Once, and without the exception's message, which may quote a user's text."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
    if place not in _bugs_told:
        _bugs_told.add(place)
        log.error("a bug in probed %s: %s", effect, place)
