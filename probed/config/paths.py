"""Finds the config and the state folder: the defaults, and those of an installed service.

A service's config is read from its unit file, because asking systemctl is slow.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from probed.model.units import Scope

SYSTEM_CONFIG = Path("/etc/probed/config.yaml")
SYSTEM_STATE_DIR = Path("/var/lib/probed")

# The daemon leaves these in its state folder, for the commands.
ADDRESS_FILE = "address"
TOKEN_FILE = "token"

UNIT = "probed.service"
UNIT_MAX_CHARS = 1 << 20
SYSTEM_UNIT_DIRS = tuple(
    Path(root, "systemd/system") for root in ("/etc", "/usr/local/lib", "/usr/lib")
)

# Finds the config among a command's words, which are joined by NUL.
_OPTION = re.compile(r"\0(?:-v?c\0?|--config[=\0]|PROBED_CONFIG=)([^\0]+)")


def default_state_dir() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])
    return user_state_dir()


def user_config() -> Path:
    return user_config_home() / "probed/config.yaml"


def user_config_home() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config")


def user_state_dir() -> Path:
    return _xdg("XDG_STATE_HOME", ".local/state") / "probed"


def _xdg(variable: str, fallback: str) -> Path:
    given = Path(os.environ.get(variable, ""))
    # Path.home raises for a user with no passwd entry, as in many containers.
    return given if given.is_absolute() else Path(os.path.expanduser("~"), fallback)  # noqa: PTH111


@dataclass(frozen=True, slots=True)
class Installed:
    """An installed probed.service, and the config that it reads."""

    scope: Scope
    config: Path

    @property
    def state_dir(self) -> Path:
        return SYSTEM_STATE_DIR if self.scope == "system" else user_state_dir()

    def surroundings(self) -> AbstractContextManager[None]:
        """Set the service's environment, so that `~` and the state folder resolve as for it."""
        home = {"HOME": str(self.state_dir)} if self.scope == "system" else {}
        return environment({"STATE_DIRECTORY": str(self.state_dir), **home})


def find_config(explicit: Path | None) -> Path | None:
    """The config that a command should use. One that is named is returned even if missing."""
    if explicit is not None:
        return explicit
    if named := os.environ.get("PROBED_CONFIG"):
        return Path(named)
    if service := next(installed(), None):
        return service.config
    # Path.exists raises where a sandbox hides the home folder.
    return next(filter(os.path.exists, (user_config(), SYSTEM_CONFIG)), None)


def installed() -> Iterator[Installed]:
    """The installed services: this user's, then the system's."""
    home = user_config_home()
    places: dict[Scope, tuple[tuple[Path, ...], Path, Path]] = {
        "user": ((home / "systemd/user",), home, user_config()),
        "system": (SYSTEM_UNIT_DIRS, Path("/etc"), SYSTEM_CONFIG),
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
        if words[1:2] == ["-c"]:  # `sh -c`, not probed's own -c
            words = shlex.split(words[2])
        words = shlex.split(" ".join(variables[-1:])) + words
        named = _OPTION.findall("\0".join(["", *words]))[-1]
        known = {"%E": str(etc), "%h": os.path.expanduser("~"), "%%": "%", "$$": "$"}  # noqa: PTH111
        path = Path(re.sub(r"%.|\$\$", lambda found: known.get(found[0], found[0]), named))
        return path if path.is_absolute() else None
    return None


def _is_absent(path: Path) -> bool:
    """Whether the file is certainly missing. A folder that this user cannot read may hold it."""
    try:
        return not path.exists()
    except OSError:
        return False


def _unit_text(folders: tuple[Path, ...]) -> str:
    """probed's unit file and its drop-ins. Empty if the unit is missing or masked."""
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
    """Set environment variables within the block, and unset those that are None."""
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
