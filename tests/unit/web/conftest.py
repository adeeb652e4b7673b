import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from probed.config import Address
from probed.web.server import WebServer
from tests.unit.web.fake_backend import TOKEN, FakeBackend, healthy


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Caller:
    def __init__(self, port, session, stack):
        self.port = port
        self.session = session
        self._stack = stack

    async def __call__(self, method, path, **options):
        """The status, and the body: parsed strictly where it is JSON."""
        url = f"http://127.0.0.1:{self.port}{path}"
        async with self.session.request(method, url, **options) as response:
            self.headers = response.headers
            text = (await response.read()).decode()
        if text and response.content_type == "application/json":
            return response.status, json.loads(text, parse_constant=_refuse)
        return response.status, text

    async def connect(self, first_bytes=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._stack.callback(lambda: writer.transport.abort())  # a writer closes when collected
        writer.write(first_bytes)
        return reader, writer


@pytest.fixture
def backend():
    return FakeBackend(healthy("chat"))


@pytest.fixture
async def serve(backend):
    async with AsyncExitStack() as stack:

        async def start(host="127.0.0.1"):
            server = WebServer(backend, Address(host, 0), TOKEN)
            await server.start()
            stack.push_async_callback(server.close)
            session = await stack.enter_async_context(aiohttp.ClientSession())
            return Caller(server.port, session, stack)

        yield start


@pytest.fixture
async def call(serve):
    return await serve()
