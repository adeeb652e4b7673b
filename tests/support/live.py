"""Probes and verdicts on a real server, with no daemon between them."""

from contextlib import asynccontextmanager

from probed.servers.recognise import connect
from probed.transport import Transport
from tests.support.pretend import Watch

TIMEOUT_S = 120


class Line:
    """A `send`, to the one model of a real server."""

    def __init__(self, server, model):
        self._server, self.model = server, model
        self.asks = []

    async def __call__(self, ask):
        self.asks.append(ask)
        request = self._server.embed if self.model.embedding else self._server.chat
        return await request(self.model, ask, TIMEOUT_S)


@asynccontextmanager
async def watching(url, **settings):
    watch = Watch(url=url, **settings)
    async with Transport() as transport:
        server = await connect(watch.target, transport, TIMEOUT_S)
        [watch.model] = (await server.survey(TIMEOUT_S)).models
        watch.send = Line(server, watch.model)
        watch.idle = False  # other tests share the processor, so speed means nothing
        yield watch
