"""HTTP requests, bounded in time and bytes, whose failures have a cause."""

import asyncio
import base64
import errno
import os
import socket
import ssl
import threading
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.http import HttpProcessingError
from yarl import URL

from probed import __version__
from probed.model.causes import Cause, Fault
from probed.reply.errors import cause_of, local_errno
from probed.reply.fields import parse_json as parse_json
from probed.text import duration, keep_secret

BODY_MAX_BYTES = 1 << 20
HEADER_MAX_BYTES = 8190

USER_AGENT = f"probed/{__version__}"
_HEADERS = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}


class LocalError(OSError):
    """This machine could not make the request. It says nothing about the server."""


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Mapping[str, str]  # names match in any case
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """The parsed body. Raises Fault."""
        return parse_json(self.body)


class StreamingResponse:
    """A response whose body is still arriving."""

    def __init__(self, response: aiohttp.ClientResponse, max_bytes: int) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self._content = response.content
        self._max_bytes = max_bytes
        self._received = self._inflated = 0
        # Some proxies compress although we ask them not to.
        packed = response.headers.get("Content-Encoding", "").lower() in {"gzip", "deflate"}
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if packed else None

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        while chunk := await self._content.readany():
            self._received += len(chunk)
            chunk = self._inflate(chunk)
            if max(self._received, self._inflated) > self._max_bytes:
                del chunk  # a fault's traceback would keep it
                raise Fault(Cause.BAD_BODY, f"the reply is over {self._max_bytes:,} bytes")
            if chunk:
                return chunk
        return b""

    async def whole(self) -> Response:
        body = bytearray()
        try:
            while chunk := await self.read():
                body += chunk
            return Response(self.status, self.headers, bytes(body))
        finally:
            body.clear()  # a fault's traceback would keep it

    def _inflate(self, chunk: bytes) -> bytes:
        if self._inflater is None:
            return chunk
        try:
            chunk = self._inflater.decompress(chunk, self._max_bytes - self._inflated + 1)
        except zlib.error:
            raise Fault(Cause.BAD_BODY, "the reply's compression is broken") from None
        self._inflated += len(chunk)
        return chunk


class _Resolver(aiohttp.ThreadedResolver):
    """Tracks its pending look-ups, so that a silent name server is not blamed on the target."""

    def __init__(self, own_threads: bool) -> None:
        super().__init__()
        self._own_threads = own_threads
        self.pending: Counter[str] = Counter()

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        self.pending[host] += 1
        try:
            look_up = look_up_apart if self._own_threads else super().resolve
            return await look_up(host, port, family)
        except UnicodeError:
            raise socket.gaierror(socket.EAI_NONAME, "not a valid host name") from None
        finally:
            self.pending -= Counter([host])


async def look_up_apart(
    host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
) -> list[ResolveResult]:
    """Resolve a name in a new thread. In the loop's few, a slow one would hold up the probes'."""
    found: Future[Any] = Future()
    found.set_running_or_notify_cancel()

    def run() -> None:
        try:
            found.set_result(socket.getaddrinfo(host, port, family, socket.SOCK_STREAM))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=run, name="look-up", daemon=True).start()
    flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
    return [
        ResolveResult(hostname=host, host=at[0], port=at[1], family=kind, proto=proto, flags=flags)
        for kind, _, proto, _, at in await asyncio.wrap_future(found)
    ]


class Transport:
    """Makes each request on a new connection, with no redirects and no cookies.

    Requests raise Fault, whose detail names at most the host and port, or LocalError.
    """

    def __init__(
        self,
        *,
        use_proxy: bool = False,
        headers: Mapping[str, str] | None = None,
        own_threads: bool = False,
    ) -> None:
        """`headers` go with every request. With `own_threads`, each name is resolved in one."""
        self._own_threads = own_threads
        self._headers = {**_HEADERS, **(headers or {})}
        self._use_proxy = use_proxy
        self._session: aiohttp.ClientSession | None = None
        self._resolver: _Resolver | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def fetch(
        self,
        method: str,
        url: str,
        *,
        timeout_s: float,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        data: bytes | str | None = None,
        max_bytes: int = BODY_MAX_BYTES,
        tls: ssl.SSLContext | None = None,
    ) -> Response:
        async with self.stream(
            method,
            url,
            timeout_s=timeout_s,
            headers=headers,
            json=json,
            data=data,
            max_bytes=max_bytes,
            tls=tls,
        ) as stream:
            return await stream.whole()

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        url: str,
        *,
        timeout_s: float,
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        data: bytes | str | None = None,
        max_bytes: int = BODY_MAX_BYTES,
        tls: ssl.SSLContext | None = None,
        overtime: Callable[[], float] | None = None,
    ) -> AsyncIterator[StreamingResponse]:
        """Send a request, and yield its response. Leaving the block hangs up.

        `timeout_s` bounds the whole block, unless `overtime` then grants more seconds.
        """
        address, login = _split_login(url)
        try:
            async with _TimeLimit(timeout_s, overtime) if overtime else asyncio.timeout(timeout_s):
                try:
                    response = await self._open().request(
                        method,
                        address,
                        headers={**login, **(headers or {})},
                        json=json,
                        data=data,
                        ssl=tls or True,
                        allow_redirects=False,
                    )
                except (ValueError, aiohttp.NonHttpUrlClientError) as error:
                    if isinstance(error, OSError):  # a bad certificate is both
                        raise
                    raise Fault(
                        Cause.BAD_REQUEST, "the URL, a header or a proxy variable is not valid"
                    ) from None
                try:
                    yield StreamingResponse(response, max_bytes)
                finally:
                    response.close()
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            # aiohttp keeps the error, whose frames would keep the reply until a collection.
            error.__traceback__ = None
            # The original may spell out the URL, which can be a secret.
            raise self._explain(error, address, timeout_s) from None

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._resolver = _Resolver(self._own_threads)
            self._session = aiohttp.ClientSession(
                # With a limit, hung targets would hold up the others.
                connector=aiohttp.TCPConnector(limit=0, force_close=True, resolver=self._resolver),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                trust_env=self._use_proxy,
                max_line_size=HEADER_MAX_BYTES,
                max_field_size=HEADER_MAX_BYTES,
            )
        return self._session

    def _explain(self, error: Exception, address: URL, timeout_s: float) -> Fault | LocalError:
        where = address.host_port_subcomponent
        if isinstance(error, TimeoutError):
            if self._resolver and address.raw_host in self._resolver.pending:
                return Fault(Cause.DNS, f"cannot resolve {address.host} in {duration(timeout_s)}")
            return Fault(Cause.TIMEOUT, f"no answer from {where} in {duration(timeout_s)}")
        if (cause := cause_of(error)) is None:
            why = os.strerror(local_errno(error) or 0)
            return LocalError(f"this machine cannot connect to {where}: {why}")
        if isinstance(error, aiohttp.ClientConnectorError):
            return _connect_fault(cause, error, address)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return Fault(Cause.REFUSED, f"the proxy answered {error.status} for {where}")
        if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
            if "status line" in error.message.lower():
                return Fault(Cause.NOT_A_MODEL_SERVER, f"{where} does not speak HTTP")
            return Fault(Cause.BAD_BODY, f"{where} sent malformed or oversized HTTP")
        if isinstance(error.__cause__, ssl.SSLError) and "ALERT" in str(error.__cause__):
            return Fault(Cause.TLS, f"TLS with {where} failed: {error.__cause__.reason}")
        return Fault(Cause.RESET, f"{where} closed the connection before the reply was complete")


class _TimeLimit:
    """A timeout that `overtime` can extend.

    It is a class because a closure's cycle would keep each request alive until a collection.
    """

    def __init__(self, timeout_s: float, overtime: Callable[[], float]) -> None:
        self._timeout_s, self._overtime = timeout_s, overtime
        self._loop, self._limit = asyncio.get_running_loop(), asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._limit.__aenter__()
        self._timer = self._loop.call_later(self._timeout_s, self._time_is_up)

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._limit.__aexit__(*error)

    def _time_is_up(self) -> None:
        more_s = 0.0
        try:
            more_s = self._overtime()
        finally:
            if more_s > 0:
                self._timer = self._loop.call_later(more_s, self._time_is_up)
            else:
                self._limit.reschedule(self._loop.time())


def tls_context(
    ca_file: str | None = None, cert_file: str | None = None, key_file: str | None = None
) -> ssl.SSLContext:
    """A context that trusts `ca_file`, or else the system. Raises Fault for an unusable file."""
    path = ca_file
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            path = f"{cert_file} with its key"
            # Without a password, OpenSSL would prompt for one on an encrypted key.
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        why = "not a usable PEM file" if isinstance(error, ssl.SSLError) else error.strerror
        raise Fault(Cause.TLS, f"cannot load {path}: {why}") from None
    return context


def _split_login(url: str) -> tuple[URL, dict[str, str]]:
    """Move `user:password@` from the URL into a header."""
    try:
        address = URL(url)
    except ValueError:
        raise Fault(Cause.BAD_REQUEST, "the URL is not valid") from None
    if address.raw_user is None and address.raw_password is None:
        return address, {}
    keep_secret(address.raw_password or address.raw_user or "")
    keep_secret(address.password or address.user or "")
    login = base64.b64encode(f"{address.user or ''}:{address.password or ''}".encode()).decode()
    return address.with_user(None), {"Authorization": f"Basic {keep_secret(login)}"}


def _connect_fault(cause: Cause, error: aiohttp.ClientConnectorError, address: URL) -> Fault:
    where = address.host_port_subcomponent
    if cause is Cause.DNS:
        return Fault(Cause.DNS, f"cannot resolve {error.host}: {error.os_error.strerror}")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "not trusted")
        return Fault(Cause.TLS, f"the certificate of {where} is refused: {why}")
    if cause is Cause.TLS or (cause is Cause.RESET and address.scheme == "https"):
        why = getattr(error.os_error, "reason", None) or "the handshake was cut off"
        return Fault(Cause.TLS, f"TLS with {where} failed: {why}; does it speak https?")
    why = os.strerror(error.errno or errno.ECONNREFUSED).lower()
    return Fault(cause, f"cannot connect to {where}: {why}")
