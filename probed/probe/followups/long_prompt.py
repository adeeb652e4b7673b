"""The size and pace of the long prompt that probed sends unless `recall_tokens` is set.

It starts small, and doubles only while the server answers quickly, so it costs a slow one little.
"""

import asyncio
import math

from probed.probe.followups.options import NoEvidence, Send
from probed.servers.base import Ask, ProbeReply
from probed.text import duration

FIRST_TOKENS, MOST_TOKENS = 256, 2048
UNKNOWN_CONTEXT_TOKENS = 2048  # assumed where the server does not say
AFTER_START_S = 300.0
QUICK_S = 4.0  # a reply within this lets the size double
LIMIT_S = 15.0  # the next greeting waits for it, so it is cut off here


class LongPrompt:
    def __init__(self, every_s: float) -> None:
        self._every_s, self._room = every_s, math.inf
        self.new_run()

    def new_run(self) -> None:
        self._size, self._most = FIRST_TOKENS, MOST_TOKENS
        self._due: float | None = None

    def due_size(self, room: float, now: float) -> int | None:
        """The size to send now, if any. `room`: it must be no larger."""
        if self._due is None:
            self._due = now + AFTER_START_S
        self._room = room
        while self._size > max(room, FIRST_TOKENS):
            self._size //= 2
        return self._size if now >= self._due and self._size <= room else None

    def passed(self, took_s: float, now: float, *, often_enough: bool) -> None:
        grows = took_s <= QUICK_S and 2 * self._size <= min(self._most, self._room)
        self._size *= 1 + grows
        self._due = now + self._every_s if often_enough and not grows else -math.inf

    def too_much(self) -> None:
        """The server did not cope with this size."""
        self._size = self._most = max(self._size // 2, FIRST_TOKENS)


async def send_briefly(send: Send, ask: Ask) -> ProbeReply:
    """Raises NoEvidence after LIMIT_S."""
    try:
        async with asyncio.timeout(LIMIT_S):
            return await send(ask)
    except TimeoutError:
        raise NoEvidence(f"no reply in {duration(LIMIT_S)}") from None
