"""The restart ledger: every attempt at recovery, from which budgets and cooldowns are computed.

Attempts are timed on the monotonic clock, so that a step of the wall clock cannot refill a budget.
That clock starts again at each boot, so a stored time also carries its boot id and wall time.
"""

import contextlib
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from probed.model import Json
from probed.model.units import Attempt, Outcome
from probed.store.records import JSON_ERRORS, from_text, to_text

log = logging.getLogger(__name__)

# Attempts are dropped by count, never by age: restart_window may be longer than the retention.
UNIT_ATTEMPTS_MAX = 1100  # above the largest max_restarts
ATTEMPTS_MAX = 20_000
JUST_BEFORE_BOOT = -0.001

LINES_SPARE = 256  # the spare is rewritten at twice the ledger's length plus this many lines

_WHOLE = "probed ledger 1 whole"
_PARTIAL = "probed ledger 1 partial"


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

    def to_stored(self, moment: float) -> Json:
        """A monotonic time, such as the end of a pause, in a form that survives a reboot."""
        ahead_s = moment - self.monotonic()
        return {
            "boot": self.boot,
            "monotonic": moment,
            "wall": self.wall() + ahead_s,
            "ahead_s": ahead_s,
        }

    def from_stored(self, stored: Json) -> float:
        """The monotonic time again. It is exact within one boot.

        After a reboot it follows the wall clock, but is never further ahead than when stored.
        """
        if self.boot and stored["boot"] == self.boot:
            return float(stored["monotonic"])
        return self.monotonic() + float(min(stored["wall"] - self.wall(), stored["ahead_s"]))


@dataclass(frozen=True, slots=True)
class Entry:
    """An attempt as it is stored."""

    attempt: Attempt
    boot: str  # the boot whose monotonic clock `attempt.began` refers to
    wall: float  # when it began, on the wall clock
    number: int  # orders the attempts, whatever the clocks do
    revision: int  # rises with each update, to tell which of two copies is newer


def began_on(clock: Clock, entry: Entry) -> float:
    """When the attempt began, on this boot's monotonic clock.

    Where that is uncertain it errs late, which keeps the attempt in the budget for longer.
    """
    now = clock.monotonic()
    if clock.boot and entry.boot == clock.boot:
        return min(entry.attempt.began, now)
    by_wall = now - (clock.wall() - entry.wall)
    rebooted = clock.boot and entry.boot
    return min(by_wall, JUST_BEFORE_BOOT if rebooted else now)


Changes = dict[str, Entry | None]  # by attempt id; None for one that was pruned


class Ledger:
    """The attempts in memory. Methods that change it return the changes to write to disk."""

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
            # The wall clock puts it after the entries of a database that cannot be read just now.
            number = max(self._last_number + 1, int(clock.wall() * 1000))
            entry = Entry(attempt, clock.boot, wall, number, 0)
        self._put(entry)
        return {attempt.id: entry, **self._prune([attempt.unit])}

    def merge(self, stored: Iterable[Entry]) -> Changes:
        """Add the entries that were read from the database or the spare.

        Those of earlier boots are converted to this boot's clock and stored so. The wall clock is
        then read once per boot, and its later steps change nothing.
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
        """Drop a denied attempt, which no budget counts, or else the oldest. Returns its id."""
        ids = self._ids_by_unit[unit]
        denied = (id for id in ids if self.entries[id].attempt.outcome is Outcome.DENIED)
        dropped = next(denied, ids[0])
        ids.remove(dropped)
        del self.entries[dropped]
        if not ids:
            del self._ids_by_unit[unit]
        return dropped


class Spare:
    """A copy of the ledger in systemd's runtime folder, which is in RAM but outlives the process.

    With it, a crash of probed on a broken disk does not refill the restart budget. The file has one
    line per change, so a crash can damage only the last line.
    """

    def __init__(self, state_dir: Path) -> None:
        folder = os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0]
        # Children of a service inherit the variable, and each state folder has its own ledger.
        name = f"ledger-{zlib.crc32(os.fsencode(state_dir.absolute())):08x}"
        self._path = Path(folder, name) if folder else None
        self._lines = 0
        self._warned = False
        self.working = False

    def read(self) -> tuple[list[Entry], bool | None]:
        """The entries, and whether they are the whole ledger. That is None if there is no file."""
        if self._path is None:
            return [], None
        try:
            header, *lines = self._path.read_text("ascii", "replace").split("\n")
        except FileNotFoundError:
            return [], None
        except OSError:
            return [], False
        entries, whole = [], header == _WHOLE
        for line in lines[:-1]:  # no restart followed a line that was only half written
            try:
                entries.append(from_text(line, Entry))
            except JSON_ERRORS:
                whole = False
        return entries, whole

    def append(self, entry: Entry, ledger: Collection[Entry], *, whole: bool) -> None:
        if not self.working or self._path is None or self._lines > 2 * len(ledger) + LINES_SPARE:
            self.rewrite(ledger, whole=whole)
            return
        try:
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(to_text(entry) + "\n")
            self._lines += 1
        except OSError:
            self.rewrite(ledger, whole=whole)

    def rewrite(self, ledger: Collection[Entry], *, whole: bool) -> None:
        if self._path is None:
            return
        draft = self._path.with_suffix(".new")
        try:
            with open(draft, "w", opener=_open_private) as file:
                file.write((_WHOLE if whole else _PARTIAL) + "\n")
                file.writelines(to_text(entry) + "\n" for entry in ledger)
            draft.replace(self._path)
        except OSError as error:
            if not self._warned:
                log.warning("cannot keep a spare ledger in %s: %s", draft.parent, error.strerror)
            self.working, self._warned = False, True
            self._discard(self._path)
        else:
            self.working, self._warned, self._lines = True, False, len(ledger)

    @staticmethod
    def _discard(stale: Path) -> None:
        """Empty an outdated copy, so that it is not taken for the whole ledger."""
        with contextlib.suppress(OSError):
            os.truncate(stale, 0)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
