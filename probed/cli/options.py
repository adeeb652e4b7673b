"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from probed.cli.errors import Problem
from probed.config import ConfigError, Settings, find_config

NO_CONFIG = "no config found; name one with -c FILE, or write one with `probed init`"

Command = TypeVar("Command", bound=Callable[..., object])


def config_file_option(
    help: str, *, dir_okay: bool = True, **more: Any
) -> Callable[[Command], Command]:
    """`-c FILE`. Whoever opens the file says what is wrong with it, and gives the fix."""
    kind = click.Path(path_type=Path, readable=False, dir_okay=dir_okay)
    return click.option("-c", "--config", type=kind, metavar="FILE", help=help, **more)


def config_option(command: Command) -> Command:
    help = "The config. Default: $PROBED_CONFIG, then ~/.config/probed, then /etc/probed."
    return config_file_option(help)(command)


def load_config(given: Path | None) -> Settings:
    from probed.config.loader import load  # YAML and pydantic, which `probed check URL` never needs

    path = find_config(given)
    if path is None:
        raise Problem(NO_CONFIG)
    try:
        return load(path)
    except ConfigError as error:
        raise Problem(str(error)) from None
