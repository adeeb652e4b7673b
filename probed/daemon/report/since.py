"""Since when each target has been in its state."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from math import inf

from probed.model.status import State, TargetStatus
from probed.store import Store

SAVE_EVERY_S = 300.0
AWAY_MAX_S = 900.0  # after a longer time without probed, what it last saw says nothing

_DOCUMENT = "since"
# The states of one outage. Were each to count anew, hours of failed restarts would read as seconds.
_FAILING = frozenset({State.SUSPECT, State.UNHEALTHY, State.RESTARTING, State.GAVE_UP})
# These outlast a restart of probed. That a server stayed well meanwhile, nobody saw.
_KEPT = frozenset({State.UNHEALTHY, State.STOPPED, State.MISCONFIGURED})
# A state, and another that interrupts it without ending it.
_INTERLUDES = {
    (State.HEALTHY, State.BUSY),
    (State.UNHEALTHY, State.STARTING),
    (State.MISCONFIGURED, State.STARTING),
}


@dataclass(slots=True)
class _Stretch:
    state: State
    began: float  # on the monotonic clock, as is `saved_at`
    interlude_began: float | None = None
    saved_at: float = -inf


class Since:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._stretches: dict[str, _Stretch] = {}

    def note(self, status: TargetStatus) -> float:
        """Take in a target's status. Returns when its state began, on the wall clock."""
        name, now = status.name, time.monotonic()
        state = State.UNHEALTHY if status.state in _FAILING else status.state
        stretch = self._stretches.get(name) or self._stored(name)
        if stretch and (stretch.state, state) in _INTERLUDES:
            began = stretch.interlude_began = stretch.interlude_began or now
        else:
            if stretch is None or stretch.state != state:
                if stretch and stretch.state in _KEPT:
                    self._store.delete(_DOCUMENT, name)
                stretch = _Stretch(state, now)
            began, stretch.interlude_began = stretch.began, None
        self._stretches[name] = stretch
        if stretch.state in _KEPT and now - stretch.saved_at >= SAVE_EVERY_S:
            stretch.saved_at = now
            saved = {"state": stretch.state, "lasted_s": now - stretch.began, "seen": time.time()}
            self._store.put(_DOCUMENT, name, saved)
        return round(time.time() - now + began, 2)

    def keep_only(self, names: Collection[str]) -> None:
        for name in self._stretches.keys() - set(names):
            del self._stretches[name]
        for name in set(self._store.keys(_DOCUMENT)) - set(names):
            self._store.delete(_DOCUMENT, name)

    def _stored(self, name: str) -> _Stretch | None:
        saved = self._store.get(_DOCUMENT, name)
        if not saved or not 0 <= (away_s := time.time() - saved["seen"]) <= AWAY_MAX_S:
            return None
        return _Stretch(State(saved["state"]), time.monotonic() - away_s - saved["lasted_s"])
