"""`probed run` as a process of its own, for signals, exit codes and memory.

async with Process(tmp_path, chat={"url": server.url}) as daemon:
    await daemon.reaches("healthy")
    assert await daemon.stop() == 0
"""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from tests.support.daemon import write_config
from tests.support.forks import Fork, run_probed
from tests.support.waiting import until

CHECKOUT = Path(__file__).resolve().parents[2]
PATIENCE_S = 60
# At the tests' pace a cure holds within a second, so whether it spent budget would be a race.
CURES_NEVER_HOLD = "import probed.recovery.ledger; probed.recovery.ledger.HOLD_INTERVALS = 10**9"


class Process:
    def __init__(self, folder, top=None, *, env=None, prelude="", **targets):
        """`prelude` is Python that runs in the process before probed is imported.

        With it or `env`, the process is a new interpreter, and otherwise a cheaper fork.
        Without it, every restart spends budget, however long its cure lasts.
        """
        self.folder, self.state = folder, folder / "state"
        self._env, self._prelude = env or {}, prelude
        self._name = next(iter(targets))
        self.config = write_config(folder, targets, **(top or {}))

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, error, *_):
        await self.stop(signal.SIGKILL)
        if error:
            print(self.log[-8000:])
        else:
            assert "Traceback" not in self.log, self.log

    @property
    def environment(self):
        """The copy of the last good config goes into the test's folder, and not into the home."""
        return os.environ | {"XDG_STATE_HOME": str(self.folder / "xdg")} | self._env

    def launch(self):
        args, env = ["run", "-c", self.config], self.environment
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            if self._prelude or self._env:
                code = f"{self._prelude or CURES_NEVER_HOLD}\nfrom probed.cli import main\nmain()"
                self._process = subprocess.Popen(
                    [sys.executable, "-c", code, *args],
                    cwd=CHECKOUT,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            else:
                self._process = Fork(run_probed, args, env, self._log, CURES_NEVER_HOLD)
        self.pid = self._process.pid
        return self

    async def start(self):
        self.launch()
        self.url = (await self.says(r"status at (\S+)\n"))[1]
        self.port = int(self.url.rpartition(":")[2])
        return self

    async def stop(self, number=signal.SIGTERM):
        self.signal(number)
        return await self.exit_code()

    async def exit_code(self, timeout=PATIENCE_S):
        try:
            await until(lambda: self._process.poll() is not None, what="the exit", timeout=timeout)
        finally:
            self._process.kill()
        return self._process.poll()

    def signal(self, number):
        self._process.send_signal(number)

    async def reload(self, top=None, **targets):
        """Without `targets`, the file is left as it is."""
        if targets:
            write_config(self.folder, targets, **(top or {}))
        done = self.log.count("config reloaded") + self.log.count("reload refused")
        self.signal(signal.SIGHUP)
        await self.says(rf"(?s)(?:(?:config reloaded|reload refused).*?){{{done + 1}}}")

    @property
    def log(self):
        return self._log.read_text()

    async def says(self, pattern):
        def said():
            ended = self._process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not ended, f"probed ended without saying {pattern}:\n{self.log}"
            return found

        return await until(said, what=f"{pattern} in the log", timeout=PATIENCE_S)

    @property
    def peak_mb(self):
        return int(re.search(r"VmHWM:\s*(\d+)", self._proc("status").read_text())[1]) / 1024

    @property
    def open_files(self):
        return len(list(self._proc("fd").iterdir()))

    def listens(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def _proc(self, name):
        return Path("/proc", str(self.pid), name)

    async def call(self, method, path, body=None):
        """(status, JSON or text), with the operator's token."""
        token = self.state / "token"
        headers = {"Authorization": f"Bearer {token.read_text().strip()}"} if token.exists() else {}
        async with aiohttp.request(method, self.url + path, json=body, headers=headers) as answer:
            text = await answer.text()
        return answer.status, json.loads(text) if "json" in answer.content_type else text

    async def get(self, path):
        status, body = await self.call("GET", path)
        assert status == 200, body
        return body

    async def status(self, name=None):
        return (await self.get("/status"))["targets"][name or self._name]

    async def problems(self):
        return "\n".join((await self.get("/status"))["problems"])

    async def outcomes(self):
        """Of the incidents, oldest first."""
        incidents = (await self.get("/incidents"))["incidents"]
        return [incident["outcome"] for incident in reversed(incidents)]

    async def shows(self, check, name=None):
        """Wait until `check(status)` holds, and return that status."""
        return await eventually(lambda: self.status(name), check)

    async def reaches(self, state, name=None, **fields):
        wanted = {"state": state, **fields}
        return await self.shows(lambda status: wanted.items() <= status.items(), name)


async def eventually(read, check):
    """Wait until `check(await read())` holds, and return what was read."""
    deadline = asyncio.get_running_loop().time() + PATIENCE_S
    while not check(value := await read()):
        assert asyncio.get_running_loop().time() < deadline, f"never came; last seen: {value}"
        await asyncio.sleep(0.03)
    return value


async def probed_again(server, count=10):
    """Wait until a fake server has been asked for this many more replies."""
    goal = len(server.chats) + count
    await until(lambda: len(server.chats) >= goal, what=f"{count} more probes", timeout=PATIENCE_S)
