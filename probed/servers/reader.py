"""Reads a reply as it arrives, frame by frame. No I/O and no clock."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from probed.detect import Token
from probed.model import Json
from probed.model.causes import SILENCE, Cause, Fault
from probed.reply.fields import label, mappings, parse_json, real, string
from probed.reply.frames import Frame, FrameParser
from probed.servers.base import ProbeReply
from probed.servers.errors import inner_fault, web_page_fault
from probed.text import duration

TEXT_MAX_CHARS = 65_536
TOKENS_MAX = 4096  # whose logprobs are kept
TOP_MAX = 20
SPEED_MIN_S = 0.01  # tokens closer together than this came out of some buffer
# At the deadline, a silence is a stall if it is longer than both of these.
STALL_GAPS = 3  # times the longest gap between tokens
STALL_SHARE = 0.2  # of the time allowed


class ReplyReader(ABC):
    """Times are seconds since the request began. Subclasses read one dialect's frames."""

    def __init__(self, on_token: Callable[[], None] | None = None) -> None:
        self.understood = False  # some frame was in this dialect
        self.closed = False  # the last frame has come
        self.finish_reason: str | None = None
        self.prompt_tokens: int | None = None
        self.completion_tokens: int | None = None
        self.tokens_per_s: float | None = None
        self.load_s: float | None = None
        self._on_token = on_token
        self._parser = FrameParser()
        self._foreign = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._tokens: list[Token] = []
        self._chars = self._pieces = 0
        self._now = self._first = self._last = self._longest_gap = 0.0

    @abstractmethod
    def read(self, frame: Json) -> None:
        """Raises Fault."""

    def feed(self, chunk: bytes, now: float) -> None:
        """Raises Fault."""
        self._now = now
        frames = self._parser.feed(chunk)
        if self._parser.first_byte == b"<":
            raise web_page_fault(200)
        self._take(frames)

    def end(self, *, maybe_foreign: bool = False, content_type: str = "") -> None:
        """The body is over. Raises Fault unless the reply is whole."""
        self._take(self._parser.close())
        if self.closed or self.finish_reason:
            return
        if self.understood:
            raise Fault(Cause.BAD_BODY, "the reply ended without its last frame")
        prose = self._parser.first_byte and not ("json" in content_type or "stream" in content_type)
        if maybe_foreign and (self._foreign or prose):
            raise Fault(Cause.NOT_A_MODEL_SERVER, "the reply is not a model's; check `url`")
        raise Fault(Cause.BAD_BODY, "the reply holds no completion")

    def add(self, text: Any, reasoning: Any, logprobs: Any) -> None:
        """One frame's output. A frame without any is not progress."""
        text, reasoning = _content(text), _content(reasoning)
        tokens = _tokens(logprobs, TOKENS_MAX - len(self._tokens))
        if not (text or reasoning or tokens):
            return
        room = TEXT_MAX_CHARS - self._chars
        self._text.append(text[:room])
        self._reasoning.append(reasoning[:room])
        self._tokens += tokens
        self._chars += len(text) + len(reasoning)
        if self._pieces:
            self._longest_gap = max(self._longest_gap, self._now - self._last)
        else:
            self._first = self._now
        self._last = self._now
        self._pieces += 1
        if self._on_token:
            self._on_token()
        if self._chars > TEXT_MAX_CHARS:
            raise Fault(Cause.BAD_BODY, f"the reply is over {TEXT_MAX_CHARS:,} characters")

    def reply(self, request: Json, now: float, fault: Fault | None = None) -> ProbeReply:
        if fault and fault.cause in {*SILENCE, Cause.RESET} and self.finish_reason:
            fault = None  # the model had finished; only the trailer is missing
        elif fault and fault.cause is Cause.TIMEOUT:
            fault = self._silence(now)
        elif fault and self._pieces:
            # The request had got past any gateway.
            fault = Fault(fault.cause, fault.detail, status=fault.status)
        return ProbeReply(
            request=request,
            total_s=now,
            fault=fault,
            text=string("".join(self._text)),
            reasoning=string("".join(self._reasoning)),
            finish_reason=self.finish_reason,
            tokens=tuple(self._tokens),
            first_token_s=self._first if self._pieces else None,
            tokens_per_s=self._speed(),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            load_s=self.load_s,
        )

    def _take(self, frames: list[Frame]) -> None:
        for frame in frames:
            if self.closed:
                return
            if frame.data == b"[DONE]":
                self.closed = True
                return
            body = _parse(frame)
            if frame.error or is_error(body):
                raise inner_fault(body)
            if isinstance(body, dict):
                self.read(body)
            self._foreign = bool(body) and not self.understood

    def _silence(self, now: float) -> Fault:
        if not self._pieces:
            return Fault(Cause.TIMEOUT, f"no token in {duration(now)}")
        quiet = now - self._last
        tokens = f"{self._pieces} token{'s' * (self._pieces > 1)}"
        if quiet > max(STALL_GAPS * self._longest_gap, STALL_SHARE * now):
            return Fault(Cause.STALLED, f"{tokens}, then nothing for {duration(quiet)}")
        return Fault(Cause.TIMEOUT, f"only {tokens} in {duration(now)}, and still going")

    def _speed(self) -> float | None:
        tokens = self.completion_tokens or self._pieces
        if tokens < 2:
            return None  # servers report absurd speeds for a single token
        span = self._last - self._first
        return self.tokens_per_s or ((tokens - 1) / span if span >= SPEED_MIN_S else None)


def is_error(body: Any) -> bool:
    return isinstance(body, dict) and bool(body.get("error") or body.get("object") == "error")


def _parse(frame: Frame) -> Any:
    try:
        return parse_json(frame.data)
    except Fault:
        if frame.error:
            return frame.data.decode(errors="replace")
        raise


def _content(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and (parts := mappings(value)) == value:
        return "".join(string(part.get("text")) for part in parts)
    raise Fault(Cause.BAD_BODY, "the reply's content is not text")


def _tokens(logprobs: Any, limit: int) -> list[Token]:
    tokens = []
    for entry in mappings(logprobs)[:limit]:
        if chosen := _choice(entry):
            top = map(_choice, mappings(entry.get("top_logprobs"))[:TOP_MAX])
            tokens.append(Token(*chosen, tuple(filter(None, top))))
    return tokens


def _choice(entry: Json) -> tuple[str, float] | None:
    logprob = real(entry.get("logprob", ""))
    return None if logprob is None else (label(entry.get("token")), logprob)
