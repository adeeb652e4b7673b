"""`probed validate`: check a config without touching a server."""

from pathlib import Path

import click

from probed.cli.errors import Problem


@click.command()
@click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The config. Default: $PROBED_CONFIG, then ~/.config/probed, then /etc/probed.",
)
def validate(config: Path | None) -> None:
    """Check a config, and list every mistake with its fix.

    Exits 0 if the config is valid, else 3. A secret that cannot be read is only a warning, since
    the service may have secrets that this shell lacks.
    """
    from probed.config import ConfigError, find_config, unreadable_secrets
    from probed.config.loader import load
    from probed.text import printable

    path = find_config(config)
    if path is None:
        raise Problem("no config found; name one with -c FILE, or write one with `probed init`")
    try:
        settings = load(path)
    except ConfigError as error:
        raise Problem(str(error)) from None
    for warning in unreadable_secrets(settings):
        click.echo(f"Warning: {warning}", err=True)
    count = len(settings.targets)
    click.echo(f"{printable(str(path))} is valid: {count} target{'' if count == 1 else 's'}")
