"""One request from its arrival to its answer.

`Exchange` carries out what `decide` says. Each time that is Forward, a `Relay` sends the request
on a new connection, and either passes the reply on or withholds it.
"""

import asyncio
import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import h11

from probed.activity.proxy_protocol import ProxiedReply
from probed.config.values import url_address
from probed.model.causes import MISTAKES, Cause
from probed.model.traffic import Admission
from probed.proxy.decide import (
    SERVER_FAILED,
    ConnectFailed,
    Forward,
    LocalFailure,
    Queued,
    Recheck,
    Refuse,
    Release,
    RequestState,
    Resend,
    Stage,
    Wait,
    Withheld,
    confirmed_fault,
    decide,
    withholds_stream,
)
from probed.proxy.errors import Refusal, last_frame
from probed.proxy.guard import Guard, ProxiedTurn
from probed.proxy.inspection import Inspection
from probed.proxy.messages import Copy, CopyBudget, Malformed, MessageReader, header
from probed.proxy.peer import BUFFER_BYTES, Peer, pipe
from probed.proxy.request import SLOW_CLIENT_S, ClientRequest
from probed.proxy.tcp import ProxyNetwork
from probed.reply.errors import cause_of, local_errno
from probed.text import duration

CONNECT_S = 10.0
SILENCE_S = 6 * 3600.0  # of a server or a tunnel; probes find a hang long before
HALF_CLOSED_S = 30.0  # for which a reply goes on after the client has closed its sending side


@dataclass(slots=True)
class Upstream:
    """The server behind one listening address. A reload changes it in place."""

    guard: Guard
    network: ProxyNetwork
    tls: ssl.SSLContext | None = None


class Exchange:
    def __init__(self, request: ClientRequest, upstream: Upstream, budget: CopyBudget) -> None:
        self._request, self._budget = request, budget
        self._guard, self._network, self._tls = upstream.guard, upstream.network, upstream.tls
        self._relay: Relay | None = None  # of the latest send
        wait_s = self._guard.target.proxy_wait
        self._state = RequestState(stage=Queued(), since=time.monotonic(), wait_left_s=wait_s)

    async def run(self) -> bool:
        """Answer the request, and return whether the server would keep the connection open.

        Raises Refusal, or ConnectionError if the client has gone.
        """
        request = self._request
        if request.route.work and not self._guard.all_pass:
            await request.read_ahead()  # to learn which model it is for
        self._enter(Queued(exempt=not request.route.work or request.upload.facts.unloads))
        try:
            while not await self._step():
                pass
        except Refusal as refusal:
            self._guard.bad_replies += request.route.work and refusal.servers_fault
            raise
        finally:
            if relay := self._relay:
                self._guard.bad_replies += request.answered and relay.cause not in {None, *MISTAKES}
                relay.drop()
        return bool(relay and relay.keeps_alive)

    async def _step(self) -> bool:
        """Carry out one decision. Returns whether the client now has its reply."""
        match decide(self._guard.view(self._model), self._state, time.monotonic()):
            case Forward():
                return await self._forward()
            case Wait(seconds):
                await self._wait(seconds)
            case Release():
                assert self._relay
                await self._relay.release()
                return True
            case Resend(may_wait):
                if self._relay:
                    self._relay.drop()
                self._enter(Queued())
                if not may_wait:
                    self._state = replace(self._state, wait_left_s=0)
            case Refuse() as refuse:
                raise self._refusal(refuse)
        return False

    @property
    def _model(self) -> str:
        return self._relay.model if self._relay else self._request.upload.facts.model

    async def _forward(self) -> bool:
        request, epoch = self._request, self._guard.epoch
        try:
            # A connection for each request: none is ever stale, or shared between users.
            async with asyncio.timeout(CONNECT_S):
                server = await self._network.connect(url_address(self._guard.target.url), self._tls)
        except OSError as error:
            await self._connect_failed(error, epoch)
            return False
        relay = self._relay = Relay(request, server, self._guard, self._budget)
        await relay.send()
        if not relay.recheck:
            return True
        sends, repeatable = self._state.sends + 1, request.upload.repeatable
        self._state = replace(self._state, sends=sends, failed_connects=0, repeatable=repeatable)
        self._enter(Withheld(self._recheck(relay.recheck, relay.epoch)))
        return False

    async def _connect_failed(self, error: OSError, epoch: int | None) -> None:
        self._state = replace(self._state, failed_connects=self._state.failed_connects + 1)
        if (cause := cause_of(error)) is None:
            reason = os.strerror(local_errno(error) or 0)
            self._guard.log_local_failure(reason)
            self._enter(LocalFailure(reason))
        elif self._request.route.monitoring:
            self._enter(ConnectFailed(cause, None))
        else:
            await self._request.read_ahead()
            self._enter(
                ConnectFailed(cause, self._recheck(self._guard.recheck(self._model), epoch))
            )

    async def _wait(self, limit_s: float) -> None:
        client_ended = self._request.client.ended
        waited_s = await self._guard.wait_for_change(client_ended, limit_s)
        if client_ended.done():
            raise ConnectionResetError
        left_s = self._state.wait_left_s - waited_s
        self._state = replace(self._state, wait_left_s=left_s, waited=True)

    def _refusal(self, refuse: Refuse) -> Refusal:
        if refuse.recheck:
            self._guard.recheck(self._model)
        if refuse.report and self._request.route.judged:
            self._guard.record(ProxiedReply(model=self._model, judged=True, cause=refuse.report))
        return Refusal(
            refuse.status, refuse.message, refuse.due_s, servers_fault=refuse.servers_fault
        )

    def _recheck(self, number: int, epoch: int | None) -> Recheck:
        return Recheck(number, epoch, after_bad_text=self._guard.view(self._model).bad_text)

    def _enter(self, stage: Stage) -> None:
        self._state = replace(self._state, stage=stage, since=time.monotonic(), waited=False)


class Relay:
    """One send of a request. Afterwards either the client has its reply, or `recheck` is set."""

    def __init__(
        self, request: ClientRequest, server: Peer, guard: Guard, budget: CopyBudget
    ) -> None:
        self.recheck = 0  # the number of the recheck for which the reply is withheld
        self.epoch = guard.epoch
        self.model = request.upload.facts.model
        self._request, self._server, self._guard = request, server, guard
        self._reader = MessageReader.of_response(server, request.head)
        self._held = Copy(budget)
        self._reply: Inspection | None = None
        self._turn: ProxiedTurn | None = None
        self._upload_refusal: Refusal | None = None
        self._client_left = self._recorded = self._chunked = False

    @property
    def keeps_alive(self) -> bool:
        return self._reader.keeps_alive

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
        """Give the client what was withheld."""
        if not (self._held.data or self._request.answered):
            nothing = "the server closed the connection without a reply"
            raise Refusal(502, nothing, servers_fault=True)
        data = self._held.data
        for start in range(0, len(data), BUFFER_BYTES):
            await self._to_client(bytes(data[start : start + BUFFER_BYTES]))
        self.drop()

    def drop(self) -> None:
        self._held.drop()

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

    async def _read_response(self) -> None:
        request, reader = self._request, self._reader
        head, raw = await reader.head(SILENCE_S)
        while not (isinstance(head, h11.Response) or reader.switched):  # a 1xx response
            if not (raw.split()[1] == b"100" and request.continued):
                await request.client.send(raw, SLOW_CLIENT_S)
            request.continued = True
            head, raw = await reader.head(SILENCE_S)
        if reader.switched or not isinstance(head, h11.Response):
            await self._to_client(raw)
            await self._tunnel()
        elif request.route.work:
            await self._read_model_reply(head, raw)
        else:
            await self._to_client(raw)
            while not reader.complete:
                await self._to_client((await reader.piece(SILENCE_S))[0])

    async def _read_model_reply(self, head: h11.Response, raw: bytes) -> None:
        request, guard = self._request, self._guard
        streamed, repeatable = request.upload.facts.streamed, request.upload.repeatable
        reply = self._reply = Inspection(guard.target, request.route, head, asked_stream=streamed)
        if not reply.failed:
            guard.note_served(self.model)
        if reply.streamed and withholds_stream(guard.view(self.model), repeatable=repeatable):
            self._recorded, self.recheck = True, guard.recheck(self.model)
        elif reply.can_be_held and guard.update.shield and self._held.add(raw):
            await self._hold(reply)
        else:
            await self._to_client(raw)
        if not (self.recheck or self._recorded):
            self._chunked = header(head, b"transfer-encoding") == b"chunked"
            await self._stream(reply)

    async def _hold(self, reply: Inspection) -> None:
        """Keep the reply back until it is whole and judged, or is too large to keep."""
        while not self._reader.complete:
            raw, body = await self._reader.piece(SILENCE_S)
            reply.feed(body)
            if not self._held.add(raw):
                await self.release()
                await self._to_client(raw)
                return
        self._finish(reply)
        if reply.recheck:
            self.epoch = self._guard.epoch
            self.recheck = self._guard.recheck(self.model, bad_text=reply.bad_text)
        else:
            await self.release()

    async def _stream(self, reply: Inspection) -> None:
        """Pass the reply on as it comes, judging each piece first.

        In that order, a recheck is pending by the time the user can send the next request.
        """
        reader, guard, asked_recheck = self._reader, self._guard, False
        while not self._recorded:
            raw, body = (b"", b"") if reader.complete else await reader.piece(SILENCE_S)
            if not self._client_left:
                reply.feed(body)
            if reader.complete:
                self._finish(reply)
            if self._turn:
                self._turn.outputs = max(self._turn.outputs, reply.outputs)
            if reply.recheck and not asked_recheck:
                asked_recheck = True
                guard.recheck(self.model, bad_text=reply.bad_text)
                if self._turn:
                    self._turn.suspect = True
            await self._to_client(raw)
            if reply.recheck and not self._recorded:
                fault = confirmed_fault(guard.view(self.model))
                if fault and await self._end_with_error(reply, fault):
                    return

    async def _end_with_error(self, reply: Inspection, fault: Admission) -> bool:
        """End a stream with an error frame. Returns False in mid-frame, where none can follow."""
        chunked, dialect = self._chunked, self._request.route.dialect
        if not (reply.between_frames and (self._reader.between_chunks or not chunked)):
            return False
        refusal = Refusal(503, fault.why)
        await self._to_client(last_frame(refusal, dialect, sse=reply.sse, chunked=chunked))
        return True

    async def _server_hung_up(self) -> None:
        """The connection ended before the response did."""
        if self._upload_refusal:
            raise self._upload_refusal
        if self._client_left:
            raise ConnectionResetError
        request, guard, rest = self._request, self._guard, self._reader.rest()
        if reply := self._reply:
            if reply.recheck and guard.update.shield and not rest:
                fault = confirmed_fault(guard.view(self.model)) or Admission(why=SERVER_FAILED)
                await self._end_with_error(reply, fault)
            reply.broke_off()
            self._record(reply, whole=False)
        elif request.route.work:
            judged = request.route.judged
            guard.record(ProxiedReply(model=self.model, judged=judged, cause=Cause.RESET))
        recheck = guard.recheck(self.model) if request.route.work else 0
        if request.answered or not self._held.add(rest):
            await self._to_client(bytes(self._held.data) + rest)
        elif recheck:
            self.recheck = recheck
        else:
            await self.release()

    async def _tunnel(self) -> None:
        """Pass bytes both ways unread, as for a WebSocket."""
        client, server = self._request.client, self._server
        await self._to_client(bytes(self._held.data) + self._reader.rest())
        self.drop()
        self._sending.cancel()
        await asyncio.wait([self._sending])
        self._sending = asyncio.create_task(pipe(client, server, SILENCE_S))
        with suppress(ConnectionError):
            await pipe(server, client, SILENCE_S)

    async def _to_client(self, data: bytes) -> None:
        if data:
            self._request.answered = True
            await self._request.client.send(data, SLOW_CLIENT_S)

    def _finish(self, reply: Inspection) -> None:
        # What follows a client's hang-up, such as "context canceled", says nothing of the server.
        whole = not self._client_left
        reply.end(whole=whole)
        self._record(reply, whole=whole)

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
