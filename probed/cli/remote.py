"""The running daemon, as the commands talk to it."""

import json
import os
from pathlib import Path
from urllib.parse import quote, urlsplit

import click

from probed.cli.errors import USAGE_ERROR, Problem
from probed.cli.locate import locate
from probed.cli.options import Command, config_file_option, say_config
from probed.config.paths import TOKEN_FILE
from probed.model import Json
from probed.text import printable

NO_ANSWER = 2
TIMEOUT_S = 15.0
COMPLETION_TIMEOUT_S = 1.0
ANSWER_MAX_BYTES = 64 << 20


class Unreachable(Problem):
    def __init__(self, message: str) -> None:
        super().__init__(message, NO_ANSWER)


class Remote:
    def __init__(
        self,
        config: Path | None,
        url: str | None,
        timeout_s: float = TIMEOUT_S,
        *,
        quiet: bool = False,
    ) -> None:
        self.where = locate(config, url)
        if self.where.config and url is None and not quiet:
            say_config(config, self.where.config, self.where.remark)
        self.url = ""  # this and `token` are those of the last answer
        self.token: str | None = None
        self._timeout_s = timeout_s
        self._unreadable: Path | None = None

    def ask(self, method: str, *path: str, query: str = "", body: Json | None = None) -> Json:
        """Raises Unreachable, or Problem where the daemon refuses."""
        route = "".join(f"/{quote(part, safe='', errors='replace')}" for part in path) + query
        failures = []
        for url in self.where.urls:
            try:
                status, answer = self._try_tokens(url, method, route, body)
            except OSError as error:
                failures.append(f"{url} ({printable(error.strerror or str(error))})")
                if isinstance(error, ConnectionRefusedError):
                    continue
                break  # something is there, and the request must not go to another daemon
            if status == 200:
                return answer
            lines = map(printable, str(answer["error"]).split("\n"))
            message = self.token_advice() if status == 401 else "\n".join(lines)
            raise Problem(message, USAGE_ERROR if status < 500 else NO_ANSWER)
        raise Unreachable(
            f"probed does not answer at {' or '.join(failures) or 'any known address'}. "
            "Check `systemctl status probed`, or say where it is with -c or --url"
        )

    def token_advice(self) -> str:
        if os.environ.get("PROBED_TOKEN"):
            return f"$PROBED_TOKEN is not the token of the probed at {self.url}"
        if self._unreadable:
            return f"no permission to read {self._unreadable}; run this with sudo"
        return (
            f"found no token for the probed at {self.url}; give its config with -c, "
            'or set $PROBED_TOKEN from the file "token" in its state folder'
        )

    def _try_tokens(self, url: str, method: str, route: str, body: Json | None) -> tuple[int, Json]:
        """An earlier daemon on the same port may have left its token in another folder."""
        self.url = url
        for self.token in self._tokens(url) or [None]:  # noqa: B020
            status, answer = self._exchange(url, method, route, body)
            if status != 401 and not (answer.get("text_hidden") or answer.get("journal_hidden")):
                break
        return status, answer

    def _tokens(self, url: str) -> list[str | None]:
        if given := os.environ.get("PROBED_TOKEN"):
            return [given.strip()]
        tokens: list[str | None] = []
        for state_dir in self.where.state_dirs_of(url):
            try:
                tokens.append((state_dir / TOKEN_FILE).read_text(errors="replace").strip())
            except PermissionError:
                self._unreadable = state_dir / TOKEN_FILE
            except OSError:
                continue
        return tokens

    def _exchange(self, url: str, method: str, route: str, body: Json | None) -> tuple[int, Json]:
        # http.client follows no redirect and uses no proxy, so the token goes nowhere else.
        from http.client import HTTPConnection, HTTPException, HTTPSConnection

        parts = urlsplit(url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        connection = kind(parts.netloc, timeout=self._timeout_s)
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {ascii(self.token)[1:-1]}"
        try:
            payload = None if body is None else json.dumps(body)
            connection.request(method, parts.path + route, payload, headers)
            response = connection.getresponse()
            answer = json.loads(response.read(ANSWER_MAX_BYTES))
        except (HTTPException, ValueError, RecursionError):
            answer = None
        finally:
            connection.close()
        if not isinstance(answer, dict) or not _is_probeds(response.status, answer):
            raise OSError("what answers there is not probed")
        return response.status, answer


def _is_probeds(status: int, answer: Json) -> bool:
    if status == 200:
        return any(key in answer for key in ("schema", "state", "id"))
    return isinstance(answer.get("error"), str)


def daemon_options(command: Command) -> Command:
    command = click.option(
        "--url",
        envvar="PROBED_URL",
        show_envvar=True,
        metavar="URL",
        help="The daemon's address, if not on this machine. Its token goes in $PROBED_TOKEN.",
    )(command)
    return config_file_option(
        "The daemon's config. Default: the installed service's.",
        envvar="PROBED_CONFIG",
        show_envvar=True,
    )(command)


def complete_target(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """From the daemon, else from the config."""
    names: Json = {}
    try:
        given = context.params
        remote = Remote(given.get("config"), given.get("url"), COMPLETION_TIMEOUT_S, quiet=True)
        names = dict(remote.where.settings.targets) if remote.where.settings else {}
        names = remote.ask("GET", "status")["targets"]
    except Problem:
        pass
    return [name for name in names if name.startswith(typed) and name.isprintable()]
