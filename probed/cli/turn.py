"""`probed turn`: run a command, and hold back restarts of a target until it ends."""

import logging
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import click

from probed.cli import Problem
from probed.cli.remote import NO_ANSWER, Remote, complete_target, daemon_options
from probed.client.api import route

WAIT_S = 2.0  # for each answer from probed; the job matters more than its turn
_FROM_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = _FROM_KEYS | {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80  # the si_code of a signal that the terminal sent


@click.command()
@click.argument("name", shell_complete=complete_target)
@click.argument("command", metavar="-- COMMAND [ARG]...", nargs=-1, required=True)
@daemon_options
def turn(name: str, command: tuple[str, ...], config: Path | None, url: str | None) -> None:
    """Run a command, and hold a turn until it ends.

    A restart of the target waits for the turn, for at most its `turn_wait`. The command gets the
    signals, gives the exit code, and runs even if probed is down.

    \b
    Example:
      probed turn chat -- ./summarise.py --all
    """
    logging.basicConfig(format="probed turn: %(message)s")
    lease = _lease(Remote(config, url, WAIT_S), name)
    # Block signals before the lease starts its thread, which would otherwise receive some.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    with lease:
        code = _wait(_spawn(command))
    sys.exit(code)


def _lease(remote: Remote, name: str) -> AbstractContextManager[object]:
    from probed.client import Probed

    try:
        # This finds the daemon, and catches a misspelt name.
        remote.ask_any_version("GET", route("status", name))
    except Problem as error:
        if error.exit_code != NO_ANSWER:
            raise
        if not remote.url:
            click.echo(f"probed turn: {error}", err=True)
            return nullcontext()
    # If probed is down, the client says so and takes the turn once it is back.
    return Probed(name, url=remote.url, token=remote.token, timeout=WAIT_S).turn()


def _spawn(command: tuple[str, ...]) -> int:
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        return os.posix_spawnp(
            command[0], command, os.environ, setsigmask=(), setsigdef=ignored_by_python
        )
    except (FileNotFoundError, ValueError):
        raise Problem(f"{command[0]}: command not found", 127) from None
    except OSError as error:
        raise Problem(f"{command[0]}: {error.strerror}", 126) from None


def _wait(pid: int) -> int:
    """Forward signals to the child until it ends. Returns its exit code, as a shell would."""
    while True:
        got = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if got.si_signo == signal.SIGCHLD:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
        # The terminal sends a Ctrl-C to the child too, so that is not forwarded.
        elif got.si_signo not in _FROM_KEYS or got.si_code != _SI_KERNEL:
            os.kill(pid, got.si_signo)
