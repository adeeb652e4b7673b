"""How often the proxy's requests for a probe are granted.

Any user can cause a suspect reply, and each probe takes time from all users. So rechecks have a
rate limit, and a suspicion that probes keep refuting is muted for longer and longer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from probed.activity.proxy_protocol import ModelTraffic
from probed.model.traffic import Suspicion
from probed.recovery.planning import HURRY_GAP_S

RECHECK_BURST = 3  # so that a fault just after a false alarm is still checked at once
EVICTION_FACTOR = 6  # mutes last this much longer where a probe evicts a user's cached prompt
FORGET_S = 600.0  # after a mute has ended with no new false alarm, the count starts again
DOUBLINGS_MAX = 16


class Backoff(NamedTuple):
    free: int  # false alarms before the first mute
    first_s: float  # each further one doubles it
    longest_s: float


BACKOFFS = {
    Suspicion.ODD: Backoff(0, 15, 600),
    Suspicion.FAILED: Backoff(0, 30, 300),
    Suspicion.CERTAIN: Backoff(2, 10, 30),
}


def mute_s(suspicion: Suspicion, false_alarms: int, *, evicts_cache: bool) -> float:
    """For how long a suspicion brings no probe, after this many were refuted in a row."""
    backoff = BACKOFFS.get(suspicion)
    if backoff is None or false_alarms <= backoff.free:
        return 0
    doublings = min(false_alarms - backoff.free - 1, DOUBLINGS_MAX)
    seconds: float = min(backoff.first_s * 2**doublings, backoff.longest_s)
    return seconds * (EVICTION_FACTOR if evicts_cache and suspicion < Suspicion.CERTAIN else 1)


@dataclass(frozen=True, slots=True)
class RecheckBatch:
    """The rechecks that one round answers."""

    instance: str = ""
    models: frozenset[str] = frozenset()
    up_to: int = 0
    suspicion: Suspicion | None = None  # the gravest


class Rechecks:
    """The proxy's requests for a probe, each after a suspicious reply. The proxy numbers them.

    Only a probe that begins after the request answers it.
    """

    def __init__(self) -> None:
        self.checked = 0  # the highest number that has been answered
        self.evicts_cache = False  # a probe of this server does
        self._instance = ""  # of the proxy; a new one numbers them from the start
        self._open: Mapping[str, ModelTraffic] = {}
        self._taken = 0  # the highest that a round has begun to answer
        self._allowed = False  # the rate limit lets the next round answer them
        self._refilled_at = -inf  # when the whole burst is available again
        self._false_alarms: dict[Suspicion, tuple[int, float]] = {}  # how many, and the mute's end
        self._heard_at = -inf  # from the proxy, which is at most a second ago

    @property
    def deferred(self) -> bool:
        """Whether one is waiting for the rate limit."""
        return bool(self._untaken()) and not self._allowed

    def muted(self, now: float) -> tuple[Suspicion, ...]:
        """The suspicions for which the proxy is not to ask for a probe now."""
        return tuple(each for each, (_, until) in self._false_alarms.items() if now < until)

    def receive(self, instance: str, models: Mapping[str, ModelTraffic], now: float) -> bool:
        """Returns whether a round should begin now."""
        if instance != self._instance:
            self._instance, self.checked, self._taken = instance, 0, 0
        self._open, self._heard_at = models, now
        if not self.deferred or self._refilled_at - now > (RECHECK_BURST - 1) * HURRY_GAP_S:
            return False
        self._allowed, self._refilled_at = True, max(self._refilled_at, now) + HURRY_GAP_S
        return True

    def take(self, *, probing_anyway: bool) -> RecheckBatch:
        """Call at the start of a round."""
        untaken = self._untaken() if self._allowed or probing_anyway else {}
        self._allowed = False
        self._taken = max((each.recheck for each in untaken.values()), default=self._taken)
        suspicion = max((each.suspicion for each in untaken.values()), default=None)
        return RecheckBatch(self._instance, frozenset(untaken), self._taken, suspicion)

    def end(self, batch: RecheckBatch, *, answered: bool, passed: bool) -> None:
        """Call at its end. If its probe got no answer, the batch is left for the next round."""
        if batch.instance == self._instance:
            self.checked = self._taken = batch.up_to if answered else self.checked
            self._allowed |= bool(batch.models) and not answered
        if answered and not passed:
            self._false_alarms.clear()
        elif answered and batch.suspicion and batch.suspicion in BACKOFFS:
            # The milder ones too, since a stream is odd before it fails.
            for suspicion in (each for each in BACKOFFS if each <= batch.suspicion):
                self._refuted(suspicion, self._heard_at)

    def _refuted(self, suspicion: Suspicion, now: float) -> None:
        count, until = self._false_alarms.get(suspicion, (0, -inf))
        count = count + 1 if now < until + FORGET_S else 1
        until = now + mute_s(suspicion, count, evicts_cache=self.evicts_cache)
        self._false_alarms[suspicion] = count, until

    def _untaken(self) -> dict[str, ModelTraffic]:
        return {model: each for model, each in self._open.items() if each.recheck > self._taken}
