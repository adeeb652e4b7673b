"""Asks other probeds for their status, only while somebody looks, and with no credential."""

import asyncio
import ipaddress
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from urllib.parse import urlsplit

from probed.model.causes import Cause, Fault
from probed.peers.reading import read_box, trouble
from probed.peers.table import BoxRow, BoxState, BoxView, Level
from probed.reply.fields import mapping, parse_json
from probed.tasks import Tasks
from probed.transport import LocalError, Transport, look_up_apart

TIMEOUT_S = 5.0
ANSWER_MAX_BYTES = 2 << 20  # over a thousand targets
REUSE_S = 2.0
KEEP_S = 15.0  # an older answer is not shown, even while the next is awaited
QUICK_WAIT_S, FULL_WAIT_S = 0.5, 10.0
LARGE_BYTES = 32 << 10
REST_FACTOR = 3  # so large answers take at most a quarter of the event loop's time

_ASKING = BoxView((BoxRow(BoxState.ASKING, Level.UNKNOWN, "waiting for its answer"),))
_CHECK = "check that the box is up, that probed runs, and that its `listen` is not 127.0.0.1"


@dataclass(slots=True)
class _Asked:
    box: BoxView | None = _ASKING  # None: the address is this box's own
    at: float = -inf  # when that came, on the monotonic clock
    task: asyncio.Task[None] | None = None

    @property
    def recent(self) -> bool:
        return time.monotonic() - self.at <= KEEP_S

    @property
    def known_silent(self) -> bool:
        return self.recent and not (self.box and self.box.answered)


class Peers:
    def __init__(self) -> None:
        self._asked: dict[str, _Asked] = {}
        self._own_port = 0
        self._transport = Transport(own_threads=True)
        self._tasks = Tasks()
        self._reading_large = asyncio.Lock()
        self._rested_at = -inf

    def configure(self, urls: Iterable[str], own_port: int = 0) -> None:
        before, self._own_port = self._asked, own_port
        self._asked = {url: before.pop(url, _Asked()) for url in dict.fromkeys(urls)}
        for removed in before.values():
            if removed.task:
                removed.task.cancel()

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()
        await self._transport.close()

    async def boxes(self, *, wait: bool = True) -> list[BoxView]:
        """A box that was silent just now, or without `wait` any box, is awaited only briefly."""
        for url, asked in self._asked.items():
            idle = asked.task is None or asked.task.done()
            if idle and time.monotonic() - asked.at >= REUSE_S:
                asked.task = self._tasks.start(self._refresh(url, asked))
        awaited = [a.task for a in self._asked.values() if a.task and not a.known_silent]
        await self._tasks.wait(QUICK_WAIT_S)
        if wait and awaited:
            await asyncio.wait(awaited, timeout=FULL_WAIT_S - QUICK_WAIT_S)
        latest = ((url, each.box if each.recent else _ASKING) for url, each in self._asked.items())
        return [replace(box, url=url) for url, box in latest if box]

    async def read(self, body: bytes, probing: bool | None = None) -> BoxView:
        """A status as rows. Parsing blocks the event loop, so large ones take turns, with rests."""
        now = time.time()
        if len(body) <= LARGE_BYTES:
            return _parse(body, now, probing)
        async with self._reading_large:
            await asyncio.sleep(self._rested_at - time.monotonic())
            cpu_s = time.thread_time()
            box = _parse(body, now, probing)
            self._rested_at = time.monotonic() + REST_FACTOR * (time.thread_time() - cpu_s)
            return box

    async def _refresh(self, url: str, asked: _Asked) -> None:
        box: BoxView | None = await self._ask(url)
        if box and not box.answered:
            # When it fell silent is known only if somebody was looking then.
            if asked.recent and asked.box:
                since = time.time() if asked.box.answered else asked.box.rows[0].since
                box = replace(box, rows=(replace(box.rows[0], since=since),))
            if await _is_this_box(url, self._own_port):
                box = None
        asked.box, asked.at = box, time.monotonic()

    async def _ask(self, url: str) -> BoxView:
        try:
            response = await self._transport.fetch(
                "GET", f"{url}/status", timeout_s=TIMEOUT_S, max_bytes=ANSWER_MAX_BYTES
            )
            if response.status != 200:
                return trouble(BoxState.NO_ANSWER, _refusal(response.status))
            probing = None
            if b'"probing"' not in response.body:  # older releases say so only at /health
                health = await self._transport.fetch(
                    "GET", f"{url}/health", timeout_s=TIMEOUT_S, max_bytes=ANSWER_MAX_BYTES
                )
                probing = health.status != 503
        except Fault as fault:
            state = BoxState.UNREADABLE if fault.cause is Cause.BAD_BODY else BoxState.NO_ANSWER
            silent = fault.cause in (Cause.REFUSED, Cause.TIMEOUT)
            return trouble(state, f"{fault.detail}; {_CHECK}" if silent else fault.detail)
        except LocalError as error:
            return trouble(BoxState.NO_ANSWER, str(error))
        return await self.read(response.body, probing)


def _parse(body: bytes, now: float, probing: bool | None) -> BoxView:
    try:
        status = mapping(parse_json(body))
    except Fault as fault:
        return trouble(BoxState.UNREADABLE, f"{fault.detail}; check that this is probed's address")
    return read_box(status if probing is None else {"probing": probing} | status, now)


def _refusal(status: int) -> str:
    if 300 <= status < 400:
        fix = "probed follows no redirect, so give the address that it leads to"
    elif status in (401, 403):
        fix = "probed sends no login, so its /status must be open to this box"
    else:
        fix = "check that probed runs at this address"
    return f"the address answers HTTP {status}; {fix}"


async def _is_this_box(url: str, own_port: int) -> bool:
    """Whether a silent address is this box's own name.

    Debian resolves that to 127.0.1.1, where a probed that listens on one address cannot be reached.
    """
    parts, own = urlsplit(url), socket.gethostname().lower()
    name = parts.hostname or ""
    if parts.port != own_port or parts.path:
        return False
    if name in (own, own.partition(".")[0]):
        return True
    if name.startswith(f"{own}."):  # which may also be a namesake in another domain
        with suppress(OSError):
            found = await asyncio.wait_for(look_up_apart(name, own_port), TIMEOUT_S)
            return all(ipaddress.ip_address(each["host"]).is_loopback for each in found)
    return False
