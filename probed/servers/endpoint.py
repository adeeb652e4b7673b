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
from probed.model.servers import Progress
from probed.reply.errors import inner_fault, status_fault, web_page_fault
from probed.reply.frames import is_html
from probed.servers.base import Ask, ProbeReply
from probed.servers.metrics import METRICS_MAX_BYTES, Gauges, read_series
from probed.servers.reader import ProbeReader
from probed.transport import BODY_MAX_BYTES, Response, StreamingResponse, Transport, tls_context

# How long a route is skipped after each failure in a row. The first may have been chance.
BACKOFF_S = (0, 30, 60, 120, 300)
BACKOFF_ROUTES_MAX = 128

LISTING_MAX_BYTES = 4 << 20  # of a list of models
TOKEN_MAX_BYTES = 2048  # a frame with its logprobs; a reply may have this much more per token
SLICE_BYTES = 16 << 10  # parsed before other targets get a turn
LLAMA_CPP_HEADER = "llama.cpp"
OPTIONAL_S = 5.0  # the longest that a survey waits for something it can do without
ABSENT_S = 300  # how long a missing route is left alone
ABSENT = frozenset({404, 405, 501})


class RouteBackoff:
    """Skips a failing route for a while, so that it does not slow every round."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # how many, and when to ask again

    def due(self, route: str) -> bool:
        return route not in self._failures or time.monotonic() >= self._failures[route][1]

    def failed(self, route: str) -> None:
        count, _ = self._failures.pop(route, (0, 0))
        if len(self._failures) >= BACKOFF_ROUTES_MAX:
            del self._failures[next(iter(self._failures))]
        wait_s = BACKOFF_S[min(count, len(BACKOFF_S) - 1)]
        self._failures[route] = count + 1, time.monotonic() + wait_s

    def clear(self, route: str) -> None:
        self._failures.pop(route, None)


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
        """A shorter limit, for a request that must leave time for the next."""
        return Deadline(min(self.left_s / 2, most_s))


class Endpoint:
    """Sends requests to one server, and remembers which of its routes are missing or failing."""

    def __init__(self, target: Target, transport: Transport) -> None:
        self.target = target
        self.transport = transport
        self.identified = False  # a model server has answered here
        self.backoff = RouteBackoff()
        self._tls: ssl.SSLContext | None = None
        self._absent_until: dict[str, float] = {}

    async def get(self, path: str, deadline: Deadline, series: tuple[str, ...] = ()) -> Response:
        """GET, whatever the status. With `series`, only the lines of those metrics are kept."""
        max_bytes = METRICS_MAX_BYTES if series else LISTING_MAX_BYTES
        async with self._request(path, None, deadline, max_bytes) as stream:
            return await (read_series(stream, series) if series else stream.whole())

    async def post(
        self, path: str, deadline: Deadline, body: Json, overtime: Callable[[], float] | None = None
    ) -> Response:
        """POST, whatever the status."""
        async with self._request(path, body, deadline, LISTING_MAX_BYTES, overtime) as stream:
            return await stream.whole()

    async def json(
        self,
        path: str,
        deadline: Deadline,
        body: Json | None = None,
        overtime: Callable[[], float] | None = None,
    ) -> Any:
        """GET, or POST `body`. Anything but JSON under a 200 raises Fault."""
        if body is None:
            return self.checked(await self.get(path, deadline))
        return self.checked(await self.post(path, deadline, body, overtime))

    async def get_counters(
        self, path: str, deadline: Deadline, series: tuple[str, ...] = ()
    ) -> Response | None:
        """GET counters that this server may lack or hide. None unless the status is 200.

        A timeout raises Fault and starts no backoff, since a busy engine causes it too.
        """
        if self.is_absent(path):
            return None
        try:
            return self._present(path, await self.get(path, deadline, series))
        except Fault as fault:
            if fault.cause is not Cause.BAD_BODY:
                raise
        self.mark_absent(path)
        return None

    async def read_gauges(self, gauges: Gauges, timeout_s: float) -> Progress | None:
        """The engine's counters from /metrics, or None if they cannot be read."""
        with suppress(Fault):
            if response := await self.get_counters("/metrics", Deadline(timeout_s), gauges.names):
                return gauges.read(response.body)
        return None

    async def get_optional(
        self, path: str, deadline: Deadline, series: tuple[str, ...] = ()
    ) -> Response | None:
        """GET what a survey can do without. None unless the status is 200."""
        if self.is_absent(path):
            return None
        return self._present(path, await self.try_request(path, deadline, series=series))

    async def try_request(
        self,
        path: str,
        deadline: Deadline,
        body: Json | None = None,
        series: tuple[str, ...] = (),
    ) -> Response | None:
        """GET, or POST `body`, in part of the time left. None on failure or in backoff."""
        if not self.backoff.due(path):
            return None
        part, response = deadline.part(OPTIONAL_S), None
        with suppress(Fault):
            response = await (self.post(path, part, body) if body else self.get(path, part, series))
        if response and (response.status < 500 or response.status in ABSENT):
            self.backoff.clear(path)
        else:
            self.backoff.failed(path)
        return response

    def mark_absent(self, path: str) -> None:
        self._absent_until[path.partition("?")[0]] = time.monotonic() + ABSENT_S

    def is_absent(self, path: str) -> bool:
        return time.monotonic() < self._absent_until.get(path.partition("?")[0], 0)

    def _present(self, path: str, response: Response | None) -> Response | None:
        if response and response.status in ABSENT:
            self.mark_absent(path)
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
        """The fault in a response whose status is not 200."""
        fault = status_fault(response.status, response.body)
        self.identified |= is_loading_model(fault)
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
            reader.require_whole(maybe_foreign=not self.identified, content_type=content_type)
        except Fault as failure:
            fault = replace(failure)  # without the traceback, which would keep the body alive
        self.identified |= reader.understood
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
            self.identified |= stream.headers.get("Server") == LLAMA_CPP_HEADER
            yield stream


def is_loading_model(fault: Fault) -> bool:
    """Any web service may say that it is starting, but only a model server speaks of a model."""
    return fault.cause is Cause.LOADING and "model" in fault.message.lower()


def json_or_none(response: Response | None) -> Any:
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
