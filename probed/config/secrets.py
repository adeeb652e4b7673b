"""Reads secrets from the variables and files that the config names, at each use for rotation."""

import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from probed.config.errors import may_be_secret
from probed.config.settings import Settings
from probed.text import keep_secret, printable

SECRET_MAX_BYTES = 16 * 1024


class SecretError(ValueError):
    """A secret cannot be read. The message gives the fix, and never the secret."""


def read_secret(env: str | None, file: str | None) -> str | None:
    """The secret in the variable or the file, or None if neither is named."""
    # An operator may have pasted the secret in place of its name, so show only plain names.
    if env:
        plain = env.isupper() and not may_be_secret(env)
        source = f"the environment variable {printable(env) if plain else 'that the config names'}"
        value = os.environ.get(env)
        if value is None:
            raise SecretError(f"{source} is not set; set it where probed runs, or use a file")
    elif file:
        plain = not may_be_secret(Path(file).name)
        source = f"the file {printable(file) if plain else 'that the config names'}"
        value = _read_file(Path(file), source)
    else:
        return None
    value = keep_secret(value.strip())
    if not value:
        raise SecretError(f"{source} is empty; put the secret in it")
    if not value.isprintable() or "\N{REPLACEMENT CHARACTER}" in value:
        raise SecretError(f"{source} must hold only the secret, on one line")
    return value


def unreadable_secrets(settings: Settings) -> list[str]:
    """One warning for each secret that this process cannot read."""
    warnings: dict[tuple[str | None, str | None], str] = {}
    for key, env, file in named_secrets(settings):
        try:
            read_secret(env, file)
        except SecretError as error:
            warnings.setdefault((env, file), f"{key}_{'env' if env else 'file'}: {error}")
    return list(warnings.values())


def named_secrets(settings: Settings) -> Iterator[tuple[str, str | None, str | None]]:
    """Each place for a secret: its key without `_env` or `_file`, its variable and its file."""
    for name, target in settings.targets.items():
        yield f"targets.{name}.api_key", target.api_key_env, target.api_key_file
    for index, receiver in enumerate(settings.notify):
        yield f"notify[{index}].url", receiver.url_env, receiver.url_file
        yield f"notify[{index}].token", receiver.token_env, receiver.token_file
    if fleet := settings.fleet:
        yield "fleet.password", fleet.password_env, fleet.password_file


def _read_file(path: Path, source: str) -> str:
    """Read the file, or failing that the systemd credential of the same name."""
    places = [path]
    if credentials := os.environ.get("CREDENTIALS_DIRECTORY"):
        places.append(Path(credentials, path.name))
    errors = []
    for place in places:
        try:
            return _read_bounded(place, source)
        except OSError as error:
            errors.append(error.strerror)
    raise SecretError(
        f"cannot read {source}: {errors[0]}; let probed's user read it, "
        "or pass it under the same name with LoadCredential="
    )


def _read_bounded(path: Path, source: str) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not hang the daemon
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode) or found.st_size > SECRET_MAX_BYTES:
            raise SecretError(f"{source} must be a plain file of at most {SECRET_MAX_BYTES} bytes")
        data = os.read(descriptor, SECRET_MAX_BYTES)
        return data.decode(json.detect_encoding(data), "replace").lstrip("\ufeff")
    finally:
        os.close(descriptor)
