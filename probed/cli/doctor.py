"""`probed doctor`: check each link between a config and a restart."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from probed.cli.errors import Problem
from probed.cli.options import NO_CONFIG, config_file_option
from probed.config import ConfigError
from probed.text import printable, redact

if TYPE_CHECKING:
    from probed.setup.doctor.checks import Diagnosis
    from probed.setup.doctor.run import Doctor

_WORDS = (("ok  ", "green"), ("warn", "yellow"), ("FAIL", "red"))  # by grade


@click.command()
@config_file_option(
    "The config. Default: $PROBED_CONFIG, then the service's, then the usual places.",
    envvar="PROBED_CONFIG",
)
@click.option("--send-test", is_flag=True, help="Send a test alert to each receiver.")
def doctor(config: Path | None, send_test: bool) -> None:
    """Check the service and each server, key, model, unit, permission, etcd and receiver.

    Prints the fix for each fault. Restarts nothing and loads no model. For a system service, run
    it with sudo.

    \b
    Exit codes:
      0  all is well
      1  a warning, or a link could not be checked
      2  a fault
      3  a usage or config error
    """
    import asyncio

    from probed.config.loader import load
    from probed.setup.doctor.run import Doctor
    from probed.setup.install.chosen import load_as_service
    from probed.setup.layout import operators_config
    from probed.setup.service import service_for
    from probed.transport import LocalError

    service = service_for(config)
    path = service.config if service else config or operators_config()
    if path is None:
        raise Problem(NO_CONFIG)
    try:
        settings = load_as_service(path, service.layout) if service else load(path)
        click.echo(f"Config: {printable(str(path))} is valid")
        grades = asyncio.run(_report(Doctor(settings, service), send_test))
    except (ConfigError, LocalError) as error:
        raise Problem(str(error)) from None
    counts = ((grades.count(2), "fault"), (grades.count(1), "warning"))
    found = ", ".join(f"{n} {word}{'' if n == 1 else 's'}" for n, word in counts if n)
    click.echo(f"\n{found or 'All is well'}.")
    sys.exit(max(grades))


async def _report(doctor: "Doctor", send: bool) -> list[int]:
    grades: list[int] = []
    async for title, links in doctor.examine(send=send):
        click.echo("\n".join(["", title, *map(_as_lines, links)]))
        grades += (int(link.grade) for link in links)
    return grades


def _as_lines(link: "Diagnosis") -> str:
    word, colour = _WORDS[link.grade]
    word = word if os.environ.get("NO_COLOR") else click.style(word, fg=colour)
    line = f"  {word}  {link.name:<10}  {printable(redact(link.detail))}"
    return f"{line}\n{'fix:':>24} {printable(redact(link.fix))}" if link.fix else line
