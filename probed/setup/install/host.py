"""What differs between distributions: the versions of systemd and polkit, and SELinux."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probed.setup.install import sandbox
from probed.setup.layout import Layout
from probed.setup.steps import capture

POLKIT_RULES_SINCE = (0, 106)
SELINUX_ENFORCE = Path("/sys/fs/selinux/enforce")

# The types of files in homes and temporary folders, such as user_home_t and data_home_t.
_PRIVATE_TYPE = re.compile(rb":(\w+_)?(home|home_bin|tmp|nfs|cifs)_t\b")


@dataclass(frozen=True, slots=True)
class Host:
    systemd: int | None = None
    old_polkit: bool = False  # it has no rules, and so cannot limit a permission to named units
    barred: tuple[Path, ...] = ()  # on the way to Python, and SELinux keeps systemd from them

    @classmethod
    def this(cls, layout: Layout, python: Path) -> "Host":
        systemd = _numbers(*layout.systemctl("show", "--property=Version"))
        polkit = _numbers("pkcheck", "--version")
        old_polkit = bool(polkit) and polkit < POLKIT_RULES_SINCE
        return cls(systemd[0] if systemd else None, old_polkit, barred_by_selinux(python))

    def systemd_before(self, version: int) -> bool:
        return self.systemd is not None and self.systemd < version


def barred_by_selinux(python: Path) -> tuple[Path, ...]:
    with suppress(OSError):
        if SELINUX_ENFORCE.read_text().strip() == "1":
            return tuple(filter(_is_private, dict.fromkeys(sandbox.links(python))))
    return ()


def _is_private(path: Path) -> bool:
    """By its label, which a file keeps when it is moved, and which an admin may have changed."""
    try:
        label = os.getxattr(path, "security.selinux", follow_symlinks=False)
    except OSError:
        return sandbox.is_hidden(path)
    return _PRIVATE_TYPE.search(label) is not None


def _numbers(*command: str) -> tuple[int, ...]:
    code, output = capture(command)
    found = None if code else re.search(r"\d+(\.\d+)?", output)
    return tuple(map(int, found[0].split("."))) if found else ()
