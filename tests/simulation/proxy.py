"""The real proxy on in-memory connections, with the HTTP that users and servers speak over them."""

import asyncio
import errno
import json
import time
from dataclasses import dataclass, field
from random import Random

from probed.activity.proxy_protocol import DaemonAnswer, decode_answer, decode_message, encode
from probed.proxy.link import NoDaemon
from probed.proxy.peer import Peer
from probed.proxy.run import running
from tests.simulation.engine import Job
from tests.simulation.servers import GARBAGE, SENTENCE, Fault

FRAME_GAP_S = 10  # a real server's is far shorter, and costly to simulate
CERTAIN_GARBAGE = "G" * 64
SHORT_REPLIES = {"loop": GARBAGE * 2, "odd": "?!", "rating": "4"}
ERRORS = {
    "loading": (503, "Loading model"),
    "bare 503": (503, ""),
    "full": (429, "the queue is full"),
    "errors": (500, "CUDA error: unspecified launch failure"),
}
_SYLLABLES = [first + second for first in "bdklmnprst" for second in "aeiou"]


@dataclass
class Send:
    """One arrival of a request at the server."""

    request: bytes
    began: float = field(default_factory=lambda: time.monotonic())
    ended: float | None = None
    reply: bytes = b""
    outcome: str = ""  # as `Server.generate` gives it; empty if the proxy hung up first


@dataclass
class Trip:
    """One user's request through the proxy, as seen from both sides of it."""

    job: Job
    request: bytes
    prompts: str  # from a sound server: prose, a crash, or one of SHORT_REPLIES
    sends: list[Send] = field(default_factory=list)
    received: bytes = b""
    gave_up: bool = False

    @property
    def refused(self):
        """By the proxy, in place of a reply or in a stream's last frame."""
        return b'"probed: ' in self.received

    @property
    def outcome(self):
        if self.gave_up:
            return "gave up"
        if CERTAIN_GARBAGE.encode() in self.received:
            return "garbage"
        return "refused" if self.refused or not self.sends else self.sends[-1].outcome


class SimulatedProxy:
    """The proxy's process, and its `ProxyNetwork`."""

    socket_activated = False

    def __init__(self, world):
        self._world = world
        self._listeners = {}
        self._trips = {}  # those under way, by the name in the request's `user`

    @staticmethod
    def owns(task):
        frame = task.get_coro().cr_frame
        return bool(frame) and frame.f_globals["__name__"].startswith("probed.proxy.")

    async def keep_running(self):
        async with running(self._world.probed.settings.targets.values(), self, self._ask_daemon):
            await asyncio.Event().wait()

    async def ask(self, service, job, *, patience_s, prompts):
        """One user's request, and what came of it."""
        name = f"{service.name}/{job.connection}"
        body = {"model": job.model, "messages": [{"content": "Tell me"}], "stream": job.streams}
        request = _message(f"POST {service.kind.chat_path} HTTP/1.1", body | {"user": name})
        trip = self._trips[name] = Trip(job, request, prompts)
        wire = Wire(self._listeners[service.settings.proxy]())
        try:
            wire.send(request)
            async with asyncio.timeout(job.needs_s + patience_s):
                await wire.ended.wait()
        except TimeoutError:
            trip.gave_up = True
        finally:
            wire.close()
            del self._trips[name]
        trip.received = wire.received
        service.proxy_referee.judge(trip)
        return trip.outcome

    async def listen(self, address, accept):
        self._listeners[address] = accept
        return False

    async def start_accepting(self):
        pass

    async def stop_listening(self, addresses):
        for address in addresses:
            del self._listeners[address]

    async def connect(self, address, tls):
        service = self._world.service_at(address.port)
        if not service.listening:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
        wire = Wire(peer := Peer())
        serving = self._world.spawn(self._serve(service, wire))
        wire.on_end = serving.cancel  # a hang-up ends the generation
        return peer

    async def _ask_daemon(self, message):
        """What `POST /proxy` does."""
        if not (daemon := self._world.probed.daemon):
            raise NoDaemon("probed is down")
        traffic = decode_message(encode(message)).targets
        updates = {name: daemon.proxy_update(name, each) for name, each in traffic.items()}
        return decode_answer(encode(DaemonAnswer(updates)))

    async def _serve(self, service, wire):
        while not wire.received.endswith(b"}"):
            await wire.more()
        trip = self._trips.get(json.loads(wire.received.partition(b"\r\n\r\n")[2])["user"])
        if trip is None:
            return  # its user has just left
        trip.sends.append(send := Send(wire.received))

        def write(data):
            send.reply += data
            wire.send(data)

        try:
            send.outcome = await Responder(service, trip, write).respond()
        finally:
            send.ended, wire.on_end = time.monotonic(), lambda: None
            wire.close()


class Responder:
    """A server's HTTP reply to one user's request."""

    def __init__(self, service, trip, write):
        self._service, self._trip, self._write = service, trip, write
        self._job = Job(trip.job.model, trip.job.needs_s, trip.job.connection, trip.job.streams)
        self._native = service.kind.chat_path == "/api/chat"
        self._rng = Random(trip.job.connection)
        self._streaming = False

    async def respond(self):
        outcome = await self._generate()
        if outcome in ERRORS:
            status, message = ERRORS[outcome]
            error = {"error": message if self._native else {"message": message, "code": status}}
            if self._streaming:
                self._write(self._chunk(error) + b"0\r\n\r\n")
            else:
                self._write(_message(f"HTTP/1.1 {status} Error", error))
        elif outcome != "reset" and self._job.streams:
            self._stream(outcome == "garbage", done=True)
        elif outcome != "reset":
            self._write(_message("HTTP/1.1 200 OK", self._frame(outcome == "garbage", done=True)))
        return outcome

    async def _generate(self):
        service, job = self._service, self._job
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
            return await server.generate(job)
        finally:
            if frames:
                frames.cancel()

    async def _keep_streaming(self, server):
        sent_tokens = 0
        while True:
            await asyncio.sleep(FRAME_GAP_S)
            if (tokens := server.engine.tokens(self._job)) > sent_tokens:
                sent_tokens = tokens
                self._stream(server.fault_of(self._job) == "garbage", done=False)

    def _stream(self, garbage, *, done):
        if not self._streaming:
            self._streaming = True
            kind = b"application/x-ndjson" if self._native else b"text/event-stream"
            head = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n" % kind
            self._write(head + b"Connection: close\r\n\r\n")
        self._write(self._chunk(self._frame(garbage, done=done)))
        if done:
            self._write((b"" if self._native else self._chunk("[DONE]")) + b"0\r\n\r\n")

    def _frame(self, garbage, *, done):
        text = CERTAIN_GARBAGE if garbage else self._text()
        if self._native:
            return {"message": {"content": text}, "done": done}
        part = "delta" if self._job.streams else "message"
        return {"choices": [{part: {"content": text}, "finish_reason": "stop" if done else None}]}

    def _text(self):
        prompts = self._trip.prompts
        if prompts == "loop" or (prompts in SHORT_REPLIES and not self._job.streams):
            return SHORT_REPLIES[prompts]
        if not self._job.streams:
            return SENTENCE
        words = ("".join(self._rng.choices(_SYLLABLES, k=3)) for _ in range(4))
        return "The {} and the {} went to {} with {}. ".format(*words)

    def _chunk(self, frame):
        text = frame if isinstance(frame, str) else json.dumps(frame)
        data = (f"{text}\n" if self._native else f"data: {text}\n\n").encode()
        return b"%x\r\n%s\r\n" % (len(data), data)


def _message(first_line, body):
    text = json.dumps(body)
    head = f"{first_line}\r\nHost: box\r\nConnection: close\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


class Wire(asyncio.Transport):
    """One connection. The proxy holds it as a transport, and the world sends and receives."""

    def __init__(self, peer):
        super().__init__()
        self.received = b""  # from the proxy
        self.ended = asyncio.Event()  # the proxy will send no more
        self.on_end = lambda: None
        self._peer, self._closing, self._written = peer, False, asyncio.Event()
        peer.connection_made(self)

    def send(self, data):
        if not self._closing:
            self._peer.get_buffer(-1)[: len(data)] = data
            self._peer.buffer_updated(len(data))

    async def more(self):
        self._written.clear()
        await self._written.wait()

    def write(self, data):
        self.received += data
        self._written.set()

    def write_eof(self):
        self.ended.set()
        self.on_end()

    def close(self):
        if not self._closing:
            self._closing = True
            self.write_eof()
            asyncio.get_running_loop().call_soon(self._peer.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._closing

    def can_write_eof(self):
        return True

    def set_write_buffer_limits(self, high=None, low=None):
        pass
