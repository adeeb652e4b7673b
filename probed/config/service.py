"""Which config a command means. The service's is read from its unit, as systemctl is slow."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from probed.config import paths
from probed.model.units import Scope

UNIT = "probed.service"
UNIT_MAX_CHARS = 1 << 20
SYSTEM_UNIT_DIRS = tuple(
    Path(root, "systemd/system") for root in ("/etc", "/usr/local/lib", "/usr/lib")
)

_OPTION = re.compile(r"\0(?:-v?c\0?|--config[=\0]|PROBED_CONFIG=)([^\0]+)")


@dataclass(frozen=True, slots=True)
class Installed:
    scope: Scope
    config: Path

    @property
    def state_dir(self) -> Path:
        return paths.SYSTEM_STATE_DIR if self.scope == "system" else paths.user_state_dir()

    def surroundings(self) -> AbstractContextManager[None]:
        """Within this, a config means what it does to the service, whose `~` may be another."""
        home = {"HOME": str(self.state_dir)} if self.scope == "system" else {}
        return environment({"STATE_DIRECTORY": str(self.state_dir), **home})


def find_config(explicit: Path | None) -> Path | None:
    """A file that was asked for, or is the service's, is returned even if it is missing."""
    if explicit is not None:
        return explicit
    if named := os.environ.get("PROBED_CONFIG"):
        return Path(named)
    if service := next(installed(), None):
        return service.config
    # Path.exists raises where a sandbox hides the home folder.
    return next(filter(os.path.exists, (paths.user_config(), paths.SYSTEM_CONFIG)), None)


def installed() -> Iterator[Installed]:
    """This user's service, then the system's."""
    home = paths.user_config_home()
    places: dict[Scope, tuple[tuple[Path, ...], Path, Path]] = {
        "user": ((home / "systemd/user",), home, paths.user_config()),
        "system": (SYSTEM_UNIT_DIRS, Path("/etc"), paths.SYSTEM_CONFIG),
    }
    for scope, (folders, etc, usual) in places.items():
        if unit := _unit_text(folders):
            named = config_in(unit, etc)
            if named or not _is_absent(usual):
                yield Installed(scope, named or usual)


def service_of(config: Path) -> Installed | None:
    """The service that reads this file."""
    real = os.path.realpath(config)
    return next((each for each in installed() if os.path.realpath(each.config) == real), None)


def config_in(unit: str, etc: Path) -> Path | None:
    """The config that a unit and its drop-ins name, if by a full path. `etc` stands for %E."""
    unit = re.sub(r"\\\n", " ", unit)
    variables = re.findall(r"(?m)^[ \t]*Environment[ \t]*=(.*PROBED_CONFIG=.*)", unit)
    starts = re.findall(r"(?m)^[ \t]*ExecStart[ \t]*=(.*)", unit)
    with suppress(ValueError, IndexError):
        words = shlex.split(" ".join(starts[-1:]))
        if words[1:2] == ["-c"]:  # a shell's, before the whole command
            words = shlex.split(words[2])
        words = shlex.split(" ".join(variables[-1:])) + words
        named = _OPTION.findall("\0".join(["", *words]))[-1]
        known = {"%E": str(etc), "%h": os.path.expanduser("~"), "%%": "%", "$$": "$"}  # noqa: PTH111
        path = Path(re.sub(r"%.|\$\$", lambda found: known.get(found[0], found[0]), named))
        return path if path.is_absolute() else None
    return None


def _is_absent(path: Path) -> bool:
    """A folder that is closed to this user may well hold it."""
    try:
        return not path.exists()
    except OSError:
        return False


def _unit_text(folders: tuple[Path, ...]) -> str:
    """With its drop-ins. Empty if there is no such unit, or it is masked."""
    unit = next(filter(os.path.exists, (folder / UNIT for folder in folders)), None)
    if unit is None or not unit.is_file():
        return ""
    drop_ins = {f.name: f for folder in folders[::-1] for f in folder.glob(f"{UNIT}.d/*.conf")}
    return "\n".join(["[Unit]", *map(_read, [unit, *map(drop_ins.__getitem__, sorted(drop_ins))])])


def _read(path: Path) -> str:
    with suppress(OSError), path.open(encoding="utf-8", errors="surrogateescape") as file:
        return file.read(UNIT_MAX_CHARS)
    return ""


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these for a while, and unset those that are None."""
    before = {name: os.environ.get(name) for name in variables}
    _set(variables)
    try:
        yield
    finally:
        _set(before)


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
