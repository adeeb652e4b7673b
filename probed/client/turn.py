"""A lease on a user's request, during which probed holds back restarts."""

import threading
from concurrent.futures import Future
from typing import Self
from urllib.parse import quote

from probed.client.api import Request
from probed.client.link import REST_S, Link, in_thread

TTL_MAX_S = 3600.0
RENEWALS_PER_TTL = 3
# Nobody waits this long: it lets a turn's start and end still reach a slow probed.
BACKGROUND_TIMEOUT_S = 5.0


class Turn:
    """Use once, in `with` or `async with`. A thread renews the lease, whatever the caller does."""

    def __init__(self, link: Link, path: str, ttl_s: float) -> None:
        if not 0 < ttl_s <= TTL_MAX_S:
            raise ValueError(f"ttl must be above 0 and at most {TTL_MAX_S:g} seconds")
        self._link = link
        self._path = path
        self._ttl_s = ttl_s
        self._lease: str | None = None  # its URL path, while probed knows of it
        self._over = threading.Event()
        self._ended: Future[None] | None = None

    @property
    def held(self) -> bool:
        """Whether probed knows of this turn."""
        return self._lease is not None

    def __enter__(self) -> Self:
        begun = self._begin()
        try:
            self._link.wait(begun)
        except BaseException:  # interrupted, so no exit will follow
            self._over.set()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._link.wait(self._end())

    async def __aenter__(self) -> Self:
        begun = self._begin()
        try:
            await self._link.wait_async(begun)
        except BaseException:  # cancelled, so no exit will follow
            self._over.set()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._link.wait_async(self._end())

    def _begin(self) -> Future[None]:
        if self._ended:
            raise RuntimeError("a turn is used once; call turn() again")
        begun: Future[None] = Future()
        begun.set_running_or_notify_cancel()
        self._ended = in_thread(lambda: self._hold(begun))
        return begun

    def _end(self) -> Future[None]:
        assert self._ended
        self._over.set()
        return self._ended

    def _hold(self, begun: Future[None]) -> None:
        self._renew()
        begun.set_result(None)
        # Often enough to be back soon after a restart of probed, which forgets its turns.
        while not self._over.wait(min(self._ttl_s / RENEWALS_PER_TTL, REST_S)):
            self._renew()
        lease, self._lease = self._lease, None
        if lease:
            self._link.exchange(Request("DELETE", lease), BACKGROUND_TIMEOUT_S)

    def _renew(self) -> None:
        ttl, exchange = {"ttl": self._ttl_s}, self._link.exchange
        if self._lease and exchange(Request("PUT", self._lease, ttl), BACKGROUND_TIMEOUT_S):
            return
        answer = exchange(Request("POST", self._path, ttl), BACKGROUND_TIMEOUT_S) or {}
        id = answer.get("id")
        self._lease = f"{self._path}/{quote(str(id), safe='', errors='replace')}" if id else None
