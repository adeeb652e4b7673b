"""The real `Transport`, over an aiohttp session that is kept in memory."""

import errno
import json
from types import SimpleNamespace

import aiohttp

from probed.transport import Transport

WEBHOOK_PORT = 9000


class Reply:
    def __init__(self, body, status=200, headers=None):
        self.status, self.headers, self.content = status, headers or {}, self
        self._unread = (body if isinstance(body, str) else json.dumps(body)).encode()

    async def readany(self):
        chunk, self._unread = self._unread, b""
        return chunk

    def close(self):
        pass


def refused():
    key = SimpleNamespace(host="127.0.0.1", port=0, ssl=True)
    return aiohttp.ClientConnectorError(key, ConnectionRefusedError(errno.ECONNREFUSED, "refused"))


def reset():
    return aiohttp.ServerDisconnectedError()


class SimulatedTransport(Transport):
    def __init__(self, world, **options):
        super().__init__(**options)
        self._simulated = Session(world)

    def _open(self):
        return self._simulated


class Session:
    def __init__(self, world):
        self._world = world

    async def request(self, method, url, *, json=None, **_):
        await self._world.probed.reach_out()
        if url.port == WEBHOOK_PORT:
            self._world.alert(json)
            return Reply("")
        service = self._world.service_at(url.port)
        if service is None:
            raise refused()
        return await service.front.answer(url.path, json)
