"""Docker or Podman as the rest of probed sees it. Only `restart` and `running` raise."""

import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote as url_quote

from probed.control.containers import listing, phase, replies
from probed.control.containers.api import (
    ANSWER_WAIT_S,
    EngineApi,
    EngineError,
    EngineRefused,
    EngineSilent,
)
from probed.control.containers.listing import RunningContainer
from probed.control.containers.paths import DOCKER
from probed.control.containers.phase import ContainerPhase
from probed.control.containers.replies import Container, ContainerEvent
from probed.control.errors import RecoveryError
from probed.model import Json
from probed.model.units import Outcome, Phase, UnitStatus

log = logging.getLogger(__name__)

STATS_WAIT_S = 2.0
START_WAIT_S = 120.0  # beyond the stop's own time-out
SILENCE_KEPT_S = 10.0  # so that an engine that hangs does not hold up every probe
RUNS_MAX = 1024
COMMAND_LINES_MAX = 256
ID_PREFIX_MIN_CHARS = 8  # a name such as `db` must not pass for the start of another's id


@dataclass(slots=True)
class _ContainerRun:
    """What is remembered of one invocation, since an engine forgets its events."""

    started: float | None  # on the monotonic clock
    ended: ContainerPhase | None = None
    seen_stopping: bool = False
    restarting: bool = False  # by probed
    restart_failed: bool = False  # so its stop was probed's, and nobody's wish


class Engine:
    """One for each socket. It connects when asked."""

    def __init__(self, socket: str | None) -> None:
        self._api = EngineApi(socket)
        self.key = hashlib.sha256(bytes(self._api.path or DOCKER)).hexdigest()[:8]
        self._runs: dict[str, _ContainerRun] = {}
        self._silences: dict[str, tuple[float, UnitStatus]] = {}

    async def close(self) -> None:
        await self._api.close()

    async def status(self, name: str, *, fresh: bool = False) -> UnitStatus:
        """Unless `fresh`, an engine that has just failed to answer is not asked again."""
        now = time.monotonic()
        self._silences = {key: kept for key, kept in self._silences.items() if now < kept[0]}
        if not fresh and name in self._silences:
            return self._silences[name][1]
        try:
            status = (await self._read(name))[1]
        except EngineError as error:
            status = UnitStatus(phase=Phase.UNKNOWN, detail=str(error))
            if isinstance(error, EngineSilent):
                self._silences[name] = time.monotonic() + SILENCE_KEPT_S, status
        else:
            self._silences.pop(name, None)
        return status

    async def restart(self, name: str, invocation: str) -> None:
        """Return once the engine has started a new invocation in place of that one.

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
            failed = isinstance(error, EngineRefused) and error.status >= 500
            if not (failed or isinstance(error, EngineSilent)):
                detail = f"container {container.name} was not restarted: {error}"
                raise RecoveryError(Outcome.DENIED, detail) from error
            run.restart_failed = failed
            after = await self.status(container.id, fresh=True)
            if after.phase is not Phase.RUNNING or after.invocation == container.invocation:
                detail = f"container {container.name} did not start: {error}"
                raise RecoveryError(Outcome.FAILED, detail) from error
        finally:
            run.restarting = False

    async def cpu_s(self, name: str) -> float | None:
        return (await self.work_done(name)).get("cpu_s")

    async def work_done(self, name: str) -> Mapping[str, float]:
        """`cpu_s`, `memory_bytes` and `read_bytes`, each where the engine counts it."""
        return replies.counters(await self._stats(name))

    async def memory(self, name: str) -> tuple[str, dict[str, int], int]:
        """Its id, the keys of memory.stat that the engine passes on, and its limit or 0."""
        return replies.memory(await self._stats(name))

    async def command_lines(self, name: str) -> list[str]:
        """Of every process in the container, else the one it starts with. They may hold secrets."""
        first = replies.command(await self._ask(_route(name, "json")))
        if not first:
            return []
        # Given options for ps, Podman would run that program inside the container.
        query = {"ps_args": "args", "stream": "false"} if self._api.is_podman else {}
        rows = replies.items(await self._ask(_route(name, "top"), query), "Processes")
        lines = [str(row[-1]).strip() for row in rows if row and isinstance(row, list)]
        return lines[:COMMAND_LINES_MAX] or [first]

    async def describe(self, name: str) -> Json:
        """The container's state under the engine's names, without secrets; {} where unreadable."""
        return replies.description(await self._ask(_route(name, "json")))

    async def logs(self, name: str, lines: int) -> list[str]:
        """Its last lines, printable and without secrets; [] where they cannot be read."""
        if lines <= 0:
            return []
        query = {"stdout": "true", "stderr": "true", "timestamps": "true", "tail": str(lines)}
        try:
            body = await self._api.request("GET", _route(name, "logs"), query)
        except EngineError as error:
            log.debug("no log of container %s: %s", name, error)
            return []
        return [replies.harmless(line) for line in replies.log_lines(body)[-lines:]]

    async def running(self) -> list[RunningContainer]:
        """Raises EngineError."""
        entries = await self._api.json("/containers/json")
        if not isinstance(entries, list):
            raise self._api.not_an_engine()
        up = (entry for entry in entries if replies.text(entry, "State") == "running")
        return list(map(listing.running_container, up))

    async def wrapped_by(self, unit: str, command_lines: Sequence[str]) -> str | None:
        """The one running container that this systemd unit wraps."""
        if command_lines and not listing.runs_container_tool(command_lines):
            return None
        try:
            return listing.wrapped(unit, command_lines, await self.running())
        except EngineError as error:
            log.debug("cannot tell whether %s wraps a container: %s", unit, error)
            return None

    async def _stats(self, name: str) -> object:
        query = {"stream": "false", "one-shot": "true"}
        return await self._ask(_route(name, "stats"), query, STATS_WAIT_S)

    async def _restartable(self, name: str, invocation: str) -> Container:
        """Raise unless it is still the run that was found at fault, and nobody else is at it."""
        try:
            container, status = await self._read(name)
        except EngineError as error:
            raise RecoveryError(Outcome.DENIED, str(error)) from error
        if container is None or status.phase is Phase.UNKNOWN:
            raise RecoveryError(Outcome.DENIED, status.detail)
        if status.phase is Phase.STOPPED and not status.unasked:
            raise RecoveryError(Outcome.STOPPED, status.detail)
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
            detail = (
                f"there is no container {replies.name_of(name)} at {self._api.path}; correct "
                "`container`, or create it again: `run --rm` and `compose down` remove a container"
            )
            return None, UnitStatus(phase=Phase.MISSING, detail=detail)
        run = self._run(container)
        found = await self._phase(container, run)
        # Events take a while to read, and a restart must not rest on the state before them.
        restartable = found.phase is Phase.CRASHED or found.unasked
        if restartable and await self._inspect(container.id) != container:
            found = ContainerPhase(Phase.STOPPING)
        return container, UnitStatus(
            phase=found.phase,
            name=container.name,
            invocation=container.invocation,
            started=run.started,
            auto_restarts=container.auto_restarts,
            detail=found.detail,
            unasked=found.unasked,
            exited=found.exited,
        )

    async def _inspect(self, name: str) -> Container | None:
        try:
            container = replies.container(await self._api.json(_route(name, "json")))
        except EngineRefused as error:
            if error.status == 404:
                return None
            raise
        if container is None:
            raise self._api.not_an_engine()
        return container if name == container.name or len(name) >= ID_PREFIX_MIN_CHARS else None

    async def _phase(self, container: Container, run: _ContainerRun) -> ContainerPhase:
        if run.restarting:
            return ContainerPhase(Phase.STOPPING)
        if container.state not in phase.DOWN:
            hides_stops = container.state == "running" and not self._api.is_podman
            events = await self._events(container, time.time()) if hides_stops else []
            run.seen_stopping |= container.state == "stopping"
            return phase.while_up(container, events)
        if run.restart_failed:
            return ContainerPhase(Phase.CRASHED)
        if run.ended and run.ended.phase is Phase.STOPPED and not run.ended.unasked:
            return run.ended
        events = await self._events(container, container.finished or 0)
        found = phase.while_down(container, events, time.time(), podman=self._api.is_podman)
        if found.phase is Phase.STOPPING:
            return found
        if run.seen_stopping:
            found = phase.stopped(container)
        if found.certain:
            run.ended = found
        return run.ended or found

    async def _events(self, container: Container, end: float) -> list[ContainerEvent]:
        """Of this run, from the earliest that a stop which ends at `end` can have begun."""
        if container.started is None:
            return []
        since = max(container.started, end - container.stop_wait_s - phase.KILL_MARGIN_S)
        query = {
            "since": f"{since:.9f}",
            "filters": json.dumps({"type": ["container"], "container": [container.id]}),
        }
        if self._api.is_podman:
            query["stream"] = "false"  # at `until` it stops reading, whatever it has yet to send
        else:
            query["until"] = f"{max(since, time.time()):.9f}"
        try:
            body = await self._api.request("GET", "/events", query)
        except EngineRefused:  # it keeps none, or a proxy of the socket forbids them
            return []
        events = (replies.event(self._api.parse(line)) for line in body.splitlines() if line)
        return [event for event in events if event.at >= since]

    def _run(self, container: Container) -> _ContainerRun:
        key = container.invocation or container.id
        if (run := self._runs.pop(key, None)) is None:
            # Worked out once, so that a step of the wall clock does not move it.
            age_s = max(0.0, time.time() - (container.started or 0))
            run = _ContainerRun(time.monotonic() - age_s if container.started else None)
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
