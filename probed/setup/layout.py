"""Where an installation's files go, and whose config to start from."""

import os
import pwd
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import probed
from probed.config import Scope, find_config
from probed.config.paths import SYSTEM_CONFIG, SYSTEM_STATE_DIR, user_config_home, user_state_dir

SERVICE = "probed.service"
PROXY_SERVICE = "probed-proxy.service"
PROXY_SOCKET = "probed-proxy.socket"
SERVICE_USER = "probed"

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

    def systemctl(self, *arguments: str) -> tuple[str, ...]:
        return ("systemctl", *(["--user"] if self.scope == "user" else []), *arguments)

    def command(self, verb: str) -> str:
        """How to type `install` or `uninstall` for this scope."""
        return f"probed {verb} --user" if self.scope == "user" else with_sudo(verb)


def shipped(name: str) -> str:
    """A file of units/, which a wheel has inside the package and a checkout beside it."""
    package = Path(probed.__file__).parent
    folder = package / "units" if (package / "units").is_dir() else package.parent / "units"
    return (folder / name).read_text()


def with_sudo(verb: str) -> str:
    """sudo has its own PATH, which lacks what pipx and uv install."""
    if shutil.which("probed", path=_SUDO_PATH):
        return f"sudo probed {verb}"
    script = Path(sys.argv[0]).absolute()
    words = [str(script)] if script.name == "probed" else [sys.executable, "-m", "probed"]
    return f"sudo {shlex.join(words)} {verb}"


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
