"""One request from its arrival to its answer.

`Exchange` carries out what `decide` says. Each time that is Forward, a `Relay` sends the request
on a new connection, and either passes the reply on or withholds it.
"""

import asyncio
import os
import ssl
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace

from probed.activity.proxy_protocol import ProxiedReply
from probed.config.values import url_address
from probed.model.causes import MISTAKES
from probed.proxy import errors
from probed.proxy.answer import SLOW_CLIENT_S
from probed.proxy.decide import (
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
    decide,
)
from probed.proxy.errors import Refusal
from probed.proxy.guard import Guard
from probed.proxy.messages import CopyBudget, header
from probed.proxy.peer import Peer
from probed.proxy.relay import Relay
from probed.proxy.request import ClientRequest
from probed.proxy.tcp import ProxyNetwork
from probed.reply.errors import cause_of, local_errno
from probed.reply.shapes import Dialect

CONNECT_S = 10.0


@dataclass(slots=True)
class Upstream:
    """The server behind one listening address."""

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
            request.answer.stop_comments()
            if relay := self._relay:
                self._guard.bad_replies += request.answered and relay.cause not in {None, *MISTAKES}
                relay.drop()
        return bool(relay and relay.keeps_alive)

    async def _step(self) -> bool:
        """Carry out one decision. Returns whether the client now has its reply."""
        guard = self._guard
        if guard.crashes or self._state.crashes:
            crashes = guard.crashes.count(self._request.upload.digest)
            self._state = replace(self._state, crashes=crashes)
        match decide(guard.view(self._model), self._state, time.monotonic()):
            case Forward():
                with guard.retrying() if self._state.crashes else nullcontext():
                    return await self._forward()
            case Wait() as wait:
                await self._wait(wait)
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
            case Refuse() as decision:
                raise self._refusal(decision)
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
        if not relay.withheld:
            return True
        await request.upload.read_ahead()  # the server may have left before it had all of it
        sends, why_not = self._state.sends + 1, request.upload.why_not_again
        self._state = replace(self._state, sends=sends, failed_connects=0, why_not_again=why_not)
        self._enter(relay.withheld)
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
            self._enter(ConnectFailed(cause, Recheck(self._guard.recheck(self._model), epoch)))

    async def _wait(self, wait: Wait) -> None:
        client_ended = self._request.client.ended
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
    if request is None:
        response = errors.response(refusal, Dialect.OPENAI, guard.update.kind)
    elif request.answered:
        raise ConnectionResetError
    elif request.answer.own_head:
        await request.answer.end_with_error(refusal)
        return
    elif request.head.method == b"OPTIONS" and header(request.head, b"origin") in guard.origins:
        asked = header(request.head, b"access-control-request-headers")
        response = errors.preflight(header(request.head, b"origin"), asked)
    else:
        dialect, head_only = request.route.dialect, request.head.method == b"HEAD"
        response = errors.response(refusal, dialect, guard.update.kind, head_only=head_only)
    await peer.send(response, SLOW_CLIENT_S)
