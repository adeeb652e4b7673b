"""The state folder, which one probed holds at a time."""

import fcntl
import os
from pathlib import Path


class StoreError(Exception):
    """The store is not this probed's to use. The message gives the fix."""


class Folder:
    """The lock is on the folder itself: that needs no write, and ends with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def claim(self) -> None:
        """Create and lock the folder, unless this very folder is already held."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._descriptor is not None:
            if os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return
            self.release()
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StoreError(
                f"{self.path} is in use by another probed; stop that one, "
                "or give this one its own state_dir"
            ) from None
        except OSError:
            pass  # NFS cannot lock a folder, and a store without a lock beats none
        self._descriptor = descriptor

    def sync(self) -> None:
        """Make a rename durable."""
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def private(path: str, flags: int) -> int:
    """An opener for `open`, whatever the umask."""
    return os.open(path, flags, 0o600)
