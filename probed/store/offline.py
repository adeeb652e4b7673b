"""Straight from the file, for the commands. Takes no lock on the folder and writes nothing."""

import json
from contextlib import closing
from pathlib import Path

from probed.model import Incident, Json
from probed.store.database import FILE_NAME, TROUBLE, Database, check_format
from probed.store.folder import StoreError
from probed.store.records import MATCHES_MAX, named_by


def read_incidents(
    state_dir: Path, target: str | None = None, limit: int = 100, *, evidence: bool = True
) -> list[Incident]:
    """Newest first; none where there is no store. Raises StoreError if it cannot be read."""
    return _read(state_dir / FILE_NAME, target, "", limit, evidence=evidence)


def read_incident(state_dir: Path, id_or_prefix: str) -> Incident | None:
    matches = _read(state_dir / FILE_NAME, None, id_or_prefix, MATCHES_MAX, evidence=True)
    return named_by(id_or_prefix, matches)


def read_documents(state_dir: Path, kind: str) -> dict[str, Json]:
    """By key; none where the store is missing or cannot be read."""
    try:
        check_format(state_dir / FILE_NAME)
        with closing(Database(state_dir / FILE_NAME, "mode=ro")) as database:
            return {key: json.loads(text) for (of, key), text in database.documents() if of == kind}
    except (OSError, StoreError, *TROUBLE):
        return {}


def _read(
    path: Path, target: str | None, prefix: str, limit: int, *, evidence: bool
) -> list[Incident]:
    try:
        check_format(path)
        with closing(Database(path, "mode=ro")) as database:
            return list(database.incidents(target, prefix, limit, evidence=evidence))
    except FileNotFoundError:
        return []
    except PermissionError:
        raise StoreError(f"cannot read {path}; run this with sudo, or as probed's user") from None
    except TROUBLE as error:
        raise StoreError(f"cannot read {path}: {error}; start probed, which repairs it") from None
