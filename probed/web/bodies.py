"""Read and check request bodies, and write response bodies without delaying a probe."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from probed.activity.proxy_protocol import ProxyMessage, decode_message
from probed.config import parse_duration
from probed.model import Json
from probed.model.status import Snapshot
from probed.model.traffic import Report
from probed.text import duration, quote
from probed.web.backend import Rejected

# Requests

BODY_MAX_BYTES = 1 << 20
BODY_TIMEOUT_S = 10.0
DEPTH_MAX = 32

_TOO_LARGE = f"the body is too large: at most {BODY_MAX_BYTES} bytes"
_TOO_DEEP = f"the JSON is nested too deeply: at most {DEPTH_MAX} levels"


async def read_json(request: web.Request) -> Json:
    """The body as JSON, whatever its Content-Type says, since `curl -d` calls JSON a form."""
    return parse_json(await read(request))


async def read(request: web.Request) -> bytes:
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise Rejected(415, "the body is compressed: send it without Content-Encoding")
    if (request.content_length or 0) > BODY_MAX_BYTES:
        raise Rejected(413, _TOO_LARGE)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            while chunk := await request.content.readany():
                body += chunk
                if len(body) > BODY_MAX_BYTES:
                    raise Rejected(413, _TOO_LARGE)
        return bytes(body)
    except TimeoutError:
        raise Rejected(408, f"the body did not arrive within {duration(BODY_TIMEOUT_S)}") from None
    except (web.RequestPayloadError, ConnectionError) as error:
        error.__traceback__ = None  # aiohttp keeps the error, which would keep this frame
        raise Rejected(400, "the body is cut short or badly framed") from None
    finally:
        body.clear()


def parse_json(body: bytes) -> Json:
    if not body.strip():
        return {}
    try:
        document = _decoder.decode(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Rejected(400, f"the body is not valid UTF-8, at byte {error.start}") from None
    except RecursionError:
        raise Rejected(400, _TOO_DEEP) from None
    except ValueError as error:
        raise Rejected(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise Rejected(400, "the body must be a JSON object")
    level: list[Any] = [document]
    for _ in range(DEPTH_MAX):
        values = (v for part in level for v in (part.values() if type(part) is dict else part))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return document
    raise Rejected(400, _TOO_DEEP)


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{quote(literal, 20)} is not a finite number")
    return number


_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def report(body: Json) -> Report:
    """An application's report. Unknown keys are ignored, so that newer clients still work."""
    strings = {key: body.get(key) for key in ("text", "error", "finish_reason", "model", "profile")}
    for key, value in strings.items():
        if value is not None and not isinstance(value, str):
            raise Rejected(400, f'"{key}" must be a string')
    arguments = [] if body.get("arguments") is None else body["arguments"]
    if not isinstance(arguments, list) or not all(isinstance(each, str) for each in arguments):
        raise Rejected(400, '"arguments" must be a list of strings, one for each tool call')
    if strings["text"] is None and not (strings["error"] or arguments):
        raise Rejected(400, 'a report needs "text" or "error"')
    if strings["profile"] not in (None, "prose", "code"):
        raise Rejected(400, '"profile" must be "prose" or "code"')
    params = body.get("params")
    if params is not None and not isinstance(params, dict):
        raise Rejected(400, '"params" must be an object')
    tokens = body.get("prompt_tokens")
    if tokens is not None and (type(tokens) is not int or tokens < 0):
        raise Rejected(400, '"prompt_tokens" must be a whole number')
    return Report(**strings, arguments=tuple(arguments), params=params or {}, prompt_tokens=tokens)


def proxy_message(body: Json) -> ProxyMessage:
    try:
        return decode_message(body)
    except ValueError:
        raise Rejected(400, "this is no message from `probed proxy` of this version") from None


def only_keys(body: Json, *keys: str) -> Json:
    """Reject any other key, so that a misspelt one does not silently mean the default."""
    if unknown := next((other for other in body if other not in keys), None):
        known = "the only key is" if len(keys) == 1 else "the keys are"
        raise Rejected(400, f"unknown key {quote(unknown)}; {known} {', '.join(map(quote, keys))}")
    return body


def flag(body: Json, key: str) -> bool:
    if not isinstance(value := body.get(key, False), bool):
        raise Rejected(400, f'"{key}" must be true or false')
    return value


def limit(value: str | None, *, default: int, most: int) -> int:
    if value is None:
        return default
    if not (len(value) < 10 and value.isdecimal() and 1 <= int(value) <= most):
        raise Rejected(400, f'"limit" must be a whole number from 1 to {most}')
    return int(value)


def seconds(key: str, value: object, *, default_s: float, max_s: float) -> float:
    if value is None:
        return default_s
    with suppress(ValueError):
        if isinstance(value, str | int | float) and 0 < (parsed := parse_duration(value)) <= max_s:
            return parsed
    bounds = f"above 0 and at most {duration(max_s)}"
    raise Rejected(400, f'"{key}" must be seconds or a duration such as "5m", {bounds}')


# Responses

JSON = "application/json"
SLICE_S = 0.002  # of rendering, before the event loop gets a turn
WRITE_BYTES = 1 << 16
ALWAYS_FRESH_TARGETS = 100
REUSE_FACTOR = 10  # so however hard a route is polled, it takes about a tenth of a core
REUSE_MAX_S = 5.0

# ASCII only, which also makes a lone surrogate safe to send.
_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def encode(document: object) -> bytes:
    return _encoder.encode(document).encode()


def json_response(document: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(document) + b"\n", status=status, content_type=JSON)


async def render_in_slices(pieces: Iterable[bytes]) -> list[bytes]:
    """Run a renderer to its end in short slices. Returns blocks of a size fit to write."""
    blocks, block = [], bytearray()
    pause_at = time.monotonic() + SLICE_S
    for piece in pieces:
        block += piece
        if len(block) >= WRITE_BYTES:
            blocks.append(bytes(block))
            block.clear()
        if time.monotonic() >= pause_at:
            await asyncio.sleep(0)
            pause_at = time.monotonic() + SLICE_S
    return [*blocks, bytes(block)]


async def send(request: web.Request, blocks: Sequence[bytes], kind: str) -> web.StreamResponse:
    """Write block by block, so that a slow reader costs one block's buffer, not a full copy."""
    response = web.StreamResponse(headers={"Content-Type": kind})
    response.content_length = sum(map(len, blocks))
    await response.prepare(request)
    if request.method != "HEAD":
        for block in blocks:
            await response.write(block)
    return response


class CachedView:
    """One rendering of the snapshot. With many targets it is costly, and is reused briefly."""

    def __init__(
        self,
        snapshot: Callable[[], Awaitable[Snapshot]],
        render: Callable[[Snapshot], Iterable[bytes]],
    ) -> None:
        self._snapshot = snapshot
        self._render = render
        self._lock = asyncio.Lock()
        self._blocks: list[bytes] = []
        self._fresh_until = 0.0
        self._changes = 0

    async def blocks(self) -> list[bytes]:
        async with self._lock:
            if time.monotonic() >= self._fresh_until:
                self._blocks = []
                changes, cpu_s = self._changes, time.thread_time()
                snapshot = await self._snapshot()
                self._blocks = await render_in_slices(self._render(snapshot))
                if len(snapshot.targets) > ALWAYS_FRESH_TARGETS and changes == self._changes:
                    cost_s = time.thread_time() - cpu_s
                    self._fresh_until = time.monotonic() + min(cost_s * REUSE_FACTOR, REUSE_MAX_S)
            return self._blocks

    def expire(self) -> None:
        self._changes += 1
        self._fresh_until = 0.0
