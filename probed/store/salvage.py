"""What can be saved from a corrupt database, and how a new one takes its place."""

import os
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from probed.store.backlog import HELD_INCIDENTS_MAX, Backlog
from probed.store.database import TROUBLE, Database
from probed.store.records import incident_row

_COMPANIONS = ("-wal", "-shm", "-journal")


def salvage(path: Path) -> tuple[Backlog, bool]:
    """What is still readable, and whether that includes the whole ledger."""
    found, whole = Backlog(), False
    with suppress(*TROUBLE), closing(Database.damaged(path)) as database:
        with suppress(*TROUBLE):
            for entry in database.entries():
                found.ledger[entry.attempt.id] = entry
            database.check(ledger_only=True)
            whole = not Path(f"{path}-wal").exists()
        with suppress(*TROUBLE):
            found.documents.update(database.documents())
        with suppress(*TROUBLE):
            for incident in database.incidents(None, "", HELD_INCIDENTS_MAX):
                found.incidents = {incident.id: incident_row(incident)} | found.incidents
        with suppress(*TROUBLE):
            for outage in past.outages(None, 0) if (past := database.past()) else ():
                found.add_outage(outage)
    return found, whole


def start_anew(path: Path, contents: Backlog) -> Path | None:
    """Put a new database at `path`, and return where the old one went, if there was one.

    The new one is complete before it takes the name, so that a crash leaves one or the other.
    """
    draft = Path(f"{path}.new")
    with closing(Database.create(draft)) as database:
        database.write(contents)
    stem = f"{path}.corrupt-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    aside = next(name for n in count(1) if not (name := Path(f"{stem}-{n}")).exists())
    existed = path.exists()
    if existed:
        try:
            os.link(path, aside)
        except OSError:  # a file system without hard links
            path.rename(aside)
    for suffix in _COMPANIONS:  # SQLite would apply them to the new file
        with suppress(FileNotFoundError):
            Path(f"{path}{suffix}").rename(f"{aside}{suffix}")
    draft.replace(path)
    return aside if existed else None
