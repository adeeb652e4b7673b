"""What the daemon's states do not show of the servers in tests/daemon/test_other_servers.py."""

from typing import get_args

import pytest

from probed.config.settings import ServerKind
from probed.model.servers import Residence
from tests.support import fake_servers as fakes


@pytest.mark.parametrize("kind", get_args(ServerKind)[1:])
async def test_every_kind_can_be_named(reach, kind):
    async with fakes.HttpServer() as fake:
        assert (await reach(fake, server=kind)).kind == kind


@pytest.mark.parametrize(
    ("kind", "state", "paused"),
    [
        (fakes.FakeVllm, "sleeping", True),
        (fakes.FakeLmDeploy, "sleeping", True),
        (fakes.FakeTabbyApi, "unloaded", True),
        (fakes.FakeLlamaRouter, "downloading", True),
        (fakes.FakeLlamaRouter, "unloaded", False),
        (fakes.FakeLlama, "sleeping", False),
        (fakes.FakeLemonade, "unloaded", False),
        (fakes.FakeLocalAi, "unloaded", False),
        (fakes.FakeTransformers, "unloaded", False),
    ],
)
async def test_a_model_is_paused_if_no_request_can_wake_it(reach, kind, state, paused):
    async with kind() as fake:
        fake.model.state = state
        [model] = (await (await reach(fake, model="smol")).survey(30)).models
    assert (model.residence, model.cannot_wake) == (Residence.ASLEEP, paused)


@pytest.mark.parametrize(("busy", "running"), [(None, 0), ("moving", 1)])
async def test_ik_llama_shows_a_turn_in_its_slots(reach, busy, running):
    async with fakes.FakeIkLlama(busy=busy) as fake:
        server = await reach(fake)
        [model] = (await server.survey(30)).models
        assert (await server.progress(model, 30)).running == running


async def test_lemonade_unloads_one_model(reach):
    async with fakes.FakeLemonade("a", "b") as fake:
        server = await reach(fake)
        await server.unload((await server.survey(30)).models[0], 30)
    assert fake.loaded == ["b"]


@pytest.mark.virtual_time
async def test_llama_cpp_python_is_known_although_its_first_answer_is_late(reach):
    async with fakes.FakeLlamaCppPython() as fake:
        fake.routes["/running"] = fakes.HANG
        assert (await reach(fake)).kind == "llama-cpp-python"
    assert fake.locked == []
