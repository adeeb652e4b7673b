"""A `probed` on sudo's own PATH, which lacks what pipx, uv and venvs install."""

import os
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probed.setup.install.sandbox import Program
from probed.setup.layout import Layout, is_ours, sudo_path

_ONLY_FOR = """\
# Its owner can change this code, so nobody else may run it unawares, least of all as root.
caller=$(id -u)
[ "$caller" != 0 ] || caller=${SUDO_UID:-$(id -u "${DOAS_USER:-root}")}
if [ "$caller" != %d ]; then
    printf '%%s\\n' %s >&2
    exit 3
fi
"""


@dataclass(frozen=True, slots=True)
class Launcher:
    path: Path
    owner: int = 0  # the user, other than root, whose files the code is


def find_launcher(layout: Layout, program: Program) -> Launcher | None:
    """None where sudo finds somebody else's `probed`, or has no folder that can take one."""
    searched = sudo_path()
    found = shutil.which("probed", path=searched)
    if layout.scope == "user" or (found and not _is_free(Path(found))):
        return None
    owners = (path.stat().st_uid for path in (program.package, *program.paths))
    for path in layout.launchers:
        writable = os.geteuid() != 0 or os.access(path.parent, os.W_OK)  # others only preview
        if str(path.parent) in searched.split(os.pathsep) and writable and _is_free(path):
            return Launcher(path, next(filter(None, owners), 0))
    return None


def script(launcher: Launcher, program: Program) -> str:
    """No I/O."""
    command = shlex.join(program.argv())
    if program.python_path:
        command = f"env PYTHONPATH={shlex.quote(':'.join(map(str, program.python_path)))} {command}"
    refusal = (
        f"This probed belongs to the user with uid {launcher.owner}. If you trust their files, "
        f"run `{command}` in its place."
    )
    guard = _ONLY_FOR % (launcher.owner, shlex.quote(refusal)) if launcher.owner else ""
    return f'#!/bin/sh\n{guard}exec {command} "$@"\n'


def _is_free(path: Path) -> bool:
    with suppress(OSError):
        return is_ours(path.read_bytes())
    return not os.path.lexists(path)
