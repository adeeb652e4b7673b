"""A systemd box on a network of its own, for tests that look for servers or use default ports."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import rig
from tests.support.box import Box, daemon_venv
from tests.support.waiting import require

CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def own_network():
    """This thread, and all that it starts, sees only a fresh loopback until the block ends."""
    with Path("/proc/thread-self/ns/net").open() as original:
        unshared = _libc.unshare(CLONE_NEWNET) == 0
        require(unshared, f"cannot make a network: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert _libc.setns(original.fileno(), CLONE_NEWNET) == 0


@contextmanager
def lone_box(*binds):
    """A Box with `probed` on its PATH, in which every listening port is the test's own."""
    require(os.geteuid() == 0, "a systemd box needs root")
    rig.rig(), daemon_venv()  # building these needs the real network
    with own_network(), Box(*binds) as box:
        box.install_command()
        yield box


def sudo(box, user, *command, **options):
    """Run as root, with the variables that sudo sets."""
    env = {"SUDO_USER": user, **options.pop("env", {})}
    return box.run(*command, env=env, **options)
