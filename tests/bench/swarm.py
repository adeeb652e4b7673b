"""Any number of llama-servers in one cheap process, and the means to measure who probes them.

Server N is at /tN, or at /hangN for one that never answers a chat. GET /arrivals gives the times
at which each was asked for /props, which is how a probe of llama-server begins.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from tests.support.ports import free_port
from tests.support.rig import http
from tests.support.waiting import wait_for

WIRE = Path(__file__).parents[1] / "wire"
MEASURED_CORE, OTHER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def _recorded(name):
    return (WIRE / f"{name}.response").read_bytes()


def _greeting():
    """A one-word reply with the top five logprobs, framed as llama-server frames it."""
    common = {"created": 1, "id": "chatcmpl-" + "x" * 32, "object": "chat.completion.chunk"}
    frames = [{"choices": [{"index": 0, "delta": {"role": "assistant", "content": None}}]}]
    for token in ("Hello", "!"):
        top = [
            {"id": rank, "token": text, "bytes": list(text.encode()), "logprob": -0.123456 - rank}
            for rank, text in enumerate([token, "Hi", "Hey", "Good", "I"])
        ]
        logprobs = {"content": [{**top[0], "top_logprobs": top}]}
        frames.append(
            {"choices": [{"index": 0, "delta": {"content": token}, "logprobs": logprobs}]}
        )
    frames.append({"choices": [{"finish_reason": "stop", "index": 0, "delta": {}}]})
    frames.append({"choices": [], "usage": {"completion_tokens": 3, "prompt_tokens": 35}})
    events = "".join(f"data: {json.dumps(frame | common)}\n\n" for frame in frames)
    return _response(events + "data: [DONE]\n\n", "text/event-stream")


def _response(body, content_type="application/json", status="200 OK"):
    head = f"HTTP/1.1 {status}\r\nServer: llama.cpp\r\nConnection: close\r\n"
    return (
        f"{head}Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )


class _Swarm(asyncio.Protocol):
    routes: ClassVar = {
        b"/props": _recorded("llama-props"),
        b"/v1/models": _recorded("llama-models"),
        b"/metrics": _recorded("llama-metrics-idle"),
        b"/v1/chat/completions": _greeting(),
    }
    arrivals: ClassVar = defaultdict(lambda: deque(maxlen=1000))
    chats = 0
    last_chat = b"null"

    def connection_made(self, transport):
        self.transport, self.data = transport, b""

    def data_received(self, data):
        self.data += data
        head, complete, body = self.data.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not complete or len(body) < int(length[1] if length else 0):
            return
        _, server, route = re.split(rb"^/([a-z]+\d*)", head.split()[1], maxsplit=1)
        if route == b"/props":
            self.arrivals[server.decode()].append(time.monotonic())
        elif body and server.startswith(b"hang"):
            return
        elif b"Say hello" in body:
            _Swarm.chats, _Swarm.last_chat = self.chats + 1, body
        self.transport.write(self.routes.get(route) or self._other(server))
        self.transport.close()

    def _other(self, path):
        if path == b"arrivals":
            return _response(json.dumps({name: list(at) for name, at in self.arrivals.items()}))
        if path == b"chats":
            return _response(json.dumps({"count": self.chats, "last": json.loads(self.last_chat)}))
        return _response("{}", status="404 Not Found")


@contextmanager
def pinned(core, *argv):
    process = subprocess.Popen(
        ["taskset", "-c", str(core), *map(str, argv)], stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def swarm():
    """Yields its URL. From here on, this process keeps off the measured core too."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with pinned(OTHER_CORE, sys.executable, "-m", __spec__.name, port):
        wait_for(lambda: http(f"{url}/chats")[0])
        os.sched_setaffinity(0, {OTHER_CORE})
        try:
            yield url
        finally:
            os.sched_setaffinity(0, {OTHER_CORE, MEASURED_CORE})


@contextmanager
def daemon(urls, **defaults):
    """probed on the measured core. Yields its process, which also has `url` and `state_dir`."""
    with tempfile.TemporaryDirectory() as folder:
        port, config = free_port(), Path(folder, "config.yaml")
        targets = {url.rpartition("/")[2]: {"url": url} for url in urls}
        settings = {"listen": port, "state_dir": "state", "defaults": defaults, "targets": targets}
        config.write_text(json.dumps(settings))
        with pinned(MEASURED_CORE, sys.executable, "-m", "probed", "run", "-c", config) as process:
            process.url, process.state_dir = f"http://127.0.0.1:{port}", Path(folder, "state")
            wait_for(lambda: http(f"{process.url}/health")[0] == 200)
            yield process


def chats(url):
    return http(f"{url}/chats")[1]["count"]


def cpu_s(pid, proc=Path("/proc")):
    """User and system time of all its threads."""
    fields = (proc / str(pid) / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_mb(pid, field="VmRSS", proc=Path("/proc")):
    status = (proc / str(pid) / "status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def lateness(url, interval_s):
    """Of each probe of a server that answers, against that server's most punctual one. Sorted."""
    late = []
    for name, times in http(f"{url}/arrivals")[1].items():
        if name.startswith("t"):
            # The first probe also recognises the server. A probe that is dropped makes all later
            # ones a whole interval late.
            times = [at for at in times if at > times[0] + interval_s / 2]
            offsets = [at - count * interval_s for count, at in enumerate(times)]
            late += [offset - min(offsets) for offset in offsets]
    return sorted(late)


def punctuality(late):
    within = sum(each <= 0.1 for each in late) / len(late)
    p99_ms = late[int(0.99 * len(late))] * 1000
    return f"{within:.2%} of {len(late):,} probes within 100 ms of their time (p99 {p99_ms:.0f} ms)"


async def _serve(port):
    server = await asyncio.get_running_loop().create_server(_Swarm, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
