"""HTTP/1 messages as raw bytes: where each begins and ends, and bounded copies of them.

h11 only finds the boundaries. The bytes that are passed on are the ones that came.
"""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import Self

import h11

from probed.proxy.peer import Peer

HEAD_MAX_BYTES = 64 << 10
MESSAGE_MAX_BYTES = 4 << 20  # of one copy
TOTAL_MAX_BYTES = 64 << 20  # of all copies
FREE_BYTES = 32 << 10  # of each copy do not count, so that large ones cannot crowd out the rest

Head = h11.Request | h11.InformationalResponse | h11.Response
Shortcut = Callable[[bytes, bytes], bool]  # is offered a piece, and says whether it took it

_CHUNK_SIZE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")


class Malformed(Exception):
    """The message was cut short, or is not HTTP. It never quotes the message."""

    def __init__(self, status: int) -> None:
        super().__init__()
        self.status = status


class MessageReader:
    """Reads one request, or the responses to one."""

    def __init__(self, peer: Peer, parser: h11.Connection) -> None:
        self.complete = False
        self.at_eof = False
        self.between_chunks = False  # the proxy could add a chunk of its own here
        self._peer, self._parser = peer, parser
        self._chunk_by_chunk = False  # the latest read was nothing but whole chunks
        self._raw = b""  # given to the parser, and not yet to the caller

    @classmethod
    def of_request(cls, client: Peer) -> Self:
        return cls(client, h11.Connection(h11.SERVER, HEAD_MAX_BYTES))

    @classmethod
    def of_response(cls, server: Peer, request: h11.Request) -> Self:
        parser = h11.Connection(h11.CLIENT, HEAD_MAX_BYTES)
        # All that the framing of a response depends on.
        upgrade = [(name, value) for name, value in request.headers if name == b"upgrade"]
        parser.send(
            h11.Request(method=request.method, target="/", headers=[(b"host", b""), *upgrade])
        )
        parser.send(h11.EndOfMessage())
        return cls(server, parser)

    @property
    def keeps_alive(self) -> bool:
        return self.complete and not self.at_eof and self._parser.their_state is not h11.MUST_CLOSE

    @property
    def switched(self) -> bool:
        """Whether the server has switched to another protocol, such as WebSocket."""
        return self._parser.their_state is h11.SWITCHED_PROTOCOL

    async def head(self, timeout_s: float) -> tuple[Head, bytes]:
        """Read the next head, parsed and raw. Raises Malformed or TimeoutError."""
        while (event := self._next()) is h11.NEED_DATA:
            self._receive(await self._peer.read(timeout_s))
        if not isinstance(event, Head):
            raise Malformed(400)
        raw = self._take(len(self._parser.trailing_data[0]))
        if len(raw) > HEAD_MAX_BYTES:
            self._raw = raw + self._raw
            raise Malformed(431)
        return event, raw

    async def piece(
        self, timeout_s: float, shortcut: Shortcut | None = None
    ) -> tuple[bytes, bytes]:
        """Read more of the body: raw, and without its framing. Raises as `head` does.

        Whole chunks that arrive during the wait are offered to `shortcut`, as in `Peer.read`.
        """

        def offer(data: bytes) -> bool:
            return bool(shortcut and (body := _whole_chunks(data)) and shortcut(data, body))

        event = h11.NEED_DATA if self._chunk_by_chunk else self._next()
        if event is h11.NEED_DATA and not self._raw:
            data = await self._peer.read(timeout_s, offer if self._chunk_by_chunk else None)
            if self._chunk_by_chunk and (whole := _whole_chunks(data)):
                return data, whole  # the usual case for tokens, in which h11 would cost the most
            self._receive(data)
            event = self._next()
        parts: list[h11.Data] = []
        while type(event) is h11.Data:
            parts.append(event)
            event = self._next()
        body = b"".join(part.data for part in parts)
        if event is h11.NEED_DATA:
            raw, self._raw = self._raw, b""
            self.between_chunks = bool(
                parts and parts[-1].chunk_end and raw.endswith(parts[-1].data + b"\r\n")
            )
            self._chunk_by_chunk = (
                self.between_chunks and parts[0].chunk_start and _whole_chunks(raw) == body
            )
            return raw, body
        self.complete, self._chunk_by_chunk = True, False
        raw = self._take(len(self._parser.trailing_data[0]))
        self._peer.unread(self.rest())  # the next request
        return raw, body

    def rest(self) -> bytes:
        """Take the bytes that have been read but not parsed."""
        return self._take(0)

    def _take(self, but_last: int) -> bytes:
        cut = len(self._raw) - but_last
        taken, self._raw = self._raw[:cut], self._raw[cut:]
        return taken

    def _receive(self, data: bytes) -> None:
        self.at_eof = not data
        self._raw += data
        self._parser.receive_data(data)

    def _next(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError as error:
            raise Malformed(error.error_status_hint) from None


def _whole_chunks(data: bytes) -> bytes:
    """The content of `data` if it is only whole chunks, which leave h11's state unchanged."""
    line, _, rest = data.partition(b"\r\n")
    if line == b"%x" % (len(rest) - 2) and rest[-2:] == b"\r\n":
        return rest[:-2]  # nearly every read is one chunk
    content, at = b"", 0
    while at < len(data):
        if not (size := _CHUNK_SIZE.match(data, at)):
            return b""
        end = size.end() + int(size[1], 16)
        if data[end : end + 2] != b"\r\n":
            return b""
        content += data[size.end() : end]
        at = end + 2
    return content


def header(head: Head, name: bytes) -> bytes:
    """A header's value in lower case, or empty if it is absent."""
    return next((value.lower() for key, value in head.headers if key == name), b"")


class CopyBudget:
    """The memory that all copies share."""

    def __init__(self) -> None:
        self.left = TOTAL_MAX_BYTES


class Copy:
    """A request kept to be resent, or a reply kept back. Its owner must call `drop`."""

    def __init__(self, budget: CopyBudget) -> None:
        self.data = bytearray()
        self.whole = True  # nothing has been left out, or dropped
        self._budget = budget

    def add(self, piece: bytes) -> bool:
        """Append a piece. Returns False, and adds nothing more, once a bound is reached."""
        size = len(self.data) + len(piece)
        cost = max(size - FREE_BYTES, 0) - max(len(self.data) - FREE_BYTES, 0)
        self.whole &= size <= MESSAGE_MAX_BYTES and cost <= self._budget.left
        if self.whole:
            self._budget.left -= cost
            self.data += piece
        return self.whole

    def clear(self) -> None:
        """Begin a new copy."""
        self.drop()
        self.whole = True

    def drop(self) -> None:
        self._budget.left += max(len(self.data) - FREE_BYTES, 0)
        self.data, self.whole = bytearray(), False


def body_of(request: bytes) -> bytes:
    """The body of a whole request that has been read before, without its framing."""
    parser = h11.Connection(h11.SERVER, HEAD_MAX_BYTES)
    parser.receive_data(request)
    events = takewhile(
        lambda event: type(event) in {h11.Request, h11.Data}, iter(parser.next_event, None)
    )
    return b"".join(event.data for event in events if type(event) is h11.Data)
