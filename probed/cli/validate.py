"""`probed validate`: check a config without touching a server."""

from collections.abc import Iterator
from contextlib import suppress
from filecmp import cmp
from pathlib import Path

import click

from probed.cli import Problem
from probed.cli.options import (
    NO_CONFIG,
    as_root,
    config_name,
    config_option,
    read_config,
    service_variables,
)
from probed.config import Settings, find_config, unreadable_secrets
from probed.config.paths import environment, installed, service_of, user_config
from probed.config.secrets import named_secrets
from probed.text import printable


@click.command()
@config_option
def validate(config: Path | None) -> None:
    """Check a config, and list every mistake with its fix.

    Exits 0 if the config is valid, else 3. A secret that cannot be read is only a warning. The
    installed service's config is checked with the service's environment, not this shell's.
    """
    if (path := find_config(config)) is None:
        raise Problem(NO_CONFIG)
    for unused in _unused_copies(path):
        click.echo(f"Warning: {printable(unused)}", err=True)
    settings = read_config(path)
    for warning in _secret_warnings(path, settings):
        click.echo(f"Warning: {warning}", err=True)
    count = len(settings.targets)
    click.echo(f"{config_name(path)} is valid: {count} target{'' if count == 1 else 's'}")


def _unused_copies(path: Path) -> Iterator[str]:
    """Warn of a config that `init` left in a home folder, and that the service does not read."""
    from probed.setup.layout import sudo_users_config

    live = service_of(path)
    if (service := live or next(installed(), None)) is None:
        return
    for copy in sorted({user_config(), sudo_users_config() or user_config()}):
        with suppress(OSError):
            leftover = copy.is_file() and not service_of(copy)
            if leftover and (live or copy.samefile(path)) and not cmp(copy, service.config, False):
                yield f"{copy} is not used: the service reads {service.config}, which differs"


def _secret_warnings(path: Path, settings: Settings) -> list[str]:
    variables, unknown = service_variables(path, settings), []
    if variables is None:
        unknown = [f"the secrets in the service's environment were not checked; {as_root()}"]
        variables = {name: "-" for _, name, _ in named_secrets(settings) if name}
    with environment(variables):
        return unreadable_secrets(settings) + unknown
