"""What the daemon stores because a later probed could not find it out again.

That is operators' pauses, what is known of a unit's run, and which server a URL belongs to.
"""

import time
from collections.abc import Iterable, Mapping

from probed.config import Target
from probed.model.units import PortFacts
from probed.recovery.state import Unit
from probed.store import Store
from probed.text import digest

# Kinds of document in the store.
_PAUSE, _PAUSED_SERVER = "pause", "paused_server"
_STOP, _PASSED = "stop", "passed"
_ANSWERED, _FOREIGN_PORT = "answered", "foreign_port"


# Pauses.


def paused_until(store: Store, name: str) -> float | None:
    return store.get_moment(_PAUSE, name)


def pause_mutes(store: Store, name: str) -> bool:
    """Whether the target's pause, while it lasts, holds back alerts too."""
    return bool((store.get(_PAUSED_SERVER, name) or {}).get("mute"))


def pause(store: Store, target: Target, until: float, *, mute: bool) -> None:
    store.put_moment(_PAUSE, target.name, until)
    _describe_pause(store, target, mute)


def resume(store: Store, name: str) -> None:
    store.delete(_PAUSE, name)
    store.delete(_PAUSED_SERVER, name)


def follow_renames(store: Store, targets: Mapping[str, Target]) -> None:
    """Pass a pause whose target is gone to the targets with the same URL, unit or command."""
    for name in store.keys(_PAUSE):
        until, mute = paused_until(store, name) or 0, pause_mutes(store, name)
        if name in targets:
            _describe_pause(store, targets[name], mute)  # its URL or unit may have changed
        elif until > time.monotonic():
            marks = set((store.get(_PAUSED_SERVER, name) or {}).get("marks", ()))
            for heir in (t for t in targets.values() if not marks.isdisjoint(_marks(t))):
                pause(store, heir, max(until, paused_until(store, heir.name) or until), mute=mute)
                resume(store, name)


def _describe_pause(store: Store, target: Target, mute: bool) -> None:
    store.put(_PAUSED_SERVER, target.name, {"marks": _marks(target), "mute": mute})


def _marks(target: Target) -> list[str]:
    """What identifies a target's server. They are hashed: a URL or command may hold a secret."""
    unit = None if target.unit == "auto" else target.unit
    marks = (target.url, unit, target.container, target.restart_command)
    return [digest(mark) for mark in marks if mark]


# Runs.


def stopped_run(store: Store, unit_key: str) -> str:
    return str((store.get(_STOP, unit_key) or {}).get("invocation", ""))


def passed_run(store: Store, unit_key: str, target: str) -> str | None:
    """The run in which the target last gave a good reply; "" where runs have no lasting id."""
    return (store.get(_PASSED, f"{unit_key}/{target}") or {}).get("invocation")


def save_runs(store: Store, before: Unit, after: Unit, targets: Iterable[str]) -> None:
    """Store what a step has changed about the unit's run, as these targets see it."""
    if after.stopped_run != before.stopped_run:
        store.put(_STOP, after.key, {"invocation": after.stopped_run})
    for name in targets:
        if name in before.members and _passed_run(before, name) != _passed_run(after, name):
            store.put(_PASSED, f"{after.key}/{name}", {"invocation": _passed_run(after, name)})


def _passed_run(unit: Unit, target: str) -> str | None:
    return unit.status.invocation if unit.members[target].run.passed else None


class ServerIdentity:
    """Whether a target's URL has answered as a model server, and who holds its port.

    Both are stored, because a dead server neither answers nor holds a port.
    """

    def __init__(self, target: Target, store: Store) -> None:
        self._store, self._name = store, target.name
        self._url = digest(target.url)  # it may hold a login
        self._pair = {"url": self._url, "unit": str(target.unit)}
        self.answered = store.get(_ANSWERED, self._url) is not None
        self.port = PortFacts()
        stored = store.get(_FOREIGN_PORT, target.name)
        if stored and self._pair.items() <= stored.items():
            self.port = PortFacts(holder=stored["holder"], foreign=True)

    def note_answer(self) -> None:
        if not self.answered:
            self.answered = True
            self._store.put(_ANSWERED, self._url, {})

    def note_port(self, port: PortFacts) -> None:
        self.port = port
        if port.foreign:
            self._store.put(_FOREIGN_PORT, self._name, self._pair | {"holder": port.holder})
        else:
            self._store.delete(_FOREIGN_PORT, self._name)
