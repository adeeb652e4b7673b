"""The proxy's sockets: those that it listens on, and new connections to servers."""

import asyncio
import errno
import logging
import os
import socket
import ssl
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Protocol

from probed.config import Address
from probed.proxy.peer import Peer

log = logging.getLogger(__name__)

BACKLOG = 2048
ACCEPT_TURNS = 4  # of the event loop, from accept() until asyncio calls `connection_made`

_FIRST_PASSED_FD = 3
_REINSTALL = "run `sudo probed install` (for a user service, `probed install --user`)"
_BIND_FIXES = {
    errno.EADDRINUSE: "the port is in use. Move the server off it, or stop the other proxy",
    errno.EACCES: "permission denied. Use a port above 1023, or let `probed install` bind it",
}


class ProxyNetwork(Protocol):
    """Where the proxy's connections come from."""

    socket_activated: bool  # systemd keeps the listening sockets open while the proxy restarts

    async def listen(self, address: Address, accept: Callable[[], Peer]) -> bool:
        """Bind the address, but accept nothing yet. Raises BindError.

        Returns whether the address is beyond loopback.
        """

    async def start_accepting(self) -> None: ...

    async def stop_listening(self, addresses: Iterable[Address]) -> None: ...

    async def connect(self, address: Address, tls: ssl.SSLContext | None) -> Peer:
        """Raises OSError."""


class BindError(Exception):
    """An address cannot be listened on. The message says what to do."""


class TcpNetwork:
    """Listens on the sockets that systemd passed, or else on sockets of its own."""

    def __init__(self, passed: Iterable[socket.socket] = ()) -> None:
        self._passed = list(passed)
        self._servers: dict[Address, list[asyncio.Server]] = {}
        self._spare: set[socket.socket] = set()  # passed, but no target has its address
        self.socket_activated = bool(self._passed)

    async def listen(self, address: Address, accept: Callable[[], Peer]) -> bool:
        loop = asyncio.get_running_loop()
        try:
            places = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            hosts = {str(place[4][0]): place[0] for place in places}
            passed = [sock.dup() for sock in self._passed if _is_at(sock, hosts, address.port)]
            sockets = passed or _bind_all(hosts, address.port)
        except OSError as error:
            fix = _BIND_FIXES.get(error.errno or 0, "give `proxy` an address of this machine")
            held = any(sock.getsockname()[1] == address.port for sock in self._passed)
            if held and error.errno == errno.EADDRINUSE:
                fix = f"systemd holds that port for the proxy at another address; {_REINSTALL}"
            raise BindError(f"cannot listen on {address}: {fix}") from None
        self._servers[address] = [
            await loop.create_server(accept, sock=sock, start_serving=False) for sock in sockets
        ]
        return not all(ip_address(host).is_loopback for host in hosts)

    async def start_accepting(self) -> None:
        for server in [each for servers in self._servers.values() for each in servers]:
            await server.start_serving()
            with server.sockets[0].dup() as same:
                # Not asyncio's `backlog`, which is also how many it accepts without a pause.
                same.listen(BACKLOG)
                # Connections inherit it. asyncio sets it only on sockets of its own making.
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._hang_up_on_spare_sockets()

    async def stop_listening(self, addresses: Iterable[Address]) -> None:
        servers = [each for address in addresses for each in self._servers.pop(address)]
        try:
            # asyncio drops a connection that it has just accepted if its server closes too soon.
            for server in servers:
                asyncio.get_running_loop().remove_reader(server.sockets[0])
            for _ in range(ACCEPT_TURNS):
                await asyncio.sleep(0)
        finally:
            for server in servers:
                server.close()

    async def connect(self, address: Address, tls: ssl.SSLContext | None) -> Peer:
        loop = asyncio.get_running_loop()
        _, peer = await loop.create_connection(Peer, address.host, address.port, ssl=tls)
        return peer

    def close_passed(self) -> None:
        """Let go of systemd's sockets, so that it can bind their ports anew."""
        while self._passed:
            asyncio.get_running_loop().remove_reader(sock := self._passed.pop())
            sock.close()

    def _hang_up_on_spare_sockets(self) -> None:
        """systemd keeps them open, so their clients would otherwise wait for ever."""
        loop = asyncio.get_running_loop()
        used = {s.sockets[0].getsockname() for servers in self._servers.values() for s in servers}
        spare = {sock for sock in self._passed if sock.getsockname() not in used}
        for sock in self._spare - spare:
            loop.remove_reader(sock)
        for sock in spare - self._spare:
            address = Address(*sock.getsockname()[:2])
            log.warning("systemd holds %s, which is no target's `proxy`; %s", address, _REINSTALL)
            sock.setblocking(False)
            loop.add_reader(sock, _hang_up, sock)
        self._spare = spare


def passed_sockets() -> list[socket.socket]:
    """The listening sockets that systemd passed, as sd_listen_fds finds them."""
    count, owner = os.environ.pop("LISTEN_FDS", ""), os.environ.pop("LISTEN_PID", "")
    if not count.isdecimal() or owner != str(os.getpid()):
        return []
    try:
        passed = [socket.socket(fileno=_FIRST_PASSED_FD + n) for n in range(int(count))]
    except OSError as error:
        raise BindError(f"$LISTEN_FDS names no socket: {error.strerror}") from None
    for sock in passed:
        sock.set_inheritable(False)
    return [sock for sock in passed if sock.family in {socket.AF_INET, socket.AF_INET6}]


def _bind_all(hosts: Mapping[str, socket.AddressFamily], port: int) -> list[socket.socket]:
    """Raises OSError, and then leaves nothing bound."""
    made: list[socket.socket] = []
    for host, family in hosts.items():
        try:
            made.append(_bind(host, port, family))
        except OSError as error:
            # `localhost` also names ::1 on a machine that has no IPv6.
            absent = error.errno in {errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT}
            if not absent or family != socket.AF_INET6 or len(hosts) == 1:
                for sock in made:
                    sock.close()
                raise
    return made


def _bind(host: str, port: int, family: socket.AddressFamily) -> socket.socket:
    """As for Ollama, `0.0.0.0` and `::` both mean every address, of IPv4 and of any IPv6."""
    both = False
    if ip_address(host).is_unspecified:
        both = socket.has_dualstack_ipv6()
        host, family = ("::", socket.AF_INET6) if both else ("0.0.0.0", socket.AF_INET)
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)


def _hang_up(listener: socket.socket) -> None:
    with suppress(OSError):
        listener.accept()[0].close()


def _is_at(sock: socket.socket, hosts: Container[str], port: int) -> bool:
    host, bound_port = sock.getsockname()[:2]
    return bound_port == port and (host in hosts or ip_address(host).is_unspecified)
