"""Options that several commands share."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import click

from probed.cli.errors import Problem
from probed.config import ConfigError, Settings, find_config
from probed.config.service import service_of
from probed.text import printable

NO_CONFIG = "no config found; name one with -c FILE, or write one with `probed init`"

Command = TypeVar("Command", bound=Callable[..., object])


def config_file_option(
    help: str, *, dir_okay: bool = True, **more: Any
) -> Callable[[Command], Command]:
    """`-c FILE`. Whoever opens the file says what is wrong with it, and gives the fix."""
    kind = click.Path(path_type=Path, readable=False, dir_okay=dir_okay)
    return click.option("-c", "--config", type=kind, metavar="FILE", help=help, **more)


def config_option(command: Command) -> Command:
    help = (
        "The config. Default: $PROBED_CONFIG, then the installed service's, "
        "then ~/.config/probed, then /etc/probed."
    )
    return config_file_option(help)(command)


def load_config(given: Path | None) -> Settings:
    """Says which file that is, unless it was typed."""
    path = find_config(given)
    if path is None:
        raise Problem(NO_CONFIG)
    try:
        settings = read_config(path)
    except ConfigError as error:
        raise refusal(path, error) from None
    say_config(given, path)
    return settings


def read_config(path: Path) -> Settings:
    """As the service would, if it is the service's. Raises ConfigError."""
    from probed.config.loader import load  # YAML and pydantic, which `probed check URL` never needs

    service = service_of(path)
    with service.surroundings() if service else nullcontext():
        return load(path)


def refusal(path: Path, error: ConfigError) -> Problem:
    if service_of(path) and is_closed(path):
        return Problem(f"no permission to read {config_name(path)}; {as_root()}")
    return Problem(str(error))


def is_closed(path: Path) -> bool:
    """Whether this user may not read it."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def as_root(*flags: str) -> str:
    from probed.setup.layout import with_sudo

    context = click.get_current_context(silent=True)
    verb = context.info_name if context else None
    return f"run `{with_sudo(' '.join([verb, *flags]))}`" if verb else "use sudo"


def config_name(path: Path) -> str:
    service = service_of(path)
    return printable(str(path)) + (f" (the {service.scope} service's config)" if service else "")


def say_config(given: Path | None, path: Path, remark: str = "") -> None:
    """Once for each command, and on stderr, so that it spoils no output. Not for a typed file."""
    context = click.get_current_context(silent=True)
    typed = given is not None and given != Path(os.environ.get("PROBED_CONFIG", ""))
    if context and not typed and not context.meta.get(__name__):
        context.meta[__name__] = True
        click.echo(f"Config: {config_name(path)}{remark}", err=True)
