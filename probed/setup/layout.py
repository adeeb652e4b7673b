"""Where an installation's files go, and whose config to start from."""

import os
import pwd
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import probed
from probed.config import find_config
from probed.config.paths import SYSTEM_CONFIG, SYSTEM_STATE_DIR, user_config_home, user_state_dir
from probed.model.units import Scope

SERVICE = "probed.service"
PROXY_SERVICE = "probed-proxy.service"
PROXY_SOCKET = "probed-proxy.socket"
HELPER_SOCKET = "probed-restart.socket"
HELPER_SERVICE = "probed-restart@.service"
HELPER_SCRIPT = "probed-restart.sh"
SERVICE_USER = "probed"
# A file without this is somebody's own work: install backs it up, and uninstall leaves it.
MARK = "Written by `probed install`, which overwrites it."

_SUDO_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True, slots=True)
class Layout:
    scope: Scope
    etc: Path  # /etc, or the user's ~/.config
    state_dir: Path

    @classmethod
    def of(cls, scope: Scope) -> "Layout":
        if scope == "system":
            return cls(scope, SYSTEM_CONFIG.parents[1], SYSTEM_STATE_DIR)
        # Not this shell's $STATE_DIRECTORY: that is another service's, and --purge would delete it.
        return cls(scope, user_config_home(), user_state_dir())

    @property
    def config(self) -> Path:
        return self.etc / "probed/config.yaml"

    @property
    def env(self) -> Path:
        return self.etc / "probed/env"

    @property
    def receipt(self) -> Path:
        return self.etc / "probed/.installed.json"

    @property
    def unit(self) -> Path:
        return self.etc / "systemd" / self.scope / SERVICE

    @property
    def drop_in(self) -> Path:
        # It sorts before `systemctl edit`'s override.conf, so the operator has the last word.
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
        # Root runs it, so not in /etc/probed, which an admin may have given to somebody.
        return self.etc / "systemd" / HELPER_SCRIPT

    @property
    def helper_files(self) -> tuple[Path, ...]:
        return self.helper_script, self.helper_unit, self.helper_socket

    @property
    def launchers(self) -> tuple[Path, ...]:
        """Where `probed` may go, best first. On RHEL, sudo does not look in /usr/local."""
        folders = ("usr/local/bin", "usr/bin") if self.scope == "system" else ()
        return tuple(self.etc.parent / folder / "probed" for folder in folders)

    def systemctl(self, *arguments: str) -> tuple[str, ...]:
        return ("systemctl", *(["--user"] if self.scope == "user" else []), *arguments)

    def command(self, verb: str, *, this_one: bool = False) -> str:
        """How to type `install` or `uninstall` for this scope. `this_one`: by its full path."""
        if self.scope == "user":
            return f"{_this_program() if this_one else 'probed'} {verb} --user"
        return f"sudo {_this_program()} {verb}" if this_one else with_sudo(verb)


def shipped(name: str) -> str:
    """A file of units/, which a wheel has inside the package and a checkout beside it."""
    package = Path(probed.__file__).parent
    folder = package / "units" if (package / "units").is_dir() else package.parent / "units"
    return (folder / name).read_text()


def is_ours(content: bytes) -> bool:
    return MARK.encode() in content.removeprefix(b"#!/bin/sh\n").partition(b"\n")[0]


def sudo_path() -> str:
    """Only under sudo can its real PATH be seen. Where that is the caller's, it proves nothing."""
    usual = _SUDO_PATH.split(os.pathsep)
    if os.geteuid() == 0 and os.environ.get("SUDO_USER"):
        usual = [folder for folder in usual if folder in os.get_exec_path()]
    return os.pathsep.join(usual)


def with_sudo(verb: str) -> str:
    """sudo has its own PATH, which lacks what pipx and uv install."""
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


def operators_config() -> Path | None:
    """The config that `probed init` wrote, with or without sudo."""
    user = operator()
    if user and user.pw_uid != os.geteuid() and not os.environ.get("PROBED_CONFIG"):
        theirs = Path(user.pw_dir, ".config/probed/config.yaml")
        if os.path.exists(theirs):  # noqa: PTH110 - Path.exists raises where NFS squashes root
            return theirs
    return find_config(None)
