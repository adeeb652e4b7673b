import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.support.daemon import probed
from tests.support.fake_servers import FakeLlama, HttpServer, Response
from tests.support.fake_systemd import FakeSystemd
from tests.support.proxy import proxied


@pytest.fixture
def systemd(monkeypatch):
    return FakeSystemd(monkeypatch)


@pytest.fixture
def unit(systemd):
    return systemd.add("llm.service")


@pytest.fixture
async def server(unit):
    """A llama-server that a restart of `unit` heals."""
    async with FakeLlama() as server:
        unit.on_restart = server.heal
        yield server


@pytest.fixture
async def hook():
    async with HttpServer({"*": Response()}) as hook:
        yield hook


@pytest.fixture
def watch(tmp_path, unit):
    """The daemon at its default timings, on one server under `unit`."""
    return lambda server, **settings: probed(
        tmp_path, {"defaults": {}}, chat={"url": server.url, "unit": unit.name, **settings}
    )


@pytest.fixture
def behind(tmp_path, unit):
    """The daemon at its default timings, and a user who asks one server through the proxy."""

    @asynccontextmanager
    async def behind(server, top=None, **settings):
        unit.on_restart = server.heal
        chat = {"url": server.url, "unit": unit.name, **settings}
        async with proxied(tmp_path, top, chat=chat) as (daemon, user):
            user.path, user.model = server.chat_path, server.model.name
            await daemon.reaches("healthy")
            for _ in range(3):  # to learn its baseline
                daemon.core.probe("chat")
                await asyncio.sleep(1)
            yield daemon, user

    return behind
