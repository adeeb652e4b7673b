"""What the proxies of one target have saved: requests that the spare took, and cut streams."""

from probed.activity.handover import DRAINING_MAX
from probed.activity.proxy_protocol import TrafficUpdate
from probed.model.status import SpareState

PROXIES_MAX = DRAINING_MAX + 1


class Rescues:
    """Each proxy counts from its own start, so this adds up what each has risen by."""

    def __init__(self) -> None:
        self.spared = self.continued = 0
        self.problem = ""  # with the spare's latest request
        self._standing_in = False
        self._totals: dict[str, tuple[int, int]] = {}  # by proxy, the longest unheard first

    def receive(self, update: TrafficUpdate) -> None:
        known = update.instance in self._totals
        spared, continued = self._totals.pop(update.instance, (0, 0))
        more_spared = max(update.spared - spared, 0)
        more_continued = max(update.continued - continued, 0)
        self._totals[update.instance] = spared + more_spared, continued + more_continued
        if len(self._totals) > PROXIES_MAX:
            del self._totals[next(iter(self._totals))]
        self.spared += more_spared
        self.continued += more_continued
        self._standing_in |= known and more_spared > 0  # a first total may be from long ago
        if not update.draining:
            self.problem = update.spare_problem

    def server_is_sound(self) -> None:
        self._standing_in = False

    @property
    def spare(self) -> SpareState:
        if self.problem:
            return SpareState.FAILED
        return SpareState.STANDING_IN if self._standing_in else SpareState.IDLE
