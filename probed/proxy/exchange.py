"""One request from its arrival to its answer.

`Exchange` carries out what `decide` says. Each time that is Forward, a `Relay` sends the request
on a new connection, and either passes the reply on or withholds it.
"""

import os
import time
from contextlib import nullcontext
from dataclasses import replace

from probed.activity.proxy_protocol import ProxiedReply
from probed.model.causes import MISTAKES
from probed.proxy import errors, spare
from probed.proxy.answer import SLOW_CLIENT_S
from probed.proxy.continuing import Continuing
from probed.proxy.decide import (
    SENDS_MAX,
    SERVER_FAILED,
    ConnectFailed,
    Dropped,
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
    decide,
)
from probed.proxy.errors import Refusal
from probed.proxy.guard import Guard
from probed.proxy.messages import CopyBudget, header
from probed.proxy.peer import Peer
from probed.proxy.relay import Relay, Sending
from probed.proxy.request import ClientRequest
from probed.proxy.upstream import Upstream
from probed.reply.continuation import ApiRequest, is_plain, with_tokens_left
from probed.reply.errors import cause_of, local_errno
from probed.reply.sampling import loosened
from probed.reply.shapes import Dialect
from probed.reply.splice import Delivered, Splice

CANNOT_CONTINUE = "its reply has begun, and cannot be continued"
FAILED_CHECK = "the model could not continue the reply from where it was cut off"


class Exchange:
    def __init__(self, request: ClientRequest, upstream: Upstream, budget: CopyBudget) -> None:
        self._request, self._budget = request, budget
        self._upstream, self._guard = upstream, upstream.guard
        self._relay: Relay | None = None  # whose reply is withheld, or has gone to the client
        self._delivered: Delivered | None = None  # of a stream that is to be continued
        self._loosened: ApiRequest | None = None  # in place of the request, after a loop
        self._cleared = self._spare_tried = False
        # Another proxy that has turned to this one does its own waiting.
        wait_s = 0 if request.from_a_proxy else self._guard.target.proxy_wait
        self._state = RequestState(stage=Queued(), since=time.monotonic(), wait_left_s=wait_s)

    async def run(self) -> bool:
        """Answer the request, and return whether the connection may stay open.

        Raises Refusal, or ConnectionError if the client has gone.
        """
        request, bad = self._request, False
        if request.route.work and not self._guard.all_pass:
            await request.read_ahead()  # to learn which model it is for
        self._enter(Queued(exempt=not request.route.work or request.upload.facts.unloads))
        try:
            while not await self._step():
                pass
        except Refusal as refusal:
            bad = request.route.work and refusal.servers_fault
            raise
        finally:
            request.answer.stop_comments()
            if relay := self._relay:
                bad |= relay.out.begun and relay.cause not in {None, *MISTAKES}
                relay.out.drop()
            self._guard.bad_replies += bad
        return bool(relay and relay.keeps_alive)

    async def _step(self) -> bool:
        """Carry out one decision. Returns whether the client now has its reply."""
        guard = self._guard
        self._update_state()
        match decide(guard.view(self._model), self._state, time.monotonic()):
            case Forward(spare=True):
                assert self._upstream.spare
                return await self._try_spare(self._upstream.spare)
            case Forward():
                with guard.retrying() if self._state.crashes else nullcontext():
                    return await self._forward()
            case Wait() as wait:
                await self._wait(wait)
            case Release():
                assert self._relay
                await self._relay.release()
                return True
            case Resend() as resend:
                self._queue_again(resend)
            case Refuse() as decision:
                raise self._refusal(decision)
        return False

    @property
    def _model(self) -> str:
        return self._request.upload.facts.model or (self._relay.model if self._relay else "")

    def _update_state(self) -> None:
        request, relay = self._request, self._relay
        if self._guard.crashes or self._state.crashes:
            crashes = self._guard.crashes.count(request.upload.digest)
            self._state = replace(self._state, crashes=crashes)
        if self._upstream.spare:
            may_use_spare = request.may_use_spare and not (
                self._spare_tried or request.client.ended.done()
            )
            self._state = replace(self._state, may_use_spare=may_use_spare)
        if relay and relay.out.has_delivered:
            # Asked at each step, since where the sound text ends depends on the probes.
            self._delivered = self._to_continue(relay)
            why_not = request.upload.why_not_again if self._delivered else CANNOT_CONTINUE
            sends = SENDS_MAX - 1  # a continuation is a request of its own, and is sent once
            self._state = replace(self._state, mid_stream=True, why_not_again=why_not, sends=sends)

    def _to_continue(self, relay: Relay) -> Delivered | None:
        ask, delivered = self._request.ask, relay.delivered()
        if not (ask and ask.api and delivered):
            return None
        if not relay.out.sent.outputs:
            return delivered  # any reply can follow frames that hold nothing
        return delivered if is_plain(ask) and with_tokens_left(ask, delivered.tokens) else None

    def _queue_again(self, resend: Resend) -> None:
        request = self._request
        if self._relay:
            self._relay.out.drop()
            self._relay = None
        if resend.after_runaway and self._guard.target.end_loops and (ask := request.ask):
            self._loosened = ApiRequest(ask.path, loosened(ask.body, request.route.dialect))
        self._cleared = resend.cleared
        self._enter(Queued())
        if not resend.may_wait:
            self._state = replace(self._state, wait_left_s=0)

    # Sending.

    async def _forward(self) -> bool:
        request, epoch = self._request, self._guard.epoch
        try:
            relay = await self._open(self._upstream)
        except OSError as error:
            await self._connect_failed(error, epoch)
            return False
        if relay is None:
            raise Refusal(503, f"{SERVER_FAILED}, and {FAILED_CHECK}", servers_fault=True)
        self._relay = relay
        if await self._send(relay):
            return True
        await request.upload.read_ahead()  # the server may have left before it had all of it
        sends, why_not = self._state.sends + 1, request.upload.why_not_again
        self._state = replace(self._state, sends=sends, failed_connects=0, why_not_again=why_not)
        assert relay.withheld
        self._enter(relay.withheld)
        return False

    async def _try_spare(self, upstream: Upstream) -> bool:
        """Unless the client gets some of the spare's reply, the request stays where it was."""
        guard, before, self._spare_tried = self._guard, self._relay, True
        try:
            relay = await self._open(upstream)
        except OSError as error:
            guard.spare_failed(f"it cannot be reached ({cause_of(error) or 'no connection'})")
            return False
        if relay is None:
            guard.spare_failed(FAILED_CHECK, rest=False)
            return False
        self._request.cost.count("spared")
        self._relay, dropped = relay, before
        try:
            if await self._send(relay):
                guard.spare_answered(counts=self._request.route.work)
                return True
            status = relay.out.head.status_code if relay.out.head else 0
            if problem := spare.problem(status, relay.cause, unfit=relay.unfit):
                guard.spare_failed(problem, rest=not relay.unfit)
            if relay.out.has_delivered:
                self._enter(Dropped())
            else:
                self._relay, dropped = before, relay
            return False
        finally:
            if dropped:
                dropped.out.drop()

    async def _open(self, upstream: Upstream) -> Relay | None:
        """Connect for the next send. None: it cannot continue the reply. Raises OSError."""
        request, ask, splice = self._request, self._loosened, None
        if delivered := self._delivered:
            assert request.ask
            splice = Splice(request.ask, delivered)
            if delivered.text and not (ask := await self._continuation(upstream, delivered)):
                return None
        message = None
        if ask or upstream.stands_in_for:
            head, body = request.upload.rewritten(ask) if ask else request.upload.as_received()
            message = upstream.addressed(head) + body
        last = self._state.sends + 1 >= SENDS_MAX and not upstream.stands_in_for
        sending = Sending(message=message, splice=splice, cleared=self._cleared, last=last)
        return Relay(request, await upstream.connect(), upstream, self._budget, sending)

    async def _continuation(self, upstream: Upstream, delivered: Delivered) -> ApiRequest | None:
        request, target = self._request, self._guard.target
        ask = request.ask and with_tokens_left(self._loosened or request.ask, delivered.tokens)
        assert ask
        self._start_comments()
        continuing = Continuing(upstream, request, ollama=self._guard.update.kind == "ollama")
        within_s = max(target.grace, target.timeout)  # the server may have to load the model
        if upstream.stands_in_for:
            within_s = target.timeout
        return await continuing.ask(ask, delivered.text, within_s)

    async def _send(self, relay: Relay) -> bool:
        """Returns whether the client has its reply."""
        await relay.send()
        continues = self._delivered and self._delivered.text
        self._guard.continued += bool(continues and not (relay.withheld or relay.cause))
        return not relay.withheld

    async def _connect_failed(self, error: OSError, epoch: int | None) -> None:
        self._state = replace(self._state, failed_connects=self._state.failed_connects + 1)
        if (cause := cause_of(error)) is None:
            reason = os.strerror(local_errno(error) or 0)
            self._guard.log_local_failure(reason)
            self._enter(LocalFailure(reason))
            return
        await self._request.read_ahead()
        if self._request.route.monitoring:
            self._enter(ConnectFailed(cause, None))
        else:
            self._enter(ConnectFailed(cause, Recheck(self._guard.recheck(self._model), epoch)))

    # Waiting and refusing.

    async def _wait(self, wait: Wait) -> None:
        client_ended = self._request.client.ended
        self._request.cost.count("waited")
        self._start_comments()
        waited_s = await self._guard.wait_for_change(client_ended, wait.seconds)
        if client_ended.done():
            raise ConnectionResetError
        left_s = self._state.wait_left_s - (waited_s if wait.counts else 0)
        self._state = replace(self._state, wait_left_s=left_s, waited=True)

    def _start_comments(self) -> None:
        """Keep a gateway from timing out a stream that waits, where its format has comments."""
        request, origin = self._request, header(self._request.head, b"origin")
        sse = request.upload.facts.streamed and request.route.dialect is not Dialect.OLLAMA
        # The proxy's head must not show the reply to a web page that the server's would not.
        if sse and (not origin or origin in self._guard.origins):
            request.answer.start_comments()

    def _refusal(self, decision: Refuse) -> Refusal:
        if decision.recheck:
            self._guard.recheck(self._model)
        if decision.report and self._request.route.judged:
            self._guard.record(ProxiedReply(model=self._model, judged=True, cause=decision.report))
        status, message, due_s = decision.status, decision.message, decision.due_s
        return Refusal(
            status, message, due_s, servers_fault=decision.servers_fault, final=decision.final
        )

    def _enter(self, stage: Stage) -> None:
        self._state = replace(self._state, stage=stage, since=time.monotonic(), waited=False)


async def refuse(peer: Peer, request: ClientRequest | None, refusal: Refusal, guard: Guard) -> None:
    """Answer in the server's place. Raises ConnectionError if it is too late for that."""
    if request and (refusal.status >= 500 or refusal.final):  # the rest are the client's mistakes
        request.cost.count("refused")
    if request is None:
        response = errors.response(refusal, Dialect.OPENAI, guard.update.kind)
    elif request.answer.has_head:
        await request.answer.end_with_error(refusal)
        return
    elif request.head.method == b"OPTIONS" and header(request.head, b"origin") in guard.origins:
        asked = header(request.head, b"access-control-request-headers")
        response = errors.preflight(header(request.head, b"origin"), asked)
    else:
        dialect, head_only = request.route.dialect, request.head.method == b"HEAD"
        response = errors.response(refusal, dialect, guard.update.kind, head_only=head_only)
    await peer.send(response, SLOW_CLIENT_S)
