"""Commands that tell the daemon to act: `pause`, `resume`, `rebaseline`, `reload` and `drill`."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from probed.cli import Problem
from probed.cli.options import Command, is_closed, load_config, seconds
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.cli.terminal import clock
from probed.client.api import route
from probed.model import Json
from probed.model.units import Hold
from probed.text import duration, printable, quote

RELOAD_WAIT_S = 90.0  # longer than the daemon waits for a config to load
DRILL_POLL_S = 0.25
DRILL_FAILED = 1  # the exit code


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
    for_s = seconds("--for", span)
    remote, body = Remote(config, url), {"for": for_s, "mute": mute}
    held = "restarts and alerts" if mute else "restarts"
    for name in _target_names(remote, names, every):
        target = remote.ask("POST", route("targets", name, "pause"), body)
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
    for name in _target_names(remote, names, every):
        target = remote.ask("POST", route("targets", name, "resume"), {"refill": refill})
        line = f"{name}: resumed{', with a full restart budget' * refill}; it is {target['state']}."
        if target["hold"] in {Hold.BUDGET, Hold.COOLDOWN}:
            line += f" Its restart waits for the {target['hold']}, unless you add --refill."
        click.echo(line)


def _target_names(remote: Remote, names: tuple[str, ...], every: bool) -> list[str]:
    """The targets to act on. All are checked first, so a misspelt name leaves nothing half done."""
    if bool(names) == every:
        raise Problem("give either the names of targets or --all")
    if len(names) == 1:
        return list(names)
    known = remote.status()["targets"]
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
    Remote(config, url).ask("POST", route("targets", name, "rebaseline"))
    click.echo(f"{name}: baseline forgotten; the next good probes set a new one.")


@click.command()
@daemon_options
def reload(config: Path | None, url: str | None) -> None:
    """Have the running probed read its config again.

    \b
    Exit codes:
      0  the config is in force
      1  it is, but something needs attention, such as a proxy whose new port is taken
      2  probed does not answer
      3  the config is broken, and the old one stays in force
    """
    remote = Remote(config, url, RELOAD_WAIT_S)
    try:
        answer = remote.ask("POST", route("reload"))
    except Problem as error:
        path = remote.location.config
        no_token = remote.token is None and path is not None and not is_closed(path)
        if url is None and (isinstance(error, Unreachable) or no_token):
            load_config(config)  # raises if a broken config is why either was not found
        raise
    count = answer["targets"]
    click.echo(f"Reloaded; probed watches {count} target{'' if count == 1 else 's'}.")
    for problem in answer["problems"]:
        click.echo(f"Problem: {printable(problem)}", err=True)
    sys.exit(1 if answer["problems"] else 0)


@click.command()
@click.argument("name", shell_complete=complete_target)
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@daemon_options
def drill(name: str, yes: bool, config: Path | None, url: str | None) -> None:
    """Restart a sound server, to prove that probed can heal it and tell you.

    It waits for users' turns, restarts the real unit, confirms a good reply, and sends the usual
    alerts, marked as a drill. It spends no restart budget.

    \b
    Exit codes:
      0  every step passed
      1  a step failed, or you line no
      2  probed does not answer
      3  it cannot begin, as when the target is paused or unhealthy
    """
    remote, path = Remote(config, url), route("targets", name, "drill")
    if not yes:
        _confirm_drill(name, remote.ask("POST", path, {"dry_run": True})["unit"])
    progress = remote.ask("POST", path)
    try:
        progress = _follow_drill(remote, path, progress)
    except KeyboardInterrupt:
        with suppress(Problem):
            begun = remote.ask("DELETE", path)["incident"]
            click.echo(f"\n{'The restart goes on' if begun else 'Nothing was restarted'}.")
        raise
    passed = progress["passed"]
    evidence = f" See: probed incidents {progress['incident']}" if progress["incident"] else ""
    click.echo(f"The drill {'passed' if passed else 'failed'}.{evidence}")
    sys.exit(0 if passed else DRILL_FAILED)


def _confirm_drill(name: str, unit: str) -> None:
    question = f"This restarts {printable(unit)}, and {name} is down until it has loaded. Go on?"
    try:
        agreed = click.confirm(question)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise Problem("there is nobody to ask; add --yes") from None
    if not agreed:
        click.echo("Nothing was restarted.")
        sys.exit(DRILL_FAILED)


def _follow_drill(remote: Remote, path: str, progress: Json) -> Json:
    """Print each step as it ends, and return the final state."""
    printed, waiting = 0, None
    while True:
        for step in progress["steps"][printed:]:
            word, took = "ok" if step["ok"] else "FAIL", duration(step["took_s"])
            click.echo(f"{word:<5} {step['name']:<8} {took:>7}  {printable(step['detail'])}")
        printed = len(progress["steps"])
        if not progress["running"]:
            return progress
        # The sentence has figures that change at every poll, so print it once for each hold.
        if progress["waiting"] and waiting != (printed, progress["hold"]):
            click.echo(f"{'':<5} waiting: {printable(progress['waiting'])}")
            waiting = (printed, progress["hold"])
        time.sleep(DRILL_POLL_S)
        progress = remote.ask("GET", path)
