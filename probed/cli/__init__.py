"""The `probed` command. Each subcommand is imported only when it runs, to keep start-up short."""

import gc
import sys
from importlib import import_module

import click

from probed import __version__

USAGE_ERROR = 3
ARGUMENTS = "probed.arguments"  # the key in click's `meta` of all that was typed after `probed`

# Each command, in the order of --help, and the module that defines it.
_MODULES = {
    "run": "run",
    "proxy": "proxy",
    "check": "check",
    "validate": "validate",
    "demo": "demo",
    "init": "setup",
    "install": "setup",
    "uninstall": "setup",
    "doctor": "setup",
    "status": "status",
    "report": "report",
    "incidents": "incidents",
    "drill": "actions",
    "reload": "actions",
    "pause": "actions",
    "resume": "actions",
    "turn": "turn",
    "rebaseline": "actions",
    "scan": "scan",
}
_HIDDEN = {"package-hook": "package_hook"}


class Problem(click.ClickException):
    """Ends a command without a traceback. The message names the cause and, if known, the fix."""

    def __init__(self, message: str, exit_code: int = USAGE_ERROR) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]


class _LazyGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = tuple(args)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (name := (_MODULES | _HIDDEN).get(cmd_name)):
            return None
        # Imports make no garbage, and collecting during them costs a tenth of start-up.
        gc.disable()
        module = import_module(f"probed.cli.{name}")
        gc.freeze()
        gc.enable()
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Shell completion comes with the package. Without it, use "
    'eval "$(_PROBED_COMPLETE=bash_source probed)", or zsh_source.',
)
@click.version_option(__version__, prog_name="probed")
def cli() -> None:
    """Ask model servers to say hello, and restart those that hang or emit garbage."""


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="probed", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        # click's own code for a usage error is 2, which here means that a probe failed.
        sys.exit(USAGE_ERROR if isinstance(error, click.UsageError) else error.exit_code)
    except click.Abort:
        sys.exit(130)
