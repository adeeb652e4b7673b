"""Ports that stay free, though tests run side by side."""

import fcntl
import os
import socket
import tempfile
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

# Below those that the kernel hands out, to clients and for port 0.
PORTS = range(20000, 32768)

# A process claims a port by locking that byte of this file, until it exits.
_claims = Path(tempfile.gettempdir(), f"probed-test-ports-{os.getuid()}").open("a")  # noqa: SIM115
_ports = cycle(PORTS)


def free_port():
    """Nothing listens on it, and no other test process is given it."""
    for port in islice(_ports, len(PORTS)):
        with suppress(OSError), socket.socket() as sock:
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            sock.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
