"""The commands that set probed up: `init`, `install`, `uninstall` and `doctor`."""

import asyncio
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from probed.cli import USAGE_ERROR, Problem
from probed.cli.options import NO_CONFIG, as_root, config_file_option, config_name, read_config
from probed.config import ConfigError, Target
from probed.config.document import CannotExtend
from probed.config.loader import load
from probed.config.paths import installed, service_of
from probed.setup import SetupError
from probed.setup.backups import Backup
from probed.setup.discover import discover, starter
from probed.setup.doctor import Doctor
from probed.setup.doctor.checks import Diagnosis, Grade
from probed.setup.install import await_permission, require_systemd, verify
from probed.setup.install.config import load_as_service
from probed.setup.install.facts import gather, has_service_user, read_files
from probed.setup.install.plan import install_plan, uninstall_plan
from probed.setup.layout import SERVICE, Layout, operator, operators_config
from probed.setup.move import give_back
from probed.setup.service import daemon_url, journal_tail, service_for
from probed.setup.steps import Plan, Step, Write, apply, replace_file
from probed.text import printable, redact
from probed.transport import LocalError

FOUND_NOTHING = STEP_FAILED = 2  # exit codes

_GRADES = {Grade.OK: ("ok  ", "green"), Grade.WARN: ("warn", "yellow"), Grade.FAIL: ("FAIL", "red")}

_user = click.option(
    "--user", is_flag=True, help="As a user service, for units of `systemctl --user`."
)
_dry_run = click.option("-n", "--dry-run", is_flag=True, help="Print the plan, and change nothing.")


@click.command()
@config_file_option(
    "Where to write. Default: $PROBED_CONFIG, else the installed service's config, "
    "else /etc/probed as root, or ~/.config/probed.",
    dir_okay=False,
    envvar="PROBED_CONFIG",
)
@click.option(
    "-p",
    "--port",
    "ports",
    multiple=True,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Look at this local port and no others. Can be repeated.",
)
@click.option("--add", is_flag=True, help="Add new servers to the config, and keep the rest.")
@click.option("--force", is_flag=True, help="Replace the config, and keep a copy as FILE.bak[.N].")
@click.option("-n", "--dry-run", is_flag=True, help="Print the config, and write nothing.")
def init(
    config: Path | None, ports: tuple[int, ...], add: bool, force: bool, dry_run: bool
) -> None:
    """Find this machine's model servers, and write a config.

    Contacts only local ports that look like a model server's by their process, unit or number,
    and loads no model. Exits 2 if it finds none.
    """
    if add and force:
        raise Problem("--add keeps the config and --force replaces it; choose one")
    service = next(installed(), None)
    path = config or (service.config if service else operators_config() if add else None)
    path = path or Layout.of("system" if os.geteuid() == 0 else "user").config
    option = f" -c {shlex.quote(str(path))}" if config and not service_of(path) else ""
    if not dry_run and service_of(path) and not os.access(path.parent, os.W_OK):
        fix = as_root("--force" if force else "--add", *(f"--port {port}" for port in ports))
        raise Problem(f"no permission to change {config_name(path)}; {fix}")
    if add and os.path.lexists(path):
        _add_to_config(path, ports, option, dry_run=dry_run)
    else:
        _write_config(path, ports, option, force=force, dry_run=dry_run)


def _write_config(
    path: Path, ports: tuple[int, ...], option: str, *, force: bool, dry_run: bool
) -> None:
    exists = os.path.lexists(path)
    if exists and not (force or dry_run):
        raise Problem(
            f"{config_name(path)} exists; --add adds new servers to it, --force replaces it, "
            "and --dry-run only prints a new one"
        )

    discovery = discover(ports)
    for line in starter.report(discovery):
        click.echo(line, err=dry_run)
    if not discovery.found:
        raise Problem(starter.NOTHING_FOUND, FOUND_NOTHING)
    text = starter.config_text(discovery.found)
    if dry_run:
        click.echo(text, nl=False)
        return

    try:
        _replace_config(path, text.encode())
    except (OSError, SetupError, CannotExtend) as error:
        why = getattr(error, "strerror", None) or error
        raise Problem(f"{config_name(path)} is unchanged: {why}" if exists else str(why)) from None
    install = _install_command(path, starter.targets(discovery.found).values())
    click.echo(f"Wrote {config_name(path)}\nNext: {install}{option}")


def _replace_config(path: Path, content: bytes) -> None:
    """An old config stays in place until its copy and the new one are both on the disk."""
    if path.exists():
        if not path.is_file():
            raise SetupError("it is not a plain file")
        old, found, copy = path.read_bytes(), path.stat(), Backup(path).destination()
        apply(Backup(path))
        click.echo(f"Kept the old config as {printable(str(copy))}")
        mine = os.geteuid() in {0, found.st_uid} and os.access(path.resolve().parent, os.W_OK)
        if mine and found.st_nlink == 1:
            replace_file(path, old, content)
            return
    apply(Write(path, content, "the config"))


def _add_to_config(path: Path, ports: tuple[int, ...], option: str, *, dry_run: bool) -> None:
    settings = read_config(path)
    discovery, unwatched = discover(ports), []
    for found in discovery.found:
        if why := starter.why_not_new(found, settings):
            click.echo(printable(why), err=dry_run)
        else:
            unwatched.append(found)
    for line in starter.report(replace(discovery, found=tuple(unwatched)), settings.targets):
        click.echo(line, err=dry_run)
    if not discovery.found:
        raise Problem(f"{config_name(path)} is unchanged: {starter.NOTHING_FOUND}", FOUND_NOTHING)
    if not (new := starter.named(unwatched, settings.targets)):
        click.echo(f"Nothing is new, so {config_name(path)} is unchanged.", err=dry_run)
        return

    try:
        old = path.read_bytes()
        content = starter.extended(old, new)
        if dry_run:
            click.echo(f"Config: {config_name(path)}", err=True)
            click.echo(content, nl=False)
            return
        if not os.access(path, os.W_OK):
            raise CannotExtend("it is read-only to this user")
        replace_file(path, old, content)
    except (CannotExtend, OSError) as error:
        raise Problem(
            f"cannot add to {config_name(path)}: {getattr(error, 'strerror', None) or error}. "
            "It is unchanged; copy the new targets from `probed init --dry-run`"
        ) from None
    click.echo(f"Added {', '.join(new)} to {config_name(path)}")
    added = starter.targets(unwatched).values()
    install = _install_command(path, [*settings.targets.values(), *added]) + option
    if not (service := service_of(path)):
        click.echo(f"Next: {install}")
        return
    reload = Layout.of(service.scope).command("reload")
    if any(target.unit or target.container for target in added):
        click.echo(f"Next: {install}\n  It lets probed restart them, and applies the config.")
        click.echo(f"  After an edit that names no new unit, `{reload}` is enough.")
    else:
        click.echo(f"Next: {reload}\n  If you give them a unit, run `{install}` instead.")


def _install_command(path: Path, targets: Iterable[Target]) -> str:
    """The `probed install` to suggest: for the user if only their own units are named."""
    if service := service_of(path):
        return Layout.of(service.scope).command("install")
    scopes = {target.scope for target in targets if target.unit}
    return Layout.of("user" if scopes == {"user"} and os.geteuid() else "system").command("install")


@click.command()
@config_file_option(
    "The config to install. Default: the service's own, else the one from `probed init`, "
    "else a new one for the servers that are found."
)
@_user
@_dry_run
def install(config: Path | None, user: bool, dry_run: bool) -> None:
    """Install and start probed as a systemd service.

    The service may restart the units in the config, and no others. If a target has `proxy`, this
    also sets up the proxy.

    Run it again after a change, or an upgrade with pip or pipx: it does only what that needs. It
    keeps the service's config, unless you name another with -c.

    Exits 2 if a step fails or the service does not come up, and 3 if it could not begin.
    """
    with exit_on_error(USAGE_ERROR):
        option = f" -c {shlex.quote(str(config))}" if config else ""
        layout = chosen_layout(f"install{option}", user, dry_run)
        if not dry_run:
            require_systemd(layout)
        facts = gather(layout, config)
        plan = install_plan(facts)
    try:
        # The daemon's step is the last. Wait for polkit first, or it reports a missing right.
        _run_plan(plan, dry_run, lambda: await_permission(facts, facts.account.name))
        if not dry_run:
            verify(facts)
    except SetupError as error:
        raise Problem(with_journal(layout, error), STEP_FAILED) from None
    path = printable(str(layout.config))
    if not plan.steps:
        click.echo(f"Nothing to do: probed is up to date and running, with {path}.")
    elif not dry_run:
        click.echo(
            f"\nprobed is running, with {path}.\n"
            f"See `probed status` or {daemon_url(facts.config.settings)}/, "
            f"and check the whole set-up with `{layout.command('doctor')}`."
        )


@click.command()
@_user
@_dry_run
@click.option(
    "--purge", is_flag=True, help="Also remove the config, its backups, history and user."
)
def uninstall(user: bool, dry_run: bool, purge: bool) -> None:
    """Stop and remove the services. Keeps the config and the history.

    If `probed proxy add` moved Ollama to another port, Ollama is restarted at its old address.
    """
    with exit_on_error(USAGE_ERROR):
        layout = chosen_layout("uninstall" + " --purge" * purge, user, dry_run)
    plan = uninstall_plan(
        layout,
        read_files(layout),
        has_state=layout.state_dir.is_dir(),
        has_user=has_service_user(layout),
        purge=purge,
        port_change=give_back(layout),
    )
    if not plan.steps:
        click.echo(f"There is nothing to uninstall for the {layout.scope}.")
    with exit_on_error(STEP_FAILED):
        _run_plan(plan, dry_run)


def chosen_layout(verb: str, user: bool, dry_run: bool) -> Layout:
    """The installation that is meant. Raises SetupError if this user may not change it."""
    layout, person = Layout.of("user" if user else "system"), operator()
    if user and person and person.pw_uid != os.geteuid():
        raise SetupError(f"--user is for your own units; run `{layout.command(verb)}` without sudo")
    if not user and not dry_run and os.geteuid():
        raise SetupError(
            f"this needs root; run `{layout.command(verb)}`, "
            f"or `probed {verb} --user` for your own units"
        )
    return layout


def _run_plan(plan: Plan, dry_run: bool, before_last: Callable[[], object] | None = None) -> None:
    """Print each step and, unless this is a dry run, apply it."""
    if dry_run:
        show_plan(plan)
        return
    try:
        for step in plan.steps:
            show_step(step)
            if before_last and step is plan.steps[-1]:
                before_last()
            apply(step)
    finally:  # a note may well explain the failure
        show_notes(plan)


def show_plan(plan: Plan) -> None:
    if plan.steps:
        click.echo("Dry run. This is what would be done, going by what this user can read:")
    for step in plan.steps:
        show_step(step)
        if isinstance(step, Write) and step.shown:
            for line in step.content.decode().splitlines():
                click.echo(f"    | {printable(line)}".rstrip())
    show_notes(plan)


def show_step(step: Step) -> None:
    click.echo(printable(str(step)))


def show_notes(plan: Plan) -> None:
    if plan.notes:
        click.echo("\n" * bool(plan.steps) + "\n".join(map(printable, plan.notes)))


def with_journal(layout: Layout, error: SetupError) -> str:
    """The error, and the end of the journal that may explain it."""
    unit = error.unit or SERVICE
    lines = [f"  {line}" for line in journal_tail(layout.scope, unit)]
    return "\n".join([str(error), *([f"{unit}'s journal ends:", *lines] if lines else [])])


@contextmanager
def exit_on_error(code: int) -> Iterator[None]:
    try:
        yield
    except (SetupError, ConfigError, LocalError) as error:
        raise Problem(str(error), code) from None


@click.command()
@config_file_option(
    "The config. Default: $PROBED_CONFIG, then the service's, then the usual places.",
    envvar="PROBED_CONFIG",
)
@click.option("--send-test", is_flag=True, help="Send a test alert to each receiver.")
def doctor(config: Path | None, send_test: bool) -> None:
    """Check the whole set-up, and print the fix for each fault.

    It checks the service, each server with its key, models and unit, the permission to restart,
    etcd and the receivers of alerts. It restarts nothing and loads no model. For a system
    service, run it with sudo.

    \b
    Exit codes:
      0  all is well
      1  a warning, or something could not be checked
      2  a fault
      3  a usage or config error
    """
    service = service_for(config)
    path = service.config if service else config or operators_config()
    if path is None:
        raise Problem(NO_CONFIG)
    with exit_on_error(USAGE_ERROR):
        settings = load_as_service(path, service.layout) if service else load(path)
        click.echo(f"Config: {printable(str(path))} is valid")
        grades = asyncio.run(_print_checks(Doctor(settings, service, config), send_test))
    counts = ((grades.count(Grade.FAIL), "fault"), (grades.count(Grade.WARN), "warning"))
    found = ", ".join(f"{n} {word}{'' if n == 1 else 's'}" for n, word in counts if n)
    click.echo(f"\n{found or 'All is well'}.")
    if found and service:
        apply_it = service.layout.command("install")
        click.echo(f"If you change {printable(str(path))}, apply it with `{apply_it}`.")
    sys.exit(int(max(grades)))


async def _print_checks(doctor: Doctor, send: bool) -> list[Grade]:
    grades: list[Grade] = []
    async for title, checks in doctor.examine(send=send):
        click.echo("\n".join(["", title, *map(_format_check, checks)]))
        grades += (check.grade for check in checks)
    return grades


def _format_check(check: Diagnosis) -> str:
    word, colour = _GRADES[check.grade]
    word = word if os.environ.get("NO_COLOR") else click.style(word, fg=colour)
    line = f"  {word}  {check.name:<10}  {printable(redact(check.detail))}"
    return f"{line}\n{'fix:':>24} {printable(redact(check.fix))}" if check.fix else line
