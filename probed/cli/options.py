"""What several commands share: options, and finding, loading and naming the config."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import click

from probed.cli import Problem
from probed.config import ConfigError, Settings, find_config, parse_duration
from probed.config.paths import service_of
from probed.config.secrets import named_secrets
from probed.text import printable

NO_CONFIG = "no config found; name one with -c FILE, or write one with `probed init`"

Command = TypeVar("Command", bound=Callable[..., object])


def config_file_option(
    help: str, *, dir_okay: bool = True, **more: Any
) -> Callable[[Command], Command]:
    """The `-c FILE` option. click does not check the file, since the loader's errors say more."""
    kind = click.Path(path_type=Path, readable=False, dir_okay=dir_okay)
    return click.option("-c", "--config", type=kind, metavar="FILE", help=help, **more)


def config_option(command: Command) -> Command:
    help = (
        "The config. Default: $PROBED_CONFIG, then the installed service's, "
        "then ~/.config/probed, then /etc/probed."
    )
    return config_file_option(help)(command)


def seconds(option: str, text: str) -> float:
    """Parse an option's duration, such as 30m."""
    try:
        return parse_duration(text)
    except ValueError as error:
        raise Problem(f"{option}: {error}") from None


def load_config(given: Path | None) -> Settings:
    """Find and load the config, and announce which file it is. Raises Problem."""
    if (path := find_config(given)) is None:
        raise Problem(NO_CONFIG)
    settings = read_config(path)
    announce_config(given, path)
    return settings


def read_config(path: Path) -> Settings:
    """Load a config, in the service's environment if it is the service's. Raises Problem."""
    from probed.config.loader import load  # imports YAML, which `probed check URL` does not need

    service = service_of(path)
    try:
        with service.surroundings() if service else nullcontext():
            return load(path)
    except ConfigError as error:
        raise config_problem(path, error) from None


def config_problem(path: Path, error: ConfigError) -> Problem:
    if service_of(path) and is_closed(path):
        return Problem(f"no permission to read {config_name(path)}; {as_root()}")
    return Problem(str(error))


def is_closed(path: Path) -> bool:
    """Whether this user lacks the permission to read the file."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def as_root(*flags: str) -> str:
    """Advice to run the current command again with sudo."""
    from probed.setup.layout import with_sudo

    context = click.get_current_context(silent=True)
    verb = context.info_name if context else None
    return f"run `{with_sudo(' '.join([verb, *flags]))}`" if verb else "use sudo"


def config_name(path: Path) -> str:
    service = service_of(path)
    return printable(str(path)) + (f" (the {service.scope} service's config)" if service else "")


def announce_config(given: Path | None, path: Path, remark: str = "") -> None:
    """Say once, on stderr, which config is used, unless the user named it with -c."""
    context = click.get_current_context(silent=True)
    typed = given is not None and given != Path(os.environ.get("PROBED_CONFIG", ""))
    if context and not typed and not context.meta.get(__name__):
        context.meta[__name__] = True
        click.echo(f"Config: {config_name(path)}{remark}", err=True)


def service_variables(path: Path, settings: Settings) -> dict[str, str | None] | None:
    """The secret variables that the config names, with the values that systemd gives the service.

    Empty if no service reads this config, and None if this user may not see them.
    """
    names = {name for _, name, _ in named_secrets(settings) if name}
    in_service = "MAINPID" in os.environ  # run by the unit's ExecReload, which has them already
    if not names or in_service or not (installed := service_of(path)):
        return {}
    from probed.setup.service import find_service  # it runs systemctl

    service = find_service(installed.scope)
    if service is None or service.variables is None:
        return None
    return {name: service.variables.get(name) for name in names}
