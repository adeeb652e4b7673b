"""What a client is sent: the server's bytes, and the few that the proxy adds to a stream.

A stream that is held gets comments, so that gateways do not time it out. Those need a head, so the
proxy may send its own. A reply that follows any head but its own is sent in that head's framing.
"""

import asyncio
from contextlib import suppress

import h11

from probed.proxy import errors
from probed.proxy.errors import Refusal
from probed.proxy.messages import header
from probed.proxy.peer import Peer
from probed.reply.shapes import Dialect

SLOW_CLIENT_S = 60.0  # for which a client may read none of its reply
COMMENT_EVERY_S = 8.0

_COMMENT = b": probed is waiting for the server\n\n"
_LAST_CHUNK = b"0\r\n\r\n"


class ClientAnswer:
    def __init__(self, client: Peer, request: h11.Request, dialect: Dialect) -> None:
        self.has_head = False
        self.reframed = False  # that head is the proxy's own, or an earlier reply's
        self.sse = self.chunked = False
        self.ends_at_close = False  # so a cut reply would look whole, were the close a clean one
        self.keeps_alive = False  # going by the head
        self.between_frames = False  # of a stream, and of its HTTP framing
        self._client, self._request, self._dialect = client, request, dialect
        self._comments: asyncio.Task[None] | None = None

    @property
    def takes_raw(self) -> bool:
        """Whether the next piece can be written to the client as it came, and without waiting."""
        return self._client.writable and not self.reframed

    @property
    def takes_frames(self) -> bool:
        """Whether a frame from elsewhere could follow what has been sent."""
        return self.between_frames and (self.chunked or self.ends_at_close)

    def start_comments(self) -> None:
        """Send comments, as server-sent events allow, until a reply goes on."""
        self._comments = self._comments or asyncio.create_task(self._send_comments())

    def stop_comments(self) -> None:
        if self._comments:
            self._comments.cancel()
            self._comments = None

    def begin(self, head: h11.Response | None, *, sse: bool) -> None:
        """Call before a reply's first `send`, with its head if that is valid."""
        self.stop_comments()
        self.reframed, self.has_head = self.has_head, True
        if head and not self.reframed:
            chunked = header(head, b"transfer-encoding") == b"chunked"
            self._set_framing(chunked=chunked, sized=bool(header(head, b"content-length")))
            closes = b"close" in header(head, b"connection") or head.http_version < b"1.1"
            self.sse, self.keeps_alive = sse, not (closes or self.ends_at_close)

    async def send(self, raw: bytes, body: bytes) -> None:
        """Pass on a piece of the reply: `raw` as it came, or else its `body` in a new framing."""
        if data := self._framed(body) if self.reframed else raw:
            await self._client.send(data, SLOW_CLIENT_S)

    async def end(self) -> None:
        """The reply has been sent whole."""
        if self.reframed and self.chunked:
            await self._client.send(_LAST_CHUNK, SLOW_CLIENT_S)
        if self.ends_at_close:
            self._client.reset_on_close(False)

    async def end_with_error(self, refusal: Refusal) -> None:
        """End a stream with an error frame. Raises ConnectionError where none fits."""
        self.stop_comments()
        if not self.takes_frames:
            raise ConnectionResetError
        frame = self._framed(errors.last_frame(refusal, self._dialect, sse=self.sse))
        self.between_frames = self.keeps_alive = False
        await self._client.send(frame + _LAST_CHUNK * self.chunked, SLOW_CLIENT_S)
        self._client.reset_on_close(False)

    async def _send_comments(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(COMMENT_EVERY_S)
                head = b"" if self.has_head else self._take_over()
                if self.sse and self.takes_frames:
                    await self._client.send(head + self._framed(_COMMENT), SLOW_CLIENT_S)

    def _take_over(self) -> bytes:
        """The proxy's own head for a stream."""
        self.has_head = self.reframed = self.sse = self.between_frames = True
        self._set_framing(chunked=self._request.http_version == b"1.1", sized=False)
        origin = header(self._request, b"origin")
        lines = [
            b"HTTP/1.1 200 OK",
            b"Content-Type: text/event-stream",
            b"Cache-Control: no-cache",
            b"X-Accel-Buffering: no",  # or nginx would keep the comments to itself
            b"Connection: close",
            *([b"Transfer-Encoding: chunked"] if self.chunked else []),
            *([b"Access-Control-Allow-Origin: " + origin] if origin else []),
        ]
        return b"\r\n".join([*lines, b"", b""])

    def _set_framing(self, *, chunked: bool, sized: bool) -> None:
        self.chunked, self.ends_at_close = chunked, not (chunked or sized)
        if self.ends_at_close:
            self._client.reset_on_close(True)

    def _framed(self, body: bytes) -> bytes:
        return b"%x\r\n%s\r\n" % (len(body), body) if self.chunked and body else body
