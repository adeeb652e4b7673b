"""The files that the daemon leaves for the proxy, and for other users' commands.

The proxy's lie in the state folder. A service has them in a folder inside its own, since that is
all of the state that the proxy's sandbox shows.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from probed.config.paths import ADDRESS_FILE, default_state_dir

SHARED_FOLDER = "shared"
PROXY_TOKEN_FILE = "proxy-token"
SYSTEM_RUNTIME_DIR = Path("/run/probed")


def shared_dir() -> Path:
    """Where both processes can look without a config."""
    folder = default_state_dir()
    return folder / SHARED_FOLDER if os.environ.get("STATE_DIRECTORY") else folder


def places(state_dirs: Iterable[Path]) -> Iterator[Path]:
    """Where a daemon with one of these state folders may have left its files."""
    for folder in state_dirs:
        yield from (folder / SHARED_FOLDER, folder)


def leave_for_proxy(state_dir: Path, url: str, proxy_token: str) -> None:
    """Write the daemon's address and the proxy's token. The store reports a disk that refuses."""
    files = [(state_dir / PROXY_TOKEN_FILE, proxy_token)]
    if (shared := shared_dir()) != default_state_dir():
        files += [(shared / PROXY_TOKEN_FILE, proxy_token), (shared / ADDRESS_FILE, url)]
    for path, line in files:
        with suppress(OSError):
            write_private(path, f"{line}\n".encode())


def publish_address(url: str) -> None:
    """Tell every user where a service listens, since its config and state may be closed to them.

    The runtime folder is in RAM, so a full disk does not matter, and systemd removes it at a stop.
    """
    if folder := os.environ.get("RUNTIME_DIRECTORY", "").split(":")[0]:
        with suppress(OSError):
            write_private(path := Path(folder, ADDRESS_FILE), f"{url}\n".encode())
            path.chmod(0o644)


def write_private(path: Path, content: bytes) -> None:
    """Replace a file whole, for this user alone. Raises OSError."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
