"""Where a container engine's socket is."""

import os
from pathlib import Path

DOCKER = Path("/run/docker.sock")
PODMAN = Path("/run/podman/podman.sock")


def usual_sockets() -> list[Path]:
    """Those that exist, the preferred one first. `DOCKER_HOST` rules out the others."""
    host = os.environ.get("DOCKER_HOST", "")
    if host.startswith("unix://"):
        return [real_path(host)]
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    paths = (DOCKER, Path("/var/run/docker.sock"), PODMAN)
    rootless = (runtime / "docker.sock", runtime / "podman/podman.sock")
    return list(dict.fromkeys(real_path(str(p)) for p in (*paths, *rootless) if _is_socket(p)))


def find_socket(named: str | None) -> Path | None:
    return real_path(named) if named else next(iter(usual_sockets()), None)


def real_path(socket: str) -> Path:
    return Path(os.path.realpath(socket.removeprefix("unix://")))


def _is_socket(path: Path) -> bool:
    try:
        return path.is_socket()
    except OSError:  # in a folder that is closed to this user
        return False
