"""What several commands share: options, and finding, loading and naming the config."""

import filecmp
import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from probed.cli import ARGUMENTS, Problem
from probed.config import ConfigError, Settings, find_config, parse_duration
from probed.config.paths import installed, service_of, user_config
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
    """Find and load the config, and name it if another could be meant. Raises Problem."""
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
    """Advice to run the current command again with sudo: as it was typed, or with `flags`."""
    from probed.setup.layout import with_sudo

    if (context := click.get_current_context(silent=True)) is None:
        return "use sudo"
    typed = shlex.join(context.meta.get(ARGUMENTS, ()))
    command = typed if typed and not flags else " ".join([context.info_name or "", *flags])
    return f"run `{with_sudo(printable(command))}`"


def follow_up(*words: str) -> str:
    """How to type another command for the same daemon: with this one's sudo, -c and --url."""
    from probed.setup.layout import with_sudo

    given = click.get_current_context().params
    for flag, name in (("-c", "config"), ("--url", "url")):
        words += (flag, str(given[name])) if given.get(name) else ()
    command = printable(shlex.join(words))
    under_sudo = os.geteuid() == 0 and os.environ.get("SUDO_USER")
    return with_sudo(command) if under_sudo else f"probed {command}"


def config_name(path: Path) -> str:
    service = service_of(path)
    return printable(str(path)) + (f" (the {service.scope} service's config)" if service else "")


def announce_config(given: Path | None, path: Path, remark: str = "") -> None:
    """Name the config once, on stderr, if it cannot be used or the reader may expect another."""
    context = click.get_current_context(silent=True)
    typed = given is not None and given != Path(os.environ.get("PROBED_CONFIG", ""))
    if not context or typed or context.meta.get(__name__):
        return
    if other := _rival(path):
        remark += f"; {config_name(other)} is not used here"
    if remark:
        context.meta[__name__] = True
        click.echo(f"Config: {config_name(path)}{remark}", err=True)


def _rival(path: Path) -> Path | None:
    """Another service's config, or a copy in a home folder that was edited after this file."""
    from probed.setup.layout import sudo_users_config

    for service in installed():
        if os.path.realpath(service.config) != os.path.realpath(path):
            return service.config
    copy = sudo_users_config() or user_config()
    with suppress(OSError):
        if copy.stat().st_mtime > path.stat().st_mtime and not filecmp.cmp(copy, path, False):
            return copy
    return None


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
