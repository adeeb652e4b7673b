"""A server that the proxy sends requests to: a target's own, or its spare."""

import asyncio
import ssl
from dataclasses import dataclass, field, replace
from typing import Self

from probed.activity.proxy_protocol import AdmissionUpdate
from probed.config import Target
from probed.config.values import url_address
from probed.proxy import heads
from probed.proxy.guard import Guard
from probed.proxy.peer import Peer
from probed.proxy.tcp import ProxyNetwork
from probed.reply.continuation import Way
from probed.transport import tls_context

CONNECT_S = 10.0
SPARE_CONNECT_S = 2.0  # the server may be back sooner than a dead spare would time out


@dataclass(slots=True)
class Upstream:
    guard: Guard
    network: ProxyNetwork
    tls: ssl.SSLContext | None = None
    spare: "Upstream | None" = None
    stands_in_for: Guard | None = None  # set on a spare
    # By the hash of a check: the way of continuing that passed it, if any, and until when.
    checked: dict[int, tuple[Way | None, float]] = field(default_factory=dict)
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)

    @classmethod
    def of(cls, target: Target, guard: Guard, network: ProxyNetwork) -> Self:
        """Raises Fault if the target's `ca_file` cannot be used."""
        own = cls(guard, network, _tls(target.url, target))
        if target.fallback:
            # No daemon hears of this guard, so the spare's traffic says nothing of the server.
            unheard = Guard(replace(target, url=target.fallback), lambda _: None)
            unheard.update = AdmissionUpdate(shield=True)
            own.spare = cls(unheard, network, _tls(target.fallback, target), stands_in_for=guard)
        return own

    async def connect(self) -> Peer:
        """A connection for each request: none is ever stale, or shared. Raises OSError."""
        async with asyncio.timeout(SPARE_CONNECT_S if self.stands_in_for else CONNECT_S):
            return await self.network.connect(url_address(self.guard.target.url), self.tls)

    def addressed(self, head: bytes) -> bytes:
        """A request's head, as this server is to get it."""
        return heads.for_spare(head, self.guard.target.url) if self.stands_in_for else head


def _tls(url: str, target: Target) -> ssl.SSLContext | None:
    return tls_context(target.ca_file) if url.startswith("https:") else None
