"""Sending answers, and making large ones without delaying a probe."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from aiohttp import web

from probed.model.status import Snapshot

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


def json_answer(document: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(document) + b"\n", status=status, content_type=JSON)


async def gather(pieces: Iterable[bytes]) -> list[bytes]:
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
    """Block by block, so that a slow reader costs one block's buffer and not a copy of all."""
    response = web.StreamResponse(headers={"Content-Type": kind})
    response.content_length = sum(map(len, blocks))
    await response.prepare(request)
    if request.method != "HEAD":
        for block in blocks:
            await response.write(block)
    return response


class Rendering:
    """One view of the snapshot, made by one caller at a time and, for many targets, shared."""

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
                self._blocks = await gather(self._render(snapshot))
                if len(snapshot.targets) > ALWAYS_FRESH_TARGETS and changes == self._changes:
                    cost_s = time.thread_time() - cpu_s
                    self._fresh_until = time.monotonic() + min(cost_s * REUSE_FACTOR, REUSE_MAX_S)
            return self._blocks

    def expire(self) -> None:
        self._changes += 1
        self._fresh_until = 0.0
