"""Both ends of many token streams, as raw protocols in one event loop: cheap, and on one clock.

`StandIn` plays llama-server. A probe gets the recorded answers. A request with the header
X-Stream gets the frames of that `TokenStream`, one write for each, whenever the caller says.
"""

import asyncio
import json
import re
import time
import zlib
from collections import deque
from itertools import count
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CHAT = "/v1/chat/completions"
RECORDED = {
    path: (CHECKOUT / f"tests/wire/llama-{name}.response").read_bytes()
    for path, name in {
        "/health": "health",
        "/props": "props",
        "/v1/models": "models",
        "/metrics": "metrics-idle",
        "/slots": "slots-idle",
        CHAT: "chat-stream",
    }.items()
}
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
STREAM_HEAD = RECORDED[CHAT].partition(b"\r\n\r\n")[0].replace(b"Connection: close\r\n", b"")
_EVENTS = re.findall(rb"data: .*\n\n", RECORDED[CHAT])
OPENING, CLOSING = _EVENTS[0], b"".join(_EVENTS[-3:])
_TOKEN_EVENT = json.loads(_EVENTS[1].removeprefix(b"data: "))


def prose():
    """The manual's plain sentences: some thousands of words that do not repeat themselves."""
    pages = "\n".join(page.read_text() for page in sorted(CHECKOUT.glob("docs/*.md")))
    sentences = re.findall(r"(?m)(?:^|(?<=\. ))[A-Z][A-Za-z ,;:'-]{30,}\.", pages)
    return " ".join(dict.fromkeys(sentences))


def frame(text):
    """As llama-server frames a token for a client that asks for no logprobs."""
    choice = {"finish_reason": None, "index": 0, "delta": {"content": text}}
    event = json.dumps(_TOKEN_EVENT | {"choices": [choice]}, separators=(",", ":"))
    return f"data: {event}\n\n".encode()


def token_frames(text):
    return [frame(token) for token in re.findall(r" ?\w{1,8}|\W", text)]


def request_head(path, length, *headers):
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", "Content-Type: application/json"]
    return "\r\n".join([*lines, f"Content-Length: {length}", *headers, "", ""]).encode()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class _Message:
    """One HTTP message as it arrives. `feed` gives the new bytes of its body."""

    def __init__(self):
        self.head, self.complete = None, False
        self._rest, self._left = b"", None

    def header(self, name):
        found = re.search(rb"(?i)\r\n%b: *([^\r]*)" % name, self.head)
        return found and found[1]

    def feed(self, data):
        data, self._rest = self._rest + data, b""
        if self.head is None:
            head, ended, body = data.partition(b"\r\n\r\n")
            if not ended:
                self._rest = data
                return b""
            self.head, data = head, body
            if not self.header(b"transfer-encoding"):
                self._left = int(self.header(b"content-length") or 0)
        if self._left is None:
            return self._unchunk(data)
        self._left -= len(data)
        self.complete = self._left <= 0
        return data

    def _unchunk(self, data):
        parts, at = [], 0
        while (line_end := data.find(b"\r\n", at)) >= 0:
            size = int(data[at:line_end], 16)
            end = line_end + size + 4
            if end > len(data):
                break
            parts.append(data[line_end + 2 : end - 2])
            at, self.complete = end, not size
        self._rest = data[at:]
        return b"".join(parts)


class TokenStream:
    """One reply, as the server writes it and as the client reads it.

    The server writes the first frame when the request arrives, and the others on `write()`.
    With `in_step`, each frame's arrival writes the next, so that no two can share a read.
    """

    def __init__(self, frames, delays_s, *, in_step=False):
        self._frames, self._delays_s, self._in_step = frames, delays_s, in_step
        self.written = 0
        self.server = None  # its connection, while there is more to write
        self.first_token_at = None
        self._sent, self._received = bytearray(), bytearray()
        self._on_the_way = deque()  # where each frame ends, and when it was written

    @property
    def intact(self):
        return self._received == self._sent and self._sent.endswith(CLOSING)

    def write(self):
        if self.server is None or self.server.full:
            return
        transport, data, head = self.server.transport, self._frames[self.written], b""
        if not self.written:
            data, head = OPENING + data, STREAM_HEAD + b"\r\n\r\n"
        self.written += 1
        self._sent += data
        self._on_the_way.append((len(self._sent), time.perf_counter()))
        transport.write(head + _chunk(data))
        if self.written == len(self._frames):
            self._sent += CLOSING
            transport.write(_chunk(CLOSING) + _chunk(b""))
            self.server = None

    def end_soon(self):
        self._frames = self._frames[: self.written + 1]

    def arrived(self, data):
        now = time.perf_counter()
        self._received += data
        while self._on_the_way and self._on_the_way[0][0] <= len(self._received):
            self._delays_s.append(now - self._on_the_way.popleft()[1])
            self.first_token_at = self.first_token_at or now
        if self._in_step and not self._on_the_way:
            self.write()


class StandIn:
    """Any request with the header X-Checksum is answered with the CRC-32 of its body."""

    def __init__(self):
        self.probes = 0
        self.expected = {}
        self._ids = count()

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Served(self), "127.0.0.1", 0, backlog=4096)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def request_for(self, stream, prompt):
        """The bytes of a request that this server will answer with `stream`."""
        number = next(self._ids)
        messages = [{"role": "user", "content": prompt}]
        body = json.dumps({"model": "smollm2", "messages": messages, "stream": True}).encode()
        self.expected[number] = stream, zlib.crc32(body)
        return request_head(CHAT, len(body), f"X-Stream: {number}") + body


class _Served(asyncio.Protocol):
    def __init__(self, stand_in):
        self._stand_in, self._request, self._checksum = stand_in, _Message(), 0
        self.full = False

    def connection_made(self, transport):
        self.transport = transport

    def pause_writing(self):
        self.full = True

    def resume_writing(self):
        self.full = False

    def connection_lost(self, error):
        self.full = True

    def data_received(self, data):
        self._checksum = zlib.crc32(self._request.feed(data), self._checksum)
        if self._request.complete:
            self._answer(self._request)
            self._request, self._checksum = _Message(), 0

    def _answer(self, request):
        if number := request.header(b"x-stream"):
            stream, checksum = self._stand_in.expected.pop(int(number))
            assert checksum == self._checksum, "a request's body was changed"
            stream.server = self
            stream.write()
        elif request.header(b"x-checksum"):
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n%08x" % self._checksum
            )
        else:
            path = request.head.split()[1].decode().partition("?")[0]
            self._stand_in.probes += path == CHAT
            self.transport.write(RECORDED.get(path, NOT_FOUND))
            self.transport.close()


class Connection(asyncio.Protocol):
    """A client's kept-alive connection."""

    def __init__(self):
        self.writable = asyncio.Event()
        self.writable.set()

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def send(self, data, on_body=lambda data: None):
        """Begin a request. Gives a future of the reply's status, or of 0 for no whole reply."""
        self._reply, self._on_body = _Message(), on_body
        self.status = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self.status.set_result(0)
        else:
            self.transport.write(data)
        return self.status

    def connection_made(self, transport):
        self.transport = transport
        self.send(b"")  # a refusal may come before any request

    def pause_writing(self):
        self.writable.clear()

    def resume_writing(self):
        self.writable.set()

    def data_received(self, data):
        self._on_body(self._reply.feed(data))
        if self._reply.complete and not self.status.done():
            self.status.set_result(int(self._reply.head.split()[1]))

    def connection_lost(self, error):
        self.writable.set()
        if not self.status.done():
            self.status.set_result(0)
