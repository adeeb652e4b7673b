"""Which socket listens on a URL's port, and who else is connected to it. Every call blocks.

The kernel's socket table is read over netlink, as `ss` does, which needs no privilege.
"""

import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from probed.host import processes

Address = IPv4Address | IPv6Address

ESTABLISHED = 1
LISTEN = 10
TIMEOUT_S = 2.0
SOCKETS_MAX = 65_536  # for each address family

# From linux/netlink.h, rtnetlink.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_RTM_GETADDR = 22
_REQUEST_DUMP = 0x301
_ERROR, _DONE = 2, 3
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_DIAG_INFO, _DIAG_V6ONLY, _DIAG_CGROUP_ID = 2, 11, 21
_HEADER = struct.Struct("=IHHII")
_IFADDRMSG = struct.Struct("=8x")
_DIAG_REQUEST = struct.Struct("=BBBxI2s2s44x")
_DIAG_MESSAGE = struct.Struct("=4x2s2s16s16s4xQ12xII")
# Milliseconds since data was last sent and received, then bytes acknowledged and received.
_TCP_INFO = struct.Struct("=44xI4xI64xQQ")


@dataclass(frozen=True, slots=True, kw_only=True)
class TcpSocket:
    address: Address
    port: int
    peer_address: Address
    peer_port: int
    cookie: int  # the kernel's id for it, which is never reused
    uid: int
    inode: int
    cgroup_id: int | None  # Linux 5.8 and later
    v6_only: bool
    sent: int
    received: int
    unanswered_ms: int


class Flow(NamedTuple):
    """Bytes on one connection, as the server sees them."""

    sent: int
    received: int
    unanswered_ms: int = 0  # since the last bytes came, if none were sent after them


def listening_socket(url: str) -> TcpSocket | None:
    """The socket that a connection to `url` would reach, if it is on this machine."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        # The kernel prefers a socket that is bound to the very address.
        candidates = sorted(tcp_sockets(LISTEN, port=port), key=lambda s: s.address.is_unspecified)
        addresses = _resolve_local(parts.hostname or "") if candidates else []
    except (OSError, ValueError):
        return None
    return next((s for address in addresses for s in candidates if _accepts(s, address)), None)


def is_strangers(url: str, owner: int) -> bool:
    """Whether a user other than `owner`, root and this one listens there, so no token may go.

    Anybody can take the port of a stopped daemon. Root forwards a container's.
    """
    listening = listening_socket(url)
    return listening is not None and listening.uid not in {owner, 0, os.geteuid()}


def flows(url: str) -> dict[int, Flow] | None:
    """Other processes' connections to a local URL's port, by socket cookie. None if unknown."""
    listening = listening_socket(url)
    if not listening:
        return None
    try:
        # Read the server's ends first, so that each of our own is also in the second list.
        served = tcp_sockets(ESTABLISHED, port=listening.port)
        clients = tcp_sockets(ESTABLISHED, peer_port=listening.port) if served else []
    except OSError:
        return None
    own_inodes = processes.socket_inodes(os.getpid()) if clients else set()
    own = {(sock.address, sock.port) for sock in clients if sock.inode in own_inodes}
    return {
        sock.cookie: Flow(sock.sent, sock.received, sock.unanswered_ms)
        for sock in served
        if (sock.peer_address, sock.peer_port) not in own and _accepts(listening, sock.address)
    }


def _resolve_local(host: str) -> list[Address]:
    """The addresses of `host`, or [] if any of them is another machine's."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [_unmapped(ip_address(str(info[4][0]).partition("%")[0])) for info in found]
    outer = {
        address for address in addresses if not (address.is_loopback or address.is_unspecified)
    }
    if outer and not outer <= local_addresses():
        return []
    # A connection to 0.0.0.0 or :: goes to loopback.
    loopback = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
    return [loopback[a.version] if a.is_unspecified else a for a in addresses]


def _accepts(listening: TcpSocket, address: Address) -> bool:
    if not listening.address.is_unspecified:
        return listening.address == address
    dual_stack = listening.address.version == 6 and not listening.v6_only
    return dual_stack or listening.address.version == address.version


def tcp_sockets(state: int, *, port: int = 0, peer_port: int = 0) -> list[TcpSocket]:
    """The IPv4 and IPv6 sockets in that state. Port 0 matches any. Raises OSError."""
    found = []
    for family in (socket.AF_INET, socket.AF_INET6):
        request = _DIAG_REQUEST.pack(
            family,
            socket.IPPROTO_TCP,
            1 << (_DIAG_INFO - 1),
            1 << state,
            port.to_bytes(2),
            peer_port.to_bytes(2),
        )
        replies = _dump(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, request)
        found += [_parse(reply, 4 if family == socket.AF_INET else 16) for reply in replies]
    return found


def local_addresses() -> set[Address]:
    """The addresses of this machine's interfaces. Raises OSError."""
    found = set()
    for reply in _dump(socket.NETLINK_ROUTE, _RTM_GETADDR, _IFADDRMSG.pack()):
        attributes = _attributes(reply[_IFADDRMSG.size :])
        packed = attributes.get(_IFA_LOCAL) or attributes.get(_IFA_ADDRESS, b"")
        if len(packed) in {4, 16}:
            found.add(ip_address(packed))
    return found


def _unmapped(address: Address) -> Address:
    """An IPv6 socket shows an IPv4 peer as ::ffff:a.b.c.d."""
    return getattr(address, "ipv4_mapped", None) or address


def _parse(reply: bytes, address_bytes: int) -> TcpSocket:
    port, peer_port, address, peer, cookie, uid, inode = _DIAG_MESSAGE.unpack_from(reply)
    attributes = _attributes(reply[_DIAG_MESSAGE.size :])
    info = attributes.get(_DIAG_INFO, b"").ljust(_TCP_INFO.size, b"\0")
    sent_ago_ms, received_ago_ms, sent, received = _TCP_INFO.unpack_from(info)
    cgroup_id = attributes.get(_DIAG_CGROUP_ID)
    return TcpSocket(
        address=_unmapped(ip_address(address[:address_bytes])),
        port=int.from_bytes(port),
        peer_address=_unmapped(ip_address(peer[:address_bytes])),
        peer_port=int.from_bytes(peer_port),
        cookie=cookie,
        uid=uid,
        inode=inode,
        cgroup_id=struct.unpack("=Q", cgroup_id)[0] if cgroup_id else None,
        v6_only=attributes.get(_DIAG_V6ONLY) == b"\1",
        sent=sent,
        received=received,
        # The kernel's clock is coarse. A tie may be a prompt reply, so it shows no wait.
        unanswered_ms=received_ago_ms if received_ago_ms < sent_ago_ms else 0,
    )


def _dump(protocol: int, kind: int, request: bytes) -> list[bytes]:
    replies: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as netlink:
        netlink.settimeout(TIMEOUT_S)
        netlink.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST_DUMP, 1, 0) + request)
        while len(replies) < SOCKETS_MAX:
            for reply_kind, reply in _records(netlink.recv(1 << 16), "=IH", _HEADER.size):
                if reply_kind in {_DONE, _ERROR}:
                    if errno := -struct.unpack_from("=i", reply)[0]:
                        raise OSError(errno, os.strerror(errno))
                    return replies
                replies.append(reply)
    return replies


def _attributes(data: bytes) -> dict[int, bytes]:
    return dict(_records(data, "=HH", 4))


def _records(data: bytes, layout: str, header_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike begin with a length and a type, and are padded to 4 bytes."""
    offset = 0
    while offset + header_bytes <= len(data):
        length, kind = struct.unpack_from(layout, data, offset)
        yield kind, data[offset + header_bytes : offset + length]
        offset += (max(length, header_bytes) + 3) & ~3
