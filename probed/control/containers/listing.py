"""The running containers, and which of them a systemd unit wraps. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from probed.control.containers import replies

_TOOLS = frozenset({"docker", "podman", "conmon", "docker-compose", "podman-compose"})
_LAUNCHERS = re.compile(r"python[\d.]*|sudo|env")
_COMPOSE = "com.docker.compose.project"


@dataclass(frozen=True, slots=True)
class Published:
    host: str
    port: int
    inner_port: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunningContainer:
    id: str
    name: str
    image: str = ""
    command: str = field(default="", repr=False)  # may hold secrets
    labels: Mapping[str, str] = field(default_factory=dict, repr=False)
    published: tuple[Published, ...] = ()

    @property
    def unit(self) -> str | None:
        """Of a quadlet, or of a unit from `podman generate systemd`."""
        return self.labels.get("PODMAN_SYSTEMD_UNIT")

    @property
    def is_infra(self) -> bool:
        """It holds a pod's namespaces, and shows the pod's ports and label as its own."""
        return self.name.endswith("-infra")


def running_container(entry: Any) -> RunningContainer:
    labels = replies.field(entry, "Labels")
    # Docker lists a link's name too, as /other/alias.
    names = [
        name for name in map(replies.name_of, replies.items(entry, "Names")) if "/" not in name
    ]
    return RunningContainer(
        id=replies.text(entry, "Id"),
        name=names[0] if names else replies.name_of(replies.text(entry, "Id")),
        image=replies.text(entry, "Image"),
        command=replies.text(entry, "Command"),
        labels={k: str(v) for k, v in labels.items()} if isinstance(labels, dict) else {},
        published=tuple(
            Published(replies.text(p, "IP") or "0.0.0.0", port, replies.number(p, "PrivatePort"))
            for p in replies.items(entry, "Ports")
            if replies.text(p, "Type") == "tcp" and (port := replies.number(p, "PublicPort"))
        ),
    )


def runs_container_tool(command_lines: Sequence[str]) -> bool:
    return any(_calls(command_lines))


def wrapped(
    unit: str, command_lines: Sequence[str], containers: Sequence[RunningContainer]
) -> str | None:
    """None unless exactly one fits: another container's CPU time would mislead."""
    labelled = [c for c in containers if c.unit == unit and not c.is_infra]
    calls = list(_calls(command_lines))
    found = labelled or [c for c in containers if any(_runs(call, unit, c) for call in calls)]
    if not found and not command_lines:  # `compose up -d` leaves no process in its unit
        found = [c for c in containers if _in_project([], unit, c)]
    return found[0].name if len(found) == 1 else None


def _calls(command_lines: Sequence[str]) -> Iterator[list[str]]:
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
