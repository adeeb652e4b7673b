"""The settings, and the helpers that need neither YAML nor pydantic.

Reading a file is the heavy part: `from probed.config.loader import load`.
"""

from probed.config.errors import ConfigError, Mistake
from probed.config.paths import default_state_dir
from probed.config.secrets import SecretError, read_secret, unreadable_secrets
from probed.config.service import find_config
from probed.config.settings import Address, Fleet, Receiver, ServerKind, Settings, Target
from probed.config.spelling import normalize_url, parse_duration

__all__ = [
    "Address",
    "ConfigError",
    "Fleet",
    "Mistake",
    "Receiver",
    "SecretError",
    "ServerKind",
    "Settings",
    "Target",
    "default_state_dir",
    "find_config",
    "normalize_url",
    "parse_duration",
    "read_secret",
    "unreadable_secrets",
]
