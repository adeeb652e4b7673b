"""Interpret a container engine's replies. No I/O.

Any field of a reply may be absent or of another type. All times are on the wall clock.
"""

import re
import shlex
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from probed.model import Json
from probed.model.units import Phase, UnitStatus
from probed.text import clip, printable, scrub

NAME_MAX_CHARS = 255
TEXT_MAX_CHARS = 1000
SCRUB_MAX_CHARS = 16_000
STOP_WAIT_DEFAULT_S = 10.0  # both engines' default
STOP_WAIT_MAX_S = 3600.0
SETTLE_S = 2.0  # a stop's events, and a restart's start, come just after the exit
START_MAX_S = 60.0  # from the exit to the start, in a restart
DRAIN_MAX_S = 600.0  # from `docker kill -s TERM` to an exit that it explains
KILL_MARGIN_S = 30.0  # beyond the stop's own time-out

DOWN_STATES = frozenset({"exited", "stopped", "dead", "created", "configured", "initialized"})

_SIGKILL_EXIT = 137
_CLEAN_EXITS = frozenset({0, 130, 143})  # by itself, by SIGINT or by SIGTERM
# HUP, USR1, USR2, CONT and WINCH do not ask a server to end.
_OTHER_SIGNALS = frozenset({"1", "10", "12", "18", "28"})
_FRAME = struct.Struct(">B3xI")  # a log frame's header: the stream and the length
# The fields that an incident records. Env and Labels are left out, as they hold secrets.
_DESCRIBED = (
    *("Id", "RestartCount", "Config.Image", "HostConfig.NetworkMode", "HostConfig.Memory"),
    *("HostConfig.RestartPolicy.Name", "State.Status", "State.ExitCode", "State.OOMKilled"),
    *("State.Error", "State.Pid", "State.StartedAt", "State.FinishedAt", "State.Health.Status"),
)
_TOOLS = frozenset({"docker", "podman", "conmon", "docker-compose", "podman-compose"})
_LAUNCHERS = re.compile(r"python[\d.]*|sudo|env")
_COMPOSE = "com.docker.compose.project"


@dataclass(frozen=True, slots=True, kw_only=True)
class Container:
    """A container as `inspect` shows it."""

    id: str
    name: str
    state: str
    started: float | None = None
    finished: float | None = None
    exit_code: int = 0
    oom_killed: bool = False
    auto_restarts: int = 0
    pid: int = 0
    stop_wait_s: float = STOP_WAIT_DEFAULT_S

    @property
    def invocation(self) -> str:
        return f"{self.id[:12]}-{self.started:.6f}" if self.started else ""


@dataclass(frozen=True, slots=True)
class ContainerEvent:
    action: str
    at: float
    signal: str = ""  # of a `kill`; Podman does not say


@dataclass(frozen=True, slots=True)
class Published:
    host: str
    port: int
    inner_port: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunningContainer:
    """A container as `ps` shows it."""

    id: str
    name: str
    image: str = ""
    command: str = field(default="", repr=False)  # may hold secrets
    labels: Mapping[str, str] = field(default_factory=dict, repr=False)
    published: tuple[Published, ...] = ()

    @property
    def unit(self) -> str | None:
        """The unit that runs it, if that is a quadlet or from `podman generate systemd`."""
        return self.labels.get("PODMAN_SYSTEMD_UNIT")

    @property
    def is_infra(self) -> bool:
        """Whether it only holds a pod's namespaces. It shows the pod's ports and label."""
        return self.name.endswith("-infra")


# Parsing.


def value_at(reply: Any, path: str) -> Any:
    for key in path.split("."):
        reply = reply.get(key) if isinstance(reply, dict) else None
    return reply


def text(reply: Any, path: str) -> str:
    return value if isinstance(value := value_at(reply, path), str) else ""


def number(reply: Any, path: str) -> int:
    value = value_at(reply, path)
    return value if isinstance(value, int) and abs(value) < 2**64 else 0


def items(reply: Any, path: str) -> list[Any]:
    return value if isinstance(value := value_at(reply, path), list) else []


def name_of(raw: object) -> str:
    return clip(printable(str(raw).removeprefix("/")), NAME_MAX_CHARS)


def safe_line(line: str) -> str:
    return clip(printable(scrub(line[:SCRUB_MAX_CHARS])), TEXT_MAX_CHARS)


def container(inspected: Any) -> Container | None:
    if not (text(inspected, "Id").isalnum() and text(inspected, "State.Status")):
        return None
    stop_wait_s = number(inspected, "Config.StopTimeout") or STOP_WAIT_DEFAULT_S
    return Container(
        id=text(inspected, "Id"),
        name=name_of(text(inspected, "Name")),
        state=name_of(text(inspected, "State.Status")),
        started=_time(text(inspected, "State.StartedAt")),
        finished=_time(text(inspected, "State.FinishedAt")),
        exit_code=number(inspected, "State.ExitCode"),
        oom_killed=value_at(inspected, "State.OOMKilled") is True,
        auto_restarts=number(inspected, "RestartCount"),
        pid=number(inspected, "State.Pid"),
        # A time-out of -1 means no limit.
        stop_wait_s=stop_wait_s if 0 < stop_wait_s < STOP_WAIT_MAX_S else STOP_WAIT_MAX_S,
    )


def event(reply: Any) -> ContainerEvent:
    at = number(reply, "timeNano") / 1e9 or number(reply, "time")
    return ContainerEvent(text(reply, "Action"), at, text(reply, "Actor.Attributes.signal"))


def command(inspected: Any) -> str:
    """The container's command, quoted so that a secret with a space in it is scrubbed whole."""
    return shlex.join(filter(None, map(str, [text(inspected, "Path"), *items(inspected, "Args")])))


def description(inspected: Any) -> Json:
    if container(inspected) is None:
        return {}
    found = {path.partition(".")[2] or path: value_at(inspected, path) for path in _DESCRIBED}
    found |= {"Name": name_of(text(inspected, "Name")), "Command": command(inspected)}
    return {
        name: safe_line(value) if isinstance(value, str) else value
        for name, value in found.items()
        if isinstance(value, str | int) and value != ""
    }


def counters(stats: Any) -> dict[str, float]:
    """The work counters. A 0 is left out: it means not counted, or that the container is down."""
    disks = items(stats, "blkio_stats.io_service_bytes_recursive")
    found = {
        "cpu_s": number(stats, "cpu_stats.cpu_usage.total_usage") / 1e9,
        "memory_bytes": number(stats, "memory_stats.usage"),
        "read_bytes": sum(number(d, "value") for d in disks if text(d, "op").lower() == "read"),
    }
    return {name: value for name, value in found.items() if value > 0}


def memory(stats: Any) -> tuple[str, dict[str, int], int]:
    """The container's id, its memory.stat and its limit. Podman passes on no memory.stat."""
    stat = value_at(stats, "memory_stats.stats")
    keys = stat if isinstance(stat, dict) else {}
    container_id = text(stats, "id") or text(stats, "Id")
    return (
        container_id,
        {key: number(keys, key) for key in keys},
        number(stats, "memory_stats.limit"),
    )


def log_lines(body: bytes) -> list[str]:
    """Split a log into lines. It comes in frames, unless the container has a terminal."""
    if body[:1] in b"\0\1\2" and body[1:4] == b"\0\0\0":
        parts, at = [], 0
        while at + _FRAME.size <= len(body):
            begins = at + _FRAME.size
            at = begins + _FRAME.unpack_from(body, at)[1]
            parts.append(body[begins:at])
        body = b"".join(parts)
    lines = (line.rstrip("\r") for line in body.decode(errors="replace").split("\n"))
    return list(filter(None, lines))


def _time(stamp: str) -> float | None:
    """Parse a timestamp. Engines write the year 1 for "never"."""
    try:
        at = datetime.fromisoformat(stamp)
        return at.timestamp() if at.year > 1970 else None
    except (ValueError, OverflowError):
        return None


def running_container(entry: Any) -> RunningContainer:
    labels = value_at(entry, "Labels")
    # Docker lists a link's name too, as /other/alias.
    names = [name for name in map(name_of, items(entry, "Names")) if "/" not in name]
    return RunningContainer(
        id=text(entry, "Id"),
        name=names[0] if names else name_of(text(entry, "Id")),
        image=text(entry, "Image"),
        command=text(entry, "Command"),
        labels={k: str(v) for k, v in labels.items()} if isinstance(labels, dict) else {},
        published=tuple(
            Published(text(p, "IP") or "0.0.0.0", port, number(p, "PrivatePort"))
            for p in items(entry, "Ports")
            if text(p, "Type") == "tcp" and (port := number(p, "PublicPort"))
        ),
    )


# Crashed or stopped? Both can end as `exited` with 137, so only the events tell. A crash needs a
# `die` event with no sign of a stop around it. Anything less certain is STOPPED and `unasked`.


def stopped(container: Container) -> UnitStatus:
    detail = f"container {container.name} was stopped on purpose, so it stays stopped"
    return UnitStatus(phase=Phase.STOPPED, detail=detail)


def up_status(container: Container, events: Sequence[ContainerEvent]) -> UnitStatus:
    """The status of a container whose state is not in DOWN_STATES."""
    match container.state:
        case "running":  # Docker says so all through a stop, which only a recent `kill` shows
            return UnitStatus(phase=Phase.STOPPING if any(map(_ends_it, events)) else Phase.RUNNING)
        case "stopping" | "removing":
            return UnitStatus(phase=Phase.STOPPING)
        case "restarting":  # it waits for its restart policy
            return UnitStatus(phase=Phase.CRASHED)
        case "paused":
            detail = f"container {container.name} is paused, and probed leaves it so"
            return UnitStatus(phase=Phase.STOPPED, detail=detail)
    detail = f"container {container.name} is in the state {container.state}"
    return UnitStatus(phase=Phase.UNKNOWN, detail=detail, fix="see the engine's log")


def down_status(
    container: Container,
    events: Sequence[ContainerEvent],
    now: float,
    booted: float,
    *,
    podman: bool,
) -> UnitStatus:
    """The status of a container that is down, given the events around the end of its last run."""
    name, code = container.name, container.exit_code
    if container.started is None:
        return UnitStatus(phase=Phase.STOPPED, detail=f"container {name} has never been started")
    down_s = now - (container.finished or 0)
    actions = [event.action for event in events]
    # Podman logs a restart as it begins, and Docker when it is over.
    restarting = podman and "restart" in actions
    if 0 <= down_s < (START_MAX_S if restarting else SETTLE_S):
        return UnitStatus(phase=Phase.STOPPING)
    if restarting:
        return _unasked(f"container {name} did not start again in a restart")
    # Podman 4.3 often loses its `stop` event, but a stop cleans up once more than an exit does.
    if shows_stop(events) or actions.count("cleanup") > 1:
        return stopped(container)
    if container.oom_killed and code == _SIGKILL_EXIT:
        return UnitStatus(phase=Phase.CRASHED)
    died = not {"die", "died"}.isdisjoint(actions)
    if died and code not in _CLEAN_EXITS:
        return UnitStatus(phase=Phase.CRASHED)
    # A shutdown can end it past the engine, and then leaves the same events as a plain `kill`.
    if died and (container.finished or now) >= booted:
        detail = f"container {name} exited with {code}, and nobody stopped it"
        return replace(_unasked(detail), exited=True)
    why = "before the machine last started" if died else "and the engine has no events of that"
    return _unasked(
        f"container {name} exited with {code}, {why}: probed cannot tell a stop from a crash, "
        "and leaves it stopped"
    )


def shows_stop(events: Sequence[ContainerEvent]) -> bool:
    return any(event.action == "stop" or _ends_it(event) for event in events)


def _unasked(detail: str) -> UnitStatus:
    fix = "see its log, and start it if it should run"
    return UnitStatus(phase=Phase.STOPPED, detail=detail, fix=fix, unasked=True)


def _ends_it(event: ContainerEvent) -> bool:
    return event.action == "kill" and event.signal not in _OTHER_SIGNALS


# Which container a systemd unit wraps.


def starts_container(described: Json) -> bool:
    """Whether a unit, by its description, runs an engine's client, also inside `sh -c`."""
    words = str(described.get("ExecStart", "")).split()
    return any(word.strip("\"'").rpartition("/")[2] in _TOOLS for word in words)


def runs_container_tool(command_lines: Sequence[str]) -> bool:
    return any(_calls(command_lines))


def wrapped(
    unit: str, command_lines: Sequence[str], containers: Sequence[RunningContainer]
) -> str | None:
    """The name of the unit's container, if exactly one fits. A wrong guess would mislead."""
    labelled = [c for c in containers if c.unit == unit and not c.is_infra]
    calls = list(_calls(command_lines))
    found = labelled or [c for c in containers if any(_runs(call, unit, c) for call in calls)]
    if not found and not command_lines:  # `compose up -d` leaves no process in its unit
        found = [c for c in containers if _in_project([], unit, c)]
    return found[0].name if len(found) == 1 else None


def _calls(command_lines: Sequence[str]) -> Iterator[list[str]]:
    """The words of each command line that runs docker, podman or one of their helpers."""
    for line in command_lines:
        words = [word.strip("\"'") for word in line.split()]
        if words and _LAUNCHERS.fullmatch(words[0].rpartition("/")[2]):
            del words[0]
        if words and (tool := words[0].rpartition("/")[2]) in _TOOLS:
            yield [tool, *words[1:]]


def _runs(call: list[str], unit: str, container: RunningContainer) -> bool:
    if call[0] == "conmon":
        return container.id in _values(call, "-c", "--cid")[:1]
    verb = next((w for w in call if w in {"run", "start", "attach", "wait", "compose"}), None)
    if verb == "compose" or call[0].endswith("-compose"):
        return _in_project(call, unit, container)
    if verb is None:
        return False
    rest = call[call.index(verb) + 1 :]
    names = _values(rest, "--name")[:1] if verb == "run" else rest
    return not {container.name, container.id, container.id[:12]}.isdisjoint(names)


def _in_project(call: list[str], unit: str, container: RunningContainer) -> bool:
    if not (project := container.labels.get(_COMPOSE)):
        return False
    if named := _values(call, "-p", "--project-name"):
        return project == named[0]
    if files := [file for file in _values(call, "-f", "--file") if file.startswith("/")]:
        return files[0] in container.labels.get(f"{_COMPOSE}.config_files", "").split(",")
    return project == unit.removesuffix(".service").rpartition("@")[2]


def _values(words: list[str], *options: str) -> list[str]:
    parts = [part for w in words for part in (w.split("=", 1) if w.startswith("-") else [w])]
    return [parts[at + 1] for at in range(len(parts) - 1) if parts[at] in options]
