"""The units, secrets and files that a config names. No I/O."""

from collections.abc import Iterator
from pathlib import Path

from probed.config import Settings, Target


def units(target: Target) -> list[str]:
    """Names and templates. `auto` names none."""
    if target.unit is None or target.unit == "auto":
        return []
    return [target.unit] if isinstance(target.unit, str) else sorted(set(target.unit.values()))


def secret_variables(settings: Settings) -> list[str]:
    return sorted({variable for variable, _ in _secrets(settings) if variable})


def secret_files(settings: Settings) -> list[Path]:
    return sorted({Path(file) for _, file in _secrets(settings) if file})


def commands(settings: Settings) -> list[tuple[str, ...]]:
    each = (c for t in settings.targets.values() for c in (t.restart_command, t.status_command))
    return sorted(set(filter(None, each)))


def plain_files(settings: Settings) -> list[Path]:
    """Those that the service must open itself: certificates, and the programs of commands."""
    files = [target.ca_file for target in settings.targets.values()]
    if fleet := settings.fleet:
        files += [fleet.ca_file, fleet.cert_file, fleet.key_file]
    files += [command[0] for command in commands(settings) if "/" in command[0]]
    return sorted({Path(file) for file in files if file})


def _secrets(settings: Settings) -> Iterator[tuple[str | None, str | None]]:
    for target in settings.targets.values():
        yield target.api_key_env, target.api_key_file
    for receiver in settings.notify:
        yield receiver.url_env, receiver.url_file
        yield receiver.token_env, receiver.token_file
    if settings.fleet:
        yield settings.fleet.password_env, settings.fleet.password_file
