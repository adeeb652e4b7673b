"""A plan is a list of steps. `--dry-run` prints them, and otherwise each is also applied."""

import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from probed.config.document import CannotExtend
from probed.setup import SetupError
from probed.setup.layout import OWN_FOLDERS
from probed.text import duration

COMMAND_WAIT_S = 200.0  # systemd allows a stop and a start 90 s each


class Step(Protocol):
    """One thing to do. Its `str` is the line to print."""

    def apply(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Write:
    path: Path
    content: bytes = field(repr=False)
    why: str
    mode: int = 0o644
    group: str | None = None
    shown: bool = True  # whether a dry run prints the content; not if it may hold a secret

    def __str__(self) -> str:
        return f"write {self.path}: {self.why}"

    def apply(self) -> None:
        """Write atomically. The file is at no time more readable than `mode`."""
        _make_folders(self.path.parent)
        descriptor, draft = tempfile.mkstemp(dir=self.path.parent, prefix=".probed-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(self.content)
                file.flush()
                os.fsync(descriptor)
            if self.group:
                shutil.chown(draft, group=self.group)
            Path(draft).chmod(self.mode)
            Path(draft).replace(self.path)
        finally:
            Path(draft).unlink(missing_ok=True)


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Edit a file of the operator's, unless somebody else has meanwhile."""

    path: Path
    old: bytes = field(repr=False)
    new: bytes = field(repr=False)
    why: str

    def __str__(self) -> str:
        return f"edit {self.path}: {self.why}"

    def apply(self) -> None:
        if self.path.read_bytes() != self.new:
            replace_file(self.path, self.old, self.new)


@dataclass(frozen=True, slots=True)
class Remove:
    path: Path
    with_folder: bool = False  # if that is empty then; probed's own folders always go

    def __str__(self) -> str:
        return f"remove {self.path}"

    def apply(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)
        if self.with_folder or self.path.parent.name in OWN_FOLDERS:
            with suppress(OSError):  # it may still hold the operator's own files
                self.path.parent.rmdir()


@dataclass(frozen=True, slots=True)
class RunCommand:
    argv: tuple[str, ...]
    may_fail: bool = False  # it tidies up, and there may be nothing to tidy

    def __str__(self) -> str:
        return f"run {shlex.join(self.argv)}"

    def apply(self) -> None:
        code, output = capture(self.argv)
        if code and not self.may_fail:
            unit = self.argv[-1] if self.argv[-1].endswith(".service") else None
            raise SetupError(f"`{shlex.join(self.argv)}` failed: {output.strip()}", unit=unit)


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[Step, ...]
    notes: tuple[str, ...] = ()  # what the operator should know, or must still do


def apply(step: Step) -> None:
    try:
        step.apply()
    except (OSError, LookupError, CannotExtend) as error:
        raise SetupError(f"cannot {step}: {getattr(error, 'strerror', None) or error}") from None


def capture(argv: tuple[str, ...]) -> tuple[int, str]:
    """Run a command, and return its exit code and output. 127: it cannot run; 124: timeout."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=COMMAND_WAIT_S,
            umask=0o022,
        )
    except OSError as error:
        return 127, f"cannot run {argv[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return 124, f"{argv[0]} did not end within {duration(COMMAND_WAIT_S)}"
    return done.returncode, done.stdout


def replace_file(path: Path, old: bytes, new: bytes) -> None:
    """Replace a file atomically, through any symlink, and keep its owner and permissions."""
    path = path.resolve()
    status = path.stat()
    if status.st_nlink > 1:
        raise CannotExtend("it has another hard link, which would keep the old text")
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".probed-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchown(descriptor, status.st_uid, status.st_gid)
            shutil.copystat(path, draft)  # with its ACL and its SELinux label
            file.write(new)
            file.flush()
            os.fsync(descriptor)
        if path.read_bytes() != old:
            raise CannotExtend("somebody changed it meanwhile")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _make_folders(folder: Path) -> None:
    """Create missing folders, readable by the service's user whatever the umask."""
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)
