"""Every copy that set-up keeps of an operator's file: FILE.bak, then FILE.bak.2 and so on."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Backup:
    """A step that copies a file, and never overwrites an earlier copy."""

    path: Path

    def __str__(self) -> str:
        return f"keep a copy of {self.path} as {self.destination()}"

    def destination(self) -> Path:
        """A copy that has the same content already, or else the next name."""
        earlier = backups_of(self.path)
        same = next((each for each in earlier if _is_copy(each, self.path)), None)
        number = backup_number(earlier[-1], self.path) + 1 if earlier else 1
        return same or Path(f"{self.path}.bak{f'.{number}' if number > 1 else ''}")

    def apply(self) -> None:
        copy = self.destination()
        if _is_copy(copy, self.path):
            return
        content, status = self.path.read_bytes(), self.path.stat()
        descriptor = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
        except BaseException:
            copy.unlink()
            raise
        # Only its owner may read it: closing the original later would not close its copies.
        # A link's target may be guarded by the folder that it is in, so that copy stays ours.
        if not self.path.is_symlink():
            with suppress(OSError):
                os.chown(copy, status.st_uid, status.st_gid)


def backup_number(path: Path, original: Path) -> int:
    """Which of the original's copies this path names, or 0 if none."""
    found = re.fullmatch(re.escape(f"{original}.bak") + r"(?:\.([1-9][0-9]*))?", str(path))
    return int(found[1] or 1) if found else 0


def backups_of(path: Path) -> list[Path]:
    """Its copies, oldest first."""
    numbered = []
    with suppress(OSError):
        numbered = [(backup_number(each, path), each) for each in path.parent.iterdir()]
    return [each for number, each in sorted(numbered) if number]


def _is_copy(copy: Path, original: Path) -> bool:
    """A link is none, since it may lead to the original and change with that."""
    try:
        plain = copy.is_file() and not copy.is_symlink()
        return plain and copy.read_bytes() == original.read_bytes()
    except OSError:
        return False
