"""Makes the request that continues a cut stream, once the server has passed probed's checks.

They are asked when a stream needs them, so they cost a sound server nothing, and they meet the very
server, template and key that the continuation will.
"""

import asyncio
import json
import time
from contextlib import suppress

import h11

from probed.model.causes import Fault
from probed.proxy import heads
from probed.proxy.messages import MESSAGE_MAX_BYTES, Malformed, MessageReader
from probed.proxy.request import ClientRequest
from probed.proxy.upstream import Upstream
from probed.reply import continuation
from probed.reply.continuation import CHECKS, ApiRequest, Way
from probed.reply.fields import parse_json
from probed.reply.reader import Reader

CHECK_HOLDS_S = 300.0  # for the streams of one fault; a model can be replaced under its name
FAILURE_HOLDS_S = 5.0  # for those that were waiting for the same check
CHECKS_KEPT = 64
SILENCE_S = 300.0  # of the server, in the reply to a check


class Continuing:
    """Of one client's request, at one server."""

    def __init__(self, upstream: Upstream, request: ClientRequest, *, ollama: bool) -> None:
        self._upstream, self._request, self._ollama = upstream, request, ollama

    async def ask(self, ask: ApiRequest, text: str, within_s: float) -> ApiRequest | None:
        """What goes on from `text`, or None if nothing is shown to. Raises OSError."""
        timeout = asyncio.timeout(within_s)
        try:
            async with timeout:
                way = await self._checked_way(ask)
                return await self._in_way(way, ask, text) if way else None
        except TimeoutError:
            if timeout.expired():
                return None
            raise

    async def _checked_way(self, ask: ApiRequest) -> Way | None:
        checked = self._upstream.checked
        checks = [continuation.checking(ask, check) for check in CHECKS]
        ways = continuation.ways(ask, ollama=self._ollama)
        key = hash((ask.path, json.dumps(checks[0].body, sort_keys=True), ways))
        async with self._upstream.checking:  # a crash cuts many streams, and one check serves all
            if key not in checked or time.monotonic() >= checked[key][1]:
                way = await anext((way for way in ways if await self._passes(way, checks)), None)
                checked.pop(key, None)
                checked[key] = way, time.monotonic() + (CHECK_HOLDS_S if way else FAILURE_HOLDS_S)
                if len(checked) > CHECKS_KEPT:
                    del checked[next(iter(checked))]
            return checked[key][0]

    async def _passes(self, way: Way, asks: list[ApiRequest]) -> bool:
        for check, ask in zip(CHECKS, asks, strict=True):
            continued = await self._in_way(way, ask, check.text)
            reader = Reader(streamed=True)
            reader.feed(await self._fetch(continued) if continued else b"")
            texts = [each.text for each in reader.reply().choices if not each.reasoning]
            if not (texts and texts[0].lower().startswith(check.goes_on)):
                return False
        return True

    async def _in_way(self, way: Way, ask: ApiRequest, text: str) -> ApiRequest | None:
        if way is Way.APPEND:
            return continuation.appended(ask, text)
        with suppress(Fault):
            reply = parse_json(await self._fetch(continuation.rendering(ask)))
            if prompt := continuation.rendered_prompt(reply):
                return continuation.raw(ask, prompt + text)
        return None

    async def _fetch(self, ask: ApiRequest) -> bytes:
        """The body of the reply, or nothing if it is refused. The caller bounds the time.

        Raises OSError if the server is down or loading, which says nothing about continuing.
        """
        head, body = self._request.upload.rewritten(ask)
        if self._upstream.stands_in_for:
            head = heads.as_own(head)
        server, received = await self._upstream.connect(), b""
        reader = MessageReader.of_response(server, self._request.head)
        try:
            await server.send(self._upstream.addressed(head) + body, SILENCE_S)
            response, _ = await reader.head(SILENCE_S)
            status = response.status_code if isinstance(response, h11.Response) else 0
            if status in {502, 503}:
                raise ConnectionRefusedError
            if status != 200:
                return b""
            while not reader.complete and len(received) <= MESSAGE_MAX_BYTES:
                received += (await reader.piece(SILENCE_S))[1]
        except Malformed:
            raise ConnectionResetError from None
        finally:
            server.abort()
        return received
