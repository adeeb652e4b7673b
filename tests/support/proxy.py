"""The real proxy in the test's own event loop, and a user who asks through it.

async with proxied(tmp_path, chat={"url": server.url}) as (daemon, user):
    answer = await user.ask(stream=True)
"""

import json
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from probed.config import Address, Target
from probed.proxy.link import DaemonOverHttp, NoDaemon
from probed.proxy.run import running
from probed.proxy.tcp import TcpNetwork
from probed.transport import Transport
from tests.support.daemon import probed
from tests.support.ports import free_port

PROMPT = "Tell me about the harbour"


@dataclass
class Answer:
    status: int
    headers: dict
    frames: list
    took_s: float
    first_frame_s: float

    @property
    def text(self):
        choices = ((frame.get("choices") or [frame])[0] for frame in self.frames)
        parts = (choice.get("message") or choice.get("delta") or {} for choice in choices)
        return "".join(part.get("content") or "" for part in parts)

    @property
    def error(self):
        error = self.frames[-1].get("error")
        return error["message"] if isinstance(error, dict) else error


class User:
    def __init__(self, port, proxy):
        self.url, self.port, self.proxy = f"http://127.0.0.1:{port}", port, proxy
        self.path, self.model = "/v1/chat/completions", "smol"

    async def ask(self, prompt=PROMPT, *, stream=False, **more):
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        body |= {"stream": stream, **more}
        began, timeout = time.monotonic(), aiohttp.ClientTimeout(total=7200)
        async with aiohttp.request("POST", self.url + self.path, json=body, timeout=timeout) as got:
            text, first_s = await got.content.readany(), time.monotonic() - began
            text += await got.content.read()
        lines = [line.removeprefix("data: ") for line in text.decode().splitlines()]
        frames = [json.loads(line) for line in lines if line.startswith("{")]
        return Answer(got.status, dict(got.headers), frames, time.monotonic() - began, first_s)


def by_prompt(users, probes):
    """For a fake server: one behaviour for the user's prompt, and another for probed's."""
    return lambda request: users if request.prompt == PROMPT else probes


def sent_by_users(server):
    return [request for request in server.chats if request.prompt == PROMPT]


def greetings(server):
    return [request for request in server.chats if "Say hello" in request.prompt]


@asynccontextmanager
async def proxied(folder, top=None, **targets):
    """The daemon at its default timings, and the first target behind the proxy."""
    port, name = free_port(), next(iter(targets))
    targets[name] = {**targets[name], "proxy": port}
    async with probed(folder, {"defaults": {}, **(top or {})}, **targets) as daemon:
        found = [(daemon.url, (folder / "state/proxy-token").read_text().strip())]
        targets, transport = daemon.core.settings.targets.values(), Transport()
        ask = DaemonOverHttp(transport, lambda: found).ask
        async with transport, running(targets, TcpNetwork(), ask) as proxy:
            yield daemon, User(port, proxy)


async def no_daemon(_message):
    raise NoDaemon("the test has no daemon")


@asynccontextmanager
async def proxy_alone(url, ask=no_daemon, **settings):
    port = free_port()
    target = Target(name="chat", url=url, proxy=Address("127.0.0.1", port), **settings)
    async with running([target], TcpNetwork(), ask) as proxy:
        yield User(port, proxy)
