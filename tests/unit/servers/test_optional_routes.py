"""Whatever an optional route does, the chat decides."""

import asyncio

import pytest

from probed.model.causes import Cause, Fault
from probed.model.servers import Residence
from probed.servers.base import Ask
from probed.servers.endpoint import Deadline
from tests.support.fake_servers import (
    HANG,
    FakeLlama,
    FakeLlamaRouter,
    FakeLlamaSwap,
    FakeLmStudio,
    FakeOllama,
    FakeOpenAI,
    FakeSglang,
    FakeTgi,
    FakeVllm,
    Response,
)
from tests.unit.servers.test_every_kind import KINDS, only_model

pytestmark = pytest.mark.virtual_time

HELLO = Ask(prompt="Say hello in one word", max_tokens=32)
BROKEN = {
    "slow": HANG,
    "500": Response("oops", 500),
    "503": Response("<html>Unavailable</html>", 503),
    "dropped": b"",
    "junk": Response("{]"),
}
NEEDED = {
    FakeLlama: ["/v1/models"],
    FakeLlamaRouter: ["/v1/models"],
    FakeOllama: ["/api/ps", "/v1/models"],
    FakeVllm: ["/v1/models"],
    FakeSglang: ["/v1/models"],
    FakeLlamaSwap: ["/running"],
    FakeLmStudio: ["/api/v1/models", "/v1/models"],
    FakeOpenAI: ["/v1/models"],
}


def break_all_but(fake, paths, broken):
    fake.routes = dict.fromkeys([*paths, fake.chat_path], fake.handle) | {"*": BROKEN[broken]}


@pytest.mark.parametrize("broken", ["slow", "500", "503", "dropped"])
@pytest.mark.parametrize("kind", NEEDED)
async def test_recognition_and_a_round_need_only_the_lists(reach, kind, broken):
    async with kind() as fake:
        break_all_but(fake, NEEDED[kind], broken)
        server = await reach(fake)
        assert server.kind == KINDS[kind]
        assert (await server.chat(await only_model(server), HELLO, 30)).fault is None


@pytest.mark.parametrize("broken", BROKEN)
@pytest.mark.parametrize("kind", [FakeLlama, FakeVllm, FakeSglang, FakeTgi])
async def test_one_engine_is_remembered_while_only_its_chat_works(reach, kind, broken):
    async with kind() as fake:
        server = await reach(fake)
        before = await server.survey(30)
        break_all_but(fake, [], broken)
        for _ in range(3):
            assert await server.survey(30) == before
        assert (await server.chat(before.models[0], HELLO, 30)).fault is None


@pytest.mark.parametrize(("kind", "needed"), [(FakeOllama, "/api/ps"), (FakeLlamaSwap, "/running")])
async def test_a_named_model_is_asleep_without_the_list_of_installed_ones(reach, kind, needed):
    async with kind() as fake:
        fake.model.state = "unloaded"
        break_all_but(fake, [needed], "500")
        server = await reach(fake, server=KINDS[kind], model=fake.model.name)
        assert (await only_model(server)).residence is Residence.ASLEEP


async def test_tgi_is_recognised_without_its_list(reach):
    async with FakeTgi() as fake:
        fake.routes["/v1/models"] = HANG
        assert (await reach(fake)).kind == "tgi"


@pytest.mark.parametrize(("kind", "path"), [(FakeVllm, "/metrics"), (FakeLlama, "/props")])
async def test_a_slow_route_is_left_alone_and_the_sleep_state_kept(reach, kind, path):
    async with kind() as fake:
        fake.model.state = "sleeping"
        server = await reach(fake)
        await server.survey(30)
        fake.routes[path] = HANG
        fake.requests.clear()
        for _ in range(6):
            assert (await only_model(server)).residence is Residence.ASLEEP
        assert fake.paths.count(path) == 2
        fake.routes.clear()
        fake.use()
        await asyncio.sleep(30)
        assert (await only_model(server)).residence is Residence.READY


@pytest.mark.parametrize("how", [Cause.TIMEOUT, Cause.REFUSED, Cause.SERVER_ERROR])
@pytest.mark.parametrize("kind", [*NEEDED, FakeTgi])
async def test_a_server_that_is_wholly_down_fails_each_survey(reach, kind, how):
    async with kind() as fake:
        server = await reach(fake)
        await server.survey(30)
        fake.frozen = how is Cause.TIMEOUT
        fake.routes["*"] = Response("", 502)
        if how is Cause.REFUSED:
            await fake.stop()
        for _ in range(3):
            deadline = Deadline(30)
            with pytest.raises(Fault) as raised:
                await server.survey(30)
            assert (raised.value.cause, deadline.spent_s < 31) == (how, True)


async def test_an_outage_is_not_held_against_the_route_that_shows_sleep(reach):
    async with FakeLlama() as fake:
        server = await reach(fake)
        await server.survey(30)
        await fake.stop()
        for _ in range(3):
            with pytest.raises(Fault):
                await server.survey(30)
        await fake.start()
        fake.model.state = "sleeping"
        assert (await only_model(server)).residence is Residence.ASLEEP


@pytest.mark.parametrize("broken", BROKEN)
async def test_llamas_slots_stand_in_for_its_metrics(reach, broken):
    async with FakeLlama() as fake:
        fake.routes["/metrics"] = BROKEN[broken]
        server = await reach(fake)
        model = await only_model(server)
        readings = [await server.progress(model, 2) for _ in range(4)]
    assert all("slot0.decoded" in reading.counters for reading in readings[1:])
    assert broken != "slow" or fake.paths.count("/metrics") == 2


async def test_counters_that_a_long_batch_held_back_are_read_again(reach):
    async with FakeLlama() as fake:
        server = await reach(fake)
        model = await only_model(server)
        fake.frozen = True
        assert [await server.progress(model, 2) for _ in range(4)] == [None] * 4
        fake.frozen = False
        assert "llamacpp:n_decode_total" in (await server.progress(model, 2)).counters


@pytest.mark.parametrize("over_limit", [False, True])
async def test_vllms_series_are_picked_from_a_huge_page(reach, monkeypatch, over_limit):
    async def page():
        for _ in range(50):
            yield 'vllm:latency_bucket{le="0.1"} 1.0\n' * 3000
        yield 'vllm:engine_sleep_state{sleep_state="awake"} 0.0\nvllm:generation_tok'
        yield "ens_total 7.0"

    if over_limit:
        monkeypatch.setattr("probed.servers.endpoint.METRICS_MAX_BYTES", 1 << 20)
    async with FakeVllm() as fake:
        fake.routes["/metrics"] = lambda _: Response(page())
        server = await reach(fake)
        model = await only_model(server)
        progress = await server.progress(model, 30)
    if over_limit:
        assert (model.residence, progress) == (Residence.READY, None)
    else:
        assert model.residence is Residence.ASLEEP
        assert progress.counters == {"vllm:generation_tokens_total": 7}
