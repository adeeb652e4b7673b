"""`probed reload`."""

import sys
from pathlib import Path

import click

from probed.cli.options import load_config
from probed.cli.remote import Remote, Unreachable, daemon_options
from probed.text import printable

WAIT_S = 90.0  # above the time that the daemon gives a config to load


@click.command()
@daemon_options
def reload(config: Path | None, url: str | None) -> None:
    """Have the running probed read its config again.

    \b
    Exit codes:
      0  the config is in force
      1  it is, but something needs attention, such as a unit that polkit does not cover
      2  probed does not answer
      3  the config is broken, and the old one stays in force
    """
    remote = Remote(config, url, WAIT_S)
    try:
        answer = remote.ask("POST", "reload")
    except Unreachable:
        if url is None and remote.where.settings is None:
            load_config(config)  # its mistakes may be why the daemon was not found
        raise
    count = answer["targets"]
    click.echo(f"Reloaded; probed watches {count} target{'' if count == 1 else 's'}.")
    for problem in answer["problems"]:
        click.echo(f"Problem: {printable(problem)}", err=True)
    sys.exit(1 if answer["problems"] else 0)
