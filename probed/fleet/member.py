"""The name under which this probed holds restart slots."""

import secrets
import socket
from pathlib import Path

from probed.config import Address
from probed.text import digest

MARK_CHARS = 8


def member_name(listen: Address) -> str:
    """A name that no other running probed has, and that a restart of probed keeps.

    A clone copies every file, but not the kernel's id of this boot. Within one boot and one
    network namespace, only one process at a time can listen on an address.
    """
    place = _place() if listen.port else None
    mark = digest(f"{place} {listen}") if place else secrets.token_hex(MARK_CHARS)
    return f"{socket.gethostname()}:{listen.port} ({mark[:MARK_CHARS]})"


def _place() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return None  # a slot from before a restart then has to expire
