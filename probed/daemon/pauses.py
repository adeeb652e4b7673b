"""Operators' pauses, which outlive probed and follow a target that is renamed."""

import time
from collections.abc import Mapping

from probed.config import Target
from probed.store import Store
from probed.text import digest

_UNTIL, _SERVER = "pause", "paused_server"


def paused_until(store: Store, name: str) -> float | None:
    return store.get_moment(_UNTIL, name)


def mutes(store: Store, name: str) -> bool:
    """Whether the target's pause, while it lasts, holds back alerts too."""
    return bool((store.get(_SERVER, name) or {}).get("mute"))


def pause(store: Store, target: Target, until: float, *, mute: bool) -> None:
    store.put_moment(_UNTIL, target.name, until)
    _describe(store, target, mute)


def resume(store: Store, name: str) -> None:
    store.delete(_UNTIL, name)
    store.delete(_SERVER, name)


def follow_renames(store: Store, targets: Mapping[str, Target]) -> None:
    """A pause whose target is gone passes to those with the same URL, unit or command."""
    for name in store.keys(_UNTIL):
        until, mute = paused_until(store, name) or 0, mutes(store, name)
        if name in targets:
            _describe(store, targets[name], mute)  # its marks may have changed
        elif until > time.monotonic():
            marks = set((store.get(_SERVER, name) or {}).get("marks", ()))
            for heir in (t for t in targets.values() if not marks.isdisjoint(_marks(t))):
                pause(store, heir, max(until, paused_until(store, heir.name) or until), mute=mute)
                resume(store, name)


def _describe(store: Store, target: Target, mute: bool) -> None:
    store.put(_SERVER, target.name, {"marks": _marks(target), "mute": mute})


def _marks(target: Target) -> list[str]:
    """Hashes, since a URL or a command may hold a secret."""
    unit = None if target.unit == "auto" else target.unit
    marks = (target.url, unit, target.container, target.restart_command)
    return [digest(mark) for mark in marks if mark]
