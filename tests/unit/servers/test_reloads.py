"""Whether a request made Ollama reload its model."""

import asyncio
from dataclasses import replace

import pytest

from probed.model.causes import Cause
from probed.servers.base import Ask
from tests.support.fake_servers import FakeOllama
from tests.unit.servers.test_every_kind import only_model

pytestmark = pytest.mark.virtual_time

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
RELOAD = ("reload", "smol:latest")


@pytest.mark.parametrize("request_name", ["chat", "embed"])
@pytest.mark.parametrize(("slow_loads", "load_s"), [(False, 1.0), (True, 0.4), (True, 20)])
async def test_the_first_reload_is_noticed(reach, request_name, slow_loads, load_s):
    async with FakeOllama(slow_loads=slow_loads, load_s=load_s) as fake:
        fake.use(num_thread=2)
        server = await reach(fake)
        reply = await getattr(server, request_name)(await only_model(server), HELLO, 30)
    assert (reply.fault, reply.reloaded, fake.effects.count(RELOAD)) == (None, True, 1)


async def test_so_is_one_that_outlasts_the_probe(reach):
    async with FakeOllama(slow_loads=True, load_s=90) as fake:
        fake.use(num_batch=64)
        server = await reach(fake)
        reply = await server.chat(await only_model(server), HELLO, 30)
    assert (reply.fault.cause, reply.reloaded) == (Cause.TIMEOUT, True)


@pytest.mark.parametrize(
    "ask",
    [replace(HELLO, may_load=True), replace(HELLO, extra_body={"options": {"num_thread": 2}})],
)
async def test_an_intended_load_or_the_same_options_are_no_reload(reach, ask):
    async with FakeOllama() as fake:
        fake.use(num_thread=2)
        server = await reach(fake)
        reply = await server.chat(await only_model(server), ask, 30)
    assert (reply.fault, reply.reloaded) == (None, False)


async def test_nor_is_a_slow_machine(reach):
    async def slow_show(request):
        await asyncio.sleep(1.5)
        return await fake.handle(request)

    async with FakeOllama(overhead_s=2) as fake:
        fake.routes["/api/show"] = slow_show
        server = await reach(fake)
        reply = await server.chat(await only_model(server), HELLO, 30)
    assert (reply.load_s, reply.reloaded) == (2, False)


async def test_nor_a_wait_for_another_models_load(reach):
    def chat(request):
        fake.install("other:latest", "loaded")
        return fake.handle(request)

    async with FakeOllama(overhead_s=9) as fake:
        fake.routes["/api/chat"] = chat
        server = await reach(fake)
        reply = await server.chat(await only_model(server), HELLO, 30)
    assert (reply.load_s, reply.reloaded) == (9, False)


async def test_nor_a_crash_or_a_queue(reach):
    async def crash(_):
        fake.model.state = "unloaded"
        await asyncio.sleep(2)
        return fake.failure(500, "model runner has unexpectedly stopped")

    async with FakeOllama(busy="moving") as fake:
        server = await reach(fake)
        model = await only_model(server)
        queued = await server.chat(model, HELLO, 5)
        fake.routes["/api/chat"] = crash
        crashed = await server.chat(model, HELLO, 30)
    assert (queued.fault.cause, queued.reloaded) == (Cause.TIMEOUT, False)
    assert (crashed.fault.cause, crashed.reloaded) == (Cause.SERVER_ERROR, False)


async def test_a_reload_that_somebody_else_began_is_not_joined(reach):
    async with FakeOllama() as fake:
        server = await reach(fake)
        model = await only_model(server)
        fake.model.state = "loading"
        reply = await server.chat(model, HELLO, 30)
    assert (reply.fault.cause, reply.reloaded, fake.chats) == (Cause.LOADING, False, [])


@pytest.mark.parametrize("used", [False, True])
async def test_options_differ_only_after_somebody_elses_use(reach, used):
    async with FakeOllama(idle_s=600) as fake:
        server = await reach(fake)
        model = await only_model(server)
        await asyncio.sleep(1)
        await server.chat(model, HELLO, 30)
        await server.survey(30)
        await asyncio.sleep(1)
        if used:
            fake.use(num_thread=2)
        else:
            fake.overhead_s = fake.load_s  # as when a dead runner is replaced
        assert (await server.chat(model, HELLO, 30)).reloaded == used
