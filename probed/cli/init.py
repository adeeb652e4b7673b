"""`probed init`: write a first config for the servers that run here, or add to one."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.options import as_root, config_file_option, config_name, read_config, refusal
from probed.config import ConfigError, Target
from probed.config.service import installed, service_of
from probed.text import printable

FOUND_NOTHING = 2


@click.command()
@config_file_option(
    "Where to write. Default: $PROBED_CONFIG, else the installed service's config, "
    "else /etc/probed as root, or ~/.config/probed.",
    dir_okay=False,
    envvar="PROBED_CONFIG",
)
@click.option(
    "-p",
    "--port",
    "ports",
    multiple=True,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Look at this local port and no others. Can be repeated.",
)
@click.option("--add", is_flag=True, help="Add new servers to the config, and keep the rest.")
@click.option("--force", is_flag=True, help="Replace an existing config, keeping it as FILE.bak.")
@click.option("-n", "--dry-run", is_flag=True, help="Print the config, and write nothing.")
def init(
    config: Path | None, ports: tuple[int, ...], add: bool, force: bool, dry_run: bool
) -> None:
    """Find the model servers on this machine, and write a config for them.

    Contacts only local ports that look like a model server's by their process, unit or number,
    and loads no model. Exits 2 if it finds none.
    """
    from probed.setup.layout import Layout, operators_config

    if add and force:
        raise Problem("--add keeps the config and --force replaces it; choose one")
    service = next(installed(), None)
    path = config or (service.config if service else operators_config() if add else None)
    path = path or Layout.of("system" if os.geteuid() == 0 else "user").config
    option = f" -c {shlex.quote(str(path))}" if config and not service_of(path) else ""
    if not dry_run and service_of(path) and not os.access(path.parent, os.W_OK):
        fix = as_root("--force" if force else "--add", *(f"--port {port}" for port in ports))
        raise Problem(f"no permission to change {config_name(path)}; {fix}")
    if add and os.path.lexists(path):
        _add(path, ports, option, dry_run=dry_run)
    else:
        _write(path, ports, option, force=force, dry_run=dry_run)


def _write(path: Path, ports: tuple[int, ...], option: str, *, force: bool, dry_run: bool) -> None:
    from probed.setup import SetupError
    from probed.setup.discover import starter
    from probed.setup.discover.servers import discover
    from probed.setup.steps import Write, apply

    exists = os.path.lexists(path)
    if exists and not (force or dry_run):
        raise Problem(
            f"{config_name(path)} exists; --add adds new servers to it, --force replaces it, "
            "and --dry-run only prints a new one"
        )

    discovery = discover(ports)
    for line in starter.report(discovery):
        click.echo(line, err=dry_run)
    if not discovery.found:
        raise Problem(starter.NOTHING_FOUND, FOUND_NOTHING)
    text = starter.config_text(discovery.found)
    if dry_run:
        click.echo(text, nl=False)
        return

    try:
        if exists:
            click.echo(f"Kept the old config as {path.replace(f'{path}.bak')}")
        apply(Write(path, text.encode(), "the config"))
    except (OSError, SetupError) as error:
        raise Problem(str(error)) from None
    install = _install(path, starter.targets(discovery.found).values())
    click.echo(f"Wrote {config_name(path)}\nNext: {install}{option}")


def _add(path: Path, ports: tuple[int, ...], option: str, *, dry_run: bool) -> None:
    from dataclasses import replace

    from probed.config.extend import CannotExtend
    from probed.setup.discover import adding, starter
    from probed.setup.discover.servers import discover
    from probed.setup.layout import Layout

    try:
        settings = read_config(path)
    except ConfigError as error:
        raise refusal(path, error) from None
    discovery, unwatched = discover(ports), []
    for found in discovery.found:
        if why := adding.why_not_new(found, settings):
            click.echo(printable(why), err=dry_run)
        else:
            unwatched.append(found)
    for line in starter.report(replace(discovery, found=tuple(unwatched)), settings.targets):
        click.echo(line, err=dry_run)
    if not discovery.found:
        raise Problem(f"{config_name(path)} is unchanged: {starter.NOTHING_FOUND}", FOUND_NOTHING)
    if not (new := starter.named(unwatched, settings.targets)):
        click.echo(f"Nothing is new, so {config_name(path)} is unchanged.", err=dry_run)
        return

    try:
        old = path.read_bytes()
        content = adding.extended(old, new)
        if dry_run:
            click.echo(f"Config: {config_name(path)}", err=True)
            click.echo(content, nl=False)
            return
        if not os.access(path, os.W_OK):
            raise CannotExtend("it is read-only to this user")
        adding.replace_file(path, old, content)
    except (CannotExtend, OSError) as error:
        raise Problem(
            f"cannot add to {config_name(path)}: {getattr(error, 'strerror', None) or error}. "
            "It is unchanged; copy the new targets from `probed init --dry-run`"
        ) from None
    click.echo(f"Added {', '.join(new)} to {config_name(path)}")
    added = starter.targets(unwatched).values()
    install = _install(path, [*settings.targets.values(), *added]) + option
    if not (service := service_of(path)):
        click.echo(f"Next: {install}")
        return
    reload = Layout.of(service.scope).command("reload").removesuffix(" --user")
    if any(target.unit or target.container for target in added):
        click.echo(f"Next: {install}\n  It lets probed restart them, and applies the config.")
        click.echo(f"  After an edit that names no new unit, `{reload}` is enough.")
    else:
        click.echo(f"Next: {reload}\n  If you give them a unit, run `{install}` instead.")


def _install(path: Path, targets: Iterable[Target]) -> str:
    from probed.setup.layout import Layout

    if service := service_of(path):
        return Layout.of(service.scope).command("install")
    scopes = {target.scope for target in targets if target.unit}
    return Layout.of("user" if scopes == {"user"} and os.geteuid() else "system").command("install")
