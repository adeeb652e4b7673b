"""Run another program: no shell, bounded time, bounded output.

systemd ends only probed's main process (`KillMode=process`), so that a server which a command
started outlives it. `run` therefore sees to it that nothing else does.
"""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from probed.host import cgroups

OUTPUT_MAX_BYTES = 64 * 1024
# A server that the command leaves running holds the pipe open, so do not wait for end of file.
DRAIN_S = 0.25
REAP_S = 2.0  # a process stuck in a GPU driver outlives even SIGKILL
SCOPE_WAIT_S = 5.0

_SCOPE = ("systemd-run", "--user", "--scope", "--collect", "--quiet")
_KILL_GROUP = "kill -s KILL -- -%d"
# A pipe that nobody reads would block the server, and a closed one kill it. `cat` ends with it.
_DISCARD_OUTPUT = "exec 3<&1; cat <&3 >/dev/null &"
# systemd sets these for probed. A child that inherited them would take them for its own.
_NOT_INHERITED = frozenset({"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"})


@dataclass(frozen=True, slots=True)
class Completed:
    code: int | None  # None: timed out; negative: killed by that signal
    output: str  # the end of stdout and stderr together; untrusted


class _Exit(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.seen = asyncio.Event()

    def process_exited(self) -> None:
        self.seen.set()


class _Output:
    """A pipe, and the end of what has come through it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.read_end, self.write_end = os.pipe()
        self.data = b""
        self.drained = asyncio.Event()
        asyncio.get_running_loop().add_reader(self.read_end, self._read)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self.read_end)
        os.close(self.read_end)

    def _read(self) -> None:
        if data := os.read(self.read_end, OUTPUT_MAX_BYTES):
            self.data = (self.data + data)[-self._max_bytes :]
        else:
            asyncio.get_running_loop().remove_reader(self.read_end)
            self.drained.set()


async def run(
    argv: Sequence[str], timeout_s: float, max_bytes: int = OUTPUT_MAX_BYTES
) -> Completed:
    """Run it, and kill its process group on time-out, on cancel, or if probed dies.

    Raises OSError if it cannot start.
    """
    return await _run(argv, timeout_s, max_bytes, lasting=False)


async def launch(argv: Sequence[str], timeout_s: float) -> Completed:
    """As `run`, for a command that may leave a server running. Only a time-out kills that."""
    return await _run([*await _own_scope(argv[0]), *argv], timeout_s, lasting=True)


async def _run(
    argv: Sequence[str], timeout_s: float, max_bytes: int = OUTPUT_MAX_BYTES, *, lasting: bool
) -> Completed:
    with ExitStack() as cleanup:
        output = cleanup.enter_context(closing(_Output(max_bytes)))
        if lasting:
            cleanup.enter_context(_afterwards(_DISCARD_OUTPUT, output.read_end))
        # Shielded: cancelled halfway, asyncio would kill the command and leave its children.
        starting = asyncio.ensure_future(_start(argv, output.write_end))
        kill = os.kill if lasting else os.killpg
        try:
            process, exited = await asyncio.shield(starting)
            script = _KILL_GROUP % process.get_pid()
            with nullcontext() if lasting else _afterwards(script, only_if_orphaned=True):
                await _wait(exited.seen, timeout_s)
            kill = os.killpg
        finally:
            process, exited = await starting
            cleanup.callback(process.close)
            code = process.get_returncode()
            if code is None:
                with suppress(ProcessLookupError, PermissionError):
                    kill(process.get_pid(), signal.SIGKILL)
                await _wait(exited.seen, REAP_S)
            await _wait(output.drained, DRAIN_S)
    return Completed(code, output.data.decode(errors="replace"))


async def _start(argv: Sequence[str], output: int) -> tuple[asyncio.SubprocessTransport, _Exit]:
    try:
        return await asyncio.get_running_loop().subprocess_exec(
            _Exit,
            *argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
            start_new_session=True,
        )
    except ValueError as error:  # a NUL in an argument
        raise OSError(f"cannot pass the command's arguments: {error}") from error
    finally:
        os.close(output)


@contextmanager
def _afterwards(
    script: str, stdout: int = subprocess.DEVNULL, *, only_if_orphaned: bool = False
) -> Iterator[None]:
    """Have a shell run `script` once this block is left, even if probed is killed inside it."""
    shell = None
    with suppress(OSError):  # the command itself needs no shell
        shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read _; {script}"],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )
    try:
        yield
    finally:
        if shell:
            if only_if_orphaned:
                shell.kill()
            with suppress(subprocess.TimeoutExpired):
                shell.communicate(timeout=REAP_S)


async def _own_scope(program: str) -> tuple[str, ...]:
    """The words that take a command out of a user service's cgroup, and so out of its limits.

    A system service would need the right to run anything as root.
    """
    try:
        owner = cgroups.owner_of(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        if owner.scope == "user" and str(owner.unit).endswith(".service") and shutil.which(program):
            for words in (*_SCOPE, "--expand-environment=no", "--"), (*_SCOPE, "--"):  # before 254
                if (await run([*words, "true"], SCOPE_WAIT_S)).code == 0:
                    return words
    except (OSError, ValueError):
        pass
    return ()


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
