"""`probed install` and `probed uninstall`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from probed.cli.errors import Problem
from probed.cli.options import config_file_option
from probed.config import ConfigError
from probed.setup import SetupError
from probed.text import printable

if TYPE_CHECKING:
    from probed.setup.layout import Layout
    from probed.setup.steps import Plan

FAILED = 2

_user = click.option("--user", is_flag=True, help="A user service, for your own units.")
_dry_run = click.option("-n", "--dry-run", is_flag=True, help="Print the plan, and change nothing.")


@click.command()
@config_file_option(
    "The config to install. Default: the service's own, else what `probed init` wrote or would."
)
@_user
@_dry_run
def install(config: Path | None, user: bool, dry_run: bool) -> None:
    """Run probed as a hardened service that may restart the configured units and no others.

    If a target has `proxy`, it also sets up `probed proxy` behind a socket unit.

    Run it again after adding a unit or upgrading. It keeps the service's config, unless told.
    Exits 2 if a step fails or the service does not come up, and 3 if it could not begin.
    """
    from probed.setup import service
    from probed.setup.install import verify
    from probed.setup.install.facts import gather
    from probed.setup.install.plan import install_plan
    from probed.setup.layout import PROXY_SERVICE, SERVICE

    with _refusals():
        layout = _layout("install", user, dry_run)
        if not dry_run:
            verify.require_systemd(layout)
        facts = gather(layout, config)
        plan = install_plan(facts)
    try:
        # The last step starts the daemon, which would report a rule that polkit has yet to read.
        _follow(plan, dry_run, lambda: verify.await_permission(facts, facts.account.name))
        if dry_run:
            return
        verify.verify(facts)
    except SetupError as error:
        unit = PROXY_SERVICE if PROXY_SERVICE in str(error) else SERVICE
        lines = service.last_lines(layout.scope, unit)
        journal = ["The service's journal ends:", *(f"  {line}" for line in lines)] if lines else []
        raise Problem("\n".join([str(error), *journal]), FAILED) from None
    settings = facts.config.settings
    click.echo(
        f"\nprobed is running, with {printable(str(layout.config))}.\n"
        f"See `probed status` or {service.address(settings)}/, "
        f"and check every link with `{layout.command('doctor').removesuffix(' --user')}`."
    )


@click.command()
@_user
@_dry_run
@click.option("--purge", is_flag=True, help="Also remove the config, the state and the user.")
def uninstall(user: bool, dry_run: bool, purge: bool) -> None:
    """Stop the services and remove what `probed install` wrote, but for the config and state."""
    from probed.setup.install.facts import has_service_user, read_files
    from probed.setup.install.plan import uninstall_plan

    with _refusals():
        layout = _layout("uninstall", user, dry_run)
    plan = uninstall_plan(
        layout,
        read_files(layout),
        has_state=layout.state_dir.is_dir(),
        has_user=has_service_user(layout),
        purge=purge,
    )
    if not plan.steps:
        click.echo(f"There is nothing to uninstall for the {layout.scope}.")
    try:
        _follow(plan, dry_run)
    except SetupError as error:
        raise Problem(str(error), FAILED) from None


def _layout(verb: str, user: bool, dry_run: bool) -> "Layout":
    from probed.setup.layout import Layout, operator

    layout, person = Layout.of("user" if user else "system"), operator()
    if user and person and person.pw_uid != os.geteuid():
        raise SetupError(f"--user is for your own units; run `{layout.command(verb)}` without sudo")
    if not user and not dry_run and os.geteuid():
        raise SetupError(
            f"this needs root; run `{layout.command(verb)}`, "
            f"or `probed {verb} --user` for your own units"
        )
    return layout


def _follow(plan: "Plan", dry_run: bool, before_last: Callable[[], object] | None = None) -> None:
    from probed.setup.steps import Write, apply

    if dry_run and plan.steps:
        click.echo("Dry run. This is what would be done, going by what this user can read:")
    try:
        for step in plan.steps:
            click.echo(printable(str(step)))
            if not dry_run:
                if before_last and step is plan.steps[-1]:
                    before_last()
                apply(step)
            elif isinstance(step, Write) and step.shown:
                for line in step.content.decode().splitlines():
                    click.echo(f"    | {printable(line)}".rstrip())
    finally:  # a note may well explain the failure
        if plan.notes:
            click.echo("\n" + "\n".join(map(printable, plan.notes)))


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (SetupError, ConfigError) as error:
        raise Problem(str(error)) from None
