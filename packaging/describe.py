"""describe.py SITE_PACKAGES SHARE: write the manual pages and shell completion of that probed."""

import re
import sys
from importlib import import_module
from inspect import cleandoc
from pathlib import Path

import click
from click.shell_completion import get_completion_class
from click_man.core import write_man_pages

COMPLETIONS = {
    "bash": "bash-completion/completions/probed",
    "fish": "fish/vendor_completions.d/probed.fish",
    "zsh": "zsh/vendor-completions/_probed",
}
SUMMARY_MAX_CHARS = 200
FILES = """\
.SH FILES
.TP
.I /etc/probed/config.yaml
The config, which \\fBprobed init\\fP writes.
.TP
.I /var/lib/probed
The service's state and history.
.TP
.I /usr/share/doc/probed
The manual, which begins with README.md, and config.example.yaml.
"""


def for_man(command: click.Command) -> click.Command:
    """click-man cuts summaries short, and does not know click's mark for a preformatted block."""
    command.short_help = command.get_short_help_str(SUMMARY_MAX_CHARS)
    text = cleandoc(command.help or "").replace("\\", "\\e")
    command.help = re.sub(r"(?s)\x08\n(.*?)(?=\n\n|\Z)", r".nf\n\1\n.fi", text)
    for subcommand in getattr(command, "commands", {}).values():
        for_man(subcommand)
    return command


def write_manual(cli: click.Group, version: str, folder: Path) -> None:
    # click-man reads `commands`, which is empty in a group that imports them on demand.
    context = click.Context(cli)
    for name in cli.list_commands(context):
        if (command := cli.get_command(context, name)) and not command.hidden:
            cli.add_command(command, name)
    folder.mkdir(parents=True)
    write_man_pages("probed", for_man(cli), version=version, target_dir=folder)
    with (folder / "probed.1").open("a") as page:
        page.write(FILES)


def main(site: Path, share: Path) -> None:
    sys.path.insert(0, str(site))
    cli = import_module("probed.cli").cli
    write_manual(cli, import_module("probed").__version__, share / "man/man1")
    for shell, name in COMPLETIONS.items():
        script = get_completion_class(shell)(cli, {}, "probed", "_PROBED_COMPLETE").source()
        (share / name).parent.mkdir(parents=True)
        (share / name).write_text(script)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
