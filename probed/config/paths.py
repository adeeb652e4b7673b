"""Where the config and the state live when nobody says."""

import os
from pathlib import Path

SYSTEM_CONFIG = Path("/etc/probed/config.yaml")
SYSTEM_STATE_DIR = Path("/var/lib/probed")

# The daemon leaves these in its state folder, for the commands.
ADDRESS_FILE = "address"
TOKEN_FILE = "token"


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
