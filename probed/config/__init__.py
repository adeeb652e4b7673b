"""The settings, and helpers for them.

`loader.load` reads a config file. It is not imported here, so that commands which need no config,
such as `probed check URL`, start without importing YAML.
"""

from probed.config.errors import ConfigError, Mistake
from probed.config.paths import default_state_dir, find_config
from probed.config.secrets import SecretError, read_secret, unreadable_secrets
from probed.config.settings import Address, Fleet, Receiver, ServerKind, Settings, Target
from probed.config.values import normalize_url, parse_duration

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
