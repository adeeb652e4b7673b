"""Adds up what a target's proxies have counted, so that each request counts exactly once.

A proxy sends its totals since its own start, and only their rise is new. So an update may be lost
or repeated. The totals last seen are stored, so the next daemon goes on from them.
"""

from dataclasses import asdict, astuple

from probed.activity.proxied import STALE_S
from probed.activity.proxy_protocol import TrafficUpdate
from probed.activity.rescues import PROXIES_MAX
from probed.model.traffic import Cost
from probed.store import Store

_KIND = "cost"  # of document in the store


class CostLog:
    def __init__(self, target: str, store: Store) -> None:
        self.total = Cost()  # since this daemon started
        self._target, self._store = target, store
        stored = store.get(_KIND, target) or {}
        self._untaken = Cost(**stored.get("untaken", {}))
        # By proxy, the longest unheard first.
        self._totals = {proxy: Cost(**total) for proxy, total in stored.get("totals", ())}
        self._open: dict[str, tuple[int, float]] = {}  # by proxy, with the time of its update
        self._unharmed: dict[str, int] = {}  # by proxy
        self._unharmed_untaken = 0
        self._unsaved = False

    def receive(self, update: TrafficUpdate, now: float) -> None:
        self._open = {**self._live(now), update.instance: (update.open_requests, now)}
        before = self._totals.pop(update.instance, Cost())
        rise = _rise(before, update.cost)
        self._totals[update.instance] = before + rise
        unharmed = self._unharmed.get(update.instance, 0)
        self._unharmed[update.instance] = max(update.unharmed, unharmed)
        self._unharmed_untaken += max(update.unharmed - unharmed, 0)
        if len(self._totals) > PROXIES_MAX:
            oldest = next(iter(self._totals))
            for table in (self._totals, self._open, self._unharmed):
                table.pop(oldest, None)
        if rise != Cost():
            self.total += rise
            self._untaken += rise
            self._unsaved = True

    def take(self, now: float) -> Cost | None:
        cost, self._untaken = self._untaken, Cost()
        if cost == Cost():
            return cost if self._live(now) else None
        self._unsaved = True
        self.save()
        return cost

    def take_unharmed(self) -> int:
        """Requests that have ended well since the last call. The first covers each proxy's life."""
        unharmed, self._unharmed_untaken = self._unharmed_untaken, 0
        return unharmed

    def open_requests(self, now: float) -> int:
        return sum(count for count, _ in self._live(now).values())

    def save(self) -> None:
        """Not done for each update, which would write to the disk every second."""
        if self._unsaved:
            self._unsaved = False
            totals = [[proxy, asdict(total)] for proxy, total in self._totals.items()]
            state = {"totals": totals, "untaken": asdict(self._untaken)}
            self._store.put(_KIND, self._target, state)

    def _live(self, now: float) -> dict[str, tuple[int, float]]:
        return {proxy: each for proxy, each in self._open.items() if now - each[1] < STALE_S}


def _rise(before: Cost, after: Cost) -> Cost:
    """Never below zero, since an update that timed out can arrive after a later one."""
    pairs = zip(asdict(before).items(), astuple(after), strict=True)
    return Cost(**{name: max(new - old, 0) for (name, old), new in pairs})
