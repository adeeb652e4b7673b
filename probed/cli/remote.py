"""The running daemon, as the commands use it: its address, token and version, or else its store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from probed import __version__
from probed.cli import USAGE_ERROR, Problem
from probed.cli.locate import locate
from probed.cli.options import Command, announce_config, as_root, config_file_option, is_closed
from probed.client.api import (
    Api,
    ApiResponse,
    NotProbed,
    Request,
    VersionMatch,
    compare_versions,
    is_status,
)
from probed.config import unreadable_secrets
from probed.config.paths import TOKEN_FILE, UNIT, Installed, service_of
from probed.config.values import probed_url
from probed.host.sockets import is_strangers
from probed.model import Json
from probed.text import clip, printable

NO_ANSWER = 2  # the exit code
TIMEOUT_S = 15.0
COMPLETION_TIMEOUT_S = 1.0
STATUS = "/status"


class Unusable(Problem):
    """There is no daemon that this command can work with."""

    def __init__(self, message: str) -> None:
        super().__init__(message, NO_ANSWER)


class Unreachable(Unusable):
    """No daemon answers."""


class Remote:
    def __init__(
        self,
        config: Path | None,
        url: str | None,
        timeout_s: float = TIMEOUT_S,
        *,
        quiet: bool = False,
    ) -> None:
        self.location = locate(config, url)
        if self.location.config and url is None and not quiet:
            announce_config(config, self.location.config, self.location.config_remark)
        self.url = ""  # this and `token` are those of the last request
        self.token: str | None = None
        self._url_given = url is not None
        self._timeout_s = timeout_s
        self._unreadable: Path | None = None  # a token file that this user may not read
        self._version: object = None  # the daemon's, once it has been accepted

    def status(self) -> Json:
        """GET /status. Raises Unusable unless a daemon of a usable version answers."""
        status = self.ask_any_version("GET", STATUS)
        self._check_version(status["version"])
        return status

    def ask(self, method: str, path: str, body: Json | None = None) -> Json:
        """Send a request, after checking the version, so that an old daemon is left unchanged."""
        if self._version is None:
            self.status()
        return self.ask_any_version(method, path, body)

    def ask_any_version(self, method: str, path: str, body: Json | None = None) -> Json:
        """Send a request, for a caller that needs only the keys that every release has.

        Raises Unreachable, or Problem if the daemon refuses.
        """
        if not self.location.urls:
            raise self._no_address()
        failures = []
        for url in self.location.urls:
            try:
                response = self._try_tokens(url, Request(method, path, body))
            except OSError as error:
                failures.append(f"{url} ({printable(error.strerror or str(error))})")
                if isinstance(error, ConnectionRefusedError):
                    continue
                break  # something is there, and the request must not go to another daemon
            if response.status == 200:
                return response.body
            lines = map(printable, response.body["error"].split("\n"))
            message = self.token_advice() if response.status == 401 else "\n".join(lines)
            raise Problem(message, USAGE_ERROR if response.status < 500 else NO_ANSWER)
        raise Unreachable(
            f"probed does not answer at {' or '.join(failures)}. {self._start_advice()}"
        )

    def probing(self) -> bool:
        """Whether the daemon that last answered is probing, for one whose status does not say."""
        try:
            api = Api(self.url, self.token)
            return api.send(Request("GET", "/health"), self._timeout_s).status != 503
        except OSError:
            return False

    def restart_advice(self) -> str:
        restart = self._systemctl("restart")
        return f"Run `{restart}`" if restart else "Restart probed"

    def token_advice(self) -> str:
        """How to get the token that the last request lacked."""
        if os.environ.get("PROBED_TOKEN"):
            return f"$PROBED_TOKEN is not the token of the probed at {self.url}"
        if self._unreadable:
            return f"no permission to read {self._unreadable}; {as_root()}"
        if os.geteuid() != 0 and self.location.is_system_service(self.url):
            return f"no permission to read the service's token; {as_root()}"
        return (
            f"found no token for the probed at {self.url}; give its config with -c, "
            'or set $PROBED_TOKEN from the file "token" in its state folder'
        )

    @contextmanager
    def offline_store(self, unreachable: Unreachable) -> Iterator[Path]:
        """Yield the state folder of a daemon that does not answer. Re-raises if it has no store."""
        from probed.store import StoreError

        if (state_dir := self._store_folder()) is None:
            raise unreachable
        click.echo(f"probed is not answering; reading {state_dir}", err=True)
        if self.location.settings:
            unreadable_secrets(self.location.settings)  # a secret is redacted once it is read
        try:
            yield state_dir
        except StoreError as error:
            raise Problem(str(error), NO_ANSWER) from None

    def _check_version(self, running: object) -> None:
        """An older daemon may lack routes and keys. A newer one keeps them, so that only warns."""
        match = compare_versions(running, __version__)
        message = (
            f"The running probed is {printable(clip(str(running), 40))}, "
            f"and this command is {__version__}."
        )
        if match is VersionMatch.OLDER:
            raise Unusable(f"{message} It cannot work with an older daemon. {self._upgrade_fix()}")
        if match is not VersionMatch.SAME and running != self._version:
            click.echo(f"Warning: {message} Install the same version for both.", err=True)
        self._version = running

    def _upgrade_fix(self) -> str:
        if self._url_given:
            return f"Upgrade and restart the probed at {self.url}, or use a command of its version."
        if service := self._service():
            # A restart would only start the old release again, if that is installed elsewhere.
            install = "probed install --user" if service.scope == "user" else "sudo probed install"
            return f"Run `{install}` to start this one, or restart a unit that you wrote yourself."
        return "Stop the daemon, and start it again with this command's `probed run`."

    def _no_address(self) -> Unusable:
        """Why no address is known. A service of an older release runs without publishing one."""
        from probed.setup.service import show  # it runs systemctl

        config, state = self.location.config, None
        if config and (service := service_of(config)):
            state = dict(show(service.scope, UNIT, "ActiveState")).get("ActiveState")
            if state in {"active", "reloading"} and is_closed(config):
                return Unusable(
                    f"{UNIT} is running, but only root can read where it listens; {as_root()}"
                )
        why = f": {UNIT} is {printable(state)}" if state else " at any known address"
        return Unreachable(f"probed does not answer{why}. {self._start_advice()}")

    def _start_advice(self) -> str:
        if self._url_given:
            return "Check that it runs there, and that its `listen` can be reached from here"
        if status := self._systemctl("status"):
            return f"Run `{status}` to see why"
        return "Start it with `probed run`, or say where it is with -c or --url"

    def _service(self) -> Installed | None:
        """The daemon's service, if it is known to be one."""
        config = None if self._url_given else self.location.config
        return service_of(config) if config else None

    def _systemctl(self, verb: str) -> str:
        """The command for the daemon's service, or "" if it has none."""
        if (service := self._service()) is None:
            return ""
        systemctl = "systemctl --user" if service.scope == "user" else "sudo systemctl"
        return f"{systemctl} {verb} probed"

    def _try_tokens(self, url: str, request: Request) -> ApiResponse:
        """Try each token in turn: an earlier daemon on this port may have left a stale one."""
        self.url = url
        for self.token in self._tokens(url) or [None]:  # noqa: B020
            response = self._exchange(url, request)
            hidden = response.body.get("text_hidden") or response.body.get("journal_hidden")
            if response.status != 401 and not hidden:
                break
        return response

    def _tokens(self, url: str) -> list[str | None]:
        if given := os.environ.get("PROBED_TOKEN"):
            return [given.strip()]
        tokens: list[str | None] = []
        for state_dir in self.location.state_dirs_of(url):
            file = state_dir / TOKEN_FILE
            try:
                token = file.read_text(errors="replace").strip()
                if not is_strangers(url, file.stat().st_uid):
                    tokens.append(token)
            except PermissionError:
                self._unreadable = file
            except OSError:
                continue
        return tokens

    def _exchange(self, url: str, request: Request) -> ApiResponse:
        response = Api(url, self.token).send(request, self._timeout_s)
        if not _is_from_probed(request, response):
            raise NotProbed
        return response

    def _store_folder(self) -> Path | None:
        from probed.store.database import FILE_NAME

        location = self.location
        own = location.state_dirs_of(location.urls[0]) if self._url_given else location.state_dirs
        for state_dir in own:
            try:
                (state_dir / FILE_NAME).stat()
            except PermissionError:
                pass  # the error from reading it will advise sudo
            except OSError:
                continue
            return state_dir
        return None


def _is_from_probed(request: Request, response: ApiResponse) -> bool:
    if response.status != 200:
        return isinstance(response.body.get("error"), str)
    if request.path == STATUS:
        return is_status(response.body)
    return any(key in response.body for key in ("schema", "state", "id"))


def daemon_options(command: Command, *, several: bool = False) -> Command:
    """Add -c and --url, which say which daemon is meant. With `several`, `url` is a tuple."""

    def parse(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> object:
        try:
            urls = tuple(dict.fromkeys(map(probed_url, given)))
        except ValueError as error:
            raise Problem(f"--url: {error}") from None
        if len(urls) > 1 and not several:
            raise Problem(f"`probed {context.info_name}` takes one --url; run it once for each box")
        return urls if several else next(iter(urls), None)

    command = click.option(
        "--url",
        envvar="PROBED_URL",
        show_envvar=True,
        multiple=True,
        callback=parse,
        metavar="URL",
        help="The daemon's address, if not on this machine. Its token goes in $PROBED_TOKEN."
        + " Repeat it for one table of several boxes; then no token is sent." * several,
    )(command)
    return config_file_option(
        "The daemon's config. Default: the installed service's.",
        envvar="PROBED_CONFIG",
        show_envvar=True,
    )(command)


def complete_target(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Shell completion of target names: from the daemon, or else from the config."""
    names: Json = {}
    with suppress(Problem):
        given = context.params
        url = given.get("url")
        if isinstance(url, tuple):  # of several boxes, none may be sent the token
            if len(url) > 1:
                return []
            url = next(iter(url), None)
        remote = Remote(given.get("config"), url, COMPLETION_TIMEOUT_S, quiet=True)
        names = dict(remote.location.settings.targets) if remote.location.settings else {}
        names = remote.ask_any_version("GET", STATUS)["targets"]
    return [name for name in names if name.startswith(typed) and name.isprintable()]
