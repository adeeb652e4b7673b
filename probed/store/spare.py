"""A copy of the ledger in systemd's runtime folder, which is memory that outlives the process.

With it, a crash of probed on a broken disk does not refill the restart budget. The file has one
line per change, so that a crash can tear only the last.
"""

import contextlib
import logging
import os
import zlib
from collections.abc import Collection
from pathlib import Path

from probed.store.folder import private
from probed.store.ledger import Entry
from probed.store.records import UNDECODABLE

LINES_SPARE = 256  # appended beyond twice the ledger's length before the file is written anew

_WHOLE = "probed ledger 1 whole"
_PARTIAL = "probed ledger 1 partial"

log = logging.getLogger(__name__)


class Spare:
    def __init__(self, state_dir: Path) -> None:
        folder = os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0]
        # Children of a service inherit the variable, and each state folder has its own ledger.
        name = f"ledger-{zlib.crc32(os.fsencode(state_dir.absolute())):08x}"
        self._path = Path(folder, name) if folder else None
        self._lines = 0
        self._warned = False
        self.working = False

    def read(self) -> tuple[list[Entry], bool | None]:
        """The entries, and whether they are the whole ledger: None where there is no copy."""
        if self._path is None:
            return [], None
        try:
            header, *lines = self._path.read_text("ascii", "replace").split("\n")
        except FileNotFoundError:
            return [], None
        except OSError:
            return [], False
        entries, whole = [], header == _WHOLE
        for line in lines[:-1]:  # a torn line was never acted on
            try:
                entries.append(Entry.from_text(line))
            except UNDECODABLE:
                whole = False
        return entries, whole

    def append(self, entry: Entry, ledger: Collection[Entry], *, whole: bool) -> None:
        if not self.working or self._path is None or self._lines > 2 * len(ledger) + LINES_SPARE:
            self.rewrite(ledger, whole=whole)
            return
        try:
            with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(entry.to_text() + "\n")
            self._lines += 1
        except OSError:
            self.rewrite(ledger, whole=whole)

    def rewrite(self, ledger: Collection[Entry], *, whole: bool) -> None:
        if self._path is None:
            return
        draft = self._path.with_suffix(".new")
        try:
            with open(draft, "w", opener=private) as file:
                file.write((_WHOLE if whole else _PARTIAL) + "\n")
                file.writelines(entry.to_text() + "\n" for entry in ledger)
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
        """A copy that has fallen behind must not pass for whole."""
        with contextlib.suppress(OSError):
            os.truncate(stale, 0)
