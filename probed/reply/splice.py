"""Rewrites a second stream so that it reads as the rest of the one that a client is reading."""

import json
from dataclasses import dataclass

from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.reply.continuation import ApiRequest, StreamApi
from probed.reply.errors import inner_fault
from probed.reply.fields import count, mapping, mappings, parse_json
from probed.reply.frames import Frame, FrameParser
from probed.reply.shapes import NANOSECONDS, ChoiceChunk, Chunk, read_chunk

# A continuation that repeats this much of the reply's start has begun the reply anew.
ANEW_MIN_CHARS, ANEW_MAX_CHARS = 12, 32

_IDENTITY = ("id", "created", "model", "system_fingerprint")
_DONE = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivered:
    """What a client has had of a stream that was cut."""

    first_frame: Json
    text: str = ""  # up to where it was sound
    tokens: int = 0  # of that text, one for each piece
    took_s: float = 0.0  # to generate them


class Splice:
    def __init__(self, ask: ApiRequest, delivered: Delivered) -> None:
        """`ask` is the client's own request."""
        assert ask.api
        self.delivered = delivered
        self.ended = False  # the reply's end has been rewritten
        self._api, self._frames = ask.api, FrameParser()
        self._with_usage = bool(mapping(ask.body.get("stream_options")).get("include_usage"))
        first = delivered.first_frame
        self._identity = {key: first[key] for key in _IDENTITY if key in first}
        opening = delivered.text[:ANEW_MAX_CHARS]
        self._opening = opening if len(opening) >= ANEW_MIN_CHARS else ""
        self._text = ""  # of the continuation, for as long as it matches that opening
        self._held = b""

    def feed(self, body: bytes) -> bytes:
        """The client's bytes for the next of the second stream. Raises Fault if it does not fit."""
        self._held += b"".join(map(self._rewrite, self._frames.feed(body)))
        if self._opening:
            return b""
        rewritten, self._held = self._held, b""
        return rewritten

    def _rewrite(self, frame: Frame) -> bytes:
        if frame.data == b"[DONE]":
            self._opening, self.ended = "", True
            return _DONE
        parsed = mapping(parse_json(frame.data))
        chunk = read_chunk(parsed) or Chunk()
        if frame.error or chunk.error is not None:
            raise inner_fault(chunk.error or parsed)
        piece = chunk.choices[0] if chunk.choices else ChoiceChunk()
        self.ended |= chunk.last or bool(piece.finish)
        self._check_seam(piece)
        if "response" in parsed and not self._api.native:
            events = self._as_openai(piece, chunk)
            return b"".join(map(self._framed, events)) + _DONE * chunk.last
        if "response" in parsed and self._api is StreamApi.OLLAMA_CHAT:
            parsed["message"] = {"role": "assistant", "content": parsed.pop("response")}
        return self._framed(parsed)

    def _check_seam(self, piece: ChoiceChunk) -> None:
        if self.delivered.text and (piece.reasoning or piece.non_text):
            raise Fault(Cause.BAD_BODY, "more than plain text")
        if self._opening:
            self._text += piece.text
            if self._text.lstrip().startswith(self._opening.lstrip()):
                raise Fault(Cause.BAD_BODY, "the reply from its start again")
            if self.ended or not self._opening.lstrip().startswith(self._text.lstrip()):
                self._opening = ""

    def _as_openai(self, piece: ChoiceChunk, chunk: Chunk) -> list[Json]:
        """A frame of Ollama's /api/generate, as its /v1 would have sent it."""
        chats = self._api.chats
        output: Json = {"delta": {"content": piece.text}} if chats else {"text": piece.text}
        finish = (piece.finish or "stop") if chunk.last else None
        kind: Json = {"object": "chat.completion.chunk" if chats else "text_completion"}
        events = [kind | {"choices": [{"index": 0, **output, "finish_reason": finish}]}]
        if chunk.last and self._with_usage:
            prompt, completion = chunk.prompt_tokens or 0, chunk.completion_tokens or 0
            usage = {"prompt_tokens": prompt, "completion_tokens": completion}
            events += [
                kind | {"choices": [], "usage": usage | {"total_tokens": prompt + completion}}
            ]
        return events

    def _framed(self, event: Json) -> bytes:
        event |= self._identity
        self._count_both_parts(event)
        for choice in mappings(event.get("choices")):
            mapping(choice.get("delta")).pop("role", None)  # some clients would join the two
        line = json.dumps(event, separators=(",", ":")).encode()
        return line + b"\n" if self._api.native else b"data: " + line + b"\n\n"

    def _count_both_parts(self, event: Json) -> None:
        """The server has counted the first part as prompt."""
        tokens, took_s = self.delivered.tokens, self.delivered.took_s
        usage, timings = mapping(event.get("usage")), mapping(event.get("timings"))
        if count(usage.get("prompt_tokens")):  # Ollama sends zeros until the end
            _add(usage, prompt_tokens=-tokens, completion_tokens=tokens)
            details = mapping(usage.get("prompt_tokens_details"))
            if (count(details.get("cached_tokens")) or 0) > usage["prompt_tokens"]:
                details["cached_tokens"] = usage["prompt_tokens"]
        _add(timings, predicted_n=tokens, predicted_ms=took_s * 1000)
        took_ns = round(took_s * NANOSECONDS)
        _add(event, prompt_eval_count=-tokens, eval_count=tokens)
        _add(event, eval_duration=took_ns, total_duration=took_ns)


def _add(counts: Json, **more: float) -> None:
    for key, amount in more.items():
        if count(counts.get(key)) is not None:
            counts[key] = max(counts[key] + amount, 0)
