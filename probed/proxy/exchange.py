"""One request, from its arrival to its answer: wait while the server is broken, and try again."""

import asyncio
import socket
import ssl

from probed.activity.proxy_protocol import ProxiedReply
from probed.config.spelling import url_address
from probed.model.causes import MISTAKES, Cause
from probed.model.traffic import Admit
from probed.proxy.errors import FAILED, Refusal, unavailable
from probed.proxy.guard import Guard, Patience
from probed.proxy.keeping import Allowance
from probed.proxy.messages import header
from probed.proxy.peer import Peer
from probed.proxy.relay import SLOW_CLIENT_S, Incoming, Relay

CONNECT_S = 10.0
SENDS_MAX = 2
CONNECTS_MAX = 3  # for each of those; a connection that fails has sent nothing


class Exchange:
    def __init__(
        self, request: Incoming, guard: Guard, tls: ssl.SSLContext | None, allowance: Allowance
    ) -> None:
        self._request, self._guard, self._tls, self._allowance = request, guard, tls, allowance
        self._patience = Patience(guard.target.proxy_wait, request.client.ended)

    async def run(self) -> bool:
        """Whether the server would keep the connection. Raises Refusal or ConnectionError."""
        try:
            return await self._answer()
        except Refusal as refusal:
            self._guard.bad_replies += self._request.route.work and refusal.status >= 500
            raise

    async def _answer(self) -> bool:
        request, guard = self._request, self._guard
        if request.route.work and not guard.all_pass:
            await self._read_ahead()
            if not request.upload.facts.unloads:
                await guard.admit(request.upload.facts.model, self._patience)
        for sends_left in reversed(range(SENDS_MAX)):
            relay = Relay(request, await self._connect(), guard, self._allowance)
            try:
                await relay.send()
                if not relay.doubt:
                    return relay.keeps_alive
                if not await guard.found_broken(
                    relay.model, relay.doubt, relay.run, self._patience
                ):
                    await relay.release()
                    return relay.keeps_alive
            finally:
                guard.bad_replies += request.answered and relay.cause not in {None, *MISTAKES}
                relay.drop()
            if not (sends_left and request.upload.repeatable):
                break
            await guard.admit(relay.model, self._patience)
        why = "it failed again after the cure" if request.upload.repeatable else "it is too large"
        raise unavailable(guard.broken(relay.model) or FAILED, f"the request is not resent: {why}")

    async def _connect(self) -> Peer:
        request, guard = self._request, self._guard
        for tries_left in reversed(range(CONNECTS_MAX)):
            run = guard.run
            try:
                return await self._open()
            except OSError as error:
                cause = _cause_of(error)
            if request.route.monitoring:
                break
            await self._read_ahead()
            model = request.upload.facts.model
            doubt = guard.doubt(model)
            if (stopped := guard.admission(model)).admit is Admit.TRY:
                raise unavailable(stopped)
            if not (tries_left and guard.advice.shield):
                break
            if not await guard.found_broken(model, doubt, run, self._patience):
                self._patience.left_s = 0  # it is said to be up, so only one more try is fair
            await guard.admit(model, self._patience)
        if request.route.judged:
            guard.record(ProxiedReply(model=request.upload.facts.model, judged=True, cause=cause))
        raise Refusal(502, f"the server cannot be reached ({cause})")

    async def _open(self) -> Peer:
        """A connection for each request: none is ever stale, or shared between users."""
        address = url_address(self._guard.target.url)
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(CONNECT_S):
            return (await loop.create_connection(Peer, address.host, address.port, ssl=self._tls))[
                1
            ]

    async def _read_ahead(self) -> None:
        request = self._request
        if header(request.head, b"expect") == b"100-continue" and not request.continued:
            request.continued = True
            await request.client.send(b"HTTP/1.1 100 Continue\r\n\r\n", SLOW_CLIENT_S)
        await request.upload.read_ahead()


def _cause_of(error: OSError) -> Cause:
    if isinstance(error, ssl.SSLError):
        return Cause.TLS
    if isinstance(error, socket.gaierror):
        return Cause.DNS
    return Cause.TIMEOUT if isinstance(error, TimeoutError) else Cause.REFUSED
