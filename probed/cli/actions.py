"""Commands that tell the daemon to act: `pause`, `resume`, `rebaseline`, `reload` and `drill`."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli.options import Command, follow_up, is_closed, load_config, seconds
from probed.cli.remote import Remote, Unreachable, complete_target, daemon_options
from probed.cli.terminal import clock
from probed.client.api import route
from probed.model import Json
from probed.model.status import State
from probed.model.units import Hold
from probed.text import clip, duration, printable, quote

RELOAD_WAIT_S = 90.0  # longer than the daemon waits for a config to load
DRILL_POLL_S = 0.25
DRILL_FAILED = 1  # the exit code
NAMES_MAX_CHARS = 300  # of the list of targets in an error


def _names_or_all(command: Command) -> Command:
    command = click.option("--all", "every", is_flag=True, help="Every target.")(command)
    names = click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=complete_target)
    return names(command)


@click.command()
@_names_or_all
@click.option(
    "--for", "span", default="1h", show_default=True, metavar="DURATION", help="Such as 30m or 2d."
)
@click.option("--mute", is_flag=True, help="Send no new alerts either.")
@daemon_options
def pause(
    names: tuple[str, ...], every: bool, span: str, mute: bool, config: Path | None, url: str | None
) -> None:
    """Keep probed from restarting targets for a while.

    Probes go on. The pause ends by itself or with `resume`, but not when probed is restarted.
    """
    for_s = seconds("--for", span)
    remote, body = Remote(config, url), {"for": for_s, "mute": mute}
    held = "restarts and alerts" if mute else "restarts"
    for name in _target_names(remote, names, every):
        target = _act(remote, name, "pause", body)
        end = f", until {clock(target['paused_until'])}" if target["paused_until"] else ""
        click.echo(f"{name}: {held} paused for {duration(for_s)}{end}. Probing goes on.")
        if _held_beyond_pause(target):
            click.echo(f"  The end of the pause brings no restart. {_why_no_restart(target)}")
            if target["advice"]:
                click.echo(f"  {printable(target['advice'])}")
    resume = follow_up("resume", *(names or ["--all"]))
    click.echo(f"To end the pause sooner, run `{resume}`.")


def _held_beyond_pause(target: Json) -> bool:
    """`hold_until` is when the last of a target's holds ends, or None if one has no end."""
    if not (target["hold"] and target["paused_until"] and target["hold_until"]):
        return bool(target["hold"] and target["paused_until"])
    held, paused = (datetime.fromisoformat(target[key]) for key in ("hold_until", "paused_until"))
    return (held - paused).total_seconds() > 1


def _why_no_restart(target: Json) -> str:
    when = f"before {clock(target['hold_until'])}" if target["hold_until"] else "for now"
    return f"No restart {when}: {printable(target['hold_reason'] or target['hold'])}."


@click.command()
@_names_or_all
@click.option(
    "--refill",
    is_flag=True,
    help="Forget recent restarts, so that neither `max_restarts` nor `cooldown` delays the next.",
)
@daemon_options
def resume(
    names: tuple[str, ...], every: bool, refill: bool, config: Path | None, url: str | None
) -> None:
    """End a pause or, with --refill, retry after probed gave up."""
    remote = Remote(config, url)
    for name in _target_names(remote, names, every):
        target = _act(remote, name, "resume", {"refill": refill})
        state = "still failing" if target["state"] == State.GAVE_UP else target["state"]
        click.echo(f"{name}: resumed{', with a full restart budget' * refill}. It is {state}.")
        if target["hold"]:
            click.echo(f"  {_why_no_restart(target)}")
        elif target["state"] == State.UNHEALTHY:
            click.echo("  probed checks it again now, and may restart it if it still fails.")
        # Without an end, something else holds it too, or `max_restarts` is 0.
        if target["hold"] in {Hold.BUDGET, Hold.COOLDOWN} and target["hold_until"]:
            click.echo(f"  To allow one sooner, run `{follow_up('resume', name, '--refill')}`.")


def _target_names(remote: Remote, names: tuple[str, ...], every: bool) -> list[str]:
    """The targets to act on. All are checked first, so a misspelt name leaves nothing half done."""
    if names and every:
        raise Problem("give either the names of targets or --all, not both")
    if len(names) == 1:
        return list(names)
    known = remote.status()["targets"]
    if not (names or every):
        raise Problem(f"name a target, or add --all. {_targets_are(known)}")
    _require_known(names, known)
    return list(dict.fromkeys(names or known))


def _act(remote: Remote, name: str, action: str, body: Json | None = None) -> Json:
    """Ask the daemon to act on a target. If the name is wrong, the error has the right ones."""
    try:
        return remote.ask("POST", route("targets", name, action), body)
    except Problem as error:
        if error.exit_code == USAGE_ERROR:
            _require_known([name], remote.status()["targets"])
        raise


def _require_known(names: Iterable[str], known: Json) -> None:
    if unknown := ", ".join(quote(name) for name in names if name not in known):
        raise Problem(f"unknown target {unknown}; nothing was changed. {_targets_are(known)}")


def _targets_are(known: Json) -> str:
    return f"The targets are: {printable(clip(', '.join(known), NAMES_MAX_CHARS))}"


@click.command()
@click.argument("name", shell_complete=complete_target)
@daemon_options
def rebaseline(name: str, config: Path | None, url: str | None) -> None:
    """Learn a target's usual speed and replies anew.

    Use it after a deliberate change of weights, settings or hardware has raised a `drift` or `slow`
    warning. It also forgets any GPU that is no longer listed, so use it after removing one.
    """
    _act(Remote(config, url), name, "rebaseline")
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
    """Test restarts and alerts, by restarting a healthy server.

    It waits for users' requests to finish, restarts the real server, confirms a good reply, and
    sends the usual alerts, marked as a drill. It does not count towards `max_restarts`.

    \b
    Exit codes:
      0  every step passed
      1  a step failed, or you answered no
      2  probed does not answer
      3  it cannot begin, as when the target is paused or unhealthy
    """
    remote, path = Remote(config, url), route("targets", name, "drill")
    if not yes:
        _confirm_drill(name, _act(remote, name, "drill", {"dry_run": True})["unit"])
    progress = _act(remote, name, "drill")
    try:
        progress = _follow_drill(remote, path, progress)
    except KeyboardInterrupt:
        with suppress(Problem):
            begun = remote.ask("DELETE", path)["incident"]
            click.echo(f"\n{'The restart goes on' if begun else 'Nothing was restarted'}.")
        raise
    passed = progress["passed"]
    incident = progress["incident"]
    evidence = f" For the details, run `{follow_up('incidents', incident)}`." if incident else ""
    click.echo(f"The drill {'passed' if passed else 'failed'}.{evidence}")
    sys.exit(0 if passed else DRILL_FAILED)


def _confirm_drill(name: str, unit: str) -> None:
    question = f"This restarts {printable(unit)}, and {name} is down until it has loaded. Go on?"
    try:
        agreed = click.confirm(question)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        click.echo()  # ends the question's line
        again = follow_up("drill", name, "--yes")
        raise Problem(f"no answer, so nothing was restarted. To go ahead, run `{again}`") from None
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
