"""The units, secrets and files that a config names. No I/O."""

from pathlib import Path

from probed.config import Settings, Target
from probed.config.secrets import named_secrets
from probed.control.systemd.names import resolve_unit


def units(target: Target) -> list[str]:
    """The target's unit names and `{model}` templates. Empty for `unit: auto`."""
    if target.unit is None or target.unit == "auto":
        return []
    return [target.unit] if isinstance(target.unit, str) else sorted(set(target.unit.values()))


def escalations(settings: Settings) -> set[str]:
    """The system units that targets name in `escalate_unit`."""
    targets = settings.targets.values()
    return {t.escalate_unit for t in targets if t.escalate_unit and t.scope == "system"}


def proxied(settings: Settings) -> list[Target]:
    return [target for target in settings.targets.values() if target.proxy]


def container_sockets(settings: Settings) -> set[str | None]:
    """The engine sockets that targets need. None stands for the default socket."""
    targets = settings.targets.values()
    return {t.container_socket for t in targets if t.container or t.container_socket}


def secret_variables(settings: Settings) -> list[str]:
    return sorted({variable for _, variable, _ in named_secrets(settings) if variable})


def secret_files(settings: Settings) -> list[Path]:
    return sorted({Path(file) for _, _, file in named_secrets(settings) if file})


def commands(settings: Settings) -> list[tuple[str, ...]]:
    each = (c for t in settings.targets.values() for c in (t.restart_command, t.status_command))
    return sorted(set(filter(None, each)))


def plain_files(settings: Settings) -> list[Path]:
    """The files, other than secrets, that the service opens: certificates and programs."""
    files = [target.ca_file for target in settings.targets.values()]
    if fleet := settings.fleet:
        files += [fleet.ca_file, fleet.cert_file, fleet.key_file]
    files += [command[0] for command in commands(settings) if "/" in command[0]]
    return sorted({Path(file) for file in files if file})


def unit_for(target: Target, model: str | None) -> str | None:
    """The unit that the config itself names for this model."""
    if target.unit is None or target.unit == "auto":
        return None
    return resolve_unit(target.unit, model)
