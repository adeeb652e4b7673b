"""`probed pause`, `resume` and `rebaseline`."""

from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.remote import Remote, complete_target, daemon_options
from probed.cli.when import clock
from probed.config import parse_duration
from probed.text import duration


@click.command()
@click.argument("name", shell_complete=complete_target)
@click.option(
    "--for", "span", default="1h", show_default=True, metavar="DURATION", help="Such as 30m or 2d."
)
@daemon_options
def pause(name: str, span: str, config: Path | None, url: str | None) -> None:
    """Hold back restarts of a target for a while.

    Probes and alerts go on. The pause outlasts a restart of probed, and ends by itself or with
    `probed resume NAME`.
    """
    try:
        for_s = parse_duration(span)
    except ValueError as error:
        raise Problem(f"--for: {error}") from None
    target = Remote(config, url).ask("POST", "targets", name, "pause", body={"for": for_s})
    end = f", until {clock(target['paused_until'])}" if target["paused_until"] else ""
    click.echo(f"{name}: restarts paused for {duration(for_s)}{end}. Probing goes on.")


@click.command()
@click.argument("name", shell_complete=complete_target)
@daemon_options
def resume(name: str, config: Path | None, url: str | None) -> None:
    """End a pause, or try again after probed gave up."""
    target = Remote(config, url).ask("POST", "targets", name, "resume")
    click.echo(f"{name}: resumed; it is {target['state']}.")


@click.command()
@click.argument("name", shell_complete=complete_target)
@daemon_options
def rebaseline(name: str, config: Path | None, url: str | None) -> None:
    """Forget a target's baseline and learn it anew.

    Use it after a deliberate change of weights, settings or hardware has raised a `drift` or `slow`
    warning.
    """
    Remote(config, url).ask("POST", "targets", name, "rebaseline")
    click.echo(f"{name}: baseline forgotten; the next good probes set a new one.")
