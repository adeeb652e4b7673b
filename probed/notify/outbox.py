"""One receiver's alerts, delivered in order, retried, and kept across restarts.

An alert that the receiver keeps rejecting stays queued, but is skipped so that later ones go out.
A new or changed receiver is owed the open alerts, and gets each as soon as it is not muted.
"""

import asyncio
import contextlib
import heapq
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import groupby

from probed.config import Receiver
from probed.notify.alert import EVENTS, UNREADABLE, Alert, Kind
from probed.notify.channels import Channel, Undelivered
from probed.notify.identity import fingerprint, receiver_id
from probed.store import Store

log = logging.getLogger(__name__)

STORED_AS = "outbox"
KNOWN_AS = "receivers"  # each one's fingerprint, and the open alerts that it is owed
ALERTS_MAX = 2000
RETRY_FIRST_S = 1.0
RETRY_MAX_S = 60.0
RETRY_AFTER_MAX_S = 600.0
GIVE_UP_AFTER_S = 86400.0
REFUSED_GIVE_UP_AFTER_S = 3600.0  # also for apprise, which does not say whether it was refused
# Retries before an alert is skipped: 7 s for a refusal, and about a minute for a 5xx.
REFUSED_RETRIES = 3
ERROR_RETRIES = 6
SKIPPED_MAX = 20  # if more alerts than this fail in one pass, the receiver is at fault

_LISTED = "/listed"  # the key that says that KNOWN_AS names every receiver, even if there is none


class Outbox:
    def __init__(
        self,
        channel: Channel,
        store: Store,
        *,
        firing: Callable[[], Iterable[Alert]],
        unmuted: Callable[[], Iterable[Alert]],
        alive: Callable[[], bool],
    ) -> None:
        """`firing` gives the open alerts, and `unmuted` those of them that may be sent now."""
        self.channel = channel
        self.name: str = channel.receiver.type  # for messages
        self.problem: str | None = None
        self._store = store
        self._firing = firing
        self._unmuted = unmuted
        self._alive = alive
        self._id = receiver_id(channel.receiver)
        self._prefix = f"{self._id}/"
        self._queue = sorted(store.keys(STORED_AS, self._prefix))  # only keys are kept in memory
        self._count = int(self._queue[-1].removeprefix(self._prefix)) if self._queue else 0
        self._retries = 0  # since the queue was last empty
        self._wake = asyncio.Event()
        self._idle = asyncio.Event()
        known = store.get(KNOWN_AS, self._id)
        self.is_new = known is None and not self._queue
        self._fingerprint = ""
        self._owed: set[str] = set()  # the ids of open alerts that have yet to be queued
        if known:
            with contextlib.suppress(*UNREADABLE):
                self._fingerprint, self._owed = str(known["fingerprint"]), set(known["owed"])

    @property
    def waiting(self) -> bool:
        return bool(self._queue)

    def configure(self, receiver: Receiver, name: str) -> None:
        self.name = name
        self.channel.receiver = receiver
        self.wake()  # a secret may have changed, even if the config has not

    def wake(self) -> None:
        self._wake.set()

    def welcome(self, queues: Iterable[list[str]], *, owe_open_alerts: bool) -> None:
        """Start a new receiver off with the alerts under these keys of the store."""
        self.is_new = False
        self._merge(*(self._read_all(keys) for keys in queues))
        if owe_open_alerts:
            self._owe_open_alerts()
        self._save()

    def add(self, alert: Alert) -> None:
        """Queue an alert, if the receiver takes that kind."""
        receiver = self.channel.receiver
        wanted = receiver.degenerate_reports or alert.kind is not Kind.DEGENERATE_REPORT
        if not wanted or receiver.type == "heartbeat":
            return
        if len(self._queue) >= ALERTS_MAX:
            self._fail(f"over {ALERTS_MAX} alerts are waiting; dropping the oldest")
            oldest = self._read(self._queue[0])
            if oldest and self._is_open(oldest):
                self._owed.add(oldest.id)
                self._save()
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
                    await self._send_periodic()
                wait_s = repeat_at - time.monotonic()
                if self._queue:
                    wait_s = min(wait_s, self._back_off())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await self._wake.wait()
        finally:
            await self.channel.close()

    async def _drain(self) -> None:
        """Deliver, backing off after each failure, until only skipped alerts are left."""
        while error := await self._try_queue():
            await asyncio.sleep(max(self._back_off(), min(error.wait_s, RETRY_AFTER_MAX_S)))

    def _back_off(self) -> float:
        self._retries += 1
        return min(RETRY_FIRST_S * 2.0 ** min(self._retries - 1, 32), RETRY_MAX_S)

    async def _try_queue(self) -> Undelivered | None:
        """Try each alert once, oldest first. Returns the failure that holds up the rest."""
        skipped: dict[str, Alert] = {}
        while True:
            # Here no alert is in flight, and a secret that changed is seen before it is used.
            if self._catch_up():
                skipped.clear()
            if (key := next((key for key in self._queue if key not in skipped), None)) is None:
                return None
            if (alert := self._read(key)) is None:
                self._remove(key)
                continue
            error = await self._try(self.channel.send(alert))
            too_many = len(skipped) >= SKIPPED_MAX
            if error is None:
                self._remove(key)
                for old in [old for old, earlier in skipped.items() if alert.supersedes(earlier)]:
                    self._drop(old, skipped.pop(old))
            elif self._should_drop(alert, error, too_many):
                self._drop(key, alert)
            elif self._may_skip(error, too_many):
                skipped[key] = alert
            else:
                return error

    def _catch_up(self) -> bool:
        """Queue the open alerts that are owed. Returns whether that changed the queue's keys."""
        earlier = self._fingerprint
        self._fingerprint = fingerprint(self.channel.receiver, earlier)
        if earlier and self._fingerprint != earlier:
            self._owe_open_alerts()
        due: list[Alert] = []
        room = ALERTS_MAX // 2  # with many open alerts, they go in batches that cannot overflow
        if self._owed and len(self._queue) <= room:
            owed = (alert for alert in self._unmuted() if alert.id in self._owed)
            if due := sorted(owed, key=_began)[:room]:
                self._merge(due)
            self._owed -= {alert.id for alert in due}
            self._owed &= {alert.id for alert in self._firing()}
        self._save()
        return bool(due)

    def _owe_open_alerts(self) -> None:
        queued = {alert.id for alert in self._read_all(self._queue)}
        self._owed = {alert.id for alert in self._firing()} - queued

    def _merge(self, *more: Iterable[Alert]) -> None:
        """Put alerts into the queue by their times, each once."""
        old, self._queue, self._retries = self._queue, [], 0
        merged = heapq.merge(self._read_all(old), *more, key=_began)
        for alert in {alert.id: alert for alert in merged}.values():
            self.add(alert)
        for key in old:
            self._store.delete(STORED_AS, key)

    def _save(self) -> None:
        known = {"fingerprint": self._fingerprint, "owed": sorted(self._owed)}
        self._store.put(KNOWN_AS, self._id, known)

    def _may_skip(self, error: Undelivered, too_many: bool) -> bool:
        if error.refused:
            return self._retries >= REFUSED_RETRIES
        return error.answered and self._retries >= ERROR_RETRIES and not too_many

    def _should_drop(self, alert: Alert, error: Undelivered, too_many: bool) -> bool:
        short = error.refused or self.channel.receiver.type == "apprise"
        old = time.time() - alert.at > (REFUSED_GIVE_UP_AFTER_S if short else GIVE_UP_AFTER_S)
        if old or (error.refused and too_many):
            return error.final or not self._is_open(alert)
        return error.final

    def _is_open(self, alert: Alert) -> bool:
        return any(each.id == alert.id for each in self._firing())

    def _read_all(self, keys: Iterable[str]) -> list[Alert]:
        return list(filter(None, map(self._read, keys)))

    def _read(self, key: str) -> Alert | None:
        if (saved := self._store.get(STORED_AS, key)) is None:
            self._fail("the store is full of waiting alerts, and dropped one")
            return None
        try:
            return Alert.from_json(saved)
        except UNREADABLE:
            self._fail("a stored alert cannot be read, and is dropped")
            return None

    def _drop(self, key: str, alert: Alert) -> None:
        log.warning("%s: dropped an alert: %s", self.name, alert.title)
        self._remove(key)

    async def _send_periodic(self) -> None:
        """Ping a heartbeat, or resend open alerts to Alertmanager. No retry: the next is soon."""
        receiver = self.channel.receiver
        if receiver.type == "heartbeat" and self._alive():
            await self._try(self.channel.ping())
        elif receiver.type == "alertmanager" and (
            firing := [alert for alert in self._firing() if alert.kind not in EVENTS]
        ):
            await self._try(self.channel.post_to_alertmanager(firing))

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
        if not self._queue:
            self._retries = 0


def hand_over(store: Store, boxes: Mapping[str, Outbox]) -> None:
    """Welcome the new receivers among `boxes`, and forget those that are no longer there.

    What a removed receiver had waiting goes to those that came with the same change of config,
    since a corrected URL looks like one receiver removed and another added.
    """
    by_id = groupby(store.keys(STORED_AS), lambda key: key.partition("/")[0])
    left = [list(keys) for id, keys in by_id if id not in boxes]
    # Earlier releases listed no receivers, and had sent each open alert to all that they had.
    listed = store.get(KNOWN_AS, _LISTED) is not None
    new = [box for box in boxes.values() if box.is_new]
    for box in new:
        box.welcome(left, owe_open_alerts=listed)
    for keys in left:
        if not new:
            log.warning("dropped the alerts that waited for a removed receiver: %d", len(keys))
        for key in keys:
            store.delete(STORED_AS, key)
    for id in set(store.keys(KNOWN_AS)) - boxes.keys() - {_LISTED}:
        store.delete(KNOWN_AS, id)
    store.put(KNOWN_AS, _LISTED, {})


def _began(alert: Alert) -> float:
    return alert.at
