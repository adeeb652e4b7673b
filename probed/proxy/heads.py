"""The rules for a request's head: which are refused, and the few ways in which one is changed."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

import h11

from probed.activity.proxy_protocol import SPARE_HEADER
from probed.config.values import url_address
from probed.proxy.errors import Refusal
from probed.transport import USER_AGENT

_OF_THE_BODY = rb"content-[\w-]+|transfer-encoding|accept-encoding|expect|idempotency-key"


def check_framing(head: h11.Request) -> None:
    """Raises Refusal if the server might see the body end elsewhere (RFC 9112, 6.1 and 6.3)."""
    fields = dict(head.headers)
    if b"transfer-encoding" not in fields:
        return
    if b"content-length" in fields:
        raise Refusal(400, "the request has both Content-Length and Transfer-Encoding; send one")
    if head.http_version < b"1.1":
        raise Refusal(400, "the request has Transfer-Encoding, which needs HTTP/1.1")


def server_host(url: str, *, beyond_loopback: bool) -> bytes | None:
    """The `Host` to send in place of the client's, if any, given where the proxy listens.

    Ollama checks `Host` only when it is bound to loopback. A proxy that is there too keeps that
    check. One that listens further takes the place of an Ollama that did, and that checked nothing.

    >>> server_host("http://127.0.0.1:11435", beyond_loopback=True)
    b'127.0.0.1:11435'
    """
    server = url_address(url)
    return str(server).encode() if beyond_loopback and _is_local(server.host) else None


def _is_local(host: str) -> bool:
    """Whether a connection to this host goes over loopback."""
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def with_host(head: h11.Request, raw: bytes, host: bytes) -> bytes:
    """Set `Host`. A page's request to its own origin stays one; any other `Origin` is kept."""
    fields = dict(head.headers)
    scheme, _, authority = fields.get(b"origin", b"").partition(b"://")
    if scheme in {b"http", b"https"} and authority == fields.get(b"host"):
        raw = _set(raw, b"origin", scheme + b"://" + host)
    return _set(raw, b"host", host)


def with_clients_host(head: h11.Request, response: bytes, host: bytes) -> bytes:
    """Undo `with_host` in a `Location`, which would send the client to its own loopback."""
    asked = dict(head.headers).get(b"host")
    start = rb"(?im)^(location:[ \t]*(?:https?:)?//)%s(?=[/?#\s])" % re.escape(host)
    return re.sub(start, lambda found: found[1] + asked, response) if asked else response


def as_last(head: h11.Request, raw: bytes) -> bytes:
    """Ask for `Connection: close`. The server repeats it, which tells the client in good time."""
    fields = dict(head.headers)
    if b"upgrade" in fields:
        return raw
    if b"connection" in fields:
        return _set(raw, b"connection", b"close")
    return raw.replace(b"\n", b"\nConnection: close\r\n", 1)


def for_spare(raw: bytes, url: str) -> bytes:
    """Name the spare, and tell a proxy there not to pass the request on to its own."""
    mark = b"\n%s: 1\r\n" % SPARE_HEADER.encode()
    return _set(raw, b"host", urlsplit(url).netloc.encode("idna")).replace(b"\n", mark, 1)


def as_own(raw: bytes) -> bytes:
    """Name probed as the sender, so that a proxy further on does not count a user's request."""
    raw = re.sub(_field(b"user-agent") + rb"\r?\n", b"", raw)
    return raw.replace(b"\n", b"\nUser-Agent: %s\r\n" % USER_AGENT.encode(), 1)


def for_body(raw: bytes, path: str, length: int) -> bytes:
    """The client's head, with its key, for a JSON body that the proxy has written."""
    line, _, fields = raw.partition(b"\n")
    start = b"POST %s %s\r\n" % (path.encode(), line.split()[-1])
    body = b"Content-Type: application/json\r\nContent-Length: %d\r\n" % length
    return start + body + re.sub(_field(_OF_THE_BODY) + rb"\r?\n", b"", fields)


def _field(names: bytes) -> bytes:
    """A pattern for a field, with any folded lines of it."""
    return rb"(?im)^(%s):[^\r\n]*(?:\r?\n[ \t][^\r\n]*)*" % names


def _set(raw: bytes, name: bytes, value: bytes) -> bytes:
    return re.sub(_field(name), lambda found: b"%s: %s" % (found[1], value), raw)
