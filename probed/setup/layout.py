"""The paths and unit names of an installation, and how its commands must be typed."""

import os
import pwd
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import probed
from probed.config import find_config
from probed.config.paths import (
    SYSTEM_CONFIG,
    SYSTEM_STATE_DIR,
    UNIT,
    user_config_home,
    user_state_dir,
)
from probed.model.commands import LOG_LINES
from probed.model.units import Scope

SERVICE = UNIT
PROXY_SERVICE = "probed-proxy.service"
PROXY_SOCKET = "probed-proxy.socket"
HELPER_SOCKET = "probed-restart.socket"
HELPER_SERVICE = "probed-restart@.service"
HELPER_SCRIPT = "probed-restart.sh"
SERVICE_USER = "probed"
# Marks the files that install writes. It backs up any other file, and uninstall leaves those.
MARK = "Written by `probed install`, which overwrites it."
# The names of the folders that install creates. Each is removed with its last file.
OWN_FOLDERS = frozenset({"probed", f"{SERVICE}.d", f"{PROXY_SERVICE}.d"})

_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the files of the system's installation go, or those of this user's."""

    scope: Scope
    etc: Path  # /etc, or the user's ~/.config
    state_dir: Path

    @classmethod
    def of(cls, scope: Scope) -> "Layout":
        if scope == "system":
            return cls(scope, SYSTEM_CONFIG.parents[1], SYSTEM_STATE_DIR)
        # Ignore $STATE_DIRECTORY: here it is another service's, and --purge would delete it.
        return cls(scope, user_config_home(), user_state_dir())

    @property
    def config(self) -> Path:
        return self.etc / "probed/config.yaml"

    @property
    def env(self) -> Path:
        return self.etc / "probed/env"

    @property
    def receipt(self) -> Path:
        """What the last install recorded for the next one."""
        return self.etc / "probed/.installed.json"

    @property
    def unit(self) -> Path:
        return self.etc / "systemd" / self.scope / SERVICE

    @property
    def drop_in(self) -> Path:
        # It sorts before `systemctl edit`'s override.conf, so the operator's settings win.
        return self.unit.with_name(f"{SERVICE}.d") / "10-install.conf"

    @property
    def proxy_socket(self) -> Path:
        return self.unit.with_name(PROXY_SOCKET)

    @property
    def proxy_unit(self) -> Path:
        return self.unit.with_name(PROXY_SERVICE)

    @property
    def proxy_drop_in(self) -> Path:
        return self.unit.with_name(f"{PROXY_SERVICE}.d") / self.drop_in.name

    @property
    def proxy_files(self) -> tuple[Path, ...]:
        return self.proxy_socket, self.proxy_unit, self.proxy_drop_in

    @property
    def sysusers(self) -> Path:
        return self.etc / "sysusers.d/probed.conf"

    @property
    def rule(self) -> Path:
        return self.etc / "polkit-1/rules.d/50-probed.rules"

    @property
    def helper_socket(self) -> Path:
        return self.unit.with_name(HELPER_SOCKET)

    @property
    def helper_unit(self) -> Path:
        return self.unit.with_name(HELPER_SERVICE)

    @property
    def helper_script(self) -> Path:
        # Root runs it, so it is not in /etc/probed, which another user may be allowed to write.
        return self.etc / "systemd" / HELPER_SCRIPT

    @property
    def helper_files(self) -> tuple[Path, ...]:
        """The restart helper, which replaces the rule where polkit is too old for rules."""
        return self.helper_script, self.helper_unit, self.helper_socket

    @property
    def launchers(self) -> tuple[Path, ...]:
        """Where the `probed` script may go, best first. RHEL's sudo ignores /usr/local."""
        folders = ("usr/local/bin", "usr/bin") if self.scope == "system" else ()
        return tuple(self.etc.parent / folder / "probed" for folder in folders)

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that an installation may have."""
        daemon = (self.config, self.env, self.receipt, self.unit, self.drop_in)
        rights = (self.sysusers, self.rule, *self.helper_files)
        return (*daemon, *rights, *self.proxy_files, *self.launchers)

    def systemctl(self, *arguments: str) -> tuple[str, ...]:
        return ("systemctl", *(["--user"] if self.scope == "user" else []), *arguments)

    def command(self, verb: str, *, full_path: bool = False) -> str:
        """How to type `probed VERB` for this installation."""
        if self.scope == "user":
            flag = " --user" if verb.split()[0] in {"install", "uninstall", "proxy"} else ""
            return f"{_this_program() if full_path else 'probed'} {verb}{flag}"
        return f"sudo {_this_program()} {verb}" if full_path else with_sudo(verb)

    def typed_systemctl(self, *arguments: str) -> str:
        """How to type `systemctl` for a unit of this scope."""
        return ("sudo " if self.scope == "system" else "") + shlex.join(self.systemctl(*arguments))

    def journalctl(self, unit: str) -> str:
        """How to read the end of a unit's log."""
        command = "journalctl --user-unit" if self.scope == "user" else "sudo journalctl -u"
        return f"{command} {shlex.quote(unit)} -n {LOG_LINES}"


def shipped(name: str) -> str:
    """Read a file of units/, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(probed.__file__).parent
    folder = package / "units" if (package / "units").is_dir() else package.parent / "units"
    return (folder / name).read_text()


def is_ours(content: bytes) -> bool:
    """Whether `probed install` wrote this file."""
    return MARK.encode() in content.removeprefix(b"#!/bin/sh\n").partition(b"\n")[0]


def sudo_path() -> str:
    """The PATH that sudo searches: the usual folders, and under sudo only those that it has."""
    usual = _SUDO_PATH.split(os.pathsep)
    if os.geteuid() == 0 and os.environ.get("SUDO_USER"):
        usual = [folder for folder in usual if folder in os.get_exec_path()]
    return os.pathsep.join(usual)


def with_sudo(verb: str) -> str:
    """`sudo probed VERB`, with the full path if sudo's PATH lacks probed, as after pipx."""
    if shutil.which("probed", path=sudo_path()):
        return f"sudo probed {verb}"
    return f"sudo {_this_program()} {verb}"


def _this_program() -> str:
    script = Path(sys.argv[0]).absolute()
    words = [str(script)] if script.name == "probed" else [sys.executable, "-m", "probed"]
    return shlex.join(words)


def operator() -> pwd.struct_passwd | None:
    """The user who ran sudo or doas, else this one."""
    name = os.environ.get("SUDO_USER") or os.environ.get("DOAS_USER")
    try:
        return pwd.getpwnam(name) if name and os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    except KeyError:
        return None


def sudo_users_config() -> Path | None:
    """Under sudo, where `probed init` without sudo would have written its config."""
    user = operator()
    if user and user.pw_uid != os.geteuid():
        return Path(user.pw_dir, ".config/probed/config.yaml")
    return None


def operators_config() -> Path | None:
    """The config that `probed init` wrote, with or without sudo."""
    theirs = None if os.environ.get("PROBED_CONFIG") else sudo_users_config()
    if theirs and os.path.exists(theirs):  # noqa: PTH110 - Path.exists raises if NFS squashes root
        return theirs
    return find_config(None)
