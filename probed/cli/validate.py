"""`probed validate`: check a config without touching a server."""

from pathlib import Path

import click

from probed.cli.options import config_option, load_config
from probed.config import find_config, unreadable_secrets
from probed.text import printable


@click.command()
@config_option
def validate(config: Path | None) -> None:
    """Check a config, and list every mistake with its fix.

    Exits 0 if the config is valid, else 3. A secret that cannot be read is only a warning, since
    the service may have secrets that this shell lacks.
    """
    path = find_config(config)
    settings = load_config(path)
    for warning in unreadable_secrets(settings):
        click.echo(f"Warning: {warning}", err=True)
    count = len(settings.targets)
    click.echo(f"{printable(str(path))} is valid: {count} target{'' if count == 1 else 's'}")
