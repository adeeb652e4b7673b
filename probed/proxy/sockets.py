"""The listening sockets: those that systemd passes, or else the proxy's own."""

import errno
import ipaddress
import os
import socket
from collections.abc import Container

from probed.config import Address

BACKLOG = 2048
_FIRST_PASSED = 3
_FIXES = {
    errno.EADDRINUSE: "the port is in use. Move the server off it, or stop the other proxy",
    errno.EACCES: "permission denied. Use a port above 1023, or let `probed install` bind it",
}


class BindError(Exception):
    """The message says what to do."""


def passed_sockets() -> list[socket.socket]:
    """By the protocol of sd_listen_fds."""
    count, owner = os.environ.pop("LISTEN_FDS", ""), os.environ.pop("LISTEN_PID", "")
    if not count.isdecimal() or owner != str(os.getpid()):
        return []
    try:
        passed = [socket.socket(fileno=_FIRST_PASSED + n) for n in range(int(count))]
    except OSError as error:
        raise BindError(f"$LISTEN_FDS names no socket: {error.strerror}") from None
    for sock in passed:
        sock.set_inheritable(False)
    return [sock for sock in passed if sock.family in {socket.AF_INET, socket.AF_INET6}]


def listen(address: Address, passed: list[socket.socket]) -> list[socket.socket]:
    """Copies of those of `passed` that are at this address, or else new ones."""
    made: list[socket.socket] = []
    try:
        places = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        hosts = {str(place[4][0]): place[0] for place in places}
        if ours := [sock.dup() for sock in passed if _is_at(sock, hosts, address.port)]:
            return ours
        for host, family in hosts.items():
            try:
                made.append(_bind(host, address.port, family))
            except OSError as error:
                # `localhost` also names ::1 on a machine that has no IPv6.
                absent = error.errno in {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}
                if not absent or family != socket.AF_INET6 or len(hosts) == 1:
                    raise
    except OSError as error:
        for sock in made:
            sock.close()
        fix = _FIXES.get(error.errno or 0, "give `proxy` an address of this machine")
        raise BindError(f"cannot listen on {address}: {fix}") from None
    return made


def _bind(host: str, port: int, family: socket.AddressFamily) -> socket.socket:
    both = host == "::" and socket.has_dualstack_ipv6()  # as systemd would
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)


def _is_at(sock: socket.socket, hosts: Container[str], port: int) -> bool:
    host, bound_port = sock.getsockname()[:2]
    return bound_port == port and (host in hosts or ipaddress.ip_address(host).is_unspecified)
