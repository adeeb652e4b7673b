"""How the service can run this very probed, wherever pip, pipx, uv or pyenv has put it."""

import os
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import probed

LINKS_MAX = 40  # the kernel's own limit


@dataclass(frozen=True, slots=True)
class Program:
    python: Path
    package: Path
    paths: tuple[Path, ...] = ()  # every folder that it runs code from
    python_path: tuple[Path, ...] = ()  # those that only this shell's environment points to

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
        folders += [link.parent for link in _links(python)]
        # Also what .pth files add. The first entry is only where the shell happens to be.
        folders += [Path(entry) for entry in sys.path[1:] if Path(entry).is_absolute()]
        folders += [folder.resolve() for folder in folders]
        return cls(python, package, _outermost(filter(Path.is_dir, folders)), tuple(python_path))

    def argv(self, *arguments: str) -> list[str]:
        # -P, or a folder called probed in the service's working folder would be imported instead.
        return [str(self.python), "-P", "-m", "probed", *arguments]


def _outermost(paths: Iterable[Path]) -> tuple[Path, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(path.parents)))


def _links(path: Path) -> Iterator[Path]:
    for _ in range(LINKS_MAX):
        yield path
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))
