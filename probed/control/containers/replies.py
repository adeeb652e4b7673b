"""An engine's replies as plain values. Any field may be absent or of another type. No I/O."""

import shlex
import struct
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from probed.model import Json
from probed.text import clip, printable, scrub

NAME_MAX_CHARS = 255
TEXT_MAX_CHARS = 1000
SCRUB_MAX_CHARS = 16_000
STOP_WAIT_DEFAULT_S = 10.0  # both engines' default
STOP_WAIT_MAX_S = 3600.0

_FRAME = struct.Struct(">B3xI")  # the stream and the length
# Not Env or Labels: they hold secrets.
_DESCRIBED = (
    *("Id", "RestartCount", "Config.Image", "HostConfig.NetworkMode", "HostConfig.Memory"),
    *("HostConfig.RestartPolicy.Name", "State.Status", "State.ExitCode", "State.OOMKilled"),
    *("State.Error", "State.Pid", "State.StartedAt", "State.FinishedAt", "State.Health.Status"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Container:
    id: str
    name: str
    state: str
    started: float | None = None  # on the wall clock, like every time from an engine
    finished: float | None = None
    exit_code: int = 0
    oom_killed: bool = False
    auto_restarts: int = 0
    stop_wait_s: float = STOP_WAIT_DEFAULT_S

    @property
    def invocation(self) -> str:
        return f"{self.id[:12]}-{self.started:.6f}" if self.started else ""


@dataclass(frozen=True, slots=True)
class ContainerEvent:
    action: str
    at: float
    signal: str = ""  # of a `kill`; Podman does not say


def field(reply: Any, path: str) -> Any:
    for key in path.split("."):
        reply = reply.get(key) if isinstance(reply, dict) else None
    return reply


def text(reply: Any, path: str) -> str:
    return value if isinstance(value := field(reply, path), str) else ""


def number(reply: Any, path: str) -> int:
    value = field(reply, path)
    return value if isinstance(value, int) and abs(value) < 2**64 else 0


def items(reply: Any, path: str) -> list[Any]:
    return value if isinstance(value := field(reply, path), list) else []


def name_of(raw: object) -> str:
    return clip(printable(str(raw).removeprefix("/")), NAME_MAX_CHARS)


def harmless(line: str) -> str:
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
        oom_killed=field(inspected, "State.OOMKilled") is True,
        auto_restarts=number(inspected, "RestartCount"),
        # -1 is for ever.
        stop_wait_s=stop_wait_s if 0 < stop_wait_s < STOP_WAIT_MAX_S else STOP_WAIT_MAX_S,
    )


def event(reply: Any) -> ContainerEvent:
    at = number(reply, "timeNano") / 1e9 or number(reply, "time")
    return ContainerEvent(text(reply, "Action"), at, text(reply, "Actor.Attributes.signal"))


def command(inspected: Any) -> str:
    """Quoted, so that a secret with a space in it is scrubbed whole."""
    return shlex.join(filter(None, map(str, [text(inspected, "Path"), *items(inspected, "Args")])))


def description(inspected: Any) -> Json:
    if container(inspected) is None:
        return {}
    found = {path.partition(".")[2] or path: field(inspected, path) for path in _DESCRIBED}
    found |= {"Name": name_of(text(inspected, "Name")), "Command": command(inspected)}
    return {
        name: harmless(value) if isinstance(value, str) else value
        for name, value in found.items()
        if isinstance(value, str | int) and value != ""
    }


def counters(stats: Any) -> dict[str, float]:
    """An engine gives 0 for what it does not count, and for a container that is down."""
    disks = items(stats, "blkio_stats.io_service_bytes_recursive")
    found = {
        "cpu_s": number(stats, "cpu_stats.cpu_usage.total_usage") / 1e9,
        "memory_bytes": number(stats, "memory_stats.usage"),
        "read_bytes": sum(number(d, "value") for d in disks if text(d, "op").lower() == "read"),
    }
    return {name: value for name, value in found.items() if value > 0}


def memory(stats: Any) -> tuple[str, dict[str, int], int]:
    """Podman gives only a total, which holds the file cache."""
    stat = field(stats, "memory_stats.stats")
    keys = stat if isinstance(stat, dict) else {}
    container_id = text(stats, "id") or text(stats, "Id")
    return (
        container_id,
        {key: number(keys, key) for key in keys},
        number(stats, "memory_stats.limit"),
    )


def log_lines(body: bytes) -> list[str]:
    """The log comes in frames, unless the container has a terminal."""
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
    """The year 1 stands for never."""
    try:
        at = datetime.fromisoformat(stamp)
        return at.timestamp() if at.year > 1970 else None
    except (ValueError, OverflowError):
        return None
