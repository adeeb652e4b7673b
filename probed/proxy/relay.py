"""One send of a request, on a new connection. Its reply is passed on, or withheld."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import h11

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import Cause
from probed.model.traffic import Admission, Suspicion
from probed.proxy import decide
from probed.proxy.answer import SLOW_CLIENT_S
from probed.proxy.decide import SERVER_FAILED, Dropped, Recheck, StreamStart, Withheld
from probed.proxy.errors import Refusal
from probed.proxy.guard import Guard, ProxiedTurn
from probed.proxy.inspection import Inspection
from probed.proxy.messages import Copy, CopyBudget, Malformed, MessageReader, header
from probed.proxy.peer import BUFFER_BYTES, Peer, pipe
from probed.proxy.request import ClientRequest
from probed.text import duration

SILENCE_S = 6 * 3600.0  # of a server or a tunnel; probes find a hang long before
HALF_CLOSED_S = 30.0  # for which a reply goes on after the client has closed its sending side
HELD_POLL_S = 0.25  # how often a held stream is decided on, while the server sends nothing


class Relay:
    """After `send`, either the client has its reply, or `withheld` is set."""

    def __init__(
        self, request: ClientRequest, server: Peer, guard: Guard, budget: CopyBudget
    ) -> None:
        self.withheld: Withheld | Dropped | None = None
        self.model = request.upload.facts.model
        self._request, self._answer = request, request.answer
        self._server, self._guard = server, guard
        self._sent_at, self._sent_under, self._epoch = time.monotonic(), guard.update, guard.epoch
        self._reader = MessageReader.of_response(server, request.head)
        self._head: h11.Response | None = None
        self._held = Copy(budget)
        self._held_body = Copy(budget)  # a stream's, unframed, to follow the proxy's own head
        self._reply: Inspection | None = None
        self._turn: ProxiedTurn | None = None
        self._upload_refusal: Refusal | None = None
        self._reported: Suspicion | None = None  # the gravest that a stream has reported
        self._client_left = self._recorded = self._cut = False

    @property
    def keeps_alive(self) -> bool:
        return self._reader.keeps_alive and not self._answer.own_head

    @property
    def cause(self) -> Cause | None:
        """What was wrong with the reply."""
        return self._reply.cause if self._reply else None

    async def send(self) -> None:
        """Send the request and read the reply. Raises as `Exchange.run` does."""
        self._sending = asyncio.create_task(self._send_request())
        try:
            await self._read_response()
        except Malformed:
            if self._reader.at_eof:
                await self._server_hung_up()
            else:
                await self._tunnel()  # not valid HTTP, but the client may understand it
        except TimeoutError:
            silent = f"the server was silent for {duration(SILENCE_S)}"
            raise Refusal(504, silent, servers_fault=True) from None
        finally:
            self._sending.cancel()
            self._server.abort()
            if self._reply and not self._recorded:
                self._reply.end(whole=False)
                self._record(self._reply, whole=False)
            if self._turn:
                self._guard.end_turn(self._turn)
        await asyncio.wait([self._sending])  # it may be reading from the client

    async def release(self) -> None:
        """Give the client the reply that was withheld, which has ended."""
        if not (self._held.data or self._answer.begun):
            nothing = "the server closed the connection without a reply"
            raise Refusal(502, nothing, servers_fault=True)
        await self._send_held()
        await self._end()

    def drop(self) -> None:
        self._held.drop()
        self._held_body.drop()

    async def _send_request(self) -> None:
        """Pass on the request, and later the client's hang-up, which is what stops a generation."""
        request, server = self._request, self._server
        try:
            await request.upload.send(server, SILENCE_S)
        except ConnectionError:
            return  # the server may have answered early
        except Refusal as refusal:
            self._upload_refusal = refusal
            server.abort()
            return
        self.model = request.upload.facts.model
        if request.route.work:
            self._turn = self._guard.begin_turn(request.upload.facts)
        await asyncio.wait([request.client.ended])
        self._client_left = True
        if self._turn:
            self._guard.end_turn(self._turn)
        server.end_sending()
        await asyncio.wait([request.client.closed], timeout=HALF_CLOSED_S)
        server.abort()

    # Reading the response.

    async def _read_response(self) -> None:
        request, reader = self._request, self._reader
        head, raw = await reader.head(SILENCE_S)
        while not (isinstance(head, h11.Response) or reader.switched):  # a 1xx response
            if not (self._answer.own_head or (raw.split()[1] == b"100" and request.continued)):
                await request.client.send(raw, SLOW_CLIENT_S)
            request.continued = True
            head, raw = await reader.head(SILENCE_S)
        if reader.switched or not isinstance(head, h11.Response):
            await self._send(raw, b"")
            await self._tunnel()
            return
        self._head = head
        if origin := header(request.head, b"origin"):
            self._guard.note_origin(origin, header(head, b"access-control-allow-origin"))
        if request.route.work:
            await self._read_model_reply(head, raw)
        else:
            await self._send(raw, b"")
            while not reader.complete:
                await self._send(*await reader.piece(SILENCE_S))
            await self._end()

    async def _read_model_reply(self, head: h11.Response, raw: bytes) -> None:
        request, guard = self._request, self._guard
        reply = Inspection(guard.target, request.route, head, request.upload.facts)
        self._reply = reply
        if not reply.failed:
            guard.note_served(self.model)
        # An error cannot follow the proxy's own head as it is, so all of it must be read first.
        as_frame = reply.failed and self._answer.own_head
        holds = as_frame or (reply.can_be_held and guard.update.shield)
        if not ((holds or reply.streamed) and self._held.add(raw)):
            await self._send(raw, b"")
        elif await self._hold(reply):
            return
        await self._stream(reply)

    async def _hold(self, reply: Inspection) -> bool:
        """Keep a reply back for as long as it should be. Returns False if the rest is to stream."""
        began = first_token_at = time.monotonic()
        while not self._reader.complete:
            start = StreamStart.HOLD
            if reply.streamed:
                start = self._stream_start(reply, began, first_token_at)
            if start is StreamStart.DROP:
                self.withheld = Dropped()
                return True
            if start is StreamStart.PASS:
                await self._send_held()
                return False
            raw, body = await self._next_held_piece(reply)
            if not reply.outputs:
                first_token_at = time.monotonic()
            reply.feed(body)
            raw_kept = self._held.add(raw)
            body_kept = not reply.streamed or self._held_body.add(body)
            if not (raw_kept and body_kept):  # too large to keep
                await self._send_held()
                await self._send(b"" if raw_kept else raw, b"" if body_kept else body)
                return False
        self._finish(reply)
        if decide.withholds(self._guard.view(self.model), reply.suspicion):
            assert reply.suspicion
            number = self._guard.recheck(self.model, reply.suspicion)
            self.withheld = Withheld(Recheck(number, self._guard.epoch, reply.suspicion))
        else:
            self._recheck(reply)
            await self.release()
        return True

    def _stream_start(self, reply: Inspection, began: float, first_token_at: float) -> StreamStart:
        return decide.stream_start(
            self._guard.view(self.model),
            varied=reply.varied,
            garbage=reply.garbage,
            repeatable=not self._request.upload.why_not_again,
            held_s=time.monotonic() - began,
            queued_s=first_token_at - self._sent_at,
            flowing_s=time.monotonic() - first_token_at,
        )

    async def _next_held_piece(self, reply: Inspection) -> tuple[bytes, bytes]:
        if not reply.streamed:
            return await self._reader.piece(SILENCE_S)
        with suppress(TimeoutError):
            return await self._reader.piece(HELD_POLL_S)
        return b"", b""

    async def _stream(self, reply: Inspection) -> None:
        """Pass the reply on as it comes, judging each piece first.

        In that order, a recheck is pending by the time the user can send the next request.
        """
        reader, at_once = self._reader, partial(self._pass_at_once, reply)
        with self._guard.capacity.judging(reply):
            while not self._recorded:
                raw = body = b""
                if not reader.complete:
                    raw, body = await reader.piece(SILENCE_S, at_once)
                self._judge(reply, body)
                await self._answer.send(raw, body)
                fault = reply.suspicion and not self._recorded and self._confirmed_fault()
                if fault and await self._end_with_error(reply, fault):
                    return
        await self._end()

    def _pass_at_once(self, reply: Inspection, raw: bytes, body: bytes) -> bool:
        """The shortcut for a piece that needs no waiting, as nearly every token does."""
        if not self._answer.takes_raw or self._confirmed_fault():
            return False
        if self._turn and reply.skip_token(body):
            self._turn.outputs += 1
        else:
            self._judge(reply, body)
        self._request.client.write(raw)
        return True

    def _confirmed_fault(self) -> Admission | None:
        guard = self._guard
        if guard.all_pass:  # saves making a view for each token
            return None
        return decide.confirmed_fault(guard.view(self.model))

    def _judge(self, reply: Inspection, body: bytes) -> None:
        if not self._client_left:
            reply.feed(body)
        if self._reader.complete:
            self._finish(reply)
        if self._turn:
            self._turn.outputs = max(self._turn.outputs, reply.outputs)
        self._recheck(reply)
        self._guard.capacity.count(len(body))

    async def _server_hung_up(self) -> None:
        """The connection ended before the response did."""
        if self._upload_refusal:
            raise self._upload_refusal
        if self._client_left:
            raise ConnectionResetError
        request, guard, rest = self._request, self._guard, self._reader.rest()
        self._cut = True
        if reply := self._reply:
            if reply.suspicion and guard.update.shield and self._answer.begun and not rest:
                fault = decide.confirmed_fault(guard.view(self.model))
                self._cut = not await self._end_with_error(reply, fault)
            reply.broke_off()
            self._record(reply, whole=False)
        elif request.route.work:
            judged = request.route.judged
            guard.record(ProxiedReply(model=self.model, judged=judged, cause=Cause.RESET))
        recheck = guard.recheck(self.model) if request.route.work else 0
        self._blame()
        if not self._cut:
            return
        if self._answer.begun or not self._held.add(rest):
            await self._send_held()
            await self._send(rest, b"")
            await self._end()
        elif recheck:
            self.withheld = Withheld(Recheck(recheck, self._epoch))
        else:
            await self.release()

    async def _tunnel(self) -> None:
        """Pass bytes both ways unread, as for a WebSocket."""
        if self._answer.own_head:
            raise Refusal(502, "the server's reply is not valid HTTP", servers_fault=True)
        client, server = self._request.client, self._server
        await self._send_held()
        await self._send(self._reader.rest(), b"")
        self._sending.cancel()
        await asyncio.wait([self._sending])
        self._sending = asyncio.create_task(pipe(client, server, SILENCE_S))
        with suppress(ConnectionError):
            await pipe(server, client, SILENCE_S)

    # Sending to the client.

    async def _send(self, raw: bytes, body: bytes) -> None:
        if not self._answer.begun:
            self._begin()
        await self._answer.send(raw, body)

    async def _send_held(self) -> None:
        if not self._answer.begun:
            self._begin()
        raw, body = self._held.data, self._held_body.data
        for start in range(0, len(raw), BUFFER_BYTES):
            end = start + BUFFER_BYTES
            await self._answer.send(bytes(raw[start:end]), bytes(body[start:end]))
        self.drop()

    def _begin(self) -> None:
        """Raises Refusal if the proxy has promised a stream, and the server's reply is none."""
        reply = self._reply
        if self._answer.own_head and not (reply and reply.sse and reply.streamed):
            fault = reply.fault if reply else None
            status = fault.status if fault and fault.status else 502
            raise Refusal(status, f"the server sent {fault.detail if fault else 'no stream'}")
        if self._answer.own_head and reply and reply.encoded:
            raise Refusal(502, "the server compressed a stream that had to wait; ask again")
        self._answer.begin(self._head)

    async def _end(self) -> None:
        """End the client's reply, in such a way that a cut one does not look whole."""
        reply, answer = self._reply, self._answer
        if not (answer.ends_at_close or answer.own_head):
            return  # the server's own framing shows a cut
        reset = self._reader.at_eof and self._server.was_reset
        if not (self._cut or reset or (reply and reply.cut_short)):
            await answer.end()
        elif not (reply and await self._end_with_error(reply, None)):
            raise ConnectionResetError

    async def _end_with_error(self, reply: Inspection, fault: Admission | None) -> bool:
        """End a stream with an error frame. Returns False in mid-frame, where none can follow."""
        fits = self._answer.fits_error(between_chunks=self._reader.between_chunks)
        if not (fits and reply.between_frames):
            return False
        refusal = Refusal(503, fault.why if fault else SERVER_FAILED)
        await self._answer.end_with_error(refusal, sse=reply.sse)
        return True

    # Telling the guard.

    def _recheck(self, reply: Inspection) -> None:
        """Ask for a probe, unless this reply has already asked for as grave a reason."""
        suspicion = reply.suspicion
        if suspicion is None or (self._reported and suspicion <= self._reported):
            return
        self._reported = suspicion
        if self._turn:
            self._turn.suspect = True
        if decide.wants_probe(self._guard.view(self.model), suspicion):
            self._guard.recheck(self.model, suspicion)

    def _finish(self, reply: Inspection) -> None:
        # What follows a client's hang-up, such as "context canceled", says nothing of the server.
        whole = not self._client_left
        reply.end(whole=whole)
        self._record(reply, whole=whole)
        broke = reply.cause is Cause.SERVER_ERROR or reply.tells_of_crash or reply.cut_short
        if whole and broke:
            self._blame()
        elif whole and not reply.failed:
            self._guard.crashes.served(self._request.upload.digest)

    def _blame(self) -> None:
        """Note that the server may have crashed while it had this request."""
        digest, before, crashes = self._request.upload.digest, self._sent_under, self._guard.crashes
        model = self._guard.view(self.model).model
        if not (digest and before.shield) or before.admission(model).cause:
            return  # nobody would confirm it, or the server was failing before
        if self._reply and self._reply.tells_of_crash:
            if before.stopped_at == self._guard.update.stopped_at:
                crashes.crashed(digest, self._sent_at, time.monotonic())
        else:
            crashes.failed(digest, model, before, self._sent_at, time.monotonic())

    def _record(self, reply: Inspection, *, whole: bool) -> None:
        """Queue the outcome for the daemon, and end the turn."""
        facts, turn = self._request.upload.facts, self._turn
        self._recorded = True
        self.model = self.model or reply.model
        if whole:
            reply.compare(facts, self._guard.openings)
        self._guard.record(reply.summary(facts, turn.parallel if turn else 1, whole=whole))
        if turn:
            turn.outputs = max(turn.outputs, reply.outputs, int(whole and not reply.failed))
            self._guard.end_turn(turn)
