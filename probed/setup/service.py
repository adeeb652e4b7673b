"""The installed service, as systemd and its own status route see it."""

import asyncio
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from probed.activity.log_lines import READ_LINES, excerpt
from probed.client.api import Api, Request, is_status
from probed.config import Settings
from probed.config.paths import ADDRESS_FILE, TOKEN_FILE
from probed.host import journal
from probed.host.sockets import is_strangers
from probed.model import Json
from probed.model.units import Scope
from probed.setup import unitfile
from probed.setup.layout import PROXY_SERVICE, SERVICE, Layout
from probed.setup.steps import capture

ANSWER_WAIT_S = 10.0
JOURNAL_LINES = 20


@dataclass(frozen=True, slots=True)
class Service:
    """probed.service, as systemd has loaded it."""

    layout: Layout
    state: str  # systemd's ActiveState
    user: str  # "" for a user service
    enabled: bool
    config: Path
    program: str  # its Python
    # The environment that systemd gives it, or None if this user may not read that.
    variables: dict[str, str] | None = field(repr=False)


def show(scope: Scope, unit: str, *names: str) -> list[tuple[str, str]]:
    """A unit's properties as (name, value), where a name can repeat. Empty if systemctl fails."""
    argv = Layout.of(scope).systemctl("show", f"--property={','.join(names)}", "--", unit)
    code, output = capture(argv)
    return [] if code else [line.partition("=")[::2] for line in output.splitlines()]


def find_service(scope: Scope) -> Service | None:
    names = ("LoadState", "ActiveState", "UnitFileState", "User", "ExecStart", "Environment")
    pairs = show(scope, SERVICE, *names, "EnvironmentFiles")
    found, layout = dict(pairs), Layout.of(scope)
    if found.get("LoadState", "not-found") == "not-found":
        return None
    config = found.get("ExecStart", "").partition(" -c ")[2].partition(" ; ")[0]
    files = [value.rpartition(" (")[0] for name, value in pairs if name == "EnvironmentFiles"]
    return Service(
        layout,
        found["ActiveState"],
        found.get("User") or ("root" if scope == "system" else ""),
        found.get("UnitFileState") == "enabled",
        Path(config) if os.path.exists(config) else layout.config,  # noqa: PTH110 - never raises
        found.get("ExecStart", "").partition("path=")[2].partition(" ; ")[0],
        _variables(found.get("Environment", ""), files),
    )


def service_for(config: Path | None) -> Service | None:
    """The service that runs this config. With no config, this user's or else the system's."""
    for service in filter(None, (find_service("user"), find_service("system"))):
        if config is None or config.resolve() == service.config.resolve():
            return service
    return None


def daemon_url(settings: Settings) -> str:
    with suppress(OSError):
        if not settings.listen.port:
            return (settings.state_dir / ADDRESS_FILE).read_text().strip()
    return settings.listen.url


def daemon_status(settings: Settings, *, with_token: bool = False) -> Json | None:
    """GET /status, or None if no probed answers. `with_token`: if this user may read it."""
    token = _token(settings) if with_token else None
    with suppress(OSError, ValueError):
        response = Api(daemon_url(settings), token).send(Request("GET", "/status"), ANSWER_WAIT_S)
        if is_status(response.body):
            return response.body
    return None


def _token(settings: Settings) -> str | None:
    """The daemon's token, unless something else may be at the config's address."""
    url, file = daemon_url(settings), settings.state_dir / TOKEN_FILE
    with suppress(OSError, ValueError):
        recorded = (settings.state_dir / ADDRESS_FILE).read_text().strip()
        if recorded == url and not is_strangers(url, file.stat().st_uid):
            return file.read_text().strip()
    return None


def journal_tail(scope: Scope, unit: str) -> list[str]:
    """The end of a unit's journal. Only probed's own is sure to hold no user's text."""
    if unit in {SERVICE, PROXY_SERVICE}:
        return asyncio.run(journal.tail(unit, scope, JOURNAL_LINES, ANSWER_WAIT_S))
    log = asyncio.run(journal.tail(unit, scope, READ_LINES, ANSWER_WAIT_S))
    return excerpt(log, Layout.of(scope).journalctl(unit))


def _variables(environment: str, files: list[str]) -> dict[str, str] | None:
    variables: dict[str, str] = {}
    with suppress(ValueError):
        variables.update(word.partition("=")[::2] for word in shlex.split(environment))
    for file in files:
        try:
            variables |= unitfile.read_env(Path(file).read_text(errors="replace"))
        except PermissionError:
            return None
        except OSError:
            continue
    return variables
