"""What install must know about this machine: the running Python, the sandbox, sudo and versions."""

import os
import pwd
import re
import shlex
import shutil
import site
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import probed
from probed.setup.layout import Layout, is_ours, sudo_path
from probed.setup.steps import capture

PACKAGE_FOLDER = Path("/usr/lib/probed")  # of the .deb and the .rpm, with their own Python
PACKAGE_COMMAND = Path("/usr/bin/probed")

HOMES = (Path("/home"), Path("/root"), Path("/run/user"), Path("/var/home"))
TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
LINKS_MAX = 40  # the kernel's own limit

POLKIT_RULES_SINCE = (0, 106)
SELINUX_ENFORCE = Path("/sys/fs/selinux/enforce")

# The SELinux types of files in homes and temporary folders, such as user_home_t and data_home_t.
_PRIVATE_TYPE = re.compile(rb":(\w+_)?(home|home_bin|tmp|nfs|cifs)_t\b")

_OWNER_CHECK = """\
# Its owner can change this code, so nobody else may run it unawares, least of all as root.
caller=$(id -u)
[ "$caller" != 0 ] || caller=${SUDO_UID:-$(id -u "${DOAS_USER:-root}")}
if [ "$caller" != %d ]; then
    printf '%%s\\n' %s >&2
    exit 3
fi
"""


def is_hidden(path: Path) -> bool:
    """Whether the unit's ProtectHome= or PrivateTmp= hides this path from the service."""
    return any(map(path.is_relative_to, HOMES + TEMPORARY))


def is_closed(path: Path, user: str) -> bool:
    """Whether permissions keep `user` from reading the path. False if it cannot be examined.

    A hidden path is bind-mounted into the service, so the folders above it do not matter.
    """
    try:
        account = pwd.getpwnam(user)
        uid, groups = account.pw_uid, os.getgrouplist(user, account.pw_gid)
    except KeyError:  # it is about to be created
        uid, groups = -1, []

    def allows(each: Path, wanted: int) -> bool:
        found = each.stat()
        shift = 6 if found.st_uid == uid else 3 if found.st_gid in groups else 0
        return uid == 0 or (found.st_mode >> shift) & wanted == wanted

    try:
        above = [] if is_hidden(path) else path.parents
        wanted = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        return not (allows(path, wanted) and all(allows(each, stat.S_IXOTH) for each in above))
    except OSError:
        return False


@dataclass(frozen=True, slots=True)
class Program:
    """This very probed and its Python, which the service is to run."""

    python: Path
    package: Path
    paths: tuple[Path, ...] = ()  # every folder that it runs code from
    python_path: tuple[Path, ...] = ()  # those that only this shell's environment points to
    system_python: Path = Path("/usr/bin/python3")  # for a venv that any user can run

    @classmethod
    def this(cls) -> "Program":
        python = Path(sys.executable)
        package = Path(probed.__file__).absolute().parent
        # `pip install --user` is found by way of $HOME, and the service has another.
        extra = [site.getusersitepackages(), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        python_path = [
            path for entry in extra if entry and str(path := Path(entry).absolute()) in sys.path
        ]
        folders = [Path(sys.prefix), Path(sys.base_prefix), package, *python_path]
        folders += [link.parent for link in _symlink_chain(python)]
        # Include what .pth files add. sys.path[0] is only the current folder.
        folders += [Path(entry) for entry in sys.path[1:] if Path(entry).is_absolute()]
        folders += [folder.resolve() for folder in folders]
        # RHEL's python3 is too old, so name the version.
        system = Path(f"/usr/bin/python3.{sys.version_info.minor}")
        if not system.exists():
            system = max(Path("/usr/bin").glob("python3.[1-9][0-9]"), default=system)
        paths = _outermost(filter(Path.is_dir, folders))
        return cls(python, package, paths, tuple(python_path), system)

    @property
    def packaged(self) -> bool:
        return self.python.is_relative_to(PACKAGE_FOLDER)

    def argv(self, *arguments: str) -> list[str]:
        # -P, or a folder called probed in the service's working folder would be imported instead.
        return [str(self.python), "-P", "-m", "probed", *arguments]


def _outermost(paths: Iterable[Path]) -> tuple[Path, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(path.parents)))


def _symlink_chain(path: Path) -> Iterator[Path]:
    for _ in range(LINKS_MAX):
        yield path
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))


@dataclass(frozen=True, slots=True)
class Host:
    """What differs between distributions: the versions of systemd and polkit, and SELinux."""

    systemd: int | None = None
    old_polkit: bool = False  # it has no rules, and so cannot limit a permission to named units
    barred: tuple[Path, ...] = ()  # Python or links to it, which SELinux forbids systemd to run

    @classmethod
    def this(cls, layout: Layout, python: Path) -> "Host":
        systemd = _version(*layout.systemctl("show", "--property=Version"))
        polkit = _version("pkcheck", "--version")
        old_polkit = bool(polkit) and polkit < POLKIT_RULES_SINCE
        return cls(systemd[0] if systemd else None, old_polkit, barred_by_selinux(python))

    def systemd_before(self, version: int) -> bool:
        return self.systemd is not None and self.systemd < version


def barred_by_selinux(python: Path) -> tuple[Path, ...]:
    with suppress(OSError):
        if SELINUX_ENFORCE.read_text().strip() == "1":
            return tuple(filter(_is_private, dict.fromkeys(_symlink_chain(python))))
    return ()


def _is_private(path: Path) -> bool:
    """Whether SELinux labels it as a home's or a temporary file. A moved file keeps its label."""
    try:
        label = os.getxattr(path, "security.selinux", follow_symlinks=False)
    except OSError:
        return is_hidden(path)
    return _PRIVATE_TYPE.search(label) is not None


def _version(*command: str) -> tuple[int, ...]:
    """The first version number that a command prints."""
    code, output = capture(command)
    found = None if code else re.search(r"\d+(\.\d+)?", output)
    return tuple(map(int, found[0].split("."))) if found else ()


@dataclass(frozen=True, slots=True)
class Launcher:
    """A `probed` script on sudo's PATH, which lacks what pipx, uv and venvs install."""

    path: Path
    owner: int = 0  # the uid that owns probed's code


def find_launcher(layout: Layout, program: Program) -> Launcher | None:
    """Where to put the launcher. None if there is another `probed`, or no folder is fit."""
    searched = sudo_path()
    found = shutil.which("probed", path=searched)
    if layout.scope == "user" or program.packaged or (found and not _is_free(Path(found))):
        return None
    owners = (path.stat().st_uid for path in (program.package, *program.paths))
    for path in layout.launchers:
        writable = os.geteuid() != 0 or os.access(path.parent, os.W_OK)  # else a dry run
        if str(path.parent) in searched.split(os.pathsep) and writable and _is_free(path):
            return Launcher(path, next(filter(None, owners), 0))
    return None


def launcher_script(launcher: Launcher, program: Program) -> str:
    """The launcher's text. No I/O."""
    command = shlex.join(program.argv())
    if program.python_path:
        command = f"env PYTHONPATH={shlex.quote(':'.join(map(str, program.python_path)))} {command}"
    refusal = (
        f"This probed belongs to the user with uid {launcher.owner}. If you trust their files, "
        f"run `{command}` in its place."
    )
    guard = _OWNER_CHECK % (launcher.owner, shlex.quote(refusal)) if launcher.owner else ""
    return f'#!/bin/sh\n{guard}exec {command} "$@"\n'


def _is_free(path: Path) -> bool:
    """Whether install may write here: nothing exists, or only a file of its own."""
    with suppress(OSError):
        return is_ours(path.read_bytes())
    return not os.path.lexists(path)
