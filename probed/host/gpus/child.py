"""Run `query.py` once, with a deadline."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from probed.host.gpus import cards
from probed.model import Json

OUTPUT_MAX_BYTES = 1 << 20
POLL_S = 0.02
STARVED_FACTOR = 3  # how far waiting for a CPU may stretch the deadline


class QueryProcess:
    def __init__(self, nvidia: bool, amd: Collection[str], deadline_s: float) -> None:
        """Start it. Raises OSError."""
        self._began, self._deadline_s = time.monotonic(), deadline_s
        order = {
            "bindings": _bindings() if nvidia else "",
            "amd": [str(cards.folder_of(card)) for card in amd],
            "kfd": str(cards.SYSFS / "class/kfd/kfd"),
            "limit_s": int(deadline_s * STARVED_FACTOR) + 2,
        }
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("query.py"), json.dumps(order)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH" or "NVML" in k},
            start_new_session=True,
        )
        self.timed_out = False

    async def answers(self) -> dict[str, Json]:
        """What it says until its end or its deadline, by subject. Then it is killed."""
        assert self._process.stdout
        loop, pipe = asyncio.get_running_loop(), self._process.stdout.fileno()
        output, closed = bytearray(), asyncio.Event()

        def receive() -> None:
            output.extend(data := os.read(pipe, 1 << 16))
            if not data or len(output) > OUTPUT_MAX_BYTES:
                loop.remove_reader(pipe)
                closed.set()

        loop.add_reader(pipe, receive)
        try:
            while not closed.is_set() and (left_s := self.left_s()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(left_s, POLL_S)):
                        await closed.wait()
            self.timed_out = not closed.is_set()
        finally:
            loop.remove_reader(pipe)
            self._process.stdout.close()
            self.kill()
        return _by_subject(output)

    def left_s(self) -> float:
        """Until its deadline. Time in which it waited for a CPU is not the driver's fault."""
        allowed_s = min(self._deadline_s + self._starved_s(), self._deadline_s * STARVED_FACTOR)
        return self._began + allowed_s - time.monotonic()

    def kill(self) -> None:
        self._process.kill()

    async def ended(self, wait_s: float) -> bool:
        """Wait for its end. A process that is stuck in a driver outlives SIGKILL."""
        until, step_s = time.monotonic() + wait_s, 0.001
        while self._process.poll() is None:
            if time.monotonic() >= until:
                return False
            await asyncio.sleep(step_s := min(step_s * 2, POLL_S))
        return True

    def _starved_s(self) -> float:
        waits_ns = {}
        with suppress(OSError, IndexError):
            for thread in Path(f"/proc/{self._process.pid}/task").iterdir():
                waits_ns[int(thread.name)] = int((thread / "schedstat").read_text().split()[1])
        # The first thread starts up, and then waits for the others, which run side by side.
        return (waits_ns.pop(self._process.pid, 0) + max(waits_ns.values(), default=0)) / 1e9


def _bindings() -> str:
    """The folder that holds `pynvml`, which this process never imports."""
    spec = importlib.util.find_spec("pynvml")
    if not (spec and spec.origin):
        raise OSError("the Python package nvidia-ml-py is not installed")
    return str(Path(spec.origin).parent)


def _by_subject(output: bytearray) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for line in output.splitlines():
        with suppress(ValueError, TypeError):  # the library may print warnings of its own
            subject, facts = json.loads(line)
            found.setdefault(subject, {}).update(facts)
    return found
