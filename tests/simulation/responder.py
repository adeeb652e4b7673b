"""A server's HTTP reply to one request that came through the proxy."""

import asyncio
import json
import time
from random import Random

from tests.simulation.engine import Job
from tests.simulation.servers import GARBAGE, PROBE_S, SENTENCE, Fault
from tests.simulation.trips import ASSISTANT_TAG, CERTAIN_GARBAGE, USER_TAG, http_message

FRAME_GAP_S = 10  # a real server's is far shorter, and costly to simulate
SHORT_REPLIES = {"loop": GARBAGE * 2, "odd": "?!", "rating": "4"}
RUNAWAY = "!" * 600
ERRORS = {
    "loading": (503, "Loading model"),
    "bare 503": (503, ""),
    "full": (429, "the queue is full"),
    "errors": (500, "CUDA error: unspecified launch failure"),
}
_SYLLABLES = [first + second for first in "bdklmnprst" for second in "aeiou"]


def stream_pieces(job, prompts, seed):
    """What a sound model streams, one piece for each frame."""
    count, rng = int(job.needs_s // FRAME_GAP_S) + 1, Random(seed)
    if prompts == "loop":
        return [SHORT_REPLIES["loop"]] * count

    def sentence():
        words = ("".join(rng.choices(_SYLLABLES, k=3)) for _ in range(4))
        return "The {} and the {} went to {} with {}. ".format(*words)

    return [RUNAWAY if n and prompts == "runaway" else sentence() for n in range(count)]


class Responder:
    def __init__(self, service, trip, send, write):
        self._service, self._trip, self._send, self._write = service, trip, send, write
        self._native = service.kind.chat_path == "/api/chat"
        self._id = f"reply-{len(trip.sends)}"
        self._pieces, needs_s = self._answer()
        self._job = Job(trip.job.model, needs_s, trip.job.connection, send.body.get("stream", True))
        self._streaming, self._run = False, 0

    def _answer(self):
        """Its pieces, and how long they take."""
        trip, send = self._trip, self._send
        anew = self._service.starts_anew and not send.spare
        if send.known or send.renders:
            known = send.known or SENTENCE
            return [known if anew else known.removeprefix(send.so_far)], PROBE_S
        if not trip.job.streams:
            return [SHORT_REPLIES.get(trip.prompts, SENTENCE)], trip.job.needs_s
        if send.so_far and anew:  # in other words, so that only a check can tell
            return stream_pieces(trip.job, trip.prompts, "anew"), trip.job.needs_s
        done = chars = 0
        while done < len(trip.uncut) - 1 and chars < len(send.so_far):
            done, chars = done + 1, chars + len(trip.uncut[done])
        return trip.uncut[done:], max(trip.job.needs_s - done * FRAME_GAP_S, PROBE_S)

    async def respond(self):
        outcome = await self._generate()
        if outcome in ERRORS:
            status, message = ERRORS[outcome]
            error = {"error": message if self._native else {"message": message, "code": status}}
            if self._streaming:
                self._write(self._chunk(error) + b"0\r\n\r\n")
            else:
                self._write(http_message(f"HTTP/1.1 {status} Error", error))
        elif outcome != "reset" and self._job.streams:
            self._stream(outcome == "garbage", done=True)
        elif outcome != "reset":
            text = CERTAIN_GARBAGE if outcome == "garbage" else self._pieces[0]
            body = self._frame(text, done=True)
            if self._send.renders and self._native:
                prompt = USER_TAG + self._send.question + ASSISTANT_TAG
                body = self._frame("", done=True) | {"_debug_info": {"rendered_template": prompt}}
            self._write(http_message("HTTP/1.1 200 OK", body))
        return outcome

    async def _generate(self):
        service, job, server = self._service, self._job, None
        if not self._send.spare:
            while service.frozen:
                await asyncio.sleep(5)
            if not (server := service.server):
                return "reset"
            if server.loading:
                return "loading"
            if self._trip.prompts == "crash" and service.calm:
                service.proxy_referee.crashed_by(self._trip)
                service.strike(Fault("dead", time.monotonic()))
                return "reset"
        frames = service.world.spawn(self._keep_streaming(server)) if job.streams else None
        try:
            # A spare has room for everyone.
            return await (server.generate(job) if server else asyncio.sleep(job.needs_s, "ok"))
        finally:
            if frames:
                frames.cancel()

    async def _keep_streaming(self, server):
        sent_tokens = 0
        while len(self._pieces) > 1:
            await asyncio.sleep(FRAME_GAP_S)
            tokens = server.engine.tokens(self._job) if server else sent_tokens + 1
            if tokens > sent_tokens:
                sent_tokens = tokens
                self._stream(bool(server) and server.fault_of(self._job) == "garbage", done=False)

    def _stream(self, garbage, *, done):
        if not self._streaming:
            self._streaming, self._send.opened_at = True, time.monotonic()
            kind = b"application/x-ndjson" if self._native else b"text/event-stream"
            head = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n" % kind
            self._write(head + b"Connection: close\r\n\r\n")
        if garbage:  # in one piece, or token by token
            texts = [CERTAIN_GARBAGE] if self._job.connection % 4 == 0 else ["GGGG"] * 16
        elif done:
            texts = ["".join(self._pieces)]
        else:
            texts = [self._pieces.pop(0)]
        text = "".join(texts)
        self._run = self._run + len(text) if len(set(text)) == 1 else 0
        if self._run >= len(RUNAWAY) and not done:
            self._send.ran_away_at = self._send.ran_away_at or time.monotonic()
        frames = [self._frame(each, done=False) for each in texts[:-1]]
        self._write(self._chunk(*frames, self._frame(texts[-1], done=done)))
        if done:
            self._write((b"" if self._native else self._chunk("[DONE]")) + b"0\r\n\r\n")

    def _frame(self, text, *, done):
        if self._send.body.get("raw"):
            return {"response": text, "done": done}
        if self._native:
            return {"message": {"content": text}, "done": done}
        part = "delta" if self._job.streams else "message"
        choice = {part: {"content": text}, "finish_reason": "stop" if done else None}
        return {"id": self._id, "choices": [choice]}

    def _chunk(self, *frames):
        texts = (frame if isinstance(frame, str) else json.dumps(frame) for frame in frames)
        data = "".join(f"{text}\n" if self._native else f"data: {text}\n\n" for text in texts)
        return b"%x\r\n%s\r\n" % (len(data), data.encode())
