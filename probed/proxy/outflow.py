"""One reply on its way to the client: the part that is kept back, and the part that has gone."""

import time
from dataclasses import replace

import h11

from probed.model.causes import Fault
from probed.proxy.answer import ClientAnswer
from probed.proxy.errors import Refusal
from probed.proxy.inspection import Inspection, StreamProgress
from probed.proxy.messages import Copy, CopyBudget
from probed.proxy.peer import BUFFER_BYTES
from probed.reply.splice import Delivered, Splice


class Outflow:
    def __init__(self, answer: ClientAnswer, budget: CopyBudget, splice: Splice | None) -> None:
        self.head: h11.Response | None = None
        self.reply: Inspection | None = None
        self.splice = splice
        self.begun = False  # the client has had some of this reply
        self.sent = StreamProgress()  # of a stream, when the client last had all that had been read
        self.held_at: float | None = None  # when the first of what is held came
        self._answer = answer
        self._raw = Copy(budget)
        self._body = Copy(budget)  # a stream's, unframed, to follow another head than its own
        self._between_chunks = True
        self._opened_at = self._sent_at = 0.0  # the first and the latest output went to the client

    @property
    def is_empty(self) -> bool:
        return not (self._raw.data or self.begun)

    @property
    def has_delivered(self) -> bool:
        """Whether the client has had so much that no other reply can just take its place."""
        return self.begun and (self.sent.frames or not self._answer.takes_frames)

    def delivered(self, *, probes_got_garbage: bool, cleared: bool) -> Delivered | None:
        """What a continuation would go on from, if one can follow. See `Inspection.sound_part`."""
        if self.splice or not (self.reply and self._answer.takes_frames):
            return None
        part = self.reply.sound_part(
            self.sent, probes_got_garbage=probes_got_garbage, cleared=cleared
        )
        return part and replace(part, took_s=self._sent_at - self._opened_at)

    async def add(self, raw: bytes, body: bytes, *, between_chunks: bool = False) -> None:
        """Keep a piece back, unless too much is kept already."""
        if raw:
            self._between_chunks = between_chunks
        if self.held_at is None and raw:
            self.held_at = time.monotonic()
        raw_kept = self._raw.add(raw)
        body_kept = not (self.reply and self.reply.streamed) or self._body.add(body)
        if not (raw_kept and body_kept):
            await self._send_held()
            await self._send(b"" if raw_kept else raw, b"" if body_kept else body)
            self.note_sent()

    async def flush(self) -> None:
        """Send all that is held. Raises Refusal if it cannot follow what the client has had."""
        if self.held_at is not None or not self.begun:
            await self._send_held()
            self.note_sent()

    def note_sent(self) -> None:
        """The client has had all that has been read."""
        if (reply := self.reply) and reply.streamed:
            self._sent_at = time.monotonic()
            if not self.sent.outputs:
                self._opened_at = self._sent_at
            self.sent = reply.progress
            whole = self._between_chunks or not self._answer.chunked or self._answer.reframed
            self._answer.between_frames = whole and (reply.between_frames or bool(self.splice))

    def drop(self) -> None:
        self._raw.drop()
        self._body.drop()

    async def _send_held(self) -> None:
        if not self.begun:
            self._begin()
        raw, body = self._raw.data, self._body.data
        self._answer.between_frames = False  # no comment may come between two slices
        for start in range(0, max(len(raw), len(body)), BUFFER_BYTES):
            end = start + BUFFER_BYTES
            await self._send(bytes(raw[start:end]), bytes(body[start:end]))
        self._raw.clear()
        self._body.clear()
        self.held_at = None

    async def _send(self, raw: bytes, body: bytes) -> None:
        if self.splice:
            try:
                body = self.splice.feed(body)
            except Fault as fault:
                self._answer.between_frames = True
                why = f"the reply was cut off, and the server then sent {fault.detail}"
                raise Refusal(502, why, servers_fault=True) from None
        await self._answer.send(raw, body)

    def _begin(self) -> None:
        """Raises Refusal if the client has been promised a stream, and this reply is none."""
        reply, answer = self.reply, self._answer
        if answer.has_head:
            if not (reply and reply.streamed and (self.splice or reply.sse == answer.sse)):
                fault = reply.fault if reply else None
                status = fault.status if fault and fault.status else 502
                raise Refusal(status, f"the server sent {fault.detail if fault else 'no stream'}")
            if reply.encoded:
                raise Refusal(502, "the server compressed a stream that had to wait")
        self.begun = True
        answer.begin(self.head, sse=bool(reply and reply.sse))
