"""Straight from the file, for the commands. Takes no lock on the folder and writes nothing."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from probed.history.summary import Summary
from probed.model import Json
from probed.model.units import Incident
from probed.store.backlog import Backlog
from probed.store.database import FILE_NAME, TROUBLE, Database, check_format
from probed.store.folder import StoreError
from probed.store.past import read_summary
from probed.store.records import MATCHES_MAX, named_by

T = TypeVar("T")


def read_incidents(
    state_dir: Path, target: str | None = None, limit: int = 100, *, evidence: bool = True
) -> list[Incident]:
    """Newest first; none where there is no store. Raises StoreError if it cannot be read."""
    return _read(state_dir, lambda db: list(db.incidents(target, "", limit, evidence=evidence)))


def read_incident(state_dir: Path, id_or_prefix: str) -> Incident | None:
    matches = _read(state_dir, lambda db: list(db.incidents(None, id_or_prefix, MATCHES_MAX)))
    return named_by(id_or_prefix, matches)


def read_past(state_dir: Path, target: str | None, since: float, until: float) -> Summary:
    """Of one target, or of all that are on record. Raises StoreError."""

    def query(database: Database) -> list[Summary]:
        if (past := database.past()) is None:
            return []
        names = dict.fromkeys(name for name in past.targets() if target in (None, name))
        return [read_summary(past, Backlog(), names, since, until)]

    if found := _read(state_dir, query):
        return found[0]
    raise StoreError(f"{state_dir} has no record of outages yet; start probed, which makes one")


def read_documents(state_dir: Path, kind: str) -> dict[str, Json]:
    """By key; none where the store is missing or cannot be read."""
    try:
        check_format(state_dir / FILE_NAME)
        with closing(Database(state_dir / FILE_NAME, "mode=ro")) as database:
            return {key: json.loads(text) for (of, key), text in database.documents() if of == kind}
    except (OSError, StoreError, *TROUBLE):
        return {}


def _read(state_dir: Path, query: Callable[[Database], list[T]]) -> list[T]:
    path = state_dir / FILE_NAME
    try:
        check_format(path)
        with closing(Database(path, "mode=ro")) as database:
            return query(database)
    except FileNotFoundError:
        return []
    except PermissionError:
        raise StoreError(f"cannot read {path}; run this with sudo, or as probed's user") from None
    except TROUBLE as error:
        raise StoreError(f"cannot read {path}: {error}; start probed, which repairs it") from None
