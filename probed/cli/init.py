"""`probed init`: write a first config for the servers that run here."""

import os
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.options import config_file_option

FOUND_NOTHING = 2


@click.command()
@config_file_option(
    "Where to write. Default: $PROBED_CONFIG, else /etc/probed as root, or ~/.config/probed.",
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
@click.option("--force", is_flag=True, help="Replace an existing config, keeping it as FILE.bak.")
@click.option("-n", "--dry-run", is_flag=True, help="Print the config, and write nothing.")
def init(config: Path | None, ports: tuple[int, ...], force: bool, dry_run: bool) -> None:
    """Find the model servers on this machine, and write a config for them.

    Contacts only local ports that look like a model server's by their process, unit or number,
    and loads no model. Exits 2 if it finds none.
    """
    import shlex

    from probed.setup import SetupError
    from probed.setup.discover import starter
    from probed.setup.discover.servers import discover
    from probed.setup.layout import Layout
    from probed.setup.steps import Write, apply

    path = config or Layout.of("system" if os.geteuid() == 0 else "user").config
    exists = os.path.lexists(path)
    if exists and not (force or dry_run):
        raise Problem(f"{path} exists; --force replaces it, and --dry-run only prints a new one")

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
    scopes = {t.scope for t in starter.targets(discovery.found).values() if t.unit}
    install = Layout.of("user" if scopes == {"user"} and os.geteuid() else "system")
    option = f" -c {shlex.quote(str(path))}" if config else ""
    click.echo(f"Wrote {path}\nNext: {install.command('install')}{option}")
