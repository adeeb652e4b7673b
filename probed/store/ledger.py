"""The restart ledger in memory, and what its times mean after a reboot."""

import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from probed.model.units import Attempt, Method, Outcome
from probed.store.records import to_text

# Age prunes nothing, since restart_window may outlast any retention.
UNIT_ATTEMPTS_MAX = 1100  # above the largest max_restarts
ATTEMPTS_MAX = 20_000
JUST_BEFORE_BOOT = -0.001


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


@dataclass(frozen=True, slots=True)
class Clock:
    boot: str = field(default_factory=_boot_id)  # empty where it cannot be read
    monotonic: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time


@dataclass(frozen=True, slots=True)
class Entry:
    attempt: Attempt
    boot: str  # whose monotonic clock `attempt.began` is on
    wall: float
    number: int  # the order in which attempts began, which no clock can upset
    revision: int  # of two copies, the higher is the later

    @classmethod
    def from_text(cls, text: str) -> "Entry":
        record = json.loads(text)
        attempt = record["attempt"]
        attempt["method"] = Method(attempt["method"])
        attempt["outcome"] = Outcome(attempt["outcome"])
        attempt["began"] = float(attempt["began"])
        numbers = float(record["wall"]), int(record["number"]), int(record["revision"])
        return cls(Attempt(**attempt), record["boot"], *numbers)

    def to_text(self) -> str:
        return to_text(self)


def began_on(clock: Clock, entry: Entry) -> float:
    """When the attempt began, on this boot's monotonic clock. In doubt, as late as can be."""
    now = clock.monotonic()
    if clock.boot and entry.boot == clock.boot:
        return min(entry.attempt.began, now)
    by_wall = now - (clock.wall() - entry.wall)
    rebooted = clock.boot and entry.boot
    return min(by_wall, JUST_BEFORE_BOOT if rebooted else now)


Changes = dict[str, Entry | None]  # by attempt id; None for one that was pruned


class Ledger:
    def __init__(self, clock: Clock) -> None:
        self.entries: dict[str, Entry] = {}
        self._clock = clock
        self._ids_by_unit: dict[str, list[str]] = {}
        self._last_number = 0

    def attempts(self, unit: str) -> list[Attempt]:
        return [self.entries[id].attempt for id in self._ids_by_unit.get(unit, ())]

    def record(self, attempt: Attempt) -> Changes:
        clock = self._clock
        wall = clock.wall() - (clock.monotonic() - attempt.began)
        if old := self.entries.get(attempt.id):
            entry = Entry(attempt, clock.boot, max(wall, old.wall), old.number, old.revision + 1)
        else:
            # By the wall clock too, to come after those in a database that is unreadable for now.
            number = max(self._last_number + 1, int(clock.wall() * 1000))
            entry = Entry(attempt, clock.boot, wall, number, 0)
        self._put(entry)
        return {attempt.id: entry, **self._prune([attempt.unit])}

    def merge(self, stored: Iterable[Entry]) -> Changes:
        """Take in what the database or the spare holds.

        Entries of earlier boots move onto this boot's clock for good, so that the wall clock is
        asked once per boot and its later steps change nothing.
        """
        changes: Changes = {}
        for entry in stored:
            known = self.entries.get(entry.attempt.id)
            if known is None or known.revision < entry.revision:
                self._put(entry)
        for ids in self._ids_by_unit.values():
            ids.sort(key=lambda id: self.entries[id].number)
            next_began = math.inf
            for entry in [self.entries[id] for id in reversed(ids)]:
                began = began_on(self._clock, entry)
                if entry.boot != self._clock.boot:
                    began = min(began, next_began)
                if (began, self._clock.boot) != (entry.attempt.began, entry.boot):
                    moved = replace(entry.attempt, began=began)
                    changes[moved.id] = self.entries[moved.id] = Entry(
                        moved, self._clock.boot, entry.wall, entry.number, entry.revision + 1
                    )
                next_began = began
        return changes | self._prune(list(self._ids_by_unit))

    def _put(self, entry: Entry) -> None:
        attempt = entry.attempt
        if attempt.id not in self.entries:
            self._ids_by_unit.setdefault(attempt.unit, []).append(attempt.id)
        self.entries[attempt.id] = entry
        self._last_number = max(self._last_number, entry.number)

    def _prune(self, units: list[str]) -> Changes:
        pruned: Changes = {}
        for unit in units:
            while len(self._ids_by_unit.get(unit, ())) > UNIT_ATTEMPTS_MAX:
                pruned[self._drop_one(unit)] = None
        while len(self.entries) > ATTEMPTS_MAX:
            # A flapping unit must not push out a quiet one's budget.
            longest = max(self._ids_by_unit, key=lambda unit: len(self._ids_by_unit[unit]))
            pruned[self._drop_one(longest)] = None
        return pruned

    def _drop_one(self, unit: str) -> str:
        """A denied attempt, which no budget counts, else the oldest."""
        ids = self._ids_by_unit[unit]
        denied = (id for id in ids if self.entries[id].attempt.outcome is Outcome.DENIED)
        dropped = next(denied, ids[0])
        ids.remove(dropped)
        del self.entries[dropped]
        if not ids:
            del self._ids_by_unit[unit]
        return dropped
