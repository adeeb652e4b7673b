"""Run another program: no shell, bounded time, bounded output."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

OUTPUT_MAX_BYTES = 64 * 1024
# A server that the command leaves running holds the pipe open, so do not wait for end of file.
DRAIN_S = 0.25
REAP_S = 2.0  # a process stuck in a GPU driver outlives even SIGKILL

# systemd sets these for probed. A child that inherited them would take them for its own.
_NOT_INHERITED = frozenset({"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"})


@dataclass(frozen=True, slots=True)
class Completed:
    code: int | None  # None: timed out; negative: killed by that signal
    output: str  # the end of stdout and stderr together; untrusted


class _Collector(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = b""
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self.transport: asyncio.BaseTransport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output = (self.output + data)[-OUTPUT_MAX_BYTES:]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        # Closing the pipe sooner would kill, by SIGPIPE, what the command left running.
        if self.transport:
            self.transport.close()
        self.drained.set()


async def run(argv: Sequence[str], timeout_s: float) -> Completed:
    """Run it, and kill its process group on time-out or cancel. OSError if it cannot start."""
    # Shielded: cancelled halfway, asyncio would kill the command and leave its children.
    starting = asyncio.ensure_future(_start(argv))
    try:
        _, collector = await asyncio.shield(starting)
        await _wait(collector.exited, timeout_s)
    finally:
        process, collector = await starting
        code = process.get_returncode()
        if code is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.get_pid(), signal.SIGKILL)
            await _wait(collector.exited, REAP_S)
        await _wait(collector.drained, DRAIN_S)
    return Completed(code, collector.output.decode(errors="replace"))


async def _start(argv: Sequence[str]) -> tuple[asyncio.SubprocessTransport, _Collector]:
    try:
        return await asyncio.get_running_loop().subprocess_exec(
            _Collector,
            *argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
            start_new_session=True,
        )
    except ValueError as error:  # a NUL in an argument
        raise OSError(f"cannot pass the command's arguments: {error}") from error


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
