"""`probed package-hook`, which only the scripts in packaging/scripts call."""

import sys

import click

from probed.cli import Problem
from probed.cli.setup import STEP_FAILED
from probed.setup import SetupError
from probed.setup.layout import Layout
from probed.setup.move import give_back
from probed.setup.package import read_machine
from probed.setup.package.plan import installed_plan, removal_plan
from probed.setup.steps import apply
from probed.text import printable


@click.command(hidden=True)
@click.argument("event", type=click.Choice(["installed", "removing"]))
def package_hook(event: str) -> None:
    """Bring the services in line with the package. Exits 2 if a step fails."""
    layout, failed = Layout.of("system"), False
    machine = read_machine(layout)
    if not machine.program.packaged:
        raise Problem("this probed is not from the package; use `probed install` or `uninstall`")
    removing = event == "removing"
    plan = removal_plan(machine, give_back(layout)) if removing else installed_plan(machine)
    for step in plan.steps:
        click.echo(printable(str(step)))
        try:
            apply(step)
        except SetupError as error:  # go on, or a server may not get its port back
            click.echo(printable(str(error)), err=True)
            failed = True
    for note in plan.notes:
        click.echo(printable(note))
    sys.exit(STEP_FAILED if failed else 0)
