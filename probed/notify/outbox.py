"""One receiver's alerts, delivered in order, retried, and kept across restarts."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from probed.config import Receiver
from probed.notify.alert import Alert
from probed.notify.channels import Channel
from probed.notify.errors import Undelivered
from probed.store import Store

log = logging.getLogger(__name__)

STORED_AS = "outbox"
ALERTS_MAX = 2000
RETRY_FIRST_S = 1.0
RETRY_MAX_S = 60.0
RETRY_AFTER_MAX_S = 600.0
PATIENCE_S = 86400.0
# apprise does not say whether a failure is final, so one bad alert must not block it for a day.
APPRISE_PATIENCE_S = 3600.0


def receiver_id(receiver: Receiver) -> str:
    """Names a destination in the store without revealing it."""
    destination = (receiver.type, receiver.url, receiver.url_env, receiver.url_file)
    token = (receiver.token_env, receiver.token_file)
    return hashlib.sha256(repr(destination + token).encode()).hexdigest()[:16]


class Outbox:
    def __init__(
        self,
        receiver: Receiver,
        store: Store,
        *,
        firing: Callable[[], Iterable[Alert]],
        alive: Callable[[], bool],
    ) -> None:
        self.channel = Channel(receiver)
        self.name: str = receiver.type  # for people
        self.problem: str | None = None
        self._store = store
        self._firing = firing
        self._alive = alive
        self._prefix = f"{receiver_id(receiver)}/"
        self._queue = sorted(store.keys(STORED_AS, self._prefix))  # the alerts stay in the store
        self._count = int(self._queue[-1].removeprefix(self._prefix)) if self._queue else 0
        self._wake = asyncio.Event()
        self._idle = asyncio.Event()

    def configure(self, receiver: Receiver, name: str) -> None:
        self.name = name
        if receiver != self.channel.receiver:
            self.channel.receiver = receiver
            self._wake.set()

    def add(self, alert: Alert) -> None:
        if len(self._queue) >= ALERTS_MAX:
            self._fail(f"over {ALERTS_MAX} alerts are waiting; dropping the oldest")
            self._remove(self._queue[0])
        self._count += 1
        key = f"{self._prefix}{self._count:012d}"
        self._store.put(STORED_AS, key, alert.to_json())
        self._queue.append(key)
        self._idle.clear()
        self._wake.set()

    async def settled(self) -> None:
        """Wait until all is delivered, unless the receiver is known to be failing."""
        if self._queue and not self.problem:
            await self._idle.wait()

    async def run(self) -> None:
        repeat_at = 0.0
        try:
            while True:
                self._wake.clear()
                await self._drain()
                self._idle.set()
                interval = self.channel.receiver.interval
                repeat_at = min(repeat_at, time.monotonic() + interval)  # a reload may shorten it
                if time.monotonic() >= repeat_at:
                    repeat_at = time.monotonic() + interval
                    await self._repeat()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(repeat_at - time.monotonic()):
                        await self._wake.wait()
        finally:
            await self.channel.close()

    async def _drain(self) -> None:
        delay = RETRY_FIRST_S
        while self._queue:
            key = self._queue[0]
            error = await self._try(self._deliver(key))
            if error is None or error.final:
                self._remove(key)
                delay = RETRY_FIRST_S
            else:
                await asyncio.sleep(max(delay, min(error.wait_s, RETRY_AFTER_MAX_S)))
                delay = min(2 * delay, RETRY_MAX_S)

    async def _deliver(self, key: str) -> None:
        if (saved := self._store.get(STORED_AS, key)) is None:
            raise Undelivered("the store is full of waiting alerts, and dropped one", final=True)
        alert = Alert.from_json(saved)
        patience = APPRISE_PATIENCE_S if self.channel.receiver.type == "apprise" else PATIENCE_S
        try:
            await self.channel.send(alert)
        except Undelivered as error:
            if error.final or time.time() - alert.at > patience:
                log.warning("%s: dropped an alert: %s", self.name, alert.title)
                error.final = True
            raise

    async def _repeat(self) -> None:
        """What a receiver must keep hearing. A miss is not retried, since the next is due soon."""
        receiver = self.channel.receiver
        if receiver.type == "heartbeat" and self._alive():
            await self._try(self.channel.ping())
        elif receiver.type == "alertmanager" and (firing := list(self._firing())):
            await self._try(self.channel.assert_firing(firing))

    async def _try(self, delivery: Awaitable[None]) -> Undelivered | None:
        try:
            await delivery
        except Undelivered as error:
            self._fail(str(error))
            return error
        except Exception:
            log.exception("%s: a bug in probed lost an alert", self.name)
            return Undelivered("a bug in probed", final=True)
        if self.problem:
            log.info("%s: delivering again", self.name)
        self.problem = None
        return None

    def _fail(self, reason: str) -> None:
        problem = f"{self.name}: cannot deliver: {reason}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem

    def _remove(self, key: str) -> None:
        if key in self._queue:  # an overflow may have taken it while it was being sent
            self._queue.remove(key)
            self._store.delete(STORED_AS, key)
