"""One try of a request, on a connection of its own: send it, and relay the reply or withhold it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import h11

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause, Verdict
from probed.model.traffic import Admission, Admit
from probed.proxy import errors
from probed.proxy.errors import FAILED, Refusal
from probed.proxy.guard import Guard, OpenTurn
from probed.proxy.inspection import Inspection
from probed.proxy.keeping import Allowance, Copy
from probed.proxy.messages import Malformed, MessageReader, header
from probed.proxy.peer import BUFFER_BYTES, Peer, pipe
from probed.proxy.routes import Route
from probed.proxy.upload import Upload
from probed.text import duration

SILENCE_S = 6 * 3600.0  # of a server or a tunnel; probed finds a hang long before
SLOW_CLIENT_S = 60.0  # for which a client may take none of its reply
HALF_CLOSED_S = 30.0  # for which a reply goes on, to a client that has said it will send no more


@dataclass(slots=True)
class Incoming:
    """A client's request."""

    client: Peer
    head: h11.Request
    route: Route
    upload: Upload
    continued: bool = False  # it has been told to send its body
    answered: bool = False  # some of a reply has gone to it


class Relay:
    """After `send`, either the client has its reply, or `doubt` says that it is withheld."""

    def __init__(self, request: Incoming, server: Peer, guard: Guard, allowance: Allowance) -> None:
        self.doubt = 0
        self.run = guard.run
        self.model = request.upload.facts.model
        self._request, self._server, self._guard = request, server, guard
        self._reader = MessageReader.of_response(server, request.head)
        self._held = Copy(allowance)
        self._seen: Inspection | None = None
        self._turn: OpenTurn | None = None
        self._refusal: Refusal | None = None
        self._client_left = self._told = self._chunked = False

    @property
    def keeps_alive(self) -> bool:
        return self._reader.keeps_alive

    async def send(self) -> None:
        """Raises Refusal, or ConnectionError if the client is gone."""
        self._sending = asyncio.create_task(self._send_request())
        try:
            await self._relay()
        except Malformed:
            if self._reader.at_eof:
                await self._broke_off()
            else:
                await self._tunnel()  # not HTTP as probed knows it, but the client may know more
        except TimeoutError:
            raise Refusal(504, f"the server was silent for {duration(SILENCE_S)}") from None
        finally:
            self._sending.cancel()
            self._server.abort()
            if self._seen and not self._told:
                self._seen.end(whole=False)
                self._tell(self._seen, whole=False)
            if self._turn:
                self._guard.end(self._turn)
        await asyncio.wait([self._sending])  # it may be reading from the client

    @property
    def cause(self) -> Cause | None:
        """What was wrong with the reply."""
        return self._seen.cause if self._seen else None

    async def release(self) -> None:
        """Let the client have what is held."""
        if not (self._held.data or self._request.answered):
            raise Refusal(502, "the server closed the connection without a reply")
        data = self._held.data
        for start in range(0, len(data), BUFFER_BYTES):
            await self._pass(bytes(data[start : start + BUFFER_BYTES]))
        self.drop()

    def drop(self) -> None:
        self._held.drop()

    async def _send_request(self) -> None:
        """The request, and then the client's hang-up, which is what ends a generation."""
        request, server = self._request, self._server
        try:
            await request.upload.send(server, SILENCE_S)
        except ConnectionError:
            return  # the server may have answered early
        except Refusal as refusal:
            self._refusal = refusal
            server.abort()
            return
        self.model = request.upload.facts.model
        if request.route.work:
            self._turn = self._guard.begin(request.upload.facts)
        await asyncio.wait([request.client.ended])
        self._client_left = True
        if self._turn:
            self._guard.end(self._turn)
        server.end_sending()
        await asyncio.wait([request.client.closed], timeout=HALF_CLOSED_S)
        server.abort()

    async def _relay(self) -> None:
        request, reader = self._request, self._reader
        head, raw = await reader.head(SILENCE_S)
        while not (isinstance(head, h11.Response) or reader.switched):
            if not (raw.split()[1] == b"100" and request.continued):
                await request.client.send(raw, SLOW_CLIENT_S)
            request.continued = True
            head, raw = await reader.head(SILENCE_S)
        if reader.switched or not isinstance(head, h11.Response):
            await self._pass(raw)
            await self._tunnel()
        elif request.route.work:
            await self._relay_work(head, raw)
        else:
            await self._relay_unread(raw)

    async def _relay_work(self, head: h11.Response, raw: bytes) -> None:
        request, guard = self._request, self._guard
        streamed = request.upload.facts.streamed
        seen = self._seen = Inspection(guard.target, request.route, head, asked_stream=streamed)
        if not seen.failed:
            guard.answers_to(self.model)
        if seen.streamed and self._garbage_is_certain():
            self._told, self.doubt = True, guard.doubt(self.model)
        elif seen.can_be_held and guard.advice.shield and self._held.add(raw):
            await self._hold(seen)
        else:
            await self._pass(raw)
        if not (self.doubt or self._told):
            self._chunked = header(head, b"transfer-encoding") == b"chunked"
            await self._stream(seen)

    async def _relay_unread(self, head: bytes) -> None:
        await self._pass(head)
        while not self._reader.complete:
            await self._pass((await self._reader.piece(SILENCE_S))[0])

    async def _hold(self, seen: Inspection) -> None:
        """Until it is whole and judged, or has outgrown the bound."""
        while not self._reader.complete:
            raw, body = await self._reader.piece(SILENCE_S)
            seen.feed(body)
            if not self._held.add(raw):
                await self.release()
                await self._pass(raw)
                return
        # What follows a hang-up, such as "context canceled", says nothing of the server.
        seen.end(whole=not self._client_left)
        self._tell(seen, whole=not self._client_left)
        if seen.doubtful:
            self.run = self._guard.run
            self.doubt = self._guard.doubt(self.model, bad_text=seen.bad_text)
        else:
            await self.release()

    async def _stream(self, seen: Inspection) -> None:
        """Each doubt is raised before its bytes pass, so that the user's next request meets it."""
        reader, guard, raised = self._reader, self._guard, False
        while not self._told:
            raw, body = (b"", b"") if reader.complete else await reader.piece(SILENCE_S)
            if not self._client_left:
                seen.feed(body)
            if reader.complete:
                seen.end(whole=not self._client_left)
                self._tell(seen, whole=not self._client_left)
            if self._turn:
                self._turn.outputs = max(self._turn.outputs, seen.outputs)
            if seen.doubtful and not raised:
                raised = True
                guard.doubt(self.model, bad_text=seen.bad_text)
                if self._turn:
                    self._turn.doubtful = True
            await self._pass(raw)
            fault = guard.broken(self.model) if seen.doubtful and not self._told else None
            if fault and await self._cut(fault):
                return

    async def _cut(self, fault: Admission) -> bool:
        """End a stream with an error, if it stands between two frames."""
        seen, chunked = self._seen, self._chunked
        if not (seen and seen.between_frames and (self._reader.between_chunks or not chunked)):
            return False
        refusal, dialect = errors.unavailable(fault), self._request.route.dialect
        await self._pass(errors.last_frame(refusal, dialect, sse=seen.sse, chunked=chunked))
        return True

    def _garbage_is_certain(self) -> bool:
        """Whether a stream that was queued at the server had better begin anew after the cure."""
        fault = self._guard.broken(self.model)
        cause = fault.cause if fault and fault.admit is Admit.WAIT and not fault.due_s else None
        return bool(
            cause and cause.verdict is Verdict.DEGENERATE and self._request.upload.repeatable
        )

    async def _broke_off(self) -> None:
        if self._refusal:
            raise self._refusal
        if self._client_left:
            raise ConnectionResetError
        request, rest, doubt = self._request, self._reader.rest(), 0
        if self._seen:
            if self._seen.doubtful and self._guard.advice.shield and not rest:
                await self._cut(self._guard.broken(self.model) or FAILED)
            self._seen.broke_off()
            self._tell(self._seen, whole=False)
        elif request.route.work:
            lost = ProxiedReply(model=self.model, judged=request.route.judged, cause=Cause.RESET)
            self._guard.record(lost)
        if request.route.work:
            doubt = self._guard.doubt(self.model)
        if request.answered or not self._held.add(rest):
            await self._pass(bytes(self._held.data) + rest)
        elif doubt:
            self.doubt = doubt
        else:
            await self.release()

    async def _tunnel(self) -> None:
        client, server = self._request.client, self._server
        await self._pass(bytes(self._held.data) + self._reader.rest())
        self.drop()
        self._sending.cancel()
        await asyncio.wait([self._sending])
        self._sending = asyncio.create_task(pipe(client, server, SILENCE_S))
        with suppress(ConnectionError):
            await pipe(server, client, SILENCE_S)

    async def _pass(self, data: bytes) -> None:
        if data:
            self._request.answered = True
            await self._request.client.send(data, SLOW_CLIENT_S)

    def _tell(self, seen: Inspection, *, whole: bool) -> None:
        self._told = True
        self.model = self.model or seen.model
        if whole:
            seen.compare(self._request.upload.facts, self._guard.openings)
        parallel = self._turn.parallel if self._turn else 1
        self._guard.record(seen.summary(self._request.upload.facts, parallel, whole=whole))
        if self._turn:
            self._turn.outputs = max(self._turn.outputs, seen.outputs, whole and not seen.failed)
            self._guard.end(self._turn)
