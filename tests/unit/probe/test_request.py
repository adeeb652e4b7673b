"""A request that waits in the queue of a server that swaps models."""

import asyncio
from types import SimpleNamespace

import pytest

from probed.activity.proxied import ProxiedTraffic
from probed.activity.samples import HostSignals
from probed.config import Target
from probed.model.servers import Model
from probed.probe.models import ModelState
from probed.probe.progress import ProgressMonitor
from probed.probe.request import ModelRequest, SwappedOut
from probed.servers.base import Ask, ProbeKind, ProbeReply, Server

pytestmark = pytest.mark.virtual_time


class Queueing:
    """Answers after 20 s, and lists `names` meanwhile."""

    send = Server.send

    def __init__(self, names):
        self.names, self.answered = names, False

    async def survey(self, timeout_s):
        return SimpleNamespace(models=[Model(name=name) for name in self.names])

    async def chat(self, *_):
        await asyncio.sleep(20)
        self.answered = True
        return ProbeReply(request={}, total_s=20, text="Hello!")


def ask(server):
    target = Target(name="chat", url="http://127.0.0.1:8001")
    request = ModelRequest(
        ProgressMonitor(HostSignals(), ProxiedTraffic()),
        ModelState(),
        Model(name="a"),
        target,
    )
    request.send(server, Ask(prompt="Hi", max_tokens=8), kind=ProbeKind.CHAT, keep_place=True)
    request.leave_on_swap(server, {"a", "b"})
    return request.reply()


async def test_it_leaves_when_another_model_takes_the_place_of_its_own():
    server = Queueing(["b", "c"])
    with pytest.raises(SwappedOut):
        await ask(server)
    await asyncio.sleep(60)
    assert not server.answered


@pytest.mark.parametrize("names", [["b"], ["a", "c"]], ids=["reload", "swap of another"])
async def test_it_stays_otherwise(names):
    assert (await ask(Queueing(names))).text == "Hello!"
