"""Write probed's log, natively under systemd, and read other units' logs."""

import asyncio
import json
import logging
import os
import socket
import struct
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping

from probed.host import command
from probed.model import Json
from probed.model.units import Scope
from probed.text import clip, printable, redact, scrub

SOCKET = "/run/systemd/journal/socket"
FIELDS = ("target", "verdict", "cause", "unit")  # from `extra=`, as PROBED_TARGET and so on
VALUE_MAX_BYTES = 4000  # `journalctl -o json` shows a value of 4 kB or more as null
TRACEBACK_MAX_CHARS = 16_000  # well within a datagram
BACKLOG_MAX = 1000  # entries kept while journald is stalled or away
RETRY_S = 0.5
BURST_RETRY_S = 0.01  # a healthy journald's queue may hold as few as 10 entries
TAIL_LINE_MAX_CHARS = 1000
READ_MAX_BYTES = 512 * 1024  # Go's dump of a crashed runner can take several hundred kB
READ_TIMEOUT_S = 1.0
HISTORY_ENTRIES = 50
GPU_SINCE, GPU_LINES, GPU_WAIT_S = "-1h", 20, 5.0
GPU_FAULT = (
    "NVRM: Xid|fallen off the bus|RmInitAdapter failed"
    "|amdgpu.*(GPU reset|ring .*timeout|GPU Recovery Failed|VRAM is lost)|GPU HANG"
)

_PRIORITIES = ((logging.CRITICAL, 2), (logging.ERROR, 3), (logging.WARNING, 4), (logging.INFO, 6))


def setup_logging(verbose: bool = False, *, native: bool = True) -> None:
    """Send probed's log, and its libraries' warnings, to the journal or else to stderr.

    Without `native` it opens no socket, and the journal gets plain lines with their priority.
    """
    handler: logging.Handler
    if _stderr_is_journal() and native:
        handler = JournalHandler()
    elif _stderr_is_journal():
        handler = logging.StreamHandler()
        handler.setFormatter(_PriorityFormatter())
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_LineFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("probed").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.captureWarnings(True)


def _stderr_is_journal() -> bool:
    # Compare the stream itself, since a terminal that a unit started inherits the variable.
    try:
        stat = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"


def _line(text: str) -> str:
    encoded = printable(redact(text)).encode()
    if len(encoded) <= VALUE_MAX_BYTES:
        return encoded.decode()
    return encoded[: VALUE_MAX_BYTES - len("…".encode())].decode(errors="ignore") + "…"


def _message(record: logging.LogRecord) -> str:
    """One line, and then any traceback, indented so that no text in it can pass for an entry."""
    message = _line(record.getMessage())
    if record.exc_info and record.exc_info[1]:
        lines = redact("".join(traceback.format_exception(record.exc_info[1]))).splitlines()
        message += "\n  " + "\n  ".join(map(printable, lines))[-TRACEBACK_MAX_CHARS:]
    return message


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{when} {record.levelname.lower():7} {_message(record)}"


class _PriorityFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"<{_priority(record.levelno)}>{_message(record)}"


def _priority(level: int) -> int:
    return next((priority for least, priority in _PRIORITIES if level >= least), 7)


class JournalHandler(logging.Handler):
    """Sends to journald without blocking. Up to BACKLOG_MAX entries wait while it is busy."""

    def __init__(self, path: str = SOCKET) -> None:
        super().__init__()
        self._path = path
        # Not connected, so that it reaches whichever journald is listening now.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._backlog: deque[bytes] = deque(maxlen=BACKLOG_MAX)
        self._dropped = 0
        self._sent_at = 0.0
        self._retry: threading.Timer | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            extra = {name: getattr(record, name, None) for name in FIELDS}
            fields = {f"PROBED_{k.upper()}": _line(str(v)) for k, v in extra.items() if v}
            entry = _entry(record.levelno, _message(record), fields)
        except Exception:
            self.handleError(record)
            return
        self._dropped += len(self._backlog) == BACKLOG_MAX
        self._backlog.append(entry)
        self.flush()

    def flush(self) -> None:
        self.acquire()
        try:
            self._send_backlog()
        except OSError:
            if self._retry is None and self._socket.fileno() >= 0:
                wait_s = BURST_RETRY_S if self._draining else RETRY_S
                self._retry = threading.Timer(wait_s, self._flush_again)
                self._retry.daemon = True
                self._retry.start()
        finally:
            self.release()

    def close(self) -> None:
        # At exit no timer will fire, and the last entries explain the exit.
        while self._backlog and self._draining:
            time.sleep(BURST_RETRY_S)
            self.flush()
        self._socket.close()
        super().close()

    @property
    def _draining(self) -> bool:
        return time.monotonic() - self._sent_at < RETRY_S

    def _flush_again(self) -> None:
        self._retry = None
        self.flush()

    def _send_backlog(self) -> None:
        if self._dropped:
            notice = f"{self._dropped} log entries were dropped while journald took none"
            self._socket.sendto(_entry(logging.WARNING, notice, {}), self._path)
            self._dropped = 0
        while self._backlog:
            self._socket.sendto(self._backlog[0], self._path)
            self._backlog.popleft()
            self._sent_at = time.monotonic()


def _entry(level: int, message: str, fields: Mapping[str, str]) -> bytes:
    priority = _priority(level)
    entry = {"MESSAGE": message, "PRIORITY": str(priority), "SYSLOG_IDENTIFIER": "probed", **fields}
    # Every value goes with its length, so that none can end early and begin another field.
    values = {name.encode(): value.encode() for name, value in entry.items()}
    return b"".join(b"%b\n%b%b\n" % (k, struct.pack("<Q", len(v)), v) for k, v in values.items())


async def tail(unit: str, scope: Scope, lines: int, timeout_s: float) -> list[str]:
    """A unit's last lines, printable and without secrets. [] if they cannot be read."""
    match = f"--user-unit={unit}" if scope == "user" else f"--unit={unit}"
    found = await _journalctl([match, f"--lines={lines}", "--output=short-iso"], timeout_s) or []
    safe = (clip(printable(scrub(line)), TAIL_LINE_MAX_CHARS) for line in found[-lines:])
    return await asyncio.to_thread(list, safe)


async def gpu_faults() -> list[str]:
    """The kernel's recent lines about a failing GPU, oldest first. [] if unreadable."""
    options = ["--dmesg", f"--since={GPU_SINCE}", f"--grep={GPU_FAULT}", "--output=short-iso"]
    found = await _journalctl(options, GPU_WAIT_S) or []
    return [clip(printable(scrub(line)), TAIL_LINE_MAX_CHARS) for line in found[-GPU_LINES:]]


async def history(unit: str, scope: Scope) -> list[Json] | None:
    """The manager's last entries about a unit in this boot, oldest first. None if unreadable."""
    prefix = "USER_" if scope == "user" else ""
    # Anyone can write to the journal, so ask for the manager's own entries.
    author = f"_UID={os.getuid()}" if scope == "user" else "_PID=1"
    fields = f"MESSAGE,MESSAGE_ID,JOB_TYPE,JOB_RESULT,{prefix}INVOCATION_ID"
    options = ["--boot", f"--lines={HISTORY_ENTRIES}", "--output=json", f"--output-fields={fields}"]
    found = await _journalctl([*options, author, f"{prefix}UNIT={unit}"], READ_TIMEOUT_S)
    try:
        return None if found is None else [json.loads(line) for line in found if line[0] == "{"]
    except ValueError:
        return None


async def _journalctl(arguments: list[str], timeout_s: float) -> list[str] | None:
    try:
        argv = ["journalctl", "--quiet", "--no-pager", *arguments]
        done = await command.run(argv, timeout_s, READ_MAX_BYTES)
    except OSError:
        return None
    if done.code != 0:
        return None
    lines = done.output.split("\n")
    # If the output was cut, its first line may be half of a secret, which `scrub` would miss.
    cut = len(done.output.encode()) >= READ_MAX_BYTES
    return [line for line in lines[cut:] if line]
