"""The last config that has worked, for a start at which the file does not.

The copy is not kept in `state_dir`, which a broken config could not name.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from probed.config.document import FILE_MAX_BYTES
from probed.config.errors import ConfigError
from probed.config.loader import in_time, load, read_with_timeout
from probed.config.paths import SYSTEM_STATE_DIR, default_state_dir
from probed.config.settings import Settings
from probed.config.shared import places, shared_dir, write_private

log = logging.getLogger(__name__)

COPIES_MAX = 100  # one for each config that this user has run; the oldest go
DISK_WAIT_S = 5.0

_PREFIX = "last-good-"


class ConfigFile:
    """The daemon's config. What it has read becomes the last good one only at `keep`."""

    def __init__(self, path: Path) -> None:
        self.path, self._data = path, b""

    def read(self) -> Settings:
        """Raises ConfigError."""
        data = read_with_timeout(self.path)
        settings = load(self.path, data)
        self._data = data
        return settings

    def keep(self) -> None:
        try:
            in_time(lambda: _keep(self.path, self._data), DISK_WAIT_S)
        except OSError as error:
            log.warning(
                "cannot keep a copy of the config in %s (%s), so a mistake in the config would "
                "stop the next start",
                shared_dir(),
                error.strerror or "the disk does not answer",
            )


def load_at_start(path: Path, read: Callable[[], Settings]) -> tuple[Settings, str]:
    """The config and "", or else the last good one and the file's mistakes. Raises ConfigError."""
    try:
        return read(), ""
    except ConfigError as error:
        if (settings := last_good(path)) is None:
            raise
        return settings, log_fallback(error)


def log_fallback(error: Exception) -> str:
    """Say why the last good config is used, and return the reason."""
    log.error("the config does not work, so this starts from the last good one")
    for line in str(error).splitlines():
        log.error("%s", line)
    return str(error)


def last_good(path: Path) -> Settings | None:
    """The copy, loaded as if it lay at `path`, so that relative paths mean the same."""
    with suppress(TimeoutError, ConfigError):
        if data := in_time(lambda: _newest_copy(path), DISK_WAIT_S):
            return load(path, data)
    return None


def _name(path: Path) -> str:
    # The file itself may be a link, which each new version of the config replaces.
    full = os.path.realpath(path.parent) + os.sep + path.name
    return f"{_PREFIX}{hashlib.sha256(os.fsencode(full)).hexdigest()[:16]}.yaml"


def _keep(path: Path, data: bytes) -> None:
    if not path.is_file() or path.parent == Path("/dev"):
        return  # a pipe or standard input holds another config each time
    folder = shared_dir()
    write_private(folder / _name(path), data)
    with suppress(OSError):  # another daemon may be doing the same
        copies = sorted(folder.glob(f"{_PREFIX}*"), key=os.path.getmtime)
        for copy in copies[:-COPIES_MAX]:
            copy.unlink()


def _newest_copy(path: Path) -> bytes:
    found = [(0.0, b"")]
    for folder in places([default_state_dir(), SYSTEM_STATE_DIR]):
        with suppress(OSError), (folder / _name(path)).open("rb") as file:
            facts = os.fstat(file.fileno())
            # A config can name commands, so nobody else may have written it.
            if facts.st_uid == os.geteuid() and not facts.st_mode & 0o022:
                found.append((facts.st_mtime, file.read(FILE_MAX_BYTES)))
    return max(found)[1]
