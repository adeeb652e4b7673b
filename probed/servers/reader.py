"""Reads a probe's reply: strictly, since probed chose the dialect, and with timings. No I/O."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault
from probed.reply.errors import web_page_fault
from probed.reply.fields import parse_json, string
from probed.reply.frames import Frame
from probed.reply.reader import Call, Choice, ChoiceBuffer, Reader
from probed.reply.shapes import Chunk, Dialect, read_tokens
from probed.servers.base import ProbeReply
from probed.text import duration

TEXT_MAX_CHARS = 65_536
TOKENS_MAX = 4096  # the first, whose logprobs are kept
SPEED_MIN_S = 0.01  # tokens closer together than this came out of some buffer
# At the deadline, a silence is a stall if it is longer than both of these.
STALL_GAPS = 3  # times the longest gap between tokens
STALL_SHARE = 0.2  # of the time allowed


class ProbeReader(Reader):
    """Raises Fault where other readers skip. Times are seconds since the request began."""

    choices_max = 1
    kept_chars = TEXT_MAX_CHARS
    logprobs_max = TOKENS_MAX
    frame_max_bytes = sys.maxsize  # the transport bounds the whole body

    def __init__(self, dialect: Dialect, on_token: Callable[[], None] | None = None) -> None:
        super().__init__(streamed=True)
        self.understood = False  # some frame was in the dialect
        self._dialect = dialect
        self._on_token = on_token
        self._saw_json = False
        self._counts = Chunk()  # the server's own figures, from whichever chunks had them
        self._now = self._first = self._last = self._longest_gap = 0.0

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish if self.choices else None

    def feed_at(self, data: bytes, now: float) -> None:
        """Take bytes that arrived at `now`. Raises Fault."""
        self._now = now
        self.feed(data)
        if self._frames.first_byte == b"<":
            raise web_page_fault(200)

    def require_whole(self, *, maybe_foreign: bool = False, content_type: str = "") -> None:
        """End the body. Raises Fault unless it held a whole reply."""
        self.end_body()
        if self.closed or self.finish_reason:
            return
        if self.understood:
            raise Fault(Cause.BAD_BODY, "the reply ended without its last frame")
        prose = self._frames.first_byte and not ("json" in content_type or "stream" in content_type)
        if maybe_foreign and (self._saw_json or prose):
            raise Fault(Cause.NOT_A_MODEL_SERVER, "the reply is not a model's; check `url`")
        raise Fault(Cause.BAD_BODY, "the reply holds no completion")

    def probe_reply(self, request: Json, now: float, fault: Fault | None = None) -> ProbeReply:
        """All that has arrived by `now`, with the `fault` that ended the request, if one did."""
        choice = next(iter(self.reply().choices), Choice())
        if fault and fault.cause in {*SILENCE, Cause.RESET} and choice.finish:
            fault = None  # the model had finished; only the trailer is missing
        elif fault and fault.cause is Cause.TIMEOUT:
            fault = self._silence(now)
        elif fault and self.outputs:
            fault = replace(fault, gateway_status=None)  # the request had got past any gateway
        return ProbeReply(
            request=request,
            total_s=now,
            fault=fault,
            text=string(choice.text),
            reasoning=string(choice.reasoning),
            finish_reason=choice.finish,
            non_text=choice.non_text,
            calls=tuple(Call(call.name, string(call.arguments)) for call in choice.calls),
            tokens=tuple(choice.tokens),
            first_token_s=self._first if self.outputs else None,
            tokens_per_s=self._speed(),
            prompt_tokens=self._counts.prompt_tokens,
            completion_tokens=self.completion_tokens,
            load_s=self._counts.load_s,
        )

    def add_chunk(self, chunk: Chunk) -> None:
        # Any web service may have a "text" or a "message", and must not pass for a model server.
        if chunk.dialect is not self._dialect and (chunk.dialect or chunk.choices):
            return
        self.understood |= chunk.dialect is not None
        outputs = self.outputs
        super().add_chunk(chunk)
        self.closed |= chunk.whole  # the server ignored `stream`
        counts = self._counts
        counts.prompt_tokens = chunk.prompt_tokens or counts.prompt_tokens
        counts.tokens_per_s = chunk.tokens_per_s or counts.tokens_per_s
        counts.load_s = chunk.load_s
        if self.outputs > outputs:
            self._note_token()
        if fault := self._fault_in(chunk):
            raise fault

    def _fault_in(self, chunk: Chunk) -> Fault | None:
        if self.fault:
            return replace(self.fault)  # a copy, or its traceback and this reader form a cycle
        if chunk.order:
            return Fault(
                Cause.BAD_REQUEST,
                f"Ollama took the request as an order to {chunk.order} the model; "
                "check `prompt` and `extra_body`",
            )
        if self.chars > TEXT_MAX_CHARS:
            return Fault(Cause.BAD_BODY, f"the reply is over {TEXT_MAX_CHARS:,} characters")
        for piece in chunk.choices:
            if piece.malformed:
                return Fault(Cause.BAD_BODY, piece.malformed)
            if piece.finish:
                return Choice(finish=piece.finish).fault
        return None

    def _parse(self, frame: Frame) -> Any:
        try:
            body = parse_json(frame.data)
        except Fault:
            if not frame.error:
                raise
            return frame.data.decode(errors="replace")
        self._saw_json = bool(body)
        if self._dialect is Dialect.OLLAMA and type(body) is dict:
            body.pop("choices", None)  # a frame worded for both APIs is read in the one asked for
        return body

    def _add_tokens(self, choice: ChoiceBuffer, entries: Sequence[Any]) -> int:
        tokens = read_tokens(entries[: TOKENS_MAX - len(choice.tokens)], with_text=True)
        choice.tokens.extend(tokens)
        return len(tokens)

    def _note_token(self) -> None:
        if self.outputs > 1:
            self._longest_gap = max(self._longest_gap, self._now - self._last)
        else:
            self._first = self._now
        self._last = self._now
        if self._on_token:
            self._on_token()

    def _silence(self, now: float) -> Fault:
        if not self.outputs:
            return Fault(Cause.TIMEOUT, f"no token in {duration(now)}")
        quiet = now - self._last
        tokens = f"{self.outputs} token{'s' * (self.outputs > 1)}"
        if quiet > max(STALL_GAPS * self._longest_gap, STALL_SHARE * now):
            return Fault(Cause.STALLED, f"{tokens}, then nothing for {duration(quiet)}")
        return Fault(Cause.TIMEOUT, f"only {tokens} in {duration(now)}, and still going")

    def _speed(self) -> float | None:
        tokens = self.completion_tokens or self.outputs
        if tokens < 2:
            return None  # servers report absurd speeds for a single token
        span = self._last - self._first
        return self._counts.tokens_per_s or ((tokens - 1) / span if span >= SPEED_MIN_S else None)
