"""What the hardened unit can see, and how it runs this very probed, wherever that is installed."""

import os
import pwd
import site
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import probed

HOMES = (Path("/home"), Path("/root"), Path("/run/user"), Path("/var/home"))
TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
LINKS_MAX = 40  # the kernel's own limit


def is_hidden(path: Path) -> bool:
    """By ProtectHome= or PrivateTmp=."""
    return any(map(path.is_relative_to, HOMES + TEMPORARY))


def is_closed(path: Path, user: str) -> bool:
    """Whether permissions keep `user` from reading it. False where it cannot be examined.

    A hidden path gets mounted by itself, so the folders above it do not matter.
    """
    try:
        account = pwd.getpwnam(user)
        uid, groups = account.pw_uid, os.getgrouplist(user, account.pw_gid)
    except KeyError:  # it is about to be created
        uid, groups = -1, []

    def allows(each: Path, wanted: int) -> bool:
        found = each.stat()
        shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
        return uid == 0 or (found.st_mode >> shift) & wanted == wanted

    try:
        above = [] if is_hidden(path) else path.parents
        wanted = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        return not (allows(path, wanted) and all(allows(each, stat.S_IXOTH) for each in above))
    except OSError:
        return False


@dataclass(frozen=True, slots=True)
class Program:
    python: Path
    package: Path
    paths: tuple[Path, ...] = ()  # every folder that it runs code from
    python_path: tuple[Path, ...] = ()  # those that only this shell's environment points to
    system_python: Path = Path("/usr/bin/python3")  # for a venv that any user can run

    @classmethod
    def this(cls) -> "Program":
        python = Path(sys.executable)
        package = Path(probed.__file__).absolute().parent
        # `pip install --user` is found by way of $HOME, and the service has another.
        extra = [site.getusersitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        python_path = [
            path for entry in extra if entry and str(path := Path(entry).absolute()) in sys.path
        ]
        folders = [Path(sys.prefix), Path(sys.base_prefix), package, *python_path]
        folders += [link.parent for link in links(python)]
        # Also what .pth files add. The first entry is only where the shell happens to be.
        folders += [Path(entry) for entry in sys.path[1:] if Path(entry).is_absolute()]
        folders += [folder.resolve() for folder in folders]
        # RHEL's python3 is too old, so name the version.
        system = Path(f"/usr/bin/python3.{sys.version_info.minor}")
        if not system.exists():
            system = max(Path("/usr/bin").glob("python3.[1-9][0-9]"), default=system)
        paths = _outermost(filter(Path.is_dir, folders))
        return cls(python, package, paths, tuple(python_path), system)

    def argv(self, *arguments: str) -> list[str]:
        # -P, or a folder called probed in the service's working folder would be imported instead.
        return [str(self.python), "-P", "-m", "probed", *arguments]


def _outermost(paths: Iterable[Path]) -> tuple[Path, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(path.parents)))


def links(path: Path) -> Iterator[Path]:
    for _ in range(LINKS_MAX):
        yield path
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))
