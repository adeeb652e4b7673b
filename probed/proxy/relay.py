"""One send of a request, on a new connection. Its reply is passed on, or withheld."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import h11

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import MISTAKES, Cause
from probed.model.traffic import Suspicion
from probed.proxy import decide, heads, spare
from probed.proxy.answer import SLOW_CLIENT_S
from probed.proxy.decide import SERVER_FAILED, Dropped, Recheck, Runaway, Wait, Withheld
from probed.proxy.errors import Refusal
from probed.proxy.flow import BRIEF_HOLD_S, Gate, StreamState, flow
from probed.proxy.guard import ProxiedTurn
from probed.proxy.inspection import Inspection
from probed.proxy.messages import CopyBudget, Malformed, MessageReader, header
from probed.proxy.outflow import Outflow
from probed.proxy.peer import Peer, pipe
from probed.proxy.rechecking import Rechecking
from probed.proxy.request import ClientRequest
from probed.proxy.upstream import Upstream
from probed.reply.splice import Delivered, Splice
from probed.text import duration

T = TypeVar("T")

SILENCE_S = 6 * 3600.0  # of a server or a tunnel; probes find a hang long before
HALF_CLOSED_S = 30.0  # for which a reply goes on after the client has closed its sending side


@dataclass(frozen=True, slots=True, kw_only=True)
class Sending:
    """How one send differs from the client's request, if it does."""

    message: bytes | None = None  # in place of the client's bytes
    splice: Splice | None = None  # its reply is the rest of one that was cut
    cleared: bool = False  # a probe has passed since an earlier reply to it looked like garbage
    last: bool = False  # the request cannot be sent again after this


class Relay:
    """After `send`, either the client has its reply, or `withheld` is set."""

    def __init__(
        self,
        request: ClientRequest,
        server: Peer,
        upstream: Upstream,
        budget: CopyBudget,
        sending: Sending,
    ) -> None:
        self.withheld: Withheld | Dropped | Runaway | None = None
        self.model = request.upload.facts.model
        self.out = Outflow(request.answer, budget, sending.splice)
        self._rechecking = Rechecking(upstream.guard, cleared_before=sending.cleared)
        self._request, self._answer, self._message = request, request.answer, sending.message
        self._server, self._guard = server, upstream.guard
        self._stands_in_for = upstream.stands_in_for
        self._last_send = sending.last
        self._sent_under, self._epoch = self._guard.update, self._guard.epoch
        self._sent_at = self._piece_at = self._first_token_at = time.monotonic()
        self._reader = MessageReader.of_response(server, request.head)
        self._turn: ProxiedTurn | None = None
        self._upload_refusal: Refusal | None = None
        self._judged_ahead = 0  # bytes of the next piece, which the shortcut has declined
        self._client_left = self._recorded = self._cut = self._probes_got_garbage = False

    @property
    def reply(self) -> Inspection | None:
        return self.out.reply

    @property
    def keeps_alive(self) -> bool:
        return self._answer.keeps_alive if self._answer.reframed else self._reader.keeps_alive

    @property
    def cause(self) -> Cause | None:
        """What was wrong with the reply."""
        return self.reply.cause if self.reply else None

    @property
    def unfit(self) -> bool:
        """Whether a spare has answered with an error, or in the wrong model's place."""
        if not (self._stands_in_for and self.out.head):
            return False
        asked, answered = self._request.upload.facts.model, self.reply.model if self.reply else ""
        other = spare.is_other_model(self._stands_in_for.view(asked), asked, answered)
        return other or self.out.head.status_code >= 300 or self.cause is Cause.NOT_A_MODEL_SERVER

    def delivered(self) -> Delivered | None:
        """What a continuation would go on from, as far as this server's probes have told by now."""
        view = self._guard.view(self.model)
        self._probes_got_garbage |= view.fails_with_garbage
        cleared = self._rechecking.cleared(view)
        return self.out.delivered(probes_got_garbage=self._probes_got_garbage, cleared=cleared)

    async def send(self) -> None:
        """Send the request and read the reply. Raises as `Exchange.run` does."""
        self._sending = asyncio.create_task(self._send_request())
        try:
            await self._read_response()
        except Malformed:
            if self._reader.at_eof or self._stands_in_for:
                await self._server_hung_up()
            else:
                await self._tunnel()  # not valid HTTP, but the client may understand it
        except TimeoutError:
            if not self._stands_in_for:
                silent = f"the server was silent for {duration(SILENCE_S)}"
                raise Refusal(504, silent, servers_fault=True) from None
            self.withheld = Dropped()
        finally:
            self._sending.cancel()
            self._server.abort()
            if self.reply and not self._recorded:
                self.reply.end(whole=False)
                self._record(self.reply, whole=False)
            if self._turn:
                self._guard.end_turn(self._turn)
            self._count_harm(whole=self.out.sent.ended)
        await asyncio.wait([self._sending])  # it may be reading from the client

    async def release(self) -> None:
        """Give the client the rest of a reply that has ended, so that no cut one looks whole."""
        reply, answer = self.reply, self._answer
        if self.out.is_empty:
            nothing = "the server closed the connection without a reply"
            raise Refusal(502, nothing, servers_fault=True)
        answer.stop_comments()
        await self.out.flush()
        self._count_harm(whole=True)
        if not (answer.ends_at_close or answer.reframed):
            return  # the server's own framing shows a cut
        reset = self._reader.at_eof and self._server.was_reset
        unfinished = (reply and reply.cut_short) or (self.out.splice and not self.out.splice.ended)
        if self._cut or reset or unfinished:
            if not self._client_left:
                self._request.cost.count("refused")
            await answer.end_with_error(Refusal(503, SERVER_FAILED))
        else:
            await answer.end()

    async def _send_request(self) -> None:
        """Pass on the request, and later the client's hang-up, which is what stops a generation."""
        request, server = self._request, self._server
        try:
            if self._message:
                await server.send(self._message, SILENCE_S)
            else:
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
        request, reader, out = self._request, self._reader, self.out
        head, raw = await self._read(reader.head)
        while not (isinstance(head, h11.Response) or reader.switched):  # a 1xx response
            if not (self._answer.has_head or (raw.split()[1] == b"100" and request.continued)):
                await request.client.send(raw, SLOW_CLIENT_S)
            request.continued = True
            head, raw = await self._read(reader.head)
        if reader.switched or not isinstance(head, h11.Response):
            await out.add(raw, b"")
            await self._tunnel()
            return
        out.head = head
        if request.sent_host and header(head, b"location"):
            raw = heads.with_clients_host(request.head, raw, request.sent_host)
        if origin := header(request.head, b"origin"):
            self._guard.note_origin(origin, header(head, b"access-control-allow-origin"))
        if request.route.work:
            facts = request.upload.facts
            if out.splice and out.splice.delivered.text:
                facts = replace(facts, continues=True)
            out.reply = Inspection(self._guard.target, request.route, head, facts)
        await out.add(raw, b"", between_chunks=True)
        if self.unfit:
            self.withheld = Dropped()
        elif self.reply:
            await self._read_model_reply(self.reply)
        else:
            while not reader.complete:
                await out.flush()
                await out.add(*await self._read(reader.piece))
            await self.release()

    async def _read(self, read: Callable[[float], Awaitable[T]]) -> T:
        """Raises TimeoutError, at a spare once it is no longer worth waiting for."""
        if (own := self._stands_in_for) is None:
            return await read(SILENCE_S)
        while True:
            with suppress(TimeoutError):
                return await read(spare.POLL_S)
            streamed = self._request.upload.facts.streamed
            patience_s = spare.patience_s(own.view(self.model), streamed=streamed)
            if time.monotonic() > self._piece_at + patience_s:
                raise TimeoutError

    async def _read_model_reply(self, reply: Inspection) -> None:
        """Judge each piece before it is passed on.

        In that order, a recheck is pending by the time the user can send the next request.
        """
        guard, reader, out = self._guard, self._reader, self.out
        if not reply.failed:
            guard.note_served(self.model)
        # An error cannot follow another head as it is, so all of it must be read first.
        as_frame = reply.failed and self._answer.has_head
        whole = as_frame or (reply.can_be_held and guard.update.shield)
        with guard.capacity.judging(reply) if reply.streamed else nullcontext():
            while not reader.complete:
                step = self._flow(reply) if reply.streamed else Gate.PASS
                if step is Gate.STOP or self.unfit:
                    self._stop(reply)
                    return
                if step is Gate.PASS and (out.begun or not whole):
                    await out.flush()
                raw, body = await self._next_piece(reply, step)
                self._judge(reply, body[self._judged_ahead :])
                self._judged_ahead = 0
                between_chunks = reader.between_chunks and not reader.complete
                await out.add(raw, body, between_chunks=between_chunks)
        self.withheld = self._why_withheld(reply)
        if not self.withheld:
            await self.release()

    async def _next_piece(self, reply: Inspection, step: Gate | Wait) -> tuple[bytes, bytes]:
        if isinstance(step, Wait):
            if (held_at := self.out.held_at) and time.monotonic() > held_at + BRIEF_HOLD_S:
                self._request.cost.count("waited")
            with suppress(TimeoutError):
                return await self._reader.piece(step.seconds)
            return b"", b""
        flowing = reply.streamed and self.out.sent.outputs > 0
        shortcut = partial(self._pass_at_once, reply) if flowing else None
        return await self._read(partial(self._reader.piece, shortcut=shortcut))

    def _pass_at_once(self, reply: Inspection, raw: bytes, body: bytes) -> bool:
        """The shortcut for a piece that needs no waiting, as nearly every token does."""
        if not self._answer.takes_raw:
            return False
        if self._turn and reply.skip_token(body):
            self._turn.outputs += 1
            self._piece_at = time.monotonic()
        else:
            self._judge(reply, body)
            # Saves making a view for each token.
            if not (reply.calm and self._guard.all_pass) and self._flow(reply) is not Gate.PASS:
                self._judged_ahead = len(body)
                return False
            self.out.note_sent()
        self._request.client.write(raw)
        return True

    def _judge(self, reply: Inspection, body: bytes) -> None:
        if body and not self._client_left:
            self._piece_at = time.monotonic()
            if not reply.outputs:
                self._first_token_at = self._piece_at
            reply.feed(body)
        if self._reader.complete:
            self._finish(reply)
        if self._turn:
            self._turn.outputs = max(self._turn.outputs, reply.outputs)
            self._turn.suspect |= reply.suspicion is not None
        self._rechecking.follow(self.model, reply.suspicion)
        self._guard.capacity.count(len(body))

    # Keeping it from the client.

    def _flow(self, reply: Inspection) -> Gate | Wait:
        now, out, view = time.monotonic(), self.out, self._guard.view(self.model)
        opened, asked_at = out.sent.outputs > 0, self._rechecking.asked_at
        repeatable = not (self._last_send or self._request.upload.why_not_again)
        stream = StreamState(
            opened=opened,
            head_sent=out.begun,
            has_output=reply.outputs > 0,
            repeatable=repeatable and (self._request.can_be_spliced or not out.has_delivered),
            could_be_garbage=reply.could_be_garbage,
            varied=opened or reply.varied,
            in_run=reply.in_run,
            ended=reply.ended,
            runaway=bool(reply.runaway),
            suspicion=reply.suspicion,
            cleared=self._rechecking.cleared(view),
            held_s=0 if out.held_at is None else now - out.held_at,
            queued_s=self._first_token_at - self._sent_at,
            flowing_s=now - self._first_token_at,
            quiet_s=now - self._piece_at,
            suspect_s=0 if asked_at is None else now - asked_at,
        )
        return flow(view, stream)

    def _stop(self, reply: Inspection) -> None:
        """Hang up on a stream. A probe that has already failed is verdict enough."""
        probe_failed = self._guard.view(self.model).probe_failed
        recheck = self._rechecking.asked
        if reply.runaway and not probe_failed:
            self.withheld = Runaway(recheck, reply.runaway)
        else:
            self.withheld = Dropped(None if probe_failed else recheck)

    def _why_withheld(self, reply: Inspection) -> Withheld | Dropped | Runaway | None:
        """Whether what is left of a reply that has ended must wait."""
        view, suspicion = self._guard.view(self.model), reply.suspicion
        if self.unfit:
            return Dropped()
        if self._client_left or not view.update.shield or (self.out.begun and not reply.streamed):
            return None
        if reply.runaway:
            return Runaway(self._rechecking.asked, reply.runaway)
        # When its runner dies, Ollama's /v1 ends a stream in good order. A spare may be an Ollama.
        unmarked = self._reader.at_eof or view.update.kind == "ollama" or self._stands_in_for
        died = suspicion is Suspicion.DOWN or bool(unmarked and reply.cut_short)
        if reply.streamed and died and not reply.garbage:
            recheck = self._rechecking.ask(self.model, Suspicion.DOWN)
            return Withheld(recheck, cut=True, has_end=reply.ended)
        if decide.withholds(view, suspicion) and not self._rechecking.cleared(view):
            assert suspicion
            return Withheld(self._rechecking.ask(self.model, suspicion))
        return None

    async def _server_hung_up(self) -> None:
        """The connection ended before the response did."""
        if self._upload_refusal:
            raise self._upload_refusal
        if self._client_left:
            raise ConnectionResetError
        request, guard, reply = self._request, self._guard, self.reply
        self._cut = True
        if reply:
            reply.broke_off()
            self._record(reply, whole=False)
        elif request.route.work:
            judged = request.route.judged
            guard.record(ProxiedReply(model=self.model, judged=judged, cause=Cause.RESET))
        number = guard.recheck(self.model) if request.route.work else 0
        self._blame()
        await self.out.add(self._reader.rest(), b"")
        stream = reply if reply and reply.streamed and guard.update.shield else None
        if (number or self._stands_in_for) and (stream or not self.out.begun):
            cut = bool(stream and not stream.garbage)
            self.withheld = Withheld(Recheck(number, self._epoch), cut, bool(reply and reply.ended))
        else:
            await self.release()

    async def _tunnel(self) -> None:
        """Pass bytes both ways unread, as for a WebSocket."""
        if self._answer.reframed or (self._answer.has_head and not self.out.begun):
            raise Refusal(502, "the server's reply is not valid HTTP", servers_fault=True)
        client, server = self._request.client, self._server
        await self.out.add(self._reader.rest(), b"")
        await self.out.flush()
        self._sending.cancel()
        await asyncio.wait([self._sending])
        self._sending = asyncio.create_task(pipe(client, server, SILENCE_S))
        with suppress(ConnectionError):
            await pipe(server, client, SILENCE_S)

    # Telling the guard.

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

    def _count_harm(self, *, whole: bool) -> None:
        """Count what the client has had of a reply that has ended: all of it, or what has flowed.

        Only the end can tell garbage from a long run in a sound text.
        """
        reply, cost = self.reply, self._request.cost
        garbage = reply is not None and reply.garbage and not reply.failed
        if reply and garbage and (whole or reply.garbage_in(self.out.sent)):
            cost.count("garbage")
        if whole and (self._cut or not (garbage or self.cause in {None, *MISTAKES})):
            cost.count("refused")

    def _blame(self) -> None:
        """Note that the server may have crashed while it had this request."""
        digest, before, crashes = self._request.upload.digest, self._sent_under, self._guard.crashes
        model = self._guard.view(self.model).model
        if not (digest and before.shield) or before.admission(model).cause:
            return  # nobody would confirm it, or the server was failing before
        if self.reply and self.reply.tells_of_crash:
            if before.stopped_at == self._guard.update.stopped_at:
                crashes.crashed(digest, self._sent_at, time.monotonic())
        else:
            crashes.failed(digest, model, before, self._sent_at, time.monotonic())

    def _record(self, reply: Inspection, *, whole: bool) -> None:
        """Queue the outcome for the daemon, and end the turn."""
        guard, facts, turn = self._guard, self._request.upload.facts, self._turn
        self._recorded = True
        self.model = self.model or reply.model
        if whole and not self._message:
            reply.compare(facts, guard.openings)
        summary = reply.summary(facts, turn.parallel if turn else 1, whole=whole)
        guard.record(replace(summary, runaway=bool(reply.runaway and guard.update.shield)))
        if turn:
            turn.outputs = max(turn.outputs, reply.outputs, int(whole and not reply.failed))
            guard.end_turn(turn)
