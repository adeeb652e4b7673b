"""`probed drill`: prove the whole way from a restart to an alert, before it is needed."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from probed.cli.errors import Problem
from probed.cli.remote import Remote, complete_target, daemon_options
from probed.model import Json
from probed.text import duration, printable

POLL_S = 0.25
FAILED = 1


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
      1  a step failed, or you said no
      2  probed does not answer
      3  it cannot begin, as when the target is paused or unhealthy
    """
    remote, route = Remote(config, url), ("targets", name, "drill")
    if not yes:
        _confirm(name, remote.ask("POST", *route, body={"dry_run": True})["unit"])
    progress = remote.ask("POST", *route)
    try:
        progress = _follow(remote, route, progress)
    except KeyboardInterrupt:
        with suppress(Problem):
            begun = remote.ask("DELETE", *route)["incident"]
            click.echo(f"\n{'The restart goes on' if begun else 'Nothing was restarted'}.")
        raise
    passed = progress["passed"]
    evidence = f" See: probed incidents {progress['incident']}" if progress["incident"] else ""
    click.echo(f"The drill {'passed' if passed else 'failed'}.{evidence}")
    sys.exit(0 if passed else FAILED)


def _confirm(name: str, unit: str) -> None:
    question = f"This restarts {printable(unit)}, and {name} is down until it has loaded. Go on?"
    try:
        agreed = click.confirm(question)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise Problem("there is nobody to ask; add --yes") from None
    if not agreed:
        click.echo("Nothing was restarted.")
        sys.exit(FAILED)


def _follow(remote: Remote, route: tuple[str, ...], progress: Json) -> Json:
    told, waiting = 0, ""
    while True:
        for step in progress["steps"][told:]:
            word, took = "ok" if step["ok"] else "FAIL", duration(step["took_s"])
            click.echo(f"{word:<5} {step['name']:<8} {took:>7}  {printable(step['detail'])}")
        told = len(progress["steps"])
        if not progress["running"]:
            return progress
        # The figures after a colon change with every look.
        if (why := progress["waiting"].partition(":")[0]) and why != waiting:
            click.echo(f"{'':<5} waiting: {printable(why)}")
            waiting = why
        time.sleep(POLL_S)
        progress = remote.ask("GET", *route)
