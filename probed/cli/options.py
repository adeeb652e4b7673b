"""Options that several commands share."""

from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.config import ConfigError, Settings, find_config

config_option = click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The config. Default: $PROBED_CONFIG, then ~/.config/probed, then /etc/probed.",
)


def load_config(given: Path | None) -> Settings:
    from probed.config.loader import load  # YAML and pydantic, which `probed check URL` never needs

    path = find_config(given)
    if path is None:
        raise Problem("no config found; name one with -c FILE, or write one with `probed init`")
    try:
        return load(path)
    except ConfigError as error:
        raise Problem(str(error)) from None
