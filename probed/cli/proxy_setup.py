"""`probed proxy add` and `probed proxy remove`.

The running proxy imports this module too, so each command imports what it needs only when it runs.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli.options import Command

if TYPE_CHECKING:
    from probed.setup.move import MovePlan

INTERRUPTED = 130  # the exit code

_PUT_BACK = "Everything is as it was before."


def _arguments(command: Command) -> Command:
    dry_run = click.option(
        "-n", "--dry-run", is_flag=True, help="Print the plan, and change nothing."
    )
    user = click.option("--user", is_flag=True, help="For the user service, and your own units.")
    return click.argument("name")(user(dry_run(command)))


@click.command()
@_arguments
def add(name: str, user: bool, dry_run: bool) -> None:
    """Put the proxy in front of a target, at the address that its clients use.

    Moves Ollama to a loopback port, which restarts it, and checks the result. For another server,
    it says what to change. Exits 2 if a step failed and was undone, and 3 if it could not begin.
    """
    from probed.cli.setup import chosen_layout, exit_on_error
    from probed.setup import SetupError, move
    from probed.setup.move.checks import check_proxy

    with exit_on_error(USAGE_ERROR):
        layout = chosen_layout(f"proxy add {name}", user, dry_run)
        with move.only_move(layout):
            planned = move.plan_add(layout, name)
            settings = planned.facts.config.settings
            target = settings.targets[name]
            done = f"{name} is behind the proxy: {target.proxy} reaches {target.url}."
            with suppress(SetupError):  # installing again may well cure it
                if not planned.moves:
                    check_proxy(layout, settings, target)
                    click.echo(f"{done} Nothing was changed.")
                    return
            done += f"\nTo undo that, run `{layout.command(f'proxy remove {name}')}`."
            _carry_out(planned, dry_run, done, lambda: check_proxy(layout, settings, target))


@click.command()
@_arguments
def remove(name: str, user: bool, dry_run: bool) -> None:
    """Remove a target's proxy, so that its clients reach the server directly.

    Gives Ollama its old address back, which restarts it. For another server, it says what to
    change. The exit codes are those of `add`.
    """
    from probed.cli.setup import chosen_layout, exit_on_error
    from probed.setup import move

    with exit_on_error(USAGE_ERROR):
        layout = chosen_layout(f"proxy remove {name}", user, dry_run)
        with move.only_move(layout):
            if planned := move.plan_remove(layout, name):
                url = planned.facts.config.settings.targets[name].url
                _carry_out(planned, dry_run, f"{name} is at {url}, with no proxy.", lambda: None)
            else:
                click.echo(f"{name} has no proxy. Nothing was changed.")


def _carry_out(planned: "MovePlan", dry_run: bool, done: str, check: Callable[[], None]) -> None:
    """Apply the plan and check the result, or else put everything back."""
    from probed.cli.setup import STEP_FAILED, show_notes, show_plan, show_step, with_journal
    from probed.setup import SetupError
    from probed.setup.install import await_permission, verify
    from probed.setup.move.rollback import Rollback, interruptible

    plan, facts = planned.plan, planned.facts
    if dry_run:
        show_plan(plan)
        return
    rollback = Rollback(facts.layout, planned.old_server)
    with interruptible():
        try:
            for step in plan.steps:
                show_step(step)
                if step is plan.steps[-1]:  # it starts the daemon, which needs its rights by then
                    await_permission(facts, facts.account.name)
                rollback.apply(step)
            verify(facts)
            check()
        except BaseException as error:
            why = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
            try:
                # Read the journal first, since the rollback fills it.
                why = with_journal(facts.layout, error) if isinstance(error, SetupError) else why
                click.echo("\nThat did not work. Putting everything back:")
            finally:
                left = rollback.undo(show_step)
            outcome = ["Not everything could be put back:", *left] if left else [_PUT_BACK]
            if not isinstance(error, SetupError | KeyboardInterrupt):
                click.echo("\n".join(outcome), err=True)
                raise
            code = STEP_FAILED if left or isinstance(error, SetupError) else INTERRUPTED
            raise Problem("\n".join([why, *outcome]), code) from None
    show_notes(plan)
    click.echo(f"\n{done}")
