"""The store, for commands that read it while the daemon does not answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.locate import Whereabouts
from probed.cli.remote import NO_ANSWER, Unreachable
from probed.config import unreadable_secrets


@contextmanager
def store_in_place_of(silence: Unreachable, where: Whereabouts, url: str | None) -> Iterator[Path]:
    """The daemon's state folder. Raises `silence` where there is none."""
    from probed.store import StoreError

    state_dir = _store_folder(where, url)
    if state_dir is None:
        raise silence
    click.echo(f"probed is not answering; reading {state_dir}", err=True)
    if where.settings:
        unreadable_secrets(where.settings)  # reads the others, so that they are redacted
    try:
        yield state_dir
    except StoreError as error:
        raise Problem(str(error), NO_ANSWER) from None


def _store_folder(where: Whereabouts, url: str | None) -> Path | None:
    from probed.store.database import FILE_NAME

    for state_dir in where.state_dirs_of(where.urls[0]) if url else where.state_dirs:
        try:
            (state_dir / FILE_NAME).stat()
        except PermissionError:
            pass  # reading it will say to use sudo
        except OSError:
            continue
        return state_dir
    return None
