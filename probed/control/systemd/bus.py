"""A bounded, reconnecting connection to systemd. The only module that imports dbus-next."""

import asyncio
import os
import socket
import time
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# dbus-next imports this marker for type checkers, which Python 3.15 has dropped.
vars(typing).setdefault("no_type_check_decorator", lambda decorator: decorator)

# ruff: noqa: E402
from dbus_next.aio.message_bus import MessageBus
from dbus_next.constants import MessageType
from dbus_next.errors import AuthError
from dbus_next.message import Message
from dbus_next.signature import Variant

from probed.control import errors
from probed.control.errors import BusError, BusRefused, BusUnanswered
from probed.model import Json
from probed.model.units import Scope
from probed.text import duration

SYSTEMD = "org.freedesktop.systemd1"
ROOT = "/org/freedesktop/systemd1"
MANAGER = f"{SYSTEMD}.Manager"
UNIT = f"{SYSTEMD}.Unit"
SERVICE = f"{SYSTEMD}.Service"
SOCKET = f"{SYSTEMD}.Socket"
JOB = f"{SYSTEMD}.Job"
PROPERTIES = "org.freedesktop.DBus.Properties"
_DBUS = "org.freedesktop.DBus"

CALL_TIMEOUT_S = 25.0  # as in systemd's own tools: a reload or polkit can take many seconds
# dbus-next drops the connection when its socket is full, at about 300 calls. Far fewer are
# allowed, since it parses every waiting reply before it lets the event loop go on.
CALLS_MAX = 4
AUTH_LINE_MAX_BYTES = 1024

SignalHandler = Callable[[str, str, list[Any]], None]  # path, member, body


def bus_address(scope: Scope) -> str:
    if scope == "system":
        return os.environ.get("DBUS_SYSTEM_BUS_ADDRESS") or "unix:path=/run/dbus/system_bus_socket"
    # The same defaults as systemctl's: a system service with `User=` has neither variable.
    runtime_dir = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    return os.environ.get("DBUS_SESSION_BUS_ADDRESS") or f"unix:path={runtime_dir}/bus"


class _Connection(MessageBus):
    """Works around bugs in dbus-next 0.2.3, by overriding its private methods."""

    def __init__(self, address: str) -> None:
        self.matches: set[str] = set()
        super().__init__(address)

    def _setup_socket(self) -> None:
        # The original's connect() blocks the event loop once a stalled bus has a full backlog.
        unix = (options for kind, options in self._bus_address if kind == "unix")
        options: dict[str, str] = next(unix, {})
        if not options.keys() & {"path", "abstract"}:
            raise OSError("its address names no Unix socket")
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._sock.connect(options.get("path") or "\0" + options["abstract"])
        except OSError:
            self._sock.close()
            raise
        self._stream = self._sock.makefile("rwb")
        self._fd = self._sock.fileno()

    async def _auth_readline(self) -> str:
        # The original spins for ever on end of file, without once yielding to the event loop.
        line = b""
        while not line.endswith(b"\r\n"):
            data = await self._loop.sock_recv(self._sock, AUTH_LINE_MAX_BYTES)
            line += data
            if not data or len(line) > AUTH_LINE_MAX_BYTES:
                raise EOFError("the bus broke off authentication")
        return line[:-2].decode()

    def _finalize(self, err: Exception | None = None) -> None:
        # The original leaves the socket open, and an exception in a future that nobody reads.
        if self._disconnected:
            return
        self._user_disconnect = True
        super()._finalize(err or EOFError("the connection was closed"))  # type: ignore[no-untyped-call]
        with suppress(OSError):
            self._stream.close()
        self._sock.close()

    def send(self, msg: Message) -> None:
        # The original adds a future whose exception nobody reads, and writes to a closed socket.
        if self._disconnected:
            raise EOFError("the connection was closed")
        self._writer.schedule_write(msg)

    def close(self) -> None:
        self._finalize()


class Bus:
    """Connects on first use, and again after the connection is lost. Calls raise BusError."""

    def __init__(self, scope: Scope, address: str, on_signal: SignalHandler) -> None:
        self._scope = scope
        self._address = address
        self._on_signal = on_signal
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()
        self._matching = asyncio.Lock()
        self._slots = asyncio.Semaphore(CALLS_MAX)
        self.connections = 0  # made so far; signals are lost between one and the next
        self.answered_at = 0.0  # when systemd last answered, on the monotonic clock

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.connected

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def call(
        self, path: str, interface: str, member: str, *strings: str | list[str]
    ) -> list[Any]:
        return await self._call(_message(SYSTEMD, path, interface, member, *strings))

    async def get(self, path: str, interface: str, name: str) -> Any:
        return (await self.call(path, PROPERTIES, "Get", interface, name))[0].value

    async def get_all(self, path: str, interface: str = "") -> Json:
        """One interface's properties, or all of them, as they were at one instant."""
        return plain((await self.call(path, PROPERTIES, "GetAll", interface))[0])

    async def listen(self, rule: str) -> None:
        """Receive systemd's signals that match `rule`, for as long as this connection lasts."""
        if self._has_match(rule):
            return
        # The bus would add a rule twice, and counts each copy against its limit.
        async with self._matching:
            if not self._has_match(rule):
                match = f"type='signal',sender='{SYSTEMD}',{rule}"
                await self._call(_message(_DBUS, "/org/freedesktop/DBus", _DBUS, "AddMatch", match))
                assert self._connection is not None
                self._connection.matches.add(rule)

    def _has_match(self, rule: str) -> bool:
        return self._connection is not None and self.connected and rule in self._connection.matches

    async def _call(self, message: Message) -> list[Any]:
        sent_on = None
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S) as timeout, self._slots:
                sent_on = await self._connect()
                # Time spent in our own queue is no reason to drop the connection.
                timeout.reschedule(asyncio.get_running_loop().time() + CALL_TIMEOUT_S)
                return await self._exchange(sent_on, message)
        except TimeoutError:
            why = f"no answer in {duration(CALL_TIMEOUT_S)}"
            if sent_on is None:
                raise errors.no_bus(self._scope, why) from None
            sent_on.close()  # or unanswered calls would pile up in it
            raise errors.no_bus(self._scope, why, BusUnanswered) from None

    async def _connect(self) -> _Connection:
        async with self._connecting:
            if self._connection is None or not self.connected:
                try:
                    self._connection = await self._open()
                except (OSError, EOFError, ValueError, AuthError, BusError) as error:
                    raise errors.no_bus(self._scope, _reason(error)) from error
                self.connections += 1
            return self._connection

    async def _open(self) -> _Connection:
        connection = _Connection(self._address)
        try:
            await connection.connect()
            connection.add_message_handler(self._receive)
            # systemd sends no signals until someone subscribes.
            await self._exchange(connection, _message(SYSTEMD, ROOT, MANAGER, "Subscribe"))
        except BaseException:
            connection.close()
            raise
        return connection

    async def _exchange(self, connection: _Connection, message: Message) -> list[Any]:
        try:
            reply = await connection.call(message)
        except Exception as error:  # dbus-next passes on whatever ended the connection
            raise BusUnanswered(f"the connection to systemd was lost: {_reason(error)}") from error
        assert reply is not None
        if reply.sender != _DBUS:
            self.answered_at = time.monotonic()
        if reply.message_type is not MessageType.ERROR:
            return list(reply.body)
        if reply.error_name == errors.NO_REPLY:
            raise BusUnanswered("systemd left the bus before it answered")
        if reply.error_name in errors.NO_MANAGER:
            raise BusError("systemd is not on the bus")
        raise BusRefused(reply.error_name, str(reply.body[0]) if reply.body else "")

    def _receive(self, message: Message) -> None:
        # A signal with a destination has bypassed the match rules, and may be from anyone.
        if message.message_type is MessageType.SIGNAL and not message.destination:
            self._on_signal(message.path, message.member, message.body)


def plain(properties: dict[str, Variant]) -> Json:
    return {name: variant.value for name, variant in properties.items()}


def _message(
    destination: str, path: str, interface: str, member: str, *strings: str | list[str]
) -> Message:
    signature = "".join("s" if isinstance(each, str) else "as" for each in strings)
    return Message(destination, path, interface, member, signature=signature, body=[*strings])


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or "the bus hung up"
