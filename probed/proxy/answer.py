"""What a client is sent: the server's bytes, and the few that the proxy adds to a stream.

A stream that is held gets comments, so that gateways do not time it out. Those need a head, so the
proxy sends its own, and the server's reply then follows in that one's framing.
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
        self.begun = False  # the client has had some of the server's reply
        self.own_head = False  # the client has had the proxy's head, in place of the server's
        self._client, self._request, self._dialect = client, request, dialect
        self._chunked = False
        self.ends_at_close = False  # so a cut reply would look whole, were the close a clean one
        self._comments: asyncio.Task[None] | None = None

    def start_comments(self) -> None:
        """Send comments, as server-sent events allow, until the reply begins."""
        self._comments = self._comments or asyncio.create_task(self._send_comments())

    def stop_comments(self) -> None:
        if self._comments:
            self._comments.cancel()

    def begin(self, head: h11.Response | None) -> None:
        """Call before the first `send`, with the server's head if it has a valid one."""
        self.stop_comments()
        self.begun = True
        if head and not self.own_head:
            chunked = header(head, b"transfer-encoding") == b"chunked"
            self._set_framing(chunked=chunked, sized=bool(header(head, b"content-length")))

    async def send(self, raw: bytes, body: bytes) -> None:
        """Pass on a piece of the reply: `raw` as it came, or else its `body` in a new framing."""
        if data := self._framed(body) if self.own_head else raw:
            await self._client.send(data, SLOW_CLIENT_S)

    @property
    def takes_raw(self) -> bool:
        """Whether the next piece can be written to the client as it came, and without waiting."""
        return self._client.writable and not self.own_head

    async def end(self) -> None:
        """The reply has been sent whole."""
        if self.own_head and self._chunked:
            await self._client.send(_LAST_CHUNK, SLOW_CLIENT_S)
        if self.ends_at_close:
            self._client.reset_on_close(False)

    def fits_error(self, *, between_chunks: bool) -> bool:
        """Whether HTTP's framing has room for an error frame, after the server's latest piece."""
        return self.own_head or self.ends_at_close or (self._chunked and between_chunks)

    async def end_with_error(self, refusal: Refusal, *, sse: bool = True) -> None:
        """End a stream with an error frame. Call only between two frames."""
        self.stop_comments()
        frame = self._framed(errors.last_frame(refusal, self._dialect, sse=sse))
        await self._client.send(frame + _LAST_CHUNK * self._chunked, SLOW_CLIENT_S)
        self._client.reset_on_close(False)

    async def _send_comments(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(COMMENT_EVERY_S)
                head = b"" if self.own_head else self._take_over()
                await self._client.send(head + self._framed(_COMMENT), SLOW_CLIENT_S)

    def _take_over(self) -> bytes:
        """The proxy's own head for a stream."""
        self.own_head = True
        self._set_framing(chunked=self._request.http_version == b"1.1", sized=False)
        origin = header(self._request, b"origin")
        lines = [
            b"HTTP/1.1 200 OK",
            b"Content-Type: text/event-stream",
            b"Cache-Control: no-cache",
            b"X-Accel-Buffering: no",  # or nginx would keep the comments to itself
            b"Connection: close",
            *([b"Transfer-Encoding: chunked"] if self._chunked else []),
            *([b"Access-Control-Allow-Origin: " + origin] if origin else []),
        ]
        return b"\r\n".join([*lines, b"", b""])

    def _set_framing(self, *, chunked: bool, sized: bool) -> None:
        self._chunked, self.ends_at_close = chunked, not (chunked or sized)
        if self.ends_at_close:
            self._client.reset_on_close(True)

    def _framed(self, body: bytes) -> bytes:
        return b"%x\r\n%s\r\n" % (len(body), body) if self._chunked and body else body
