"""How soon the proxy's requests for a probe are granted."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from probed.recovery.planning import HURRY_GAP_S

RECHECK_BURST = 3  # so that a fault just after a false alarm is still checked at once


@dataclass(frozen=True, slots=True)
class RecheckBatch:
    """The rechecks that one round answers."""

    instance: str = ""
    models: frozenset[str] = frozenset()
    up_to: int = 0


class Rechecks:
    """The proxy's requests for a probe, each after a suspicious reply. The proxy numbers them.

    Only a probe that begins after the request answers it.
    """

    def __init__(self) -> None:
        self.checked = 0  # the highest number that has been answered
        self._instance = ""  # of the proxy; a new one numbers them from the start
        self._open: Mapping[str, int] = {}  # the latest number, by model
        self._taken = 0  # the highest that a round has begun to answer
        self._allowed = False  # the rate limit lets the next round answer them
        self._refilled_at = -inf  # when the whole burst is available again

    @property
    def deferred(self) -> bool:
        """Whether one is waiting for the rate limit."""
        return bool(self._untaken()) and not self._allowed

    def receive(self, instance: str, open: Mapping[str, int], now: float) -> bool:
        """Returns whether a round should begin now."""
        if instance != self._instance:
            self._instance, self.checked, self._taken = instance, 0, 0
        self._open = open
        if not self.deferred or self._refilled_at - now > (RECHECK_BURST - 1) * HURRY_GAP_S:
            return False
        self._allowed, self._refilled_at = True, max(self._refilled_at, now) + HURRY_GAP_S
        return True

    def take(self, *, probing_anyway: bool) -> RecheckBatch:
        """Call at the start of a round."""
        untaken = self._untaken() if self._allowed or probing_anyway else {}
        self._allowed = False
        self._taken = max(untaken.values(), default=self._taken)
        return RecheckBatch(self._instance, frozenset(untaken), self._taken)

    def end(self, batch: RecheckBatch, *, answered: bool) -> None:
        """Call at its end. If its probe got no answer, the batch is left for the next round."""
        if batch.instance == self._instance:
            self.checked = self._taken = batch.up_to if answered else self.checked
            self._allowed |= bool(batch.models) and not answered

    def _untaken(self) -> dict[str, int]:
        return {model: number for model, number in self._open.items() if number > self._taken}
