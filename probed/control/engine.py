"""Read and restart containers through the Docker API's socket, which Podman serves too."""

import asyncio
import errno
import hashlib
import json
import logging
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote as url_quote

import aiohttp
from aiohttp.http import HttpProcessingError

from probed.control import container_state as replies
from probed.control.container_state import Container, ContainerEvent, RunningContainer
from probed.control.errors import EngineError, EngineRefused, EngineUnanswered, RecoveryError
from probed.model import Json
from probed.model.causes import Fault
from probed.model.units import Outcome, Phase, UnitStatus
from probed.text import duration, quote, scrub
from probed.transport import Response, StreamingResponse, parse_json

log = logging.getLogger(__name__)

DOCKER = Path("/run/docker.sock")
PODMAN = Path("/run/podman/podman.sock")
ANSWER_WAIT_S = 5.0
BODY_MAX_BYTES = 4 << 20
STATS_WAIT_S = 2.0
START_WAIT_S = 120.0  # beyond the stop's own time-out
UNANSWERED_KEPT_S = 10.0  # so that an engine that hangs does not hold up every probe
RUNS_MAX = 1024
COMMAND_LINES_MAX = 256
ID_PREFIX_MIN_CHARS = 8  # a name such as `db` must not pass for the start of another's id

_START_IT = (
    "start Docker, or run `sudo systemctl enable --now podman.socket`, or correct "
    "`container_socket`"
)


def usual_sockets() -> list[Path]:
    """The engine sockets that exist, the preferred one first. `DOCKER_HOST` overrides them."""
    host = os.environ.get("DOCKER_HOST", "")
    if host.startswith("unix://"):
        return [_real_path(host)]
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    paths = (DOCKER, Path("/var/run/docker.sock"), PODMAN)
    rootless = (runtime / "docker.sock", runtime / "podman/podman.sock")
    return list(dict.fromkeys(_real_path(str(p)) for p in (*paths, *rootless) if _is_socket(p)))


def find_socket(named: str | None) -> Path | None:
    return _real_path(named) if named else next(iter(usual_sockets()), None)


def program_for(socket: Path, *, podman: bool) -> str:
    """`docker` or `podman`, with sudo and the socket's address where they are needed."""
    rootless = socket.is_relative_to("/run/user")
    sudo, address = "" if rootless else "sudo ", shlex.quote(f"unix://{socket}")
    if podman or socket.name == PODMAN.name:
        usual = socket == PODMAN or (rootless and socket.parts[4:] == PODMAN.parts[2:])
        return f"{sudo}podman" if usual else f"{sudo}podman --url {address}"
    return f"{sudo}docker" if socket == DOCKER else f"{sudo}docker -H {address}"


def _real_path(socket: str) -> Path:
    return Path(os.path.realpath(socket.removeprefix("unix://")))


def _is_socket(path: Path) -> bool:
    try:
        return path.is_socket()
    except OSError:  # in a folder that is closed to this user
        return False


class EngineApi:
    """HTTP requests to an engine, bounded in time and bytes. They raise EngineError.

    Each has a connection of its own, so the engine may restart between any two.
    """

    def __init__(self, socket: str | None) -> None:
        self.path: Path | None = find_socket(socket)
        self.is_podman = False  # according to its last answer
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def json(
        self, route: str, query: Mapping[str, str] | None = None, timeout_s: float = ANSWER_WAIT_S
    ) -> Any:
        return self.parse(await self.request("GET", route, query, timeout_s))

    def parse(self, body: bytes) -> Any:
        try:
            return parse_json(body)
        except Fault:
            raise self.not_an_engine() from None

    def not_an_engine(self) -> EngineError:
        return EngineError(
            f"{self.path} does not speak the Docker API", "correct `container_socket`"
        )

    async def request(
        self,
        method: str,
        route: str,
        query: Mapping[str, str] | None = None,
        timeout_s: float = ANSWER_WAIT_S,
    ) -> bytes:
        """Returns the body. The route names no API version, as engines accept different ones."""
        session, url = self._open(), f"http://localhost{route}"
        try:
            async with (
                asyncio.timeout(timeout_s),
                session.request(method, url, params=query, allow_redirects=False) as answer,
            ):
                response = await StreamingResponse(answer, BODY_MAX_BYTES).whole()
        except aiohttp.ClientConnectorError as error:
            raise self._cannot_connect(error.os_error) from None
        except TimeoutError:
            raise self._unanswered(f"gave no answer in {duration(timeout_s)}") from None
        except Fault as fault:
            raise self._unanswered(f"gave an unusable answer ({fault.detail})") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise self._unanswered("broke off its answer") from None
        self.is_podman = "Libpod-Api-Version" in response.headers
        if response.status >= 300:
            raise self._refused(response)
        return response.body

    def _open(self) -> aiohttp.ClientSession:
        self.path = self.path or find_socket(None)  # the engine may start after probed
        if self.path is None:
            raise EngineError("found no Docker or Podman socket that probed may see", _START_IT)
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(str(self.path), force_close=True, limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
            )
        return self._session

    def _cannot_connect(self, error: OSError) -> EngineError:
        if error.errno in {errno.EACCES, errno.EPERM}:
            fix = (
                "run `sudo probed install` again, "
                "or let its user join the socket's group, which is as good as root"
            )
            return EngineError(f"probed has no permission to use {self.path}", fix, no_access=True)
        if error.errno == errno.ENOENT:
            return EngineError(f"there is no socket at {self.path}", _START_IT)
        return EngineError(f"cannot connect to {self.path} ({error.strerror or error})", _START_IT)

    def _unanswered(self, what: str) -> EngineUnanswered:
        return EngineUnanswered(
            f"the container engine at {self.path} {what}", "see the engine's log"
        )

    def _refused(self, response: Response) -> EngineError:
        try:
            message = str(response.json()["message"])
        except (Fault, KeyError, TypeError):
            if response.status == 404:  # which must not read as a missing container
                return self.not_an_engine()
            message = response.text
        return EngineRefused(response.status, quote(scrub(message[:2000].strip()), 300))


@dataclass(slots=True)
class _ContainerRun:
    """What is remembered of one invocation, since an engine forgets its events."""

    container: Container  # as first seen
    started: float | None  # on the monotonic clock
    seen_up: float = 0  # when last, on the wall clock
    ended: UnitStatus | None = None
    seen_stopping: bool = False
    restarting: bool = False  # probed is restarting it now
    restart_failed: bool = False  # it is down because probed's restart failed, not on purpose


class Engine:
    """The Docker or Podman engine at one socket. Only `restart` and `running` raise."""

    def __init__(self, socket: str | None) -> None:
        self._api = EngineApi(socket)
        self.key = hashlib.sha256(bytes(self._api.path or DOCKER)).hexdigest()[:8]
        self._runs: dict[str, _ContainerRun] = {}
        self._timeouts: dict[str, tuple[float, UnitStatus]] = {}

    @property
    def program(self) -> str:
        """How an operator's command for this engine begins."""
        return program_for(self._api.path or DOCKER, podman=self._api.is_podman)

    async def close(self) -> None:
        await self._api.close()

    async def status(self, name: str, *, fresh: bool = False) -> UnitStatus:
        """The container's status. Unless `fresh`, an engine that just hung is not asked again."""
        now = time.monotonic()
        self._timeouts = {key: kept for key, kept in self._timeouts.items() if now < kept[0]}
        if not fresh and name in self._timeouts:
            return self._timeouts[name][1]
        try:
            status = (await self._read(name))[1]
        except EngineError as error:
            status = error.status
            if isinstance(error, EngineUnanswered):
                self._timeouts[name] = time.monotonic() + UNANSWERED_KEPT_S, status
        else:
            self._timeouts.pop(name, None)
        return status

    async def restart(self, name: str, invocation: str) -> None:
        """Replace that invocation, and return once the engine has started the new one.

        It also starts a container that is stopped and `unasked`, for which `invocation` may be "".
        Raises RecoveryError: STOPPED if the container was stopped or paused on purpose, else
        DENIED if nothing was touched, else FAILED.
        """
        container = await self._restartable(name, invocation)
        run, wait_s = self._run(container), container.stop_wait_s + START_WAIT_S
        run.restarting = True
        try:
            # By id, since the name may have passed to a new container.
            await self._api.request("POST", _route(container.id, "restart"), timeout_s=wait_s)
        except EngineError as error:
            failed = isinstance(error, EngineRefused) and error.code >= 500
            if not (failed or isinstance(error, EngineUnanswered)):
                detail = f"container {container.name} was not restarted: {error}"
                raise RecoveryError(Outcome.DENIED, detail) from error
            run.restart_failed = failed
            after = await self.status(container.id, fresh=True)
            if after.phase is not Phase.RUNNING or after.invocation == container.invocation:
                detail = f"container {container.name} did not start: {error}"
                raise RecoveryError(Outcome.FAILED, detail) from error
        finally:
            run.restarting = False

    async def was_stopped(self, name: str) -> bool | None:
        """Whether the engine was asked to stop a container that has been removed since.

        None: it cannot be told, as Podman often logs such a stop just as it logs an exit.
        """
        run = next((r for r in reversed(self._runs.values()) if r.container.name == name), None)
        if run and not run.seen_stopping:
            with suppress(EngineError):
                events = await self._events(run.container, run.seen_up)
                run.seen_stopping = replies.shows_stop(events)
        if run and run.seen_stopping:
            return True
        return None if self._api.is_podman else False

    async def first_process(self, name: str) -> tuple[str, int]:
        """Its id, and its first process's pid on the engine's host. ("", 0) unless it runs."""
        container = replies.container(await self._ask(_route(name, "json")))
        return (container.id, container.pid) if container and container.pid else ("", 0)

    async def cpu_s(self, name: str) -> float | None:
        return (await self.work_done(name)).get("cpu_s")

    async def work_done(self, name: str) -> Mapping[str, float]:
        """`cpu_s`, `memory_bytes` and `read_bytes`, each only if the engine counts it."""
        return replies.counters(await self._stats(name))

    async def memory(self, name: str) -> tuple[str, dict[str, int], int]:
        """Its id, the keys of memory.stat that the engine passes on, and its limit or 0."""
        return replies.memory(await self._stats(name))

    async def command_lines(self, name: str) -> list[str]:
        """The command line of each process, or else the container's own. They may hold secrets."""
        first = replies.command(await self._ask(_route(name, "json")))
        if not first:
            return []
        # Given options for ps, Podman would run that program inside the container.
        query = {"ps_args": "args", "stream": "false"} if self._api.is_podman else {}
        rows = replies.items(await self._ask(_route(name, "top"), query), "Processes")
        lines = [str(row[-1]).strip() for row in rows if row and isinstance(row, list)]
        return lines[:COMMAND_LINES_MAX] or [first]

    async def describe(self, name: str) -> Json:
        """The container's state under the engine's names, without secrets. {} if unreadable."""
        return replies.description(await self._ask(_route(name, "json")))

    async def logs(self, name: str, lines: int) -> list[str]:
        """The container's last log lines, without secrets. [] if they cannot be read."""
        if lines <= 0:
            return []
        query = {"stdout": "true", "stderr": "true", "timestamps": "true", "tail": str(lines)}
        try:
            body = await self._api.request("GET", _route(name, "logs"), query)
        except EngineError as error:
            log.debug("no log of container %s: %s", name, error)
            return []
        safe = map(replies.safe_line, replies.log_lines(body)[-lines:])
        return await asyncio.to_thread(list, safe)

    async def running(self) -> list[RunningContainer]:
        """The running containers. Raises EngineError."""
        entries = await self._api.json("/containers/json")
        if not isinstance(entries, list):
            raise self._api.not_an_engine()
        up = (entry for entry in entries if replies.text(entry, "State") == "running")
        return list(map(replies.running_container, up))

    async def wrapped_by(self, unit: str, command_lines: Sequence[str]) -> str | None:
        """The one running container that this systemd unit wraps."""
        if command_lines and not replies.runs_container_tool(command_lines):
            return None
        try:
            return replies.wrapped(unit, command_lines, await self.running())
        except EngineError as error:
            log.debug("cannot tell whether %s wraps a container: %s", unit, error)
            return None

    async def _stats(self, name: str) -> object:
        query = {"stream": "false", "one-shot": "true"}
        return await self._ask(_route(name, "stats"), query, STATS_WAIT_S)

    async def _restartable(self, name: str, invocation: str) -> Container:
        """Raise unless the invocation that failed is still current, and nobody is stopping it."""
        try:
            container, status = await self._read(name)
        except EngineError as error:
            raise RecoveryError(Outcome.DENIED, str(error)) from error
        if container is None or status.phase is Phase.UNKNOWN:
            raise RecoveryError(Outcome.DENIED, status.explanation)
        if status.phase is Phase.STOPPED and not status.unasked:
            raise RecoveryError(Outcome.STOPPED, status.explanation)
        if status.phase is Phase.STOPPING:
            detail = f"container {status.name} is already being stopped or restarted"
            raise RecoveryError(Outcome.DENIED, detail)
        if status.invocation != invocation and (invocation or not status.unasked):
            detail = f"container {status.name} has started anew since it was found at fault"
            raise RecoveryError(Outcome.DENIED, detail)
        return container

    async def _read(self, name: str) -> tuple[Container | None, UnitStatus]:
        container = await self._inspect(name)
        if container is None:
            detail = f"there is no container {replies.name_of(name)} at {self._api.path}"
            fix = (
                "correct `container`, or create it again: "
                "`run --rm` and `compose down` remove a container"
            )
            return None, UnitStatus(phase=Phase.MISSING, detail=detail, fix=fix)
        run = self._run(container)
        found = await self._status_of(container, run)
        # Events take a while to read, and a restart must not rest on the state before them.
        restartable = found.phase is Phase.CRASHED or found.unasked
        if restartable and await self._inspect(container.id) != container:
            found = UnitStatus(phase=Phase.STOPPING)
        return container, replace(
            found,
            name=container.name,
            invocation=container.invocation,
            started=run.started,
            auto_restarts=container.auto_restarts,
        )

    async def _inspect(self, name: str) -> Container | None:
        try:
            container = replies.container(await self._api.json(_route(name, "json")))
        except EngineRefused as error:
            if error.code == 404:
                return None
            raise
        if container is None:
            raise self._api.not_an_engine()
        return container if name == container.name or len(name) >= ID_PREFIX_MIN_CHARS else None

    async def _status_of(self, container: Container, run: _ContainerRun) -> UnitStatus:
        if run.restarting:
            return UnitStatus(phase=Phase.STOPPING)
        if container.state not in replies.DOWN_STATES:
            hides_stops = container.state == "running" and not self._api.is_podman
            events = await self._events(container, time.time()) if hides_stops else []
            run.seen_stopping |= container.state == "stopping"
            run.seen_up = time.time()
            return replies.up_status(container, events)
        if run.restart_failed:
            return UnitStatus(phase=Phase.CRASHED)
        if run.ended and run.ended.phase is Phase.STOPPED and not run.ended.unasked:
            return run.ended
        events = await self._events(container, (container.finished or 0) - replies.DRAIN_MAX_S)
        now = time.time()
        booted = now - time.clock_gettime(time.CLOCK_BOOTTIME)
        found = replies.down_status(container, events, now, booted, podman=self._api.is_podman)
        if found.phase is Phase.STOPPING:
            return found
        if run.seen_stopping:
            found = replies.stopped(container)
        # "Cannot tell" must not replace a verdict from when the engine still had the events.
        if found.exited or not found.unasked:
            run.ended = found
        return run.ended or found

    async def _events(self, container: Container, end: float) -> list[ContainerEvent]:
        """This run's events, back to the earliest start of a stop that would end at `end`."""
        if container.started is None:
            return []
        since = max(container.started, end - container.stop_wait_s - replies.KILL_MARGIN_S)
        query = {
            "since": f"{since:.9f}",
            "filters": json.dumps({"type": ["container"], "container": [container.id]}),
        }
        if self._api.is_podman:
            query["stream"] = "false"  # with `until`, Podman drops events that it has not sent
        else:
            query["until"] = f"{max(since, time.time()):.9f}"
        try:
            body = await self._api.request("GET", "/events", query)
        except EngineRefused:  # it keeps no events, or a proxy on the socket forbids them
            return []
        events = (replies.event(self._api.parse(line)) for line in body.splitlines() if line)
        return [event for event in events if event.at >= since]

    def _run(self, container: Container) -> _ContainerRun:
        key = container.invocation or container.id
        if (run := self._runs.pop(key, None)) is None:
            # Worked out once, so that a step of the wall clock does not move it.
            age_s = max(0.0, time.time() - (container.started or 0))
            started = time.monotonic() - age_s if container.started else None
            run = _ContainerRun(container, started)
        self._runs[key] = run
        if len(self._runs) > RUNS_MAX:
            del self._runs[next(iter(self._runs))]
        return run

    async def _ask(
        self, route: str, query: Mapping[str, str] | None = None, timeout_s: float = ANSWER_WAIT_S
    ) -> Any:
        try:
            return await self._api.json(route, query, timeout_s)
        except EngineError as error:
            log.debug("no answer from the container engine: %s", error)
            return None


def _route(name: str, what: str) -> str:
    return f"/containers/{url_quote(name, safe='', errors='replace')}/{what}"
