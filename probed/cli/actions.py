"""`probed pause`, `resume` and `rebaseline`."""

from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.options import Command
from probed.cli.remote import Remote, complete_target, daemon_options
from probed.cli.when import clock
from probed.config import parse_duration
from probed.model.units import Hold
from probed.text import duration, quote


def _names_or_all(command: Command) -> Command:
    command = click.option("--all", "every", is_flag=True, help="Every target.")(command)
    names = click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_target)
    return names(command)


@click.command()
@_names_or_all
@click.option(
    "--for", "span", default="1h", show_default=True, metavar="DURATION", help="Such as 30m or 2d."
)
@click.option("--mute", is_flag=True, help="Hold back new alerts too.")
@daemon_options
def pause(
    names: tuple[str, ...], every: bool, span: str, mute: bool, config: Path | None, url: str | None
) -> None:
    """Hold back restarts of targets for a while.

    Probes go on. The pause outlasts a restart of probed, and ends by itself or with `resume`.
    """
    try:
        for_s = parse_duration(span)
    except ValueError as error:
        raise Problem(f"--for: {error}") from None
    remote, body = Remote(config, url), {"for": for_s, **({"mute": True} if mute else {})}
    held = "restarts and alerts" if mute else "restarts"
    for name in _chosen(remote, names, every):
        target = remote.ask("POST", "targets", name, "pause", body=body)
        end = f", until {clock(target['paused_until'])}" if target["paused_until"] else ""
        click.echo(f"{name}: {held} paused for {duration(for_s)}{end}. Probing goes on.")


@click.command()
@_names_or_all
@click.option("--refill", is_flag=True, help="Give back the restart budget, and end the cooldown.")
@daemon_options
def resume(
    names: tuple[str, ...], every: bool, refill: bool, config: Path | None, url: str | None
) -> None:
    """End a pause. With --refill, let probed try again after it gave up."""
    remote = Remote(config, url)
    for name in _chosen(remote, names, every):
        target = remote.ask("POST", "targets", name, "resume", body={"refill": refill})
        if refill and "muted" not in target:
            raise Problem("the running probed is too old to refill a budget; restart it first")
        said = f"{name}: resumed{', with a full restart budget' * refill}; it is {target['state']}."
        if target["hold"] in {Hold.BUDGET, Hold.COOLDOWN}:
            said += f" Its restart waits for the {target['hold']}, unless you add --refill."
        click.echo(said)


def _chosen(remote: Remote, names: tuple[str, ...], every: bool) -> list[str]:
    """Checked first, so that a misspelt name leaves nothing half done."""
    if bool(names) == every:
        raise Problem("give either the names of targets or --all")
    if len(names) == 1:
        return list(names)
    known = remote.ask("GET", "status")["targets"]
    if unknown := [quote(name) for name in names if name not in known]:
        raise Problem(f"unknown target {', '.join(unknown)}; nothing was changed")
    return list(dict.fromkeys(names or known))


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
