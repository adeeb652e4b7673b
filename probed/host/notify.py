"""Tell systemd how probed is doing. The only module that imports sdnotify."""

import os
import re
import socket
import time

import sdnotify

from probed.text import redact

STATUS_MAX_CHARS = 1000  # systemd ignores a whole message that is over 4 kB
# Changes of state are rare and must arrive, so they wait this long for room in systemd's queue.
STATE_WAIT_S = 1.0


class _PairedNotifier(sdnotify.SystemdNotifier):  # type: ignore[misc]
    """sdnotify on one half of a socket pair, which works in the proxy's sandbox too.

    That forbids new Unix sockets, to shut out D-Bus and container engines. Both need a stream
    socket, and only a pair of datagram sockets can be pointed at another address.
    """

    def __init__(self) -> None:
        self.debug = True  # raise errors
        self.socket, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with other:
            try:
                self.socket.connect(re.sub("^@", "\0", os.environ["NOTIFY_SOCKET"]))
            except OSError:
                self.socket.close()
                raise


class ServiceNotifier:
    """Sends sd_notify messages. It does nothing outside systemd, and never raises."""

    def __init__(self) -> None:
        self._wanted = bool(os.environ.get("NOTIFY_SOCKET"))
        self._notifier: _PairedNotifier | None = None
        self._ready_unsent = False
        self.watchdog_s = _watchdog_s()  # systemd's limit: call `watchdog` well within it

    def ready(self) -> None:
        # Sent alone, since systemd ignores a whole message if its status text is invalid.
        self._ready_unsent = not self._send("READY=1", STATE_WAIT_S)

    def reloading(self) -> None:
        """Follow it with `ready`, also when the reload is refused."""
        self._ready_unsent = False
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}", STATE_WAIT_S)

    def stopping(self) -> None:
        self._ready_unsent = False
        self._send("STOPPING=1", STATE_WAIT_S)

    def status(self, text: str) -> None:
        # sdnotify encodes as Latin-1 and systemd reads UTF-8: only ASCII survives both.
        # Escapes would not help, since systemd 252 eats backslashes.
        line = re.sub(r"[^ -~]", "?", redact(text)[:STATUS_MAX_CHARS])
        self._send(f"STATUS={line}")

    def watchdog(self) -> None:
        if self._ready_unsent:
            self._ready_unsent = not self._send("READY=1")
        self._send("WATCHDOG=1")

    def _send(self, message: str, wait_s: float = 0) -> bool:
        if not self._wanted:
            return True
        # sdnotify connects once, so a socket that systemd has replaced takes a second try.
        for _ in range(2):
            try:
                self._notifier = self._notifier or _PairedNotifier()
                self._notifier.socket.settimeout(wait_s)
                self._notifier.notify(message)
            except (BlockingIOError, TimeoutError):
                return False
            except OSError:
                if self._notifier:
                    self._notifier.socket.close()
                self._notifier = None
            else:
                return True
        return False


def _watchdog_s() -> float | None:
    usec = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID") in {None, str(os.getpid())}
    return int(usec) / 1e6 if ours and usec.isdecimal() and int(usec) else None
