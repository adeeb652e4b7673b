"""One server's address, key and certificate authority, and the requests made with them."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from probed.config import SecretError, read_secret
from probed.config.settings import Target
from probed.model import Json
from probed.model.causes import Cause, Fault
from probed.reply.errors import inner_fault, status_fault, web_page_fault
from probed.reply.frames import is_html
from probed.servers.backoff import RouteBackoff
from probed.servers.base import Ask, ProbeReply
from probed.servers.reader import ProbeReader
from probed.servers.series import METRICS_MAX_BYTES, read_series
from probed.transport import BODY_MAX_BYTES, Response, StreamingResponse, Transport, tls_context

LISTING_MAX_BYTES = 4 << 20  # of a list of models
TOKEN_MAX_BYTES = 2048  # a frame with its logprobs; a reply may have this much more per token
SLICE_BYTES = 16 << 10  # parsed before other targets get a turn
LLAMA_CPP_HEADER = "llama.cpp"
ASIDE_S = 5.0  # the longest that a survey waits for something it can do without
ABSENT_S = 300  # how long a missing route is left alone
ABSENT = frozenset({404, 405, 501})


class Deadline:
    """One time limit, shared by several requests."""

    def __init__(self, timeout_s: float) -> None:
        self._began = time.monotonic()
        self._timeout_s = timeout_s

    @property
    def spent_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def left_s(self) -> float:
        return max(self._timeout_s - self.spent_s, 0)

    def part(self, most_s: float) -> "Deadline":
        """For a request that must leave time for the next."""
        return Deadline(min(self.left_s / 2, most_s))


class Endpoint:
    def __init__(self, target: Target, transport: Transport) -> None:
        self.target = target
        self.transport = transport
        self.proven = False  # a model server has answered here
        self.backoff = RouteBackoff()
        self._tls: ssl.SSLContext | None = None
        self._absent_until: dict[str, float] = {}

    async def get(self, path: str, deadline: Deadline, series: tuple[str, ...] = ()) -> Response:
        """Whatever the status. With `series`, only the lines of those metrics are kept."""
        max_bytes = METRICS_MAX_BYTES if series else LISTING_MAX_BYTES
        async with self._request(path, None, deadline, max_bytes) as stream:
            return await (read_series(stream, series) if series else stream.whole())

    async def post(self, path: str, deadline: Deadline, body: Json) -> Response:
        """Whatever the status."""
        async with self._request(path, body, deadline, LISTING_MAX_BYTES) as stream:
            return await stream.whole()

    async def json(self, path: str, deadline: Deadline, body: Json | None = None) -> Any:
        """GET, or POST `body`. Anything but JSON under a 200 raises Fault."""
        request = self.get(path, deadline) if body is None else self.post(path, deadline, body)
        return self.checked(await request)

    async def optional(
        self, path: str, deadline: Deadline, series: tuple[str, ...] = ()
    ) -> Response | None:
        """GET counters that this server may lack or hide. None unless the status is 200.

        Silence raises Fault and is not held against the route: a busy engine causes it too.
        """
        if self._is_absent(path):
            return None
        try:
            return self._present(path, await self.get(path, deadline, series))
        except Fault as fault:
            if fault.cause is not Cause.BAD_BODY:
                raise
        self.leave_alone(path)
        return None

    async def aside(
        self, path: str, deadline: Deadline, series: tuple[str, ...] = ()
    ) -> Response | None:
        """GET what a survey can do without. None unless the status is 200."""
        if self._is_absent(path):
            return None
        return self._present(path, await self.attempt(path, deadline, series=series))

    async def attempt(
        self,
        path: str,
        deadline: Deadline,
        body: Json | None = None,
        series: tuple[str, ...] = (),
    ) -> Response | None:
        """GET, or POST `body`, in a part of the time. None if it fails, or has lately failed."""
        if not self.backoff.due(path):
            return None
        part, response = deadline.part(ASIDE_S), None
        with suppress(Fault):
            response = await (self.post(path, part, body) if body else self.get(path, part, series))
        if response and (response.status < 500 or response.status in ABSENT):
            self.backoff.clear(path)
        else:
            self.backoff.failed(path)
        return response

    def leave_alone(self, path: str) -> None:
        self._absent_until[path.partition("?")[0]] = time.monotonic() + ABSENT_S

    def _is_absent(self, path: str) -> bool:
        return time.monotonic() < self._absent_until.get(path.partition("?")[0], 0)

    def _present(self, path: str, response: Response | None) -> Response | None:
        if response and response.status in ABSENT:
            self.leave_alone(path)
        return response if response and response.status == 200 else None

    def checked(self, response: Response) -> Any:
        """The response's JSON. Raises Fault."""
        if response.status != 200:
            raise self.fault(response)
        if is_html(response.body):
            raise web_page_fault(response.status)
        body = response.json()
        if isinstance(body, dict) and (body.get("error") or body.get("object") == "error"):
            raise inner_fault(body)
        return body

    def fault(self, response: Response) -> Fault:
        fault = status_fault(response.status, response.body)
        self.proven |= is_loading_model(fault)
        if fault.cause is not Cause.AUTH:
            return fault
        has_key = self.target.api_key_env or self.target.api_key_file
        fix = "check the API key" if has_key else "set `api_key_env` or `api_key_file`"
        return replace(fault, detail=f"{fault.detail}; {fix}")

    async def generate(
        self, path: str, body: Json, reader: ProbeReader, deadline: Deadline, ask: Ask
    ) -> ProbeReply:
        """POST `body` and read the answer into `reader`. A failure is the reply's `fault`."""
        max_bytes = BODY_MAX_BYTES + ask.max_tokens * TOKEN_MAX_BYTES
        fault = None
        try:
            async with self._request(path, body, deadline, max_bytes, ask.overtime) as stream:
                if stream.status != 200:
                    raise self.fault(await stream.whole())
                while not reader.closed and (chunk := await stream.read()):
                    await _feed(reader, chunk, deadline.spent_s)
                    unfinished = not (reader.closed or reader.finish_reason)
                    if (
                        ask.enough
                        and unfinished
                        and ask.enough(reader.probe_reply(body, deadline.spent_s))
                    ):
                        reader.closed = True
            content_type = stream.headers.get("Content-Type", "")
            reader.require_whole(maybe_foreign=not self.proven, content_type=content_type)
        except Fault as failure:
            fault = replace(failure)  # without the traceback, which would keep the body alive
        self.proven |= reader.understood
        return reader.probe_reply(body, deadline.spent_s, fault)

    @asynccontextmanager
    async def _request(
        self,
        path: str,
        body: Json | None,
        deadline: Deadline,
        max_bytes: int,
        overtime: Callable[[], float] | None = None,
    ) -> AsyncIterator[StreamingResponse]:
        target = self.target
        try:
            key = read_secret(target.api_key_env, target.api_key_file)
        except SecretError as error:
            raise Fault(Cause.AUTH, f"no API key: {error}") from None
        if target.ca_file and not self._tls:
            self._tls = tls_context(target.ca_file)
        async with self.transport.stream(
            "GET" if body is None else "POST",
            target.url + path,
            timeout_s=deadline.left_s,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            json=body,
            max_bytes=max_bytes,
            tls=self._tls,
            overtime=overtime,
        ) as stream:
            self.proven |= stream.headers.get("Server") == LLAMA_CPP_HEADER
            yield stream


def is_loading_model(fault: Fault) -> bool:
    """Any web service may say that it is starting, but only a model server speaks of a model."""
    return fault.cause is Cause.LOADING and "model" in fault.message.lower()


def peek(response: Response | None) -> Any:
    """The JSON of a 200, else None."""
    try:
        return response.json() if response and response.status == 200 else None
    except Fault:
        return None


async def _feed(reader: ProbeReader, chunk: bytes, now: float) -> None:
    for start in range(0, len(chunk), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        reader.feed_at(chunk[start : start + SLICE_BYTES], now)
