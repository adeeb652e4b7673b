"""The proxy's doubts about one target, each of which asks for a probe that begins after it."""

from collections.abc import Mapping
from dataclasses import dataclass

from probed.daemon.schedule import HURRY_GAP_S

BURST = 3  # so that a fault just after a false alarm is still checked at once


@dataclass(frozen=True, slots=True)
class DoubtBatch:
    """Those that one round answers."""

    instance: str = ""
    models: frozenset[str] = frozenset()
    up_to: int = 0


class Doubts:
    """Any user can raise one, so they bring probes no faster than one in HURRY_GAP_S."""

    def __init__(self) -> None:
        self.checked = 0
        self._instance = ""
        self._open: Mapping[str, int] = {}
        self._taken = 0  # by the round in flight
        self._allowed = False  # the next round is for them
        self._free_at = float("-inf")  # when the whole burst is available again

    @property
    def deferred(self) -> bool:
        return bool(self._untaken()) and not self._allowed

    def hear(self, instance: str, open: Mapping[str, int], now: float) -> bool:
        """Whether a round should be brought forward now."""
        if instance != self._instance:
            self._instance, self.checked, self._taken = instance, 0, 0
        self._open = open
        if not self.deferred or self._free_at - now > (BURST - 1) * HURRY_GAP_S:
            return False
        self._allowed, self._free_at = True, max(self._free_at, now) + HURRY_GAP_S
        return True

    def take(self, *, anyway: bool) -> DoubtBatch:
        """At the start of a round. `anyway`: it will probe, whatever the rate limit says."""
        untaken = self._untaken() if self._allowed or anyway else {}
        self._allowed = False
        self._taken = max(untaken.values(), default=self._taken)
        return DoubtBatch(self._instance, frozenset(untaken), self._taken)

    def end(self, batch: DoubtBatch, *, judged: bool) -> None:
        """A round whose probe got no answer leaves its doubts for the next."""
        if batch.instance == self._instance:
            self.checked = self._taken = batch.up_to if judged else self.checked
            self._allowed |= bool(batch.models) and not judged

    def _untaken(self) -> dict[str, int]:
        return {model: number for model, number in self._open.items() if number > self._taken}
